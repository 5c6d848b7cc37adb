"""symgraph: a symbolic graph compiler that explains NaNs."""

import importlib as _importlib
import typing as _typing

from symgraph import gradient, guard, printing, tensor
from symgraph.analysis.symbolic import from_sympy, latex, to_sympy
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
from symgraph.control import OpFromGraph, OrderedUpdates, foldl, foldr, ifelse, reduce, scan, until
from symgraph.control import map as map  # public, but `import *` must not hide the builtin
from symgraph.flags import config
from symgraph.gradient import Lop, Rop, clone, grad
from symgraph.graph import Apply, Constant, MissingInputError, Op, Variable
from symgraph.guard import NanGuardError
from symgraph.ops.foreign import as_op
from symgraph.printing import debugprint, pp, pydotprint, to_networkx
from symgraph.rewrites.auditing import audit

__version__ = "0.1.0"

__all__ = [
    "Apply",
    "CompareMode",
    "Constant",
    "In",
    "Lop",
    "MissingInputError",
    "Mode",
    "NanGuardError",
    "NanGuardMode",
    "Op",
    "OpFromGraph",
    "OrderedUpdates",
    "Out",
    "Rop",
    "SharedVariable",
    "UnusedInputError",
    "Variable",
    "as_op",
    "audit",
    "clone",
    "config",
    "debugprint",
    "foldl",
    "foldr",
    "from_sympy",
    "function",
    "get_default_mode",
    "get_mode",
    "grad",
    "gradient",
    "guard",
    "ifelse",
    "latex",
    "pp",
    "printing",
    "pydotprint",
    "reduce",
    "scan",
    "shared",
    "tensor",
    "to_networkx",
    "to_sympy",
    "until",
]


def __getattr__(name: str) -> _typing.Any:
    if name in ("compat", "distributed"):  # imported at their first use
        return _importlib.import_module(f"symgraph.{name}")
    raise AttributeError(f"module 'symgraph' has no attribute {name!r}")
