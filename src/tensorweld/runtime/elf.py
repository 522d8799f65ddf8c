"""The little that the loader needs to know about 64-bit ELF objects, of any architecture."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from tensorweld.errors import InternalError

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
