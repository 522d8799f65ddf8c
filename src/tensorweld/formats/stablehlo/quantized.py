"""What ops mean on quantized tensors, which are imported as their storage integers.

An op that computes has its operands dequantized and its results quantized, as the spec defines it. The passes
then turn products of dequantized operands into integer ones. Any other op works on the integers.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.stablehlo import collectives, control, movement, sharding
from tensorweld.formats.stablehlo.context import Handler, Handlers, ImportContext, Item
from tensorweld.formats.stablehlo.control import CUSTOM_CALLS
from tensorweld.formats.stablehlo.syntax import Quantization, Tensor, Type, quantization
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import clip

_MAKERS = frozenset({"iota", "dynamic_iota"})
_MOVES = {name.partition(".")[2] for name in movement.OPS} - _MAKERS - {"constant", "get_dimension_size"}
_CARRIERS = {name.partition(".")[2] for name in (*control.OPS, *collectives.OPS, *sharding.OPS)}
_CARRIERS |= {"bitcast_convert", "constant", "get_dimension_size"}
_CHOICES = frozenset({"clamp", "maximum", "minimum", "select"})
_COMBINERS = frozenset({"reduce", "reduce_window", "scatter", "select_and_scatter"})


def with_quantized(handler: Handler, types: Sequence[Type], ctx: ImportContext) -> Value | Sequence[Item]:
    """Runs an op's handler where some of its results, or of its operands' `types`, are quantized."""
    name = ctx.name.partition(".")[2]
    if name == "custom_call":
        if CUSTOM_CALLS.get(ctx.text("call_target_name")) is not control.pass_through:
            raise UnsupportedError("this custom call does not take quantized tensors")
        return handler(ctx)
    if name == "convert":
        raise ShapeError(
            "convert takes no quantized tensors", fix="use uniform_quantize or uniform_dequantize"
        )
    if name in _MOVES:
        return handler(_converted(ctx, types, [*ctx.declared[:1]] * len(types)))
    if name in _COMBINERS and ctx.regions and ctx.regions[-1].arguments:
        return handler(_converted(ctx, types, _combined_types(ctx, name, types)))
    is_chlo = name == "composite" and ctx.text("name").startswith("chlo.")
    if (name in _CARRIERS and not is_chlo) or ctx.regions or (name in _CHOICES and _are_alike(ctx, types)):
        return handler(ctx)
    return _through_floats(handler, types, ctx)


def _are_alike(ctx: ImportContext, types: Sequence[Type]) -> bool:
    """Whether choosing among the integers is the same as choosing among what they stand for."""
    numbers = [x for x in (*types, *ctx.declared) if not isinstance(x, Tensor) or x.dtype is not DType.BOOL]
    return len(set(map(quantization, numbers))) == 1


def _combined_types(ctx: ImportContext, name: str, types: Sequence[Type]) -> list[Type]:
    """The type that the combining region wants each operand in."""
    wanted = [argument.type for argument in ctx.regions[-1].arguments]
    count = len(wanted) // 2
    if name == "scatter":
        return [*wanted[:count], *types[count : count + 1], *wanted[count:]]
    return [*types[:1], *wanted] if name == "select_and_scatter" else wanted


def _converted(ctx: ImportContext, types: Sequence[Type], wanted: Sequence[Type]) -> ImportContext:
    """With each quantized operand in the element type that is wanted of it."""
    if not ctx.declared or len(wanted) != len(types):
        return ctx  # The handler says what is wrong.
    if quantization(ctx.declared[0]) and not any(map(quantization, types)):
        raise ShapeError(f"{ctx.name} cannot make a quantized tensor of plain ones")
    items = list(ctx.operands)
    for at, (old, new) in enumerate(zip(types, wanted, strict=True)):
        source, target = quantization(old), quantization(new)
        if source is None or source == target:
            continue
        if target is None or not isinstance(new, Tensor) or (source.axis is None) != (target.axis is None):
            raise ShapeError(f"{ctx.name} cannot turn {old} into {new}")
        if source.axis is None:
            items[at] = _quantized(ctx.b, _dequantized(ctx.b, items[at], source), target, new.dtype)
        elif set(zip(source.scales, source.zeros, strict=True)) != set(
            zip(target.scales, target.zeros, strict=True)
        ):
            raise ShapeError(f"{ctx.name} cannot change the scales or zero points of {old}")
    return replace(ctx, items=items)


def _through_floats(handler: Handler, types: Sequence[Type], ctx: ImportContext) -> Sequence[Item]:
    b = ctx.b
    pairs = zip(ctx.operands, map(quantization, types), strict=True)
    floats = [_dequantized(b, x, type) if type else x for x, type in pairs]
    declared = [
        Tensor(x.quantization.expressed, x.shape) if isinstance(x, Tensor) and x.quantization else x
        for x in ctx.declared
    ]
    made = handler(replace(ctx, items=floats, declared=declared))
    results: list[Item] = [made] if isinstance(made, Value) else [*made]
    for at, (x, type) in enumerate(zip(results, ctx.declared, strict=False)):
        if isinstance(x, Value) and isinstance(type, Tensor) and type.quantization:
            results[at] = _quantized(b, x, type.quantization, type.dtype)
    return results


def _spread(x: t.Tensor, numbers: Sequence[float], axis: int | None) -> t.Tensor:
    if axis is not None and x.shape[axis : axis + 1] != (len(numbers),):
        raise ShapeError(f"dimension {axis} of {x.value.type} does not have one slice for each of its scales")
    if axis is None or len(set(numbers)) == 1:
        return x.like(numbers[0])
    return x.wrap(x.b.constant(np.array(numbers).astype(x.dtype.numpy))).broadcast(x.shape, (axis,))


def _dequantized(b: Builder, value: Value, type: Quantization) -> Value:
    quantized = t.Tensor(b, value)
    if any(type.zeros):
        quantized = quantized.astype(DType.I32 if value.dtype.bits < 32 else DType.I64)
        quantized -= _spread(quantized, type.zeros, type.axis)
    whole = quantized.astype(type.expressed)
    return (whole * _spread(whole, type.scales, type.axis)).value


def _quantized(b: Builder, value: Value, type: Quantization, storage: DType) -> Value:
    """Unlike ONNX, the spec adds the zero point before it rounds. That matters for ties."""
    if value.dtype is not type.expressed:
        raise ShapeError(f"a quantized type that expresses {type.expressed} cannot hold {value.type}")
    x = t.Tensor(b, value)
    x /= _spread(x, type.scales, type.axis)
    if any(type.zeros):
        x += _spread(x, type.zeros, type.axis)
    quantized = t.round_even(x).astype(storage)
    if type.limits != storage.limits:
        quantized = clip(quantized, type.limits[0], type.limits[1])
    return quantized.value


def _unchanged(ctx: ImportContext) -> Value:
    """Both ops are the identity between the dequantizing and the quantizing that surround them."""
    if not ctx.operand.dtype.is_float:
        raise ShapeError(f"{ctx.name} takes floats or a quantized tensor, not {ctx.operand.type}")
    return ctx.operand


OPS: Handlers = {"stablehlo.uniform_dequantize": _unchanged, "stablehlo.uniform_quantize": _unchanged}
