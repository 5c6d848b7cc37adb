"""One call of a program whose sizes are known: all its memory first, then its launches, then one wait."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from symgraph.backends.cuda.array import DeviceArray
from symgraph.backends.cuda.device import Device
from symgraph.backends.cuda.exchange import put, to_device
from symgraph.backends.cuda.layout import VECTOR_BYTES
from symgraph.backends.interface import Array, Options
from symgraph.backends.loops.ir import ERROR_SLOT, UndoLog

_POISON = 0xFF  # NaN in every float type
_MOST_PENDING_EVENTS = 1024

# Takes the call's base addresses, and the current step of the scan at each depth.
Action = Callable[[Sequence[int], Mapping[int, int]], None]


class KernelFailure(Exception):
    """A kernel met an index out of range, or an integer division by zero. No state has changed."""


class Linear(NamedTuple):
    """An integer that may move with the steps of scans."""

    start: int
    rates: tuple[tuple[int, int], ...]  # a depth, and the change per step there

    def at(self, steps: Mapping[int, int]) -> int:
        value = self.start
        for depth, rate in self.rates:
            value += rate * steps[depth]
        return value


class BoundLaunch(NamedTuple):
    """One launch with its sizes filled in. `number` is its position among the program's kernels."""

    number: int
    action: Action


class LaunchLoop(NamedTuple):
    """A scan, which the host drives by repeating its launches."""

    depth: int
    steps: range
    body: Sequence[BoundLaunch | LaunchLoop]


class Input(NamedTuple):
    is_read: bool
    is_written: bool
    is_vectorised: bool


class BufferSpec(NamedTuple):
    """An array that each call allocates."""

    purpose: str
    shape: tuple[int, ...]
    dtype: np.dtype
    size: int  # in bytes

    @classmethod
    def of(cls, purpose: str, shape: Sequence[int], dtype: str) -> BufferSpec:
        return cls(purpose, tuple(shape), np.dtype(dtype), math.prod(shape) * np.dtype(dtype).itemsize)

    def __str__(self) -> str:
        return self.purpose.format(dtype=self.dtype, shape=self.shape)


class CallMemory(NamedTuple):
    """The memory of a call. Its bases are in this order: inputs, results, status, constants, arena."""

    inputs: Sequence[Input]
    results: Sequence[BufferSpec]
    status: BufferSpec  # empty if no kernel reports anything
    constants: Sequence[DeviceArray]
    arena: BufferSpec
    undo_logs: Mapping[UndoLog, int]  # with the number of the kernel that fills each
    launches: int


class _Stopwatch:
    """Times each launch on the device, between two events."""

    def __init__(self, device: Device, launches: int) -> None:
        self._driver = device.driver
        self._pending: list[tuple[int, Any, Any]] = []
        self.nanoseconds = np.zeros(launches, "uint64")

    def time(self, launch: BoundLaunch, bases: Sequence[int], steps: Mapping[int, int]) -> None:
        before = self._driver.Event().record()
        launch.action(bases, steps)
        self._pending.append((launch.number, before, self._driver.Event().record()))
        if len(self._pending) >= _MOST_PENDING_EVENTS:
            self.collect()

    def collect(self) -> None:
        pending, self._pending = self._pending, []
        for number, before, after in pending:
            self.nanoseconds[number] += round(after.synchronize().time_since(before) * 1e6)


@dataclass
class _Progress:
    bases: list[int]
    stopwatch: _Stopwatch | None
    steps: dict[int, int] = field(default_factory=dict)
    latest: int = -1  # the number of the last kernel that was started

    def run(self, block: Sequence[BoundLaunch | LaunchLoop]) -> None:
        for step in block:
            if isinstance(step, LaunchLoop):
                for index in step.steps:
                    self.steps[step.depth] = index
                    self.run(step.body)
                continue
            if self.stopwatch is None:
                step.action(self.bases, self.steps)
            else:
                self.stopwatch.time(step, self.bases, self.steps)
            self.latest = step.number


@dataclass(frozen=True)
class Call:
    """The `BoundProgram` of a GPU. `commits` write the caller's state, and start only once `body` has succeeded."""

    device: Device
    options: Options
    memory: CallMemory
    body: Sequence[BoundLaunch | LaunchLoop]
    commits: Sequence[BoundLaunch | LaunchLoop]

    def __call__(self, *arguments: Array) -> list[Array] | None:
        device, memory = self.device, self.memory
        with device:
            inputs = [self._input(array, use) for array, use in zip(arguments, memory.inputs, strict=True)]
            if not self._can_write(arguments, inputs):
                return None
            results = [self._new(spec) for spec in memory.results]
            status, arena = self._new(memory.status), self._new(memory.arena)
            if status.address:
                device.driver.memset_d8(status.address, 0, memory.status.size)
            for array in (*results, arena) if self.options.poison else ():
                array.fill_bytes(_POISON)
            bases = [0 if a is None else a.address for a in (*inputs, *results, status, *memory.constants, arena)]
            progress = _Progress(bases, _Stopwatch(device, memory.launches) if self.options.profile else None)
            try:
                progress.run(self.body)
                slots = status.get()
            except BaseException:
                self._undo(arguments, results, progress.latest)
                raise
            if len(slots) and slots[ERROR_SLOT]:
                raise KernelFailure
            progress.run(self.commits)
            if progress.stopwatch is not None:
                progress.stopwatch.collect()
                slots = np.concatenate([slots, progress.stopwatch.nanoseconds])
        return [*results, slots] if len(slots) > 1 or self.options.profile else [*results]

    def _new(self, spec: BufferSpec) -> DeviceArray:
        block = self.device.pool.allocate(spec.size, spec) if spec.size else None
        return DeviceArray(self.device, spec.shape, spec.dtype, block.address if block else 0, block)

    def _input(self, array: Array, use: Input) -> DeviceArray | None:
        if not (use.is_read or use.is_written):
            return None
        placed = to_device(self.device, array)
        # A copy costs less than kernels for each alignment would, and keeps the order of sums.
        return placed.copy() if use.is_vectorised and placed.address % VECTOR_BYTES else placed

    def _can_write(self, arguments: Sequence[Array], inputs: Sequence[DeviceArray | None]) -> bool:
        for position, (array, use) in enumerate(zip(inputs, self.memory.inputs, strict=True)):
            if use.is_written:
                assert array is not None
                others = (other for k, other in enumerate(inputs) if k != position and other is not None)
                if array is not arguments[position] or not array.writeable or any(map(array.overlaps, others)):
                    return False
        return True

    def _undo(self, arguments: Sequence[Array], results: Sequence[DeviceArray], latest: int) -> None:
        """Takes back the scatters of a call that was interrupted."""
        for log, number in reversed(list(self.memory.undo_logs.items())):
            if number <= latest:
                put(arguments[log.input], results[log.offsets], results[log.values])
