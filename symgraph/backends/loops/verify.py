"""Checks that a program is well formed, after the transformations that fuse, cut and tile it.

It works with the sizes of the call that caused the compile, in plain integers, and so shares no reasoning with the
scheduler, which has to hold for other sizes too. Tests and `mode=compare` run it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, product

from symgraph.backends.loops.ir import Kernel, LoopNest, Member, MemoryAccess, Product, Repeat, RoutineCall, row_axes
from symgraph.backends.loops.polynomial import Atom, Expr, atoms_of, coefficient, substitute
from symgraph.backends.loops.sizes import Size, Sizes
from symgraph.backends.loops.values import Axis, Buffer, Counter, ScanIndex


class MalformedProgram(Exception):
    pass


def verify(
    sizes: Sizes, body: Sequence[Kernel | Repeat], counters: Callable[[Kernel], Mapping[Atom, Expr]] = lambda _: {}
) -> None:
    """`counters` gives the extents of those that a back end adds to a kernel, such as the number of its task."""
    _Verifier(sizes, counters).block(body, frozenset())


def _require(condition: bool, member: Member, problem: str) -> None:
    if not condition:
        ops = ", ".join(dict.fromkeys(str(node.op) for node in member.nodes if node))
        raise MalformedProgram(f"A {type(member).__name__} of {ops or 'a copy'} {problem}.")


def _sums_over_rows(member: Member, buffer: Buffer) -> bool:
    if isinstance(member, Product):
        return member.row in member.depth and member.c.buffer is buffer
    return isinstance(member, LoopNest) and any(
        member.crosses_rows(statement) and statement.place.buffer is buffer for statement in member.writes
    )


class _Verifier:
    def __init__(self, sizes: Sizes, counters: Callable[[Kernel], Mapping[Atom, Expr]]) -> None:
        self._value, self._counters_of = sizes.present, counters
        self._counters: Mapping[Atom, Expr] = {}
        self._written: set[Buffer] = set()

    def block(self, steps: Sequence[Kernel | Repeat], scans: frozenset[ScanIndex]) -> None:
        for step in steps:
            if isinstance(step, Repeat):
                self.block(step.body, scans | {step.step})
                continue
            self._counters = self._counters_of(step)
            for member in step.members:
                self._member(member, scans)
            cut = [member for member in step.members if member.row is not None and self._runs(member)]
            for first, second in combinations(cut, 2):
                self._rows_are_independent(first, second)

    def _runs(self, member: Member) -> bool:
        counters = [a for access in member.accesses for a in atoms_of(access.offset) if isinstance(a, Counter)]
        return all(self._value(counter.extent) > 0 for counter in (*member.axes, *counters))

    def _member(self, member: Member, scans: frozenset[ScanIndex]) -> None:
        cut = [axis for axis in (*member.outer, member.row) if axis is not None]
        _require(all(axis in member.axes for axis in cut), member, "is cut along an axis that it does not have")
        if isinstance(member, LoopNest):
            _require(member.ordered.isdisjoint(cut), member, "is cut along an axis that must run in order")
        if isinstance(member, RoutineCall):  # which lists its results among what it may read
            self._written.update(access.buffer for access in member.accesses if access.writes)
        runs = self._runs(member)
        for access in member.accesses:
            for atom in atoms_of(access.offset):
                is_loose = isinstance(atom, Axis) and atom not in member.axes and not isinstance(member, RoutineCall)
                is_loose |= isinstance(atom, ScanIndex) and atom not in scans
                _require(not is_loose, member, "uses the position of a loop that it is not in")
            if runs:
                low, high = self._range(access.offset)
                size = self._value(access.buffer.size)
                _require(0 <= low and high < size, member, f"touches elements {low} to {high} of {size}")
            is_unset = access.buffer.role in ("temporary", "result") and access.buffer not in self._written
            _require(access.writes or not is_unset or not runs, member, "reads a buffer that nothing has written")
        self._written.update(access.buffer for access in member.accesses if access.writes)

    def _range(self, offset: Expr) -> tuple[int, int]:
        counters = [atom for atom in atoms_of(offset) if not isinstance(atom, Size)]
        low = high = self._value(substitute(offset, dict.fromkeys(counters, 0)))
        for atom in counters:
            extent = atom.extent if isinstance(atom, Counter) else self._counters[atom]
            reach = self._value(coefficient(offset, atom)) * (self._value(extent) - 1)
            low, high = low + min(reach, 0), high + max(reach, 0)
        return low, high

    def _rows_are_independent(self, first: Member, second: Member) -> None:
        """No row of one member touches what another row of the other writes."""
        ours, theirs = ([self._value(axis.extent) for axis in row_axes(member)] for member in (first, second))
        _require(ours == theirs, second, f"has {theirs} rows in a kernel of {ours}")
        for one, other in product(first.accesses, second.accesses):
            if one.buffer is not other.buffer or not (one.writes or other.writes):
                continue
            is_partial = _sums_over_rows(first, one.buffer) or _sums_over_rows(second, one.buffer)
            _require(not is_partial, second, "shares a buffer with a sum over all the rows")
            (strides, low, high), (other_strides, *ends) = self._row(first, one), self._row(second, other)
            reach = max(high - ends[0], ends[1] - low)
            for stride, other_stride, extent in sorted(zip(strides, other_strides, ours, strict=True)):
                if extent > 1:
                    _require(stride == other_stride > reach, second, "touches what another row writes")
                    reach += stride * (extent - 1)

    def _row(self, member: Member, access: MemoryAccess) -> tuple[list[int], int, int]:
        """The strides of the rows, and the range of the first one, at the first step of any scan."""
        axes = row_axes(member)
        fixed = [*axes, *(atom for atom in atoms_of(access.offset) if isinstance(atom, ScanIndex))]
        strides = [self._value(coefficient(access.offset, axis)) for axis in axes]
        return strides, *self._range(substitute(access.offset, dict.fromkeys(fixed, 0)))
