"""Data-parallel training on MPI. Started without a launcher, a script is a job of one rank and needs no MPI.

collectives  `all_reduce` and `broadcast`
packing      many arrays as one message

The job itself, which the guard also needs, is in `symgraph.mpi`.
"""

from symgraph.distributed.collectives import all_reduce, broadcast
from symgraph.mpi.job import DistributedError, rank, size

__all__ = ["DistributedError", "all_reduce", "broadcast", "rank", "size"]

# This joins the job, so that each function compiled from here on gets this rank's share of the host.
size()
