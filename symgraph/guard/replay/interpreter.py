"""Running a call again, op by op, so that any value in it can be asked for. Values are recomputed rather than kept."""

from __future__ import annotations

import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from symgraph.graph import Apply, Constant, Graph, Variable, toposort
from symgraph.graph.reads import Index
from symgraph.guard.replay.arithmetic import Arithmetic
from symgraph.guard.replay.blocks import LazyArray, Value, evaluate_frugally
from symgraph.guard.replay.hosts import HostLog, StandIn
from symgraph.ops.branch import Branch
from symgraph.ops.products import MatMul
from symgraph.ops.scan import Scan

_SMALL_BYTES = 1 << 14
_SPARE_BYTES = 224 << 20
_OPEN_FRAMES = 4

Observer = Callable[["Frame", Apply, Sequence[Value], Sequence[Value]], None]


class Replay:
    """One run of a graph whose host steps are StandIns. `observe` sees each node once, in running order."""

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[np.ndarray],
        hosts: HostLog,
        arithmetic: Arithmetic | None = None,
        observe: Observer | None = None,
    ) -> None:
        start = time.perf_counter()
        self.graph, self.hosts, self.arithmetic = graph, hosts, arithmetic or Arithmetic()
        self.largest_size = max((argument.size for argument in arguments), default=0)
        self._host_runs: dict[tuple[Any, ...], int] = {}
        self._host_counts: Counter[Apply] = Counter()
        self.root = Frame(self, graph, [self.arithmetic.load(argument) for argument in arguments])
        self.outputs = self.root.compute(graph.outputs, observe)
        self.seconds = time.perf_counter() - start

    def host_results(self, frame: Frame, node: Apply, values: Sequence[Value]) -> list[np.ndarray]:
        assert isinstance(node.op, StandIn)
        place = (*frame.path, node)
        if place not in self._host_runs:
            self._host_runs[place] = self._host_counts[node]
            self._host_counts[node] += 1
        results = self.hosts.results(node.op, self._host_runs[place], [np.asarray(value) for value in values])
        return [self.arithmetic.load(result) for result in results]

    def frame_like(self, other: Frame) -> Frame:
        """The frame here that stands where `other` does in another replay of the same graph."""
        frame = self.root
        for node, step in other.path:
            frame = frame.enter(node, step)
        return frame


class _Store:
    """Small values, as many of the others as a budget allows, and any that something else keeps alive."""

    def __init__(self, budget: int) -> None:
        self._small: dict[Variable, Value] = {}
        # What is cheap to compute again goes first, and within each kind the oldest.
        self._cheap: OrderedDict[Variable, tuple[Value, int]] = OrderedDict()
        self._expensive: OrderedDict[Variable, tuple[Value, int]] = OrderedDict()
        self._alive: weakref.WeakValueDictionary[Variable, Value] = weakref.WeakValueDictionary()
        self._room = self._budget = budget

    def __contains__(self, variable: object) -> bool:
        return variable in self._small or variable in self._alive

    def get(self, variable: Variable) -> Value:
        return self._small[variable] if variable in self._small else self._alive[variable]

    def put(self, variable: Variable, value: Value, is_expensive: bool) -> None:
        weight = _weight(value)
        if weight <= _SMALL_BYTES:
            self._small[variable] = value
            return
        self._alive[variable] = value
        kept = self._expensive if is_expensive else self._cheap
        if weight <= self._budget and variable not in kept:
            kept[variable] = value, weight
            self._room -= weight
            while self._room < 0:
                self._room += (self._cheap or self._expensive).popitem(last=False)[1][1]


def _weight(value: Value) -> int:
    """The bytes that a value keeps alive."""
    arrays = value.arrays() if isinstance(value, LazyArray) else [value]
    return sum(getattr(array.base, "nbytes", array.nbytes) for array in arrays)


class Frame:
    """One run of one graph: the function's own, a step of a scan, or the side that a branch took."""

    def __init__(
        self,
        replay: Replay,
        graph: Graph,
        arguments: Sequence[Value],
        parent: Frame | None = None,
        place: tuple[Apply, int] | None = None,
    ) -> None:
        self.replay, self.graph, self.parent = replay, graph, parent
        self.path: tuple[tuple[Apply, int], ...] = () if parent is None or place is None else (*parent.path, place)
        self.arguments = dict(zip(graph.inputs, arguments, strict=True))
        self._store = _Store(_SPARE_BYTES)
        self._shapes: dict[Variable, Index] = {}
        self._latest: Value = None
        self._loops: dict[Apply, ScanReplay] = {}
        self._open: OrderedDict[tuple[Apply, int], Frame] = OrderedDict()

    def __contains__(self, variable: Any) -> bool:
        return variable in self.arguments or variable.owner is None or variable in self._store

    def _known(self, variable: Variable) -> Value:
        if variable in self.arguments:
            return self.arguments[variable]
        return (
            self.replay.arithmetic.constant(variable) if isinstance(variable, Constant) else self._store.get(variable)
        )

    def value(self, variable: Variable) -> Value:
        value = self._known(variable) if variable in self else self.compute([variable])[0]
        if value.size * value.dtype.itemsize > _SMALL_BYTES and variable not in self.arguments:
            self._latest = value  # the next question is likely to be about it or its operands
        return value

    def shape(self, variable: Variable) -> Index:
        return self._shapes[variable] if variable in self._shapes else self.value(variable).shape

    def compute(self, variables: Sequence[Variable], observe: Observer | None = None) -> list[Value]:
        nodes = toposort(variables, stop=self)
        uses = Counter([*variables, *(variable for node in nodes for variable in node.inputs)])
        live = {variable: self._known(variable) for variable in uses if variable in self}
        with np.errstate(all="ignore"):
            for node in nodes:
                self._run(node, live, observe)
                uses.subtract(node.inputs)
                for variable in (*node.inputs, *node.outputs):
                    if uses[variable] <= 0:
                        live.pop(variable, None)
        return [live[variable] for variable in variables]

    def _run(self, node: Apply, live: dict[Variable, Value], observe: Observer | None) -> None:
        op, values = node.op, [live[variable] for variable in node.inputs]
        results: Sequence[Value]
        if isinstance(op, Scan):
            results = self.run_scan(node, values, observe)
        elif isinstance(op, Branch):
            side = self._side(node, values)
            results = side.compute(side.graph.outputs, observe)
        elif isinstance(op, StandIn):
            results = self.replay.host_results(self, node, values)
        else:
            results = evaluate_frugally(node, values, self.replay.arithmetic.evaluate)
        if observe is not None:
            observe(self, node, values, results)
        for variable, result in zip(node.outputs, results, strict=True):
            live[variable], self._shapes[variable] = result, result.shape
            self._store.put(variable, result, is_expensive=isinstance(op, MatMul | Scan | Branch))
            self.replay.largest_size = max(self.replay.largest_size, result.size)

    def _side(self, node: Apply, values: Sequence[Value]) -> Frame:
        graph = node.op.graphs[0 if values[0] else 1]  # type: ignore[attr-defined]
        return Frame(self.replay, graph, values[1:], self, (node, 0))

    def run_scan(
        self, node: Apply, values: Sequence[Value], observe: Observer | None, loop: ScanReplay | None = None
    ) -> list[Value]:
        op: Any = node.op
        times = iter(_times(op, int(values[0])))

        def step(arguments: list[Value]) -> list[np.ndarray]:
            t = next(times)
            if loop is not None:
                loop.note(op.split_inputs(arguments)[1])
            frame = Frame(self.replay, op.body, arguments, self, (node, t))
            return [np.asarray(result) for result in frame.compute(op.body.outputs, observe)]

        return op.run(node, [np.asarray(value) for value in values], step)

    def loop(self, node: Apply) -> ScanReplay:
        if node not in self._loops:
            self._loops[node] = ScanReplay(self, node)
        return self._loops[node]

    def enter(self, node: Apply, step: int = 0) -> Frame:
        """The frame for step `step` of a scan, or for the side that a branch took."""
        if (node, step) not in self._open:
            is_scan = isinstance(node.op, Scan)
            inner = self.loop(node).frame(step) if is_scan else self._side(node, self.compute(node.inputs))
            self._open[node, step] = inner
            if len(self._open) > _OPEN_FRAMES:
                self._open.popitem(last=False)
        return self._open[node, step]


def _times(op: Scan, steps: int) -> range:
    return range(steps)[::-1] if op.reverse else range(steps)


class ScanReplay:
    """A scan that can be entered at any step. It keeps the states of as many steps as the budget allows."""

    def __init__(self, frame: Frame, node: Apply) -> None:
        self._frame, self._node = frame, node
        self._values = [np.asarray(value) for value in frame.compute(node.inputs)]
        self._kept: dict[int, Sequence[np.ndarray]] = {}
        self._stride = 1
        self.magnitudes: list[list[float]] = []  # per step that ran, the largest magnitude in each state before it
        with np.errstate(all="ignore"):
            frame.run_scan(node, self._values, None, self)
        self.times = _times(node.op, int(self._values[0]))[: len(self.magnitudes)]  # type: ignore[arg-type]

    def note(self, states: Sequence[np.ndarray]) -> None:
        turn = len(self.magnitudes)
        self.magnitudes.append([float(np.abs(state).max(initial=0)) for state in states])
        if turn % self._stride == 0:
            self._kept[turn] = states
            if len(self._kept) > 8 and len(self._kept) * sum(state.nbytes for state in states) > _SPARE_BYTES:
                self._stride *= 2
                self._kept = {earlier: kept for earlier, kept in self._kept.items() if earlier % self._stride == 0}

    def frame(self, step: int) -> Frame:
        op: Any = self._node.op
        sequences, _, invariants = op.split_inputs(self._values[1:])
        turn = self.times.index(step)
        start = turn - turn % self._stride
        states = self._kept[start]
        for t in self.times[start : turn + 1]:
            arguments = [*(sequence[t, ...] for sequence in sequences), *states, *invariants]
            frame = Frame(self._frame.replay, op.body, arguments, self._frame, (self._node, t))
            if t != step:
                states = [np.asarray(state) for state in frame.compute(op.body.outputs)[: op.n_states]]
        return frame


class Element(NamedTuple):
    """One number of a replay."""

    frame: Frame
    variable: Variable
    at: Index

    @property
    def value(self) -> Any:
        return np.asarray(self.frame.value(self.variable)[self.at])[()]

    @property
    def node(self) -> Apply | None:
        """The node that made it, or None for a constant or an input of its frame."""
        return None if self.variable in self.frame.arguments else self.variable.owner

    def within(self, replay: Replay) -> Element:
        return self._replace(frame=replay.frame_like(self.frame))
