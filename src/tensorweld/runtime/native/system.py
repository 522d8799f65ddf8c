"""Every call that native code makes into the operating system. This is Linux on x86-64 and AArch64."""

import ctypes
import signal
import time
from typing import Final

from tensorweld.runtime.native.builder import WORD, Body, Builder, Word

SEMAPHORE_BYTES: Final = 32
_SIGNAL_SET_WORDS = 16
_THREAD_NAME = b"tensorweld"
_LIBC = ctypes.CDLL(None)


def address_of(name: str) -> int:
    return ctypes.c_void_p.from_buffer(_LIBC[name]).value or 0


def _libc(b: Builder, name: str) -> Word:
    return b.external("system", name)


def now(b: Builder) -> Word:
    """Nanoseconds on a clock that never goes back."""
    timespec = b.stack(2)
    b.call(_libc(b, "clock_gettime"), time.CLOCK_MONOTONIC, timespec)
    return timespec[0] * 1_000_000_000 + timespec[WORD]


def yield_processor(b: Builder) -> None:
    b.call(_libc(b, "sched_yield"))


def create_semaphore(b: Builder, semaphore: Word) -> None:
    b.call(_libc(b, "sem_init"), semaphore, 0, 0)


def wait_semaphore(b: Builder, semaphore: Word) -> None:
    """Sleep until a post. A signal may end the sleep early."""
    b.call(_libc(b, "sem_wait"), semaphore)


def post_semaphore(b: Builder, semaphore: Word) -> None:
    b.call(_libc(b, "sem_post"), semaphore)


def start_thread(b: Builder, body: Body, argument: Word) -> Word:
    """Start a thread that runs until the process ends, and say whether that worked.

    It inherits a mask that blocks every signal, so signals go to threads that can act on them.
    """
    everything, previous, thread = b.stack(_SIGNAL_SET_WORDS), b.stack(_SIGNAL_SET_WORDS), b.stack(1)
    b.call(_libc(b, "sigfillset"), everything)
    b.call(_libc(b, "pthread_sigmask"), signal.SIG_SETMASK, everything, previous)
    started = b.call(_libc(b, "pthread_create"), thread, 0, b.address(body), argument).as_int().equals(0)
    b.call(_libc(b, "pthread_sigmask"), signal.SIG_SETMASK, previous, 0)
    with b.when(started):
        name = b.stack(2)
        for offset in (0, WORD):
            name[offset] = int.from_bytes(_THREAD_NAME[offset : offset + WORD], "little")
        b.call(_libc(b, "pthread_setname_np"), thread[0], name)
    return started
