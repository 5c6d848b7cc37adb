"""`explain`: record a step, decide from PyTorch's own values whether it went bad, and have the guard say why."""

from __future__ import annotations

import inspect
import math
import numbers
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributions import Distribution
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path

from symgraph import Variable, config
from symgraph.guard import Given, Report, Result, explain_call
from symgraph.torch import wording
from symgraph.torch.places import Places, is_ordinary
from symgraph.torch.rebuilding import Rebuilder
from symgraph.torch.recording import NAN, Recorder, Step, Version, key_of, numbers_of
from symgraph.torch.state import SavedState, Slot, module_paths, slots
from symgraph.torch.tensors import UnknownOp, tensors_in, to_array

# Beyond these, edits are not tried on the whole step, so only its first bad result is imported.
_MOST_STEPS, _MOST_ELEMENTS = 2500, 1 << 20
_LAST_STEPS = 16  # how many ops before an error a test for bad values may have run


class _Outcome(NamedTuple):
    version: Version
    value: torch.Tensor
    label: str
    updates: Version | None = None
    name: str | None = None  # of the state that it is the new value of
    is_refused: bool = False  # PyTorch raised an error in place of giving a NaN


def explain(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report | None:
    """Run `step(*args, **kwargs)` in eager PyTorch, and report on the NaN or Inf that it makes. None if it makes none.

    The step may include backward passes and optimizers. What it returns counts, and so do its losses, its gradients
    and the state that it changes. Parameters, buffers, gradients, optimizers, schedulers, scalers and random state are
    then put back as they were. An error in the step is raised again, unless a bad value caused it.

    Parameters
    ----------
    step
        A function that runs the step.
    *args, **kwargs
        Its arguments.
    """
    return explain_step(step, args, kwargs, [])


def explain_step(step: Callable[..., Any], args: Any, kwargs: Any, returns: list[Any]) -> Report | None:
    """`explain`, which also adds what the step returned to `returns`."""
    if not callable(step):
        raise TypeError(f"explain takes a function that runs the step, such as `lambda: loss_of(x)`, not {step!r:.80}.")
    try:
        return _explain(step, args, kwargs, returns, [])
    except ValueError as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if not isinstance(frames[-1].f_locals.get("self"), Distribution):
            raise
        # It refused a finite value, such as a scale of 0. Without the check, the NaN shows where that came from.
        validates, Distribution._validate_args = Distribution._validate_args, False
        try:
            note = wording.raised(error) + " It was run again without that check."
            report = _explain(step, args, kwargs, returns, [note])
        finally:
            Distribution._validate_args = validates
        if report is None:
            raise
        return report


def _explain(step: Callable[..., Any], args: Any, kwargs: Any, returns: list[Any], notes: list[str]) -> Report | None:
    torch.clear_autocast_cache()  # in an enclosing autocast, it would hide the casts of the weights
    saved, places = SavedState(), Places()
    recorder, returned, error = Recorder(places), None, None
    try:
        try:
            with places.following(), recorder:
                returned = step(*args, **kwargs)
        except Exception as raised:
            error = raised
        run = _Run(recorder, saved, step, args, kwargs)
        if error is None:
            returns.append(returned)
            return run.report(run.outcomes(returned), notes)
        suspect = run.cause_of(error)
        if suspect is None or (report := run.report([suspect], [wording.raised(error)])) is None:
            raise error
        return report
    finally:
        recorder.undo()
        saved.restore()
        torch.clear_autocast_cache()


class _Run:
    """A step that has just run, and whose changes are still in place."""

    def __init__(self, recorder: Recorder, saved: SavedState, step: Any, args: Any, kwargs: Any) -> None:
        self.recorder, self.saved = recorder, saved
        self.title = f"'{getattr(step, '__name__', type(step).__name__)}'".replace("'<lambda>'", "the step")
        given, reach = tensors_in((args, kwargs)), _in_reach(step)
        self.batch = recorder.places.batch or next((len(x) for x in given if x.ndim), None)
        self.paths = module_paths(recorder.places.roots, saved.owners, reach)
        self.now = dict(slots([*self.paths, *(x for x in saved.owners if x not in self.paths)]))
        # By `key_of`, each older tensor's name and what it is. Later entries win.
        self.names = {key_of(x): (name, "tensor") for name, x in _named(reach)}
        self.names |= {key_of(x): (name, "argument") for name, x in _arguments(step, args, kwargs)}
        held = sorted(saved.tensors.items(), key=lambda item: item[0].noun == "optimizer state")
        for slot, tensor in held:
            self.names[key_of(tensor)] = self._name(slot), slot.noun
        for _, data, gradient in saved.leaves:
            if gradient is not None:
                self.names[key_of(gradient)] = f"{self._name_of(data)}.grad", "gradient"
            self.names.setdefault(key_of(data), (self._name_of(data), "parameter"))

    def _name(self, slot: Slot) -> str:
        if isinstance(slot.owner, torch.Tensor):
            return f"{self._name_of(slot.owner)}:{slot.key}"
        return ".".join(filter(None, [self.paths.get(slot.owner), slot.key]))

    def _name_of(self, tensor: torch.Tensor) -> str:
        if (key := key_of(tensor)) in self.names:
            return self.names[key][0]
        read = self.recorder.places.first_reads.get(self.recorder.originals.get(key))
        held = (self._name(slot) for slot, x in self.now.items() if x is tensor)
        return (read and read[1]) or next(held, f"a tensor of shape {tuple(tensor.shape)}")

    def _outcome(self, tensor: torch.Tensor, label: str, before: torch.Tensor | None = None) -> _Outcome:
        old = None if before is None else self.recorder.originals.get(key_of(before))
        version = self.recorder.read(tensor, self.recorder.places.outside)
        is_update = old is not None and old.is_plain and (old.shape, old.layout[3]) == (version.shape, tensor.dtype)
        return _Outcome(version, numbers_of(tensor), label, old if is_update else None)

    def outcomes(self, returned: Any) -> list[_Outcome]:
        """The losses and what was returned, then the gradients, then the new state."""
        recorder = self.recorder
        roots = [root for each in recorder.passes for root, _ in each.roots if math.prod(root.shape) == 1]
        labels = [
            f"the {'scaled ' * self._is_scaled(x)}loss" + f" of backward pass {k}" * (len(roots) > 1)
            for k, x in enumerate(roots, 1)
        ]
        found = [_Outcome(x, x.value, label) for x, label in zip(roots, labels, strict=True) if x.value is not None]
        for path, x in tree_leaves_with_path(returned):
            if isinstance(x, torch.Tensor):
                found.append(self._outcome(x, f"the result{keystr(path)}"))
        for leaf in dict.fromkeys(leaf for each in recorder.passes for leaf in each.leaves):
            if leaf.grad is not None:
                found.append(self._outcome(leaf.grad, f"the gradient of '{self._name_of(leaf)}'"))
        for slot, tensor in self.now.items():
            if recorder.has_changed(tensor):
                outcome = self._outcome(tensor, f"the new '{self._name(slot)}'", self.saved.tensors.get(slot))
                found.append(outcome._replace(name=None if slot.noun == "parameter" else self._name(slot)))
        for tensor, _ in list(recorder.overwritten.values()):
            if self.names.get(key_of(tensor), ("", ""))[1] != "gradient":
                found.append(self._outcome(tensor, f"the new '{self._name_of(tensor)}'", tensor))
        found += [_standing_for(version, "a gradient that the scaler skipped") for version in recorder.scaled[:1]]
        plain = [np.asarray(x) for x in tree_leaves(returned) if isinstance(x, numbers.Real | np.ndarray)]
        if any(x.dtype.kind == "f" and not np.isfinite(x).all() for x in plain):
            found += [] if any(x.version.badness for x in found) else [self._behind_number()]
        first: dict[Version, _Outcome] = {}
        for outcome in found:
            first.setdefault(outcome.version, outcome)
        return [outcome for outcome in first.values() if outcome.value.is_floating_point()]

    def _is_scaled(self, loss: Version) -> bool:
        """Whether a GradScaler has multiplied it by its scale, which the step may have updated since."""
        if loss.step is None or loss.step.name != "mul":
            return False
        recorder = self.recorder
        now = [x._scale for x in self.saved.owners if isinstance(x, torch.amp.GradScaler)]
        scales = {recorder.read(x, recorder.places.outside, is_use=False) for x in now if x is not None}
        scales.update(old for step in recorder.steps if step.name == "amp_update_scale" for old, _ in step.written)
        return not scales.isdisjoint(loss.step.inputs)

    def _behind_number(self) -> _Outcome:
        """For a bad number that was returned: the latest bad tensor, or else the number itself."""
        versions = (x for step in reversed(self.recorder.steps) for x in (*step.outputs, *step.inputs) if x.badness)
        if (version := next(versions, None)) is not None:
            return _standing_for(version, "the result")
        tensor = torch.tensor(math.nan)
        self.names[key_of(tensor)] = "result", "Python number, made outside PyTorch,"
        return self._outcome(tensor, "the result")

    def cause_of(self, error: Exception) -> _Outcome | None:
        """The value that an op refused, or that was tested just before the error."""
        failed, label = self.recorder.failed, "the tensor behind the error"
        if failed is not None and isinstance(error, torch.linalg.LinAlgError) and failed.name == "linalg_check_errors":
            factorisation = failed.inputs[0].step
            return _standing_for(factorisation.outputs[0], label) if factorisation else None
        tests = [step for step in self.recorder.steps[-_LAST_STEPS:] if _is_test(step)] if failed is None else [failed]
        given = [x for step in reversed(tests) for x in step.inputs if x.badness]
        given = [x for x in given if x.badness == NAN or _trail(x)[-1].is_active]  # an infinity may be a mask
        return _standing_for(max(given, key=lambda x: x.badness), label) if given else None

    def report(self, outcomes: list[_Outcome], notes: list[str]) -> Report | None:
        bad = [x for x in outcomes if x.version.badness or x.is_refused]
        if not bad:
            return self._explained(Rebuilder(self.recorder), outcomes, notes) if config.nanguard.precision else None
        first = min(bad, key=lambda x: x.version.step.number if x.version.step else -1)
        trail = _trail(first.version)
        birth = trail[-1].step
        shapes = {tuple(leaf.shape) for each in self.recorder.passes for leaf in each.leaves}
        notes = [*wording.examples(trail, self.batch, shapes), *self._bad_batch(), *notes]
        is_large = len(self.recorder.steps) > _MOST_STEPS or sum(x.value.numel() for x in outcomes) > _MOST_ELEMENTS
        # If the replay does not fail where PyTorch did, it takes ever more of PyTorch's values in place of its own.
        attempts: list[tuple[Callable[[Step], bool], list[str]]] = [
            (lambda step: False, []),
            (lambda step: step is not birth and _rounds_in_its_own_way(step), [wording.PINNED]),
            (lambda step: step is birth or _rounds_in_its_own_way(step), [wording.NOT_REPRODUCED]),
        ]
        has_replayed = False
        for number, (is_pinned, note) in enumerate(attempts):
            # No edit could be tried across a fused optimizer.
            wanted = [x for x in outcomes if x is first or not (x.version.step and "fused" in x.version.step.name)]
            wanted = [first] if is_large or number else wanted
            try:
                report = self._explained(
                    Rebuilder(self.recorder, is_pinned), wanted, [*notes, *note * has_replayed], birth
                )
            except UnknownOp:
                continue
            has_replayed = True
            if report is not None and self._agrees(report):
                break
        else:
            if not first.version.badness:
                return None  # a factorisation failed, and its error says as much as is known
            report = wording.bare_report(trail[-1], self.title, notes)
        is_scaled = bool(self.recorder.scaled) and all(map(_is_of_gradients, bad))
        if is_scaled and report.phase == "gradient" and report.causes[0] in ("overflow", "host"):
            return None  # a scaler makes gradients overflow on purpose, and has skipped the update
        is_partial = not {x.version for x in bad} <= {x.version for x in wanted}
        return replace(report, reaches=wording.reaches([x.label for x in bad])) if is_partial else report

    def _bad_batch(self) -> list[str]:
        """If the step has been run before, a NaN in its batch has spread to the parameters, which are blamed first."""
        bad = (self.names.get(key, ("", "")) for key, x in self.recorder.originals.items() if x.badness == NAN)
        names = {noun: name for name, noun in bad}
        return [wording.BAD_BATCH.format(**names)] if names.keys() >= {"argument", "parameter"} else []

    def _explained(
        self, graph: Rebuilder, outcomes: Sequence[_Outcome], notes: list[str], birth: Step | None = None
    ) -> Report | None:
        graph.build([version for x in outcomes for version in (x.version, x.updates) if version is not None])
        gradients = graph.gradients() if len(outcomes) > 1 else {}
        inputs = []
        for version in graph.inputs:
            variable, place = graph.variables[version], self.recorder.places.first_reads[version][0]
            unnamed = variable.name or f"the one first read at line {place.frames[0][1]}"
            variable.name, noun = self.names.get(version.key, (unnamed, "tensor"))
            assert version.value is not None
            inputs.append(Given(variable, to_array(version.value), noun, noun not in ("argument", "tensor")))
        for outcome in outcomes:
            graph.variables[outcome.version].name = graph.variables[outcome.version].name or outcome.name
        olds: dict[Version | None, Variable] = {version: graph.variables[version] for version in graph.inputs}
        results = [
            Result(graph.variables[x.version], to_array(x.value), x.label, olds.get(x.updates)) for x in outcomes
        ]
        words, growth = wording.VOCABULARY, wording.growth(self.recorder.steps, birth) if birth else ""
        if birth and not growth and (known := wording.about_kernel(birth, birth in graph.opaque)):
            notes = [known[0], *notes]
            words = replace(words, advice={**words.advice, "host": known[1], "zero divisor": known[1]})
        if birth and birth.name == "softmax" and self._is_in_attention(birth):
            words = replace(words, advice={**words.advice, "masked row": wording.ATTENTION})
        options: dict[str, Any] = {"notes": [growth, *notes] if growth else notes, "diverges": bool(growth)}
        return explain_call(inputs, results, words, name=self.title, gradients=gradients, **options)

    def _is_in_attention(self, step: Step) -> bool:
        modules = (x for paths in self.recorder.places.roots.values() for x in paths if paths[x] == step.place.scope)
        return any(isinstance(module, torch.nn.MultiheadAttention) for module in modules)

    def _agrees(self, report: Report) -> bool:
        """Whether PyTorch too had a bad value where the report says that one was born."""
        if "unreproduced" in report.causes:
            return False
        steps = [step for step in self.recorder.steps if "linalg" in step.name or any(x.badness for x in step.outputs)]
        places = {(*step.place.frames[0][:2], step.place.scope) for step in steps}
        return report.phase == "input" or (report.filename, report.lineno, report.scope) in places


def _standing_for(version: Version, label: str) -> _Outcome:
    """A bad result whose elements may be gone."""
    value = torch.tensor([math.nan]) if version.value is None or not version.badness else version.value
    return _Outcome(version, value, label, is_refused=not version.badness)


def _is_of_gradients(outcome: _Outcome) -> bool:
    """Whether it is a gradient, or a result that is bad through one, as their norm would be."""
    birth = _trail(outcome.version)[-1].step
    is_derived = outcome.label.startswith("the result") and birth is not None and birth.place.gradient
    return is_derived or outcome.label.startswith(("the gradient", "a gradient"))


def _is_test(step: Step) -> bool:
    return not any(x.layout[3].is_floating_point for x in step.outputs) and not step.op.is_view


def _rounds_in_its_own_way(step: Step) -> bool:
    return step.op is not None and not step.op.is_view and torch.Tag.pointwise not in step.op.tags


def _trail(version: Version) -> list[Version]:
    """The way back from a bad tensor, to the one that was given or was made from less bad ones."""
    trail = [version]
    while (step := trail[-1].step) and (worst := [x for x in step.inputs if x.badness >= max(trail[-1].badness, 1)]):
        trail.append(worst[-1] if step.op is None else worst[0])
    return trail


def _named(values: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in values.items():
        leaves = tree_leaves_with_path(value) if not isinstance(value, list | dict) or len(value) < 1000 else ()
        yield from ((name + keystr(path), x) for path, x in leaves if is_ordinary(x))


def _arguments(step: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, torch.Tensor]]:
    try:
        signature = inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step)
        return _named(dict(signature.bind(*args, **kwargs).arguments))
    except (TypeError, ValueError):
        return _named({"args": args, **kwargs})


def _in_reach(step: Any) -> dict[str, Any]:
    """What the step's own code names, in its closure or its module."""
    try:
        reach = inspect.getclosurevars(step)
    except (TypeError, ValueError):
        return {}
    return {**reach.globals, **reach.nonlocals}
