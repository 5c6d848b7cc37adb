"""Fusion, at two levels.

Loops and products whose rows do not depend on each other join one kernel, which passes over each row several times
while it is in cache. Within a kernel, loops over the same axes then become one, and pass values in registers.

For example, `e = exp(x); y = e / e.sum(axis=1, keepdims=True); z = y.sum(axis=0) * 2` is lowered to:

    1  for i, j: e[i, j] = exp(x[i, j])        4  for i, j: t[j] += y[i, j]
    2  for i, j: s[i] += e[i, j]               5  for j: z[j] = t[j] * 2
    3  for i, j: y[i, j] = e[i, j] / s[i]

In 1 to 3, row i touches only row i of each buffer, so they join one kernel. So does 4, since no other member uses t.
Loop 5 needs every row's share of t, and stays apart. Inside the kernel, 1 and 2 merge, and so do 3 and 4, but 3 cannot
join 2, whose sum it needs. Nothing loads y any longer, so its store is dropped. e and s become row-local scratch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from symgraph.backends.loops.clustering import cluster
from symgraph.backends.loops.dependencies import Footprint, footprint, relations, rows_are_independent
from symgraph.backends.loops.ir import (
    Kernel,
    LoopNest,
    Member,
    Product,
    Program,
    Reduction,
    Repeat,
    RoutineCall,
    Watch,
    kernels_in,
)
from symgraph.backends.loops.polynomial import Expr
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.values import Buffer, Load, cost_of

# In values. Compilers take more than linear time over long functions, and registers run out.
_LARGEST_KERNEL = 800
_LARGEST_LOOP = 240
_MOST_STREAMS = 24
# The same in instructions, since maths routines are inlined.
_COSTLIEST_KERNEL = 1000
_COSTLIEST_LOOP = 240
_CHEAP_LOOP = 12

Block = list[Kernel | Repeat]


def schedule(program: Program) -> None:
    _drop_unread(program)
    program.body = _fuse(program.sizes, program.body)
    _drop_unread(program)


@dataclass
class _Candidate:
    """A kernel in the making. `step` is None for the point after which nothing can fail."""

    step: Kernel | Repeat | None
    is_open: bool = False
    size: int = 0
    cost: int = 0
    footprints: dict[Buffer, set[Footprint]] = field(default_factory=dict)


def _candidate(sizes: Sizes, step: Kernel | Repeat) -> _Candidate:
    if isinstance(step, Repeat):
        return _Candidate(Repeat(step.step, step.reverse, _fuse(sizes, step.body)))
    (member,) = step.members
    if isinstance(member, RoutineCall):
        return _Candidate(step)
    stands_alone = member.row is None if isinstance(member, Product) else member.commits == "scatter"
    candidate = _Candidate(step, not stands_alone, len(member.values) + 4, cost_of(member.values))
    if member.row is not None:
        for access in member.accesses:
            candidate.footprints.setdefault(access.buffer, set()).add(footprint(sizes, member, access))
    return candidate


def _fuse(sizes: Sizes, block: Block) -> Block:
    def can_merge(first: _Candidate, second: _Candidate) -> bool:
        if not (first.is_open and second.is_open) or first.size + second.size > _LARGEST_KERNEL:
            return False
        if first.cost + second.cost > _COSTLIEST_KERNEL:
            return False
        assert isinstance(first.step, Kernel) and isinstance(second.step, Kernel)
        return first.step.rows == second.step.rows and all(
            rows_are_independent(sizes, ours, theirs)
            for buffer, footprints in second.footprints.items()
            for theirs in footprints
            for ours in first.footprints.get(buffer, ())
        )

    def merge(first: _Candidate, second: _Candidate) -> _Candidate:
        assert isinstance(first.step, Kernel) and isinstance(second.step, Kernel)
        first.step.members += second.step.members
        first.size += second.size
        first.cost += second.cost
        for buffer, footprints in second.footprints.items():
            first.footprints.setdefault(buffer, set()).update(footprints)
        return first

    candidates = [_candidate(sizes, step) for step in block]
    fallible = [position for position, step in enumerate(block) if step.can_fail]
    safe_from = fallible[-1] + 1 if fallible else 0
    candidates.insert(safe_from, _Candidate(None))
    edges, pairs = relations(sizes, [candidate.step.accesses if candidate.step else [] for candidate in candidates])
    commits = [position + 1 for position, step in enumerate(block) if _commits(step)]
    if commits:
        edges += [(position, safe_from) for position in fallible] + [(safe_from, position) for position in commits]
    steps = [candidate.step for candidate in cluster(candidates, edges, pairs, can_merge, merge) if candidate.step]
    return [Kernel(_merge_loops(sizes, step.members)) if isinstance(step, Kernel) else step for step in steps]


def _commits(step: Kernel | Repeat) -> bool:
    return isinstance(step, Kernel) and any(isinstance(member, LoopNest) and member.commits for member in step.members)


def _merge_loops(sizes: Sizes, members: list[Member]) -> list[Member]:
    if len(members) == 1:
        return members
    edges, pairs = relations(sizes, [member.accesses for member in members])
    return cluster(members, edges, pairs, _can_share_a_body, _one_body)


def _can_share_a_body(first: Member, second: Member) -> bool:
    if not (isinstance(first, LoopNest) and isinstance(second, LoopNest)) or first.ordered or second.ordered:
        return False
    if (first.axes, first.row) != (second.axes, second.row):
        return False
    values = {*first.values, *second.values}
    # A cheap loop may always join, so that a copy or a sum after a costly formula needs no temporary.
    is_costly = cost_of(values) > max(
        _COSTLIEST_LOOP, cost_of(first.values) + _CHEAP_LOOP, cost_of(second.values) + _CHEAP_LOOP
    )
    if len(values) > _LARGEST_LOOP or is_costly:
        return False
    streams = {access.buffer for access in (*first.accesses, *second.accesses) if access.buffer.size != 1}
    reduced = {statement.place.buffer for statement in first.writes if isinstance(statement, Reduction)}
    return len(streams) <= _MOST_STREAMS and all(
        ours.offset == theirs.offset and ours.buffer not in reduced
        for ours in first.accesses
        for theirs in second.accesses
        if ours.buffer is theirs.buffer and (ours.writes or theirs.writes)
    )


def _one_body(first: Member, second: Member) -> Member:
    """The second loop takes the values that the first stores, instead of loading them."""
    assert isinstance(first, LoopNest) and isinstance(second, LoopNest)
    stored = {statement.place.buffer: statement.value for statement in first.writes}
    loads = [value for value in second.values if isinstance(value, Load) and value.buffer in stored]
    statements = second.with_values({load: stored[load.buffer] for load in loads}).statements
    return replace(first, statements=(*first.statements, *statements), commits=first.commits or second.commits)


def _drop_unread(program: Program) -> None:
    """Remove writes to temporaries that nothing reads."""
    kernels = list(kernels_in(program.body))
    reads = Counter(access.buffer for kernel in kernels for access in kernel.accesses if not access.writes)

    def is_read(place: Load) -> bool:
        return place.buffer.role != "temporary" or reads[place.buffer] > 0

    def pruned(member: Member) -> Member | None:
        if isinstance(member, RoutineCall):
            return member
        if isinstance(member, Product):
            return member if is_read(member.c) else None
        kept = tuple(s for s in member.statements if isinstance(s, Watch) or is_read(s.place))
        return member if kept == member.statements else replace(member, statements=kept) if kept else None

    for kernel in reversed(kernels):
        members = []
        for member in reversed(kernel.members):
            remaining = pruned(member)
            if remaining is not member:
                reads.subtract(access.buffer for access in member.accesses if not access.writes)
                reads.update(access.buffer for access in (remaining.accesses if remaining else ()) if not access.writes)
            if remaining is not None:
                members.append(remaining)
        kernel.members = members[::-1]
    program.body = _without_empty_steps(program.body)


def _without_empty_steps(block: Sequence[Kernel | Repeat]) -> Block:
    for step in block:
        if isinstance(step, Repeat):
            step.body = _without_empty_steps(step.body)
    return [step for step in block if (step.body if isinstance(step, Repeat) else step.members)]


def find_row_locals(sizes: Sizes, kernels: Sequence[Kernel]) -> None:
    """Fill in each kernel's `row_local`."""
    users = Counter(buffer for kernel in kernels for buffer in {access.buffer for access in kernel.accesses})
    for kernel in kernels:
        if any(isinstance(member, RoutineCall) for member in kernel.members):
            continue  # the tasks that a routine starts use each thread's scratch from its beginning
        strides: dict[Buffer, Expr | None] = {}
        for member in kernel.members:
            for access in member.accesses:
                buffer = access.buffer
                if buffer.role == "temporary" and users[buffer] == 1:
                    stride = buffer.size if member.row is None else _row_stride(sizes, footprint(sizes, member, access))
                    strides[buffer] = stride if strides.get(buffer, stride) == stride else None
        kernel.row_local = {buffer: stride for buffer, stride in strides.items() if stride is not None}


def _row_stride(sizes: Sizes, touched: Footprint) -> Expr | None:
    stays_in_row = all(
        sizes.assume_unless_empty(*pair, touched.elements)
        for pair in ((touched.low, 0), (touched.stride - 1, touched.high))
    )
    return touched.stride if stays_in_row else None
