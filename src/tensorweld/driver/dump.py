"""Writes what each stage makes of a program to numbered files in a folder."""

import itertools
import os
import re
from pathlib import Path

from tensorweld.backends.cpu.kernels.program import Code
from tensorweld.codegen.statements import print_loops
from tensorweld.errors import ArgumentError
from tensorweld.ir.graph import Graph
from tensorweld.ir.printer import print_graph
from tensorweld.runtime.os.files import write_atomically
from tensorweld.schedule.arena import Layout
from tensorweld.schedule.plan import Plan
from tensorweld.schedule.printer import print_layout, print_plan

_NAME = re.compile(r"\d+-\w+\.(mlir|txt|ll|cu|cl)")
_SOURCES = {"llvm": "ll", "cuda": "cu", "opencl": "cl"}
_MARK = "Dumped by tensorweld"


class Dump:
    """An observer for one compilation. It replaces the files of an earlier dump, and touches no others."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = itertools.count()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for path in dumped_files(folder):
                path.unlink(missing_ok=True)
        except OSError as error:
            raise self._failure(error) from None

    def __call__(self, stage: str, made: object) -> None:
        suffix, text = _printed(stage, made)
        path = self._folder / f"{next(self._numbers):02}-{stage}.{suffix}"
        try:
            if path.exists() and not _is_dumped(path):
                raise OSError(0, f"it would overwrite {path.name}, which is not from a dump")
            write_atomically(path, f"{';' if suffix == 'll' else '//'} {_MARK}: {stage}\n{text}")
        except OSError as error:
            raise self._failure(error) from None

    def _failure(self, error: OSError) -> ArgumentError:
        return ArgumentError(f"cannot dump to {self._folder}: {error.strerror}", fix="name another folder")


def dumped_files(folder: Path) -> list[Path]:
    """Those that the next dump to the folder removes."""
    return list(filter(_is_dumped, folder.glob("*")))


def _is_dumped(path: Path) -> bool:
    if not (_NAME.fullmatch(path.name) and path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return _MARK.encode() in file.read(len(_MARK) + 3)


def _printed(stage: str, made: object) -> tuple[str, str]:
    match made:
        case Graph():
            return "mlir", print_graph(made)
        case Plan():
            return "txt", print_plan(made)
        case Layout():
            return "txt", print_layout(made)
        case Code():
            return "txt", print_loops(made.body)
    return _SOURCES[stage], f"{made}\n"
