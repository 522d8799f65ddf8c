"""The ops of classical machine learning and of signal processing."""

from collections.abc import Sequence
from typing import Final

import numpy as np

from tensorweld.errors import LimitError, ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import ImportContext, Table, normal_axis
from tensorweld.formats.onnx.layers import divide, images, ranked, shaped
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.types import DType
from tensorweld.library import arrays
from tensorweld.library import tensor as t
from tensorweld.library.fft import fft
from tensorweld.library.tensor import Tensor

_LARGEST = 1 << 27  # Elements of a transform or a matrix, whose tables are made while compiling.

# The numeric ops of ai.onnx.ml, whose inputs are [samples, features] or one sample.


def _by_features(ctx: ImportContext, numbers: Sequence[float], x: Tensor) -> Tensor:
    """From a number for each feature, or one for all."""
    if len(numbers) not in (1, *x.shape[-1:]):
        raise ShapeError(f"{len(numbers)} numbers do not match the features of {x.value.type}")
    return arrays.broadcast_to(ctx.constant(np.squeeze(np.array(numbers))).astype(x.dtype), x.shape)


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.astype(DType.F32)


def _extract(ctx: ImportContext) -> Tensor:
    x, indices = images(ctx, 1), ctx.input(1)
    ctx.require(arrays.in_range(indices, x.shape[-1]), "a feature's index is out of range")
    x = arrays.with_rank(x, 2)
    return arrays.take(x, arrays.flat(indices), x.rank - 1)


def _binarize(ctx: ImportContext) -> Tensor:
    x = ctx.input(0)
    if x.dtype.is_float:
        ctx.require(~t.is_nan(x), "a feature is NaN", Fault.VALUE)
    return (x.astype(DType.F64) > ctx.number("threshold", 0.0)).astype(x.dtype)


def _scale(ctx: ImportContext) -> Tensor:
    x = _real(ctx.input(0))
    offset, scale = ctx.numbers("offset", (0.0,)), ctx.numbers("scale", (1.0,))
    return ((x - _by_features(ctx, offset, x)) * _by_features(ctx, scale, x)).astype(DType.F32)


def _impute(ctx: ImportContext) -> Tensor:
    x = ctx.input(0)
    if x.dtype.is_float:
        missing, values = ctx.number("replaced_value_float", 0.0), ctx.numbers("imputed_value_floats")
        absent = t.is_nan(x) if np.isnan(missing) else x == missing
    else:
        values = ctx.integers("imputed_value_int64s")
        absent = x.astype(DType.I64) == ctx.integer("replaced_value_int64", 0)
    return t.where(absent, _by_features(ctx, values, x), x)


def _normalize(ctx: ImportContext) -> Tensor:
    x = _real(ranked(ctx.input(0), (1, 2), "the input"))
    axes, order = (x.rank - 1,), ctx.choice("norm", "MAX", {"MAX": None, "L1": 1, "L2": 2})
    size = arrays.spread(arrays.norm(x, axes, order) if order else x.reduce(Fn.MAXIMUM, axes), x, axes)
    return t.where(size == 0, x, x / size).astype(DType.F32)


def _regress(ctx: ImportContext) -> Tensor:
    x = ranked(ctx.input(0), (1, 2), "the input").astype(DType.F32)
    ctx.choice("post_transform", "NONE", {"NONE": None})
    coefficients, targets = np.array(ctx.numbers("coefficients"), np.float32), ctx.integer("targets", 1)
    weights = coefficients.reshape(targets, divide(coefficients.size, targets, "coefficients"))
    result = arrays.matmul(arrays.with_rank(x, 2), ctx.constant(weights.T))
    intercepts = ctx.numbers("intercepts", ())  # ONNX Runtime ignores them unless each target has one.
    return result + _by_features(ctx, intercepts, result) if len(intercepts) == targets else result


# Fourier transforms and the mel scale. A last axis of 1 holds real numbers, and one of 2 complex ones.


def _numbers(x: Tensor) -> Tensor:
    if x.shape[-1] not in (1, 2):
        raise ShapeError(f"the last axis of {x.value.type} must have 1 element, or 2 for complex numbers")
    x = arrays.wide(x)
    return x.at(-1, 0) if x.shape[-1] == 1 else t.make_complex(x.at(-1, 0), x.at(-1, 1))


def _parts(z: Tensor) -> Tensor:
    return t.stack([t.real(z), t.imag(z)] if z.dtype.is_complex else [z], -1)


def _transform(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis, which is first cut or padded to fit."""
    if not 1 <= length <= _LARGEST:
        raise ShapeError(f"a transform's length must be from 1 to {_LARGEST}, but is {length}")
    if onesided and x.dtype.is_complex != inverse:
        raise ShapeError("a one-sided transform takes real numbers, and its inverse complex ones")
    if not onesided and not x.dtype.is_complex:
        x = t.make_complex(x, x.like(0))
    x = x.pad(-1, 0, (length // 2 + 1 if onesided and inverse else length) - x.shape[-1])
    return x.wrap(fft(x.b, x.value, "I" * inverse + "R" * onesided + "FFT", (length,)))


def _dft(ctx: ImportContext) -> Tensor:
    given, inverse, onesided = images(ctx, 2), ctx.flag("inverse"), ctx.flag("onesided")
    named = ctx.integer("axis", 1 if ctx.opset < 20 else -2)
    axis = normal_axis(named if ctx.optional(2) is None else ctx.known_number(2), given.rank)
    if axis == given.rank - 1:
        raise ShapeError("the last axis holds the parts of a number, and cannot be transformed")
    usual = 2 * (given.shape[axis] - 1) if inverse and onesided else given.shape[axis]
    length, last = int(usual) if ctx.optional(1) is None else ctx.known_number(1), given.rank - 2
    bins, given_bins = length // 2 + 1, given.shape[axis]
    if inverse and onesided and (given_bins > bins or (given_bins < bins and length % 2 == 0)):
        raise UnsupportedError(
            f"runtimes disagree on how {given_bins} frequencies give {length} samples", fix=f"give it {bins}"
        )
    result = _transform(arrays.move_axis(_numbers(given), axis, last), length, inverse, onesided)
    return _parts(arrays.move_axis(result, last, axis)).astype(given.dtype)


def _stft(ctx: ImportContext) -> Tensor:
    signal, step, window = ranked(ctx.input(0), (3,), "the signal"), ctx.known_number(1), ctx.optional(2)
    length = signal.shape[1] if window is None else ranked(window, (1,), "the window").shape[0]
    length = int(length) if ctx.optional(3) is None else ctx.known_number(3)
    if step < 1 or not 1 <= length <= signal.shape[1]:
        raise ShapeError(f"frames of {length}, {step} apart, do not fit a signal of {signal.shape[1]}")
    shape = ((signal.shape[1] - length) // step + 1, length)
    positions = t.iota(ctx.b, DType.I64, shape, 0) * step + t.iota(ctx.b, DType.I64, shape, 1)
    frames = arrays.take(arrays.wide(signal), positions, 1)
    if window is not None:
        frames *= arrays.wide(shaped(window, (length,), "the window")).broadcast(frames.shape, (2,))
    return _parts(_transform(_numbers(frames), length, False, ctx.flag("onesided", True))).astype(
        signal.dtype
    )


def _mel_weights(ctx: ImportContext) -> Tensor:
    """Triangles between whole frequency bins, which are evenly spaced in mels."""
    bands, length, rate, lowest, highest = (ctx.known_number(index) for index in range(5))
    bins = length // 2 + 1
    if min(bands, length) < 0 or rate < 1 or not 0 <= lowest <= highest <= rate:
        raise ShapeError("the sizes must not be negative, and the edges must rise from 0 to the sample rate")
    if (bands + 2) * bins > _LARGEST:
        raise LimitError(f"the matrix would have more than {_LARGEST} elements")
    low, high = np.log1p(np.array([lowest, highest], float) / 700)
    hertz = 700 * np.expm1(low + np.arange(bands + 2) * (high - low) / (bands + 2))
    edges = (length + 1) * hertz // rate
    if edges[-1] > bins:
        raise ShapeError(f"the upper edge of {highest} Hz is above half the sample rate")
    at, left, peak, right = np.arange(bins)[:, None], edges[:-2], edges[1:-1], edges[2:]
    rising, falling = (at - left) / np.maximum(peak - left, 1), (right - at) / np.maximum(right - peak, 1)
    weights = np.maximum(np.where(at == peak, 1, np.where(at < peak, rising, falling)), 0)
    return ctx.constant(weights).astype(ctx.dtype("output_datatype", DType.F32))


OPS: Final[Table] = {
    "ai.onnx.ml.ArrayFeatureExtractor": _extract,
    "ai.onnx.ml.Binarizer": _binarize,
    "ai.onnx.ml.Scaler": _scale,
    "ai.onnx.ml.Imputer": _impute,
    "ai.onnx.ml.Normalizer": _normalize,
    "ai.onnx.ml.LinearRegressor": _regress,
    "DFT": _dft,
    "STFT": _stft,
    "MelWeightMatrix": _mel_weights,
}
