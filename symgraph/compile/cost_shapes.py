"""Checks the shapes in a cost that a function differentiates but does not compute.

The gradient of `dot(x, w).sum()` for `w` needs no product, so no kernel would notice a `w` that does not fit `x`. The
result would then be the gradient of nothing, and not even of the shape of `w`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from symgraph.analysis.concrete import ConcreteShapes
from symgraph.backends.interface import Array
from symgraph.control.bodies import descendants
from symgraph.control.conditional import IfElse
from symgraph.control.open_loop import OpenLoop
from symgraph.gradient.deferred import Gradient, requests_among
from symgraph.graph import Apply, Graph, SharedVariable, Variable, all_nodes
from symgraph.graph.reads import Access
from symgraph.ops.scan import Scan

_REMEMBERED_SIGNATURES = 4096


class CostShapes:
    """Checks each new combination of the inputs' shapes once, without running anything."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._checked = _nodes_to_check(graph)
        self._storages = [v.container.storage for v in graph.inputs if isinstance(v, SharedVariable)]
        self._passed: set[tuple[tuple[int, ...], ...]] = set()

    def check(self, arguments: Sequence[Array]) -> None:
        """Raise the shape error that computing the costs would raise."""
        if not self._checked:
            return
        inputs = [*arguments, *[storage[0] for storage in self._storages]]
        shapes = tuple([array.shape for array in inputs])
        if shapes in self._passed:
            return
        values = dict(zip(self._graph.inputs, inputs, strict=True))
        ConcreteShapes(self._graph, shapes, lambda variable: np.asarray(values[variable]), self._checked)
        if len(self._passed) >= _REMEMBERED_SIGNATURES:
            self._passed.clear()
        self._passed.add(shapes)


def _nodes_to_check(graph: Graph) -> set[Apply]:
    """The nodes that the gradient of an uncomputed cost passes through in every call, and the loops around them."""
    checked: set[Apply] = set()
    pending: list[tuple[Graph, tuple[Apply, ...]]] = [(graph, ())]
    while pending:
        graph, loops = pending.pop()
        if not any(isinstance(node.op, Gradient) for node in all_nodes(graph)):
            continue
        needed = _reached(graph, graph.outputs, _unconditional_inputs)
        pending += [(node.op.body, (*loops, node)) for node in needed if isinstance(node.op, Scan)]
        computed = {output for node in _reached(graph, graph.outputs, _computed_inputs) for output in node.outputs}
        wrt: dict[tuple[Variable, ...], list[Variable]] = defaultdict(list)
        for request in requests_among(needed).values():
            if ends := tuple(end for end in request.ends if end not in computed):
                wrt[ends] += request.wrt
        for ends, variables in wrt.items():
            active = descendants(graph.nodes, variables)
            if spanned := [n for n in _reached(graph, ends, _unconditional_inputs) if not active.isdisjoint(n.inputs)]:
                checked.update(spanned, loops)
    return checked


def _reached(graph: Graph, ends: Iterable[Variable], follow: Callable[[Apply], Iterable[Variable]]) -> list[Apply]:
    """The nodes behind `ends`, going only through the inputs that `follow` gives."""
    wanted, found = set(ends), []
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            found.append(node)
            wanted.update(follow(node))
    return found


def _unconditional_inputs(node: Apply) -> Sequence[Variable]:
    """A side of an `ifelse` that is not taken may be given shapes that do not fit it."""
    return node.inputs[:1] if isinstance(node.op, IfElse) else node.inputs


def _computed_inputs(node: Apply) -> Sequence[Variable]:
    if isinstance(node.op, Gradient | IfElse | OpenLoop):
        return ()
    return [x for x, read in zip(node.inputs, node.reads, strict=True) if read.access is not Access.NOTHING]
