"""Feedback that can grow exponentially: a state that is multiplied on its way back to itself, and never bounded.

`find_runaways` finds the candidates in the graph. `growth_rate` tries one: it makes the state large, so that what is
added to it no longer counts, and repeats the step. For `average + 0.01 * (average - w)` it gives 1.01.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from symgraph.analysis.arithmetics import run
from symgraph.analysis.ranges import Ranges
from symgraph.analysis.samples import STYLES, Arguments
from symgraph.analysis.shapes import Axis
from symgraph.analysis.trials import MISFITS, Births, Trials
from symgraph.graph import Apply, Graph, Variable
from symgraph.graph.interval import INF
from symgraph.ops.products import matmul
from symgraph.ops.scalar.arithmetic import add, mul, pow_, sqr, sqrt, sub, true_div
from symgraph.ops.scalar.transcendental import log, log1p

# Growth is judged after a few steps. If it is slow, it must also last, since a state that is settling can rise too.
_FEW_STEPS, _MANY_STEPS = 24, 192
_FEWEST_TRIES, _WORK = 4, 20_000
_SLOWEST_GROWTH, _FAST_GROWTH = 1.0005, 1.1


class Runaway(NamedTuple):
    feedback: list[tuple[Variable, Variable]]  # the states that feed each other, each with its next value
    sums: list[Apply]  # where two of its paths are added, which may amplify it although no product does
    amplifiers: list[Apply]  # the products on its way round, in graph order
    squares: list[Apply]  # the first squares and higher powers of what grows with it, which overflow before it does


def find_runaways(graph: Graph, ranges: Ranges, feedback: Sequence[tuple[Variable, Variable]]) -> Iterator[Runaway]:
    """`feedback` pairs each state, an input, with the output that is its next value."""

    def is_unbounded(variable: Variable) -> bool:
        return variable.dtype.is_float and ranges.of(variable).magnitude == INF

    feedback = [(state, new) for state, new in feedback if is_unbounded(state)]
    if not feedback:
        return
    import networkx

    flow = networkx.DiGraph((new, state) for state, new in feedback)
    for node in graph.nodes:
        if node.op in (sqrt, log, log1p):  # these damp what passes through them
            continue
        sources, results = filter(is_unbounded, node.inputs), list(filter(is_unbounded, node.outputs))
        flow.add_edges_from((source, result) for source in sources for result in results)
    for cycle in networkx.strongly_connected_components(flow):
        if len(cycle) > 1 and (own := [pair for pair in feedback if pair[0] in cycle]):
            nodes = [node for node in graph.nodes if node.out in cycle]
            amplifiers = [node for node in nodes if _amplifies(node, cycle, ranges)]
            sums = [node for node in nodes if node.op in (add, sub) and cycle.issuperset(node.inputs)]
            if amplifiers or sums:
                yield Runaway(own, sums, amplifiers, _first_squares(graph, flow, cycle, ranges))


def try_runaway(
    trials: Trials | None, whole: Graph, body: Graph, runaway: Runaway
) -> tuple[bool, float | None, Arguments | None]:
    """Whether trials could be run, the growth that one showed, and the whole graph's arguments in that one.

    `body` is the graph with the feedback: `whole` itself, or a loop's body within it.
    """
    if trials is None:
        return False, None, None
    own, tries = Trials(whole, trials.sampler, trials.lengths), 0
    for style in [*STYLES, *[None] * len(STYLES)]:
        arguments = own.sampler.draw(own.lengths, style)
        values = own.arguments_of(body, arguments)
        if values is not None and _all_finite(values):
            tries += 1
            if (rate := growth_rate(body, runaway, values)) is not None:
                return True, rate, arguments
            if tries >= _FEWEST_TRIES and own.work > _WORK / 10:
                break
    return tries >= _FEWEST_TRIES, None, None


def overflow_in_calls(trials: Trials, arguments: Arguments, updates: Mapping[int, int]) -> Arguments | None:
    """The arguments of the call that overflows, if repeating this one gets there soon.

    `updates` maps the position of each state among the inputs to that of its new value among the outputs.
    """
    limit, calls = trials.work + _WORK, 0
    while trials.work < limit and (outputs := trials.run(arguments)) is not None:
        if not _all_finite(outputs):
            return arguments if calls else None  # a failure of the first call has another cause
        arguments = tuple(outputs[updates[k]] if k in updates else value for k, value in enumerate(arguments))
        calls += 1
    return None


def overflow_in_steps(trials: Trials, arguments: Arguments) -> Arguments | None:
    """The same values along one longer axis, if that is what makes a loop overflow."""
    lengths = trials.sampler.groups.lengths_of(arguments)
    for k in range(len(lengths)) if _all_finite(trials.run(arguments) or ()) else ():
        if trials.is_affordable(longer := (*lengths[:k], _MANY_STEPS, *lengths[k + 1 :])):
            if not _all_finite(trials.run(resized := trials.sampler.resized(arguments, longer)) or ()):
                return resized
    return None


def _all_finite(arrays: Sequence[np.ndarray]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)


def growth_rate(graph: Graph, runaway: Runaway, arguments: Sequence[np.ndarray]) -> float | None:
    """The factor by which each step multiplies the state, if it grows exponentially with the other arguments fixed."""
    step = Graph(graph.inputs, [new for _, new in runaway.feedback])
    values, random = dict(zip(graph.inputs, arguments, strict=True)), np.random.default_rng(0)
    for state, _ in runaway.feedback:
        large = state.dtype.max ** (1 / 8) if state.dtype.itemsize < 8 else 1e5
        values[state] = (large * random.uniform(0.5, 1, values[state].shape)).astype(state.dtype.storage)
    sizes = [max(float(np.abs(values[state]).max(initial=0)) for state, _ in runaway.feedback)]
    rate = None
    for taken in range(_MANY_STEPS):
        try:
            results = run(step, list(values.values()), Births())
        except MISFITS:  # such a state is an index out of range, say
            return None
        values.update(zip((state for state, _ in runaway.feedback), results, strict=True))
        size = float(np.max([np.abs(result).max(initial=0) for result in results]))
        if not size < INF:  # it has overflowed, or else a NaN has come from elsewhere
            return sizes[-1] / sizes[-2] if taken and sizes[-1] > 10 * sizes[0] else None
        if size <= sizes[0] / 100:
            return None
        sizes.append(size)
        if taken + 1 in (_FEW_STEPS, _MANY_STEPS) and ((rate := _steady_rate(sizes)) is None or rate > _FAST_GROWTH):
            break
    return rate


def _steady_rate(sizes: Sequence[float]) -> float | None:
    """A state that drifts at a steady speed grows too, but by a factor that keeps falling."""
    window = len(sizes) // 3
    earlier, later = (np.log(sizes[end] / sizes[end - window]) / window for end in (-1 - window, -1))
    return float(np.exp(later)) if later > max(np.log(_SLOWEST_GROWTH), 0.9 * earlier) else None


def _is_square(node: Apply, ranges: Ranges) -> bool:
    if node.op == pow_:
        return ranges.of(node.inputs[1]).hi > 1
    return node.op == sqr or (node.op == mul and node.inputs[0] is node.inputs[1])


def _amplifies(node: Apply, cycle: set[Variable], ranges: Ranges) -> bool:
    if _is_square(node, ranges):
        return True
    if node.op == true_div:
        divisor = ranges.of(node.inputs[1])
        return node.inputs[0] in cycle and node.inputs[1] not in cycle and divisor.lo < 1 and divisor.hi > -1
    if node.op != mul and node.op != matmul:
        return False
    first, second = node.inputs
    terms = ranges.of(Axis(second, second.ndim - 2)).hi if node.op == matmul else 1
    return any(x in cycle and ranges.of(y).magnitude * terms > 1 for x, y in ((first, second), (second, first)))


def _first_squares(graph: Graph, flow: Any, cycle: set[Variable], ranges: Ranges) -> list[Apply]:
    growing, squares = cycle.intersection(graph.inputs), []
    for node in graph.nodes:
        if any(x in growing and flow.has_edge(x, node.out) for x in node.inputs):
            if _is_square(node, ranges):
                squares.append(node)
            else:
                growing.update(node.outputs)
    return squares
