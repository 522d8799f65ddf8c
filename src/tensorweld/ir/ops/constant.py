"""Constants. A large one need not be in memory: it may be a recipe for reading or computing its elements."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import xxhash

from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops.checks import exactly
from tensorweld.ir.types import Array, TensorType


@dataclass(frozen=True, slots=True)
class Constant(Op):
    """Equal digests mean equal bits. A tensor of one repeated value is a broadcast of a scalar one."""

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
        """For large weights. `load` must give the same elements each time, or raise a TensorweldError.

        What it gives is dropped after use, and may be a mapped file or another library's memory: compiled
        code gets a copy.
        """
        array = load()
        return Constant(TensorType.of(array), _digest(np.asarray(array, order="C")), load)

    @property
    def is_deferred(self) -> bool:
        """Whether each use of `array` does the work again."""
        return callable(self.source)

    @property
    def array(self) -> Array:
        """That of a deferred constant may have any strides."""
        return self.source() if callable(self.source) else self.source

    def infer(self, operands: Types, regions: Regions) -> Types:
        exactly(0, operands)
        return [self.type]


def _digest(array: Array) -> bytes:
    data = array.reshape(-1).view(np.uint8)
    return data.tobytes() if data.size <= 32 else xxhash.xxh3_128_digest(data.data)
