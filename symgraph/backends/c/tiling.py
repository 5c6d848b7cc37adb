"""Cuts kernels into tiles that fit the cache and tasks for the threads, and gives reductions their accumulators.

Every choice here follows from the shapes alone, so results do not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from symgraph.backends.c.across_rows import FEWEST_ROWS, across_rows, rows_innermost
from symgraph.backends.c.gathers import Owners, owners_of
from symgraph.backends.c.nests import arrange, runs_of
from symgraph.backends.c.scratch import with_compact_scratch
from symgraph.backends.c.short_axes import unrolled, with_reductions_apart
from symgraph.backends.c.skipping import Window, with_window
from symgraph.backends.c.staging import Ordered, Staging
from symgraph.backends.loops.ir import Kernel, LoopNest, Member, Product, Reduction, Repeat, Statement, Store
from symgraph.backends.loops.polynomial import Atom, Expr, atoms_of, ceiling, coefficient, product
from symgraph.backends.loops.runs import Run
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.values import Axis, Buffer, Load, Lookup, convert, neutral

TASK = Atom()
SPLIT = Atom()  # which of the tasks that share one position of the outer axes

_TILE_BYTES = 48 * 1024
_CACHE_LINE = 64
_TALLEST_PRODUCT_TILE = 96
_OPERAND_READS_PER_TILE = 4
_TASKS_PER_PRODUCT_TILE = 32
_WORK_PER_TASK = 120_000
_MOST_TASKS = 128
_WORK_PER_PARTIAL = 2000  # each element of a task's partial result is cleared, and added up afterwards
# For a product that adds up over the rows, of which each split has a partial result.
_FEWEST_ROWS_PER_SPLIT = 256
_FEWEST_SPLIT_TASKS = 8
_MOST_SPLIT_TASKS = 64
_CHEAP_PARTIAL_BYTES = 2 << 20


@dataclass(frozen=True, eq=False)
class Accumulation(Reduction):
    """A reduction that is combined with what `place` already holds."""


@dataclass(eq=False)
class TiledKernel(Kernel):
    tile: Expr = 1
    tasks: Expr = 1
    splits: Expr = 1
    window: Window | None = None
    owners: Owners | None = None  # then each task has one tile of all the rows
    # Loops that each task runs before its first tile. They are also among the members.
    per_task: list[LoopNest] = field(default_factory=list)
    orders: dict[Member, list[Run]] = field(default_factory=dict)

    @property
    def rows(self) -> Expr:
        return next((member.row.extent for member in self.members if member.row is not None), 1)

    @property
    def counters(self) -> dict[Atom, Expr]:
        return {TASK: self.tasks, SPLIT: self.splits}

    @property
    def is_tiled(self) -> bool:
        return self.tile != self.rows or bool(self.outer)


def tile_block(sizes: Sizes, block: Sequence[Kernel | Repeat], threads: int = 1) -> list[Kernel | Repeat]:
    steps: list[Kernel | Repeat] = []
    for step in block:
        if isinstance(step, Repeat):
            steps.append(replace(step, body=tile_block(sizes, step.body, threads)))
        elif (owners := owners_of(sizes, step, threads)) is not None:
            steps.append(_by_owners(step, owners))
        else:
            steps += _Tiler(sizes, step).kernels()
    return steps


def _by_owners(kernel: Kernel, owners: Owners) -> TiledKernel:
    tiled = TiledKernel(kernel.members, tile=kernel.rows, tasks=owners.tasks, owners=owners)
    for loop in kernel.members:
        assert isinstance(loop, LoopNest)
        tiled.orders[loop] = sorted(runs_of(loop), key=lambda run: run.axis not in loop.ordered)
    return tiled


def _rows_per_tile(rows: int, row_bytes: int, operand_bytes: int, tasks: int, granule: int) -> int:
    """As many rows as fit the cache, but enough tiles for the tasks, and a divisor of `rows` if one is near.

    A matrix product reads its right operand once per tile, so the bigger that is, the taller the tiles.
    """
    rows, row_bytes = max(rows, 1), max(row_bytes, 1)  # a length that is an argument may be zero
    tile = max(
        _TILE_BYTES // row_bytes, min(_OPERAND_READS_PER_TILE * operand_bytes // row_bytes, _TALLEST_PRODUCT_TILE)
    )
    if tasks > 1:
        tile = min(tile, ceiling(rows, max(2, tasks // _TASKS_PER_PRODUCT_TILE) if operand_bytes else tasks))
    tile = max(tile, granule)
    if tile >= rows:
        return rows
    step = 64 if tile >= 256 else 16 if tile >= 32 else 8 if tile >= 16 else 1
    tile = max(tile // step * step, granule)
    evenly = (n for n in range(tile, tile // 2, -step) if n >= granule and rows % n == 0 and (rows // n) % 2 == 0)
    return next(evenly, tile)


def _useful_tasks(work: int, partial_elements: int) -> int:
    return max(1, min(_MOST_TASKS, work // max(_WORK_PER_TASK, _WORK_PER_PARTIAL * partial_elements)))


def _share(tasks: int, positions: int) -> int:
    return ceiling(tasks, max(positions, 1))


def _split_count(positions: int, rows: int, tile: int, terms: int, result_bytes: int) -> int:
    """How many tasks share each of the outer `positions`. Each element of the result has so many `terms`."""
    cheap = min(_share(_MOST_SPLIT_TASKS, positions), _CHEAP_PARTIAL_BYTES // max(result_bytes, 1))
    most = min(max(cheap, _share(_FEWEST_SPLIT_TASKS, positions)), terms // _FEWEST_ROWS_PER_SPLIT, ceiling(rows, tile))
    return 1 << (max(most, 1).bit_length() - 1)


def _task_count(positions: int, rows: int, tile: int, useful: int) -> int:
    """A power of two, since such a number of cores is common, unless each tile is a task."""
    tiles = max(1, positions * ceiling(rows, tile))
    return tiles if tiles <= useful else 1 << (useful.bit_length() - 1)


class _Tiler:
    def __init__(self, sizes: Sizes, kernel: Kernel) -> None:
        self.sizes, self.kernel = sizes, kernel
        self.tiled = TiledKernel([])
        self.before: list[LoopNest] = []
        self.combiners: list[LoopNest] = []
        turned = across_rows(sizes, kernel)
        self.is_across_rows = turned is not None
        if turned is not None:
            self.kernel = turned
            self._choose_tile()
        elif kernel.members[0].row is not None:
            self._choose_tile()
            wide: set[Buffer] = set()
            if (skipping := with_window(sizes, kernel)) is not None:
                self.before, kernel, self.tiled.window, wide = skipping
            self.kernel = with_compact_scratch(sizes, kernel, wide)
        self.written = {access.buffer for access in self.kernel.accesses if access.writes}
        self.is_tiled = self.tiled.tile != kernel.rows or bool(kernel.outer)

    def _choose_tile(self) -> None:
        sizes, members, rows = self.sizes, self.kernel.members, self.kernel.rows
        if len(members) == 1 and isinstance(members[0], Product) and not members[0].batch:
            self.tiled.tile = rows  # the runtime shares it out better
            return
        reductions = [s for m in members if isinstance(m, LoopNest) for s in m.writes if m.crosses_rows(s)]
        work = sum(member.work for member in members)
        useful = sizes.derived(_useful_tasks, work, sum(s.place.buffer.size for s in reductions))
        granule = FEWEST_ROWS if self.is_across_rows else max(map(self._granule, members))
        # Every loop passes over the scratch of a whole tile, which should stay in the level 1 cache.
        row_bytes = self._row_bytes() * (2 if self.is_across_rows else 1)
        products = [m for m in members if isinstance(m, Product) and m.row not in m.batch]
        operand_bytes = sum(map(_fixed_bytes, products))
        outer = product(self.kernel.outer)
        wanted = sizes.derived(_share, useful, outer)
        tile = self.tiled.tile = sizes.derived(_rows_per_tile, rows, row_bytes, operand_bytes, wanted, granule)
        if summing := [member for member in products if member.row in member.depth]:
            terms, result_bytes = (
                product(axis.extent for axis in summing[0].depth),
                sum(m.c.buffer.bytes for m in summing),
            )
            self.tiled.splits = sizes.derived(_split_count, outer, rows, tile, terms, result_bytes)
            self.tiled.tasks = sizes.derived(max, outer * self.tiled.splits, 1)
        else:
            self.tiled.tasks = sizes.derived(_task_count, outer, rows, tile, useful)

    def _row_bytes(self) -> Expr:
        """How much memory one row brings into the cache."""
        touched: dict[tuple[Buffer, bool], Expr] = {}
        for member in self.kernel.members:
            for access in member.accesses:
                atoms = atoms_of(access.offset)
                if member.row in atoms or any(isinstance(atom, Lookup) for atom in atoms):
                    elements = product(axis.extent for axis in _within_row(member) if axis in atoms)
                    if isinstance(member, Product) and member.is_folded and member.row is not None:
                        elements = coefficient(access.offset, member.row)  # its windows overlap
                    # State counts once as read and once as written, as it does under the guard.
                    key = access.buffer, access.writes and access.buffer.role == "input"
                    touched.setdefault(key, elements * access.buffer.dtype.itemsize)
        # A reduction stages its terms in memory.
        loops = [
            m
            for m in self.kernel.members
            if isinstance(m, LoopNest) and any(isinstance(s, Reduction) for s in m.writes)
        ]
        lengths = [product(axis.extent for axis in _within_row(loop)) for loop in loops]
        return sum(touched.values()) + 4 * max(lengths, key=self.sizes.hint, default=1)

    def _granule(self, member: Member) -> int:
        """Where the rows are adjacent in memory, a tile must be wide enough to use whole cache lines."""
        assert member.row is not None
        if not isinstance(member, LoopNest):
            return 1
        for access in member.accesses:
            is_wide = any(isinstance(a, Lookup) or a in _within_row(member) for a in atoms_of(access.offset))
            if is_wide and coefficient(access.offset, member.row) in (1, -1):
                is_inner = member.row is not member.axes[len(member.outer)]
                return (4 if is_inner else 1) * _CACHE_LINE // access.buffer.dtype.itemsize
        return 1

    def kernels(self) -> list[TiledKernel]:
        for member in self.kernel.members:
            if isinstance(member, LoopNest):
                self._add_loop(member)
            elif isinstance(member, Product) and member.row in member.depth:
                self.tiled.members.append(self._by_split(member))
            else:
                self.tiled.members.append(member)
        return [*self._alone(self.before), self.tiled, *self._alone(self.combiners)]

    def _alone(self, loops: Sequence[LoopNest]) -> list[TiledKernel]:
        return [kernel for loop in loops for kernel in _Tiler(self.sizes, Kernel([loop])).kernels()]

    def _append(self, loop: LoopNest, order: list[Run] | None = None) -> None:
        self.tiled.members.append(loop)
        self.tiled.orders[loop] = order or self._order(loop)

    def _order(self, loop: LoopNest) -> list[Run]:
        if self.is_across_rows and loop.row is not None:
            return rows_innermost(loop)
        return arrange(self.sizes, loop, self.sizes.hint(self.tiled.tile))

    def _add_loop(self, loop: LoopNest) -> None:
        order = self._order(loop)
        if self.is_across_rows:
            self._add_in_order(loop, order)
        elif (written_out := unrolled(loop, order)) is not None:
            self._add_loop(written_out)
        elif (parts := with_reductions_apart(self.sizes, loop, order)) is not None:
            self.written.update(statement.place.buffer for statement in parts[0].writes)
            for part in parts:
                self._add_loop(part)
        else:
            self._add_in_order(loop, order)

    def _add_in_order(self, loop: LoopNest, order: list[Run]) -> None:
        """A reduction over the innermost runs needs only a register. Any other accumulates in memory."""
        afterwards: list[Ordered] = []
        if not self.is_across_rows:
            staging = Staging(self.sizes, loop, order, self.written)
            loop = staging.staged_loop
            self.before += staging.shared
            for copy, copy_order in staging.before:
                self._append(copy, copy_order)
            afterwards += staging.after
        statements: list[Statement] = []
        converting: list[LoopNest] = []
        for statement in loop.statements:
            if isinstance(statement, Reduction):
                reduced = [run.axis in statement.axes for run in order]
                if loop.crosses_rows(statement) and self.is_tiled:
                    statement = self._by_task(loop, statement)
                elif reduced != sorted(reduced):
                    statement = self._in_memory(loop, statement, converting)
            statements.append(statement)
        self._append(replace(loop, statements=tuple(statements)), order)
        for later, later_order in afterwards:
            self._append(later, later_order)
        for later in converting:
            self._append(later)

    def _in_memory(self, loop: LoopNest, reduction: Reduction, afterwards: list[LoopNest]) -> Accumulation:
        place, dtype = reduction.place, reduction.accumulator
        kept = tuple(axis for axis in loop.axes if axis not in reduction.axes)
        row = loop.row if loop.row in kept else None
        total = place if dtype == place.dtype else Load(Buffer(dtype, place.buffer.size), place.offset)
        self._append(LoopNest(kept, (Store(total, neutral(reduction.kind, dtype)),), row, outer=loop.outer))
        if total is not place:
            afterwards.append(LoopNest(kept, (Store(place, convert(total, place.dtype)),), row, outer=loop.outer))
        return Accumulation(total, reduction.value, reduction.kind, reduction.axes, reduction.node)

    def _by_task(self, loop: LoopNest, reduction: Reduction) -> Accumulation:
        """Each task has a partial result, and a later kernel combines those in order."""
        place, kind = reduction.place, reduction.kind
        size, dtype = place.buffer.size, reduction.accumulator
        stride = size + _CACHE_LINE // 4  # so that no two threads write to one cache line
        partials = Buffer(dtype, stride * self.tiled.tasks)
        task, element = Axis(self.tiled.tasks), Axis(size)
        axes, position = ((), 0) if size == 1 else ((element,), element.expr)
        clear = LoopNest(axes, (Store(Load(partials, TASK.expr * stride + position), neutral(kind, dtype)),), None)
        self._append(clear)
        self.tiled.per_task.append(clear)
        partial = Load(partials, task.expr * stride + position)
        combined = Reduction(Load(place.buffer, position), partial, kind, frozenset([task]), reduction.node)
        self.combiners.append(LoopNest((task, *axes), (combined,), element if axes else None))
        ours = Load(partials, TASK.expr * stride + place.offset)
        return Accumulation(ours, reduction.value, kind, reduction.axes, reduction.node)

    def _by_split(self, member: Product) -> Product:
        """Each tile adds to the result of its split, and a later kernel adds those up in order."""
        if not self.is_tiled and self.tiled.window is None:
            return member
        result, splits = member.c.buffer, self.tiled.splits
        partials = result if splits == 1 else Buffer(result.dtype, result.size * splits)
        every, split, element = Axis(partials.size), Axis(splits), Axis(result.size)
        self.before.append(
            LoopNest((every,), (Store(Load(partials, every.expr), neutral("sum", result.dtype)),), every)
        )
        if splits == 1:
            return replace(member, adds=True)
        partial = Load(partials, split.expr * result.size + element.expr)
        total = Reduction(Load(result, element.expr), partial, "sum", frozenset([split]), member.node)
        self.combiners.append(LoopNest((split, element), (total,), element))
        return replace(member, c=Load(partials, SPLIT.expr * result.size + member.c.offset), adds=True)


def _within_row(member: Member) -> list[Axis]:
    return [axis for axis in member.axes if axis is not member.row and axis not in member.outer]


def _fixed_bytes(member: Product) -> Expr:
    """The size of the matrix that each tile passes over."""
    side = member.height if member.row in member.depth else member.depth
    batch = [axis for axis in member.batch if axis not in member.outer]
    return product(axis.extent for axis in (*batch, *side, member.j)) * member.c.dtype.itemsize
