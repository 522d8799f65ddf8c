"""Constants. A large one need not be in memory: its elements may be read or computed lazily."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

import numpy as np
import xxhash

from tensorweld.errors import ArgumentError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops.checks import exactly
from tensorweld.ir.types import Array, TensorType

_CHUNK: Final = 1 << 18  # Bytes that are still in cache when they are hashed.
_OWN_DIGEST: Final = 32  # Up to so many bytes are their own digest.


class ChangedWeightError(ArgumentError):
    """A weight no longer has the elements that it had when its program was imported."""


@dataclass(frozen=True, slots=True)
class Constant(Op):
    """Equal digests mean equal bits. A tensor of one repeated value is a broadcast of a scalar one.

    Caches and shared weights go by the digest. So a source that is a function must give memory that nothing
    else can write to, with the bits that the digest stands for, or else raise a TensorweldError.
    """

    type: TensorType
    digest: bytes
    source: Array | Callable[[], Array] = field(compare=False, repr=False)

    @staticmethod
    def of(array: Array) -> "Constant":
        """Takes the array over: the caller must not write to it afterwards."""
        array = np.asarray(array, order="C").view()
        array.flags.writeable = False
        return Constant(TensorType.of(array), _digest(array), array)

    @staticmethod
    def on_demand(load: Callable[[], Array]) -> "Constant":
        """For large weights. `load` may give memory that others write to, such as another library's."""
        array = load()
        digest = _digest(np.asarray(array, order="C"))
        return Constant(TensorType.of(array), digest, _CheckedCopy(load, digest))

    def __reduce__(self) -> tuple[object, ...]:
        """The elements go too, since the other process may lack the file or the tensor that they are in."""
        return Constant.of, (self.array,)

    @property
    def is_deferred(self) -> bool:
        """Whether each use of `array` does the work again."""
        return callable(self.source)

    @property
    def array(self) -> Array:
        """That of a deferred constant may have any strides."""
        return self.source() if callable(self.source) else self.source

    @property
    def glimpse(self) -> Array:
        """`array` with no copy and no check. It may guide a choice, but no result may be made from it."""
        return self.source.load() if isinstance(self.source, _CheckedCopy) else self.array

    def infer(self, operands: Types, regions: Regions) -> Types:
        exactly(0, operands)
        return [self.type]


@dataclass(frozen=True, slots=True)
class _CheckedCopy:
    """The copy is what is hashed, since the original may change and change back between two looks at it."""

    load: Callable[[], Array]
    digest: bytes

    def __call__(self) -> Array:
        original = np.asarray(self.load(), order="C")
        copy, hasher = np.empty_like(original), xxhash.xxh3_128()
        source, target = _bytes(original), _bytes(copy)
        for start in range(0, target.size, _CHUNK):
            chunk = target[start : start + _CHUNK]
            chunk[:] = source[start : start + _CHUNK]
            hasher.update(chunk.data)
        if self.digest != (hasher.digest() if copy.nbytes > _OWN_DIGEST else copy.tobytes()):
            problem = f"a weight of {TensorType.of(copy)} has changed since it was loaded"
            raise ChangedWeightError(problem, fix="compile again once nothing is writing to it")
        return copy


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _digest(array: Array) -> bytes:
    return array.tobytes() if array.nbytes <= _OWN_DIGEST else xxhash.xxh3_128_digest(_bytes(array).data)
