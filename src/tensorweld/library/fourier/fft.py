"""StableHLO's four transforms. A real signal of even length is taken as a complex one of half the length."""

import math
from collections.abc import Callable

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import Array, DType, Kind, Shape
from tensorweld.library.complex import Complex
from tensorweld.library.fourier.butterflies import roots_of_unity, times
from tensorweld.library.fourier.stages import suits_outer_lanes, transform
from tensorweld.library.tensor import Tensor, concatenate, stack


def fft(b: Builder, x: Value, kind: str, lengths: Shape) -> Value:
    """The FFT, IFFT, RFFT or IRFFT over the last axes, which have these lengths in the time domain."""
    shape = _result_shape(x, kind, lengths)
    if 0 in shape or 0 in x.shape:
        dtype = x.dtype.real if kind == "IRFFT" else DType.sized(Kind.COMPLEX, 2 * x.dtype.real.bits)
        return b.full(0, dtype, shape)
    z = Complex.of(Tensor(b, x))
    *leading, last = range(x.rank - len(lengths), x.rank)
    length = lengths[-1]
    working = length // 2 if "R" in kind and length % 2 == 0 else length
    if kind in ("FFT", "RFFT"):
        z = _along(z, last, working, _of_real if kind == "RFFT" else transform)
        for axis in leading:
            z = _along(z, axis, x.shape[axis], transform)
        return z.joined().value
    for axis in leading:
        z = _along(z, axis, x.shape[axis], _backward)
    z = _along(z, last, working, (lambda w: _to_real(w, length)) if kind == "IRFFT" else _backward)
    z = z.map(lambda part: part / math.prod(lengths))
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


def _along(z: Complex, axis: int, working: int, function: Callable[[Complex], Complex]) -> Complex:
    """Calls `function` on [outer, length, inner], which makes a complex transform of `working` elements."""
    before, length, after = z.real.shape[:axis], z.real.shape[axis], z.real.shape[axis + 1 :]
    outer, inner = math.prod(before), math.prod(after)
    z = z.map(lambda part: part.reshape((outer, length, inner)))
    if suits_outer_lanes(outer, working, inner):
        z = function(z.map(lambda part: part.transpose((1, 0, 2)).reshape((1, length, outer * inner))))
        z = z.map(lambda part: part.reshape((part.shape[1], outer, inner)).transpose((1, 0, 2)))
    else:
        z = function(z)
    return z.map(lambda part: part.reshape((*before, part.shape[1], *after)))


def _backward(z: Complex) -> Complex:
    """Exchanging the parts before and after a transform gives its inverse, but for a factor."""
    return transform(z.swapped()).swapped()


def _of_real(z: Complex) -> Complex:
    length, x = z.real.shape[1], z.real
    if length % 2:
        return transform(z).map(lambda part: part.slice(1, 0, length // 2 + 1))
    both = transform(Complex(x.slice(1, 0, length, 2), x.slice(1, 1, length, 2)))
    around = both.map(lambda part: concatenate([part, part.slice(1, 0, 1)], 1))
    return _untangled(around.scaled(0.5), -1j * roots_of_unity(np.arange(length // 2 + 1), length))


def _to_real(z: Complex, length: int) -> Complex:
    """Entries that are their own mirror image count as real. Only the result's real part means anything."""
    mirrored = z.map(lambda part: part.slice(1, 1, (length + 1) // 2))
    z = Complex(z.real, mirrored.imag.pad(1, 1, 1 - length % 2))
    if length % 2:
        real = concatenate([z.real, mirrored.real.reverse(1)], 1)
        return _backward(Complex(real, concatenate([z.imag, -mirrored.imag.reverse(1)], 1)))
    both = _untangled(z, 1j * roots_of_unity(-np.arange(length // 2 + 1), length))
    both = _backward(both.map(lambda part: part.slice(1, 0, length // 2)))
    x = stack(list(both), 2).reshape((z.real.shape[0], length, z.real.shape[2]))
    return Complex(x, x)


def _untangled(z: Complex, factors: Array) -> Complex:
    """Between the spectrum of a real signal and that of its even samples plus i times its odd ones."""
    real, imag = z.map(lambda part: part.reverse(1))
    return Complex(z.real + real, z.imag - imag) + times(Complex(z.real - real, z.imag + imag), factors, (1,))
