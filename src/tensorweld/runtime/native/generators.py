"""Where NumPy's random generators keep their state, so that native code can advance it in place.

NumPy documents a C interface to every bit generator, but not the layout of the state behind it. So each
layout is first compared with a sample. If it is not as expected, the interface is used instead.
"""

import ctypes
import functools
import struct
from enum import IntEnum, auto
from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np

from tensorweld.ir.types import Array
from tensorweld.runtime.builder import WORD
from tensorweld.runtime.native.records import Record

Generator: TypeAlias = np.random.Generator | np.random.RandomState
TWISTER_WORDS: Final = 624
LAYERS: Final = 256


class Engine(IntEnum):
    OTHER = auto()
    MT19937 = auto()
    PCG64 = auto()


class Stream(Record):
    """What a program is given in place of a generator."""

    ENGINE = auto()
    STATE = auto()
    INTERFACE = auto()
    SPARE = auto()  # Null for a Generator.
    NUMBER = auto()  # Its place among the generators of the call.


class Interface(Record):
    """NumPy's `bitgen_t`. Each function takes the state."""

    STATE = auto()
    NEXT_UINT64 = auto()
    NEXT_UINT32 = auto()
    NEXT_DOUBLE = auto()


class Twister(IntEnum):
    """Byte offsets in the state of MT19937, which starts with its 32-bit words."""

    POSITION = 4 * TWISTER_WORDS  # An int.


class Pcg(IntEnum):
    """Byte offsets in the state of PCG64."""

    WORDS = 0  # Points to the state and then the increment, of 128 bits each.
    HAS_HALF = 8  # An int: whether the upper half of the last 64 bits is yet to be used.
    HALF = 12


class Spare(IntEnum):
    """Byte offsets of the second Gaussian of a pair, which a RandomState keeps."""

    IS_HELD = 0  # An int.
    VALUE = 8


_pointer_in: Final = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def bits_of(generator: Any) -> Any:
    return generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator


def stream_record(generator: Generator, number: int) -> Array:
    """It is good for as long as the generator lives and has the same bit generator."""
    bits = bits_of(generator)
    offset = spare_offset() if isinstance(generator, np.random.RandomState) else None
    fields = {
        Stream.ENGINE: _engine(bits.__class__),
        Stream.STATE: _state_address(bits),
        Stream.INTERFACE: _pointer_in(bits.capsule, b"BitGenerator"),
        Stream.SPARE: 0 if offset is None else id(generator) + offset,
        Stream.NUMBER: number,
    }
    return np.array([fields[field] for field in Stream], np.int64)


def _word_at(address: int) -> int:
    return ctypes.c_size_t.from_address(address).value


def _state_address(bits: Any) -> int:
    return _word_at(_pointer_in(bits.capsule, b"BitGenerator") + Interface.STATE)


@functools.cache
def _engine(kind: type) -> Engine:
    if kind is not np.random.MT19937 and kind is not np.random.PCG64:
        return Engine.OTHER
    bits: Any = kind(1)
    np.random.Generator(bits).integers(1 << 32, dtype=np.uint32)
    address, told = _state_address(bits), bits.state
    if kind is np.random.MT19937:
        expected = told["state"]["key"].tobytes() + struct.pack("i", told["state"]["pos"])
        return Engine.MT19937 if ctypes.string_at(address, len(expected)) == expected else Engine.OTHER
    half = struct.pack("iI", told["has_uint32"], told["uinteger"])
    words = b"".join(told["state"][name].to_bytes(16, "little") for name in ("state", "inc"))
    is_known = (
        ctypes.string_at(address + Pcg.HAS_HALF, len(half)) == half
        and ctypes.string_at(_word_at(address + Pcg.WORDS), len(words)) == words
    )
    return Engine.PCG64 if is_known else Engine.OTHER


@functools.cache
def spare_offset() -> int | None:
    """In a RandomState object. Asking it for its state at each call would cost more than most calls do."""
    sample = np.random.RandomState(1)
    sample.standard_normal()
    value = struct.pack("d", sample.get_state(legacy=False)["gauss"])
    memory = ctypes.string_at(id(sample), np.random.RandomState.__basicsize__)
    offset = memory.find(value) - Spare.VALUE
    is_found = offset > 0 and offset % WORD == 0 and memory[offset:].startswith(struct.pack("i", 1))
    return offset if is_found else None


@functools.cache
def function_for(kind: str) -> int | None:
    """The address of what a kind of native draw calls: one of NumPy's C distributions, or NumPy's `log`."""
    name = f"random_{ZIGGURATS[kind].method}" if kind in ZIGGURATS else "log"
    function = getattr(ctypes.CDLL(np.random._generator.__file__), name, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def is_native(kind: str) -> bool:
    """Whether this NumPy has all that the native code for a kind of draw needs."""
    return bool(function_for(kind)) and (kind != "polar" or spare_offset() is not None)


class Ziggurat(NamedTuple):
    """How one of a Generator's distributions uses 64 bits. Nearly always it is just `size * width[layer]`."""

    method: str
    layer_at: int  # The lowest of the 8 bits that choose the layer.
    sign_at: int | None
    size_at: int
    size_bits: int

    @functools.cache  # noqa: B019
    def table(self) -> Array:
        """The width of each layer, and the size below which that is all there is to it.

        Both are measured on NumPy. A limit that it does not confirm is 0, which leaves that layer to NumPy.
        """
        generator = np.random.Generator(np.random.SFC64(0))
        widths = [self._probe(generator, layer, 1)[0] for layer in range(LAYERS)]
        rows = np.zeros((LAYERS, 2), np.int64)
        rows[:, 0] = np.array(widths).view(np.int64)
        for layer, width in enumerate(widths):
            # A layer is surely under the curve as far as the one above it reaches.
            ratio = widths[layer - 1] / width * (1 - 1e-6) if width > 0 else 0
            limit = int(ratio * (1 << self.size_bits))
            if 0 < ratio < 1 and self._probe(generator, layer, limit) == (limit * width, 1):
                rows[layer, 1] = limit
        return rows

    def _probe(self, generator: Any, layer: int, size: int) -> tuple[float, int]:
        """What NumPy makes of these bits, and how many words it takes. SFC64 can be made to give any word."""
        state = generator.bit_generator.state
        state["state"]["state"][:] = np.array(
            [layer << self.layer_at | size << self.size_at, 0, 0, 0], np.uint64
        )
        generator.bit_generator.state = state
        return getattr(generator, self.method)(), int(generator.bit_generator.state["state"]["state"][3])


ZIGGURATS: Final = {
    "normal": Ziggurat("standard_normal", 0, 8, 9, 52),
    "exponential": Ziggurat("standard_exponential", 3, None, 11, 53),
}
