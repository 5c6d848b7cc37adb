"""Runs each proposed edit, holds its results to the reference and gives it a verdict."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from symgraph.graph import all_nodes
from symgraph.graph.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, computable
from symgraph.guard.bundle.snapshot import Snapshot
from symgraph.guard.explain.causes import find_causes
from symgraph.guard.facts import Cause, Fact
from symgraph.guard.naming import number, shorten, source_of
from symgraph.guard.remedies.advice import SMOOTH_AS_A_WHOLE, Advice, advise
from symgraph.guard.remedies.code import lies_within
from symgraph.guard.remedies.edits import Edit
from symgraph.guard.remedies.program import Program, whole_call, window
from symgraph.guard.remedies.proposals import Proposer, unwrapped_nodes
from symgraph.guard.remedies.reference import MOST_RUNS, Mismatch, Reference, find_reference, held
from symgraph.guard.remedies.verdicts import Outcome, Writer
from symgraph.guard.remedies.widening import line_of, run_in, stored, widenings
from symgraph.guard.replay.arithmetic import InBfloat16, InFloat32, Wide
from symgraph.guard.replay.costs import NODE_SECONDS
from symgraph.guard.replay.half import shortest_half
from symgraph.guard.replay.hosts import TRIAL_ERRORS, HostLog
from symgraph.guard.replay.interpreter import Element
from symgraph.guard.report import Remedy
from symgraph.guard.shadowing import WideReplay
from symgraph.guard.trace.birth import CheckedReplay, Fault, is_in_model, kind_of
from symgraph.guard.trace.sources import copies

# The reference keeps all its runs' outputs, in float64.
_MOST_ELEMENTS = 1 << 20
_USUAL_EDITS = 4
_MOST_PLACES = 3
_MOST_SECONDS = 60
_SECONDS_PER_NODE = 3e-4  # to stabilise and differentiate an edited graph
# A result that is off by fewer tolerances than this is not right, but is no trap to warn of either.
_NOTABLY_WRONG = 20


def find_remedies(
    facts: Sequence[Fact], fault: Fault, snapshot: Snapshot, wide: WideReplay | None = None
) -> list[Remedy]:
    """Best first: the right ones, those that could not be judged, the wrong ones, and those that fail."""
    advice = advise(facts, fault, snapshot)
    program = _affordable(facts, fault, snapshot)
    tried = [] if program is None else _Trials(program, facts, fault, snapshot).run(advice)
    is_local = program is None or not program.is_whole
    if wide is not None and is_local and not (advice and advice.is_divergence):
        tried += _in_float64(facts, fault, snapshot, wide)
    right, untried, wrong, failing = (
        [r for r in tried if r.verdict == v] for v in ("right", "untried", "wrong", "fails")
    )
    if advice is not None and wrong and facts[0].kind is Cause.STEEP:
        advice = advice if advice.is_root_cause else Advice(SMOOTH_AS_A_WHOLE)
    is_meant = right and facts[0].kind in (Cause.BAD_DATA, Cause.INFINITE_DATA)  # the results do not depend on it
    # What is too large only for half precision is no fault of the data's, and an edit that is right says it all.
    is_meant = is_meant or (
        right
        and facts[0].kind in (Cause.OVERFLOW, Cause.LITERAL)
        and facts[0].at.variable.dtype.is_half
        and not (advice and advice.is_divergence)
    )
    if advice is not None and not is_meant and (advice.is_root_cause or not (right or untried)):
        untried.insert(0, Remedy(advice.text))
    return [*right, *untried, *wrong, *failing]


def _affordable(facts: Sequence[Fact], fault: Fault, snapshot: Snapshot) -> Program | None:
    replay, trail = fault.replay, fault.trail
    if not fault.reached or (kind_of(trail.birth.value) == "big" and snapshot.options.big_is_error):
        return None  # the outputs are sound, so there is nothing to compare
    nodes = list(all_nodes(replay.graph))
    # Where float64 is sound, no limit has to be taken.
    runs = 2 * _USUAL_EDITS + (4 if _is_sound_in_float64(facts) else MOST_RUNS)
    one_run = max(replay.seconds, NODE_SECONDS * sum(replay.costs.evaluations.values()))  # loops are interpreted
    seconds = runs * one_run + _USUAL_EDITS * _SECONDS_PER_NODE * len(nodes)
    state = sum(snapshot.arguments[position].size for position in snapshot.updates.values())
    fits = max(replay.largest_size, state) <= _MOST_ELEMENTS
    if snapshot.can_edit and fits and (replay.is_small or (seconds < _MOST_SECONDS and snapshot.has_time(seconds))):
        return whole_call(fault, snapshot)
    # The window goes on to a product that was meant to remove the bad value, and to the end of that line.
    end = next((fact.at for fact in facts if fact.kind is Cause.ZERO_MASK), trail.birth)
    path = list(trail.path)
    for later in reversed(path[: path.index(end)] if end in path else []):
        if later.frame is not end.frame or not (later.node and end.node and later.node.primitive.scalar):
            break
        if later.node.origin.gradient or line_of(later.node) != line_of(end.node):
            break
        end = later
    return window(end, snapshot, with_gradient=is_in_model(fault) and any(node.origin.gradient for node in nodes))


def _is_sound_in_float64(facts: Sequence[Fact]) -> bool:
    return any(fact.truth is not None for fact in facts[:2] if fact.kind is not Cause.CONSTANT)


def _in_float64(facts: Sequence[Fact], fault: Fault, snapshot: Snapshot, wide: WideReplay) -> list[Remedy]:
    """For a call that is too large to try edits on: what float64 gives for the first output that went wrong."""
    root = fault.replay.root
    for position in [p for p in fault.reached if p not in snapshot.updates and _is_sound_in_float64(facts)][:1]:
        output = root.graph.outputs[position]
        if output.ndim == 0 and (value := wide.value(Element(root, output, ()))) is not None:
            dtype = FLOAT64
            if shortest_half(root.graph):
                single = WideReplay(fault.replay, snapshot, InFloat32()).value(Element(root, output, ()))
                if single is not None and np.isclose(single, value, rtol=1e-3, atol=0):
                    dtype, value = FLOAT32, single
            action = run_in(dtype, snapshot.names.vocabulary)
            return [Remedy(f"{action}. Tried on {snapshot.output_labels[position]}: it is {number(value)}.", "right")]
    return []


class _Trials:
    def __init__(self, program: Program, facts: Sequence[Fact], fault: Fault, snapshot: Snapshot) -> None:
        self.program, self.facts, self.fault, self.snapshot = program, facts, fault, snapshot
        self.before = program.run()
        self.tried: list[tuple[Edit, Outcome]] = []
        # A kink or a cusp leaves a gradient with no true value, and any stand-in will do. A fault in an optimiser has
        # no such excuse.
        self.excused = [is_in_model(fault) and reads for reads in program.reads_gradient]
        unwrapped = frozenset(node.origin.location for node in unwrapped_nodes(program, facts))
        exact = replace(program, unwrapped=unwrapped).stabilized() if unwrapped else program.stabilized()
        nan_decides = fault.lost is not None and np.isnan(fault.lost.value)
        self._adopt(first := find_reference(exact, nan_decides))
        others = [(exact, True)] if held(program) or program.parameters else []
        if any(fact.kind is Cause.CONSTANT for fact in facts):  # which a rule takes at its rounded value
            others.insert(0, (replace(exact, settings=replace(exact.settings, optimizer="none")), False))
        for other, everything in others:
            if not self.has_truth:
                self._adopt(find_reference(other, nan_decides, everything))
        if not self.has_truth:
            self._adopt(first)

    def _adopt(self, reference: Reference | None) -> None:
        limits = reference.truths if reference is not None and reference.is_limit else []
        # If in the limit nothing is learnt, that is not what a remedy should match.
        is_stalled = limits and self._still([truth.value for truth in limits], [truth.slack for truth in limits])
        self.reference = None if is_stalled else reference
        truths = [truth.value for truth in self.reference.truths] if self.reference else []
        strict = [value for value, is_excused in zip(truths, self.excused, strict=False) if not is_excused]
        is_complete = all(np.isfinite(value).all() for value in truths) and bool(truths)
        has_bounds = self.reference is not None and not any(np.isinf(value).any() for value in truths)
        self.has_truth = all(np.isfinite(v).all() for v in strict) and bool(strict or has_bounds)
        # A missing value that matters at all is no kink, and what comes after a window may smooth out its cusp.
        if self.fault.trail.birth.node is None or not self.program.is_whole:
            self.has_truth = is_complete

    def run(self, advice: Advice | None) -> list[Remedy]:
        is_stand_in = not self.program.is_whole or (self.snapshot.is_imported and self.fault.lost_at is None)
        if is_stand_in and self.before is not None and self._is_clean(self.before):
            return []  # a window, or our derivative in place of another framework's, does not show the fault
        proposer = Proposer(self.facts, self.fault, self.snapshot, self.program, self.has_truth, self.facts[0].at.node)
        self._try(proposer.edits())
        if all(outcome.verdict == "fails" for _, outcome in self.tried):
            self._try(proposer.everywhere())
        is_exact = self.reference is not None and not self.reference.is_limit
        # In half precision a few values in float32 are the usual cure, so it is offered beside any other.
        may_widen = not (advice and advice.is_divergence)
        if is_exact and may_widen and (self.program.noise or not self._has_right()):
            found = [edit for edit in self._widenings() if edit.noun == FLOAT32 or not self._has_right()]
            self._try(replace(edit, is_speculative=False) for edit in found)
        # What stops the training goes last. Of the right edits, the shortest is the easiest to make.
        self.tried.sort(key=lambda pair: (len(pair[0].code) or 100) * (pair[1].verdict == "right"))
        self.tried.sort(key=lambda pair: bool(pair[1].outputs and self._still(pair[1].outputs)))
        stalls = [self._still(o.outputs) if o.outputs and o.verdict != "fails" else None for _, o in self.tried]
        fewest = min((len(names) for names in stalls if names is not None), default=0)
        writer = Writer(self.program, self.before, self.reference, self.fault.trail.birth.node is None)
        pairs = zip(self.tried, stalls, strict=True)
        remedies = [writer.remedy(*pair, names if names and len(names) > fewest else ()) for pair, names in pairs]
        first = next((k for k, remedy in enumerate(remedies) if remedy.verdict == "right"), None)
        if first is not None and may_widen:
            remedies[first] = replace(remedies[first], text=remedies[first].text + self._in_bfloat16())
        return remedies

    def _has_right(self) -> bool:
        return any(outcome.verdict == "right" for _, outcome in self.tried)

    def _try(self, edits: Iterable[Edit]) -> None:
        """Keeps the outcomes that are worth telling."""
        for edit in edits:
            if edit.is_speculative and self._has_right():
                continue
            edit, outcome = self._completed(edit)
            is_nearly_right = outcome.mismatch is not None and outcome.mismatch.excess <= _NOTABLY_WRONG
            is_luck = edit.is_false and outcome.verdict in ("right", "untried")
            if not is_luck and (outcome.verdict == "right" or not (edit.is_speculative or is_nearly_right)):
                self.tried.append((edit, outcome))

    def _completed(self, edit: Edit) -> tuple[Edit, Outcome]:
        """If the edit only moves the fault on to another line, make the same kind of edit there too."""
        first = edit, outcome = edit, self._judge(edit)
        places = [edit.location]
        for _ in range(_MOST_PLACES - 1):
            if outcome.verdict != "fails" or outcome.outputs is None or not edit.code:
                break
            fault = self._checked(edit).fault()
            if fault is None:
                break
            facts = find_causes(fault, self.snapshot.names.first_shared, WideReplay(fault.replay, self.snapshot))
            later = Proposer(facts, fault, self.snapshot, edit.program, self.has_truth, self.facts[0].at.node).edits()
            more = next((other for other in later if other.noun == edit.noun and other.code), None)
            if more is None or more.location is None or more.location in places:
                break
            action = more.action.replace("Write", "Also write", 1)
            if any(p and (lies_within(p, more.location) or lies_within(more.location, p)) for p in places):
                action = f"Make the same change to `{shorten(source_of(more.location))}`"  # whose text is changing too
            places.append(more.location)
            edit = replace(
                more, action=f"{edit.action}. {action}", code=edit.code, is_false=edit.is_false or more.is_false
            )
            outcome = self._judge(edit)
        return first if outcome.verdict == "fails" else (edit, outcome)

    def _checked(self, edit: Edit) -> CheckedReplay:
        return CheckedReplay(edit.program.expanded, edit.program.arguments, HostLog(), self.snapshot.options)

    def _widenings(self) -> Iterable[Edit]:
        elements = [*(copies(fact.at)[-1] for fact in self.facts), *list(self.fault.trail.path)[-3:]]
        suspects = [element.node for element in elements if element.node is not None]

        def is_right(edit: Edit) -> bool:
            has_time = not self.program.is_whole or self.snapshot.has_time(self.fault.replay.seconds)
            return has_time and self._judge(edit).verdict == "right"

        found = widenings(self.program, suspects, is_right, self.snapshot.names.inputs)
        return islice(filter(lambda edit: self._judge(edit).verdict == "right", found), 1)

    def _in_bfloat16(self) -> str:
        """A sentence, if bfloat16's range cures a float16 program. It has too few digits to be called right."""
        program = self.program
        if self.reference is None or not self.has_truth or shortest_half(program.expanded) != FLOAT16:
            return ""
        outputs, coarseness = program.run(InBfloat16()), BFLOAT16.eps / FLOAT16.eps
        if outputs is None or not self._is_clean(outputs):
            return ""
        if any(self.reference.mismatches(outputs, program, self.excused, coarseness=coarseness)):
            return ""
        return " Tried with bfloat16 in place of float16, it is right too, to the two digits that bfloat16 has."

    def _judge(self, edit: Edit) -> Outcome:
        outputs = edit.program.run(edit.arithmetic)
        if outputs is not None and edit.arithmetic is not None:
            # State keeps its dtype, and so do the results of lines that are not widened.
            is_whole, narrow = type(edit.arithmetic) in (Wide, InFloat32), stored(edit, outputs)
            outputs = [x if is_whole and k not in self.program.updates else narrow[k] for k, x in enumerate(outputs)]
        if outputs is None or not self._is_clean(outputs):
            return Outcome("fails", outputs)
        if self.reference is not None and not edit.changes_formula:
            mismatches = list(self.reference.mismatches(outputs, self.program, self.excused, self.before))
            if self.snapshot.is_imported and self.program.noise:
                mismatches = self._before_the_optimizer(mismatches)
            if mismatches and edit.keeps_digits and (wide := edit.program.run(Wide())) is not None:
                mismatches = mismatches if any(self.reference.mismatches(wide, self.program, self.excused)) else []
            if not self.has_truth:  # then only an infinite truth is firm enough to call anything wrong
                mismatches = [m for m in mismatches if m.excess == np.inf]
            if mismatches and not edit.may_agree:
                notable = [m for m in mismatches if m.excess > _NOTABLY_WRONG] or mismatches
                return Outcome("wrong", outputs, min(notable, key=lambda m: outputs[m.output].ndim))
            if self.has_truth and not mismatches:
                return Outcome("right", outputs)
        return Outcome("fails" if self._still_loses_it(edit) else "untried", outputs)

    def _before_the_optimizer(self, mismatches: list[Mismatch]) -> list[Mismatch]:
        """Adam turns a gradient that is only rounding error into a full step, so judge by the gradients, if given."""
        updates = self.program.updates
        if not any(is_gradient and k not in updates for k, is_gradient in enumerate(self.excused)):
            return mismatches
        return [m for m in mismatches if not (m.output in updates and self.excused[m.output])]

    def _is_clean(self, outputs: Sequence[np.ndarray]) -> bool:
        return not any(self.snapshot.options.forbids(x).any() for x in outputs if x.dtype.kind == "f")

    def _still_loses_it(self, edit: Edit) -> bool:
        """Finite outputs prove nothing if they were finite before, with the bad value hidden in them."""
        if self.fault.lost_at is None:
            return False
        try:
            return not self._checked(edit).is_clean
        except TRIAL_ERRORS:
            return True

    def _still(self, outputs: Sequence[np.ndarray], slacks: Sequence[np.ndarray | float] = ()) -> list[str]:
        """The variables that training should move, if with these outputs one of them does not move at all."""
        names, still = self.snapshot.names.inputs, []
        for output, position in self.program.updates.items():
            old, new = computable(self.program.arguments[position]), outputs[output]
            if position in self.program.parameters and old.shape == new.shape:
                with np.errstate(all="ignore"):
                    is_still = np.abs(new - old) <= (slacks[output] + 1e-7 * np.abs(old) if slacks else 0)
                still += [f"'{names[position]}'"] * bool(is_still.all())
        return still
