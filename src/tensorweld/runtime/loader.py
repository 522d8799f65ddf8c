"""Loads object code into this process."""

import functools
import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import llvmlite.binding as llvm

from tensorweld.errors import InternalError
from tensorweld.runtime.os.forks import hold_while_forking
from tensorweld.target import Target

# The little that the loader needs to know about 64-bit ELF objects, of any architecture.

_MAGIC = b"\x7fELF\x02"
_SYMBOL_TABLE = 2  # SHT_SYMTAB
_UNDEFINED = 0  # SHN_UNDEF
_WRITABLE_DATA = 3  # SHF_WRITE | SHF_ALLOC


class _Section(NamedTuple):
    header: int  # Where in the file these fields are.
    name: int
    kind: int
    offset: int
    size: int
    link: int  # For a symbol table, the section that holds its names.


def undefined_symbols(object_code: bytes) -> list[str]:
    """The names that the object uses but does not define, sorted."""
    return _names(object_code, defined=False)


def defined_symbols(object_code: bytes) -> list[str]:
    return _names(object_code, defined=True)


def _names(code: bytes, defined: bool) -> list[str]:
    if not code.startswith(_MAGIC):
        raise InternalError("the object code is not a 64-bit ELF file")
    try:
        return sorted(name for name, section in _symbols(code) if name and (section != _UNDEFINED) == defined)
    except (struct.error, IndexError, ValueError) as error:
        raise InternalError(f"the object code is damaged: {error}") from error


def mark_writable(code: bytes, name: str) -> bytes:
    """The object with the section of this name marked as writable data."""
    order, sections, marked = _byte_order(code), _sections(code), bytearray(code)
    names = sections[struct.unpack_from(order + "62xH", code)[0]]
    for section in sections:
        if _string(code, names, section.name) == name:
            struct.pack_into(order + "Q", marked, section.header + 8, _WRITABLE_DATA)
    return bytes(marked)


def _byte_order(code: bytes) -> str:
    return "<" if code[5] == 1 else ">"


def _sections(code: bytes) -> list[_Section]:
    start, stride, count = struct.unpack_from(_byte_order(code) + "40xQ10xHH", code)
    fields = struct.Struct(_byte_order(code) + "II16xQQI20x")
    return [
        _Section(at, *fields.unpack_from(code, at)) for at in range(start, start + count * stride, stride)
    ]


def _symbols(code: bytes) -> Iterator[tuple[str, int]]:
    """Each symbol's name, with the number of the section that defines it."""
    sections = _sections(code)
    for table in (section for section in sections if section.kind == _SYMBOL_TABLE):
        entries = code[table.offset : table.offset + table.size]
        for name, section in struct.iter_unpack(_byte_order(code) + "I2xH16x", entries):
            yield _string(code, sections[table.link], name), section


def _string(code: bytes, table: _Section, offset: int) -> str:
    start = table.offset + offset
    return code[start : code.index(0, start)].decode()


# Starts LLVM, in a way that is safe across threads and `fork`.

T = TypeVar("T")

# llvmlite takes this re-entrant lock around every call into LLVM. A child forked while another thread
# held it could never compile or free code, so forking waits for it.
_LOCK = llvm.ffi.lib._lock
hold_while_forking(_LOCK)


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, but threads that race for the first call do not each run `make`."""
    made: list[T] = []

    @functools.wraps(make)
    def get() -> T:
        if not made:
            with _LOCK:
                if not made:
                    made.append(make())
        return made[0]

    return get


@once
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def target_machine(target: Target, opt: int = 2) -> llvm.TargetMachine:
    """A new machine that emits objects for `target`. Those for this processor suit `load_object`."""
    relocation = "pic" if target.has_system else "static"
    return _machine(target.triple, target.cpu, target.features, opt, relocation, target.abi)


def baseline_machine(triple: str, opt: int) -> llvm.TargetMachine:
    """A new machine that emits objects which run on every processor of an architecture."""
    return _machine(triple, "", "", opt)


def _machine(
    triple: str, cpu: str, features: str, opt: int, relocation: str = "pic", abi: str = ""
) -> llvm.TargetMachine:
    _initialize()
    # The JIT's default is the large code model, which spends a register on every constant's address.
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=opt, reloc=relocation, codemodel="small", abiname=abi
    )


__all__ = ["ALLOWED_SYMBOLS", "LoadedCode", "load_object", "undefined_symbols"]

ALLOWED_SYMBOLS = frozenset({"memcpy", "memmove", "memset"})


class LoadedCode:
    """Executable code. It has a JIT engine to itself, so its memory is freed when this is dropped."""

    def __init__(self, engine: llvm.ExecutionEngine) -> None:
        self._engine = engine

    def address(self, symbol: str) -> int:
        address: int = self._engine.get_function_address(symbol)
        if not address:
            raise InternalError(f"the compiled code does not define {symbol!r}")
        return address


def load_object(*objects: bytes) -> LoadedCode:
    """Link objects that a `target_machine` for this processor emitted."""
    # LLVM turns some instructions into library calls, and an unresolved one would end the process.
    wanted = {name for code in objects for name in undefined_symbols(code)} - ALLOWED_SYMBOLS
    if wanted and (calls := wanted - {name for code in objects for name in defined_symbols(code)}):
        raise InternalError(f"the compiled code calls library functions: {', '.join(sorted(calls))}")
    machine = baseline_machine(llvm.get_process_triple(), opt=0)
    # llvmlite's own memory manager maps all sections together, which the small code model relies on.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    # It aborts if it has reserved too little, and LLVM forgets to count the table behind calls to
    # memcpy. Passing off an empty section as data reserves a writable page, where that table fits.
    for code in objects:
        engine.add_object_file(llvm.ObjectFileRef.from_data(mark_writable(code, ".note.GNU-stack")))
    engine.finalize_object()
    return LoadedCode(engine)
