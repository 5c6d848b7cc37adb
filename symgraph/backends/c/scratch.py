"""Lays out the long rows that a kernel with products keeps in scratch memory, so that they stay in the cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from functools import partial

from symgraph.backends.loops.ir import Kernel, LoopNest, Member, Product, RoutineCall, Store, row_axes
from symgraph.backends.loops.polynomial import Expr, product, substitute
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.tensors import flat_offset
from symgraph.backends.loops.values import Buffer, Load, Substitution

_SHORTEST_ROW_BYTES = 1024
_PADDING = 16  # so that the rows of a tile fall into different cache sets


def with_compact_scratch(sizes: Sizes, kernel: Kernel, padded: Collection[Buffer] = ()) -> Kernel:
    """Long rows are padded, as are those of `padded`, and a loop writes over the row that it is the last to read."""
    products = [member for member in kernel.members if isinstance(member, Product)]
    if not products or any(member.is_folded or member.row in member.batch for member in products):
        return kernel
    lengths = {
        buffer: length
        for buffer, length in kernel.row_local.items()
        if buffer in padded or sizes.hint(length) * buffer.dtype.itemsize >= _SHORTEST_ROW_BYTES
    }
    rows = product(kernel.outer) * kernel.rows
    homes = {buffer: Buffer(buffer.dtype, rows * (length + _PADDING)) for buffer, length in lengths.items()}
    for buffer, source in _overwrites(kernel, lengths).items():
        homes[buffer] = homes[source]

    def moved(member: Member, load: Load) -> Load:
        if load.buffer not in homes:
            return load
        axes = row_axes(member)
        row = flat_offset([axis.expr for axis in axes], [axis.extent for axis in axes])
        column = substitute(load.offset, dict.fromkeys(axes, 0))
        return Load(homes[load.buffer], row * (lengths[load.buffer] + _PADDING) + column)

    return Kernel(
        [m if isinstance(m, RoutineCall) else m.rebuilt(Substitution(moved=partial(moved, m))) for m in kernel.members]
    )


def _overwrites(kernel: Kernel, lengths: dict[Buffer, Expr]) -> dict[Buffer, Buffer]:
    """For each buffer that can take the place of another, that other."""
    last_user = {access.buffer: member for member in kernel.members for access in member.accesses}
    writes = Counter(access.buffer for access in kernel.accesses if access.writes)
    found: dict[Buffer, Buffer] = {}
    for loop in (member for member in kernel.members if isinstance(member, LoopNest) and not member.ordered):
        offsets: dict[Buffer, set[Expr]] = {}
        for access in loop.accesses:
            offsets.setdefault(access.buffer, set()).add(access.offset)
        written = {statement.place.buffer for statement in loop.writes}
        free = [
            buffer for buffer in offsets if buffer in lengths and last_user[buffer] is loop and buffer not in written
        ]
        for buffer in (statement.place.buffer for statement in loop.writes if isinstance(statement, Store)):
            if buffer in lengths and writes[buffer] == 1:
                layout = buffer.dtype, lengths[buffer], offsets[buffer]
                for source in [other for other in free if (other.dtype, lengths[other], offsets[other]) == layout][:1]:
                    found[buffer] = source
                    free.remove(source)
    return found
