"""Normalizations. Their statistics are in f32 at least, whatever `stash_type` allows."""

import math
from typing import Final

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.frontends.onnx.layers.operands import divide, images, shaped, wide
from tensorweld.frontends.onnx.site import Site, Table, normal_axes
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Axes, DType, other_axes
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, with_kept_axes
from tensorweld.library.layers import mean, per_channel, spread, standardize
from tensorweld.library.tensor import Tensor


def _epsilon(site: Site) -> float:
    return site.number("epsilon", 1e-5)


def _stashed(site: Site, x: Tensor) -> Tensor:
    return x.astype(DType.F64) if site.dtype("stash_type", DType.F32) is DType.F64 else wide(x)


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    centre = mean(x, axes)
    centred = x - spread(centre, x, axes)
    return centre, mean(centred * centred, axes)


def _batch_norm(site: Site) -> list[Tensor]:
    given = images(site, 1)
    x = given.reshape((*given.shape, 1)) if given.rank == 1 else given
    if not site.flag("spatial", True) or (site.opset < 14 and any(site.outputs[1:])):
        raise UnsupportedError("before opset 14, only spatial batch normalization for inference is supported")
    scale, bias, *stored = (shaped(site.input(k), x.shape[1:2], f"input {k}") for k in range(1, 5))
    if not site.flag("training_mode"):
        if any(site.outputs[1:]):
            raise ShapeError("the running mean and variance are outputs only in training mode")
        return [layers.batch_norm(x, scale, bias, stored[0], stored[1], _epsilon(site)).reshape(given.shape)]
    own, momentum = _moments(wide(x), other_axes(x.rank, (1,))), site.number("momentum", 0.9)
    running = [
        (old.astype(new.dtype) * momentum + new * (1 - momentum)).astype(old.dtype)
        for old, new in zip(stored, own, strict=True)
    ]
    return [layers.batch_norm(x, scale, bias, *own, _epsilon(site)).reshape(given.shape), *running]


def _trailing_axes(site: Site, x: Tensor) -> Axes:
    return tuple(range(site.axis(x.rank, -1), x.rank))


def _layer_norm(site: Site) -> list[Tensor | None]:
    x, bias = site.input(0), site.optional(2)
    axes = _trailing_axes(site, x)
    result, *statistics = standardize(_stashed(site, x), axes, _epsilon(site))
    result *= broadcast_to(site.input(1).astype(result.dtype), x.shape)
    if bias is not None:
        result += broadcast_to(bias.astype(result.dtype), x.shape)
    stash = site.dtype("stash_type", DType.F32)
    return [
        result.astype(x.dtype),
        *(with_kept_axes(each, x.shape, axes).astype(stash) for each in statistics),
    ]


def _rms_norm(site: Site) -> Tensor:
    x, scale = _stashed(site, site.input(0)), site.input(1)
    axes = _trailing_axes(site, x)
    result = x * spread(1 / t.sqrt(mean(x * x, axes) + _epsilon(site)), x, axes)
    return (result * broadcast_to(scale.astype(x.dtype), x.shape)).astype(scale.dtype)


def _scaled_and_shifted(site: Site, x: Tensor) -> Tensor:
    """By inputs 1 and 2, along axis 1."""
    scale, bias = (
        per_channel(shaped(site.input(k), x.shape[1:2], f"input {k}").astype(x.dtype), x) for k in (1, 2)
    )
    return (x * scale + bias).astype(site.input(0).dtype)


def _instance_norm(site: Site) -> Tensor:
    x = images(site, 2)
    return _scaled_and_shifted(site, standardize(x, tuple(range(2, x.rank)), _epsilon(site))[0])


def _group_norm(site: Site) -> Tensor:
    x, groups = images(site, 2), site.integer("num_groups")
    size = divide(x.shape[1], groups, "channels") * math.prod(x.shape[2:])
    result = standardize(_stashed(site, x).reshape((x.shape[0], groups, size)), (2,), _epsilon(site))[0]
    # Before opset 21 there is a scale and a bias for each group, not for each channel.
    return _scaled_and_shifted(site, result if site.opset < 21 else result.reshape(x.shape)).reshape(x.shape)


def _lp_norm(site: Site) -> Tensor:
    x, order = wide(site.input(0)), site.integer("p", 2)
    axes = (site.axis(x.rank, -1),)
    if order not in (1, 2):
        raise ShapeError(f"p must be 1 or 2, but is {order}")
    norm = spread(abs(x).sum(axes) if order == 1 else t.sqrt((x * x).sum(axes)), x, axes)
    return t.where(norm == 0, 0, x / norm).astype(site.input(0).dtype)


def _mean_variance_norm(site: Site) -> Tensor:
    x = wide(site.input(0))
    axes = tuple(sorted(normal_axes(site.integers("axes", (0, 2, 3)) or range(x.rank), x.rank)))
    centre, variance = _moments(x, axes)
    deviation = t.sqrt(variance) + site.number(
        "epsilon", 1e-9 if site.opset >= 29 else 0
    )  # ONNX Runtime adds none.
    return ((x - spread(centre, x, axes)) / spread(deviation, x, axes)).astype(site.input(0).dtype)


def _local_response_norm(site: Site) -> Tensor:
    x, size = wide(images(site, 2)), site.integer("size")
    if size < 1:
        raise ShapeError(f"size must be at least 1, but is {size}")
    # The channels become an axis of space, for a pool to slide along.
    squares = (x * x).reshape((x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    window = layers.sliding((1, 1), ((size - 1) // 2, 0), (size // 2, 0), (1, 1))
    nearby = layers.pool(Fn.ADD, squares, (size, 1), window).reshape(x.shape)
    base = site.number("bias", 1.0) + site.number("alpha", 1e-4) / size * nearby
    return (x / base ** site.number("beta", 0.75)).astype(site.input(0).dtype)


OPS: Final[Table] = {
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _rms_norm,
    "InstanceNormalization": _instance_norm,
    "GroupNormalization": _group_norm,
    "LpNormalization": _lp_norm,
    "MeanVarianceNormalization": _mean_variance_norm,
    "LRN": _local_response_norm,
}
