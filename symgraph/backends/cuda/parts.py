"""Cuts the scheduler's kernels into parts, each of which has one way of using a grid of blocks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from symgraph.backends.cuda import layout as layouts
from symgraph.backends.cuda.layout import THREADS, WARP, Layout, ceiling, count, is_total, lay_out, reduced_axes
from symgraph.backends.loops.clustering import cluster
from symgraph.backends.loops.dependencies import relations
from symgraph.backends.loops.ir import Kernel, Loop, Product, Reduction, Repeat, Statement, kernels_in
from symgraph.backends.loops.polynomial import Atom, Expr, product
from symgraph.backends.loops.schedule import find_row_locals
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.tensors import flat_offset
from symgraph.backends.loops.values import Axis, Buffer, Load
from symgraph.ops.reduction import accumulator_dtype

# Which of a part's blocks this is, and which of those that share a reduction.
BLOCK, SPLIT = Atom(), Atom()

MOST_BUFFERS = 200  # with their sizes, they must fit the parameters of a launch
SHARED_BYTES = 40 * 1024  # of 48 KiB; reductions need 2

_MOST_BLOCKS = 4096
_TURNS_OF_A_LONE_BLOCK = 4
_FEW_ROWS = 128
_LONG_ROW = 32768
_ROWS_THAT_FILL_A_DEVICE = 8192


@dataclass(eq=False)
class Part(Kernel):
    """Loops on `blocks` blocks. A `team` of threads takes each row; with no team, the one loop has the whole grid.

    Its `row_local` buffers are in shared memory.
    """

    layouts: list[Layout] = field(default_factory=list)
    team: int | None = None
    blocks: Expr = 1

    @property
    def loops(self) -> list[Loop]:
        return [member for member in self.members if isinstance(member, Loop)]

    @property
    def is_patch(self) -> bool:
        return any(loop.commits == "patch" for loop in self.loops)

    def shared_length(self, buffer: Buffer) -> int:
        length = self.row_local[buffer]
        assert isinstance(length, int) and self.team is not None
        return length * THREADS // self.team

    @property
    def shared_bytes(self) -> int:
        return sum(self.shared_length(buffer) * buffer.item_bytes + layouts.VECTOR_BYTES for buffer in self.row_local)


def cut_into_parts(sizes: Sizes, block: Sequence[Kernel | Repeat]) -> list[Kernel | Repeat]:
    """The same work as Parts, and as kernels that are one Product."""
    steps = _cut_block(sizes, block)
    kernels = list(kernels_in(steps))
    find_row_locals(sizes, kernels)
    for kernel in kernels:
        candidates, kernel.row_local = kernel.row_local, {}
        if isinstance(kernel, Part) and kernel.team is not None:
            _fill_shared_memory(kernel, candidates)
    return steps


def _fill_shared_memory(part: Part, candidates: dict[Buffer, Expr]) -> None:
    for buffer, length in candidates.items():
        if isinstance(length, int) and length > 0:
            part.row_local[buffer] = length
            if part.shared_bytes > SHARED_BYTES:
                del part.row_local[buffer]


def _cut_block(sizes: Sizes, block: Sequence[Kernel | Repeat]) -> list[Kernel | Repeat]:
    steps: list[Kernel | Repeat] = []
    for step in block:
        if isinstance(step, Repeat):
            steps.append(Repeat(step.step, step.reverse, _cut_block(sizes, step.body)))
        elif isinstance(step.members[0], Product):
            steps.append(Kernel(step.members))
        else:
            loops = [piece for member in step.members for piece in _with_one_reduction_shape(member)]
            parts = [_part(sizes, group) for group in _groups(sizes, loops)]
            finishes = [finish for part in parts for finish in _finishes(sizes, part)]
            steps += [*parts, *finishes]
    return steps


def _with_one_reduction_shape(loop: Loop | Product) -> list[Loop]:
    """Reductions over further sets of axes get loops of their own, ahead of any store that could spoil their loads."""
    assert isinstance(loop, Loop)
    others = reduced_axes(loop)[1:]
    groups: dict[frozenset[Axis] | None, list[Statement]] = {axes: [] for axes in (*others, None)}
    for statement in loop.statements:
        is_other = isinstance(statement, Reduction) and statement.axes in others
        groups[statement.axes if is_other else None].append(statement)  # type: ignore[union-attr]
    return [replace(loop, statements=tuple(statements)) for statements in groups.values()] if others else [loop]


def _row_length(loop: Loop) -> Expr:
    return product(axis.extent for axis in loop.axes if axis is not loop.row)


def _groups(sizes: Sizes, loops: list[Loop]) -> list[list[Loop]]:
    """The loops that stay together, in an order that is correct."""
    if len(loops) == 1:
        return [loops]

    def suits_a_team(loop: Loop) -> bool:
        if any(loop.row in axes for axes in reduced_axes(loop)) or layouts.is_scatter(loop):
            return False
        rows = 1 if loop.row is None else sizes.hint(loop.row.extent)
        return rows >= _FEW_ROWS or layouts.typical(sizes, _row_length(loop)) < _LONG_ROW

    suitable = set(filter(suits_a_team, loops))

    def can_merge(first: list[Loop], second: list[Loop]) -> bool:
        buffers = {access.buffer for loop in (*first, *second) for access in loop.accesses}
        return first[0] in suitable and second[0] in suitable and len(buffers) <= MOST_BUFFERS

    edges, pairs = relations(sizes, [loop.accesses for loop in loops])
    return cluster([[loop] for loop in loops], edges, pairs, can_merge, list.__add__)


def _capped_blocks(positions: int, per_block: int) -> int:
    return max(1, min(ceiling(positions, per_block), _MOST_BLOCKS))


def _part(sizes: Sizes, loops: list[Loop]) -> Part:
    if len(loops) > 1:
        team = _team_size(sizes, loops)
        part = Part([*loops], layouts=[lay_out(sizes, loop, team, loop.row) for loop in loops], team=team)
        part.blocks = sizes.derived(_capped_blocks, part.rows, THREADS // team)
        return part
    layout = lay_out(sizes, loops[0], THREADS, may_split=True)
    return Part([*loops], layouts=[layout], blocks=_blocks(sizes, loops[0], layout))


def _blocks(sizes: Sizes, loop: Loop, layout: Layout) -> Expr:
    """For a loop with a grid of its own. A lone block is worth a few turns, since it can share a launch with any."""
    kept, per_block = count(layout.kept), layout.kept_lanes * (1 if layout.inner else layout.width)
    if layout.owners > 1:
        kept, per_block = sizes.derived(ceiling, kept, WARP) * layout.owners, THREADS // WARP
    elif isinstance(kept, int) and isinstance(loop.positions, int) and loop.positions <= layouts.LONE_BLOCK_TERMS:
        if kept <= layout.kept_lanes * _TURNS_OF_A_LONE_BLOCK:
            return 1
    return sizes.derived(_capped_blocks, kept, per_block) * layout.splits


def _team_size(sizes: Sizes, loops: list[Loop]) -> int:
    longest = max(loops, key=lambda loop: sizes.hint(_row_length(loop)))
    row = longest.row
    if row is not None and layouts.adjacent_axis(longest) is row and sizes.hint(row.extent) >= _ROWS_THAT_FILL_A_DEVICE:
        return 1
    return layouts.lanes_for(ceiling(sizes.hint(_row_length(longest)), lay_out(sizes, longest, THREADS, row).width))


def _finishes(sizes: Sizes, part: Part) -> list[Part]:
    """Make each reduction that blocks share write partial results, and return the parts that combine those."""
    finishes = []
    for position, (loop, layout) in enumerate(zip(part.loops, part.layouts, strict=True)):
        statements = list(loop.statements)
        for number, statement in enumerate(statements):
            if isinstance(statement, Reduction):
                which, shares = (BLOCK, part.blocks) if is_total(loop, statement) else (SPLIT, layout.splits)
                if shares != 1:
                    statements[number], finish = _in_two_stages(loop, statement, which, shares)
                    finishes.append(_part_that_finishes(sizes, finish))
        part.members[position] = replace(loop, statements=tuple(statements))
    return finishes


def _in_two_stages(loop: Loop, reduction: Reduction, which: Atom, shares: Expr) -> tuple[Reduction, Loop]:
    kept = [axis for axis in loop.axes if axis not in reduction.axes]
    shape = [shares, *(axis.extent for axis in kept)]
    partials = Buffer(accumulator_dtype(reduction.kind, reduction.value.dtype), product(shape))

    def partial(share: Atom) -> Load:
        return Load(partials, flat_offset([atom.expr for atom in (share, *kept)], shape))

    share = Axis(shares)
    second = replace(reduction, value=partial(share), axes=frozenset([share]))
    return replace(reduction, place=partial(which)), Loop((share, *kept), (second,), share)


def _part_that_finishes(sizes: Sizes, loop: Loop) -> Part:
    layout = lay_out(sizes, loop, THREADS)
    return Part([loop], layouts=[layout], blocks=_blocks(sizes, loop, layout) if layout.inner else 1)
