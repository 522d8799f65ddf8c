"""`np.fft`, convolution and interpolation."""

import math
import operator
from functools import partial, reduce
from typing import Any, Final

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.sizes import same
from tensorweld.ir.types import DType
from tensorweld.library import arrays as library
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import move_axis, sort, with_rank
from tensorweld.library.fft import fft
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import Length, as_tensor, element_type
from tensorweld.numpy.functions import operands
from tensorweld.numpy.functions.joining import roll
from tensorweld.numpy.functions.operands import implements, static
from tensorweld.numpy.functions.ordering import searchsorted
from tensorweld.numpy.functions.products import product
from tensorweld.numpy.functions.ufuncs import call, divide, multiply

# `np.fft`. A transform over several axes is one along each in turn.

# The power of the length that each norm multiplies a forward transform by, and divides an inverse by.
_NORMS: Final = {None: 0.0, "backward": 0.0, "ortho": -0.5, "forward": -1.0}
_OPPOSITES: Final = {None: "forward", "backward": "forward", "forward": "backward"}

_FEW_TAPS: Final = 16  # A sum of so few shifted slices fuses with its neighbours.


def _transform(
    kind: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: None = None
) -> Tensor:
    operands.only("norm", norm, *_NORMS)
    x = as_tensor(a)
    at = operands.one_axis(axis, x.rank)
    default = 2 * (x.shape[at] - 1) if kind == "IRFFT" else x.shape[at]
    length = default if n is None else operator.index(static(n, "n"))
    if length < 1:
        raise ValueError(f"a transform needs at least one point, not {length}")
    if kind == "RFFT" and x.dtype.is_complex:
        raise TypeError("the input must be real")
    spectrum = element_type(np.result_type(x.dtype.numpy, 1j))
    result = element_type(np.result_type(x.dtype.real.numpy, 1.0)) if kind == "IRFFT" else spectrum
    needed = length // 2 + 1 if kind == "IRFFT" else length
    x = operands.part(x.astype(spectrum.real if kind == "RFFT" else spectrum), at, 0, needed)
    x = move_axis(x.pad(at, 0, needed - x.shape[at]), at, x.rank - 1)
    y = move_axis(x.wrap(fft(x.b, x.value, kind, (length,))), x.rank - 1, at)
    if power := _NORMS[norm]:
        y = operands.scaled(y, length ** (-power if kind.startswith("I") else power))
    return y.astype(result)


def _transform_axes(
    kind: str, a: Any, s: Any = None, axes: Any = None, norm: Any = None, out: None = None
) -> Tensor:
    x = as_tensor(a)
    if axes is None:
        axes = range(x.rank) if s is None else range(-len(s), 0)
    axes = normalize_axis_tuple(static(axes, "axes"), x.rank, allow_duplicate=True)
    lengths = [None] * len(axes) if s is None else list(static(s, "s"))
    if len(lengths) != len(axes) or ("R" in kind and not axes):
        raise ValueError("`s` and `axes` must have one length, which for a real transform is not zero")
    steps = [
        (kind.replace("R", ""), x.shape[at] if n == -1 else n, at)
        for n, at in zip(lengths, axes, strict=True)
    ]
    if steps:
        steps[-1] = (kind, *steps[-1][1:])
    for each, n, at in steps if kind == "IRFFT" else reversed(steps):
        x = _transform(each, x, n, at, norm)
    return x


def _transform_plane(
    kind: str, a: Any, s: Any = None, axes: Any = (-2, -1), norm: Any = None, out: None = None
) -> Tensor:
    return _transform_axes(kind, a, s, axes, norm)


operands.TABLE.update(
    {
        f"fft.{kind.lower()}{suffix}": partial(form, kind)
        for kind in ("FFT", "IFFT", "RFFT", "IRFFT")
        for suffix, form in (("", _transform), ("2", _transform_plane), ("n", _transform_axes))
    }
)


@implements("fft.hfft")
def hfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: None = None) -> Tensor:
    return _transform("IRFFT", t.conj(as_tensor(a)), n, axis, _OPPOSITES.get(norm, norm))


@implements("fft.ihfft")
def ihfft(a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: None = None) -> Tensor:
    return t.conj(_transform("RFFT", a, n, axis, _OPPOSITES.get(norm, norm)))


def _shift(direction: int, x: Any, axes: Any = None) -> Tensor:
    y = as_tensor(x)
    for at in range(y.rank) if axes is None else normalize_axis_tuple(axes, y.rank, allow_duplicate=True):
        y = roll(y, direction * (y.shape[at] // 2), at)
    return y


operands.TABLE.update({"fft.fftshift": partial(_shift, 1), "fft.ifftshift": partial(_shift, -1)})


def _frequencies(real: bool, n: int, d: Any = 1.0, device: Any = None) -> Tensor:
    operands.only("device", device, None, "cpu")
    n = n.size if isinstance(n, Length) else operator.index(static(n, "n"))
    if n < 1:
        raise ValueError(f"a transform needs at least one point, not {n}")
    steps = operands.positions((n // 2 + 1 if real else n,))
    cycles = steps if real else t.where(steps < (n + 1) // 2, steps, steps - n)
    return multiply(cycles.astype(DType.F64), divide(1.0, multiply(n, d)))


operands.TABLE.update(
    {"fft.fftfreq": partial(_frequencies, False), "fft.rfftfreq": partial(_frequencies, True)}
)


# Convolution and interpolation in one dimension.


def _vectors(a: Any, v: Any, mode: str) -> list[Tensor]:
    operands.only("mode", mode, "valid", "same", "full")
    xs = [with_rank(x, 1) for x in operands.arrays(a, v)]
    if any(x.rank != 1 or not x.shape[0] for x in xs):
        raise ShapeError(f"the operands must be vectors, and not empty: not {xs[0].shape} and {xs[1].shape}")
    return xs


@implements("convolve")
def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    x, y = _vectors(a, v, mode)
    long, short = (x, y) if x.shape[0] >= y.shape[0] else (y, x)
    return product(partial(_slide, mode), (long, short.reverse(0)))


@implements("correlate")
def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    x, y = _vectors(a, v, mode)
    if x.shape[0] >= y.shape[0]:
        return product(partial(_slide, mode), (x, t.conj(y)))
    return product(partial(_slide, mode), (t.conj(y), x)).reverse(0)


def _slide(mode: str, signal: Tensor, kernel: Tensor) -> Tensor:
    x, taps = (each.astype(each.dtype.accumulator) for each in (signal, kernel))
    n, m = x.shape[0], taps.shape[0]
    inside = n - m + 1
    if library.longest(m) <= _FEW_TAPS:
        middle = reduce(operator.add, (x.slice(0, k, k + inside) * taps.at(0, k) for k in range(m)))
    else:
        op = ops.Convolution(layers.sliding([1], [0], [0], [1]))
        middle = x.wrap(x.b.add(op, x.reshape((1, n, 1)).value, taps.reshape((m, 1, 1)).value)).reshape(
            (inside,)
        )
    before, after = {"valid": (0, 0), "same": (m // 2, (m - 1) // 2), "full": (m - 1, m - 1)}[mode]
    pieces = [_overhanging(x, taps, -before, before), middle, _overhanging(x, taps, inside, after)]
    return t.concatenate([piece for piece in pieces if not same(piece.shape[0], 0)], 0).astype(signal.dtype)


def _overhanging(x: Tensor, taps: Tensor, start: int, count: int) -> Tensor:
    """Padding with zeros would not do, since a tap may be infinite."""
    shape = (taps.shape[0], count)
    index = operands.positions(shape, 0) + operands.positions(shape, 1) + start
    products = library.take(x, index, 0) * taps.broadcast(shape, (0,))
    return t.where(library.in_range(index, x.shape[0]), products, 0).sum((0,))


@implements("interp")
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Tensor:
    at, knots, values = (
        operands.cast(x, DType.F64, "safe"),
        operands.cast(xp, DType.F64, "safe"),
        as_tensor(fp),
    )
    if knots.rank != 1 or knots.shape != values.shape or not knots.shape[0]:
        raise ShapeError(f"xp and fp must be vectors of one length, not {knots.shape} and {values.shape}")
    if values.dtype.is_complex:
        given = [None if each is None else as_tensor(each, DType.C128) for each in (values, left, right)]
        halves = ([None if each is None else half(each) for each in given] for half in (t.real, t.imag))
        return t.make_complex(*(interp(at, knots, f, low, high, period) for f, low, high in halves))
    values = values.astype(DType.F64)
    if period is not None:
        span = abs(as_tensor(period, DType.F64))
        operands.require(span != 0, "the period must not be zero")
        return interp(call("remainder", at, span), *_repeated(knots, values, span))
    last = knots.shape[0] - 1
    low = values.at(0, 0) if left is None else as_tensor(left, DType.F64)
    high = values.at(0, last) if right is None else as_tensor(right, DType.F64)
    inner = _interpolated(at, knots, values) if last else values.at(0, 0)
    return t.where(at < knots.at(0, 0), low, t.where(at > knots.at(0, last), high, inner))


def _repeated(knots: Tensor, values: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
    """One period, with a knot from each of its neighbours."""
    knots, values = sort(call("remainder", knots, span), 0, values)
    size = knots.shape[0]
    return (
        t.concatenate([knots.slice(0, size - 1, size) - span, knots, knots.slice(0, 0, 1) + span], 0),
        t.concatenate([values.slice(0, size - 1, size), values, values.slice(0, 0, 1)], 0),
    )


def _interpolated(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    index = searchsorted(knots, x, "right") - 1
    x0, x1, y0, y1 = (library.take(table, index + step, 0) for table in (knots, values) for step in (0, 1))
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    y = t.where(t.is_nan(y), slope * (x - x1) + y1, y)  # An infinite end gives NaN from one side only.
    y = t.where((x == x0) | (t.is_nan(y) & (y0 == y1)), y0, y)
    return t.where(t.is_nan(x), math.nan, y)
