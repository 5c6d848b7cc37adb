"""Ops that pass a tensor on unchanged, and print it or check something on the way. They run on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symgraph.graph import Apply, Length, Primitive, Shape, Variable, describe
from symgraph.ops.constants import as_variable


class PassThrough(Primitive):
    """An op whose output is its first input. It is not `moves_data`, so that no rule reaches across it."""

    def make_node(self, *inputs: Any) -> Apply:
        x, *others = map(as_variable, inputs)
        return self._node([x, *others], x.dtype, x.broadcastable)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        return [shapes[0]]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        return [[position == 0] for position in range(len(node.inputs))]

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        return [grads[0], *[None] * (len(inputs) - 1)]


@dataclass(frozen=True)
class Print(PassThrough):
    """`Print("h")(x)` is `x`, and prints it whenever it is computed.

    `attrs` names the attributes or methods of the array to show. `global_fn(op, array)` replaces the printing.
    """

    message: str = ""
    attrs: tuple[str, ...] = ("__str__",)
    global_fn: Callable[[Print, np.ndarray], Any] | None = None
    has_effects = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "attrs", (self.attrs,) if isinstance(self.attrs, str) else tuple(self.attrs))

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        (x,) = values
        if self.global_fn is not None:
            self.global_fn(self, x.copy())
            return x
        for name in self.attrs:
            shown = getattr(x, name)
            print(self.message, name, "=", shown() if callable(shown) else shown)
        return x

    def __str__(self) -> str:
        return "print"


@dataclass(frozen=True)
class Assert(PassThrough):
    """`Assert("why")(x, *conditions)` is `x`, and raises AssertionError unless each scalar condition is true."""

    msg: str = "An assertion in the graph failed."

    def make_node(self, *inputs: Any) -> Apply:
        node = super().make_node(*inputs)
        for condition in node.inputs[1:]:
            if condition.ndim:
                raise TypeError(
                    f"A condition must be a scalar, but {describe(condition)} is not. Reduce it with T.all."
                )
        return node

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        if not all(values[1:]):
            raise AssertionError(self.msg)
        return values[0]

    def __str__(self) -> str:
        return "assert"
