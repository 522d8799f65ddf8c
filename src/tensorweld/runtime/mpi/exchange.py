"""The targets of the custom calls `mpi.exchange` and `mpi.rank`, through which a program talks to others.

An exchange only sends and receives, and takes messages with any tag. So a rank that is somewhere else, in
another program or on its way out, is noticed by whoever waits for it, where MPI's own collectives would hang.
"""

from enum import IntEnum, auto
from typing import Final

from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.records import Record
from tensorweld.runtime.os import calls

JOINING, LEAVING = 0, 32767  # Tags.
_LONGEST_MESSAGE: Final = 1 << 30  # MPI counts in an int.
_STATUS_WORDS: Final = 8
_SPINS: Final = 64  # Then it lets others run, as there may be more ranks than cores.


class JobFault(IntEnum):
    MPI = auto()
    ELSEWHERE = auto()
    OTHER_PROGRAM = auto()


class Job(Record):
    """MPI's handles are ints in some libraries and pointers in others. Either travels as a word."""

    RANK = auto()
    FAIL = auto()  # void fail(fault, peer, detail), which does not return.
    WORLD = auto()
    BYTE = auto()
    ANY_TAG = auto()
    REQUEST_BYTES = auto()
    STATUS_SOURCE = auto()  # The offsets of these fields.
    STATUS_TAG = auto()
    ISEND = auto()
    IRECV = auto()
    TESTANY = auto()


class Site(Record):
    """The state of a custom call. All but the job are its attributes, which only an exchange has."""

    JOB = auto()
    RECEIVES = auto()
    PEERS = auto()  # The length of a row of the table.
    NBYTES = auto()  # Of each message.
    STEP = auto()  # From the start of one that is sent to the start of the next.
    TAG = auto()  # What a sender and its receiver must agree on. With JOINING, their bytes must agree too.


def rank(b: Builder, site: Word, context: Word, buffers: Word) -> None:
    """Its one result is an i64."""
    buffers[0][0] = site[Site.JOB][Job.RANK]


def exchange(b: Builder, site: Word, context: Word, buffers: Word) -> None:
    """Takes a tensor and a table of i32s, and gives a row for each message that it receives.

    A rank's row of the table names the sender of each of those, and then the ranks that it sends to. -1 is
    nobody, and a row from nobody is zeros. If anything goes wrong it ends the job.
    """
    job, receives, peers, nbytes, step, tag = (site[field] for field in Site)
    sent, table, received = (buffers[at * WORD] for at in range(3))
    own, requests = table + job[Job.RANK] * peers * 4, b.stack(peers)
    with b.loop((nbytes + (_LONGEST_MESSAGE - 1)) // _LONGEST_MESSAGE) as piece:
        start, count, awaited = piece * _LONGEST_MESSAGE, b.variable(0), b.variable(0)
        length = b.minimum(nbytes - start, _LONGEST_MESSAGE)

        def post(function: Word, place: Word, peer: Word, tag: Word) -> None:
            request = requests + count.get() * job[Job.REQUEST_BYTES]
            _check(b, job, b.call(function, place, length, job[Job.BYTE], peer, tag, job[Job.WORLD], request))
            count.set(count.get() + 1)

        with b.loop(receives) as row:
            peer, place = own.load_int(row * 4), received + row * nbytes + start
            with b.when(peer < 0):
                b.call(b.external("system", "memset"), place, 0, length)
            with b.when(peer >= 0):
                post(job[Job.IRECV], place, peer, job[Job.ANY_TAG])
        awaited.set(count.get())
        with b.loop(peers - receives) as row, b.when((peer := own.load_int((receives + row) * 4)) >= 0):
            post(job[Job.ISEND], sent + row * step + start, peer, tag)
        b.call(_finish, job, requests, count.get(), awaited.get(), tag)
    with b.when(tag.equals(JOINING)), b.loop(receives) as row:
        differs = b.call(b.external("system", "memcmp"), sent, received + row * nbytes, nbytes).as_int()
        with b.when(differs):
            b.call(job[Job.FAIL], JobFault.OTHER_PROGRAM, row, 0)


def _finish(b: Builder, job: Word, requests: Word, count: Word, awaited: Word, tag: Word) -> None:
    """The first `awaited` requests are receives."""
    index, is_done, status = b.stack(1), b.stack(1), b.stack(_STATUS_WORDS)
    with b.loop(count):
        spins = b.variable(0)
        with b.forever():
            index[0] = is_done[0] = 0
            code = b.call(job[Job.TESTANY], count, requests, index, is_done, status)
            b.break_if(is_done.load_int(0).differs(0) | code.as_int().differs(0))
            spins.set(spins.get() + 1)
            with b.when(spins.get() > _SPINS):
                calls.yield_processor(b)
        peer, found = status.load_int(job[Job.STATUS_SOURCE]), status.load_int(job[Job.STATUS_TAG])
        # A message that is too long is an error to MPI, but its tag says more.
        with b.when(is_done.load_int(0).differs(0) & (index.load_int(0) < awaited) & found.differs(tag)):
            b.call(job[Job.FAIL], JobFault.ELSEWHERE, peer, found)
        _check(b, job, code)


def _check(b: Builder, job: Word, code: Word) -> None:
    with b.when(code.as_int()):
        b.call(job[Job.FAIL], JobFault.MPI, 0, code.as_int())


EXCHANGE_CODE: Final = Permanent(exchange, rank)
