"""Leaves a child of `fork` able to compile, whatever the parent's other threads were doing.

The child has none of those threads. So a lock that one held would stay held, and a module that one was
importing would stay half made. The package imports this first, to cover the rest of its own import.
"""

import _imp
import functools
import logging
import opcode
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FrameType
from typing import Final

_PACKAGE: Final = __name__.partition(".")[0]
_LOCKING_FUNCTIONS: Final = "_find_and_load", "_lock_unlock_module"  # Those of importlib that lock a module.
_MATMUL: Final = bytes([opcode.opmap["BINARY_OP"], 4])  # The instruction for `@`.
_PAUSE_SECONDS: Final = 0.001
_PATIENCE_SECONDS: Final = 60.0  # The import might be waiting for the very thread that is forking.

_locks: list[AbstractContextManager[object]] = []
_forking = threading.local()


class ProcessLock:
    """Each process has its own: a fork may copy one that a thread it leaves behind is holding."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def own(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())


def hold_while_forking(lock: AbstractContextManager[object]) -> None:
    """A fork takes the locks from the last to the first, and so must any thread that takes several."""
    _locks.append(lock)


def reset_in_child(reset: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=reset)


def _before_fork() -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        with ExitStack() as held:
            count = len(_locks)
            for lock in *reversed(_locks[:count]), _logging_locked():
                held.enter_context(lock)
            _imp.acquire_lock()  # No import can start while this is held.
            held.callback(_imp.release_lock)
            if (count == len(_locks) and not _others_are_busy()) or time.monotonic() > deadline:
                _forking.held = held.pop_all()
                return
        time.sleep(_PAUSE_SECONDS)


@contextmanager
def _logging_locked() -> Iterator[None]:
    """Imports need this lock, and a thread that has it may import.

    So it must be taken after they end and before they are stopped. Logging's own hook, which takes it too,
    runs after ours because logging was imported first.
    """
    lock, parent = vars(logging)["_lock"], os.getpid()
    lock.acquire()
    try:
        yield
    finally:
        if os.getpid() == parent:  # In the child, logging has reset it.
            lock.release()


def _others_are_busy() -> bool:
    own = threading.get_ident()
    frames = [frame for thread, frame in sys._current_frames().items() if thread != own]
    return any(_is_importing(frame) or _is_multiplying(frame) for frame in frames)


def _is_multiplying(frame: FrameType) -> bool:
    """Whether a thread is folding a product for us. OpenBLAS hangs if the process forks during one."""
    if frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2] != _MATMUL:
        return False
    return any(_is_ours(each.f_globals.get("__name__")) for each in _outwards(frame))


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_importing(innermost: FrameType) -> bool:
    """Whether a thread is importing one of our modules, or any module for our code."""
    in_import = False
    for frame in _outwards(innermost):
        name = frame.f_globals.get("__name__") if in_import else None
        if frame.f_code.co_name in _LOCKING_FUNCTIONS:
            in_import, name = True, frame.f_locals.get("name")
        if _is_ours(name):
            return True
    return False


def _is_ours(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == _PACKAGE


def _after_fork() -> None:
    vars(_forking).pop("held", ExitStack()).close()


def _unlock_cached_properties() -> None:
    modules = [module for name, module in list(sys.modules.items()) if module and _is_ours(name)]
    for kind in {x for module in modules for x in vars(module).values() if issubclass(type(x), type)}:
        for member in vars(kind).values():
            if type(member) is functools.cached_property:
                vars(member)["lock"] = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
if sys.version_info < (3, 12):  # Until then, each has one lock for all instances.
    reset_in_child(_unlock_cached_properties)
