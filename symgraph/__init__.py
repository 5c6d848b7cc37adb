"""symgraph: a symbolic graph compiler that explains NaNs."""

import importlib as _importlib
from typing import Any as _Any

from symgraph import tensor  # noqa: F401
from symgraph.compile import (
    CompareMode,
    In,
    Mode,
    NanGuardMode,
    Out,
    SharedVariable,
    UnusedInputError,
    function,
    get_default_mode,
    get_mode,
    shared,
)
from symgraph.flags import config
from symgraph.graph import Apply, Constant, MissingInputError, Op, Variable
from symgraph.guard import NanGuardError

__version__ = "0.1.0"

# Imported at first use, by module.
_LATER = {
    "gradient": ("grad", "Lop", "Rop", "clone"),
    "control": ("scan", "map", "reduce", "foldl", "foldr", "until", "ifelse", "OpFromGraph", "OrderedUpdates"),
    "printing": ("debugprint", "pp", "pydotprint", "to_networkx"),
    "rewrites.pipeline": ("audit",),
    "analysis.symbolic": ("to_sympy", "from_sympy", "latex"),
}


def __getattr__(name: str) -> _Any:
    for module, names in _LATER.items():
        if name in names:
            return getattr(_importlib.import_module(f"symgraph.{module}"), name)
    if name in ("compat", "distributed", "printing", "tensor", "gradient", "control"):
        return _importlib.import_module(f"symgraph.{name}")
    raise AttributeError(f"module 'symgraph' has no attribute {name!r}")
