"""Fourier transforms of any length, in O(n log n) time and O(log n) ops.

A length is factored into small radices. Each is one stage of Stockham's self-sorting algorithm: a
product with a small constant matrix, which runs at the speed of the matmul kernel, and then a
rotation by twiddle factors. A length with a large prime factor becomes a convolution (Bluestein).
"""

import math

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import Array, DType, Kind, Shape, other_axes, pick
from tensorweld.library.complex import Complex
from tensorweld.library.tensor import Tensor, concatenate

LARGEST_RADIX = 16  # Of those made by merging small primes.
LARGEST_DIRECT_PRIME = 127  # Up to here one matrix costs less than Bluestein's two longer transforms.


def fft(b: Builder, x: Value, kind: str, lengths: Shape) -> Value:
    """The FFT, IFFT, RFFT or IRFFT over the last axes, which have these lengths in the time domain."""
    shape = _result_shape(x, kind, lengths)
    if 0 in shape or 0 in x.shape:
        dtype = x.dtype.real if kind == "IRFFT" else DType.sized(Kind.COMPLEX, 2 * x.dtype.real.bits)
        return b.full(0, dtype, shape)
    z = Complex.of(Tensor(b, x))
    *leading, last = range(x.rank - len(lengths), x.rank)
    if kind in ("FFT", "RFFT"):
        z = _along(z, last).map(lambda part: part.slice(last, 0, shape[last]))
        for axis in leading:
            z = _along(z, axis)
        return z.joined().value
    # Exchanging the parts before and after a transform gives its inverse.
    for axis in leading:
        z = _along(z.swapped(), axis).swapped()
    if kind == "IRFFT":
        z = _whole_spectrum(z, lengths[-1])
    z = _along(z.swapped(), last).swapped().map(lambda part: part / math.prod(lengths))
    return (z.real if kind == "IRFFT" else z.joined()).value


def _result_shape(x: Value, kind: str, lengths: Shape) -> Shape:
    if kind not in ("FFT", "IFFT", "RFFT", "IRFFT"):
        raise UnsupportedError(f"there is no Fourier transform called {kind}")
    if x.dtype not in ((DType.F32, DType.F64) if kind == "RFFT" else (DType.C64, DType.C128)):
        raise ShapeError(f"{kind} is not defined for {x.dtype}")
    if not 1 <= len(lengths) <= x.rank or min(lengths) < 0:
        raise ShapeError(f"cannot transform {x.type} with lengths {list(lengths)}")
    whole = x.shape[: -len(lengths)] + lengths
    half = (*whole[:-1], lengths[-1] // 2 + 1 if lengths[-1] else 0)
    expected = half if kind == "IRFFT" else whole
    if x.shape != expected:
        raise ShapeError(
            f"{kind} with lengths {list(lengths)} needs a shape of {list(expected)}, not {x.type}"
        )
    return half if kind == "RFFT" else whole


def _whole_spectrum(z: Complex, length: int) -> Complex:
    """Completes a real signal's spectrum. Entries that are their own mirror image count as real."""
    mirrored = z.map(lambda part: part.slice(-1, 1, (length + 1) // 2))
    imag = mirrored.imag.pad(-1, 1, 1 - length % 2)
    return Complex(
        concatenate([z.real, mirrored.real.reverse(-1)], -1),
        concatenate([imag, -mirrored.imag.reverse(-1)], -1),
    )


def _along(z: Complex, axis: int) -> Complex:
    """The forward transform along one axis. The others go innermost, where they can be vectorised."""
    shape = z.real.shape
    if shape[axis] == 1:
        return z
    order = (axis, *other_axes(len(shape), (axis,)))
    back = tuple(map(order.index, range(len(shape))))
    columns = z.map(
        lambda part: part.transpose(order).reshape((shape[axis], math.prod(shape) // shape[axis]))
    )
    radices = _radices(shape[axis])
    columns = _stockham(columns, radices) if radices else _bluestein(columns)
    return columns.map(lambda part: part.reshape(pick(shape, order)).transpose(back))


def _radices(length: int) -> list[int] | None:
    """Small factors whose product is the length, or None if it has a large prime factor."""
    primes = []
    for prime in range(2, LARGEST_DIRECT_PRIME + 1):
        while length % prime == 0:
            primes.append(prime)
            length //= prime
    if length > 1:
        return None
    radices: list[int] = []
    for prime in primes:
        if radices and radices[-1] * prime <= LARGEST_RADIX:
            radices[-1] *= prime
        else:
            radices.append(prime)
    return radices


def _roots(powers: Array, order: int) -> Array:
    """exp(-2 pi i powers / order). Whole quarter turns are taken out in integers, and so exactly."""
    quarters, rest = np.divmod(4 * (powers % order) + order // 2, order)
    angle = (rest - order // 2) * (np.pi / 2 / order)
    roots: Array = (np.cos(angle) - 1j * np.sin(angle)) * np.array([1, -1j, -1, 1j])[quarters % 4]
    return roots


def _constant(like: Tensor, array: Array) -> Tensor:
    return like.wrap(like.b.constant(array.astype(like.dtype.numpy)))


def _times(z: Complex, factors: Array) -> Complex:
    """Multiplies by constants that vary along the leading axes."""
    table = Complex(_constant(z.real, factors.real), _constant(z.real, factors.imag))
    return z * table.map(lambda part: part.broadcast(z.real.shape, tuple(range(factors.ndim))))


def _stockham(z: Complex, radices: list[int]) -> Complex:
    """Transforms each column of a matrix."""
    shape = z.real.shape
    for radix in radices:
        z = _stage(z, radix)
    return z.map(lambda part: part.reshape(shape))


def _stage(z: Complex, radix: int) -> Complex:
    """Turns each column's transform into `radix` shorter ones, which take new columns."""
    length, columns = z.real.shape
    rest, digits = length // radix, np.arange(radix)
    roots = _roots(np.outer(digits, digits), radix)
    matrix = _constant(z.real, np.block([[roots.real, -roots.imag], [roots.imag, roots.real]]))
    rows = concatenate([part.reshape((radix, rest * columns)) for part in z], 0)
    product = rows.wrap(rows.b.add(ops.Dot((1,), (0,)), matrix.value, rows.value))
    product = product.reshape((2, radix, rest, columns))
    z = Complex(product.at(0, 0), product.at(0, 1))
    if rest > 1:
        z = _times(z, _roots(np.outer(digits, np.arange(rest)), length))
    return z.map(lambda part: part.transpose((1, 0, 2)).reshape((rest, radix * columns)))


def _bluestein(z: Complex) -> Complex:
    """Since 2jk = j^2 + k^2 - (k - j)^2, a transform is a convolution between two chirps."""
    length = z.real.shape[0]
    padded = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5))
    radices = _radices(padded)
    assert radices
    chirp = _roots(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    z = _times(z, chirp).map(lambda part: part.pad(0, 0, padded - length))
    z = _times(_stockham(z, radices), np.fft.fft(kernel) / padded)
    z = _stockham(z.swapped(), radices).swapped()
    return _times(z.map(lambda part: part.slice(0, 0, length)), chirp)
