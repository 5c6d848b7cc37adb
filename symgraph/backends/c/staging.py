"""Copies badly strided operands into the order that a loop reads them in, where the copy pays for itself."""

from __future__ import annotations

from collections.abc import Container, Sequence

from symgraph.backends.c.nests import (
    FEWEST_REUSES,
    LONGEST_SHUFFLED_STRIDE,
    SHORTEST_STAGED_RUN,
    stride_along,
    varying_along,
)
from symgraph.backends.loops.ir import LoopNest, Store
from symgraph.backends.loops.polynomial import Expr, atoms_of, coefficient, product
from symgraph.backends.loops.runs import Run
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.tensors import flat_offset
from symgraph.backends.loops.values import Axis, Buffer, Compute, Load, Value

_FAR_STRIDE_BYTES = 256
_PADDING = 16  # so that the rows of a copy fall into different cache sets
_COST_WORTH_VECTORS = 18


class Staging:
    """`written` holds the buffers that the loop's kernel writes."""

    def __init__(self, sizes: Sizes, loop: LoopNest, order: Sequence[Run], written: Container[Buffer]) -> None:
        self.sizes, self.loop, self.order = sizes, loop, order
        self._outer = [Run((axis,)) for axis in loop.outer]
        self._copies: dict[Value, Value] = {}
        self._shared: dict[tuple[Axis, ...], list[Store]] = {}
        self._gathered: list[Store] = []
        # Loops that copy one tile, each with its order. They run just before the loop.
        self.per_tile: list[tuple[LoopNest, list[Run]]] = []
        if order and loop.row is not None and order[-1].axis not in loop.ordered:
            if sizes.hint(order[-1].extent) >= SHORTEST_STAGED_RUN:
                self._choose(written)
        if self._gathered:
            self.per_tile.append((LoopNest(loop.axes, tuple(self._gathered), loop.row, outer=loop.outer), list(order)))
        # Loops that copy what every row reads. They run once, before the kernel.
        self.shared = [LoopNest(axes, tuple(stores), axes[0]) for axes, stores in self._shared.items()]
        self.staged_loop = loop.with_values(self._copies) if self._copies else loop

    def _choose(self, written: Container[Buffer]) -> None:
        inner = self.order[-1].axis
        varying = varying_along(self.loop, inner)
        is_expensive = sum(value.scalar.cost for value in varying if isinstance(value, Compute)) >= _COST_WORTH_VECTORS
        own = {access.buffer for access in self.loop.accesses if access.writes}
        for load in self.loop.values:
            if not isinstance(load, Load) or load not in varying or load.buffer in own:
                continue
            stride = stride_along(self.sizes, load, inner, varying)
            if stride < 2 or (not load.operands and load.buffer not in written and self._stage_strided(load, stride)):
                continue
            # One such load would keep the whole loop from being vectorised.
            if is_expensive and stride > LONGEST_SHUFFLED_STRIDE and load.buffer not in self._temporaries(written):
                rows_first = sorted(self.order, key=lambda run: self.loop.row not in run.axes)
                self._gathered.append(self._copy(load, [*self._outer, *rows_first], 0))

    def _temporaries(self, written: Container[Buffer]) -> Container[Buffer]:
        """A loop across the rows finds what its own kernel wrote already stored by columns."""
        return written if self.order[-1].axis is self.loop.row else ()

    def _stage_strided(self, load: Load, stride: int) -> bool:
        row = self.loop.row
        assert row is not None
        runs = [run for run in self.order if run.axis in atoms_of(load.offset)]
        axes = tuple(axis for run in runs for axis in run.axes)
        if row not in axes and self.sizes.hint(row.extent) >= FEWEST_REUSES:
            runs = [*(run for run in self._outer if run.axis in atoms_of(load.offset)), *runs]
            self._shared.setdefault(tuple(a for run in runs for a in run.axes), []).append(self._copy(load, runs, 0))
            return True
        adjacent = next((run for run in runs if coefficient(load.offset, run.axis) in (1, -1)), None)
        if adjacent is None or row not in runs[0].axes or stride * load.dtype.itemsize < _FAR_STRIDE_BYTES:
            return False
        if self.sizes.hint(adjacent.extent) < SHORTEST_STAGED_RUN:
            return False
        copy, outer = self._copy(load, [*self._outer, *runs], _PADDING), self.loop.outer
        transposing = LoopNest((*outer, *axes), (copy,), row, outer=outer)
        self.per_tile.append((transposing, [*(run for run in runs if run is not adjacent), adjacent]))
        return True

    def _copy(self, load: Load, runs: Sequence[Run], padding: int) -> Store:
        """The statement that copies `load` to a new buffer, which is laid out in the order of `runs`."""
        index = [flat_offset([a.expr for a in run.axes], [a.extent for a in run.axes]) for run in runs]
        shape: list[Expr] = [run.extent for run in runs]
        shape[-1] = shape[-1] + padding
        self._copies[load] = place = Load(Buffer(load.dtype, product(shape)), flat_offset(index, shape))
        return Store(place, load)
