"""Every call that native code makes into the operating system. This is Linux on x86-64 and AArch64."""

import ctypes
import mmap
import signal
import time
from typing import Final

from tensorweld.runtime.builder import WORD, Body, Builder, Word

SEMAPHORE_BYTES: Final = 32
_SIGNAL_SET_WORDS = 16
_THREAD_NAME = "tensorweld"
_GETTID = {"x86_64": 186, "aarch64": 178}  # Older C libraries have no function for this system call.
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


def process(b: Builder) -> Word:
    return b.call(_libc(b, "getpid")).as_int()


def is_main_thread(b: Builder) -> Word:
    return b.call(_libc(b, "syscall"), _GETTID[b.module.architecture]).equals(process(b))


def yield_processor(b: Builder) -> None:
    b.call(_libc(b, "sched_yield"))


def allocate(b: Builder, nbytes: Word) -> Word:
    return b.call(_libc(b, "malloc"), nbytes)


def free(b: Builder, address: Word) -> None:
    b.call(_libc(b, "free"), address)


def prefer_huge_pages(b: Builder, address: Word, nbytes: Word) -> None:
    start = address & -mmap.PAGESIZE
    b.call(_libc(b, "madvise"), start, address + nbytes - start, mmap.MADV_HUGEPAGE)


def create_semaphore(b: Builder, semaphore: Word) -> None:
    b.call(_libc(b, "sem_init"), semaphore, 0, 0)


def wait_semaphore(b: Builder, semaphore: Word) -> None:
    """Sleep until a post. A signal may end the sleep early."""
    b.call(_libc(b, "sem_wait"), semaphore)


def wait_semaphore_briefly(b: Builder, semaphore: Word, nanoseconds: int) -> None:
    timespec = b.stack(2)
    b.call(_libc(b, "clock_gettime"), time.CLOCK_REALTIME, timespec)
    later = timespec[WORD] + nanoseconds
    seconds = later // 1_000_000_000
    timespec[0], timespec[WORD] = timespec[0] + seconds, later - seconds * 1_000_000_000
    b.call(_libc(b, "sem_timedwait"), semaphore, timespec)


def post_semaphore(b: Builder, semaphore: Word) -> None:
    b.call(_libc(b, "sem_post"), semaphore)


def start_thread(b: Builder, body: Body, argument: Word, cpus: Word, cpus_bytes: Word) -> Word:
    """Start a thread that runs until the process ends, on the CPUs in a mask, and say whether that worked.

    It inherits a mask that blocks every signal, so signals go to threads that can act on them.
    """
    everything, previous, thread = b.stack(_SIGNAL_SET_WORDS), b.stack(_SIGNAL_SET_WORDS), b.stack(1)
    b.call(_libc(b, "sigfillset"), everything)
    b.call(_libc(b, "pthread_sigmask"), signal.SIG_SETMASK, everything, previous)
    started = b.call(_libc(b, "pthread_create"), thread, 0, b.address(body), argument).as_int().equals(0)
    b.call(_libc(b, "pthread_sigmask"), signal.SIG_SETMASK, previous, 0)
    with b.when(started):
        b.call(_libc(b, "pthread_setname_np"), thread[0], b.text(_THREAD_NAME))
        b.call(_libc(b, "pthread_setaffinity_np"), thread[0], cpus_bytes, cpus)
    return started
