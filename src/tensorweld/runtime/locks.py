"""A lock that survives a fork."""

import os
import threading


class ProcessLock:
    """Each process has its own: a fork may copy one that a thread it leaves behind is holding."""

    def __init__(self) -> None:
        self._locks: dict[int, threading.RLock] = {}

    def own(self) -> threading.RLock:
        return self._locks.setdefault(os.getpid(), threading.RLock())
