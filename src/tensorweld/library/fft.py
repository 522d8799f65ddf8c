"""StableHLO's four Fourier transforms, from complex ones along the middle axis of [outer, length, inner].

A real signal of even length is taken as a complex one of half the length, and a length with a large prime
factor becomes a convolution. A CPU has a kernel for what remains. Other back ends get a composition.

That is Stockham's self-sorting algorithm. A length is factored into radices, and each is one stage: a stack
of a butterfly's outputs, which the planner computes together. Neighbouring threads run along `inner`. Where
there is none, they run along what is left of the length at first, and after one transpose along the digits
that are done.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.sizes import estimate, same
from tensorweld.ir.types import Array, Axes, Shape
from tensorweld.library.complex import Complex
from tensorweld.library.tensor import Tensor, concatenate, stack

_BUTTERFLIES = 8, 7, 6, 5, 4, 3, 2  # A larger radix is a product with a matrix.
_LARGEST_RADIX = 127  # Up to here one matrix costs less than Bluestein's two longer transforms.
_LANES = 16
_TRANSPOSING = 1.5  # In stages.


def fft(b: Builder, x: Value, kind: str, lengths: Shape) -> Value:
    """The FFT, IFFT, RFFT or IRFFT over the last axes, which have these lengths in the time domain."""
    op = ops.Fft(kind, tuple(map(operator.index, lengths)))
    (type,) = op.infer([x.type], ())
    return b.full(0, type.dtype, type.shape) if any(same(size, 0) for size in x.shape) else b.add(op, x)


class Transforms:
    """Each method but `apply` works on [outer, length, inner]. `scale` multiplies its result."""

    def apply(self, op: ops.Fft, x: Tensor, axes: Axes) -> Tensor:
        """Along these axes, in place of the last ones."""
        z, (*leading, last), length = Complex.of(x), axes, op.lengths[-1]
        working = length // 2 if "R" in op.kind and length % 2 == 0 else length
        step, scale = (self.backward, 1 / math.prod(op.lengths)) if "I" in op.kind else (self.forward, 1)
        if op.kind == "IRFFT":
            for axis in leading:
                z = self._along(z, axis, x.shape[axis], step)
            return self._along(z, last, working, lambda w: self.to_real(w, length, scale)).real
        z = self._along(z, last, working, self.of_real if op.kind == "RFFT" else lambda w: step(w, scale))
        for axis in reversed(leading):
            z = self._along(z, axis, x.shape[axis], step)
        return z.joined()

    def _along(self, z: Complex, axis: int, working: int, function: Callable[[Complex], Complex]) -> Complex:
        before, length, after = z.real.shape[:axis], z.real.shape[axis], z.real.shape[axis + 1 :]
        z = z.map(lambda part: part.reshape((math.prod(before), length, math.prod(after))))
        z = self.arranged(z, working, function)
        return z.map(lambda part: part.reshape((*before, part.shape[1], *after)))

    def arranged(self, z: Complex, working: int, function: Callable[[Complex], Complex]) -> Complex:
        """Calls `function`, which makes a complex transform of `working` elements, in the best layout."""
        outer, length, inner = z.real.shape
        if not _suits_outer_lanes(estimate(outer), working, estimate(inner)):
            return function(z)
        z = function(z.map(lambda part: part.transpose((1, 0, 2)).reshape((1, length, outer * inner))))
        return z.map(lambda part: part.reshape((part.shape[1], outer, inner)).transpose((1, 0, 2)))

    def forward(self, z: Complex, scale: float = 1) -> Complex:
        return self._bluestein(z, scale) if radices(z.real.shape[1]) is None else self.factored(z, scale)

    def backward(self, z: Complex, scale: float = 1) -> Complex:
        """Exchanging the parts before and after a transform gives its inverse, but for a factor."""
        return self.forward(z.swapped(), scale).swapped()

    def of_real(self, z: Complex) -> Complex:
        length, x = z.real.shape[1], z.real
        if length % 2:
            return self.forward(z).map(lambda part: part.slice(1, 0, length // 2 + 1))
        both = self.forward(Complex(x.slice(1, 0, length, 2), x.slice(1, 1, length, 2)), 0.5)
        around = both.map(lambda part: concatenate([part, part.slice(1, 0, 1)], 1))
        return _untangled(around, -1j * roots_of_unity(np.arange(length // 2 + 1), length))

    def to_real(self, z: Complex, length: int, scale: float) -> Complex:
        """Entries that are their own mirror image count as real. The result's other part means nothing."""
        mirrored = z.map(lambda part: part.slice(1, 1, (length + 1) // 2))
        z = Complex(z.real, mirrored.imag.pad(1, 1, 1 - length % 2))
        if length % 2:
            real = concatenate([z.real, mirrored.real.reverse(1)], 1)
            return self.backward(Complex(real, concatenate([z.imag, -mirrored.imag.reverse(1)], 1)), scale)
        both = _untangled(z, 1j * roots_of_unity(-np.arange(length // 2 + 1), length))
        both = self.backward(both.map(lambda part: part.slice(1, 0, length // 2)), scale)
        x = stack(list(both), 2).reshape((z.real.shape[0], length, z.real.shape[2]))
        return Complex(x, x)

    def factored(self, z: Complex, scale: float) -> Complex:
        """The forward transform, for a length that has `radices`."""
        outer, length, inner = z.real.shape
        first = _first_part(length, estimate(inner))[1]
        whole = stack(list(z), 1).reshape((outer, 2, 1, length, inner))
        if first > 1:
            whole = _stages(whole.reshape((outer, 2, 1, length * inner, 1)), first, inner)
            whole = whole.reshape((outer, 2, first, length // first, inner)).transpose((0, 1, 3, 2, 4))
            whole = whole.reshape((outer, 2, 1, length // first, first * inner))
        whole = _stages(whole, length // first, 1).reshape((outer, 2, length, inner))
        z = Complex(whole.at(1, 0), whole.at(1, 1))
        return z if scale == 1 else z.scaled(scale)

    def filtered(self, z: Complex, spectrum: Array, scale: float) -> Complex:
        """Multiplies by constants between a forward transform and a backward one."""
        return self.backward(times(self.forward(z), spectrum, (1,)), scale)

    def _bluestein(self, z: Complex, scale: float) -> Complex:
        """Since 2jk = j^2 + k^2 - (k - j)^2, a transform is a convolution between two chirps."""
        length = z.real.shape[1]
        padded = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5))
        chirp = roots_of_unity(np.arange(length) ** 2, 2 * length)
        kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
        z = times(z, chirp, (1,)).map(lambda part: part.pad(1, 0, padded - length))
        z = self.filtered(z, np.fft.fft(kernel) / padded, scale)
        return times(z.map(lambda part: part.slice(1, 0, length)), chirp, (1,))


def _untangled(z: Complex, factors: Array) -> Complex:
    """Between the spectrum of a real signal and that of its even samples plus i times its odd ones."""
    real, imag = z.map(lambda part: part.reverse(1))
    return Complex(z.real + real, z.imag - imag) + times(Complex(z.real - real, z.imag + imag), factors, (1,))


def _suits_outer_lanes(outer: int, length: int, inner: int) -> bool:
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


def butterfly(zs: Sequence[Complex]) -> list[Complex]:
    """The transform across the list, whose length is even or a prime."""
    count, half = len(zs), len(zs) // 2
    if count % 2:
        return _odd_butterfly(zs)
    evens, odds = butterfly(zs[::2]), butterfly(zs[1::2])
    pairs = [_plus_and_minus(evens[k], odds[k], k, count) for k in range(half)]
    return [pair[side] for side in (0, 1) for pair in pairs]


def _plus_and_minus(z: Complex, w: Complex, power: int, order: int) -> tuple[Complex, Complex]:
    """z plus and minus w times a root of unity. A quarter turn only exchanges parts and signs."""
    if 4 * power == order:
        return Complex(z.real + w.imag, z.imag - w.real), Complex(z.real - w.imag, z.imag + w.real)
    if power:
        root = complex(roots_of_unity(np.array(power), order))
        w = Complex(w.real * root.real - w.imag * root.imag, w.real * root.imag + w.imag * root.real)
    return z + w, z - w


def _odd_butterfly(zs: Sequence[Complex]) -> list[Complex]:
    """Inputs j and n - j meet the same cosines and opposite sines, and so do outputs."""
    count, steps = len(zs), range(1, len(zs) // 2 + 1)
    sums, differences = [zs[j] + zs[-j] for j in steps], [zs[j] - zs[-j] for j in steps]
    pairs = []
    for k in steps:
        roots = roots_of_unity(k * np.array(steps), count)
        cosines = _total([zs[0], *map(Complex.scaled, sums, roots.real.tolist())])
        sines = _total([*map(Complex.scaled, differences, (-roots.imag).tolist())])
        pairs.append(_plus_and_minus(cosines, sines, 1, 4))
    return [_total([zs[0], *sums]), *(pair[0] for pair in pairs), *(pair[1] for pair in reversed(pairs))]


def _total(zs: Sequence[Complex]) -> Complex:
    return functools.reduce(operator.add, zs)


def roots_of_unity(powers: Array, order: int) -> Array:
    """exp(-2 pi i powers / order). Whole quarter turns are taken out in integers, and so exactly."""
    quarters, rest = np.divmod(4 * (powers % order) + order // 2, order)
    angle = (rest - order // 2) * (np.pi / 2 / order)
    roots: Array = (np.cos(angle) - 1j * np.sin(angle)) * np.array([1, -1j, -1, 1j])[quarters % 4]
    return roots


def constant_like(like: Tensor, array: Array) -> Tensor:
    return like.wrap(like.b.constant(array.astype(like.dtype.numpy)))


def times(z: Complex, factors: Array, axes: Axes) -> Complex:
    """Multiplies by constants that vary along these axes."""
    table = Complex(constant_like(z.real, factors.real), constant_like(z.real, factors.imag))
    return z * table.map(lambda part: part.broadcast(z.real.shape, axes))
