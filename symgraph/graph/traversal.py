"""Walking and copying graphs, without recursion."""

from __future__ import annotations

import gc
import threading
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from symgraph.graph.forking import cached_property, in_child
from symgraph.graph.op import Apply, Nested
from symgraph.graph.variable import Variable


def toposort(outputs: Iterable[Variable], stop: Container[Variable] = ()) -> list[Apply]:
    """The nodes that `outputs` need, each after those it reads. Nothing behind a variable in `stop` is visited."""
    order: list[Apply] = []
    seen: set[Apply] = set()
    stack: list[tuple[Apply | None, Iterable[Variable]]] = [(None, iter(outputs))]
    while stack:
        node, unvisited = stack[-1]
        for variable in unvisited:
            owner = variable.owner
            if owner is not None and owner not in seen and variable not in stop:
                seen.add(owner)
                stack.append((owner, iter(owner.inputs)))
                break
        else:
            stack.pop()
            if node is not None:
                order.append(node)
    return order


def leaves(outputs: Sequence[Variable], stop: Container[Variable] = ()) -> list[Variable]:
    """The inputs, constants, shared variables and `stop` variables that `outputs` depend on, in a fixed order."""
    read = [variable for node in toposort(outputs, stop) for variable in node.inputs]
    return [variable for variable in dict.fromkeys([*read, *outputs]) if variable.owner is None or variable in stop]


def substitute(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """`outputs` with variables replaced by others of the same type. Unaffected nodes are kept, not copied."""
    new = dict(replacements)
    for node in toposort(outputs, stop=replacements):
        if any(variable in new for variable in node.inputs):
            rebuilt = node.rebuilt([new.get(variable, variable) for variable in node.inputs])
            for old, output in zip(node.outputs, rebuilt.outputs, strict=True):
                new.setdefault(old, output)
    return [new.get(variable, variable) for variable in outputs]


class Graph:
    """A closed graph: its outputs depend only on its inputs and on constants."""

    def __init__(self, inputs: Iterable[Variable], outputs: Iterable[Variable]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)

    @cached_property
    def nodes(self) -> list[Apply]:
        return toposort(self.outputs, stop=set(self.inputs))

    @cached_property
    def readers(self) -> dict[Variable, list[Apply]]:
        """For each variable that is read, the nodes that read it, once per use."""
        readers: dict[Variable, list[Apply]] = {}
        for node in self.nodes:
            for variable in node.inputs:
                readers.setdefault(variable, []).append(node)
        return readers

    def applied_to(self, arguments: Sequence[Variable]) -> list[Variable]:
        """The outputs, rebuilt on `arguments` in place of the inputs."""
        return substitute(self.outputs, dict(zip(self.inputs, arguments, strict=True)))


def all_nodes(graph: Graph) -> Iterator[Apply]:
    """The nodes of a graph and of the graphs nested in it."""
    pending, seen = [graph], {graph}
    while pending:
        for node in pending.pop().nodes:
            yield node
            if isinstance(node.op, Nested):
                pending += [inner for inner in node.op.graphs if inner not in seen]
                seen.update(node.op.graphs)


_pausing: set[int] = set()  # the threads that are to switch the collector on again


@contextmanager
def collector_paused() -> Iterator[None]:
    """A pass makes many small objects that live on. Scanning them again and again would make it superlinear."""
    if not gc.isenabled():
        yield
        return
    _pausing.add(threading.get_ident())
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pausing.discard(threading.get_ident())


def _resume_collector() -> None:
    if _pausing:
        gc.enable()
        _pausing.clear()


in_child(_resume_collector)
