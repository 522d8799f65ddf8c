"""Checks cases in a child process, so that a crash or a hang is a verdict like any other."""

import faulthandler
import multiprocessing
import signal

from fuzz.check import Verdict, check
from fuzz.on_gpu import uses_a_driver

_PATIENCE_SECONDS = 240  # The reference takes minutes over a scatter in a loop with many collisions.


class Worker:
    """The child is forked, so it has whatever a test has patched by the time of the first check."""

    def __init__(self, backend="cpu"):
        self._backend = backend
        self._child = self._pipe = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stop()

    def check(self, case):
        if self._child is None:
            self._start()
        self._pipe.send(case)
        if not self._pipe.poll(_PATIENCE_SECONDS):
            self._stop()
            return Verdict("timeout")
        try:
            return self._pipe.recv()
        except EOFError:
            self._child.join()
            status = self._child.exitcode
            self._stop()
            return Verdict(f"crash {signal.Signals(-status).name if status < 0 else status}")

    def _start(self):
        # A GPU's driver does not survive a fork.
        context = multiprocessing.get_context("spawn" if uses_a_driver(self._backend) else "fork")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs, self._pipe, self._backend), daemon=True)
        self._child.start()
        theirs.close()

    def _stop(self):
        if self._child is not None:
            self._child.kill()
            self._child.join()
            self._pipe.close()
            self._child = None


def _serve(pipe, parents_end, backend):
    parents_end.close()  # Otherwise the child would outlive a parent that is killed.
    faulthandler.disable()
    while True:
        pipe.send(check(pipe.recv(), backend))
