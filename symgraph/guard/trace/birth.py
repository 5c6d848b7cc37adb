"""Deciding whether a bad value matters, and following it back to its birth."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from symgraph.graph import Apply, Constant, Graph, Variable
from symgraph.graph.dtypes import as_dtype
from symgraph.graph.reads import Index, stretched
from symgraph.guard.options import BIG, GuardOptions
from symgraph.guard.replay import blocks
from symgraph.guard.replay.arithmetic import Arithmetic
from symgraph.guard.replay.blocks import Value
from symgraph.guard.replay.hosts import HostLog
from symgraph.guard.replay.interpreter import Element, Frame, Replay
from symgraph.guard.trace.sources import Region, Test, chosen_operands, copied_from, regions
from symgraph.guard.trace.taint import TaintedGraph, losable_inputs
from symgraph.ops.normalizers import Normalizer

_LONGEST_PATH = 96
TESTS: dict[str, Test] = {"nan": np.isnan, "inf": np.isinf, "big": lambda x: np.abs(x) > BIG}


@dataclass
class Trail:
    """The way back from a bad element."""

    # Ends at the birth. Of a long way, only the part nearest to the birth is kept.
    path: deque[Element] = field(default_factory=lambda: deque(maxlen=_LONGEST_PATH))
    # Where an infinity became a NaN, if the birth is that infinity's.
    turned: Element | None = None
    # If the birth is a NaN made from an infinity that is no fault in itself, the way back from that.
    infinity: Trail | None = None

    @property
    def birth(self) -> Element:
        return self.path[-1]


@dataclass
class Fault:
    """A bad value that matters."""

    replay: Replay
    trail: Trail
    # Positions of the outputs that are bad, or that look finite but were tainted at `lost_at`.
    reached: list[int]
    lost_at: Element | None = None
    # The element that went into `lost_at`.
    lost: Element | None = None
    # Beside outputs that are bad, some may look finite only because this result lost a bad value.
    masking: Element | None = None
    masked: Sequence[int] = ()


def kind_of(value: float) -> str:
    return "nan" if np.isnan(value) else "inf" if np.isinf(value) else "big"


class CheckedReplay:
    """A replay, and the verdict on it."""

    def __init__(
        self,
        graph: Graph,
        arguments: Sequence[np.ndarray],
        hosts: HostLog,
        options: GuardOptions,
        arithmetic: Arithmetic | None = None,
    ) -> None:
        self._arguments, self._options = arguments, options
        self.sites: set[Apply] = set()
        self._first_bad: Element | None = None
        self.replay = Replay(graph, arguments, hosts, arithmetic, self._observe)
        self._bad = {
            position: at
            for position, value in enumerate(self.replay.outputs)
            if (at := self._find_forbidden(value)) is not None
        }

    def _find_forbidden(self, value: Value) -> Index | None:
        return blocks.find(value, self._options.forbids) if as_dtype(value.dtype).is_float else None

    def _observe(self, frame: Frame, node: Apply, values: Sequence[Value], results: Sequence[Value]) -> None:
        if node not in self.sites:
            for positions, test in zip(losable_inputs(node, self._options), (np.isnan, np.isinf), strict=True):
                if any(_is_lost(node, values[position], results[0], test) for position in positions):
                    self.sites.add(node)
        if self._options.strict and self._first_bad is None:
            made_first = [*zip(node.inputs, values, strict=True), *zip(node.outputs, results, strict=True)]
            for variable, value in sorted(made_first, key=lambda pair: isinstance(pair[0], Constant)):
                if self._first_bad is None and (at := self._find_forbidden(value)) is not None:
                    self._first_bad = Element(frame, variable, at)

    @property
    def is_clean(self) -> bool:
        return not self._bad and self._first_bad is None and (not self.sites or self._tainted() is None)

    def fault(self) -> Fault | None:
        replay = self.replay
        if self._bad:
            # A fault in the forward pass also reaches the gradients, so outputs that need none are followed first.
            needs_gradient = _downstream_of_gradients(replay.graph)
            position = min(self._bad, key=lambda position: replay.graph.outputs[position] in needs_gradient)
            start = Element(replay.root, replay.graph.outputs[position], self._bad[position])
            return self._with_masking(Fault(replay, trace(start, self._options), list(self._bad)))
        if self.sites and (tainted := self._tainted()) is not None:
            copy, replay, reached = tainted
            position, at = next(iter(reached.items()))
            site, lost = _find_site(Element(replay.root, copy.outputs[position], at), copy, self._options)
            return Fault(replay, trace(lost, self._options), list(reached), site, lost)
        if self._first_bad is not None:
            return Fault(replay, trace(self._first_bad, self._options), [])
        return None

    def _with_masking(self, fault: Fault) -> Fault:
        is_worthwhile = len(self._bad) < len(self.replay.outputs) and self.replay.largest_size < blocks.LARGE
        if is_worthwhile and any(not site.origin.gradient for site in self.sites) and (tainted := self._tainted()):
            copy, replay, reached = tainted
            fault.masked = [position for position in reached if position not in self._bad]
            for position in fault.masked[:1]:
                start = Element(replay.root, copy.outputs[position], reached[position])
                fault.masking, _ = _find_site(start, copy, self._options)
        return fault

    def _tainted(self) -> tuple[TaintedGraph, Replay, dict[int, Index]] | None:
        graph = self.replay.graph
        copy = TaintedGraph(graph, self.sites, self._options)
        taints = {position: taint for position, taint in enumerate(copy.output_taints) if taint is not None}
        if not taints:
            return None
        extended = Graph(graph.inputs, [*copy.outputs, *taints.values()])
        replay = Replay(extended, self._arguments, self.replay.hosts, self.replay.arithmetic)
        found = {position: blocks.find(replay.root.value(taint), np.asarray) for position, taint in taints.items()}
        reached = {position: at for position, at in found.items() if at is not None}
        return (copy, replay, reached) if reached else None


def _is_lost(node: Apply, operand: Value, result: Value, test: Test) -> bool:
    """Whether an operand has elements that pass `test` and that do not show in the result."""
    if blocks.find(operand, test) is None:
        return False
    if node.primitive.scalar is None:
        return True
    pairs = ((operand[stretched(key, operand.shape)], block) for key, block in blocks.blocks(result))
    return any((test(given) & np.isfinite(block)).any() for given, block in pairs)


def _downstream_of_gradients(graph: Graph) -> set[Variable]:
    found: set[Variable] = set()
    for node in graph.nodes:
        if node.origin.gradient or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _find_site(element: Element, copy: TaintedGraph, options: GuardOptions) -> tuple[Element, Element]:
    """Follow taints back to the result that lost a bad operand. Returns it and that operand."""

    def tainted_in(region: Region) -> Element | None:
        taint = copy.taints.get(region.variable)
        found = None if taint is None else region._replace(variable=taint).first(np.asarray)
        return None if found is None else found._replace(variable=region.variable)

    while True:
        frame, node, loss = element.frame, element.node, copy.losses.get(element.variable)
        everything = [Region(frame, v, blocks.whole(frame.shape(v))) for v in node.inputs] if node else []
        if node is not None and loss is not None and element._replace(variable=loss).value:
            near = everything if node.primitive.graphs else regions(element)
            for positions, test in zip(losable_inputs(node, options), (np.isnan, np.isinf), strict=True):
                for region in near:
                    if region.variable in [node.inputs[i] for i in positions] and (lost := region.first(test)):
                        return element, lost
        if (source := copied_from(element)) is not None:
            candidates = [Region(*source)]
        else:
            candidates = [Region(*chosen) for chosen in chosen_operands(element) or ()] + regions(element)
        if node is not None and getattr(node.op, "until", False):
            steps = (frame.enter(node, t) for t in frame.loop(node).times)
            stops = (Region(step, step.graph.outputs[-1], ()) for step in steps)
            everything += [stop for stop in stops if tainted_in(stop)][:1]
        element = next(filter(None, map(tainted_in, [*candidates, *everything])))


def trace(start: Element, options: GuardOptions) -> Trail:
    """Follow a NaN, an infinity or a big number to the element that was made from sound operands, or was given."""
    trail = _follow(start)
    birth = trail.birth
    if kind_of(birth.value) != "nan" or birth.node is None:
        return trail
    is_normalizer = isinstance(birth.node.op, Normalizer)
    tests = [np.isposinf] if is_normalizer and _bad_operands(birth, np.isposinf) else [np.isposinf, np.isneginf]
    for operand in [operand for test in tests for operand in _bad_operands(birth, test)]:
        earlier = _follow(operand)
        # A -inf that goes into a softmax is a mask, unless it overflowed.
        is_mask = is_normalizer and operand.value < 0 and not has_overflowed(earlier.birth)
        if options.inf_is_error and not is_mask and not is_written_infinity(earlier.birth):
            trail.path.extend(earlier.path)
            return Trail(trail.path, turned=birth)
        trail.infinity = trail.infinity or earlier
    return trail


def is_written_infinity(element: Element) -> bool:
    variable = element.variable
    return isinstance(variable, Constant) and not np.isfinite(np.inf if variable.written is None else variable.written)


def has_overflowed(element: Element) -> bool:
    """Whether an infinity was computed, and not at a pole such as log(0) or 1 / 0."""
    return element.node is not None and all(
        region.count(lambda x: x == 0) < region.count() for region in regions(element)
    )


def _follow(element: Element) -> Trail:
    trail = Trail()
    test = TESTS[kind_of(element.value)]
    while True:
        trail.path.append(element)
        earlier = copied_from(element)
        if earlier is None and element.node is not None:
            earlier = next(iter(_bad_operands(element, test)), None)
        if earlier is None:
            return trail
        element = earlier


def _bad_operands(element: Element, test: Test) -> list[Element]:
    """The elements that went into this one and pass `test`, those of the forward pass first."""
    assert element.node is not None
    node, value, chosen = element.node, element.value, chosen_operands(element)
    near = regions(element) if chosen is None else [Region(*operand) for operand in chosen]
    is_normalizer = isinstance(node.op, Normalizer)
    is_reduction = node.primitive.combiner in ("sum", "max", "min") and node.reads[0].reduces
    if np.isinf(value) and is_normalizer and len(element.at) == node.inputs[0].ndim:
        near = [Region(element.frame, node.inputs[0], element.at)]
    elif np.isinf(value) and (is_normalizer or is_reduction):
        test = np.isposinf if value > 0 else np.isneginf
    found = [region.first(test) for region in near if region.variable.dtype.is_float]
    return sorted(filter(None, found), key=lambda operand: operand.node is not None and operand.node.origin.gradient)
