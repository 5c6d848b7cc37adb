"""The discrete Fourier transform, on the host. A last axis of length 2 holds the real and imaginary parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from symgraph.graph import Apply, Length, Primitive, Shape, Variable, reads
from symgraph.graph.reads import Read
from symgraph.ops.reduction import normwise


@dataclass(frozen=True)
class Fourier(Primitive):
    """The transform over `axes`, or its conjugate transpose if `backward`. Neither is scaled."""

    axes: tuple[int, ...]
    backward: bool

    def make_node(self, x: Variable) -> Apply:
        return self._node([x], x.dtype, x.broadcastable)

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Shape]:
        if shapes[0][-1] != 2:
            raise ValueError(f"The last axis must hold a real and an imaginary part, but the shape is {shapes[0]}.")
        return [shapes[0]]

    def evaluate(self, node: Apply, *values: np.ndarray) -> np.ndarray:
        z = values[0][..., 0] + 1j * values[0][..., 1]
        z = np.fft.ifftn(z, axes=self.axes, norm="forward") if self.backward else np.fft.fftn(z, axes=self.axes)
        return np.stack([z.real, z.imag], axis=-1)

    def L_op(self, inputs: Sequence[Variable], outputs: Sequence[Variable], grads: Sequence[Variable]) -> list[Any]:
        return [Fourier(self.axes, not self.backward)(grads[0])]

    def error_scale(self, values: Sequence[np.ndarray], result: np.ndarray) -> np.ndarray:
        return normwise(result)

    def reads(self, node: Apply) -> Sequence[Read]:
        return [reads.lanes(node.inputs[0], [*self.axes, -1], keepdims=True)]

    def with_leading_axis(self) -> Primitive:
        return replace(self, axes=tuple(axis + 1 for axis in self.axes))

    def __str__(self) -> str:
        return "ifft" if self.backward else "fft"
