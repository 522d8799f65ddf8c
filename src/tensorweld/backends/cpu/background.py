"""Runs a part of a compilation on another thread. LLVM does not hold the GIL.

`concurrent.futures` would do, but its hooks go wrong if it is first imported while another thread forks.
"""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from tensorweld.runtime.threads import usable_cpus

T = TypeVar("T")


class Background(Generic[T]):
    """Leaving the `with` block waits for the work."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._thread = threading.Thread(target=self._run, args=(work, usable_cpus()))
        self._outcome: tuple[T] | BaseException

    def __enter__(self) -> "Background[T]":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.join()

    def _run(self, work: Callable[[], T], cpus: set[int]) -> None:
        try:
            if cpus != os.sched_getaffinity(0):
                os.sched_setaffinity(0, cpus)
            self._outcome = (work(),)
        except BaseException as error:
            self._outcome = error

    def result(self) -> T:
        self._thread.join()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome[0]
