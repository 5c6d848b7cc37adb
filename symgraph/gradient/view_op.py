"""The base class with which Theano programs give the identity a gradient of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from symgraph.graph import Apply, Length, Primitive, Shape, Variable
from symgraph.graph.reads import UNKNOWN, Read
from symgraph.ops.constants import as_variable


class ViewOp(Primitive):
    """The identity. Subclasses give it another `grad`, and it costs nothing when the function runs."""

    def make_node(self, x: Any) -> Apply:
        x = as_variable(x)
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
