"""Turns MLIR bytecode into text with jaxlib, whose reader runs in a process of its own.

That reader is native code that trusts its input, and a damaged file can crash it.
"""

import importlib.util
import subprocess
import sys
from pathlib import Path

from tensorweld.errors import ParseError, UnsupportedError

MAGIC = b"ML\xefR"
_SECONDS = 60  # And a second more for each megabyte.


def bytecode_text(data: bytes, file: str) -> str:
    if importlib.util.find_spec("jaxlib") is None:
        raise UnsupportedError(
            f"{file} holds MLIR bytecode, which is read through jaxlib",
            fix="run `pip install jaxlib`, or save the program as text",
        )
    command = [sys.executable, "-P", str(Path(__file__).with_name("bytecode_reader.py"))]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=_SECONDS + len(data) / 1e6)
    except subprocess.TimeoutExpired:
        raise _unreadable(file, "it did not finish") from None
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        raise _unreadable(file, lines[-1][:300] if done.returncode == 1 and lines else "it crashed")
    return done.stdout.decode(errors="replace")


def _unreadable(file: str, reason: str) -> ParseError:
    return ParseError(
        f"jaxlib cannot read the bytecode in {file}: {reason}",
        fix="check that the file is complete, and that jaxlib is as new as the program that wrote it",
    )
