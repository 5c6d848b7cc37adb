"""Loops that follow indices from data: rows are fetched ahead, and a scatter is shared out by its destinations.

Rows that repeat in a scatter have to be added in order. So each task goes through all the indices, and takes those
whose rows it owns. The bits of the result do not depend on the number of tasks.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from symgraph.backends.loops.ir import Kernel, LoopNest
from symgraph.backends.loops.polynomial import atoms_of, coefficient, substitute
from symgraph.backends.loops.runs import Run
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.values import Buffer, Checked, Load, Substitution, Value, bounds, lookups_in

_SHORTEST_ROW = 8  # with less, going through the indices is most of the work
_LONGEST_ROW = 511  # longer ones are shared out by columns
_LEAST_WORK_PER_TASK = 400_000
_MOST_TASKS = 16
_MOST_ROWS_PER_BLOCK = 64
_BLOCKS_PER_TASK = 8
_LEAST_FETCHED_BYTES = 1 << 20  # a smaller table stays in the cache
_ROW_BYTES_FETCHED = range(32, 2049)  # the processor foresees the rest of a longer row


class Owners(NamedTuple):
    """Row r of each destination belongs to task `r // block % tasks`."""

    tasks: int
    block: int


def owners_of(sizes: Sizes, kernel: Kernel, threads: int) -> Owners | None:
    loops = [m for m in kernel.members if isinstance(m, LoopNest) and m.scatter_index and m.ordered and m.row]
    if len(loops) < len(kernel.members) or threads == 1:
        return None
    strides: dict[Buffer, object] = {}
    written = {access.buffer for access in kernel.accesses if access.writes}
    for loop in loops:
        places = {(statement.place.buffer, statement.place.offset) for statement in loop.writes}
        if any(a.buffer in written and (a.buffer, a.offset) not in places for a in loop.accesses):
            return None
        assert loop.scatter_index is not None
        columns = sizes.hint(loop.positions) // sizes.hint(loop.scatter_index.buffer.size)
        if set(atoms_of(loop.scatter_index.offset)) & set(loop.axes) != loop.ordered:
            return None
        if not _SHORTEST_ROW <= columns <= _LONGEST_ROW:
            return None
        for buffer, offset in places:
            (lookup,) = lookups_in(offset)
            stride = coefficient(offset, lookup)
            low, high = bounds(sizes, substitute(offset, {lookup: 0}))
            is_in_row = sizes.assume_at_least(low, 0) and sizes.assume_at_least(stride - 1, high)
            if not is_in_row or strides.setdefault(buffer, stride) != stride:
                return None
    tasks = min(threads, _MOST_TASKS, sum(sizes.hint(loop.work) for loop in loops) // _LEAST_WORK_PER_TASK)
    if tasks < 2:
        return None
    rows = min(sizes.hint(lookups_in(loop.writes[0].place.offset)[0].extent) for loop in loops)
    block = max(1, min(_MOST_ROWS_PER_BLOCK, rows // (_BLOCKS_PER_TASK * tasks)))
    return Owners(tasks, 1 << (block.bit_length() - 1))


def rows_to_fetch(sizes: Sizes, loop: LoopNest, runs: Sequence[Run], local: Container[Buffer]) -> list[Load]:
    """The rows of large tables that the last run walks along, one for each position of the run before it."""
    if len(runs) < 2 or sizes.hint(loop.positions) * 4 < _LEAST_FETCHED_BYTES:
        return []
    # Fetching ahead cannot fail, so it needs no check of the index.
    known: dict[Value, Value] = {value: value.index for value in loop.values if isinstance(value, Checked)}
    unchecked, written = Substitution(known=known), {statement.place.buffer for statement in loop.writes}
    places: dict[object, Load] = {}
    for load in (*loop.values, *(statement.place for statement in loop.writes)):
        if not isinstance(load, Load) or len(load.operands) != 1 or coefficient(load.offset, runs[-1].axis) != 1:
            continue
        index = known.get(load.operands[0], load.operands[0])
        if not isinstance(index, Load) or index.operands or index.buffer in written:
            continue
        if index.buffer in local or load.buffer in local:
            continue
        is_picked = runs[-2].axis in atoms_of(index.offset) and runs[-1].axis not in atoms_of(index.offset)
        is_short = sizes.hint(runs[-1].extent) * load.dtype.itemsize in _ROW_BYTES_FETCHED
        if is_picked and is_short and sizes.hint(load.buffer.bytes) >= _LEAST_FETCHED_BYTES:
            places.setdefault((load.buffer, index.buffer, index.offset), unchecked.place(load))
    return list(places.values())
