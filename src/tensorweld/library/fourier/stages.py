"""Complex transforms along the middle axis of [outer, length, inner], by Stockham's self-sorting algorithm.

A length is factored into radices, and each is one stage: a stack of a butterfly's outputs, which the planner
computes together. No stage mixes steps of `outer` or `inner`, so a tile of them goes through all in cache.
Vector lanes run along `inner`. Where there is none, they run along what is left of the length at first, and
after one transpose along the digits that are done. A length with a large prime factor becomes a convolution.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.types import Array
from tensorweld.library.complex import Complex
from tensorweld.library.fourier.butterflies import butterfly, constant_like, roots_of_unity, times
from tensorweld.library.tensor import Tensor, stack

_BUTTERFLIES = 8, 7, 6, 5, 4, 3, 2  # A larger radix is a product with a matrix.
_LARGEST_RADIX = 127  # Up to here one matrix costs less than Bluestein's two longer transforms.
_LANES = 16
_TRANSPOSING = 1.5  # In stages.


def transform(z: Complex) -> Complex:
    outer, length, inner = z.real.shape
    if radices(length) is None:
        return _bluestein(z)
    first = _first_part(length, inner)[1]
    whole = stack(list(z), 1).reshape((outer, 2, 1, length, inner))
    if first > 1:
        whole = _stages(whole.reshape((outer, 2, 1, length * inner, 1)), first, inner)
        whole = whole.reshape((outer, 2, first, length // first, inner)).transpose((0, 1, 3, 2, 4))
        whole = whole.reshape((outer, 2, 1, length // first, first * inner))
    whole = _stages(whole, length // first, 1).reshape((outer, 2, length, inner))
    return Complex(whole.at(1, 0), whole.at(1, 1))


def suits_outer_lanes(outer: int, length: int, inner: int) -> bool:
    """Whether it pays to move `outer` into `inner`, and back afterwards."""
    if radices(length) is None:
        return False
    return _first_part(length, outer * inner)[0] + 2 * _TRANSPOSING < _first_part(length, inner)[0]


@functools.cache
def radices(length: int) -> tuple[int, ...] | None:
    """The fewest whose product is the length, or None if it has a large prime factor."""
    if length == 1:
        return ()
    larger = next((radix for radix in range(11, _LARGEST_RADIX + 1) if _is_factor(radix, length)), None)
    firsts = [larger] if larger else [radix for radix in _BUTTERFLIES if length % radix == 0]
    options = [(first, *rest) for first in firsts if (rest := radices(length // first)) is not None]
    return min(options, key=lambda option: (len(option), sum(option)), default=None)


def _is_factor(prime: int, length: int) -> bool:
    return length % prime == 0 and all(prime % small for small in _BUTTERFLIES)


def _first_part(length: int, inner: int) -> tuple[float, int]:
    """The least cost, and how much of the length to transform before the transpose. With 1 there is none."""

    def waste(lanes: int) -> float:
        return -(-lanes // _LANES) * _LANES / lanes

    def cost(first: int) -> float:
        rest, total = length, 0.0
        for radix in radices(first) or ():
            rest //= radix
            total += waste(rest * inner)
        last = len(radices(rest) or ()) + _TRANSPOSING * (first > 1)
        return total + last * waste(first * inner)

    small = [k for k in range(1, math.isqrt(length) + 1) if length % k == 0]
    return min((cost(first), first) for k in small for first in (k, length // k))


def _stages(whole: Tensor, count: int, repeats: int) -> Tensor:
    """On [outer, part, done, rest, inner]. Each `repeats` neighbours in `rest` are of separate signals."""
    for radix in radices(count) or ():
        outer, _, done, length, inner = whole.shape
        rest = length // radix
        whole = whole.reshape((outer, 2, done, radix, rest, inner))
        powers = np.outer(np.arange(radix), np.arange(rest) // repeats)
        twiddles = roots_of_unity(powers, length // repeats) if rest > repeats else None
        stage = _written_out if radix in _BUTTERFLIES else _by_matrix
        whole = stage(whole, twiddles).reshape((outer, 2, radix * done, rest, inner))
    return whole


def _written_out(whole: Tensor, twiddles: Array | None) -> Tensor:
    zs = butterfly([Complex(*(whole.at(3, k).at(1, part) for part in (0, 1))) for k in range(whole.shape[3])])
    if twiddles is not None:
        zs[1:] = [times(z, row, (2,)) for z, row in zip(zs[1:], twiddles[1:], strict=True)]
    return _stacked(zs)


def _stacked(zs: Sequence[Complex]) -> Tensor:
    return stack([*(z.real for z in zs), *(z.imag for z in zs)], 1)


def _by_matrix(whole: Tensor, twiddles: Array | None) -> Tensor:
    radix = whole.shape[3]
    roots = roots_of_unity(np.outer(np.arange(radix), np.arange(radix)), radix)
    matrix = constant_like(whole, np.array([[roots.real, -roots.imag], [roots.imag, roots.real]]))
    product = whole.wrap(whole.b.add(ops.Dot((1, 3), (1, 3)), matrix.value, whole.value))
    product = product.transpose((2, 0, 1, 3, 4, 5))
    if twiddles is None:
        return product
    return stack(list(times(Complex(product.at(1, 0), product.at(1, 1)), twiddles, (1, 3))), 1)


def _bluestein(z: Complex) -> Complex:
    """Since 2jk = j^2 + k^2 - (k - j)^2, a transform is a convolution between two chirps."""
    length = z.real.shape[1]
    padded = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5))
    chirp = roots_of_unity(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    z = times(z, chirp, (1,)).map(lambda part: part.pad(1, 0, padded - length))
    z = times(transform(z), np.fft.fft(kernel) / padded, (1,))
    z = transform(z.swapped()).swapped()
    return times(z.map(lambda part: part.slice(1, 0, length)), chirp, (1,))
