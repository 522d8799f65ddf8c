"""`np.fft`. A transform over several axes is one along each in turn."""

import operator
from functools import partial
from typing import Any, Final

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from tensorweld.frontends.numpy.context import as_tensor, element_type
from tensorweld.frontends.numpy.functions.joining import roll
from tensorweld.frontends.numpy.functions.operands import one_axis, only, part, positions, scaled, static
from tensorweld.frontends.numpy.functions.registry import TABLE, implements
from tensorweld.frontends.numpy.functions.ufuncs import divide, multiply
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import move_axis
from tensorweld.library.fourier.fft import fft
from tensorweld.library.tensor import Tensor

# The power of the length that each norm multiplies a forward transform by, and divides an inverse by.
_NORMS: Final = {None: 0.0, "backward": 0.0, "ortho": -0.5, "forward": -1.0}
_OPPOSITES: Final = {None: "forward", "backward": "forward", "forward": "backward"}


def _transform(
    kind: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None, out: None = None
) -> Tensor:
    only("norm", norm, *_NORMS)
    x = as_tensor(a)
    at = one_axis(axis, x.rank)
    default = 2 * (x.shape[at] - 1) if kind == "IRFFT" else x.shape[at]
    length = default if n is None else operator.index(static(n, "n"))
    if length < 1:
        raise ValueError(f"a transform needs at least one point, not {length}")
    if kind == "RFFT" and x.dtype.is_complex:
        raise TypeError("the input must be real")
    spectrum = element_type(np.result_type(x.dtype.numpy, 1j))
    result = element_type(np.result_type(x.dtype.real.numpy, 1.0)) if kind == "IRFFT" else spectrum
    needed = length // 2 + 1 if kind == "IRFFT" else length
    x = part(x.astype(spectrum.real if kind == "RFFT" else spectrum), at, 0, needed)
    x = move_axis(x.pad(at, 0, needed - x.shape[at]), at, x.rank - 1)
    y = move_axis(x.wrap(fft(x.b, x.value, kind, (length,))), x.rank - 1, at)
    if power := _NORMS[norm]:
        y = scaled(y, length ** (-power if kind.startswith("I") else power))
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


TABLE.update(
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


TABLE.update({"fft.fftshift": partial(_shift, 1), "fft.ifftshift": partial(_shift, -1)})


def _frequencies(real: bool, n: int, d: Any = 1.0, device: Any = None) -> Tensor:
    only("device", device, None, "cpu")
    if operator.index(static(n, "n")) < 1:
        raise ValueError(f"a transform needs at least one point, not {n}")
    steps = positions((n // 2 + 1 if real else n,))
    cycles = steps if real else t.where(steps < (n + 1) // 2, steps, steps - n)
    return multiply(cycles.astype(DType.F64), divide(1.0, multiply(n, d)))


TABLE.update({"fft.fftfreq": partial(_frequencies, False), "fft.rfftfreq": partial(_frequencies, True)})
