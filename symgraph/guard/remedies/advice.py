"""What to advise where there is no edit to try, because the fault is in the data, the model or an earlier call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from symgraph.gradient.deferred import requests_among
from symgraph.graph import Graph, leaves
from symgraph.guard.bundle.snapshot import Snapshot
from symgraph.guard.facts import Cause, Fact, Link, MatrixFault
from symgraph.guard.growth import RUNAWAY_SIZE, Growth, find_growth
from symgraph.guard.naming import Name, factor_text, number, op_name, shorten, source_of, where
from symgraph.guard.replay.interpreter import Element
from symgraph.guard.trace.birth import Fault, downstream_of_gradients
from symgraph.guard.trace.sources import copies
from symgraph.guard.vocabulary import filled
from symgraph.ops.scalar.transcendental import exp

# In these texts `_T_` is `vocabulary.MODULE`.
# These are faults whatever an edit makes of this one call, so their advice comes before any edit's.
_ROOT_CAUSES = {
    Cause.TRUNCATED: "Convert to float before dividing or scaling{line}.",
    Cause.BAD_DATA: "Check where {name} is loaded. If such values are meant, leave those elements out or replace them.",
    Cause.INFINITE_DATA: "Check where {name} is loaded. If such values are meant, bound them first with _T_.clip.",
    Cause.BAD_STATE: "Check how {name} is initialised or loaded, and any unguarded function that updates it.",
    Cause.HOST: "Look inside that op: its inputs are shown above.",
    Cause.LITERAL: "Use a constant that the dtype can hold, with room for whatever is added to it.",
    Cause.LOOP: "Scale down what every step multiplies by, or bound what grows (_T_.tanh, gradient.grad_clip) inside "
    "the step. A wider dtype would only postpone the overflow.",
    Cause.LARGE_DATA: "Rescale {name}, or clean out its extreme values.",
    Cause.SINGLE: "Statistics along that axis need two elements or more, so skip or merge such batches.",
    Cause.SINGULAR: "Remove rows or columns that repeat others, add a ridge to the diagonal, or use _T_.nlinalg.pinv.",
    Cause.TIED: "The vectors of a repeated value are not unique. Use the values alone if they will do, remove what "
    "makes the matrix degenerate, or add small unequal numbers to its diagonal.",
    Cause.EMPTY: "Skip batches where {name} is empty.",
    Cause.MASK_LEAK: "Leave the masked elements out at this line, or if the data point at one, correct the mask or the "
    "data. The mask itself is sound.",
    Cause.MASKED_ROW: "Find out why nothing is left for this row: it may be all padding, or have no possible choice, "
    "or the mask may be inverted. Leave such rows out of the result.",
    Cause.WRITTEN: "Correct the value that fails the test above, or the call that passed it in. If it may fail, leave "
    "such elements out of the result.",
    Cause.DOMAIN: "Correct the value where it arises: it is too far outside the domain for a rounding error.",
}
# Of those found, the earliest here is the most useful to hear of.
_HINTS = {
    Cause.WRAPPED: "Widen the operands before that arithmetic{line}, with `x.astype('int64')` or a cast to float.",
    Cause.ZERO_MASK: "0 * nan and 0 * inf are nan. Select, rather than multiply: `_T_.switch(_T_.eq(m, 0), 0, m * x)`.",
    Cause.CONSTANT: "Use an epsilon that survives in this dtype: at least {eps:.0e} beside 1.",
    Cause.CANCELLATION: "Rearrange the formula{line} so that it does not subtract nearly equal numbers.",
    Cause.ABSORBED: "Use an epsilon that is large enough to count, or add it after the subtraction.",
    Cause.INFINITY: "Apply an infinite mask last, and with _T_.switch rather than by arithmetic.",
    Cause.UNDERFLOW: "Work with logarithms (logsoftmax, logsumexp, sums of logs) instead of taking them afterwards.",
    Cause.SATURATED: "Compute from the scores before they are squashed, or clip the result away from its limit.",
    Cause.STEEP: "Keep the argument just off that point: add a small epsilon, or clip a little inside. An epsilon on "
    "the result comes too late, so write a norm as `_T_.sqrt(_T_.sum(x * x, axis=-1) + 1e-12)`.",
    Cause.SINGULAR_GRADIENT: "Keep the arguments off that point with an epsilon, or select them away with _T_.switch.",
    Cause.BARELY: "Clip just before the call, or a little inside the domain if you need the gradient.",
    Cause.POLE: "Find out why the argument is exactly at the pole. If it may be, treat it apart with _T_.switch.",
    Cause.ZERO_DIVISOR: "Find out why the divisor is exactly 0. If it may be, treat that case apart with _T_.switch.",
    Cause.OVERFLOW: "Keep the operands of {op} smaller: rescale them, or work with logarithms.",
}
SMOOTH_AS_A_WHOLE = (
    "The formula as a whole is smooth there, and only this step is not. Write it so that the step is not needed near "
    "that point, as a series in the square would be."
)
_GROWS_INTO = (Cause.OVERFLOW, Cause.UNDERFLOW, Cause.SATURATED, Cause.LARGE_STATE)


class Advice(NamedTuple):
    text: str
    is_root_cause: bool = False
    is_divergence: bool = False  # values grow without end, so a wider dtype would only look like a cure


def advise(facts: Sequence[Fact], fault: Fault, snapshot: Snapshot) -> Advice | None:
    found = {fact.kind: fact for fact in reversed(facts) if not fact.is_of_numerator or fact.kind is Cause.SINGLE}
    names, source = snapshot.names, updated_source(facts, snapshot)
    if not found.keys().isdisjoint(_GROWS_INTO) and (text := _drift(source, snapshot) or _divergence(fault, snapshot)):
        return Advice(text, True, True)
    if snapshot.is_imported and (text := _overgrown_weight(facts, snapshot)):
        return Advice(text, True, True)
    if snapshot.diverges:
        return Advice(names.vocabulary.advice.get(Cause.LOOP.value, _ROOT_CAUSES[Cause.LOOP]), True, True)
    if isinstance(birth := facts[0], MatrixFault):
        return _matrix(birth)
    if birth.kind is Cause.BAD_STATE:
        position = names.input_position(*birth.at[:2]) or 0
        if not all(np.isfinite(reading.magnitude) for reading in snapshot.histories.get(position, ())):
            text = f"Correct the call that first gave '{names.inputs[position]}' a bad value."
            return Advice(f"{text} nanguard.action=skip or raise keeps bad values out of the state.", True)
    if source is not None and found.keys() & {Cause.DOMAIN, Cause.CONDITION}:
        return Advice(_out_of_range(source, fault, snapshot), True)
    is_noise = any(isinstance(fact, MatrixFault) and fact.is_within_rounding for fact in facts)
    if is_noise or found.keys() & {Link.ONLY_ROUNDING, Cause.CANCELLATION, Cause.WRAPPED}:
        found = {kind: fact for kind, fact in found.items() if kind not in (Cause.DOMAIN, Cause.WRITTEN)}
    if birth.kind is Cause.BAD_DATA and Cause.CONDITION in found:
        return Advice("Test for missing values with _T_.isnan, since no comparison finds a NaN.", True)
    if Cause.WRITTEN in found and Cause.CONDITION not in found:
        return Advice("Use a finite constant, or select this value away with _T_.switch before it reaches a result.")
    given = found.get(Cause.GIVEN)
    if birth.kind in (Cause.POLE, Cause.ZERO_DIVISOR) and given and given.at.value == 0 and Cause.EMPTY not in found:
        name = names.of(*given.at[:2])
        return Advice(
            f"Treat the case where '{name}' is 0 apart, with _T_.switch or a branch, or keep that 0 out of it."
        )
    power = next(filter(_is_large_exp, (copies(fact.at)[-1] for fact in facts[1:])), None)
    if birth.kind is Cause.OVERFLOW and power is not None and found.keys().isdisjoint(_ROOT_CAUSES):
        text = f"The size comes from an exp{where(power)}. Bound its argument with _T_.clip, or find out why that is"
        return Advice(f"{text} so large: inputs that are not scaled and too high a learning rate are usual.", True)
    for table in (_ROOT_CAUSES, _HINTS):
        for cause in filter(found.__contains__, table):
            fact = found[cause]
            element = fact.others[0] if cause is Cause.EMPTY else copies(fact.at)[-1]
            name = names.of(element.frame, element.variable)
            if (
                cause is Cause.EMPTY
                and name.is_hidden
                and element.node
                and (text := source_of(element.node.origin.location))
            ):
                name = Name(f"`{shorten(text)}`")
            words = {
                "name": f"'{name}'" if element.node is None else name,
                "line": where(element),
                "eps": element.variable.dtype.eps,
                "op": element.node and op_name(element.node),
            }
            own = names.vocabulary.advice.get(cause.value)
            text = filled(own, **words) if own else table[cause].format(**words)
            return Advice(text, table is _ROOT_CAUSES, cause is Cause.LOOP)
    return None


def _is_large_exp(element: Element) -> bool:
    """Whether an exp has used up much of its dtype's range."""
    return element.node is not None and element.node.op == exp and element.value > element.variable.dtype.max**0.25


def _matrix(fact: MatrixFault) -> Advice | None:
    if fact.kind is Cause.SINGULAR:
        return Advice(_ROOT_CAUSES[Cause.SINGULAR])
    if fact.is_within_rounding or fact.truth is not None:
        return Advice("Add a small multiple of the identity (jitter) to the matrix, or build it in float64.")
    text = "Correct how the matrix is built, so that it is positive definite by construction, as `L @ L.T` is."
    return Advice(f"{text} Jitter would have to be above {-fact.smallest:.2g}, and would only hide the fault.", True)


def _out_of_range(position: int, fault: Fault, snapshot: Snapshot) -> str:
    graph, name = fault.replay.graph, snapshot.names.inputs[position]
    trained = "clip its update, or train a free variable and map that (softplus, exp)"
    updates = [graph.outputs[output] for output, other in snapshot.updates.items() if other == position]
    if not downstream_of_gradients(graph).isdisjoint(updates):
        return f"Nothing keeps '{name}' in range: {trained}."
    text = f"Correct the update that gave '{name}' this value. If it is trained, {trained}."
    return f"{text} If only rounding could take it there, nanguard.precision=True shows where."


def _drift(position: int | None, snapshot: Snapshot) -> str:
    """For a variable of ordinary size, such as an exponent, that has moved one way for as long as is remembered."""
    past = [] if position is None else snapshot.histories[position]
    readings = [reading for reading in past if 3 * reading.call >= past[-1].call]
    sizes = np.array([reading.magnitude for reading in readings])
    if position is None or len(sizes) < 8 or not (np.diff(sizes) > 0).all() or sizes[-1] < 1.5 * sizes[0]:
        return ""
    span = f"from {number(sizes[0])} to {number(sizes[-1])} since call {readings[0].call}"
    rise = f"'{snapshot.names.inputs[position]}' has only ever grown, {span}"
    return f"{rise}. Find what in the loss always pushes it that way, or bound it. A lower rate would only delay this."


def _divergence(fault: Fault, snapshot: Snapshot) -> str:
    grown: dict[int, Growth] = {p: g for p, past in snapshot.histories.items() if (g := find_growth(past))}
    position = max(grown, key=lambda position: grown[position].last.magnitude, default=None)
    if position is None or grown[position].last.magnitude <= 100:
        return ""
    graph, name = fault.replay.graph, snapshot.names.inputs[position]
    update = next((graph.outputs[o] for o, p in snapshot.updates.items() if p == position), None)
    stored_gradients = len(snapshot.histories) > 1 and not grown[position].has_one_writer
    ending = "A wider dtype would only postpone the overflow."
    if update is None or update.owner is None or stored_gradients or update in downstream_of_gradients(graph):
        return (
            f"Lower the learning rate or clip the gradients: this only ends a divergence that began earlier. {ending}"
        )
    growth = grown[position]
    rate = f"multiplies it by about {factor_text(growth.factor_per_step)}" if growth.is_steady else "makes it larger"
    place = f" ({update.owner.origin.location})" * bool(update.owner.origin.frames)
    return f"Check the signs and the step size in the update of '{name}'{place}, which {rate} at each call. {ending}"


def _overgrown_weight(facts: Sequence[Fact], snapshot: Snapshot) -> str:
    """Another framework's step comes with no history. But weights start small, so a huge one has grown."""
    names = snapshot.names
    for fact in facts:
        if fact.kind in (Cause.LARGE_DATA, Cause.LARGE_STATE) and abs(fact.at.value) >= RUNAWAY_SIZE:
            position = names.input_position(*fact.at[:2])
            if position is not None and (
                names.nouns[position] == "parameter" or _is_trained(position, snapshot.source)
            ):
                return (
                    f"Unless '{names.inputs[position]}' started that large, training has diverged in earlier steps. "
                    "Lower the learning rate, clip the gradients or scale the data. A wider dtype would only "
                    "postpone the overflow. If it did start so, rescale it."
                )
    return ""


def _is_trained(position: int, graph: Graph | None) -> bool:
    """Whether some result combines an input with a gradient for it, as `w - rate * gradient` does."""
    if graph is None:
        return False
    x, requests = graph.inputs[position], requests_among(graph.nodes)
    gradients = {node.out for node in requests}
    own = {node.out for node, request in requests.items() if x in leaves(request.wrt)}
    reads = (set(leaves([output], stop=gradients)) for output in graph.outputs)
    return any(x in read and not own.isdisjoint(read) for read in reads)


def updated_source(facts: Sequence[Fact], snapshot: Snapshot) -> int | None:
    """The position of the shared variable at which the explanation ends, if guarded updates have written it."""
    ends = (snapshot.names.input_position(*fact.at[:2]) for fact in facts if fact.kind is Cause.GIVEN)
    return next((position for position in ends if position is not None and snapshot.histories.get(position)), None)
