"""Device memory, and the pool that reuses it. Reuse needs no waiting, since all work shares one stream."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from symgraph.flags import config

if TYPE_CHECKING:
    from symgraph.backends.cuda.device import Device

_SMALLEST_BLOCK = 512
_SIZE_BITS = 4  # sizes keep this many leading bits, which wastes at most an eighth


class Block:
    """Uninitialised device memory, aligned to 256 bytes. It is given back when dropped, in whichever thread."""

    __slots__ = ("_pool", "_reusable", "address", "size")

    def __init__(self, pool: Pool, address: int, size: int, reusable: bool) -> None:
        self._pool = pool
        self._reusable = reusable
        self.address = address
        self.size = size

    def __del__(self) -> None:
        self._pool._take_back(self.address, self.size, self._reusable)


class Pool:
    """A device's memory. A finaliser may run at any point, so there are no locks, only single list and dict steps."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._allocations: dict[int, tuple[Any, int]] = {}  # by address: PyCUDA's object and its size
        self._unused: defaultdict[int, list[int]] = defaultdict(list)  # addresses, by size

    def allocate(self, size: int, purpose: object = "a buffer") -> Block:
        """At least `size` bytes; with the flag cuda.pool off, exactly that many. `purpose` is for the MemoryError."""
        size = max(size, 1)
        if config.cuda.pool:
            rounded = _size_class(size)
            try:
                return Block(self, self._unused[rounded].pop(), rounded, True)
            except IndexError:
                block = self._new_block(rounded, True)
        else:
            block = self._new_block(size, False)
        if block is None:  # PyCUDA has run the garbage collector by now
            self.release_unused()
            block = self._new_block(size, False)
        if block is None:
            raise MemoryError(
                f"{self._device} is out of memory: {purpose} needs {format_bytes(size)}. {self.usage()} "
                "Try a smaller batch, or floatX=float32."
            )
        return block

    def release_unused(self) -> None:
        """Give the driver what the pool keeps for reuse."""
        for addresses in list(self._unused.values()):
            with contextlib.suppress(IndexError):
                while True:
                    self._free(addresses.pop())

    @property
    def unused_bytes(self) -> int:
        return sum(size * len(addresses) for size, addresses in self._unused.copy().items())

    @property
    def used_bytes(self) -> int:
        return sum(size for _, size in self._allocations.copy().values()) - self.unused_bytes

    def usage(self) -> str:
        """A sentence on who holds the device's memory."""
        with self._device as device:
            free, total = device.driver.mem_get_info()
        return (
            f"{format_bytes(free)} of {format_bytes(total)} is free, "
            f"and symgraph's arrays hold {format_bytes(self.used_bytes)}."
        )

    def _new_block(self, size: int, reusable: bool) -> Block | None:
        if size > self._device.total_bytes:  # it may not even fit the driver's size type
            return None
        with self._device as device:
            try:
                allocation = device.driver.mem_alloc(size)
            except device.driver.MemoryError:
                return None
        self._allocations[int(allocation)] = (allocation, size)
        return Block(self, int(allocation), size, reusable)

    def _take_back(self, address: int, size: int, reusable: bool) -> None:
        if reusable:
            self._unused[size].append(address)
        elif not self._device.is_inherited:
            self._free(address)

    def _free(self, address: int) -> None:
        with self._device:
            allocation, _ = self._allocations.pop(address)
            allocation.free()


def _size_class(size: int) -> int:
    step = max(_SMALLEST_BLOCK, 1 << max(size.bit_length() - _SIZE_BITS, 0))
    return -(-size // step) * step


def format_bytes(size: int) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 2**power:
            return f"{size / 2**power:.2f} {unit}"
    return f"{size} bytes"
