"""Theano's and NumPy's tensor vocabulary. It is composed from the primitives in `symgraph.ops`.

Each file holds the functions of one subject, and those in `_FLAT` are also offered here by name. `lengths` reads shapes
as users write them, and `methods` gathers the functions behind the methods of a variable.

The names in `_FROM_NUMPY` are public too, and `dir` lists them, but they are not in `__all__`. A program that runs
`from numpy import *` and then `from symgraph.tensor import *` must keep NumPy's `pad`, `median` and `linalg`.
"""

# ruff: noqa: F403, F405
import importlib
from math import e, inf, nan, pi  # noqa: F401
from typing import Any

from symgraph.graph import absent as _absent
from symgraph.graph.habits import NumPyHabitWarning  # noqa: F401
from symgraph.tensor import (
    arranging,
    constructors,
    contraction,
    creation,
    data_types,
    diagonals,
    elemwise,
    extra_ops,
    lengths,
    numpy_elemwise,
    opt,
    padding,
    products,
    reductions,
    sets,
    shapes,
    sorting,
    statistics,
    subtensor,
)
from symgraph.tensor.arranging import *
from symgraph.tensor.constructors import *
from symgraph.tensor.contraction import *
from symgraph.tensor.creation import *
from symgraph.tensor.data_types import *
from symgraph.tensor.diagonals import *
from symgraph.tensor.elemwise import *
from symgraph.tensor.extra_ops import *
from symgraph.tensor.lengths import *
from symgraph.tensor.numpy_elemwise import *
from symgraph.tensor.opt import *
from symgraph.tensor.padding import *
from symgraph.tensor.products import *
from symgraph.tensor.reductions import *
from symgraph.tensor.sets import *
from symgraph.tensor.shapes import *
from symgraph.tensor.sorting import *
from symgraph.tensor.statistics import *
from symgraph.tensor.subtensor import *

# Loaded at their first use.
_SUBMODULES = (
    "fft",
    "nlinalg",
    "nnet",
    "raw_random",
    "shared_randomstreams",
    "sharedvar",
    "signal",
    "slinalg",
    "xlogx",
)
_FROM_GRADIENT = ("grad", "Lop", "Rop", "jacobian", "hessian", "consider_constant", "verify_grad")

_FLAT = (
    constructors,
    creation,
    diagonals,
    elemwise,
    extra_ops,
    lengths,
    opt,
    products,
    reductions,
    shapes,
    sorting,
    subtensor,
)
__all__ = sorted({name for module in _FLAT for name in module.__all__} | {*_FROM_GRADIENT, *_SUBMODULES})
_FROM_NUMPY = {
    name
    for module in (arranging, contraction, data_types, numpy_elemwise, padding, sets, statistics)
    for name in module.__all__
}
_FROM_NUMPY |= {"NumPyHabitWarning", "e", "inf", "linalg", "nan", "pi"}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES or name == "linalg":
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FROM_GRADIENT:
        return getattr(importlib.import_module("symgraph.gradient"), name)
    raise _absent.no_attribute(f"module {__name__!r}", name, _absent.FUNCTIONS.get(name))


def __dir__() -> list[str]:
    return sorted({*__all__, *_FROM_NUMPY})
