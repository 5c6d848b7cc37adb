"""mode=compare: checks every call against NumPy, and the rewritten graph against the formula as written."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from symgraph.backends.interface import Array
from symgraph.graph import Apply, Graph, locate
from symgraph.guard import ours
from symgraph.guard.arithmetic import Jittered, Native, Wide
from symgraph.guard.hosts import TRIAL_ERRORS, HostLog
from symgraph.guard.replay import Replay
from symgraph.guard.subject import Subject

_JITTERED_RUNS = 2
_MARGIN = 30  # how many times the spread under jitter two right answers may differ by


class CompareError(AssertionError):
    """A compiled function departs from its reference. `cause` is "rule", "kernel" or "unknown"."""

    def __init__(self, message: str, cause: str = "unknown") -> None:
        super().__init__(message)
        self.cause = cause


def _finite(values: np.ndarray) -> np.ndarray:
    return np.abs(np.nan_to_num(values, posinf=0.0, neginf=0.0))


class Comparer:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    def check(
        self,
        arguments: Sequence[Array],
        outputs: Sequence[Array],
        host_results: Sequence[tuple[Apply, Sequence[np.ndarray]]] = (),
    ) -> None:
        """Raise CompareError if a kernel or a rule changed a result by more than rounding can."""
        call = _Call(self.subject, [np.asarray(argument) for argument in arguments], HostLog(host_results))
        call.check_kernels([np.asarray(output) for output in outputs])
        call.check_rules()


class _Call:
    def __init__(self, subject: Subject, arguments: Sequence[np.ndarray], hosts: HostLog) -> None:
        self.subject, self.arguments, self.hosts = subject, arguments, hosts
        self.final = hosts.stand_in(subject.prepared.final)

    def _run(self, graph: Graph, arithmetic: Wide | Native) -> list[np.ndarray]:
        return [np.asarray(output) for output in Replay(graph, self.arguments, self.hosts, arithmetic).outputs]

    def _slack(self, graph: Graph, exact: Sequence[np.ndarray]) -> tuple[list[np.ndarray], bool]:
        """For each element of each output, how far rounding may move it; and whether any op made a NaN or an Inf."""
        jitters = [Jittered(seed) for seed in range(_JITTERED_RUNS)]
        runs = []
        for jitter in jitters:
            try:
                runs.append(self._run(graph, jitter))
            except TRIAL_ERRORS:  # jitter changed a length or an index
                continue
        slacks = []
        for position, (variable, value) in enumerate(zip(graph.outputs, exact, strict=True)):
            with np.errstate(all="ignore"):
                gaps = [
                    np.abs(run[position].astype("float64") - value)
                    for run in runs
                    if run[position].shape == value.shape
                ]
            spread = np.nan_to_num(np.max(gaps, axis=0), posinf=1e300) if gaps else np.zeros(value.shape)
            if value.dtype.kind == "f" and value.size:
                # Two runs can agree by luck, so no element is held to less than is usual in its array.
                limits = np.finfo(variable.dtype)
                with np.errstate(over="ignore"):
                    spread = spread + np.median(spread) + float(limits.eps) * _finite(value) + float(limits.tiny)
            slacks.append(_MARGIN * np.minimum(spread, 1e300))
        return slacks, any(jitter.has_failed for jitter in jitters)

    def _first_difference(
        self, got: Sequence[np.ndarray], wanted: Sequence[np.ndarray], slacks: Sequence[np.ndarray]
    ) -> str:
        for label, *comparison in zip(self.subject.output_labels, got, wanted, slacks, strict=True):
            if found := ours.difference(*comparison):
                return f"{label} is {found}"
        return ""

    def check_kernels(self, outputs: Sequence[np.ndarray]) -> None:
        subject, reference = self.subject, Replay(self.final, self.arguments, self.hosts)
        wanted = [np.asarray(output) for output in reference.outputs]
        if all(np.array_equal(a, b, equal_nan=True) for a, b in zip(outputs, wanted, strict=True)):
            return
        slacks, _ = self._slack(self.final, self._run(self.final, Wide()))
        slacks = [
            slack if slack.shape == w.shape else np.zeros(w.shape) for slack, w in zip(slacks, wanted, strict=True)
        ]
        if not (symptom := self._first_difference(outputs, wanted, slacks)):
            return
        culprit = ours.find_op(subject, self.final, self.arguments, self.hosts)
        if culprit is None:
            # With every op right, a tie or a kink may have turned the back end's own rounding into a visible step.
            if not self._first_difference(outputs, self._run(self.final, Native(subject.target)), slacks):
                return
            culprit = ours.find_kernel(subject, reference, "guard")
        raise self._error(f"departs from NumPy: {symptom}", culprit or ours.unreproduced(subject))

    def check_rules(self) -> None:
        prepared = self.subject.prepared
        if not prepared.firings or prepared.insertions:  # epsilons change the formula on purpose
            return
        written = self.hosts.stand_in(prepared.written)
        try:
            wanted = self._run(written, Wide())
        except TRIAL_ERRORS:  # in work that the rules found unnecessary
            return
        slacks, has_failed = self._slack(written, wanted)
        if has_failed:  # the stability rules are meant to depart from such a formula
            return
        slacks = [np.where(np.isfinite(value), slack, np.inf) for value, slack in zip(wanted, slacks, strict=True)]

        def symptom(graph: Graph) -> str:
            return self._first_difference(self._run(self.hosts.stand_in(graph), Wide()), wanted, slacks)

        if found := symptom(prepared.final):
            culprit = ours.find_rule(self.subject, lambda other: not symptom(other.final))
            raise self._error(f"departs from the formula as written: {found}", culprit)

    def _error(self, symptom: str, culprit: ours.Culprit) -> CompareError:
        name = "The function" if self.subject.name is None else f"The function {self.subject.name!r}"
        lines = [f"{name} {symptom}. No update was applied.", culprit.text + locate(culprit.origin)]
        return CompareError("\n".join([*lines, culprit.advice, ours.PLEASE_REPORT]), culprit.cause)
