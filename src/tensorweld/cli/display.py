"""Writes to the terminal: results on stdout, and everything else on stderr."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Final

from rich.console import Console
from rich.text import Text

from tensorweld.explain.findings import aligned, printable

QUIET_SECONDS: Final = 2.0  # Where there is no spinner, shorter work passes in silence.


def _console(*, stderr: bool) -> Console:
    """Names and paths come from the user, so nothing is read as markup, or broken across lines."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def _printable(text: str) -> str:
    """A name in a file must not be able to send commands to the terminal."""
    return "\n".join(map(printable, text.split("\n")))


def say(text: str, style: str = "") -> None:
    _console(stderr=False).print(Text(_printable(text), style))


def note(text: str) -> None:
    _console(stderr=True).print(Text(_printable(text), "dim"))


def warning(text: str) -> None:
    _console(stderr=True).print(Text.assemble(("warning: ", "bold yellow"), _printable(text)))


def error(text: str) -> None:
    _console(stderr=True).print(Text.assemble(("error: ", "bold red"), _printable(text)))


def table(rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns, one line a row whatever the terminal's width, so that scripts can read them."""
    for line in aligned(rows):
        say(line)


def duration(seconds: float) -> str:
    for unit, size in ("s", 1.0), ("ms", 1e-3):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.2f} us"


def progress() -> AbstractContextManager[Callable[[str], None]]:
    """Gives a function to tell each stage as it begins."""
    console = _console(stderr=True)
    return _spinner(console) if console.is_interactive else _log()


@contextmanager
def _spinner(console: Console) -> Iterator[Callable[[str], None]]:
    with console.status(Text("starting")) as status:
        yield lambda stage: status.update(Text(_printable(stage)))


@contextmanager
def _log() -> Iterator[Callable[[str], None]]:
    """Once the work has turned out to be long, prints the current stage and each later one."""
    start, current, is_long = time.monotonic(), "starting", threading.Event()

    def report() -> None:
        is_long.set()
        note(f"{current} (after {time.monotonic() - start:.0f} s)")

    def begin(stage: str) -> None:
        nonlocal current
        current = stage
        if is_long.is_set():
            report()

    timer = threading.Timer(QUIET_SECONDS, report)
    timer.daemon = True
    timer.start()
    try:
        yield begin
    finally:
        timer.cancel()
        timer.join()
