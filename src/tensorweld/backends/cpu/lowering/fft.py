"""Lowers Fourier transforms to `Stockham` ops, each of which has a signal in every lane of a vector.

A signal that is too long for the cache, or has too few others beside it to fill the lanes, is cut up by the
four-step algorithm: it is taken as a matrix, whose columns are transformed and then its rows.
"""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from tensorweld.codegen.context import MAX_SHUFFLED_STRIDE
from tensorweld.ir import ops
from tensorweld.ir.sizes import estimate, same
from tensorweld.ir.types import Array, DType
from tensorweld.library.complex import Complex
from tensorweld.library.fft import Transforms, constant_like, radices, roots_of_unity, times
from tensorweld.library.tensor import Tensor, concatenate, iota, where
from tensorweld.target import Target

_LEAST_CUT = 256  # A shorter signal is quick enough with lanes to spare.


class StockhamTransforms(Transforms):
    def __init__(self, target: Target) -> None:
        self._target = target
        self._twiddles = functools.cache(_twiddles)

    def arranged(self, z: Complex, working: int, function: Callable[[Complex], Complex]) -> Complex:
        """A few columns would leave most lanes empty, so they are taken as rows."""
        outer, length, inner = z.real.shape
        few = min(MAX_SHUFFLED_STRIDE, self._target.lanes(z.real.dtype) // 4)
        if same(inner, 1) or estimate(inner) > few:
            return function(z)
        z = function(z.map(lambda part: part.transpose((0, 2, 1)).reshape((outer * inner, length, 1))))
        return z.map(lambda part: part.reshape((outer, inner, part.shape[1])).transpose((0, 2, 1)))

    def of_real(self, z: Complex) -> Complex:
        """As a matrix, it has real columns. So only half of the rows are needed, and give the others."""
        x, (outer, length, inner) = z.real, z.real.shape
        if length % 2 or radices(length) is None:
            return super().of_real(z)
        if self._is_one_step(x, length // 2):
            return Complex(*self._stockham("RFFT", [x], length))
        half, width = self._cut(x, length // 2)
        z = self.of_real(Complex.of(x.reshape((outer, 2 * half, width * inner))))
        z = self._along_rows(z, width, inner, length, 1)
        count = width // 2 + 1
        mirror = z.map(
            lambda part: part.slice(1, width - count, width).slice(2, 1, half).reverse(1).reverse(2)
        )
        real = concatenate([z.real.slice(1, 0, count), mirror.real], 2)
        imag = concatenate([z.imag.slice(1, 0, count), -mirror.imag], 2)
        z = Complex(real, imag).map(lambda part: part.reshape((outer, count * 2 * half, inner)))
        return _with_real_ends(z.map(lambda part: part.slice(1, 0, length // 2 + 1)))

    def to_real(self, z: Complex, length: int, scale: float) -> Complex:
        """The steps of `of_real` in reverse. As forward transforms, they work on the conjugate."""
        outer, _, inner = z.real.shape
        if length % 2 or radices(length) is None:
            return super().to_real(z, length, scale)
        if self._is_one_step(z.real, length // 2):
            return Complex.of(*self._stockham("HFFT", [z.real, -z.imag], length, scale))
        half, width = self._cut(z.real, length // 2)

        def rows(x: Tensor, count: int) -> Tensor:
            view = ops.Windows((outer, count, half + 1, inner), (0, 1, 1, 2), (1, 2 * half, 1, 1))
            return x.wrap(x.b.add(view, x.value))

        z, count = _with_real_ends(z), width // 2
        top = z.map(lambda part: rows(part, width - count))
        bottom = z.map(lambda part: rows(part.slice(1, 0, 2 * half * count + 1).reverse(1), count))
        parts = concatenate([top.real, bottom.real], 1), concatenate([-top.imag, bottom.imag], 1)
        z = Complex(*self._stockham("FFT", parts, width, to=2))
        z = times(z, self._twiddles(half + 1, width, length), (1, 2))
        z = Complex(z.real, -z.imag).map(lambda part: part.reshape((outer, half + 1, width * inner)))
        return Complex.of(self.to_real(z, 2 * half, scale).real.reshape((outer, length, inner)))

    def factored(self, z: Complex, scale: float) -> Complex:
        outer, length, inner = z.real.shape
        if self._is_one_step(z.real, length):
            return Complex(*self._stockham("FFT", z, length, scale))
        height, width = self._cut(z.real, length)
        z = self.factored(z.map(lambda part: part.reshape((outer, height, width * inner))), 1)
        z = self._along_rows(z, width, inner, length, scale)
        return z.map(lambda part: part.reshape((outer, length, inner)))

    def filtered(self, z: Complex, spectrum: Array, scale: float) -> Complex:
        """Rows stay transposed between the two transforms."""
        _, length, inner = z.real.shape
        if not (same(inner, 1) and self._is_one_step(z.real, length)):
            return super().filtered(z, spectrum, scale)
        z = times(Complex(*self._stockham("FFT", z, length, to=0)), spectrum, (0,))
        return Complex(*self._stockham("FFT", z.swapped(), length, scale, axis=0)).swapped()

    def _along_rows(self, z: Complex, width: int, inner: int, length: int, scale: float) -> Complex:
        """The last three steps: twiddles, transforms and a transpose. Gives [outer, width, height, inner]."""
        outer, height, _ = z.real.shape
        z = z.map(lambda part: part.reshape((outer, height, width, inner)))
        return Complex(
            *self._stockham("FFT", times(z, self._twiddles(height, width, length), (1, 2)), width, scale, 2)
        )

    def _longest(self, x: Tensor) -> int:
        """The most elements for which a kernel's two buffers take half of the second-level cache."""
        return max(_LEAST_CUT, self._target.l2_bytes // (8 * self._target.lanes(x.dtype) * x.dtype.itemsize))

    def _is_one_step(self, x: Tensor, length: int) -> bool:
        outer, _, inner = x.shape
        fills_lanes = not same(inner, 1) or 2 * estimate(outer) > self._target.lanes(x.dtype)
        return length < (self._longest(x) + 1 if fills_lanes else _LEAST_CUT)

    def _cut(self, x: Tensor, length: int) -> tuple[int, int]:
        """The height and width of the matrix. It should be nearly square, and its sides whole vectors."""
        lanes = self._target.lanes(x.dtype)

        def cost(side: int) -> float:
            return (side + -side % lanes) / side + len(self._radices(side)) / 8 + side / self._longest(x)

        widths = [k for k in range(2, min(length, self._longest(x) + 1)) if length % k == 0]
        width = min(widths, key=lambda width: cost(width) + cost(length // width))
        return length // width, width

    def _radices(self, length: int) -> tuple[int, ...]:
        """The odd primes, and then the twos, which are joined as far as the registers allow.

        In that order no twiddle touches the middle frequency, which is then exactly real for a real signal.
        """
        twos, most = (length & -length).bit_length() - 1, 3 if self._target.registers >= 32 else 2
        passes = -(-twos // most)
        found, rest, prime = [], length >> twos, 3
        while rest > 1:
            if rest % prime:
                prime += 2
            else:
                found.append(prime)
                rest //= prime
        return *found, *(1 << (twos + k) // passes for k in range(passes))

    def _stockham(
        self, kind: str, parts: Sequence[Tensor], length: int, scale: float = 1, axis: int = 1, to: int = 1
    ) -> list[Tensor]:
        """A last axis of 1 is left out for the op."""
        x, count = parts[0], length if kind == "FFT" else length // 2
        if length == 1:
            return [part * scale for part in parts]
        roots = roots_of_unity(np.arange(count), count)
        if kind != "FFT":
            untangling = roots_of_unity(np.arange(count // 2 + 1), length) * (1j if kind == "HFFT" else -1j)
            roots = np.concatenate([roots, untangling])
        unit = (1,) if same(x.shape[-1], 1) else ()
        operands = [part.reshape(x.shape[: x.rank - len(unit)]).value for part in parts]
        op = ops.Stockham(kind, length, axis, to, self._radices(count), scale)
        results = x.b.node(op, [constant_like(x, roots.view(np.float64)).value, *operands])
        return [x.wrap(result).reshape(result.shape + unit) for result in results]


def _with_real_ends(z: Complex) -> Complex:
    at = iota(z.real.b, DType.I64, z.real.shape, 1)
    return Complex(z.real, where((at == 0) | (at == z.real.shape[1] - 1), 0, z.imag))


def _twiddles(rows: int, columns: int, order: int) -> Array:
    """The root of unity at each product of indices. Multiplying two small tables spares most of the sines."""
    row, block = np.arange(rows)[:, None, None], math.isqrt(columns)
    while columns % block:
        block += 1
    coarse = roots_of_unity(row * np.arange(0, columns, block)[:, None], order)
    table: Array = coarse * roots_of_unity(row * np.arange(block), order)
    return table.reshape(rows, columns)
