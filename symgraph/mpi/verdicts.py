"""The guard across ranks: all act on one report, which is that of the rank that made the bad value."""

from __future__ import annotations

from dataclasses import dataclass, replace

from symgraph.guard import Guard, NanGuardError, Report
from symgraph.guard.naming import listing
from symgraph.mpi.job import current_job, has_other_ranks
from symgraph.mpi.signatures import signature_of

OP_NAME = "all_reduce"
_VERDICT = signature_of("verdict")


@dataclass
class _Step:
    """What the functions of one training step must know of each other, if it is split over several."""

    # From a function with no collective, which skipped or let through a bad value. The other ranks have yet to hear.
    unshared: Report | None = None
    # The latest verdict of all the ranks.
    agreed: Report | None = None


_step = _Step()


def agree(report: Report | None) -> Report | None:
    """Given this rank's report on a call with collectives, the report that every rank is to act on."""
    job = current_job()
    own, _step.unshared = _step.unshared or (report and replace(report, rank=job.rank)), None
    reports = job.meet(_VERDICT, "the guard's verdict on a call", own)
    _step.agreed = _choose(list(reports.values())) if reports else None
    return _step.agreed


def _choose(reports: list[Report]) -> Report:
    # The replay of a rank that only received the bad value leads back to the all-reduce, and no further.
    made = [report for report in reports if "host" not in report.causes or not str(report.op).startswith(OP_NAME)]
    if not made:
        why = "No rank's own part is at fault: the parts overflowed when added, or its maker has no use for the result."
        return replace(reports[0], rank=None, why=[*reports[0].why, why])
    first, *others = sorted(made, key=lambda report: "unexplained" in report.causes)
    if not others:
        return first
    same = all((other.stack[:1], other.variable) == (first.stack[:1], first.variable) for other in others)
    ranks = listing([f"rank {other.rank}" for other in others])
    return replace(first, why=[*first.why, f"The guard also found one {'here' if same else 'elsewhere'} on {ranks}."])


def act_without_collective(guard: Guard, report: Report) -> bool:
    """`guard.act`, for a function that holds no collective.

    In a job, the other ranks may not be calling this function at all, so they hear at their next collective.
    """
    if not has_other_ranks():
        return guard.act(report)
    job, agreed = current_job(), _step.agreed
    # A bad input, just after a call that was skipped or let through, is taken to be that call's result.
    is_echo = agreed is not None and report.phase == "input" and guard.options.action in ("skip", "warn")
    if agreed is not None and is_echo:
        source = f"It follows this: {agreed.with_outcome('').title}"
        return guard.act(replace(report, rank=agreed.rank, why=[*report.why, source, *agreed.why]))
    report = replace(report, rank=job.rank)
    try:
        commit = guard.act(report)
    except NanGuardError as error:
        job.announce(error)
        raise
    _step.unshared = _step.unshared or report
    return commit
