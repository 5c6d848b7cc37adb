"""The node that stands for a gradient until the function's mode is known."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from symgraph.control.bodies import descendants
from symgraph.control.transient import Deferred
from symgraph.graph import Apply, Length, Shape, Variable, toposort


class Request(NamedTuple):
    """What to differentiate, and for what."""

    costs: tuple[Variable, ...]  # the scalar cost, if there is one
    known: tuple[Variable, ...]  # variables whose gradients are given ...
    seeds: tuple[Variable, ...]  # ... as these
    wrt: tuple[Variable, ...]
    constants: tuple[Variable, ...] = ()  # the gradient goes no further back than these
    overrides: tuple[Variable, ...] = ()  # outputs of `Override` that were put in after this gradient was taken

    @property
    def ends(self) -> tuple[Variable, ...]:
        return (*self.costs, *self.known)

    @property
    def named(self) -> tuple[Variable, ...]:
        """The variables whose identity matters, and not only their value."""
        return (*self.known, *self.wrt, *self.constants, *self.overrides)

    def replaced(self, new: Mapping[Variable, Variable]) -> Request:
        return Request(*(tuple(new.get(variable, variable) for variable in part) for part in self))

    def deferred(self, dtype: str, name: str | None = None) -> Variable:
        """The gradient for the only variable in `wrt`."""
        (variable,) = self.wrt
        inputs = [item for part in self for item in part]
        return Apply(Gradient(tuple(map(len, self))), inputs, [variable.type.clone(dtype=dtype)(name)]).out


@dataclass(frozen=True)
class Gradient(Deferred):
    """Inputs: the fields of a `Request`, joined. Its `wrt` is one variable, whose gradient is the output."""

    counts: tuple[int, ...]

    def split(self, items: Sequence[Any]) -> Request:
        remaining = iter(items)
        return Request(*(tuple(next(remaining) for _ in range(count)) for count in self.counts))

    def output_shapes(self, node: Apply, shapes: Sequence[Shape], sizes: Sequence[Length]) -> list[Any]:
        return list(self.split(shapes).wrt)

    def evaluate(self, node: Apply, *values: np.ndarray) -> Any:
        raise NotImplementedError("A gradient cannot be computed from values alone. Compile it, or call its eval().")

    def compute_test_values(self, outputs: Sequence[Variable]) -> bool:
        from symgraph.gradient.reverse import compute_test_values

        compute_test_values(outputs)
        return True

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        request = self.split(node.inputs)
        reached = len(request.ends) + len(request.seeds)
        return [[position < reached] for position in range(len(node.inputs))]

    def spanned(self, node: Apply) -> list[Apply]:
        request = self.split(node.inputs)
        forward = toposort(request.ends)
        active = descendants(forward, request.wrt)
        return [inner for inner in forward if not active.isdisjoint(inner.inputs)]

    def __str__(self) -> str:
        return "grad"


def requests_among(nodes: Iterable[Apply]) -> dict[Apply, Request]:
    """The deferred gradients among the nodes, each with what it asks for."""
    return {node: node.op.split(node.inputs) for node in nodes if isinstance(node.op, Gradient)}
