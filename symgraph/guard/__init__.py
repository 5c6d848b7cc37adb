"""The NaN guard. The public names here are being filled in; their signatures are fixed."""

import numpy as np

from symgraph.guard.report import NanGuardError, Report
from symgraph.guard.subject import GuardOptions, Subject


class Guard:
    def __init__(self, subject, options):
        self.subject, self.options = subject, options

    def judge(self, arguments, outputs, watched, call_number):
        if np.isfinite(watched.magnitudes).all():
            return None
        if watched.undo is not None:
            for output, position in self.subject.updates.items():
                if outputs[output] is arguments[position]:
                    outputs[output] = np.array(outputs[output])
            watched.undo()
        return Report(f"NaN or Inf in call {call_number}.")

    def act(self, report):
        raise NanGuardError(report)


class Comparer:
    def __init__(self, subject):
        self.subject = subject

    def check(self, arguments, outputs, host_results=()):
        return None


def replay_command(args):
    raise NotImplementedError
