"""The process's thread pool, which runs `parallel_for`.

Each participant has a seat, and the caller puts a contiguous share of the range in each seat: the same
share each time, so that data stays in one core's cache from kernel to kernel. A participant claims
shrinking chunks from the front of its own share, and then from the back of the others'. So the caller
can finish a job alone, and only ever waits for chunks that are being run.

A share is one word, claimed by compare and swap. That is all that a late worker needs to be safe: a
job cannot end while one of its chunks is claimed, so the worker reads the job only after claiming.
"""

import ctypes
from enum import IntEnum
from typing import Final

from tensorweld.runtime.builder import WORD, Builder, Operand, Word, keep_forever
from tensorweld.runtime.loader import once
from tensorweld.runtime.native import cpython
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.records import Context
from tensorweld.runtime.native.signals import SIGNAL_CHECK_NS, release_gil, take_gil
from tensorweld.runtime.os import calls
from tensorweld.runtime.os.forks import reset_in_child
from tensorweld.runtime.os.machine import MAX_THREADS, usable_cpus

SPIN_NS: Final = 300_000  # How long a thread waits awake. It covers the Python between two calls.
YIELD_NS: Final = 50_000  # After this long, it lets any other runnable thread go first.
_PAUSES_PER_CLOCK_READ = 32
_SMALLEST_CHUNK = 16  # As a fraction of a share: the chunks are 1/2, 1/4, 1/8, 1/16 and 1/16.
_WAKE_FAN_OUT = 4
_LINE = 128  # Processors fetch cache lines in pairs.

# A share packs (participants, begin, end), or is zero once it is empty. Its bounds count units, and a
# unit is one index unless the count is too large for these fields.
_BOUND_BITS = 24
_MAX_UNITS = (1 << _BOUND_BITS) - 1


class Pool(IntEnum):
    """Byte offsets in the pool, which starts as all zeros. Different writers use different lines."""

    BUSY = 0  # Whether a call is using the pool. Only that call touches the next two.
    WORKERS = 8
    EXHAUSTED = 16  # Whether the system has refused a thread.
    TASK = _LINE
    CLOSURE = _LINE + 8
    COUNT = _LINE + 16
    UNIT = _LINE + 24
    PARTICIPANTS = _LINE + 32  # This and the next are hints, which a late worker may read at any time.
    SMALLEST_CHUNK = _LINE + 40
    UNFINISHED = 2 * _LINE  # In units.
    SEATS = 3 * _LINE


class Seat(IntEnum):
    SHARE = 0
    ASLEEP = _LINE - calls.SEMAPHORE_BYTES - 8
    SEMAPHORE = _LINE - calls.SEMAPHORE_BYTES


_POOL_BYTES = Pool.SEATS + MAX_THREADS * _LINE


@once
def pooled_for() -> int:
    """The address of `parallel_for`. No thread starts until a call needs it."""
    return POOL_CODE.load()[0]


@once
def _pool_address() -> int:
    memory = ctypes.create_string_buffer(_POOL_BYTES + _LINE)
    keep_forever(memory)
    address = (ctypes.addressof(memory) + _LINE - 1) & -_LINE
    # A child has none of the workers, nor the thread whose job may have been under way.
    reset_in_child(lambda: ctypes.memset(address, 0, _POOL_BYTES))
    return address


def _pool(b: Builder) -> Word:
    return b.external("pool", "memory")


def _seat(b: Builder, index: Operand) -> Word:
    return b.word(_LINE) * index + (_pool(b) + Pool.SEATS)


def parallel_for(b: Builder, context: Word, task: Word, closure: Word, count: Word) -> None:
    pool = _pool(b)
    wanted = b.minimum(context[Context.THREADS], count)
    with b.when(wanted > 1), b.when(pool.replace(Pool.BUSY, False, True)):
        with b.when((wanted > pool[Pool.WORKERS] + 1) & pool[Pool.EXHAUSTED].equals(0)):
            b.call(_hire, context, wanted)
        _post_job(b, task, closure, count, participants=b.minimum(wanted, pool[Pool.WORKERS] + 1))
        context[Context.IS_SHARING] = True
        b.call(_participate, 0)
        with b.forever():
            unfinished = pool.load_atomic(Pool.UNFINISHED)
            b.break_if(unfinished <= 0)  # It is less in the child of a signal handler that has forked.
            with b.when(b.call(_await_change, _seat(b, 0), pool + Pool.UNFINISHED, unfinished)):
                b.call(context[Context.INTERRUPTED], context)  # The workers' long tasks poll for the outcome.
        context[Context.IS_SHARING] = False
        pool.publish(Pool.BUSY, False)
        b.give()
    with b.when(count > 0):
        b.call(task, closure, 0, count, 0)


def _cpu_mask() -> bytes:
    mask = sum(1 << cpu for cpu in usable_cpus())
    return mask.to_bytes(WORD * (mask.bit_length() // 64 + 1), "little")


keep_forever(_cpu_mask)
POOL_CODE: Final = Permanent(parallel_for, pool=lambda name: _pool_address(), cpus=lambda name: id(_cpu_mask))


def _hire(b: Builder, context: Word, wanted: Word) -> None:
    """Start workers until `wanted` threads can take part. OpenMP may have bound the caller to one core."""
    with b.when(context[Context.RAISED]):
        b.give()
    take_gil(b, context)
    mask = cpython.call(b, "PyObject_CallNoArgs", b.external("cpus", "mask"))
    context[Context.RAISED] = b.select(mask, False, True)  # A signal handler can raise in any Python code.
    with b.when(mask):
        _start_workers(b, wanted, mask + cpython.BYTES_DATA, cpython.call(b, "PyBytes_Size", mask))
        cpython.call(b, "Py_DecRef", mask)
    with b.when(context[Context.THREAD_STATE]):
        release_gil(b, context)


def _start_workers(b: Builder, wanted: Word, cpus: Word, cpus_bytes: Word) -> None:
    """They inherit the call's floating-point mode, which is the default, and nothing changes it."""
    pool = _pool(b)
    with b.loop(wanted, start=pool[Pool.WORKERS] + 1) as worker:
        b.break_if(pool[Pool.EXHAUSTED])
        with b.when(worker.equals(1)):
            calls.create_semaphore(b, _seat(b, 0) + Seat.SEMAPHORE)
        calls.create_semaphore(b, _seat(b, worker) + Seat.SEMAPHORE)
        started = calls.start_thread(b, _work, worker, cpus, cpus_bytes)
        pool[Pool.WORKERS] = b.select(started, worker, worker - 1)
        pool[Pool.EXHAUSTED] = b.select(started, False, True)


def _post_job(b: Builder, task: Word, closure: Word, count: Word, participants: Word) -> None:
    pool = _pool(b)
    unit = (count - 1) // _MAX_UNITS + 1
    units = (count - 1) // unit + 1
    pool[Pool.TASK], pool[Pool.CLOSURE], pool[Pool.COUNT], pool[Pool.UNIT] = task, closure, count, unit
    pool.publish(Pool.PARTICIPANTS, participants)
    pool.publish(Pool.SMALLEST_CHUNK, (units - 1) // (participants * _SMALLEST_CHUNK) + 1)
    pool.publish(Pool.UNFINISHED, units)
    # Last seat first: by the time a worker sees its share, those that it must wake have theirs.
    with b.loop(participants) as step:
        index = participants - 1 - step
        begin, end = units * index // participants, units * (index + 1) // participants
        _seat(b, index).publish(Seat.SHARE, _pack(b, participants, begin, end))
    b.fence()  # Pairs with the one in _await_change: a worker sees its share, or is seen to be asleep.


def _pack(b: Builder, participants: Word, begin: Word, end: Word) -> Word:
    return b.select(begin < end, (participants << _BOUND_BITS | begin) << _BOUND_BITS | end, 0)


def _unpack(share: Word) -> tuple[Word, Word, Word]:
    return share >> 2 * _BOUND_BITS, share >> _BOUND_BITS & _MAX_UNITS, share & _MAX_UNITS


def _work(b: Builder, worker: Word) -> None:
    seat = _seat(b, worker)
    with b.forever():
        b.call(_await_change, seat, seat + Seat.SHARE, 0)
        b.call(_participate, worker)


def _participate(b: Builder, worker: Word) -> None:
    pool = _pool(b)
    participants = pool.load_atomic(Pool.PARTICIPANTS)
    # Waking a thread is a system call, so the workers wake each other, as a tree.
    first = worker * _WAKE_FAN_OUT + 1
    with b.loop(b.minimum(first + _WAKE_FAN_OUT, participants), start=first) as other:
        b.call(_wake, _seat(b, other))
    with b.loop(worker + participants, start=worker) as turn:
        done = b.call(_drain, worker, b.select(turn < participants, turn, turn - participants))
        with b.when(done), b.when(pool.fetch_subtract(Pool.UNFINISHED, done).equals(done)):
            b.call(_wake, _seat(b, 0))
            b.give()


def _drain(b: Builder, worker: Word, owner: Word) -> Word:
    """Run chunks of the owner's share until it is empty, and give the number of units run."""
    pool, seat, own = _pool(b), _seat(b, owner), owner.equals(worker)
    done = b.variable(0)
    with b.forever():
        share = seat.load_atomic(Seat.SHARE)
        participants, begin, end = _unpack(share)
        # The share is empty, or belongs to a later job whose scratch has no place for this worker.
        b.break_if(worker >= participants)
        size = b.maximum((end - begin + 1) >> 1, pool.load_atomic(Pool.SMALLEST_CHUNK))
        size = b.minimum(size, end - begin)
        rest = _pack(b, participants, b.select(own, begin + size, begin), b.select(own, end, end - size))
        with b.when(seat.replace(Seat.SHARE, share, rest)):
            first, unit = b.select(own, begin, end - size), pool[Pool.UNIT]
            start = first * unit
            stop = start + b.minimum(size * unit, pool[Pool.COUNT] - start)
            b.call(pool[Pool.TASK], pool[Pool.CLOSURE], start, stop, worker)
            done.set(done.get() + size)
    return done.get()


def _await_change(b: Builder, seat: Word, address: Word, value: Word) -> int:
    """Spin and then sleep while `address` holds `value`, and say whether it slept. It may return early."""
    start = b.variable(0)
    with b.forever():
        with b.loop(_PAUSES_PER_CLOCK_READ):
            with b.when(address.load_atomic(0).differs(value)):
                b.give(False)
            b.pause()
        now = calls.now(b)
        start.set(b.select(start.get(), start.get(), now))
        b.break_if(now - start.get() > SPIN_NS)
        with b.when(now - start.get() > YIELD_NS):
            calls.yield_processor(b)
    seat.publish(Seat.ASLEEP, True)
    b.fence()
    with b.when(address.load_atomic(0).equals(value)):
        with b.when(seat.equals(_seat(b, 0))):
            calls.wait_semaphore_briefly(b, seat + Seat.SEMAPHORE, SIGNAL_CHECK_NS)
        with b.when(seat.differs(_seat(b, 0))):
            calls.wait_semaphore(b, seat + Seat.SEMAPHORE)
    seat.publish(Seat.ASLEEP, False)
    return True


def _wake(b: Builder, seat: Word) -> None:
    with b.when(seat.load_atomic(Seat.ASLEEP)), b.when(seat.exchange(Seat.ASLEEP, False)):
        calls.post_semaphore(b, seat + Seat.SEMAPHORE)
