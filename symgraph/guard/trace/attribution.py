"""Which of the user's expressions a node stands for, and which pass through a loop of layers built it.

The guard replays a graph in which equal expressions are merged, so the node at which a bad value is born may stand for
several lines. In

    safe = switch(x > 0, sqrt(x), 0)    # line 1
    bad = sqrt(x)                       # line 2

one node computes both roots. Its NaN reaches an output through `bad.sum()`, and in the graph as the user built it, that
sum reads the root of line 2. So each node on the path is given the origin that its reader reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator

import numpy as np

from symgraph.graph import Graph, Origin, SharedVariable, Variable, all_nodes, toposort
from symgraph.guard.replay.interpreter import Element
from symgraph.guard.trace.birth import Fault
from symgraph.guard.trace.sources import copied_from, regions

_LONGEST_WALK = 256


class Expressions:
    """The graph as the user built it, with one vertex for each evaluation of an expression: its origin's `serial`."""

    def __init__(self, graph: Graph) -> None:
        self.origins: dict[int, Origin] = {}
        self.names: dict[tuple[int, type, int], str] = {}  # by the expression, the kind of op and the output
        self._operands: dict[int, dict[int, None]] = defaultdict(dict)
        self._parameters: dict[int, list[SharedVariable]] = defaultdict(list)
        for node in all_nodes(graph):
            serial = node.origin.serial
            self.origins.setdefault(serial, node.origin)
            self.names.update({(serial, type(node.op), v.index): v.name for v in node.outputs if v.name})
            inner = node.primitive.graphs
            for body in inner:  # what reads an input of the body reads, through this node, its operands
                for reader in (reader for variable in body.inputs for reader in body.readers.get(variable, ())):
                    self._operands[reader.origin.serial][serial] = None
            for variable in (*node.inputs, *(output for body in inner for output in body.outputs)):
                if variable.owner is not None:
                    self._operands[serial].update(dict.fromkeys(o.serial for o in variable.owner.origin.alternatives))
                elif isinstance(variable, SharedVariable) and variable.name:
                    self._parameters[serial].append(variable)

    def upstream(self, serial: int) -> Iterator[int]:
        """The expression and all that it reads, nearest first."""
        order, seen = [serial], {serial}
        for found in order:
            yield found
            new = [operand for operand in self._operands.get(found, ()) if operand not in seen]
            order += new
            seen.update(new)

    def read_by(self, reader: int, candidates: Container[int]) -> int | None:
        """The nearest of the candidates that the expression `reader` reads, or is."""
        return next((serial for serial in self.upstream(reader) if serial in candidates), None)

    def repetition(self, origin: Origin) -> str:
        """Such as "pass 4 of 6 through this code, after 'layer3.w'", or nothing if the stack and scope tell it all."""
        own = self.origins.get(origin.serial)
        passes = [] if own is None else self._passes(own)
        if len(passes) < 2:
            return ""
        text = f"pass {passes.index(origin.serial) + 1} of {len(passes)} through this code"
        return text + (f", after {name!r}" if (name := self._own_parameter(origin.serial, passes)) else "")

    def _passes(self, own: Origin) -> list[int]:
        stack = own.stack
        alike = (
            o for o in self.origins.values() if (o.call, o.gradient, o.scope) == (own.call, own.gradient, own.scope)
        )
        return sorted(other.serial for other in alike if other.location == own.location and other.stack == stack)

    def _own_parameter(self, serial: int, passes: list[int]) -> str | None:
        """The nearest named shared variable that this pass reads, and that its neighbour in the loop does not share."""
        position = passes.index(serial)
        if position:
            shared = {v.name for found in self.upstream(passes[position - 1]) for v in self._parameters.get(found, ())}
        else:  # the next pass may read all of this one, so only its own work counts
            shared = {v.name for s, read in self._parameters.items() if serial < s <= passes[1] for v in read}
        names = (variable.name for found in self.upstream(serial) for variable in self._parameters.get(found, ()))
        return next((name for name in names if name not in shared), None)


def attribute(fault: Fault, graph: Graph, source: Graph) -> None:
    """Put the origins on the fault's path first, in `graph` and in the fault's. `source` is as the user built it.

    The nodes are changed, so they must be the guard's own copies. That spares a second replay.
    """
    birth = fault.trail.birth
    path = [element for element in (fault.lost_at, *fault.trail.path) if element is not None and element.node]
    shown = [*(element.node for element in path if element.node), *toposort([birth.variable])]
    if not any(node.origin.merged for node in shown):
        return
    expressions, outputs = Expressions(source), fault.replay.graph.outputs
    # The path starts at one of the outputs that it reached, unless it is too long to have been kept whole.
    starts = [position for position in fault.reached if path and outputs[position] is path[0].variable]
    ends = [source.outputs[position].owner for position in [*starts, *fault.reached] if position < len(source.outputs)]
    reader = next((node.origin.serial for node in ends if node is not None), 0)

    # A derivative flows the other way: the expression that read this one is the one that handed it a gradient.
    derivatives = [element for element in path if element.node and element.node.origin.gradient]
    if derivatives:
        path = [*reversed(_gradient_sources(derivatives[-1])), *path[path.index(derivatives[-1]) :]]
    chosen = []
    for element in path:
        assert element.node is not None
        candidates = element.node.origin.serials
        found = expressions.read_by(reader, candidates) if len(candidates) > 1 else None
        reader = element.node.origin.serial if found is None else found
        chosen.append(reader)

    # The birth's own expression comes first, then the rest of the path, then what the birth read.
    preferred = dict.fromkeys([*reversed(chosen), *expressions.upstream(reader)])
    ranks = {serial: rank for rank, serial in enumerate(preferred)}

    def reordered(origin: Origin) -> Origin:
        first, *others = sorted(origin.alternatives, key=lambda other: ranks.get(other.serial, len(ranks)))
        return origin if first.serial == origin.serial else first._replace(merged=tuple(others))

    if all(reordered(node.origin) is node.origin for node in shown):
        return
    for node in dict.fromkeys([*all_nodes(graph), *all_nodes(fault.replay.graph)]):
        if (origin := reordered(node.origin)) is not node.origin:
            node.origin = origin
            for output in node.outputs:
                output.name = expressions.names.get((origin.serial, type(node.op), output.index))


def _gradient_sources(element: Element) -> list[Element]:
    """The way back through the backward pass, along the largest gradients, to a node that has only one origin."""
    found: list[Element] = []
    while element.node is not None and element.node.origin.merged and len(found) < _LONGEST_WALK:
        copy = copied_from(element)
        near = [copy] if copy else [r.best(np.abs) for r in regions(element) if r.variable.dtype.is_float]
        own = element.node.origin.serials
        terms = [term for term in near if term is not None and _is_incoming(term.variable, own)]
        if not terms:
            break
        element = max(terms, key=lambda term: np.nan_to_num(abs(term.value), nan=np.inf))
        found.append(element)
    return found


def _is_incoming(variable: Variable, own: set[int]) -> bool:
    """Whether a term of the derivative of `own` carries the gradient of a later expression, unlike a local slope."""
    pending, seen = [variable], {variable}
    for term in pending:
        if term.owner is not None and term.owner.origin.gradient:
            if term.owner.origin.serial not in own:
                return True
            pending += [operand for operand in term.owner.inputs if operand not in seen]
            seen.update(term.owner.inputs)
    return False
