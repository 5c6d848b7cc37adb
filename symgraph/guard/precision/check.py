"""Sampling a function's calls, and checking each sample."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from symgraph.graph import Apply, Graph
from symgraph.guard.options import GuardedFunction
from symgraph.guard.precision.clamps import Clamps, changed_output
from symgraph.guard.precision.digits import find_lost_digits
from symgraph.guard.precision.findings import Finding
from symgraph.guard.precision.shadow import ShadowedCall, Work
from symgraph.guard.precision.stalls import confirm_stall, find_lost_step
from symgraph.guard.precision.wrapping import Wraps, find_wrong_result
from symgraph.guard.replay.blocks import Value
from symgraph.guard.replay.hosts import HostLog
from symgraph.guard.replay.interpreter import Frame

_BUDGET = 0.1  # of the run's time, in the long run
# What lasts this many calls, and shows in this many samples in a row, happens "call after call".
_LEAST_CALLS, _LEAST_SAMPLES = 7, 3
_FOLLOW_UP = 4  # the gap between samples while something is suspected
_CHEAP = 1e7  # nanoseconds. Such samples start at calls 1, 2, 4, 8, 32, 128, and the others are sparser


class _Prices(NamedTuple):
    """Nanoseconds for each unit of work. They are fixed, so that the same calls are sampled in every run."""

    call: float
    node: float
    element: float
    multiplication: float

    def of(self, work: Work) -> float:
        parts = self.node * work.nodes, self.element * work.elements, self.multiplication * work.multiplications
        return self.call + sum(parts)


# A replay's prices are on the high side and a step's on the low side: benchmarks/precision.py measures the outcome.
_REPLAY = _Prices(3e5, 5e4, 25, 0.1)
_LONG_DOUBLE_REPLAY = _Prices(3e5, 5e4, 50, 3)
_STEP = {"numpy": _Prices(1e4, 4e3, 0.5, 0.01), "c": _Prices(1e3, 2, 0.1, 0.01)}
_GPU_STEP = _Prices(1e4, 2, 0.002, 2e-5)


class _Suspicion(NamedTuple):
    since: int
    samples: int
    size: float


class PrecisionCheck:
    """Follows one function. `next_call` is the number of the next call to be checked."""

    def __init__(self) -> None:
        self.next_call = 1
        self.count = 0
        self.latest: deque[int] = deque(maxlen=64)
        self.gap = 1  # between samples in the long run
        self._next_extra = 0
        self._still: set[int] = set()
        self._past_sizes: dict[int, float] = {}
        self._suspicions: dict[Hashable, _Suspicion] = {}
        self._watchers: tuple[Graph, Clamps, Wraps] | None = None

    def __str__(self) -> str:
        calls = ", ".join(map(str, list(self.latest)[-6:]))
        checked = f"calls {'..., ' * (self.count > 6)}{calls}" if self.count > 1 else f"call {calls or 'none'}"
        return f"Precision is sampled: {checked} so far, and in the long run one call in {self.gap:,}."

    def notice_still(self, outputs: set[int], call: int) -> None:
        """Check the next call too if one of these updates has just come to a stop. That is granted ever more rarely."""
        if call >= self._next_extra:
            if not outputs <= self._still:
                self.next_call, self._next_extra = min(self.next_call, call + 1), 2 * call
            self._still = outputs

    @np.errstate(all="ignore")
    def check(
        self,
        subject: GuardedFunction,
        graph: Graph,
        arguments: Sequence[np.ndarray],
        hosts: HostLog,
        found: Sequence[np.ndarray],
        number: int,
    ) -> Finding | None:
        """Check call `number`, whose outputs were `found`. `graph` is the stabilised one, with StandIns."""
        self.count += 1
        self.latest.append(number)
        self.next_call = 2 * number  # in case the replay fails
        if self._watchers is None or self._watchers[0] is not graph:
            self._watchers = graph, Clamps(graph, subject.graph), Wraps(graph)
        _, clamps, wraps = self._watchers
        clamps.tallies.clear()

        def observe(frame: Frame, node: Apply, values: Sequence[Value], results: Sequence[Value]) -> None:
            clamps.observe(frame, node, values, results)
            wraps.observe(frame, node, values, results)

        call = ShadowedCall(graph, arguments, hosts, subject.updates, observe)
        wrapped, wraps.first = wraps.first, None
        work, earlier = Work(**vars(call.work)), self._suspicions
        self._suspicions = {}
        finding = (
            (wrapped and find_wrong_result(call, wrapped[0], number))
            or self._check_clamps(call, clamps, earlier, number)
            or find_lost_digits(call, found, self._past_sizes, number)
            or self._check_stalls(call, found, earlier, number)
        )
        for output, variable in enumerate(graph.outputs):
            if variable.dtype.is_float:
                self._past_sizes[output] = max(call.size(output), self._past_sizes.get(output, 0))
        self._schedule(call, work, subject.target, number, is_following_up=bool(earlier))
        return finding

    def _schedule(self, call: ShadowedCall, work: Work, target: str, number: int, is_following_up: bool) -> None:
        is_long = any(np.dtype(value.dtype).itemsize > 8 for value in call.truth)
        step = _STEP.get(target, _GPU_STEP).of(work)
        work.elements += 4 * sum(value.size for value in call.truth)  # comparing them
        cost = call.replays * (_LONG_DOUBLE_REPLAY if is_long else _REPLAY).of(work)
        self.gap = int(cost * (_LEAST_SAMPLES if is_following_up else 1) / (_BUDGET * step)) + 1
        early = max(3 * number, self.gap // 16) if cost > _CHEAP else 3 * number if number >= 8 else number
        self.next_call = number + min(self.gap, early, _FOLLOW_UP if self._suspicions else early)

    def _lasting(self, key: Hashable, size: float, earlier: dict[Hashable, _Suspicion], number: int) -> int | None:
        """Note a suspicion. If it has lasted, give its first call. One that grows is a warm-up, and ends."""
        since, samples, first_size = earlier.get(key, _Suspicion(number, 0, size))
        if samples + 1 < _LEAST_SAMPLES or number - since < _LEAST_CALLS:
            self._suspicions[key] = _Suspicion(since, samples + 1, first_size)
            return None
        return since if size <= 3 * first_size else None

    def _check_clamps(
        self, call: ShadowedCall, clamps: Clamps, earlier: dict[Hashable, _Suspicion], number: int
    ) -> Finding | None:
        for tally in clamps.suspects():
            if tally.is_safety and (changed := changed_output(call, tally, self._past_sizes)):
                return clamps.finding(tally, *changed, number)
            if not tally.is_safety and (output := clamps.dead_output(call, tally)) is not None:
                if since := self._lasting(tally.bound.node.origin.frames, 0, earlier, number):
                    return clamps.finding(tally, output, (0,) * call.graph.outputs[output].ndim, since)
        return None

    def _check_stalls(
        self, call: ShadowedCall, found: Sequence[np.ndarray], earlier: dict[Hashable, _Suspicion], number: int
    ) -> Finding | None:
        for output in call.updates:
            step = find_lost_step(call, output, found[output], self._past_sizes.get(output, 0))
            since = step and self._lasting(output, step.size, earlier, number)
            if step and since and (finding := confirm_stall(call, step, found, since)):
                return finding
        return None
