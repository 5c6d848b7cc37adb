"""Programs that steered Theano's optimiser and linkers. None of that changed results, so it is accepted and dropped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from symgraph.graph import Apply, Length, Op, Primitive, Shape, Variable
from symgraph.graph.reads import UNKNOWN, Read
from symgraph.tensor import as_tensor_variable


def local_optimizer(*tracks: Any, **options: Any) -> Callable[[Any], Any]:
    return lambda function: function


def register(optimizer: Any = None, *tags: Any, **options: Any) -> Any:
    """Used as a call, as a decorator, or with tags to make a decorator."""
    return register if optimizer is None or isinstance(optimizer, str) else optimizer


def OpRemove(op: Op) -> None:
    """A `ViewOp` is removed anyway."""


def native_linker(*arguments: Any, **options: Any) -> str:
    return "cvm"


def python_linker(*arguments: Any, **options: Any) -> str:
    return "py"


def set_lock_status(use_lock: bool) -> None:
    """symgraph's compile cache takes no lock that a program could wait on."""


class ViewOp(Primitive):
    """The identity. Subclasses give it another `grad`, and it costs nothing when the function runs."""

    def make_node(self, x: Any) -> Apply:
        x = as_tensor_variable(x)
        return self._node([x], x.dtype, x.broadcastable)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [shapes[0]]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        return values[0]

    def reads(self, node: Apply) -> Sequence[Read]:
        return [UNKNOWN]  # a subclass's gradient may be anything, even where the result is not used

    def expand(self, node: Apply) -> Sequence[Variable]:
        return node.inputs

    def grad(self, inputs: Sequence[Variable], gradients: Sequence[Variable]) -> Sequence[Any]:
        return gradients
