"""Reads the names that an object file defines and needs: little-endian ELF, Mach-O and WebAssembly.

LLVM turns some instructions into library calls without saying so, and this is how they are found.
"""

import struct
from collections.abc import Iterator
from mmap import mmap
from typing import Final

from tensorweld.errors import InternalError

ELF: Final = b"\x7fELF"  # How each kind of file starts.
MACH_O: Final = b"\xcf\xfa\xed\xfe"
WASM: Final = b"\0asm"

_SYMBOLS, _DYNAMIC_SYMBOLS = 2, 11  # Kinds of ELF section.
_DAMAGED = struct.error, IndexError, ValueError


def undefined_symbols(code: bytes) -> list[str]:
    """The names that the object uses but does not define, sorted."""
    readers = {ELF: _elf_imports, MACH_O: _mach_o_imports, WASM: _wasm_imports}
    if code[:4] not in readers:
        raise InternalError("the object code is not an ELF, Mach-O or WebAssembly file")
    try:
        return sorted(readers[code[:4]](code))
    except _DAMAGED as error:
        raise InternalError(f"the object code is damaged: {error}") from error


def defined_symbols(code: bytes) -> list[str]:
    """What an ELF object offers to those that it is linked with."""
    return [name for name, is_defined in _elf_globals(code, _SYMBOLS) if is_defined]


def exported_symbols(library: mmap) -> list[str] | None:
    """What a shared ELF library defines, or None if it cannot be read."""
    try:
        return [name for name, is_defined in _elf_globals(library, _DYNAMIC_SYMBOLS) if is_defined]
    except _DAMAGED:
        return None


def _string(code: bytes | mmap, start: int) -> str:
    return code[start : code.find(b"\0", start)].decode()


def _elf_imports(code: bytes) -> Iterator[str]:
    return (name for name, is_defined in _elf_globals(code, _SYMBOLS) if not is_defined)


def _elf_globals(code: bytes | mmap, table: int) -> Iterator[tuple[str, bool]]:
    """Each symbol of a table that is not local, and whether it is defined."""
    is_wide = code[4] == 2
    start, stride, count = struct.unpack_from("<40xQ10xHH" if is_wide else "<32xI10xHH", code)
    header, symbol = ("<4xI16xQQII", "<I2xH16x") if is_wide else ("<4xI8xIIII", "<I10xH")
    sections = [struct.unpack_from(header, code, start + index * stride) for index in range(count)]
    for kind, offset, size, names, local_count in sections:
        if kind == table:
            entries = code[offset + local_count * struct.calcsize(symbol) : offset + size]
            for name, section in struct.iter_unpack(symbol, entries):
                yield _string(code, sections[names][1] + name), section != 0


def _mach_o_imports(code: bytes) -> Iterator[str]:
    position, symbol_table, undefined_external = 32, 2, 1
    for _ in range(struct.unpack_from("<16xI", code)[0]):
        command, size = struct.unpack_from("<II", code, position)
        if command == symbol_table:
            offset, count, names = struct.unpack_from("<8xIII", code, position)
            for name, kind in struct.iter_unpack("<IB11x", code[offset : offset + 16 * count]):
                if kind == undefined_external:
                    yield _string(code, names + name).removeprefix("_")
        position += size


def _wasm_imports(code: bytes) -> Iterator[str]:
    position, import_section = 8, 2

    def number() -> int:
        nonlocal position
        start = position
        while code[position] & 0x80:
            position += 1
        position += 1
        return sum((byte & 0x7F) << 7 * at for at, byte in enumerate(code[start:position]))

    def name() -> str:
        nonlocal position
        length = number()
        position += length
        return code[position - length : position].decode()

    while position < len(code):
        section, size = number(), number()
        if section != import_section:
            position += size
            continue
        for _ in range(number()):
            yield (name(), name())[1]
            kind = ("function", "table", "memory", "global")[number()]
            if kind in ("table", "global"):
                number()  # The type of its values.
            flags = number()  # Or a function's type.
            for _ in range(1 + (flags & 1) if kind in ("table", "memory") else 0):
                number()  # The least size, and perhaps the greatest.
        return
