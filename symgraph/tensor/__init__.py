"""Theano's tensor vocabulary. It is composed from the primitives in `symgraph.ops`.

Each file holds the functions of one subject, and those in `_FLAT` are also offered here by name. `lengths` reads shapes
as users write them, and `methods` gathers the functions behind the methods of a variable.
"""

# ruff: noqa: F403, F405
import importlib
from typing import Any

from symgraph.tensor import (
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
from symgraph.tensor.constructors import *
from symgraph.tensor.creation import *
from symgraph.tensor.diagonals import *
from symgraph.tensor.elemwise import *
from symgraph.tensor.extra_ops import *
from symgraph.tensor.lengths import *
from symgraph.tensor.opt import *
from symgraph.tensor.products import *
from symgraph.tensor.reductions import *
from symgraph.tensor.shapes import *
from symgraph.tensor.sorting import *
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


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FROM_GRADIENT:
        return getattr(importlib.import_module("symgraph.gradient"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
