"""The values that a replay keeps, within a budget of memory. It computes the others again when they are asked for."""

from __future__ import annotations

import math
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterable

import numpy as np

from symgraph.graph import Variable
from symgraph.graph.reads import Index
from symgraph.guard.replay.blocks import Value, buffers

_SMALL_BYTES = 1 << 14
# Tracing asks for a node's operands and then for theirs, so the latest few values stay even if they are cheap.
_RECENT_CHEAP_VALUES = 8


class ValueCache:
    """Holds small values, as many of the others as fit in `room` bytes, and any that something else keeps alive.

    A buffer counts once, however many views of it are kept. Those of `given` are alive anyway, and cost nothing.
    A boolean array that is pushed out stays as bits, since following a taint back asks for nearly all of them.
    """

    def __init__(self, room: int, given: Iterable[Value]) -> None:
        self._room = self._capacity = room
        self._given = {key: buffer for value in given for key, buffer in buffers(value).items()}
        self._small: dict[Variable, Value] = {}
        # What is cheap to compute again goes first, and within each kind the least recently used.
        self._cheap: OrderedDict[Variable, Value] = OrderedDict()
        self._expensive: OrderedDict[Variable, Value] = OrderedDict()
        self._alive: weakref.WeakValueDictionary[Variable, Value] = weakref.WeakValueDictionary()
        self._packed: dict[Variable, tuple[np.ndarray, Index]] = {}
        self._holders: Counter[int] = Counter()

    def __contains__(self, variable: object) -> bool:
        return variable in self._small or variable in self._alive or variable in self._packed

    def get(self, variable: Variable) -> Value:
        if variable in self._small:
            return self._small[variable]
        for kept in (self._cheap, self._expensive):
            if variable in kept:
                kept.move_to_end(variable)
        if (value := self._alive.get(variable)) is not None:
            return value
        bits, shape = self._packed[variable]
        value = self._alive[variable] = np.unpackbits(bits, count=math.prod(shape)).view(bool).reshape(shape)
        return value

    def own_buffers(self, value: Value) -> dict[int, np.ndarray]:
        """The memory that keeping a value would keep alive."""
        return {key: buffer for key, buffer in buffers(value).items() if key not in self._given}

    def put(self, variable: Variable, value: Value, is_expensive: bool) -> None:
        own = self.own_buffers(value)
        weight = sum(buffer.nbytes for buffer in own.values())
        if weight <= _SMALL_BYTES:
            self._small[variable] = value
            return
        kept = self._expensive if is_expensive else self._cheap
        if variable in kept:
            return
        self._alive[variable] = value
        if weight > self._capacity:  # it has fitted once, and computing it again for each question would be slow
            self._room, self._capacity = self._room + weight - self._capacity, weight
        kept[variable] = value
        self._count(own, 1)
        while self._room < 0:
            spares_cheap = len(self._expensive) > is_expensive and len(self._cheap) <= _RECENT_CHEAP_VALUES
            old, dropped = (self._expensive if spares_cheap else self._cheap).popitem(last=False)
            self._count(self.own_buffers(dropped), -1)
            if isinstance(dropped, np.ndarray) and dropped.dtype == bool and 0 not in dropped.strides:
                self._packed[old] = np.packbits(dropped, axis=None), dropped.shape

    def _count(self, own: dict[int, np.ndarray], change: int) -> None:
        for key, buffer in own.items():
            before = self._holders.pop(key, 0)
            if before + change:
                self._holders[key] = before + change
            if 0 in (before, before + change):
                self._room -= change * buffer.nbytes
