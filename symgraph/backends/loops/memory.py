"""Places temporaries in one arena. Those that are never alive together share a place."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from symgraph.backends.loops.ir import Kernel, Repeat
from symgraph.backends.loops.polynomial import Expr
from symgraph.backends.loops.sizes import Sizes
from symgraph.backends.loops.values import Buffer

_ALIGNMENT = 256
_PAGE = 4096


@dataclass
class _Slot:
    hint: int
    buffers: list[Buffer]


def _end_of(start: int, *lengths: int) -> int:
    end = start + -(-max(lengths) // _ALIGNMENT) * _ALIGNMENT
    # Loads stall behind stores to addresses that agree modulo a page.
    return end + _ALIGNMENT if end > start and (end - start) % _PAGE == 0 else end


def _number_kernels(
    block: Sequence[Kernel | Repeat], kernels: list[Kernel], scans: list[tuple[int, int, Repeat]]
) -> None:
    for step in block:
        if isinstance(step, Repeat):
            first = len(kernels)
            _number_kernels(step.body, kernels, scans)
            scans.append((first, len(kernels) - 1, step))
        else:
            kernels.append(step)


def lifetimes(body: Sequence[Kernel | Repeat]) -> dict[Buffer, tuple[int, int]]:
    """The numbers of the first and the last kernel during which each temporary must be kept."""
    kernels: list[Kernel] = []
    scans: list[tuple[int, int, Repeat]] = []
    _number_kernels(body, kernels, scans)
    spans = spans_of(
        [a.buffer for a in kernel.accesses if a.buffer.role == "temporary" and a.buffer not in kernel.row_local]
        for kernel in kernels
    )
    # What is used both inside a scan and outside it lives through every step.
    for start, end, scan in scans:
        for buffer in {access.buffer for access in scan.accesses} & spans.keys():
            first, last = spans[buffer]
            if first < start or last > end:
                spans[buffer] = min(first, start), max(last, end)
    conditions = (a.buffer for kernel in kernels for a in kernel.accesses if a.buffer.role == "condition")
    return spans | dict.fromkeys(conditions, (0, len(kernels)))


def spans_of(uses: Iterable[Iterable[Buffer]]) -> dict[Buffer, tuple[int, int]]:
    spans: dict[Buffer, tuple[int, int]] = {}
    for moment, buffers in enumerate(uses):
        for buffer in buffers:
            spans[buffer] = spans.get(buffer, (moment,))[0], moment
    return spans


def plan_arena(sizes: Sizes, body: Sequence[Kernel | Repeat]) -> tuple[dict[Buffer, Expr], Expr]:
    """The byte offset of each temporary that is not row-local, and the arena's size."""
    spans = lifetimes(body)
    return pack(sizes, spans, {buffer: buffer.bytes for buffer in spans})


def pack(
    sizes: Sizes, spans: Mapping[Buffer, tuple[int, int]], lengths: Mapping[Buffer, Expr]
) -> tuple[dict[Buffer, Expr], Expr]:
    """Byte offsets for buffers that are alive from the first to the last moment of their spans, and the total."""
    # A small buffer that lives long would block a large slot, and one that does not saves a slot of its own.
    trials = (_slots(sizes, spans, lengths, most_waste) for most_waste in (8, 1.5))
    slots = min(trials, key=lambda slots: sum(slot.hint for slot in slots))
    offsets: dict[Buffer, Expr] = {}
    end: Expr = 0
    for slot in slots:
        offsets.update(dict.fromkeys(slot.buffers, end))
        end = sizes.derived(_end_of, end, *dict.fromkeys(lengths[buffer] for buffer in slot.buffers))
    return offsets, end


def _slots(
    sizes: Sizes, spans: Mapping[Buffer, tuple[int, int]], lengths: Mapping[Buffer, Expr], most_waste: float
) -> list[_Slot]:
    """Buffers in order of birth, each in the tightest free slot, if that is at most `most_waste` times its size."""
    events = [(first, False, k) for k, (first, _) in enumerate(spans.values())]
    events += [(last, True, k) for k, (_, last) in enumerate(spans.values())]
    buffers = list(spans)
    slots: list[_Slot] = []
    free: list[_Slot] = []  # by size, and among equals the most recently used first
    slot_of: dict[Buffer, _Slot] = {}
    for _, is_end, k in sorted(events):
        buffer = buffers[k]
        if is_end:
            bisect.insort_left(free, slot_of[buffer], key=lambda slot: slot.hint)
            continue
        wanted = sizes.hint(lengths[buffer])
        position = min(bisect.bisect_left(free, wanted, key=lambda slot: slot.hint), len(free) - 1)
        if free and free[position].hint <= most_waste * max(wanted, _ALIGNMENT):
            slot = free.pop(position)
        else:
            slots.append(slot := _Slot(0, []))
        slot.hint = max(slot.hint, wanted)
        slot.buffers.append(buffer)
        slot_of[buffer] = slot
    return slots
