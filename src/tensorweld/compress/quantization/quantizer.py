"""Holds the integer form of each set of weights, and rewrites any specialisation of the program with them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, TypeAlias

import numpy as np

from tensorweld.compress.layers import Layer, find_layers
from tensorweld.compress.quantization.activations import Scaling, Statistics, choose_scaling, grid
from tensorweld.compress.quantization.options import QuantizeOptions
from tensorweld.compress.quantization.weights import (
    TINY,
    QuantizedTable,
    Table,
    by_block,
    by_output,
    find_tables,
    look_up,
    rounded_rows,
    safe_qmax,
    widened,
)
from tensorweld.compress.source import Change, Compressed
from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, constant, pad
from tensorweld.library.layers import pool
from tensorweld.library.tensor import Tensor, where
from tensorweld.passes.dead_code import remove_dead_code
from tensorweld.passes.rewrite import rewrite

_FEWEST_WEIGHTS = 64
_LEAST_DEPTH = 4  # Each output gets a scale, which takes as much memory as four weights.
_FEWEST_CHANNELS = 4  # As many as one instruction multiplies.
_GREATEST_DEPTH = 1 << 16  # Beyond this, a sum of products of bytes could overflow.
_LARGEST_WEIGHT = 1e30  # Leaves room to multiply by a smoothing.

Quantizable: TypeAlias = Layer | Table

_NESTED: Final = "nested"


@dataclass(frozen=True, slots=True)
class QuantizedLayer:
    """The integer form of a layer. It does not depend on the shapes of the program's inputs."""

    quantized: ops.Constant  # Laid out as `Layer.matrix`.
    scales: Array
    bias: Array | None  # Makes up for what rounding the weights does to the mean of each output.
    block: int | None = None
    scaling: Scaling | None = None  # None if the input stays in float.
    qmax: int = 0  # The input's greatest quantized value.

    @property
    def how(self) -> str:
        weights = f"int{self.quantized.type.dtype.bits}"
        if not self.scaling:
            return f"{weights} weights" + (f", blocks of {self.block}" if self.block else "")
        kind = "static" if self.scaling.span else "dynamic"
        return f"{weights} {kind}" + (", 16-bit input" if self.qmax > 255 else "")


class LayerBuilder:
    """Builds quantized layers.

        %y = dot %x, %w      ->      %q = convert (%x / step + zero) : u8
                                     %y = convert (dot (%q - zero), %quantized : i32) * (step * scales)

    Each step but the product is elementwise, so the planner puts it in the epilogue of the layer before.

    Integers have no NaN. A static input keeps its greatest value for what is not finite, and a dynamic one
    has a scale that is NaN. Either way, the outputs that read it are NaN.

    It remembers the inputs that it has rounded, so that layers which read one share the work.
    """

    def __init__(self) -> None:
        self._rounded: dict[Hashable, tuple[Tensor, ...]] = {}

    def build(self, layer: Layer, form: QuantizedLayer, x: Tensor) -> Tensor:
        quantized = x.wrap(x.b.add(form.quantized))
        if not form.scaling:
            y = _with_float_input(layer, form, _rows(layer, x), quantized)
        elif form.scaling.span:
            y = self._static(layer, form, x, quantized.astype(DType.I32))
        else:
            y = self._dynamic(layer, form, x, quantized.astype(DType.I32))
        return layer.restored(y if form.bias is None else y + _along_last(form.bias, y))

    def _static(self, layer: Layer, form: QuantizedLayer, x: Tensor, quantized: Tensor) -> Tensor:
        assert form.scaling and form.scaling.span
        smoothing, (step, zero) = form.scaling.smoothing, grid(*form.scaling.span, form.qmax - 1)
        if (key := (x.value, layer.channel_axes, form.scaling)) not in self._rounded:
            rows = _rows(layer, x)
            factor = float(1 / step) if smoothing is None else _along_last(1 / (step * smoothing), rows)
            raised = rows * factor + (float(zero) + 0.5)
            clipped = t.where(raised < form.qmax - 1, raised, form.qmax - 1)
            narrow = t.where(t.is_finite(rows), clipped, form.qmax).astype(_input_type(form.qmax))
            integers = narrow.astype(DType.I32)
            is_lost = narrow.reduce(Fn.MAXIMUM, (rows.rank - 1,)) == form.qmax
            self._rounded[key] = integers - int(zero) if zero else integers, is_lost
        integers, is_lost = self._rounded[key]
        y = layer.apply(integers, quantized).astype(DType.F32)
        return y * _along_last(form.scales * step, y) + _along_first(_nan_where(layer, is_lost), y)

    def _dynamic(self, layer: Layer, form: QuantizedLayer, x: Tensor, quantized: Tensor) -> Tensor:
        assert form.scaling
        smoothing, op = form.scaling.smoothing, layer.convolution
        shared = (None, form.qmax) if smoothing is None else form.scaling
        if (key := (x.value, layer.channel_axes, op, shared)) not in self._rounded:
            rows = _rows(layer, x)
            rows = rows if smoothing is None else rows * _along_last(1 / smoothing, rows)
            is_lost = ~t.is_finite(rows).reduce(Fn.AND, (rows.rank - 1,))
            if op:  # The zero point differs from image to image, so the padding is rounded too.
                rows = t.where(t.is_finite(rows), rows, 0)  # Or the whole image's scale would be NaN.
                rows = pad(rows, (0, *op.sliding.low, 0), (0, *op.sliding.high, 0), _zero(rows))
            self._rounded[key] = *_by_own_range(rows, 1 if op else rows.rank - 1, form.qmax), is_lost
        integers, zero, step, is_lost = self._rounded[key]
        if op:
            sums = x.wrap(x.b.add(_unpadded(op), integers.value, quantized.value))
        else:
            sums = layer.apply(integers, quantized)
        totals = form.quantized.array.reshape(-1, layer.outputs).sum(0, dtype=np.int32)
        y = (sums - _along_first(zero, sums) * _along_last(totals, sums)).astype(DType.F32)
        y = y * _along_first(step, y) * _along_last(form.scales, y)
        return y + _along_first(_nan_where(layer, is_lost), y) if op else y


class Quantizer:
    def __init__(self, options: QuantizeOptions, calibrated: Mapping[Hashable, QuantizedLayer]) -> None:
        self.allowed: frozenset[Hashable] | None = None  # The units to quantize, if not all.
        self._options = options
        self._forms: dict[Hashable, QuantizedLayer] = {(key, False): x for key, x in calibrated.items()}
        self._rows: dict[Hashable, QuantizedTable] = {}

    def __call__(self, graph: Graph) -> Compressed:
        sites = find_sites(graph)
        if not (sites or self._forms or self._rows) and all(x.type.size for x in graph.parameters):
            raise nothing_to_quantize(graph)
        chosen = {x.node: x for x in sites if self.allowed is None or unit(x) in self.allowed}
        changes = [
            Change(x.node, self._how(x), partial(self._alone, x))
            if x.node in chosen
            else Change(x.node, "unchanged", None)
            for x in sites
        ]
        return Compressed(self._rewritten(graph, chosen, {}), changes)

    def switchable(self, graph: Graph, units: Sequence[Hashable]) -> Graph:
        """Takes a boolean for each unit after its own arguments, so that one compilation tries any choice."""
        switches = {each: Value(TensorType(DType.BOOL)) for each in units}
        graph = Graph((*graph.parameters, *switches.values()), graph.nodes, graph.results)
        return self._rewritten(graph, {x.node: x for x in find_sites(graph)}, switches)

    def _rewritten(
        self, graph: Graph, sites: Mapping[Node, Quantizable], switches: Mapping[Hashable, Value]
    ) -> Graph:
        builder, outermost = LayerBuilder(), set(graph.nodes)

        def rule(
            b: Builder, node: Node, operands: list[Value], regions: list[Graph]
        ) -> Sequence[Value] | None:
            results: Sequence[Value]
            if site := sites.get(node):
                x = Tensor(b, operands[node.operands.index(site.input)])
                results = [self._built(site, x, builder).value]
            elif switches and tuple(regions) != node.regions:
                results = b.node(node.op, operands, regions)
            else:
                return None
            if not switches or node not in outermost:
                return results
            switch = Tensor(b, switches[unit(site) if site else _NESTED])
            pairs = zip(results, b.node(node.op, operands, node.regions), strict=True)
            return [where(switch, Tensor(b, new), Tensor(b, old)).value for new, old in pairs]

        return remove_dead_code(rewrite(graph, rule))

    def _built(self, site: Quantizable, x: Tensor, builder: LayerBuilder) -> Tensor:
        if isinstance(site, Table):
            return look_up(site, self._rows_of(site), x)
        return builder.build(site, self._form_of(site), x)

    def _alone(self, site: Quantizable) -> Graph:
        b = Builder(site.node.where)
        return b.finish([self._built(site, Tensor(b, b.parameter(site.input.type)), LayerBuilder()).value])

    def _how(self, site: Quantizable) -> str:
        return (self._rows_of(site) if isinstance(site, Table) else self._form_of(site)).how

    def _form_of(self, layer: Layer) -> QuantizedLayer:
        if (key := (layer.key, layer.is_nested)) not in self._forms:
            self._forms[key] = uncalibrated(layer, self._options)
        return self._forms[key]

    def _rows_of(self, table: Table) -> QuantizedTable:
        if table.key not in self._rows:
            self._rows[table.key] = rounded_rows(table)
        return self._rows[table.key]


def unit(site: Quantizable) -> Hashable:
    """What stays in float or not as a whole. All that is inside loops and branches goes together."""
    return _NESTED if site.is_nested else site.key


def find_sites(graph: Graph) -> list[Quantizable]:
    tables = (table for table in find_tables(graph) if is_moderate(table.weights))
    return [*tables, *filter(is_quantizable, find_layers(graph))]


def nothing_to_quantize(graph: Graph) -> UnsupportedError:
    nodes = list(graph.all_nodes())
    products = [node for node in nodes if isinstance(node.op, ops.Dot | ops.Convolution)]
    narrow = (x.op.type for x in nodes if isinstance(x.op, ops.Constant) and x.op.type.dtype.is_integer)
    fix = ""
    has_narrow_weights = any(x.dtype.bits <= 8 and x.rank > 1 for x in narrow)
    if has_narrow_weights or any(x.results[0].dtype.is_integer for x in products):
        reason, fix = "its weights are already integers", "quantize the original float model"
    elif find_layers(graph):
        reason = "its layers are tiny, or have weights that are not finite"
    elif products:
        reason = "none of its products has one constant matrix of weights, the same at each use"
        fix = "if the weights are arguments, export the model with them as constants, as by closing over them"
    else:
        reason = "it has no matrix products, convolutions or embedding tables"
    return UnsupportedError(f"there is nothing to quantize in this program: {reason}", fix=fix)


def is_quantizable(layer: Layer) -> bool:
    size = layer.weights.type.size
    return size >= _FEWEST_WEIGHTS and size // layer.outputs >= _LEAST_DEPTH and is_moderate(layer.weights)


def is_moderate(weights: ops.Constant) -> bool:
    array = weights.array
    with np.errstate(invalid="ignore"):
        return float(array.min()) > -_LARGEST_WEIGHT and float(array.max()) < _LARGEST_WEIGHT


def is_watchable(layer: Layer) -> bool:
    """Whether calibration sees its input, and every weight meets its own channel of every row."""
    op = layer.convolution
    is_dense = not op or op.feature_groups * op.batch_groups * math.prod(op.sliding.input_dilation) == 1
    return is_dense and not layer.is_nested


def _suits_integers(layer: Layer, options: QuantizeOptions) -> bool:
    """Elsewhere they would be slower than floats. A loop, for one, widens its weights before it starts."""
    fits = layer.channels >= _FEWEST_CHANNELS and layer.weights.type.size // layer.outputs <= _GREATEST_DEPTH
    return options.mode != "weights" and is_watchable(layer) and fits


def uncalibrated(layer: Layer, options: QuantizeOptions) -> QuantizedLayer:
    return _forms([layer], None, Scaling() if _suits_integers(layer, options) else None, options)[0]


def calibrated(stats: Statistics, options: QuantizeOptions) -> dict[Hashable, QuantizedLayer]:
    layers = list(stats.layers.values())
    is_integer = all(_suits_integers(layer, options) for layer in layers)
    scaling = choose_scaling(stats, options) if is_integer else None
    return dict(zip(stats.layers, _forms(layers, stats, scaling, options), strict=True))


def _forms(
    layers: Sequence[Layer], stats: Statistics | None, scaling: Scaling | None, options: QuantizeOptions
) -> list[QuantizedLayer]:
    """For layers that read one input."""
    smoothing = None if scaling is None else scaling.smoothing
    factor = np.float32(1) if smoothing is None else smoothing[:, None]
    block = options.block if options.block and layers[0].channels >= min(options.block, 16) else None
    block = block and min(block, layers[0].channels)
    parts = []
    for layer in layers:
        matrix = layer.matrix() * factor
        if block:
            importance = _importance(stats) if stats else None
            quantized, scales = by_block(matrix, options.weight_bits, block, importance)
        else:
            quantized, scales = by_output(matrix, paired=bool(scaling) and options.activation_bits == 8)
        bias = None
        if stats:
            misses = np.tensordot(
                _coverage(layer), matrix - widened(quantized, scales, block), matrix.ndim - 2
            )
            bias = (stats.mean / np.ravel(factor)) @ misses
        parts.append((quantized, scales, bias))
    qmax = min(safe_qmax(part[0], options.activation_bits) for part in parts) if scaling else 0
    return [
        QuantizedLayer(ops.Constant.of(x), scales, bias, block, scaling, qmax) for x, scales, bias in parts
    ]


def _coverage(layer: Layer) -> Array:
    """For each tap of the window, the share of positions at which it meets the input and not the padding."""
    shares = np.ones((), np.float32)
    if op := layer.convolution:
        for axis, taps in enumerate(layer.weights.type.shape[:-2]):
            starts = np.arange(layer.output.shape[axis + 1]) * op.sliding.strides[axis] - op.sliding.low[axis]
            places = starts + np.arange(taps)[:, None] * op.sliding.window_dilation[axis]
            is_inside = (places >= 0) & (places < layer.input.shape[axis + 1])
            shares = shares[..., None] * is_inside.mean(1, dtype=np.float32)
    return shares


def _importance(stats: Statistics) -> Array:
    """Each channel's variance, raised so that none that was quiet during calibration is ignored."""
    variances = stats.sample.var(0, dtype=float)
    importance: Array = variances / (variances.mean() or 1.0) + 0.25
    return importance


def _nan_where(layer: Layer, is_lost: Tensor) -> Tensor:
    """NaN for each row of outputs that reads such a row of the input, and zero for the others."""
    if op := layer.convolution:
        channel = is_lost.astype(DType.U8).reshape((is_lost.shape[0], 1, *is_lost.shape[1:]))
        is_lost = pool(Fn.MAXIMUM, channel, layer.weights.type.shape[:-2], op.sliding).at(1, 0) != 0
    return t.where(is_lost, is_lost.astype(DType.F32).like(math.nan), 0)


def _rows(layer: Layer, x: Tensor) -> Tensor:
    return layer.rows(x).astype(DType.F32)


def _zero(like: Tensor) -> Tensor:
    return like.wrap(like.b.full(0, like.dtype))


def _along_last(array: Array, like: Tensor) -> Tensor:
    return broadcast_to(constant(like.b, array.astype(like.dtype.numpy)), like.shape)


def _along_first(x: Tensor, like: Tensor) -> Tensor:
    return x.broadcast(like.shape, tuple(range(x.rank)))


def _unpadded(op: ops.Convolution) -> ops.Convolution:
    zeros = (0,) * len(op.sliding.low)
    return replace(op, sliding=replace(op.sliding, low=zeros, high=zeros))


def _input_type(qmax: int) -> DType:
    return DType.U8 if qmax < 256 else DType.U16


def _truncated(raised: Tensor, qmax: int) -> Tensor:
    """Converting truncates and saturates, so it rounds what has been raised by a half."""
    dtype = _input_type(qmax)
    bounded = raised if qmax == dtype.limits[1] else t.minimum(raised, qmax)
    return bounded.astype(dtype).astype(DType.I32)


def _by_own_range(x: Tensor, kept: int, qmax: int) -> tuple[Tensor, Tensor, Tensor]:
    """The quantized values, and a zero point and a step for each index along the first `kept` axes."""
    low, high = (
        x.wrap(x.b.reduce(fn, x.value, _zero(x).value, tuple(range(kept, x.rank))))
        for fn in (Fn.MINIMUM, Fn.MAXIMUM)
    )
    step = t.maximum(high * (1 / qmax) - low * (1 / qmax), float(TINY))
    factor = 1 / step
    zero = t.round_even(-low * factor)
    quantized = _truncated(x * _along_first(factor, x) + _along_first(zero + 0.5, x), qmax)
    return quantized, zero.astype(DType.I32), step


def _with_float_input(layer: Layer, form: QuantizedLayer, rows: Tensor, quantized: Tensor) -> Tensor:
    weights = quantized.astype(DType.F32)
    if not form.block:
        y = layer.apply(rows, weights)
        return y * _along_last(form.scales, y)
    *window, blocks, outputs = form.scales.shape
    axes = (*range(len(window) + 1), len(window) + 2)
    scales = constant(rows.b, form.scales).astype(DType.F32)
    scales = scales.broadcast((*window, blocks, form.block, outputs), axes)
    scales = scales.reshape((*window, blocks * form.block, outputs)).slice(-2, 0, layer.channels)
    return layer.apply(rows, weights * scales)
