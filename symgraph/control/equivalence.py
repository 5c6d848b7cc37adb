"""Telling whether separately built expressions compute the same thing in the same way."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from symgraph.graph import Apply, Constant, Graph, Variable, toposort

_LARGEST_COMPARED_CONSTANT = 4096


class Numbering:
    """Gives equal numbers to expressions of equal structure. Ops of the `transparent` classes are seen through."""

    def __init__(self, transparent: tuple[type, ...] = ()) -> None:
        self._transparent = transparent
        self._numbers: dict[Hashable, int] = {}
        self._graphs: dict[Graph, tuple[int, ...]] = {}

    def number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))

    def of(self, outputs: Sequence[Variable], given: Mapping[Variable, Hashable]) -> tuple[int, ...]:
        """A number for each output. `given` holds the keys that some variables go by, such as a body's inputs."""
        known = {variable: self.number(key) for variable, key in given.items()}

        def lookup(variable: Variable) -> int:
            return known[variable] if variable in known else self._of_leaf(variable)

        for node in toposort(outputs, stop=given):
            operands = tuple(map(lookup, node.inputs))
            if isinstance(node.op, self._transparent):
                numbers: Sequence[int] = operands
            else:
                applied = self.number((self._of_op(node), operands))
                numbers = [self.number((applied, output.index, output.type)) for output in node.outputs]
            for output, number in zip(node.outputs, numbers, strict=False):
                known.setdefault(output, number)
        return tuple(map(lookup, outputs))

    def of_graph(self, graph: Graph) -> tuple[int, ...]:
        if graph not in self._graphs:
            self._graphs[graph] = self.of(graph.outputs, _by_position(graph.inputs))
        return self._graphs[graph]

    def _of_leaf(self, leaf: Variable) -> int:
        if isinstance(leaf, Constant) and leaf.data.size <= _LARGEST_COMPARED_CONSTANT:
            return self.number((leaf.type, leaf.data.shape, leaf.data.tobytes()))
        return self.number(leaf)

    def _of_op(self, node: Apply) -> int:
        op = node.op
        if graphs := node.primitive.graphs:
            settings = [value for value in vars(op).values() if not isinstance(value, Graph)]
            return self.number((type(op).__qualname__, *settings, *map(self.of_graph, graphs)))
        try:
            return self.number(op)
        except TypeError:  # a user's op that defines __eq__ alone
            return self.number(("unhashable", id(op)))


def _by_position(inputs: Sequence[Variable]) -> dict[Variable, Hashable]:
    return {variable: ("input", position, variable.type) for position, variable in enumerate(inputs)}


def equal_computations(
    xs: Sequence[Variable],
    ys: Sequence[Variable],
    in_xs: Sequence[Variable] | None = None,
    in_ys: Sequence[Variable] | None = None,
) -> bool:
    """Whether `xs` and `ys` are the same expressions, with `in_xs` in the place of `in_ys`."""
    numbering = Numbering()
    return numbering.of(xs, _by_position(in_xs or ())) == numbering.of(ys, _by_position(in_ys or ()))
