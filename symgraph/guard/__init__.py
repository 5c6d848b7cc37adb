"""The NaN guard: stops a call whose bad value matters, before any state changes, and says where it came from and why.

guard       the cheap verdict on each call, and the actions
inquest     what follows a trip: `replay` the call, decide by `marks` whether it matters, `tracing` it to its birth
explaining  the report: `causes`, `upstream` and `rounding` say why, `journals` what has grown, `advice` what to try
ours        finding a faulty rule or kernel, also for `compare`
"""

from symgraph.guard.archive import BundleError
from symgraph.guard.command import replay_bundle, replay_command
from symgraph.guard.compare import CompareError, Comparer
from symgraph.guard.guard import Guard
from symgraph.guard.journals import Reading, history
from symgraph.guard.report import NanGuardError, NanGuardWarning, Report
from symgraph.guard.subject import GuardOptions, Subject

__all__ = [
    "BundleError",
    "CompareError",
    "NanGuardError",
    "NanGuardWarning",
    "Reading",
    "Report",
    "history",
    "replay_bundle",
]
# For the compiler's own use.
_INTERNAL = (Comparer, Guard, GuardOptions, Subject, replay_command)
