"""Reshapes loops whose innermost axis in memory is too short to fill vectors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from symgraph.backends.c.nests import LONGEST_SHUFFLED_STRIDE
from symgraph.backends.loops.ir import LoopNest, Reduction, Statement, Store
from symgraph.backends.loops.polynomial import coefficient
from symgraph.backends.loops.runs import Run
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.tensors import flat_offset
from symgraph.backends.loops.values import Buffer, Load

_LONGEST_SHORT_ROW = 100
_LARGEST_UNROLLED = 160  # values


def unrolled(loop: LoopNest, order: Sequence[Run]) -> LoopNest | None:
    """The loop with a tiny axis written out, if that turns strided stores into adjacent ones."""
    if len(order) < 2 or order[-1].axis in loop.ordered or any(isinstance(s, Reduction) for s in loop.writes):
        return None
    for axis in loop.axes:
        extent = axis.extent
        if axis is loop.row or axis in loop.outer or not isinstance(extent, int) or extent > LONGEST_SHUFFLED_STRIDE:
            continue
        strides = {
            (coefficient(s.place.offset, axis), coefficient(s.place.offset, order[-1].axis)) for s in loop.writes
        }
        if strides == {(1, extent)} and extent * len(loop.values) <= _LARGEST_UNROLLED:
            if not any(statement.place.operands for statement in loop.writes):
                statements = tuple(s for position in range(extent) for s in loop.at(axis, position).statements)
                return replace(loop.at(axis, 0), statements=statements)
    return None


def with_reductions_apart(sizes: Sizes, loop: LoopNest, order: Sequence[Run]) -> list[LoopNest] | None:
    """A loop that stores the terms of a whole tile, and loops that reduce them.

    Reducing a short row straight after storing it would wait for the stores, which costs more than the arithmetic.
    """
    if len(order) < 2 or loop.row is not loop.axes[len(loop.outer)] or loop.row in order[-1].axes or loop.ordered:
        return None
    if sizes.hint(order[-1].extent) > _LONGEST_SHORT_ROW:
        return None
    places = {s.place.buffer: s for s in loop.writes if isinstance(s, Store)}.values()
    stored = {store.value: store.place for store in places if not store.place.operands}
    statements: list[Statement] = []
    reductions = []
    for statement in loop.statements:
        value = statement.value
        is_short = isinstance(statement, Reduction) and order[-1].axis in statement.axes and value.dtype.is_float
        if not is_short or isinstance(value, Load):
            statements.append(statement)
            continue
        if value not in stored:
            offset = flat_offset([axis.expr for axis in loop.axes], [axis.extent for axis in loop.axes])
            stored[value] = Load(Buffer(value.dtype, loop.positions), offset)
            statements.append(Store(stored[value], value))
        reductions.append(LoopNest(loop.axes, (replace(statement, value=stored[value]),), loop.row, outer=loop.outer))
    return [replace(loop, statements=tuple(statements)), *reductions] if reductions else None
