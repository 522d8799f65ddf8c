"""Compiles a module in parts, on other threads, while Python is still writing the rest of it.

Each large kernel is defined in one part, and declared in those that call it. Small functions and tables stay
private, and are copied to the parts that use them. The parts depend only on the module, not on any timing.
"""

import bisect
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Final

from tensorweld.backends.cpu.llvm.objects import object_code
from tensorweld.backends.cpu.llvm.render import ENTRY, module_text
from tensorweld.backends.cpu.llvm.writer import ModuleWriter
from tensorweld.runtime.os.machine import usable_cpus
from tensorweld.target import Target

# In characters. LLVM takes about a millisecond over 1,500, and as long again to start on a part.
_LEAST_PART: Final = 8000
_LEAST_MOVED: Final = 2000
_GROWTH: Final = 24  # A part is at least this fraction of all before it, so a huge program has few.
_SWITCH_SECONDS: Final = 2e-4
_KERNEL: Final = re.compile(r"define internal (void @\w+\([^)]*\)) noinline")
_NAME: Final = re.compile(r"@\w+")


class Parts(ModuleWriter):
    """Leaving its `with` block waits for the threads."""

    def __init__(self, target: Target, threads: int) -> None:
        super().__init__(target)
        self._splits = threads > 1 and target.architecture == "x86_64"
        self._jobs = _Jobs(threads - 1)
        self._objects: list[bytes] = []
        self._moved: dict[str, str] = {}  # The declaration of each kernel that has its part.
        self._pending: list[str] = []
        self._pending_size = self._moved_size = 0

    def __enter__(self) -> "Parts":
        return self

    def __exit__(self, *exception: object) -> None:
        self._jobs.abandon()

    def add(self, name: str, text: str) -> None:
        super().add(name, text)
        if self._splits and len(text) >= _LEAST_MOVED and _KERNEL.match(text):
            self._pending.append(name)
            self._pending_size += len(text)
            if self._pending_size >= max(_LEAST_PART, self._moved_size // _GROWTH):
                self._hand_over()
                self._jobs.hire()

    def objects(self, chores: Sequence[Callable[[], object]] = ()) -> tuple[bytes, ...]:
        """They make the program when they are loaded together. This thread does the `chores` meanwhile."""
        self._pending = [f"@{ENTRY}"]
        self._hand_over()
        self._jobs.finish(chores)
        return tuple(self._objects)

    def _hand_over(self) -> None:
        number, text = len(self._objects), self._part(self._pending)

        def emit() -> None:
            self._objects[number] = object_code(text, self.target)

        self._objects.append(b"")
        self._jobs.add(len(text), emit)
        for name in self._pending:
            self._moved[name] = (
                f"declare {kernel[1]} #0" if (kernel := _KERNEL.match(self.texts[name])) else ""
            )
        self._moved_size += self._pending_size
        self._pending, self._pending_size = [], 0

    def _part(self, names: Sequence[str]) -> str:
        texts = {name: self.texts[name].replace("define internal ", "define ", 1) for name in names}
        unread = list(texts.values())
        while unread:
            for name in _NAME.findall(unread.pop()):
                if name in self.texts and name not in texts:
                    texts[name] = self._moved.get(name) or self.texts[name]
                    unread.append(texts[name])
        return module_text(self, texts.values())


class _Jobs:
    """Threads that take the longest job that is waiting, and end when there is none.

    `concurrent.futures` would do, but its hooks go wrong if it is first imported while another thread forks.
    """

    def __init__(self, most_threads: int) -> None:
        self._waiting: list[tuple[int, Callable[[], object]]] = []
        self._most_threads = most_threads
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._errors: list[BaseException] = []
        self._interval: float | None = None

    def add(self, length: int, job: Callable[[], object]) -> None:
        with self._lock:
            bisect.insort(self._waiting, (length, job), key=lambda entry: entry[0])

    def hire(self) -> None:
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        if len(self._threads) >= self._most_threads:
            return
        # A thread needs the GIL between LLVM's steps, and would usually wait 5 ms for it each time.
        if (interval := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:
            self._interval = interval
            sys.setswitchinterval(_SWITCH_SECONDS)
        thread = threading.Thread(target=self._help, args=(usable_cpus(),))
        try:
            thread.start()
        except RuntimeError:  # The system has no more threads, so the caller does the work.
            return
        self._threads.append(thread)

    def finish(self, chores: Sequence[Callable[[], object]]) -> None:
        for _ in range(len(self._waiting) - (not chores)):
            self.hire()
        for chore in chores:
            chore()
        self._work()
        self.abandon()
        if self._errors:
            raise self._errors[0]

    def abandon(self) -> None:
        with self._lock:
            self._waiting.clear()
        if self._interval:
            sys.setswitchinterval(self._interval)
            self._interval = None
        for thread in self._threads:
            thread.join()

    def _help(self, cpus: set[int]) -> None:
        try:
            if cpus != os.sched_getaffinity(0):
                os.sched_setaffinity(0, cpus)
            self._work()
        except BaseException as error:
            self._errors.append(error)

    def _work(self) -> None:
        while job := self._take():
            job()

    def _take(self) -> Callable[[], object] | None:
        with self._lock:
            return self._waiting.pop()[1] if self._waiting else None
