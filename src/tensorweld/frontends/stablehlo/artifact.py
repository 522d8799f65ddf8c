"""Finds the program in a serialized `jax.export` artifact, which is a FlatBuffers table.

Only two fields are read, so neither JAX nor the classes in the function's signature are needed.
"""

import struct
from dataclasses import dataclass

from tensorweld.frontends.stablehlo.bytecode import MAGIC

# Where the table's index holds the offsets of `platforms` and `mlir_module_serialized`.
_PLATFORMS_SLOT = 22
_MODULE_SLOT = 30
_PREFERRED_PLATFORMS = (b"cpu", b"tpu")  # The custom calls of these two are supported.


@dataclass(frozen=True, slots=True)
class Artifact:
    bytecode: bytes
    platform: int  # Which of the platforms that it was exported for to use.


def read_artifact(data: bytes) -> Artifact | None:
    """None if `data` is not an artifact."""
    try:
        bytecode = _bytes(data, _field(data, _MODULE_SLOT))
        if not bytecode.startswith(MAGIC):
            return None
        start = _field(data, _PLATFORMS_SLOT)
        entries = range(start + 4, start + 4 + 4 * min(_read(data, "I", start), 64), 4)
        platforms = [_bytes(data, _follow(data, entry)) for entry in entries]
    except struct.error:
        return None
    return Artifact(bytecode, next((platforms.index(p) for p in _PREFERRED_PLATFORMS if p in platforms), 0))


def _read(data: bytes, format: str, offset: int) -> int:
    return int(struct.unpack_from(f"<{format}", data, offset)[0])


def _follow(data: bytes, offset: int) -> int:
    return offset + _read(data, "I", offset)


def _field(data: bytes, slot: int) -> int:
    table = _follow(data, 0)
    index = table - _read(data, "i", table)
    return _follow(data, table + _read(data, "H", index + slot))


def _bytes(data: bytes, offset: int) -> bytes:
    return data[offset + 4 : offset + 4 + _read(data, "I", offset)]
