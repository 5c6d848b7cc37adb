"""Copies badly strided operands into the order that a loop reads them in, where the copy pays for itself."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from symgraph.backends.c.nests import Run
from symgraph.backends.loops.ir import Loop, Store
from symgraph.backends.loops.polynomial import Expr, atoms_of, coefficient, product
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.tensors import flat_offset
from symgraph.backends.loops.values import Axis, Buffer, Load, Value

_FEWEST_REUSES = 16
_SHORTEST_RUN = 8
_FAR_STRIDE_BYTES = 256
_PADDING = 16  # so that the rows of a copy fall into different cache sets


class Staged(NamedTuple):
    loop: Loop
    # Copies that every row reads, which run once before the kernel.
    shared: list[Loop]
    # Copies of one tile, each with its order, which run just before the loop.
    transposed: list[tuple[Loop, list[Run]]]


def stage(sizes: Sizes, loop: Loop, order: Sequence[Run], written: Container[Buffer]) -> Staged:
    """`written` holds the buffers that the loop's kernel writes."""
    if len(order) < 2 or loop.row is None or loop.row in order[-1].axes or order[-1].axis in loop.ordered:
        return Staged(loop, [], [])
    inner = order[-1].axis
    shared: dict[tuple[Axis, ...], list[Store]] = {}
    transposed = []
    copies: dict[Value, Value] = {}
    for load in loop.values:
        if not isinstance(load, Load) or load.operands or load.buffer in written:
            continue
        stride = abs(sizes.hint(coefficient(load.offset, inner)))
        runs = [run for run in order if run.axis in atoms_of(load.offset)]
        axes = tuple(axis for run in runs for axis in run.axes)
        adjacent = [run for run in runs if coefficient(load.offset, run.axis) in (1, -1)]
        if stride < 2 or _length(sizes, order[-1]) < _SHORTEST_RUN:
            continue
        if loop.row not in axes and sizes.hint(loop.row.extent) >= _FEWEST_REUSES:
            copies[load] = place = _place(load.dtype, runs, 0)
            shared.setdefault(axes, []).append(Store(place, load))
        elif loop.row in runs[0].axes and stride * load.buffer.item_bytes >= _FAR_STRIDE_BYTES and adjacent:
            if _length(sizes, adjacent[0]) >= _SHORTEST_RUN:
                copies[load] = place = _place(load.dtype, runs, _PADDING)
                others = [run for run in runs if run is not adjacent[0]]
                transposed.append((Loop(axes, (Store(place, load),), loop.row), [*others, adjacent[0]]))
    before = [Loop(axes, tuple(stores), axes[0]) for axes, stores in shared.items()]
    return Staged(loop.with_values(copies) if copies else loop, before, transposed)


def _length(sizes: Sizes, run: Run) -> int:
    return sizes.hint(product(axis.extent for axis in run.axes))


def _place(dtype: str, runs: Sequence[Run], padding: int) -> Load:
    """An element of a new buffer that is laid out in the order of `runs`."""
    index = [flat_offset([a.expr for a in run.axes], [a.extent for a in run.axes]) for run in runs]
    shape: list[Expr] = [product(axis.extent for axis in run.axes) for run in runs]
    shape[-1] = shape[-1] + padding
    return Load(Buffer(dtype, product(shape)), flat_offset(index, shape))
