"""Rebuilding a graph so that each chosen region is computed for the selected rows alone.

`f(x)[i]` becomes `f(x[rows])[places]`, where `rows[places]` is `i`. All sites of a region share one `rows`, so no
element is computed in two ways, and two selections of one tensor still agree to the bit.
"""

from __future__ import annotations

import graphlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from symgraph.analysis.shapes import Axis, Lengths, as_scalar
from symgraph.graph import Apply, Graph, Op, Variable, inheriting
from symgraph.ops.assembly import concatenate, stack
from symgraph.ops.constants import constant
from symgraph.ops.gathering import Put, Take
from symgraph.ops.reduction import Cumulative, reduce
from symgraph.ops.slicing import Slice, along, take_slice
from symgraph.ops.views import alloc, iota, length_of, lengths_of, reshape, with_pattern
from symgraph.rewrites.sizing.regions import Method, Regions, RowRegion, key_of
from symgraph.tensor.subtensor import take


class _Narrow(NamedTuple):
    """The task of building a member on the selected rows. A bare node stands for the task of building it whole."""

    node: Apply


def narrowed(graph: Graph, regions: Regions, chosen: Mapping[RowRegion, Method], ops: Mapping[Apply, Op]) -> Graph:
    """`ops` has other ops for some nodes."""
    chosen = dict(chosen)
    while True:
        narrowing = _Narrowing(graph, regions, chosen, ops)
        try:
            order = list(graphlib.TopologicalSorter(narrowing.dependencies()).static_order())
        except graphlib.CycleError as cycle:  # one site's index is computed from what another site selects
            del chosen[next(task for task in cycle.args[1] if isinstance(task, RowRegion))]
        else:
            return narrowing.run(order)


class _Narrowing:
    def __init__(
        self, graph: Graph, regions: Regions, chosen: Mapping[RowRegion, Method], ops: Mapping[Apply, Op]
    ) -> None:
        self.graph, self.lanes, self.chosen, self.ops = graph, regions.lanes, chosen, ops
        self.region_of: dict[Variable, dict[int, RowRegion]] = {}
        for region in chosen:
            for variable, axis in region.members:
                self.region_of.setdefault(variable, {})[axis] = region
        self.sites = {site for region in chosen for site, _ in region.sites}
        # Members are rebuilt whole too, but only to be asked for their shapes.
        self.whole = {variable: variable for variable in graph.inputs}
        self.narrow: dict[Variable, Variable] = {}
        self.rows: dict[RowRegion, Variable | slice] = {}
        self.places: dict[tuple[Apply, int], Variable | slice] = {}
        self.lengths = Lengths()

    def dependencies(self) -> dict[Hashable, list[Hashable]]:
        nodes = set(self.graph.nodes)

        def whole(variables: Sequence[Variable]) -> list[Hashable]:
            return [variable.owner for variable in variables if variable.owner in nodes]

        def narrow(variables: Sequence[Variable]) -> list[Hashable]:
            return [*whole(variables), *(_Narrow(v.owner) for v in variables if v.owner and v in self.region_of)]

        tasks: dict[Hashable, list[Hashable]] = {}
        for node in self.graph.nodes:
            is_member = node.out in self.region_of
            tasks[node] = (narrow if node in self.sites and not is_member else whole)(node.inputs)
            if is_member:
                tasks[_Narrow(node)] = [*narrow(self.lanes[node.out].operands), *self.region_of[node.out].values()]
        for region in self.chosen:
            tasks[region] = [task for site, _ in region.sites for task in whole(site.inputs)]
        return tasks

    def run(self, order: Sequence[Hashable]) -> Graph:
        for task in order:
            if isinstance(task, RowRegion):
                self._choose_rows(task)
            elif isinstance(task, _Narrow):
                self._build_narrow(task.node)
            elif isinstance(task, Apply):
                self._build_whole(task)
        outputs = tuple(map(self._current, self.graph.outputs))
        return self.graph if outputs == self.graph.outputs else Graph(self.graph.inputs, outputs)

    def _current(self, variable: Variable) -> Variable:
        return self.whole.get(variable, variable)

    def _length(self, variable: Variable, axis: int) -> Variable:
        """A length, read from behind the members so that they need not be computed for it."""
        return as_scalar(self.lengths.source(Axis(self._current(variable), axis)))

    def _build_whole(self, node: Apply) -> None:
        op, inputs = node.primitive, [self._current(variable) for variable in node.inputs]
        if node in self.sites and node.out not in self.region_of:
            with inheriting(node.origin):
                self.whole[node.out] = self._select(node, self.narrow[node.inputs[0]], self._key(node))
        elif self.chosen and op.reads_only_shape and node.inputs[0].ndim and node.inputs[0].owner:
            with inheriting(node.origin):
                lengths = [self._length(node.inputs[0], axis) for axis in range(node.inputs[0].ndim)]
                result = lengths[measured.axis] if (measured := op.measured_axis(node)) else stack(lengths)
                self.whole[node.out] = with_pattern(result, node.out.broadcastable)
        elif node in self.ops or inputs != node.inputs:
            self.whole.update(zip(node.outputs, node.rebuilt(inputs, self.ops.get(node)).outputs, strict=True))

    def _build_narrow(self, node: Apply) -> None:
        lanes = self.lanes[node.out]
        operands = [self.narrow.get(variable, self._current(variable)) for variable in lanes.operands]
        done = [self.region_of.get(variable, {}) for variable in lanes.operands]
        if is_site := node in self.sites:
            # In `f(x)[i][j]`, the first selection is a site and a member, so its own index is narrowed in turn.
            operands[1:], done[1:] = self._key(node), [{}] * len(done[1:])
        with inheriting(node.origin):
            for axis, region in self.region_of[node.out].items():
                for position, own in enumerate(lanes.axes[axis]):
                    if own is not None and own not in done[position]:
                        operands[position] = _rows_of(operands[position], own, self.rows[region])
            self.narrow[node.out] = self._select(node, operands[0], operands[1:]) if is_site else lanes.build(operands)

    def _selector(self, site: Apply, axis: int) -> Any:
        chosen = key_of(site)[axis]
        if isinstance(chosen, Variable):
            return self._current(chosen)
        return slice(*(None if v is None else self._current(v) for v in (chosen.start, chosen.stop, chosen.step)))

    def _key(self, site: Apply) -> list[Any]:
        """Where the site finds its elements in its narrowed input."""
        return [self.places.get((site, axis), self._selector(site, axis)) for axis in range(len(key_of(site)))]

    def _select(self, site: Apply, x: Variable, key: Sequence[Any]) -> Variable:
        result = with_pattern(
            take_slice(x, key) if isinstance(site.op, Slice) else Take()(x, *key), site.out.broadcastable
        )
        result.name = site.out.name
        return result

    def _choose_rows(self, region: RowRegion) -> None:
        selectors = [self._selector(*site) for site in region.sites]
        if len(selectors) == 1 and isinstance(selectors[0], slice):
            self.rows[region], self.places[region.sites[0]] = selectors[0], slice(None)
            return
        (first, axis), named = region.sites[0], []
        with inheriting(first.origin):
            n = self._length(first.inputs[0], axis)
        for (site, _), chosen in zip(region.sites, selectors, strict=True):
            with inheriting(site.origin):
                # Indexing 0, 1, ..., n - 1 wraps a negative index, and raises the error for one that is out of range.
                positions = iota(n)
                positions.name = site.inputs[0].name
                is_array = isinstance(chosen, Variable) and chosen.ndim > 0
                named.append(Take()(positions, chosen) if is_array else take_slice(positions, [chosen]))
        with inheriting(first.origin):
            rows, places = _distinct(named, n) if self.chosen[region] == "distinct" else _listed(named, selectors)
        self.rows[region] = rows
        self.places.update(zip(region.sites, places, strict=True))


def _rows_of(x: Variable, axis: int, rows: Variable | slice) -> Variable:
    return take_slice(x, along(axis, rows)) if isinstance(rows, slice) else take(x, rows, axis)


def _listed(named: Sequence[Variable], selectors: Sequence[Any]) -> tuple[Variable, Sequence[Variable | slice]]:
    """The rows that the sites name, one after the other, and where each site finds its own."""
    flat = [with_pattern(reshape(positions, [-1]), [False]) for positions in named]
    places: list[Variable | slice] = []
    start: Variable = constant(0, dtype="int64")
    for positions, part, chosen in zip(named, flat, selectors, strict=True):
        count = length_of(part, 0)
        if isinstance(chosen, slice):
            places.append(slice(start, start + count))
        elif positions.ndim == 0:
            places.append(start)
        else:
            places.append(with_pattern(reshape(start + iota(count), lengths_of(positions)), positions.broadcastable))
        start = start + count
    return concatenate(flat), places


def _distinct(named: Sequence[Variable], n: Variable) -> tuple[Variable, Sequence[Variable | slice]]:
    """The rows that the sites name, each once and in order, and where each site finds its own."""
    zero, one = constant(0, dtype="int64"), constant(1, dtype="int64")
    is_named = with_pattern(alloc(zero, [n]), [False])
    for positions in named:
        is_named = Put("set")(is_named, one, positions)
    rank = Cumulative("sum", 0)(is_named) - one
    places = [Take()(rank, positions) for positions in named]
    rows = alloc(zero, [reduce("sum", is_named)])
    for positions, own in zip(named, places, strict=True):
        rows = Put("set")(rows, positions, own)
    return rows, places
