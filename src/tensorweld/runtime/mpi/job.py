"""Joins the job, and leaves it in a way that never keeps another rank waiting."""

import atexit
import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Final, NoReturn

from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.ir.types import Array
from tensorweld.runtime.loader import once
from tensorweld.runtime.mpi.exchange import EXCHANGE_CODE, JOINING, LEAVING, Job, JobFault
from tensorweld.runtime.native.records import Tables
from tensorweld.runtime.os.launcher import FLUSH_SECONDS, has_raised, kill_job, may_have_peers

JOIN_VARIABLE: Final = "TENSORWELD_JOIN_SECONDS"
_JOIN_SECONDS: Final = 600.0
_PAUSE_SECONDS: Final = 0.001


def rank_and_ranks() -> tuple[int, int]:
    return (_member().rank, _member().ranks) if may_have_peers() else (0, 1)


def job_of(ranks: int) -> "Member":
    if (actual := rank_and_ranks()[1]) != ranks:
        raise ArgumentError(
            f"the program runs on {ranks} ranks, but this job has {actual}",
            fix=f"start it with mpiexec -n {ranks}",
        )
    return _member()


def resolve(tables: Tables, target: str, attributes: Sequence[int]) -> tuple[int, int]:
    """The function of a custom call, and its `Site`."""
    return _member().targets[target], tables.words([_member().address, *attributes])


@once
def _member() -> "Member":
    try:
        mpi = _started_mpi()
    except (ImportError, RuntimeError) as error:
        raise UnsupportedError(
            f"running on several ranks needs mpi4py and an MPI library: {error}",
            fix="pip install mpi4py, and mpich too if the machine has no MPI",
        ) from error
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise UnsupportedError("MPI has not been started, or has been finalized", fix="leave both to mpi4py")
    return Member(mpi)


def _started_mpi() -> Any:
    """Starting waits for every rank, even one that has gone. Through ctypes, a timer can run meanwhile."""
    import mpi4py

    if "mpi4py.MPI" in sys.modules:
        return sys.modules["mpi4py.MPI"]
    watchdog = threading.Timer(seconds := _join_seconds(), lambda: kill_job(_absent(seconds)))
    mpi4py.rc(initialize=False, finalize=True)
    from mpi4py import MPI

    watchdog.start()
    try:
        ctypes.CDLL(MPI.__file__).MPI_Init_thread(
            None, None, MPI.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())
        )
    finally:
        watchdog.cancel()
    for communicator in (MPI.COMM_WORLD, MPI.COMM_SELF) if MPI.Is_initialized() else ():
        communicator.Set_errhandler(MPI.ERRORS_RETURN)  # As mpi4py would have.
    return MPI


def _absent(seconds: float) -> str:
    return f"some rank has not used tensorweld's collectives after {seconds:g} s ({JOIN_VARIABLE})"


class Member:
    """It has a communicator of its own, so the user's messages cannot be mistaken for ours."""

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._process, self._lock = mpi, os.getpid(), threading.Lock()
        self.rank: int = mpi.COMM_WORLD.rank
        self.ranks: int = mpi.COMM_WORLD.size
        self._world = self._join()
        self._world.Set_errhandler(mpi.ERRORS_RETURN)
        self._tables = Tables()
        self.address = self._tables.record(Job, self._fields())
        self.targets = dict(zip(("mpi.exchange", "mpi.rank"), EXCHANGE_CODE.load(), strict=True))
        atexit.register(self._leave)

    def in_turn(self, call: Callable[..., tuple[Array, ...]]) -> Callable[..., tuple[Array, ...]]:
        """The messages of two calls must not mix."""

        def locked(*arguments: object) -> tuple[Array, ...]:
            if os.getpid() != self._process or self._mpi.Is_finalized():
                raise UnsupportedError(
                    "a program with collectives cannot run after a fork, or after MPI has ended"
                )
            with self._lock:
                return call(*arguments)

        return locked

    def _join(self) -> Any:
        seconds = _join_seconds()
        deadline, (world, request) = time.monotonic() + seconds, self._mpi.COMM_WORLD.Idup()
        while not request.Test():
            if time.monotonic() > deadline:
                self._abort(_absent(seconds))
            time.sleep(_PAUSE_SECONDS)
        return world

    def _fields(self) -> dict[Job, int]:
        mpi, library = self._mpi, ctypes.CDLL(self._mpi.__file__)  # Its symbols include those of its MPI.
        fail = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(self._fail)
        self._tables.keep(fail)
        status = mpi.Status()
        status.source, status.tag = 1001, 1002
        words = list(status.tomemory())

        def address(function: Any) -> int:
            return ctypes.cast(function, ctypes.c_void_p).value or 0

        return {
            Job.RANK: self.rank,
            Job.FAIL: address(fail),
            Job.WORLD: ctypes.c_int64(self._world.handle).value,
            Job.BYTE: ctypes.c_int64(mpi.BYTE.handle).value,
            Job.ANY_TAG: mpi.ANY_TAG,
            Job.REQUEST_BYTES: mpi._sizeof(mpi.Request),
            Job.STATUS_SOURCE: 4 * words.index(status.source),
            Job.STATUS_TAG: 4 * words.index(status.tag),
            Job.ISEND: address(library.MPI_Isend),
            Job.IRECV: address(library.MPI_Irecv),
            Job.TESTANY: address(library.MPI_Testany),
        }

    def _fail(self, fault: int, peer: int, detail: int) -> NoReturn:
        if fault == JobFault.MPI:
            self._abort(f"MPI failed: {self._mpi.Get_error_string(detail)}")
        if fault == JobFault.OTHER_PROGRAM:
            self._abort(
                f"rank {peer} is calling a different program. Every rank must call the same functions in the "
                "same order, with the same shapes and constants: pass what differs as an array"
            )
        if detail == LEAVING:
            self._abort(f"rank {peer} has ended, while this rank is still calling programs with collectives")
        where = "has gone on to another call" if detail == JOINING else "is at a different collective"
        self._abort(f"rank {peer} {where}. Every rank must take the same steps through loops and branches")

    def _leave(self) -> None:
        """Tells the others. If this rank ends with an exception, they could be waiting for it anywhere."""
        mpi = self._mpi
        if os.getpid() != self._process or mpi.Is_finalized() or self.ranks == 1:
            return
        if has_raised():
            self._abort("it has raised an exception")
        sending = [self._world.Isend(b"", peer, LEAVING) for peer in range(self.ranks)]
        status, left = mpi.Status(), 0
        while left < self.ranks:
            if not self._world.Iprobe(mpi.ANY_SOURCE, mpi.ANY_TAG, status):
                time.sleep(_PAUSE_SECONDS)
            elif status.tag != LEAVING:
                self._abort(
                    f"it has ended, while rank {status.source} is still calling programs with collectives"
                )
            else:
                self._world.Recv(bytearray(), status.source, LEAVING)
                left += 1
        mpi.Request.Waitall(sending)

    def _abort(self, problem: str) -> NoReturn:
        try:
            print(
                f"tensorweld: rank {self.rank} of {self.ranks} ends the job: {problem}",
                file=sys.stderr,
                flush=True,
            )
            sys.stdout.flush()
            time.sleep(FLUSH_SECONDS)
        finally:
            self._mpi.COMM_WORLD.Abort(1)
            os._exit(1)


def _join_seconds() -> float:
    setting = os.environ.get(JOIN_VARIABLE, "").strip()
    try:
        seconds = float(setting or _JOIN_SECONDS)
    except ValueError:
        seconds = 0
    if not seconds > 0:
        raise ArgumentError(f"{JOIN_VARIABLE} is {setting!r}, which is not a positive number of seconds")
    return min(seconds, threading.TIMEOUT_MAX)  # A timer refuses to wait for longer.
