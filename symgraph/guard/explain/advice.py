"""The "Try" of a report: remedies for the causes found, and what trial replays showed."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from symgraph.graph import all_nodes
from symgraph.graph.forking import cached_property
from symgraph.guard.bundle.snapshot import Snapshot
from symgraph.guard.explain.upstream import Step
from symgraph.guard.naming import listing, number
from symgraph.guard.replay import blocks
from symgraph.guard.replay.arithmetic import Wide
from symgraph.guard.replay.hosts import TRIAL_ERRORS
from symgraph.guard.replay.interpreter import Replay
from symgraph.guard.trace.birth import CheckedReplay, Fault

# Above this many elements in one array, a second replay would need too much memory beside the step's own.
LARGEST_FOR_TRIALS = 1 << 24
_WIDE_COST = 2.5  # in plain replays

# By cause. Of those found, the earliest here are the most useful to hear of. {} is the step's subject.
_REMEDIES = {
    "empty": "Skip batches where {} is empty, or divide a sum by T.maximum(size, 1).",
    "zero mask": "0 * nan and 0 * inf are nan. Select, rather than multiply: T.switch(T.eq(m, 0), 0, m * x).",
    "bad data": "Check where '{}' is loaded. If such values are meant, replace them: T.switch(T.isnan(x), 0, x).",
    "infinite data": "Check where '{}' is loaded. If such values are meant, bound them first with T.clip.",
    "bad state": "Check how '{}' is initialised or loaded, and any unguarded function that updates it.",
    "single": "Statistics along that axis need two elements or more: skip or merge such batches, or add an epsilon.",
    "wrapped": "Use a wider dtype than {}, or convert to float before the arithmetic.",
    "truncated": "Convert to float before dividing or scaling.",
    "constant": "Use an epsilon that survives in this dtype: for float32, 1e-7 beside 1, and 1e-37 beside 0.",
    "cancellation": "Avoid subtracting large, nearly equal numbers, or clamp the result to its true range.",
    "absorbed": "Use an epsilon that is large enough to count, or add it after the subtraction.",
    "masked row": "Keep one entry in every row, or mask with a finite -1e9 and zero such rows afterwards.",
    "infinity": "Apply an infinite mask with T.switch rather than by arithmetic, or use a finite -1e9.",
    "written": "Use a finite constant, or select this value away with T.switch before it reaches a result.",
    "literal": "Use a constant that the dtype can hold.",
    "loop": "Scale down the recurrent weights, or bound what grows (T.tanh, or gradient.grad_clip) inside the step.",
    "large data": "Rescale '{}', or clean out its extreme values.",
    "underflow": "Work with logarithms (log_softmax, logsumexp, sums of logs) instead of taking them afterwards.",
    "saturated": "Compute from the scores before they are squashed, or clip the result away from its limit.",
    "steep": "Keep the argument of {} just off that point: add a small epsilon, or clip a little inside.",
    "singular gradient": "Keep the arguments off that point with an epsilon, or select them away with T.switch.",
    "barely": "Clip just before the call, as in T.clip(x, {}), or a little inside that if you need the gradient.",
    "rounding": "Clamp the value to the range that it should have.",
    "domain": "If such a value is legitimate, bound it first (T.maximum, T.clip). If not, mend it where it arises.",
    "pole": "Keep the argument of {} off that point with an epsilon, or select such elements away with T.switch.",
    "zero over zero": "Add an epsilon to the divisor ({}), and to the numerator too if the ratio should start near 1.",
    "zero divisor": "Add an epsilon to the divisor ({}), or handle the case where it is 0 with T.switch.",
    "overflow": "Keep the operands nearer to 1: rescale or clip them, or work with logarithms.",
    "undefined": "Make the inputs shown above meet what the op needs, or mend them where they arise.",
    "host": "Look inside that op: its inputs are shown above.",
}
_GROWTH = "Lower the learning rate or clip the gradients: the overflow only ends a divergence that began earlier."
_CONSTRAIN = "Nothing keeps '{}' in range: clip its update, or train a free variable and map that (softplus, exp)."
_COUNTER = "If '{}' counts steps, start it at 1 or advance it before it is used."
_LET_THROUGH = "Mend the call that first tainted '{}'. nanguard.action=skip or raise keeps bad values out of the state."
_EPSILON_FAILS = "epsilon=auto does not help: replayed with it, this call still fails."
_FLOAT64_FAILS = "float64 does not help: replayed in it, this call still fails."
_SINGULAR = {"steep", "singular gradient", "barely", "domain", "pole", "zero divisor"}


class Trials:
    """The failing call, replayed with one thing changed."""

    def __init__(self, snapshot: Snapshot, fault: Fault) -> None:
        self._snapshot, self._fault = snapshot, fault
        self.left_out: list[str] = []
        graph = fault.replay.graph
        self._can_vary = snapshot.hosts.all_finite(graph)
        self._has_float32 = any(v.dtype == "float32" for node in all_nodes(graph) for v in node.outputs)
        self._fits = fault.replay.largest_size <= LARGEST_FOR_TRIALS

    def _has_time(self, trial: str, replays: float) -> bool:
        if self._snapshot.has_time(replays * self._fault.replay.seconds):
            return True
        self.left_out.append(trial)
        return False

    @cached_property
    def wide(self) -> Replay | None:
        if not (self._has_float32 and self._fits and self._has_time("float64", _WIDE_COST)):
            return None
        try:
            return Replay(self._fault.replay.graph, self._snapshot.arguments, self._snapshot.hosts, Wide())
        except (MemoryError, *TRIAL_ERRORS):
            return None

    def float64(self, is_diverging: bool) -> str:
        if not self._has_float32 or not self._can_vary:
            return ""
        if self.wide is None:
            return "" if self._fits else "A float64 replay was not tried, to spare memory."
        outputs = self.wide.outputs[: len(self._snapshot.output_labels)]
        is_bad = any(blocks.find(output, self._snapshot.options.forbids) is not None for output in outputs)
        if self._fault.lost_at is not None or not self._fault.reached:
            try:
                is_bad |= bool(self._snapshot.options.forbids(self._fault.trail.birth.within(self.wide).value))
            except (ValueError, IndexError):
                return ""
        if is_bad:
            return _FLOAT64_FAILS
        if is_diverging:
            return (
                "Replayed in float64, this call is finite, but that only postpones the overflow while the growth lasts."
            )
        return f"Replayed in float64 (floatX=float64), this call is finite{self._outcome(outputs)}."

    def epsilon(self) -> str:
        snapshot = self._snapshot
        if snapshot.with_epsilons is None or not self._can_vary or not self._has_time("epsilon=auto", 1):
            return ""
        try:
            trial = CheckedReplay(snapshot.with_epsilons, snapshot.arguments, snapshot.hosts, snapshot.options)
            if not trial.is_clean:
                return _EPSILON_FAILS
        except (MemoryError, *TRIAL_ERRORS):
            return ""
        outcome = self._outcome(trial.replay.outputs)
        return f"Replayed with epsilon=auto, which changes the maths, this call is finite{outcome}."

    def _outcome(self, outputs: Sequence[blocks.Value]) -> str:
        """What a finite trial gave: its first number, and whether the state moved."""
        snapshot = self._snapshot
        scalars = [p for p in self._fault.reached if p not in snapshot.updates and outputs[p].shape == ()]
        text = f" ({snapshot.output_labels[scalars[0]]} is {number(outputs[scalars[0]])})" if scalars else ""
        moves = {}
        for output, position in snapshot.updates.items():
            old, new = snapshot.arguments[position], outputs[output]
            if old.dtype.kind == "f" and old.shape == new.shape and old.size:
                gaps = (np.abs(block - old[key]).max() for key, block in blocks.blocks(new))
                moves[f"'{snapshot.names.inputs[position]}'"] = max(gaps)
        still = [name for name, move in moves.items() if move == 0]
        if still:
            return f"{text}, but {listing(still)} {'does' if len(still) == 1 else 'do'} not move at all"
        if moves:
            name, move = max(moves.items(), key=lambda item: item[1])
            others = ", and the other updated variables move too" if len(moves) > 1 else ""
            return f"{text}: {name} moves by up to {number(move)}{others}"
        return text


def advise(steps: Sequence[Step], snapshot: Snapshot, trials: Trials, has_grown: bool) -> list[str]:
    subjects = {step.cause: step.subject for step in reversed(steps)}
    remedies = [text.replace("{}", subjects[cause]) for cause, text in _REMEDIES.items() if cause in subjects]
    is_diverging = has_grown and not subjects.keys().isdisjoint({"overflow", "underflow", "saturated"})
    if is_diverging:
        remedies = [_GROWTH]
    elif "zero divisor" in subjects and _is_unstarted_counter(subjects.get("given", ""), snapshot):
        remedies = [_COUNTER.format(subjects["given"])]
    elif "domain" in subjects and (trained := updated_source(steps, snapshot)) is not None:
        remedies = [_CONSTRAIN.format(snapshot.names.inputs[trained])]
    elif "bad state" in subjects and _was_let_through(subjects["bad state"], snapshot):
        remedies = [_LET_THROUGH.format(subjects["bad state"])]
    is_given = not subjects.keys().isdisjoint({"bad data", "infinite data", "bad state", "written", "host"})
    advice = remedies[: 2 if is_given else 1]
    if not is_given and subjects.keys().isdisjoint({"wrapped", "truncated"}):
        advice += [trials.epsilon() if subjects.keys() & _SINGULAR else ""]
        advice += [
            trials.float64(is_diverging) if subjects.keys().isdisjoint({"empty", "masked row", "infinity"}) else ""
        ]
    if {_EPSILON_FAILS, _FLOAT64_FAILS} <= set(advice):
        advice = [*advice[:-2], "Neither epsilon=auto nor float64 helps: replayed with each, this call still fails."]
    if trials.left_out:
        advice.append(
            f"Not tried, to save time: {listing(trials.left_out)}. `symgraph replay` on a saved call tries all."
        )
    return [text for text in advice if text]


def updated_source(steps: Sequence[Step], snapshot: Snapshot) -> int | None:
    """The position of the shared variable at which the explanation ends, if guarded updates have written it."""
    sources = [step.subject for step in steps if step.cause == "given"]
    written = {snapshot.names.inputs[position]: position for position, past in snapshot.histories.items() if past}
    return next((written[name] for name in sources if name in written), None)


def _was_let_through(name: str, snapshot: Snapshot) -> bool:
    readings = snapshot.histories.get(snapshot.names.inputs.index(name), ())
    return any(not np.isfinite(reading.magnitude) for reading in readings)


def _is_unstarted_counter(name: str, snapshot: Snapshot) -> bool:
    updated = [snapshot.arguments[p] for p in snapshot.updates.values() if snapshot.names.inputs[p] == name]
    return any(value.shape == () and value == 0 for value in updated)
