"""Compiles a module in parts, on other threads, while Python is still writing the rest of it.

Each large kernel is defined in one part, and declared in those that call it. Small functions and tables stay
private, and are copied to the parts that use them. The parts do not depend on any timing.
"""

import bisect
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final

from tensorweld.backends.cpu.llvm.objects import object_code
from tensorweld.backends.cpu.llvm.render import ENTRY, module_text
from tensorweld.backends.cpu.llvm.writer import ModuleWriter
from tensorweld.runtime.os.machine import usable_cpus
from tensorweld.target import Target

# In lines of LLVM IR. Starting on a part takes LLVM as long as 150 do.
_LEAST_MOVED: Final = 50
_WORTH_A_THREAD: Final = 150
_LEAST_PART: Final = 300
_GROWTH: Final = 3  # An early part is at least this fraction of all before it, so a large program has few,
_ENOUGH: Final = 8000  # but it need not be longer than this.
_SWITCH_SECONDS: Final = 2e-4
_KERNEL: Final = re.compile(r"define internal (void @\w+\([^)]*\)) noinline")
_NAME: Final = re.compile(r"@\w+")


class Parts(ModuleWriter):
    """Leaving its `with` block waits for the threads."""

    def __init__(self, target: Target, threads: int) -> None:
        super().__init__(target)
        self._threads = threads if target.architecture == "x86_64" else 1
        self._jobs = _Jobs(threads - 1)
        self._objects: list[bytes] = []
        self._declared: dict[str, str] = {}  # The kernels that have their parts.
        self._pending: dict[str, int] = {}  # Those that may get one, and their lines.
        self._lines = self._moved_lines = 0

    def __enter__(self) -> "Parts":
        return self

    def __exit__(self, *exception: object) -> None:
        self._jobs.abandon()

    def add(self, name: str, text: str) -> None:
        super().add(name, text)
        self._lines += (lines := text.count("\n"))
        if self._threads > 1 and lines >= _LEAST_MOVED and _KERNEL.match(text):
            self._pending[name] = lines

    def expect_more(self) -> None:
        if sum(self._pending.values()) >= min(max(_LEAST_PART, self._moved_lines // _GROWTH), _ENOUGH):
            self._hand_over([list(self._pending)])
        self._jobs.hire()

    def also(self, chore: Callable[[], object], is_long: bool = True) -> None:
        """Adds work that any thread can do while others are in LLVM."""
        self._jobs.add(_WORTH_A_THREAD if is_long else self._lines // 8, chore)

    def objects(self, first: Callable[[], object] | None = None) -> tuple[bytes, ...]:
        """They make the program when they are loaded together. This thread starts on `first`, if given."""
        lines = self._lines - self._moved_lines
        count = max(1, min(self._threads, lines // _LEAST_PART))
        groups: list[list[str]] = [[f"@{ENTRY}"], *([] for _ in range(count - 1))]
        loads = [lines - sum(self._pending.values())] + [0] * (count - 1)
        for name in sorted(self._pending, key=self._pending.__getitem__, reverse=True):
            lightest = loads.index(min(loads))
            groups[lightest].append(name)
            loads[lightest] += self._pending[name]
        self._hand_over([group for group in groups if group])
        self._jobs.finish(first)
        return tuple(self._objects)

    def _hand_over(self, groups: Sequence[Sequence[str]]) -> None:
        """Makes a part of each group. Between them they have all the pending kernels."""
        for name in self._pending:
            self._declared[name] = _KERNEL.sub(r"declare \1 #0\n", self.texts[name], 1).partition("\n")[0]
        self._moved_lines += sum(self._pending.values())
        self._pending = {}
        for text in map(self._part, groups):
            self._objects.append(b"")
            self._jobs.add(text.count("\n"), partial(self._emit, len(self._objects) - 1, text))

    def _emit(self, number: int, text: str) -> None:
        self._objects[number] = object_code(text, self.target)

    def _part(self, names: Sequence[str]) -> str:
        texts = {name: self.texts[name].replace("define internal ", "define ", 1) for name in names}
        unread = list(texts.values())
        while unread:
            for name in _NAME.findall(unread.pop()):
                if name in self.texts and name not in texts:
                    texts[name] = self._declared.get(name) or self.texts[name]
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
        if not self._waiting:
            return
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

    def finish(self, first: Callable[[], object] | None) -> None:
        first = first or self._take()  # LLVM is quicker on this thread, whose memory it has used before.
        for _ in range(sum(length >= _WORTH_A_THREAD for length, _ in list(self._waiting))):
            self.hire()
        if first:
            first()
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
