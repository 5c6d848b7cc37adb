"""Takes large updates out of a guarded program, to be written in place once the guard has accepted the call.

An update that goes to a spare buffer doubles the memory of its state. A deferred one goes in two phases instead:

1. The program runs without it, and keeps its arena, which holds the gradients.
2. A *commit* kernel overwrites the state. It cannot fail or be interrupted.

In between, the guard must learn whether the commit would make a NaN or an Inf. Usually `loops.proof` shows that it
cannot, from the ranges of the state, which the previous commit recorded, and those of the gradients, which *measure*
kernels find. Otherwise a *dry run* of the commit, with no stores, tells exactly. `pending` does this for each call.

Kernels are split after tiling, so each part adds up its sums in the order of the unguarded kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from symgraph.backends.c.interrupts import work_per_thread
from symgraph.backends.c.tiling import TiledKernel, tile_block
from symgraph.backends.loops.ir import (
    FIRST_OUTPUT_SLOT,
    Array,
    Kernel,
    LoopNest,
    Member,
    Program,
    Repeat,
    Statement,
    UndoLog,
    Watch,
    kernels_in,
)
from symgraph.backends.loops.memory import plan_arena
from symgraph.backends.loops.proof import Leaf, leaves_of
from symgraph.backends.loops.values import Axis, Buffer, Load, Number, Value, compute, walk
from symgraph.ops.scalar.logic import lt, switch

# Spare buffers are the quicker way, so they are kept while they are small, or a small share of the call's memory.
_LEAST_BYTES = 8 << 20
_LEAST_SHARE = 0.1
_LEAST_BYTES_PER_KERNEL = 32 << 10
_MOST_WORK_PER_BYTE = 32  # a commit does not look for Ctrl-C, and a dry run repeats its work
_SCALARS_PER_LOOP = 12


@dataclass
class Deferral:
    """A tiled program in phases. It has no `commits` if nothing is deferred."""

    body: list[Kernel | Repeat]
    measures: list[Kernel] = field(default_factory=list)
    dry_runs: list[TiledKernel] = field(default_factory=list)
    commits: list[TiledKernel] = field(default_factory=list)
    # For each of the proof's leaves and each float state: the slots of its magnitude and of its negative part's.
    slots: dict[Leaf, tuple[int, int]] = field(default_factory=dict)

    @property
    def later(self) -> list[Kernel]:
        return [*self.measures, *self.dry_runs, *self.commits]


def defer_updates(program: Program, body: list[Kernel | Repeat]) -> Deferral:
    """`body` is the tiled one of `program`, whose results and outputs are changed to match."""
    chosen = _choose(program, body)
    if not chosen:
        return Deferral(body)
    deferral = Deferral([])
    states = {spare: program.spares[spare] for spares in chosen.values() for spare in spares}
    for spare, state in states.items():
        if state.dtype.is_float:
            deferral.slots[state] = FIRST_OUTPUT_SLOT + program.outputs.index(spare), _free_slot(program, deferral)
    for step in body:
        if not isinstance(step, TiledKernel) or step not in chosen:
            deferral.body.append(step)
            continue
        rest, commit = _split(step, chosen[step])
        deferral.body += [rest] if rest.members else []
        deferral.dry_runs.append(_rewritten(commit, lambda s: [] if _target(s) in states else [s]))
        deferral.commits.append(_rewritten(commit, lambda s: _in_place(s, states, deferral.slots)))
    _add_measures(program, deferral)
    program.outputs = [states.get(buffer, buffer) for buffer in program.outputs]
    program.results = [array for array in program.results if array.buffer not in states]
    count = len(states)  # undo logs come after all outputs
    program.undo_logs = [UndoLog(log.input, log.offsets - count, log.values - count) for log in program.undo_logs]
    return deferral


def _choose(program: Program, body: Sequence[Kernel | Repeat]) -> dict[TiledKernel, set[Buffer]]:
    """The kernels to split, each with the spare buffers that it writes."""
    hint = program.sizes.hint

    def size(buffers: Sequence[Buffer] | set[Buffer]) -> int:
        return sum(hint(buffer.bytes) for buffer in buffers)

    if size(list(program.spares)) < _LEAST_BYTES:
        return {}
    users = Counter(buffer for kernel in kernels_in(body) for buffer in {a.buffer for a in kernel.accesses})
    chosen: dict[TiledKernel, set[Buffer]] = {}
    written_later: set[Buffer] = set()
    for step in reversed(body):
        spares = {access.buffer for access in step.accesses} & program.spares.keys()
        if isinstance(step, TiledKernel) and step.window is None and size(spares) >= _LEAST_BYTES_PER_KERNEL:
            commit = _split(step, spares)[1]
            read = {access.buffer for access in commit.accesses if not access.writes} - step.row_local.keys()
            if (
                all(users[a.buffer] == 1 and a.writes for a in step.accesses if a.buffer in spares)
                and not commit.can_fail
                and read.isdisjoint(written_later | _overwritten(step))
                and size([buffer for buffer in read if buffer.role == "temporary"]) <= 1.01 * size(spares)
                and work_per_thread(commit, hint, 1) <= _MOST_WORK_PER_BYTE * size(spares)
            ):
                chosen[step] = spares
        written_later.update(access.buffer for access in step.accesses if access.writes)
    arrays: list[Array] = [*program.inputs, *program.results]
    saved = sum(map(size, chosen.values()))
    unguarded = size([array.buffer for array in arrays]) - saved + hint(plan_arena(program.sizes, body)[1])
    return chosen if saved >= max(_LEAST_BYTES, _LEAST_SHARE * unguarded) else {}


def _overwritten(kernel: Kernel) -> set[Buffer]:
    """The buffers that the kernel writes after it has read them."""
    read: set[Buffer] = set()
    found = set()
    for access in kernel.accesses:
        if not access.writes:
            read.add(access.buffer)
        elif access.buffer in read:
            found.add(access.buffer)
    return found


def _target(statement: Statement) -> Buffer | None:
    return None if isinstance(statement, Watch) else statement.place.buffer


def _split(kernel: TiledKernel, spares: set[Buffer]) -> tuple[TiledKernel, TiledKernel]:
    """The part that writes everything but `spares`, and the part that writes them. Each has its own row-local work."""
    others = {access.buffer for access in kernel.accesses if access.writes} - spares - kernel.row_local.keys()
    return _sliced(kernel, others), _sliced(kernel, spares)


def _sliced(kernel: TiledKernel, outputs: set[Buffer]) -> TiledKernel:
    """What the kernel does in order to write `outputs`, with the watches on the values that this takes."""
    needed, kept = set(outputs), dict[Member, Member]()
    for member in reversed(kernel.members):
        if not isinstance(member, LoopNest):
            if not any(access.writes and access.buffer in needed for access in member.accesses):
                continue
            kept[member] = member
        else:
            writes = [statement for statement in member.writes if statement.place.buffer in needed]
            if not writes:
                continue
            values = set(walk(root for s in writes for root in (s.value, *s.place.operands)))
            statements = [s for s in member.statements if (s.value in values if isinstance(s, Watch) else s in writes)]
            kept[member] = replace(member, statements=tuple(statements))
        needed.update(access.buffer for access in kept[member].accesses if access.buffer in kernel.row_local)
    return _with_members(kernel, dict(reversed(kept.items())))


def _rewritten(kernel: TiledKernel, rewrite: Callable[[Statement], Sequence[Statement]]) -> TiledKernel:
    members: dict[Member, Member] = {member: member for member in kernel.members}
    for loop in kernel.members:
        if isinstance(loop, LoopNest):
            members[loop] = replace(loop, statements=tuple(new for old in loop.statements for new in rewrite(old)))
    return _with_members(kernel, members)


def _with_members(kernel: TiledKernel, members: Mapping[Member, Member]) -> TiledKernel:
    """The kernel with only these members, each replaced by its value. Tiles and loop orders stay as they are."""
    per_task = [new for loop in kernel.per_task if isinstance(new := members.get(loop), LoopNest)]
    orders = {members[member]: order for member, order in kernel.orders.items() if member in members}
    return replace(kernel, members=list(members.values()), per_task=per_task, orders=orders)


def _in_place(
    statement: Statement, states: Mapping[Buffer, Buffer], slots: Mapping[Leaf, tuple[int, int]]
) -> list[Statement]:
    if isinstance(statement, Watch) or statement.place.buffer not in states:
        return [statement]
    state = states[statement.place.buffer]
    store = replace(statement, place=Load(state, statement.place.offset))
    return [store, Watch(slots[state][1], _negative_part(store.value))] if state in slots else [store]


def _negative_part(value: Value) -> Value:
    zero = Number(value.dtype, 0)
    return compute(switch, compute(lt, value, zero), value, zero)


def _free_slot(program: Program, deferral: Deferral) -> int:
    """The first of two status slots that nothing uses yet."""
    return program.status_slots + 2 * len(deferral.slots)


def _add_measures(program: Program, deferral: Deferral) -> None:
    loops, scalars = [], list[Watch]()
    for leaf in (leaf for kernel in deferral.dry_runs for leaf in leaves_of(kernel)):
        if leaf in deferral.slots:
            continue
        first = _free_slot(program, deferral)
        deferral.slots[leaf] = first, first + 1
        axis = Axis(leaf.size if isinstance(leaf, Buffer) else 1)
        value = Load(leaf, axis.expr) if isinstance(leaf, Buffer) else leaf
        watches = Watch(first, value), Watch(first + 1, _negative_part(value))
        if isinstance(leaf, Buffer):
            loops.append(LoopNest((axis,), watches, axis))
        else:
            scalars += watches
    count = 2 * _SCALARS_PER_LOOP
    loops += [LoopNest((), tuple(scalars[k : k + count]), None) for k in range(0, len(scalars), count)]
    deferral.measures = list(kernels_in(tile_block(program.sizes, [Kernel([loop]) for loop in loops])))
