"""Notices writes to weights that PyTorch does not count, for a small part of the cost of reading them all.

Each check hashes the smallest weights whole. Of the others it hashes the first row, compares a word from
some later rows, and hashes one share of the rest, in turn. Rows are those of the weight's memory.
"""

import ctypes
import itertools
from collections.abc import Sequence
from typing import Final, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tensorweld.bridges.torch.tensors import TorchTensor
from tensorweld.ir.types import Array

WHOLE_BYTES: Final = 1 << 19  # Of the smallest weights, in all.
SMALL_BYTES: Final = 1 << 14  # Biases and norms are hashed whole however many there are.
TURNS: Final = 64  # The checks that it takes to see every byte.

_WATCHED_ROWS: Final = 1024  # In all. Each costs a cache miss at every check.
_FEWEST_ROWS: Final = 8  # Of one weight.
_SHORTEST_ROW: Final = 256  # Bytes. Shorter rows are taken together.
_WORD: Final = 8


class _Span(NamedTuple):
    weight: int
    memory: memoryview
    digest: int


class Fingerprints:
    """Of dense tensors, which it does not keep alive: use it only while they are at the same addresses."""

    def __init__(self, tensors: Sequence[TorchTensor]) -> None:
        self._always: list[_Span] = []
        self._shares: list[list[_Span]] = [[] for _ in range(TURNS)]
        self._turns = itertools.count()
        large, total = [], 0
        for at, x in sorted(enumerate(tensors), key=lambda pair: pair[1].nbytes):
            total += x.nbytes
            is_whole = x.nbytes <= SMALL_BYTES or total <= WHOLE_BYTES
            self._always.append(_span(at, x.data_ptr(), x.nbytes if is_whole else _row_bytes(x)))
            large += [] if is_whole else [(at, x)]
        self._deal(large)
        rows = max(_WATCHED_ROWS // max(len(large), 1), _FEWEST_ROWS)
        self._memory, self._offsets = _spanning([_diagonal(x, rows) for _, x in large])
        self._words = self._memory.take(self._offsets).tobytes()

    def _deal(self, tensors: Sequence[tuple[int, TorchTensor]]) -> None:
        share, dealt = -(-sum(x.nbytes for _, x in tensors) // TURNS), 0
        for at, x in tensors:
            start = 0
            while length := min(x.nbytes - start, share - dealt % share):
                self._shares[dealt // share].append(_span(at, x.data_ptr() + start, length))
                start, dealt = start + length, dealt + length

    def still_hold(self) -> bool:
        """The check for every call."""
        return not _differing(self._always) and self._memory.take(self._offsets).tobytes() == self._words

    def next_share_holds(self) -> bool:
        return not _differing(self._shares[next(self._turns) % TURNS])

    def changed(self, among: Sequence[bool]) -> set[int]:
        """Reads all of the weights that are marked, and no others."""
        return set(_differing([x for x in itertools.chain(self._always, *self._shares) if among[x.weight]]))


def _memory(address: int, length: int) -> memoryview:
    return memoryview((ctypes.c_uint8 * length).from_address(address))


def _span(weight: int, address: int, length: int) -> _Span:
    memory = _memory(address, length)
    return _Span(weight, memory, xxh3_64_intdigest(memory))


def _differing(spans: Sequence[_Span]) -> list[int]:
    return [weight for weight, memory, digest in spans if xxh3_64_intdigest(memory) != digest]


def _row_bytes(x: TorchTensor) -> int:
    outermost: int = max(stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1)
    return max(outermost * int(x.element_size()), _SHORTEST_ROW)


def _diagonal(x: TorchTensor, most: int) -> Array:
    """The address, in words, of one inside each of some evenly spread rows."""
    length = _row_bytes(x)
    count = x.nbytes // length
    rows = np.linspace(0, count - 1, min(count, most)).round().astype(np.intp)
    words: Array = (x.data_ptr() + rows * length + _WORD + rows * _WORD % (length - 2 * _WORD)) // _WORD
    return words


def _spanning(parts: Sequence[Array]) -> tuple[Array, Array]:
    """One array that reaches every word, and their places in it. Its other words must not be touched."""
    if not parts:
        return np.zeros(0, np.uint64), np.zeros(0, np.intp)
    words = np.concatenate(parts)
    lowest, highest = int(words.min()), int(words.max())
    return np.frombuffer(_memory(lowest * _WORD, (highest - lowest + 1) * _WORD), np.uint64), words - lowest
