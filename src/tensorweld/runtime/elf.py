"""Reads the symbol table of a 64-bit ELF object of any architecture."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from tensorweld.errors import InternalError

_MAGIC = b"\x7fELF\x02"
_SYMBOL_TABLE = 2  # SHT_SYMTAB
_UNDEFINED = 0  # SHN_UNDEF


class _Section(NamedTuple):
    kind: int
    offset: int
    size: int
    link: int  # For a symbol table, the section that holds its names.


def undefined_symbols(object_code: bytes) -> list[str]:
    """The names that the object uses but does not define, sorted."""
    if not object_code.startswith(_MAGIC):
        raise InternalError("the object code is not a 64-bit ELF file")
    try:
        return sorted(name for name, section in _symbols(object_code) if name and section == _UNDEFINED)
    except (struct.error, IndexError, ValueError) as error:
        raise InternalError(f"the object code is damaged: {error}") from error


def _symbols(code: bytes) -> Iterator[tuple[str, int]]:
    """Each symbol's name, with the number of the section that defines it."""
    order = "<" if code[5] == 1 else ">"
    start, stride, count = struct.unpack_from(order + "40xQ10xHH", code)
    header = struct.Struct(order + "4xI16xQQI20x")
    sections = [_Section(*header.unpack_from(code, start + index * stride)) for index in range(count)]
    for table in (section for section in sections if section.kind == _SYMBOL_TABLE):
        names = sections[table.link].offset
        entries = code[table.offset : table.offset + table.size]
        for name, section in struct.iter_unpack(order + "I2xH16x", entries):
            yield code[names + name : code.index(0, names + name)].decode(), section
