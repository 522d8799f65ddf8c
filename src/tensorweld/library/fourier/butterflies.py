"""Transforms of a few tensors, written out as sums, and products with roots of unity."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from tensorweld.ir.types import Array, Axes
from tensorweld.library.complex import Complex
from tensorweld.library.tensor import Tensor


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
