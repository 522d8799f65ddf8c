"""The numeric ops of ai.onnx.ml, whose inputs are [samples, features] or one sample."""

from collections.abc import Callable, Sequence
from typing import Final

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.frontends.onnx.layers.operands import divide, images, ranked
from tensorweld.frontends.onnx.site import Site, Table
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, matmul
from tensorweld.library.indexing import in_range, take
from tensorweld.library.layers import spread
from tensorweld.library.tensor import Tensor


def _by_features(site: Site, numbers: Sequence[float], x: Tensor) -> Tensor:
    """From a number for each feature, or one for all."""
    if len(numbers) not in (1, *x.shape[-1:]):
        raise ShapeError(f"{len(numbers)} numbers do not match the features of {x.value.type}")
    return broadcast_to(site.constant(np.squeeze(np.array(numbers))).astype(x.dtype), x.shape)


def _real(x: Tensor) -> Tensor:
    return x if x.dtype.is_float else x.astype(DType.F32)


def _extract(site: Site) -> Tensor:
    x, indices = images(site, 1), site.input(1)
    site.require(in_range(indices, x.shape[-1]), "a feature's index is out of range")
    x = x.reshape((1, *x.shape)) if x.rank == 1 else x
    return take(x, indices.reshape((indices.value.type.size,)), x.rank - 1)


def _binarize(site: Site) -> Tensor:
    x = site.input(0)
    if x.dtype.is_float:
        site.require(~t.is_nan(x), "a feature is NaN", Fault.VALUE)
    return (x.astype(DType.F64) > site.number("threshold", 0.0)).astype(x.dtype)


def _scale(site: Site) -> Tensor:
    x = _real(site.input(0))
    offset, scale = site.numbers("offset", (0.0,)), site.numbers("scale", (1.0,))
    return ((x - _by_features(site, offset, x)) * _by_features(site, scale, x)).astype(DType.F32)


def _impute(site: Site) -> Tensor:
    x = site.input(0)
    if x.dtype.is_float:
        missing, values = site.number("replaced_value_float", 0.0), site.numbers("imputed_value_floats")
        absent = t.is_nan(x) if np.isnan(missing) else x == missing
    else:
        values = site.integers("imputed_value_int64s")
        absent = x.astype(DType.I64) == site.integer("replaced_value_int64", 0)
    return t.where(absent, _by_features(site, values, x), x)


def _normalize(site: Site) -> Tensor:
    x = _real(ranked(site.input(0), (1, 2), "the input"))
    axes = (x.rank - 1,)
    norms: dict[str, Callable[[], Tensor]] = {
        "MAX": lambda: x.reduce(Fn.MAXIMUM, axes),
        "L1": lambda: abs(x).sum(axes),
        "L2": lambda: t.sqrt((x * x).sum(axes)),
    }
    norm = spread(site.choice("norm", "MAX", norms)(), x, axes)
    return t.where(norm == 0, x, x / norm).astype(DType.F32)


def _regress(site: Site) -> Tensor:
    x = ranked(site.input(0), (1, 2), "the input").astype(DType.F32)
    site.choice("post_transform", "NONE", {"NONE": None})
    coefficients, targets = np.array(site.numbers("coefficients"), np.float32), site.integer("targets", 1)
    weights = coefficients.reshape(targets, divide(coefficients.size, targets, "coefficients"))
    result = matmul(x.reshape((1, *x.shape)) if x.rank == 1 else x, site.constant(weights.T))
    intercepts = site.numbers("intercepts", ())  # ONNX Runtime ignores them unless each target has one.
    return result + _by_features(site, intercepts, result) if len(intercepts) == targets else result


OPS: Final[Table] = {
    "ai.onnx.ml.ArrayFeatureExtractor": _extract,
    "ai.onnx.ml.Binarizer": _binarize,
    "ai.onnx.ml.Scaler": _scale,
    "ai.onnx.ml.Imputer": _impute,
    "ai.onnx.ml.Normalizer": _normalize,
    "ai.onnx.ml.LinearRegressor": _regress,
}
