"""What `mpiexec`, or whatever started this process, says about the job. It does not start MPI."""

import atexit
import os
import signal
import sys
import time

FLUSH_SECONDS = 0.2  # The launcher drops output that it has not passed on when the job is ended.
_RANKS = "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"
_ON_THIS_HOST = "MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"


def may_have_peers() -> bool:
    return _count(_RANKS) > 1 or "PMIX_RANK" in os.environ or "mpi4py.MPI" in sys.modules


def ranks_on_this_host() -> int:
    return _count(_ON_THIS_HOST)


def _count(names: tuple[str, ...]) -> int:
    settings = (os.environ.get(name, "") for name in names)
    return next((max(1, int(x)) for x in settings if x.isascii() and x.isdecimal()), 1)


def has_raised() -> bool:
    """Whether the interpreter is ending because of an exception."""
    return hasattr(sys, "last_value") and not hasattr(sys, "ps1")


def kill_job(problem: str) -> None:
    """For when MPI has not started. MPICH's launcher then ends the rest only if one dies of a signal."""
    try:
        print(f"tensorweld: this rank ends the job: {problem}", file=sys.stderr, flush=True)
        sys.stdout.flush()
        time.sleep(FLUSH_SECONDS)
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


def _at_exit(process: int) -> None:
    if has_raised() and os.getpid() == process:
        kill_job("it has raised an exception")


if _count(_RANKS) > 1:
    atexit.register(_at_exit, os.getpid())
