"""Loads native code, and tells it the addresses that differ from one process to the next."""

import ctypes
from collections.abc import Callable, Mapping

import llvmlite.binding as llvm

from tensorweld.runtime.loader import LoadedCode, defined_symbols, load_object
from tensorweld.runtime.native import cpython
from tensorweld.runtime.native.builder import EXTERNAL, Body, emit_object, keep_forever
from tensorweld.runtime.os import calls

_FINDERS: Mapping[str, Callable[[str], int]] = {"python": cpython.address_of, "system": calls.address_of}


def link(object_code: bytes, **finders: Callable[[str], int]) -> LoadedCode:
    """Fills in each `Builder.external(home, name)` with what the finder called `home` gives for `name`."""
    code, known = load_object(object_code), {**_FINDERS, **finders}
    for symbol in defined_symbols(object_code):
        if symbol.startswith(EXTERNAL):
            home, name = symbol.removeprefix(EXTERNAL).split(".")
            ctypes.c_uint64.from_address(code.address(symbol)).value = known[home](name)
    return code


class Permanent:
    """Functions that stay loaded: threads may be in them as the process ends."""

    def __init__(self, *bodies: Body, **finders: Callable[[str], int]) -> None:
        self.name = bodies[0].__name__
        self.object_code: bytes | None = None  # It may be set to what another process emitted.
        self._bodies = bodies
        self._finders = finders

    def emit(self) -> bytes:
        if self.object_code is None:
            self.object_code = emit_object(llvm.get_process_triple(), *self._bodies)
        return self.object_code

    def load(self) -> list[int]:
        """The functions' addresses."""
        code = link(self.emit(), **self._finders)
        keep_forever(code)
        return [code.address(body.__name__) for body in self._bodies]
