"""Random choices. The first option of each is the simplest."""

import math

import ml_dtypes
import numpy as np

from tensorweld.ir.sizes import estimate, is_symbolic, larger, smaller
from tensorweld.ir.types import DType, Kind

# Both sides of the compiler's thresholds: lanes, register tiles, unrolling, inlined reductions (4, 27),
# sorting methods (8, 32, 1024), blocked sums (1024, 2048, 32768) and constant folding (4096).
_EDGES = (8, 14, 16, 24, 27, 32, 48, 64, 96, 128, 256, 512, 1024, 2048, 4096, 16384, 32768)
_SIZES = (2, 3, 4, 5, 6, 7, 1, 10, 12, 20, 100, 300, 1500, 5000, 40000, 70001)
_SIZES += tuple(edge + side for edge in _EDGES for side in (0, 1, -1))
_COMMON = (DType.F32,) * 16 + (DType.I32,) * 5 + (DType.F64,) * 3 + (DType.BOOL, DType.BF16, DType.C64)


class Dice:
    """`up_to(n)` draws from 0 to n. Once there are `symbols`, a size may be a formula of them."""

    def __init__(self, up_to):
        self._up_to = up_to
        self.symbols = []

    def between(self, low, high):
        if is_symbolic((low, high)):
            step = self.pick((1, 2, 5, 16))
            inside = smaller(low + step, high), larger(high - step, low), (low + high) // 2
            # The last two are in range only under a guard.
            guarded = (low + step, high - step) if estimate(high - low) >= step else ()
            return self.pick((low, high, *inside, low, high, *guarded))
        return low + self._up_to(high - low) if high > low else low

    def one_in(self, count):
        return self.between(1, count) == count

    def pick(self, options):
        options = list(options)
        return options[self.between(0, len(options) - 1)]

    def shuffled(self, options):
        rest = list(options)
        return tuple(rest.pop(self.between(0, len(rest) - 1)) for _ in range(len(rest)))

    def some(self, options):
        return tuple(option for option in options if self.one_in(2))

    def dtype(self, kinds=Kind.ANY):
        return self.pick(dtype for dtype in (*_COMMON, *DType) if dtype.kind in kinds)

    def size(self, most):
        most = estimate(most)
        if self.symbols and self.one_in(2):
            n, m = self.pick(self.symbols), self.pick(self.symbols)
            formulas = n, n, n, n, n, m, m, m, n + m, n * m, n + 1, 3 * n, 16 * n, (n + 1) // 2
            if fitting := [size for size in formulas if estimate(size) <= 2 * most]:
                return self.pick(fitting)
        return self.fixed_size(most)

    def fixed_size(self, most):
        if self.one_in(150):
            return 0
        fitting = sorted(size for size in _SIZES if size <= max(most, 1))
        return self.between(1, max(1, min(most, 200))) if self.one_in(6) else self.pick(fitting)

    def shape(self, room, rank=None):
        """A shape of at most `room` elements. Half the time the last size drawn uses much of what is left."""
        rank = self.pick((2, 1, 2, 3, 2, 3, 1, 4, 0, 5)) if rank is None else rank
        sizes = []
        for left in range(rank, 0, -1):
            most = room // bulk(sizes)
            fills = left == 1 and most > 1 and self.one_in(2)
            sizes.append(
                self.between(most // 2, most) if fills else self.size(int(most ** (1.3 / (left + 0.3))))
            )
        return self.shuffled(sizes)

    def generator(self):
        """Array contents come from one drawn seed: drawing each element would be far too slow."""
        return np.random.default_rng(self.between(0, 1 << 16))


def bulk(shape):
    """The elements, were the empty axes dropped. A reduction can drop them, so this is what must be small."""
    return math.prod(max(estimate(size), 1) for size in shape)


def random_array(rng, type, numbers):
    """`numbers` is "whole" (small integers, whose sums are exact), "real", or "wild" (special values too)."""
    dtype, shape = type.dtype, type.shape
    if dtype is DType.BOOL:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.is_integer:
        return _integers(rng, dtype, shape, numbers)
    if dtype.is_float:
        return _floats(rng, dtype, shape, numbers)
    array = np.empty(shape, dtype.numpy)
    array.real, array.imag = (_floats(rng, dtype.real, shape, numbers) for _ in range(2))
    return array


def random_indices(rng, type, extent):
    """Mostly near the range [0, extent], with some from the far ends of the type."""
    least, greatest = type.dtype.limits
    near = rng.integers(max(least, -2), min(greatest, estimate(extent) + 1), type.shape, endpoint=True)
    far = _integers(rng, type.dtype, type.shape, "wild")
    return np.where(rng.random(type.shape) < 0.1, far, np.asarray(near).astype(type.dtype.numpy))


def _integers(rng, dtype, shape, numbers):
    least, greatest = dtype.limits
    wide = np.int64 if dtype.is_signed else np.uint64
    if numbers == "whole":
        values = rng.integers(max(least, -4), 6, shape, wide)
    elif numbers == "real":
        values = rng.integers(max(least, -100), min(greatest, 100), shape, wide, endpoint=True)
    else:
        special = np.array([least, greatest, 0, 1, max(least, -1), dtype.bits, dtype.bits - 1], wide)
        anything = rng.integers(least, greatest, shape, wide, endpoint=True)
        values = np.where(rng.random(shape) < 0.4, rng.choice(special, shape), anything)
    return np.asarray(values).astype(dtype.numpy)


def _floats(rng, dtype, shape, numbers):
    values = rng.integers(-3, 5, shape) * 1.0 if numbers == "whole" else rng.normal(0.3, 2, shape)
    if numbers == "wild":
        info = ml_dtypes.finfo(dtype.numpy)
        ends = [float(x) for x in (info.max, info.tiny, info.smallest_subnormal)]
        special = np.array([0, np.inf, np.nan, 1, 0.5, 2.5, 2.0**31, 2.0**63, 1e-5, *ends])
        special = np.copysign(rng.choice(special, shape), rng.normal(size=shape))
        values = np.where(rng.random(shape) < rng.choice([0.003, 0.05, 0.4]), special, values)
    if dtype is DType.F8E8M0FNU:  # It has only positive powers of two.
        values = np.abs(values) + 0.25
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(dtype.numpy)
