"""Decodes the elements of tensor literals. One repeated value is decoded to a scalar, never expanded."""

import math
import re
from collections.abc import Iterator

import numpy as np

from tensorweld.errors import ParseError
from tensorweld.ir.types import Array, DType, TensorType

_PUNCTUATION = b"[](),"
_NOT_PUNCTUATION = bytes(code for code in range(256) if code not in _PUNCTUATION)
_BLANK_BRACKETS = bytes.maketrans(b"[]()", b"    ")
_CHUNK = 1 << 20  # Bytes of text split into words at a time, to bound the memory that they take.
_TRUTH = {b"true": 1, b"false": 0}


def decode_hex(string: str) -> bytes:
    """The bytes of a string token such as `"0x0000803F"`."""
    if not string.startswith('"0x'):
        raise ParseError('a constant given as a string must be hexadecimal, as in "0x0000803F"')
    try:
        return bytes.fromhex(string[3:-1])
    except ValueError:
        raise ParseError("this constant is not a whole number of hexadecimal bytes") from None


def decode_bytes(data: bytes, type: TensorType) -> Array:
    """Reads the little-endian bytes of every element, or of one that repeats."""
    raw = np.frombuffer(data, np.uint8)
    if type.dtype is DType.BOOL:
        return _decode_booleans(raw, type)
    if raw.size not in (type.nbytes, type.dtype.itemsize):
        raise ParseError(f"{type} takes {type.nbytes} bytes, but this constant has {raw.size}")
    if type.dtype.bits < 8:
        raw = raw & np.uint8((1 << type.dtype.bits) - 1)
    return raw.view(type.dtype.numpy).reshape(type.shape if raw.size == type.nbytes else ())


def _decode_booleans(raw: Array, type: TensorType) -> Array:
    """MLIR once packed eight to a byte, and now writes one."""
    if raw.size == type.size:
        return raw.reshape(type.shape).astype(bool)
    if raw.size == -(-type.size // 8):
        return np.unpackbits(raw, count=type.size, bitorder="little").astype(bool).reshape(type.shape)
    if raw.size == 1 and raw[0] in (0, 1, 255):
        return np.array(bool(raw[0]))
    raise ParseError(f"{type} has {type.size} elements, but this constant has {raw.size} bytes")


def decode_list(literal: str, type: TensorType) -> Array:
    """Reads nested lists such as `[[1, 2], [3, 4]]`, or one element that repeats."""
    text = (re.sub(r"//.*", "", literal) if "/" in literal else literal).encode(errors="replace")
    if type.size == 0 and not text.translate(None, b"[], \t\r\n"):
        return np.zeros(type.shape, type.dtype.numpy)
    punctuation = text.translate(None, _NOT_PUNCTUATION)
    shape = type.shape if b"[" in punctuation else ()
    element = b"(,)" if type.dtype.is_complex else b""
    # The count is compared first, so that a huge type with a short list builds nothing huge.
    if not 0 < math.prod(shape) <= len(text) or punctuation != _punctuation(shape, element):
        raise ParseError(f"the elements of this constant do not have the shape of {type}")
    part = type.dtype.real
    decode = _decode_floats if part.is_float else _decode_integers
    chunks = [decode(words, part) for words in _words(text.translate(_BLANK_BRACKETS))]
    return np.concatenate(chunks).view(type.dtype.numpy).reshape(shape)


def _punctuation(shape: tuple[int, ...], element: bytes) -> bytes:
    """What is left of a literal of this shape when its numbers are taken out."""
    for size in reversed(shape):
        element = b"[" + (element + b",") * (size - 1) + element + b"]"
    return element


def _words(text: bytes) -> Iterator[list[bytes]]:
    start = 0
    while (end := text.find(b",", start + _CHUNK)) >= 0:
        yield text[start:end].split(b",")
        start = end + 1
    yield text[start:].split(b",")


def _decode_floats(words: list[bytes], dtype: DType) -> Array:
    """A hexadecimal word gives the bits, which is how NaN and infinity are written."""
    patterns: dict[int, int] = {}
    try:
        numbers = list(map(float, words))
    except ValueError:
        patterns = {at: _integer(word, dtype) for at, word in enumerate(words) if b"x" in word}
        numbers = [0.0 if at in patterns else _float(word, dtype) for at, word in enumerate(words)]
    with np.errstate(all="ignore"):
        array = np.array(numbers).astype(dtype.numpy)
    if dtype is DType.F8E8M0FNU:  # It has no zero, and MLIR reads one as the least value.
        array.view(np.uint8)[np.array(numbers) == 0] = 0
    for at, bits in patterns.items():
        if not 0 <= bits < 1 << dtype.bits:
            raise _bad_word(words[at], dtype)
        array.view(f"u{dtype.itemsize}")[at] = bits
    return array


def _decode_integers(words: list[bytes], dtype: DType) -> Array:
    try:
        numbers = list(map(int, words))
    except ValueError:
        numbers = [_integer(word, dtype) for word in words]
    # MLIR's integers have no sign of their own: 255 is another way to write -1 in i8.
    for extreme in min(numbers), max(numbers):
        if not dtype.limits[0] <= extreme < 1 << dtype.bits:
            raise _bad_word(words[numbers.index(extreme)], dtype)
    mask = (1 << dtype.bits) - 1
    return np.array([number & mask for number in numbers], f"u{dtype.itemsize}").view(dtype.numpy)


def _integer(word: bytes, dtype: DType) -> int:
    if dtype is DType.BOOL and word.strip() in _TRUTH:
        return _TRUTH[word.strip()]
    try:
        return int(word, 16 if b"x" in word else 10)
    except ValueError:
        raise _bad_word(word, dtype) from None


def _float(word: bytes, dtype: DType) -> float:
    try:
        return float(word)
    except ValueError:
        raise _bad_word(word, dtype) from None


def _bad_word(word: bytes, dtype: DType) -> ParseError:
    return ParseError(f"{word.strip()[:40].decode(errors='replace')!r} is not a value of {dtype}")
