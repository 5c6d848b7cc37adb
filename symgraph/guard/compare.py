"""mode=compare: checks every call against NumPy, and the rewritten graph against the formula as written."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from symgraph.analysis.arithmetics import Arithmetic
from symgraph.analysis.truth import Departure, Truth
from symgraph.backends.interface import Array
from symgraph.graph import Apply, Graph, locate, stored_as
from symgraph.guard import bisection
from symgraph.guard.naming import number
from symgraph.guard.options import GuardedFunction
from symgraph.guard.replay.arithmetic import Native
from symgraph.guard.replay.hosts import TRIAL_ERRORS, HostLog, ReplayError
from symgraph.guard.replay.interpreter import Replay
from symgraph.rewrites.pipeline import Prepared


@stored_as("CompareError")
class CompareError(AssertionError):
    """A compiled function departs from its reference. `cause` is "rule", "kernel" or "unknown"."""

    def __init__(self, message: str, cause: str = "unknown") -> None:
        super().__init__(message)
        self.cause = cause


class Comparer:
    def __init__(self, subject: GuardedFunction) -> None:
        self.subject = subject

    def check(
        self,
        arguments: Sequence[Array],
        outputs: Sequence[Array],
        host_results: Sequence[tuple[Apply, Sequence[np.ndarray]]] = (),
    ) -> None:
        """Raise CompareError if a kernel or a rule took a result further from the truth than rounding can."""
        call = _ComparedCall(self.subject, [np.asarray(argument) for argument in arguments], HostLog(host_results))
        call.check_rules(call.check_kernels([np.asarray(output) for output in outputs]))


class _ComparedCall:
    def __init__(self, subject: GuardedFunction, arguments: Sequence[np.ndarray], hosts: HostLog) -> None:
        self.subject, self.arguments, self.hosts = subject, arguments, hosts
        self.final = hosts.stand_in(subject.prepared.final)

    def _run(self, graph: Graph, arguments: Sequence[np.ndarray], arithmetic: Arithmetic) -> list[np.ndarray]:
        try:
            return [np.asarray(output) for output in Replay(graph, arguments, self.hosts, arithmetic).outputs]
        except ReplayError as error:  # another arithmetic took a branch that the call did not
            raise ValueError(error) from error

    def _truth(self, graph: Graph, baseline: Arithmetic | None = None) -> Truth:
        return Truth(graph, self.arguments, self.subject.updates, self._run, baseline)

    def check_kernels(self, outputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Check the back end against NumPy on the rewritten graph, and return NumPy's results."""
        subject, truth = self.subject, self._truth(self.final)
        if (departure := truth.judge(outputs)) is None:
            return truth.written
        culprit = bisection.find_op(subject, self.final, self.arguments, self.hosts)
        if culprit is None:
            # With every op right, a tie or a kink may have turned the back end's own rounding into a visible step.
            if self._truth(self.final, Native(subject.target)).judge(outputs) is None:
                return truth.written
            culprit = bisection.find_kernel(subject, Replay(self.final, self.arguments, self.hosts), "guard")
        raise self._error(f"departs from NumPy: {self._symptom(departure)}", culprit or bisection.unreproduced(subject))

    def check_rules(self, results: Sequence[np.ndarray]) -> None:
        """Check the rewritten graph, which gave `results`, against the graph as written."""
        prepared = self.subject.prepared
        if not prepared.firings or prepared.insertions:  # epsilons change the formula on purpose
            return
        truth = self._truth(self.hosts.stand_in(prepared.written))
        try:
            _ = truth.written
        except TRIAL_ERRORS:  # in work that the rules found unnecessary
            return

        def is_right(other: Prepared) -> bool:
            graph = self.hosts.stand_in(other.final)
            return truth.judge(self._run(graph, self.arguments, Arithmetic()), graph) is None

        if departure := truth.judge(results, self.final):
            culprit = bisection.find_rule(self.subject, is_right)
            raise self._error(f"departs from the formula as written: {self._symptom(departure)}", culprit)

    def _symptom(self, departure: Departure) -> str:
        label = self.subject.output_labels[departure.output]
        if departure.kind == "shape":
            return f"{label} has shape {departure.found} instead of {departure.written}"
        text = f"{label} is {bisection.Difference(departure.at, departure.found, departure.written)}"
        if isinstance(departure.truth, np.floating):
            text += f". In higher precision it is {number(np.float64(departure.truth), exact=True)}"
        if departure.output in self.subject.updates:
            old = self.arguments[self.subject.updates[departure.output]]
            if old.ndim == len(departure.at) and all(i < n for i, n in zip(departure.at, old.shape, strict=True)):
                text += f". Before the call it was {number(old[departure.at], exact=True)}"
        return text

    def _error(self, symptom: str, culprit: bisection.Culprit) -> CompareError:
        name = "The function" if self.subject.name is None else f"The function {self.subject.name!r}"
        lines = [f"{name} {symptom}. No update was applied.", culprit.text + locate(culprit.origin)]
        return CompareError("\n".join([*lines, culprit.advice, bisection.PLEASE_REPORT]), culprit.cause)
