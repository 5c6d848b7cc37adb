"""Chooses the order of a loop's axes, so that the innermost one suits vector instructions."""

from __future__ import annotations

from collections.abc import Collection

from symgraph.backends.loops.ir import LoopNest, Reduction
from symgraph.backends.loops.polynomial import atoms_of, coefficient
from symgraph.backends.loops.runs import Run, coalesce
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.values import Axis, Buffer, Compute, Integer, Load, Value, lookups_in

# The model's unit is one instruction. It assumes 64-byte vectors on every machine: its choices fix the order of sums.
_VECTOR_BYTES = 64
_LOOP_OVERHEAD = 3
_ROW_REDUCTION_OVERHEAD = 40
LONGEST_SHUFFLED_STRIDE = 4
FEWEST_REUSES = 16
SHORTEST_STAGED_RUN = 8


def runs_of(loop: LoopNest) -> list[Run]:
    groups = [loop.ordered, *(s.axes for s in loop.writes if isinstance(s, Reduction))]

    def may_join(outer: Axis, inner: Axis) -> bool:
        return inner is not loop.row and all((outer in group) == (inner in group) for group in groups)

    return coalesce(loop, [axis for axis in loop.axes if axis not in loop.outer], may_join)


def arrange(sizes: Sizes, loop: LoopNest, rows: int) -> list[Run]:
    """The loop's runs from outermost to innermost, for tiles of about `rows` rows."""
    runs = runs_of(loop)
    if len(runs) < 2:
        return runs
    ordered = [run for run in runs if run.axis in loop.ordered]
    choices = [run for run in reversed(runs) if run not in ordered[:-1]]
    lengths = {run: sizes.hint(run.extent_in_tile(loop.row, rows)) for run in choices}
    inner = min(choices, key=lambda run: cost_per_element(sizes, loop, run.axis, lengths[run]))
    return [*(run for run in runs if run is not inner), inner]


def varying_along(loop: LoopNest, axis: Axis) -> set[Value]:
    varying: set[Value] = set()
    for value in loop.values:
        position = value.offset if isinstance(value, Load) else value.expr if isinstance(value, Integer) else 0
        if axis in atoms_of(position) or not varying.isdisjoint(value.operands):
            varying.add(value)
    return varying


def cost_per_element(sizes: Sizes, loop: LoopNest, axis: Axis, length: int, adjacent: Collection[Buffer] = ()) -> float:
    """In instructions, with `axis` innermost. The `adjacent` buffers are taken to be laid out along it."""
    varying = varying_along(loop, axis)
    widths = [value.dtype.compute.itemsize for value in varying if value.dtype.is_float]
    lanes = _VECTOR_BYTES // max(widths, default=8)
    reductions = [s for s in loop.writes if isinstance(s, Reduction)]
    places = [value for value in varying if isinstance(value, Load)]
    places += [s.place for s in loop.writes if not (isinstance(s, Reduction) and axis in s.axes)]

    arithmetic = sum(value.scalar.cost for value in varying if isinstance(value, Compute)) + 2 * len(reductions)
    if loop.row is not None and sizes.hint(loop.row.extent) >= FEWEST_REUSES and length >= SHORTEST_STAGED_RUN:
        # What every row reads is copied once into the order that suits: see staging.py.
        read = (v for v in varying if isinstance(v, Load) and not v.operands and loop.row not in atoms_of(v.offset))
        adjacent = {*adjacent, *(load.buffer for load in read)}
    strides = [1 if place.buffer in adjacent else stride_along(sizes, place, axis, varying) for place in places]
    misses = sum(stride * place.dtype.itemsize >= _VECTOR_BYTES for stride, place in zip(strides, places, strict=True))
    scalar = arithmetic + len(places) + misses
    vector = arithmetic + sum(_vector_access(stride, lanes) for stride in strides) + misses * lanes
    if axis in loop.ordered:
        total = length * (scalar + 4)
    else:
        total = min(length * scalar, (2 * length // lanes + 1) // 2 * vector + length % (lanes // 2) * scalar)
    fixed = sum(v.scalar.cost if isinstance(v, Compute) else 1 for v in loop.values if v not in varying and v.operands)
    overhead = _LOOP_OVERHEAD + _ROW_REDUCTION_OVERHEAD * sum(axis in s.axes for s in reductions)
    return (total + fixed + overhead) / length


def stride_along(sizes: Sizes, place: Load, axis: Axis, varying: set[Value]) -> int:
    if any(lookup.value in varying for lookup in lookups_in(place.offset)):
        return _VECTOR_BYTES
    return abs(sizes.hint(coefficient(place.offset, axis)))


def _vector_access(stride: int, lanes: int) -> int:
    return 1 if stride <= 1 else 2 * stride if stride <= LONGEST_SHUFFLED_STRIDE else 2 * lanes
