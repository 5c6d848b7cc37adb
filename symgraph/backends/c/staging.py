"""Copies badly strided operands into the order that a loop reads them in, where the copy pays for itself.

Badly strided results go the other way. The printer turns such copies into transpositions in registers.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace

from symgraph.backends.c.nests import (
    FEWEST_REUSES,
    LONGEST_SHUFFLED_STRIDE,
    SHORTEST_STAGED_RUN,
    stride_along,
    varying_along,
)
from symgraph.backends.loops.ir import LoopNest, Statement, Store
from symgraph.backends.loops.polynomial import Expr, atoms_of, coefficient, product
from symgraph.backends.loops.runs import Run
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.tensors import flat_offset
from symgraph.backends.loops.values import Axis, Buffer, Compute, Load, Value

_PADDING = 16  # so that the rows of a copy fall into different cache sets
_COST_WORTH_VECTORS = 18

Ordered = tuple[LoopNest, list[Run]]


class Staging:
    """`written` holds the buffers that the loop's kernel writes."""

    def __init__(self, sizes: Sizes, loop: LoopNest, order: Sequence[Run], written: Container[Buffer]) -> None:
        self.sizes, self.loop, self.order, self._written = sizes, loop, order, written
        self._outer = [Run((axis,)) for axis in loop.outer]
        self._copies: dict[Value, Value] = {}
        self._shared: dict[tuple[Axis, ...], list[Store]] = {}
        self._gathered: list[Store] = []
        # Loops that copy one tile, each with its order. They run just before the loop, or just after it.
        self.before: list[Ordered] = []
        self.after: list[Ordered] = []
        statements = loop.statements
        if order and loop.row is not None and order[-1].axis not in loop.ordered and not self._only_copies():
            if sizes.hint(order[-1].extent) >= SHORTEST_STAGED_RUN:
                self._stage_loads()
                statements = tuple(map(self._staged_store, statements))
        if self._gathered:
            self.before.append((LoopNest(loop.axes, tuple(self._gathered), loop.row, outer=loop.outer), list(order)))
        # Loops that copy what every row reads. They run once, before the kernel.
        self.shared = [LoopNest(axes, tuple(stores), axes[0]) for axes, stores in self._shared.items()]
        staged = replace(loop, statements=statements) if self.after else loop
        self.staged_loop = staged.with_values(self._copies) if self._copies else staged

    def _only_copies(self) -> bool:
        copies = self.loop.copies
        return copies is not None and all(self.loop.row in atoms_of(source.offset) for _, source in copies)

    def _stage_loads(self) -> None:
        inner = self.order[-1].axis
        varying = varying_along(self.loop, inner)
        is_expensive = sum(value.scalar.cost for value in varying if isinstance(value, Compute)) >= _COST_WORTH_VECTORS
        own = {access.buffer for access in self.loop.accesses if access.writes}
        for load in self.loop.values:
            if not isinstance(load, Load) or load not in varying or load.buffer in own:
                continue
            # A loop across the rows finds what its own kernel wrote already stored by columns.
            if inner is self.loop.row and load.buffer in self._written:
                continue
            stride = stride_along(self.sizes, load, inner, varying)
            if stride < 2 or (not load.operands and (self._shares(load) or self._transposes(load, stride))):
                continue
            # One such load would keep the whole loop from being vectorised.
            if is_expensive and stride > LONGEST_SHUFFLED_STRIDE:
                self._copies[load] = place = self._in_tile(load, self.order, 0)
                self._gathered.append(Store(place, load))

    def _runs_of(self, place: Load, runs: Sequence[Run]) -> list[Run]:
        return [run for run in runs if run.axis in atoms_of(place.offset)]

    def _shares(self, load: Load) -> bool:
        row, runs = self.loop.row, self._runs_of(load, [*self._outer, *self.order])
        axes = tuple(axis for run in runs for axis in run.axes)
        assert row is not None
        if row in axes or self.sizes.hint(row.extent) < FEWEST_REUSES or load.buffer in self._written:
            return False
        self._copies[load] = place = _laid_out(load, runs, 0)
        self._shared.setdefault(axes, []).append(Store(place, load))
        return True

    def _transposes(self, load: Load, stride: int) -> bool:
        if (runs := self._transposing_order(load, stride)) is None:
            return False
        self._copies[load] = place = self._in_tile(load, self._runs_of(load, self.order), _PADDING)
        self.before.append((self._copying(Store(place, load), runs), runs))
        return True

    def _staged_store(self, statement: Statement) -> Statement:
        if not isinstance(statement, Store) or statement.place.operands or self.loop.ordered:
            return statement
        place, inner = statement.place, self.order[-1].axis
        is_alone = sum(access.buffer is place.buffer for access in self.loop.accesses) == 1
        runs = self._transposing_order(place, stride_along(self.sizes, place, inner, set()))
        if runs is None or not is_alone or inner is self.loop.row or len(runs) < len(self.order):
            return statement
        staged = self._in_tile(place, self.order, _PADDING)
        self.after.append((self._copying(Store(place, staged), runs), runs))
        return replace(statement, place=staged)

    def _transposing_order(self, place: Load, stride: int) -> list[Run] | None:
        """If the place has adjacent elements along another run than the innermost, that run comes last."""
        runs = self._runs_of(place, self.order)
        adjacent = next((run for run in runs if coefficient(place.offset, run.axis) == 1), None)
        if adjacent is None or stride <= LONGEST_SHUFFLED_STRIDE or self.loop.row not in runs[0].axes:
            return None
        if self.sizes.hint(adjacent.extent) < SHORTEST_STAGED_RUN:
            return None
        return [*(run for run in runs if run is not adjacent), adjacent]

    def _copying(self, copy: Store, runs: Sequence[Run]) -> LoopNest:
        axes = tuple(axis for run in self.order if run in runs for axis in run.axes)
        return LoopNest((*self.loop.outer, *axes), (copy,), self.loop.row, outer=self.loop.outer)

    def _in_tile(self, like: Load, runs: Sequence[Run], padding: int) -> Load:
        """The rows come first, so that a tile needs only its own part."""
        return _laid_out(like, [*self._outer, *sorted(runs, key=lambda run: self.loop.row not in run.axes)], padding)


def _laid_out(like: Load, runs: Sequence[Run], padding: int) -> Load:
    """A place in a new buffer, which is in the order of `runs`."""
    index = [flat_offset([a.expr for a in run.axes], [a.extent for a in run.axes]) for run in runs]
    shape: list[Expr] = [run.extent for run in runs]
    shape[-1] = shape[-1] + padding
    return Load(Buffer(like.dtype, product(shape)), flat_offset(index, shape))
