"""Data-parallel training on MPI. Started without a launcher, a script is a job of one rank and needs no MPI.

launch       starting and stopping MPI, and a rank's share of its host
job          the rounds in which ranks check that they are in step, and how a job ends
collectives  `all_reduce` and `broadcast`
signatures   what those rounds compare
packing      many arrays as one message
verdicts     the guard's agreement
"""

from symgraph.distributed.collectives import all_reduce, broadcast
from symgraph.distributed.job import DistributedError, rank, size
from symgraph.distributed.verdicts import extend_guard as _extend_guard

__all__ = ["DistributedError", "all_reduce", "broadcast", "rank", "size"]

# This joins the job, so that each function compiled from here on gets this rank's share of the host.
if size() > 1:
    _extend_guard()
