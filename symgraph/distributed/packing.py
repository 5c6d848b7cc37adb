"""Reducing many arrays with one message for each dtype."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from symgraph.backends.interface import Array
from symgraph.flags import config
from symgraph.mpi.job import Job


class _Slot(NamedTuple):
    position: int  # among the arrays
    span: slice  # in the message
    shape: tuple[int, ...]


def _references(holder: list[np.ndarray]) -> int:
    return sys.getrefcount(holder[0])


_UNSHARED = _references([np.empty(0)])


class Message:
    """Where the arrays of one dtype lie in one flat buffer."""

    def __init__(self, dtype: str, shapes: dict[int, tuple[int, ...]]) -> None:
        self.dtype = np.dtype(dtype)
        self.length = 0
        self.slots: list[_Slot] = []
        self._latest: list[np.ndarray] = []
        for position, shape in shapes.items():
            start, self.length = self.length, self.length + math.prod(shape)
            self.slots.append(_Slot(position, slice(start, self.length), shape))

    def reduce(self, job: Job, kind: str, arrays: list[Array]) -> None:
        """Replace this message's items in `arrays` by their sum or maximum over the ranks: views of one buffer."""
        parts = [arrays[slot.position] for slot in self.slots]
        if kind == "max":
            total = _maximum(job, self._packed(parts))
        elif (device := _device_for_mpi(parts)) is not None:
            return self._sum_on_device(job, device, arrays)
        elif len(parts) == 1:
            total = self._buffer()
            job.comm.Allreduce(np.ascontiguousarray(parts[0]), total)
        else:
            # Packing is the copy that MPI would otherwise make itself.
            total = self._packed(parts)
            job.comm.Allreduce(job.mpi.IN_PLACE, total)
        for position, span, shape in self.slots:
            arrays[position] = total[span].reshape(shape)

    def _buffer(self) -> np.ndarray:
        """The latest buffer again, unless a view of it lives on. Fresh pages cost as much as the reduction."""
        if not self._latest or _references(self._latest) > _UNSHARED:
            self._latest = [np.empty(self.length, self.dtype)]
        return self._latest[0]

    def _packed(self, parts: Sequence[Array]) -> np.ndarray:
        return np.concatenate([np.asarray(part).ravel() for part in parts], out=self._buffer())

    def _sum_on_device(self, job: Job, device: Any, arrays: list[Array]) -> None:
        from symgraph.backends.cuda.array import DeviceArray

        total = DeviceArray.empty(device, (self.length,), self.dtype)
        for position, span, shape in self.slots:
            view = total[span].view(shape)
            view.set(arrays[position])
            arrays[position] = view
        with device:
            device.synchronize()  # MPI knows nothing of streams
            job.comm.Allreduce(job.mpi.IN_PLACE, total)


def messages_for(dtypes: Sequence[str], shapes: Sequence[tuple[int, ...]]) -> list[Message]:
    return [
        Message(dtype, {position: shape for position, shape in enumerate(shapes) if dtypes[position] == dtype})
        for dtype in dict.fromkeys(dtypes)
    ]


def _device_for_mpi(parts: Sequence[Array]) -> Any:
    """The GPU whose memory MPI is to be given, if any."""
    for part in parts:
        if not isinstance(part, np.ndarray):
            return part.device if config.mpi.cuda_aware else None
    return None


def _maximum(job: Job, flat: np.ndarray) -> np.ndarray:
    """MPI's maximum may lose a NaN and has no booleans, so it is taken of signed integers in the same order."""
    if flat.dtype.kind == "f":
        flat[np.isnan(flat)] = np.nan  # positive, and so above infinity
    keys = flat.view(f"i{flat.itemsize}")
    limits = np.iinfo(keys.dtype)

    def reorder() -> None:  # its own inverse
        if flat.dtype.kind == "f":
            keys[keys < 0] ^= limits.max
        elif flat.dtype.kind == "u":
            keys[...] ^= limits.min

    reorder()
    job.comm.Allreduce(job.mpi.IN_PLACE, keys, job.mpi.MAX)
    reorder()
    return flat
