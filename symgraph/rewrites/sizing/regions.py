"""Finding work of which only some rows are read, and judging whether to skip the rest.

In `exp(dot(p, p.T)).sum(1)[i]` the only reader of the sum is a selection along axis 0. The sum, the exponential and the
product all work on each row alone, and nothing else reads them. So their first axes form a *region*. Its *site* is the
gather, and its one *source* is the first axis of the product's left operand.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from symgraph.analysis.concrete import ConcreteShapes
from symgraph.analysis.shapes import Axis, Lengths
from symgraph.graph import Apply, Graph, Variable
from symgraph.graph.reads import Access
from symgraph.ops.gathering import Take
from symgraph.ops.slicing import Slice
from symgraph.ops.views import Iota
from symgraph.rewrites.simplify.matching import made_by
from symgraph.rewrites.sizing.lanes import Lanes, lanes_of

# "listed" computes a row for each index, and "distinct" a row for each different index.
Method = Literal["listed", "distinct"]

# Work is counted in elements read or written. Below this, skipping it saves less than a millisecond.
LEAST_WORK = 2**21
# Finding the distinct rows splits the native call in two, and their number varies from call to call.
LEAST_WORK_FOR_DISTINCT = 2**24
_LEAST_WORK_PER_ELEMENT_MOVED = 8
# A product does about this many multiply-adds in the time that it takes to store one element.
_PRODUCT_DEPTH_PER_ELEMENT = 32


@dataclass(eq=False)
class RowRegion:
    sites: list[tuple[Apply, int]] = field(default_factory=list)  # a selection, and the axis of its first input
    members: list[Axis] = field(default_factory=list)
    sources: list[Axis] = field(default_factory=list)


def key_of(node: Apply) -> Sequence[Variable | slice]:
    """The index, index array or slice that a selection applies to each leading axis. Any other node has none."""
    if isinstance(node.op, Slice):
        return node.op.key_from(node.inputs[1:])
    return node.inputs[1:] if isinstance(node.op, Take) else ()


def _selected_axes(node: Apply) -> list[int]:
    return [axis for axis, part in enumerate(key_of(node)) if part != slice(None)]


class Regions:
    """The regions of a graph. They follow from its structure alone."""

    def __init__(self, graph: Graph) -> None:
        self.lanes: dict[Variable, Lanes] = {}  # of the members
        self.found: list[RowRegion] = []
        if any(map(_selected_axes, graph.nodes)):
            self._search(graph)

    def _search(self, graph: Graph) -> None:
        lengths = Lengths()
        sites: list[tuple[Apply, int]] = []
        parents: list[int] = []  # a union-find forest over the sites
        members: dict[Axis, int] = {}
        # For each variable that is read, the axes along which all readers so far need only some rows, and for whom.
        partial: dict[Variable, dict[int, list[int]]] = {output: {} for output in graph.outputs}

        def root(site: int) -> int:
            while parents[site] != site:
                parents[site] = site = parents[parents[site]]
            return site

        for node in reversed(graph.nodes):
            if node.primitive.reads_only_shape or not any(output in partial for output in node.outputs):
                continue
            wanted = partial[node.out] if len(node.outputs) == 1 else {}
            lanes = lanes_of(node, lengths) if wanted else None
            passed = [axis for axis in wanted if lanes is not None and axis in lanes.axes]
            operands = lanes.operands if lanes is not None and passed else node.inputs
            needs: list[dict[int, int]] = [{} for _ in operands]
            for axis in passed:
                assert lanes is not None
                self.lanes[node.out], first = lanes, root(wanted[axis][0])
                for other in wanted[axis][1:]:
                    parents[root(other)] = first
                members[Axis(node.out, axis)] = first
                for need, own in zip(needs, lanes.axes[axis], strict=True):
                    if own is not None:
                        need[own] = first
            for axis in _selected_axes(node):
                needs[0][axis] = len(sites)
                parents.append(len(sites))
                sites.append((node, axis))
            for operand, need in zip(operands, needs, strict=True):
                others = partial.setdefault(operand, {axis: [] for axis in need})
                for axis in list(others):
                    if axis in need:
                        others[axis].append(need[axis])
                    else:
                        del others[axis]

        regions: dict[int, RowRegion] = defaultdict(RowRegion)
        for member, site in members.items():
            region, lanes = regions[root(site)], self.lanes[member.variable]
            region.members.append(member)
            read = [
                Axis(x, own) for x, own in zip(lanes.operands, lanes.axes[member.axis], strict=True) if own is not None
            ]
            region.sources += [axis for axis in read if axis not in members]
        for number, site_and_axis in enumerate(sites):
            if root(number) in regions:
                regions[root(number)].sites.append(site_and_axis)
        self.found = [region for region in regions.values() if any(self._computes(v) for v, _ in region.members)]

    def _computes(self, member: Variable) -> bool:
        assert member.owner is not None
        return self._product_depth(member) is not None or not member.owner.primitive.is_view

    def _product_depth(self, member: Variable) -> Axis | None:
        """The axis that a member sums over, if it is a product."""
        assert member.owner is not None
        operands = self.lanes[member].operands
        is_product = member.owner.reads[0].access is Access.FACTOR or operands is not member.owner.inputs
        return Axis(operands[0], operands[0].ndim - 1) if is_product else None

    def method(self, region: RowRegion, shapes: ConcreteShapes) -> Method | None:
        """How to compute the region at these shapes, or None for whole, as written."""
        variables = {variable for variable, _ in (*region.members, *region.sources)}
        if not all(map(shapes.elements, variables)):
            return None
        computed = [variable for variable in dict.fromkeys(v for v, _ in region.members) if self._computes(variable)]
        stored = sum(map(shapes.elements, computed))
        moved = sum(shapes.elements(variable) for variable, _ in set(region.sources))
        work = moved + sum(self._work(variable, shapes) for variable in computed)
        if work < LEAST_WORK:
            return None
        rows, counts = _length(region.members[0], shapes), [_count(*site, shapes) for site in region.sites]
        share = 1.0 if None in counts else min(sum(count or 0 for count in counts) / rows, 1.0)
        selectors = [key_of(site)[axis] for site, axis in region.sites]
        # Gathered operands are copies, which must not take more memory than is saved. A slice is a view.
        is_view = len(selectors) == 1 and isinstance(selectors[0], slice)
        if not is_view and share * moved > max(stored, moved / 16):
            return None
        # Columns of a computed tensor must be stored to be gathered, and their gradient scattered. That costs more than
        # a few passes that would fuse with its rows, as the log does in `log(softmax(x))[arange(n), labels]`.
        columns = sum(shapes.elements(v) for v, axis in set(region.sources) if axis == v.ndim - 1 > 0 and _is_made(v))
        if not is_view and work < _LEAST_WORK_PER_ELEMENT_MOVED * columns:
            return None
        may_repeat = all(isinstance(index, Variable) and not _counts_up(index) for index in selectors)
        overhead = _LEAST_WORK_PER_ELEMENT_MOVED * (moved + sum(count or 0 for count in counts))
        if may_repeat and share * work >= LEAST_WORK_FOR_DISTINCT and work >= overhead:
            return "distinct"
        return "listed" if share <= 0.5 else None

    def _work(self, member: Variable, shapes: ConcreteShapes) -> int:
        depth = self._product_depth(member)
        factor = 0 if depth is None else _length(depth, shapes) // _PRODUCT_DEPTH_PER_ELEMENT
        return shapes.elements(member) * (1 + factor)


def _is_made(variable: Variable) -> bool:
    """Whether the variable is computed, and not an input or a view of one."""
    while (node := variable.owner) and node.primitive.is_view:
        variable = node.inputs[0]
    return node is not None


def _length(axis: Axis, shapes: ConcreteShapes) -> int:
    shape = shapes[axis.variable]
    return 0 if shape is None else shape[axis.axis]


def _count(site: Apply, axis: int, shapes: ConcreteShapes) -> int | None:
    """How many rows a selection names, repeats included."""
    chosen = key_of(site)[axis]
    if isinstance(chosen, Variable):
        return None if shapes[chosen] is None else shapes.elements(chosen)
    shape = shapes[site.out]
    return None if shape is None else shape[sum(isinstance(part, slice) for part in key_of(site)[:axis])]


def _counts_up(index: Variable) -> bool:
    """Whether the index is an `arange`, which names no row twice."""
    while (node := index.owner) and node.primitive.rearranges_axes:
        index = node.inputs[0]
    return made_by(index, Iota) is not None
