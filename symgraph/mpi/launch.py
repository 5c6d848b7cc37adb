"""Starting and stopping MPI, and the share of its host that a rank may use."""

from __future__ import annotations

import faulthandler
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

from symgraph.backends.c.machine import cpu_quota
from symgraph.flags import config

# Set by MPICH and its relatives, Open MPI, MVAPICH and Slurm.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
# Set by launchers that do not give the size.
_RANK_VARIABLES = ("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID")
_BLAS_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def load_mpi() -> Any:
    """`mpi4py.MPI`, started, if this process is one of several. Otherwise None."""
    launched = next((int(os.environ[name]) for name in _SIZE_VARIABLES if os.environ.get(name, "").isdigit()), None)
    if launched is None:
        if "mpi4py.MPI" not in sys.modules and not any(name in os.environ for name in _RANK_VARIABLES):
            return None
    elif launched == 1:
        return None
    try:
        MPI = _wait_for_all_ranks_to_start()
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            f"This process was started as one rank of an MPI job, but mpi4py cannot be loaded ({error}). "
            "Install symgraph[mpi], or symgraph[mpich] on a machine that has no MPI library."
        ) from error
    if MPI.COMM_WORLD.size > 1:
        return MPI
    if launched is not None:
        raise ImportError(
            f"The launcher started {launched} processes, but MPI sees each as a job of its own. Use the mpiexec that "
            f"belongs to the library that mpi4py loaded ({MPI.get_vendor()[0]}), or under Slurm `srun --mpi=pmix`."
        )
    return None


def _wait_for_all_ranks_to_start() -> Any:
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
    from mpi4py import MPI

    if not MPI.Is_initialized():
        # MPI waits for ever for a rank that failed before it got here, and lets no Python thread run meanwhile.
        faulthandler.dump_traceback_later(min(config.mpi.timeout, 1e6), file=2, exit=True)
        try:
            MPI.Init_thread()
        finally:
            faulthandler.cancel_dump_traceback_later()
    return MPI


@contextmanager
def deadline(seconds: float, message: str, mpi: Any) -> Iterator[None]:
    """End the job with `message` if the block takes longer than `seconds`."""
    _flush()  # another rank's deadline may end this one too
    timer = threading.Timer(seconds, end_job, [message, mpi])
    timer.daemon = True
    if seconds < math.inf:
        timer.start()
    try:
        yield
    finally:
        timer.cancel()


def end_job(message: str, mpi: Any) -> NoReturn:
    print(f"symgraph: {message}", file=sys.stderr)
    _flush()
    time.sleep(1)  # on an abort, the launcher drops the output that it has not passed on yet
    if mpi.Is_thread_main() or mpi.Query_thread() == mpi.THREAD_MULTIPLE:
        mpi.COMM_WORLD.Abort(1)
    os._exit(1)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError, ValueError):
            stream.flush()


def share_cores(host: Any) -> None:
    """Limit threads to this rank's part of the cores, given the communicator of the ranks on its host."""
    mine = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
    threads = core_share(mine, host.allgather(mine), cpu_quota())
    config.threads = config.threads or threads
    if not any(name in os.environ for name in _BLAS_VARIABLES):
        import threadpoolctl

        threadpoolctl.threadpool_limits(config.threads)  # NumPy's BLAS, which is loaded already
        os.environ["OMP_NUM_THREADS"] = str(config.threads)  # those that are loaded later


def core_share(mine: set[int], everyones: list[set[int]], quota: float) -> int:
    """Ranks that the launcher bound to cores of their own keep them. Ranks that overlap divide theirs."""
    rivals = sum(not mine.isdisjoint(cores) for cores in everyones)
    return max(1, int(min(len(mine) / rivals, quota / len(everyones))))


def share_gpus(place_on_host: int) -> None:
    """Turn `device=cuda` into a GPU of this rank's own. With more ranks than GPUs, they are dealt out in turn."""
    if config.device != "cuda":
        return
    from symgraph.backends.cuda.toolkit import CudaUnavailableError, load_driver

    try:
        count = load_driver().Device.count()
    except CudaUnavailableError:
        return  # compiling a function will list all that is missing
    config.device = f"cuda{place_on_host % max(count, 1)}"
