"""Moves a chunk of neighbouring elements with one instruction. Narrow ones travel in 32-bit words."""

import functools
from collections.abc import Sequence

from tensorweld.ir.types import DType, Kind
from tensorweld.kernels.elements import memory_dtype
from tensorweld.kernels.elements.storage import known_bits
from tensorweld.kernels.loops.builder import LoopBuilder
from tensorweld.kernels.loops.expr import INDEX, Expr, Prim, load, shuffle
from tensorweld.memory.buffer import Buffer
from tensorweld.target.gpu import VECTOR_BYTES

_WORD_BYTES = 4


def chunk_of(dtype: DType, aligned: int) -> int:
    """The most elements that can move together from a multiple of `aligned`, a power of two."""
    chunk = min(aligned, VECTOR_BYTES // dtype.itemsize)
    return chunk if chunk * dtype.itemsize >= _WORD_BYTES else 1


def load_lane(buffer: Buffer, dtype: DType, number: Expr, chunk: int, lane: int, epoch: Expr) -> Expr:
    """One element of the chunk with this number, as it is in memory."""
    held, in_word = memory_dtype(dtype), max(1, _WORD_BYTES // dtype.itemsize)
    words = chunk // in_word
    loaded = load(buffer, DType.U32 if in_word > 1 else held, _first(buffer, number, words), epoch, words)
    word = shuffle(loaded, [lane // in_word])
    return (word >> lane % in_word * held.bits).cast(held) if in_word > 1 else word


def store_chunk(b: LoopBuilder, buffer: Buffer, number: Expr, elements: Sequence[Expr]) -> None:
    in_word = max(1, _WORD_BYTES // elements[0].dtype.itemsize)
    words = [_word(elements[at : at + in_word]) for at in range(0, len(elements), in_word)]
    packed = Expr(Prim.PACK, words[0].dtype, len(words), tuple(words)) if len(words) > 1 else words[0]
    b.store(buffer, _first(buffer, number, len(words)), packed)


def _first(buffer: Buffer, number: Expr, words: int) -> Expr:
    """A constant stays last, where the renderer can move it into the instruction."""
    if buffer.nbytes >= 1 << 31:
        return number.cast(INDEX) * words
    if number.prim is Prim.ADD and (bits := known_bits(number.args[1])) is not None:
        return number.args[0] * words + bits * words
    return number * words


def _word(elements: Sequence[Expr]) -> Expr:
    if len(elements) == 1:
        return elements[0]
    bits = elements[0].dtype.bits
    parts = (
        x.cast(DType.sized(Kind.UNSIGNED, bits)).cast(DType.U32) << k * bits for k, x in enumerate(elements)
    )
    return functools.reduce(Expr.__or__, parts)
