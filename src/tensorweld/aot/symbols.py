"""Finds what an object needs from outside. LLVM turns some instructions into library calls, silently."""

import re
import struct
from collections.abc import Iterator
from mmap import mmap

from tensorweld.errors import InternalError
from tensorweld.target.cpu import Target

_SYMBOLS, _DYNAMIC_SYMBOLS = 2, 11  # Kinds of ELF section.
_ALLOWED = re.compile(
    r"mem(cpy|move|set)"
    r"|__aeabi_\w+|__[a-z]+[sdt][if]\d?"  # The C compiler's helpers, such as __divdi3.
    r"|(__)?bzero"  # What memset becomes on Apple's systems.
    r"|_GLOBAL_OFFSET_TABLE_|__stack_pointer|__indirect_function_table|__linear_memory"  # The linker's own.
)


def check_undefined(code: bytes, target: Target) -> None:
    read = {"elf": _elf, "macho": _mach_o, "wasm": _wasm}[target.object_format]
    if calls := sorted(name for name in read(code) if not _ALLOWED.fullmatch(name)):
        raise InternalError(f"the compiled code calls library functions: {', '.join(calls)}")


def exported(library: mmap) -> list[str]:
    """What a shared ELF library defines. One that cannot be read has a single nameless symbol."""
    try:
        return [name for name, is_defined in _elf_symbols(library, _DYNAMIC_SYMBOLS) if is_defined]
    except (struct.error, IndexError, ValueError):
        return [""]


def _string(code: bytes | mmap, start: int) -> str:
    return code[start : code.find(b"\0", start)].decode()


def _elf(code: bytes) -> Iterator[str]:
    return (name for name, is_defined in _elf_symbols(code, _SYMBOLS) if not is_defined)


def _elf_symbols(code: bytes | mmap, table: int) -> Iterator[tuple[str, bool]]:
    is_wide = code[4] == 2
    start, stride, count = struct.unpack_from("<40xQ10xHH" if is_wide else "<32xI10xHH", code)
    fields = "<4xI16xQQI" if is_wide else "<4xI8xIII"
    sections = [struct.unpack_from(fields, code, start + index * stride) for index in range(count)]
    for kind, offset, size, names in sections:
        if kind == table:
            symbols = struct.iter_unpack("<I2xH16x" if is_wide else "<I10xH", code[offset : offset + size])
            yield from ((_string(code, sections[names][1] + name), at != 0) for name, at in symbols if name)


def _mach_o(code: bytes) -> Iterator[str]:
    position, symbol_table, undefined_external = 32, 2, 1
    for _ in range(struct.unpack_from("<16xI", code)[0]):
        command, size = struct.unpack_from("<II", code, position)
        if command == symbol_table:
            offset, count, names = struct.unpack_from("<8xIII", code, position)
            for name, kind in struct.iter_unpack("<IB11x", code[offset : offset + 16 * count]):
                if kind == undefined_external:
                    yield _string(code, names + name).removeprefix("_")
        position += size


def _wasm(code: bytes) -> Iterator[str]:
    """The imports."""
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
