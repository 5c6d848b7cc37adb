"""The guard's first stage. It is added after scheduling, so that a guarded run gives the same bits as a plain one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from symgraph.backends.interface import Watched
from symgraph.backends.loops.ir import (
    ABSORBED_SLOT,
    DECISION_SLOT,
    FIRST_OUTPUT_SLOT,
    INTERMEDIATE_SLOT,
    Array,
    Kernel,
    LoopNest,
    Member,
    Program,
    Repeat,
    Store,
    UndoLog,
    Watch,
    kernels_in,
)
from symgraph.backends.loops.polynomial import atoms_of
from symgraph.backends.loops.tensors import flat_offset
from symgraph.backends.loops.values import (
    Axis,
    Buffer,
    Compute,
    Load,
    Number,
    Value,
    as_value,
    positions_in,
    walk,
)


def add_watches(program: Program, strict: bool, outputs: bool = True) -> None:
    """Watch outputs, decisions and absorbed values, and leave the caller's state recoverable."""
    program.status_slots = FIRST_OUTPUT_SLOT + len(program.outputs)
    _spare_whole_updates(program)
    scatters = _log_scatters(program)
    kernels = list(kernels_in(program.body))
    slots = {buffer: FIRST_OUTPUT_SLOT + k for k, buffer in enumerate(program.outputs) if buffer.dtype.is_float}
    slots = slots if outputs or strict else {}
    writers: dict[Buffer, list[Member]] = {}
    for member in (member for kernel in kernels for member in kernel.members):
        for access in member.accesses:
            if access.writes:
                writers.setdefault(access.buffer, []).append(member)
    once = {member for step in program.body if isinstance(step, Kernel) for member in step.members}
    in_passing = {
        buffer: slot
        for buffer, slot in slots.items()
        if buffer.role == "result" and _is_stored_once(buffer, writers.get(buffer, []), once)
        if not (program.sizes.general and _stores_a_repeated_value(buffer, writers[buffer][0]))
    }
    for kernel in kernels:
        kernel.members = [_watched(m, in_passing, strict) if isinstance(m, LoopNest) else m for m in kernel.members]

    afterwards = [(b, slot) for b, slot in slots.items() if b.role == "result" and b not in in_passing]
    if strict:
        inputs = [array.buffer for array in program.inputs if array.buffer.dtype.is_float]
        program.body[:0] = [_pass_over(buffer, INTERMEDIATE_SLOT) for buffer in inputs if buffer.size != 0]
    program.body += [_pass_over(buffer, slot) for buffer, slot in afterwards if buffer.size != 0]
    for loop, store in scatters:
        if store.place.buffer in slots:
            program.body.append(
                Kernel([LoopNest(loop.axes, (Watch(slots[store.place.buffer], store.place),), loop.row)])
            )


def read_status(program: Program, status: np.ndarray, undo: Callable[[], None] | None = None) -> Watched:
    seen = status.view(np.float64)
    suspicious = math.isnan(seen.item(DECISION_SLOT)) or not math.isfinite(seen.item(ABSORBED_SLOT))
    return Watched(seen[FIRST_OUTPUT_SLOT : program.status_slots], suspicious, seen.item(INTERMEDIATE_SLOT), (), undo)


def _is_stored_once(buffer: Buffer, writers: list[Member], outside_scans: set[Member]) -> bool:
    """Whether the values on their way into the buffer are exactly those that it ends up with."""
    if len(writers) != 1 or not isinstance(writers[0], LoopNest) or writers[0] not in outside_scans:
        return False
    return all(isinstance(statement, Store) for statement in writers[0].writes if statement.place.buffer is buffer)


def _stores_a_repeated_value(buffer: Buffer, loop: Member) -> bool:
    """Such a value is computed, and would be seen, even if the axis that repeats it is empty in this call."""
    assert isinstance(loop, LoopNest)
    values = walk(statement.value for statement in loop.writes if statement.place.buffer is buffer)
    followed = {atom for position in positions_in(values) for atom in atoms_of(position)}
    return any(axis not in followed and not isinstance(axis.extent, int) for axis in loop.axes)


def _watched(loop: LoopNest, outputs: dict[Buffer, int], strict: bool) -> LoopNest:
    watched: list[tuple[int, Value]] = []
    for value in loop.values:
        if isinstance(value, Compute):
            watched += [(DECISION_SLOT, value.arguments[position]) for position in value.scalar.decides]
            watched += [(ABSORBED_SLOT, value.arguments[position]) for position in value.scalar.absorbs]
        if strict:
            watched.append((INTERMEDIATE_SLOT, value))
    watched += [(outputs[s.place.buffer], s.value) for s in loop.writes if s.place.buffer in outputs]
    watches = [
        Watch(slot, value)
        for slot, value in dict.fromkeys(watched)
        if value.dtype.is_float and not _is_harmless_constant(slot, value)
    ]
    return replace(loop, statements=(*loop.statements, *watches))


def _is_harmless_constant(slot: int, value: Value) -> bool:
    if not isinstance(value, Number) or slot not in (DECISION_SLOT, ABSORBED_SLOT):
        return False
    return not math.isnan(value.number) if slot == DECISION_SLOT else math.isfinite(value.number)


def _pass_over(buffer: Buffer, slot: int) -> Kernel:
    if buffer.size == 1:
        return Kernel([LoopNest((), (Watch(slot, Load(buffer, 0)),), None)])
    axis = Axis(buffer.size)
    return Kernel([LoopNest((axis,), (Watch(slot, Load(buffer, axis.expr)),), axis)])


def _spare_whole_updates(program: Program) -> None:
    spares: dict[Buffer, Buffer] = {}
    for kernel in kernels_in(program.body):
        for position, loop in enumerate(kernel.members):
            if isinstance(loop, LoopNest) and loop.commits == "whole":
                statements = []
                for statement in loop.writes:
                    buffer = statement.place.buffer
                    if buffer.role == "input":
                        buffer = spares.setdefault(buffer, Buffer(buffer.dtype, buffer.size, "result"))
                    statements.append(replace(statement, place=Load(buffer, statement.place.offset)))
                kernel.members[position] = replace(loop, statements=tuple(statements), commits="")
    program.spares = {spare: state for state, spare in spares.items()}
    program.outputs = [spares.get(buffer, buffer) for buffer in program.outputs]
    shapes = {spares.get(buffer, buffer): shape for buffer, shape in (*program.inputs, *program.results)}
    program.results = [Array(buffer, shapes[buffer]) for buffer in program.outputs if buffer.role == "result"]


def _log_scatters(program: Program) -> list[tuple[LoopNest, Store]]:
    """Before each scatter, save what it will overwrite."""
    inputs = {array.buffer: position for position, array in enumerate(program.inputs)}
    scatters = []
    body: list[Kernel | Repeat] = []
    for step in program.body:
        loop = step.members[0] if isinstance(step, Kernel) else None
        if isinstance(loop, LoopNest) and loop.commits == "scatter":
            (store,) = loop.statements
            assert isinstance(store, Store)
            scatters.append((loop, store))
            count = len(program.results)
            program.undo_logs.append(UndoLog(inputs[store.place.buffer], count, count + 1))
            shape = tuple(axis.extent for axis in loop.axes)
            offset = flat_offset([axis.expr for axis in loop.axes], shape)
            saves = []
            for value in (as_value(store.place.offset), store.place):
                program.results.append(Array(Buffer(value.dtype, loop.positions, "result"), shape))
                saves.append(Store(Load(program.results[-1].buffer, offset), value))
            body.append(Kernel([LoopNest(loop.axes, tuple(saves), loop.axes[0] if loop.axes else None)]))
        body.append(step)
    program.body = body
    return scatters
