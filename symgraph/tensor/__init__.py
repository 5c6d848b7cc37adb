"""Theano's tensor vocabulary, composed from the primitives in `symgraph.ops`."""

# ruff: noqa: F403
import importlib
from typing import Any

from symgraph.tensor import constructors, creation, elemwise, lengths, methods, products, reductions, shapes, subtensor
from symgraph.tensor.constructors import *
from symgraph.tensor.creation import *
from symgraph.tensor.elemwise import *
from symgraph.tensor.lengths import *
from symgraph.tensor.products import *
from symgraph.tensor.reductions import *
from symgraph.tensor.shapes import *
from symgraph.tensor.subtensor import *

# Loaded at their first use.
_SUBMODULES = ("nnet", "signal", "nlinalg", "slinalg", "opt", "raw_random", "shared_randomstreams", "xlogx")
_FROM_GRADIENT = ("grad", "Lop", "Rop", "jacobian", "hessian", "consider_constant", "verify_grad")

__all__ = [*_FROM_GRADIENT]
for _module in (constructors, creation, elemwise, lengths, methods, products, reductions, shapes, subtensor):
    __all__ += _module.__all__


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _FROM_GRADIENT:
        return getattr(importlib.import_module("symgraph.gradient"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
