"""Which of the user's expressions a node stands for, and which pass through a loop of layers built it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from symgraph.graph import Graph, Nested, Origin, SharedVariable, all_nodes


class Expressions:
    """The graph as the user built it, with one vertex for each evaluation of an expression: its origin's `serial`."""

    def __init__(self, graph: Graph) -> None:
        self.origins: dict[int, Origin] = {}
        self._operands: dict[int, dict[int, None]] = defaultdict(dict)
        self._parameters: dict[int, list[SharedVariable]] = defaultdict(list)
        for node in all_nodes(graph):
            serial = node.origin.serial
            self.origins.setdefault(serial, node.origin)
            inner = node.op.graphs if isinstance(node.op, Nested) else ()
            for variable in (*node.inputs, *(output for body in inner for output in body.outputs)):
                if variable.owner is not None:
                    self._operands[serial][variable.owner.origin.serial] = None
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
