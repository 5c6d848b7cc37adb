"""The NaN guard: stops a call whose bad value matters, before any state changes, and says where it came from and why.

A call passes through these stages, and most calls leave at the first:

guard       the cheap verdict on each call, from what the compiled code watched, and the actions (raise, warn, skip)
diagnosis   runs the later stages on a call that looks suspicious, within `budget`, unless it is one of the `repeats`
replay/     runs the call again, op by op, so that any value in it can be inspected
trace/      decides whether the bad value matters, and follows it back to its birth
explain/    finds the causes, as `facts`, and puts them into words
remedies/   tries edits to the program, and compares their results with the true ones
reporting/  fills in the `report`
precision/  checks a sample of the clean calls for errors that stay finite
bundle/     saves a call, so that `command` can explain it on another machine

`growth` records the sizes of results and shared variables over time, and `dropped` notices a program that throws away
every step. `bisection` finds a faulty rule or kernel of symgraph's own, for `diagnosis` and for `compare`. `naming`
finds the user's words for a variable, and `shadowing` its value in float64.
"""

from symgraph.guard.bundle.archive import BundleError
from symgraph.guard.command import replay_bundle, replay_command
from symgraph.guard.compare import CompareError, Comparer
from symgraph.guard.growth import Reading, history
from symgraph.guard.guard import Guard
from symgraph.guard.options import GuardedFunction, GuardOptions
from symgraph.guard.report import FactorizationError, NanGuardError, NanGuardWarning, Remedy, Report

__all__ = [
    "BundleError",
    "CompareError",
    "FactorizationError",
    "NanGuardError",
    "NanGuardWarning",
    "Reading",
    "Remedy",
    "Report",
    "history",
    "replay_bundle",
]
# For the compiler's own use.
_INTERNAL = (Comparer, Guard, GuardOptions, GuardedFunction, replay_command)
