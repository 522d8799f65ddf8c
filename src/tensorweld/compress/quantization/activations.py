"""Chooses how an input is rounded, by estimating the error that each way would cause in its layers.

Rounding errors are nearly independent, so their squares add: that of each channel of the input, times
the squares of its weights, and that of each weight, times its channel's variance.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.quantization.options import QuantizeOptions
from tensorweld.compress.quantization.weights import TINY, by_output
from tensorweld.compress.source import Trial, compiled, watching
from tensorweld.errors import BadValueError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType
from tensorweld.library.arrays import constant, take
from tensorweld.library.tensor import Tensor

_KEPT_ROWS = 512

_STRENGTHS = (0.0, 0.25, 0.5, 0.75)  # Of smoothing.
_LARGE = 1.5  # Times the usual range of a channel. Less than this may be chance.
_CLIPS = (1.0, 0.85, 0.7, 0.55, 0.4)
_HEADROOM = 4.0  # With 16 bits, range is cheap and clipping new data is the greater risk.
_PERCENTILE = 99.99
_ENOUGH_ROWS = 32  # Fewer say little about the range of an input, let alone that of each channel.
_COLUMNS = 64  # Of each layer's weights, to estimate with.
_TOLERABLE = 0.015  # A static error, relative to the layer's output, that is not worth any work to lessen.
_WORTHWHILE = 0.8  # The share of it that dynamic scales must get below.


@dataclass(slots=True, eq=False)
class Statistics:
    """What calibration learns about the rows that some layers read. Arrays go by channel."""

    layers: dict[Hashable, Layer] = field(default_factory=dict)
    count: int = 0
    low: Array = field(default_factory=lambda: np.zeros((), np.float32))  # At most 0,
    high: Array = field(default_factory=lambda: np.zeros((), np.float32))  # and at least 0.
    total: Array = field(default_factory=lambda: np.zeros(()))
    sample: Array = field(default_factory=lambda: np.zeros(0, np.float32))  # Of rows.
    _tickets: Array = field(default_factory=lambda: np.zeros(0))

    @property
    def mean(self) -> Array:
        return (self.total / self.count).astype(np.float32)

    def add(self, count: int, summary: Sequence[Array], random: np.random.Generator) -> None:
        """`summary` is as `_summary` gives it. Rows draw tickets, and those with the lowest are kept."""
        low, high, mean, rows = summary
        self.low, self.high = np.minimum(self.low, low), np.maximum(self.high, high)
        self.count, self.total = self.count + count, self.total + mean.astype(float) * count
        tickets = np.concatenate([self._tickets, random.random(len(rows)) * len(rows) / count])
        kept = np.argsort(tickets)[:_KEPT_ROWS]
        self.sample = np.concatenate([self.sample.reshape(-1, rows.shape[1]), rows])[kept]
        self._tickets = tickets[kept]


@dataclass(frozen=True, slots=True, eq=False)
class Scaling:
    """The input is divided by `smoothing`, which its layers' weights are multiplied by.

    That moves a part of the range of a few large channels into the weights, where it does less harm.
    """

    smoothing: Array | None = None
    span: tuple[float, float] | None = None  # Of the smoothed input. If None, each row gets its own.


def observe(trials: Sequence[Trial], layers: Sequence[Sequence[Layer]]) -> list[Statistics]:
    """`layers` are those to watch in each trial. Any that share an input or weights share a `Statistics`."""
    groups, random = _grouped([layer for each in layers for layer in each]), np.random.default_rng(0)
    for trial, each in zip(trials, layers, strict=True):
        watched = list({_input(layer): layer for layer in each}.values())
        if not watched:
            continue
        call = compiled(watching(trial.graph, partial(_summaries, watched, random)))
        for batch in trial.batches:
            results = call(*batch)
            for at, layer in enumerate(watched):
                summary = results[4 * at : 4 * at + 4]
                if not all(np.isfinite(x).all() for x in summary):
                    raise BadValueError(
                        "on the calibration data, the input of this layer is infinite or NaN",
                        where=layer.node.where,
                        fix="calibrate on inputs that the program computes finite values from",
                    )
                groups[layer.key].add(layer.input.type.size // layer.channels, summary, random)
    return list(dict.fromkeys(groups.values()))


def _input(layer: Layer) -> Hashable:
    return layer.input, layer.channel_axes


def _grouped(layers: Sequence[Layer]) -> dict[Hashable, Statistics]:
    groups: dict[Hashable, Statistics] = {}
    first_readers: dict[Hashable, Layer] = {}
    for layer in layers:
        own = groups.setdefault(layer.key, Statistics({layer.key: layer}))
        shared = groups[first_readers.setdefault(_input(layer), layer).key]
        if own is not shared:
            shared.layers |= own.layers
            groups |= dict.fromkeys(own.layers, shared)
    return groups


def _summaries(layers: Sequence[Layer], random: np.random.Generator, b: Builder) -> list[Value]:
    return [x.value for layer in layers for x in _summary(layer, b, random)]


def _summary(layer: Layer, b: Builder, random: np.random.Generator) -> list[Tensor]:
    """Each channel's least, greatest and mean, and some rows. A whole value could take much memory."""
    rows = layer.rows(Tensor(b, layer.input)).astype(DType.F32)
    count = layer.input.type.size // layer.channels
    some = rows = rows.reshape((count, layer.channels))
    if count > _KEPT_ROWS:
        some = take(rows, constant(b, np.sort(random.choice(count, _KEPT_ROWS, replace=False))), 0)
    return [rows.reduce(Fn.MINIMUM, (0,)), rows.reduce(Fn.MAXIMUM, (0,)), (rows / count).sum((0,)), some]


def grid(low: Array | float, high: Array | float, qmax: int) -> tuple[Array, Array]:
    """The step between the quantized values 0 to `qmax`, and the zero point."""
    step = np.maximum(np.float32(high) / qmax - np.float32(low) / qmax, TINY)
    return step, np.rint(-np.float32(low) / step)


def choose_scaling(stats: Statistics, options: QuantizeOptions) -> Scaling:
    if not (stats.low.any() or stats.high.any()):  # Such as a state that calibration only saw the start of.
        return Scaling()
    estimate = _Estimate(stats, options)
    has_enough = stats.count >= _ENOUGH_ROWS
    smoothings = [_smoothing(stats, strength) for strength in (_STRENGTHS if has_enough else _STRENGTHS[:1])]
    # A window spans many rows, so dynamic scales would take a pass over the whole image and gain little.
    has_windows = any(layer.convolution for layer in stats.layers.values())
    static = [Scaling(x, _span(stats, x, options.ranges)) for x in smoothings]
    if options.mode == "dynamic":
        return Scaling(min(static, key=estimate).smoothing) if has_windows else _dynamic(smoothings, estimate)
    best = min(static, key=estimate)
    if options.ranges == "least_error" and options.activation_bits == 16:
        best = _stretched(best, _HEADROOM, _HEADROOM)
    elif options.ranges == "least_error" and has_enough:
        best = _clipped(best, estimate)
    if options.mode == "static" or has_windows or (has_enough and estimate(best) <= _TOLERABLE):
        return best
    dynamic = _dynamic(smoothings, estimate)
    return best if has_enough and estimate(dynamic) > _WORTHWHILE * estimate(best) else dynamic


def _dynamic(smoothings: list[Array | None], estimate: "_Estimate") -> Scaling:
    return min(map(Scaling, smoothings), key=estimate)


def _clipped(scaling: Scaling, estimate: "_Estimate") -> Scaling:
    best = min((_stretched(scaling, 1, clip) for clip in _CLIPS), key=estimate)
    return min((_stretched(best, clip, 1) for clip in _CLIPS), key=estimate)


def _stretched(scaling: Scaling, down: float, up: float) -> Scaling:
    assert scaling.span is not None
    return Scaling(scaling.smoothing, (scaling.span[0] * down, scaling.span[1] * up))


def _smoothing(stats: Statistics, strength: float) -> Array | None:
    """Only large channels are changed: a small one may just have been quiet during calibration."""
    reach = np.maximum(stats.high, -stats.low)
    if not strength:
        return None
    usual = np.median(reach[reach > reach.max() / 1024])
    smoothing: Array = np.maximum(reach / (_LARGE * usual), 1) ** strength
    return smoothing.astype(np.float32)


def _span(stats: Statistics, smoothing: Array | None, ranges: str) -> tuple[float, float]:
    divisor = 1 if smoothing is None else smoothing
    if ranges == "percentile":
        low, high = np.percentile(stats.sample / divisor, [100 - _PERCENTILE, _PERCENTILE])
        if high > low:
            return min(float(low), 0.0), max(float(high), 0.0)
    return float((stats.low / divisor).min()), float((stats.high / divisor).max())


class _Estimate:
    """Gives the error of a scaling, relative to how much the layers' outputs vary."""

    def __init__(self, stats: Statistics, options: QuantizeOptions) -> None:
        self._seen = stats
        self._qmax = (1 << options.activation_bits) - 1
        matrices = (layer.matrix() for layer in stats.layers.values())
        self._matrices = [x[..., :: -(-x.shape[-1] // _COLUMNS)].astype(float) for x in matrices]
        self._gains = sum(map(_channel_squares, self._matrices))
        self._variances = stats.sample.var(0, dtype=float)
        self._weight_errors: dict[bytes, float] = {}

    def __call__(self, scaling: Scaling) -> float:
        smoothing = np.ones(1, np.float32) if scaling.smoothing is None else scaling.smoothing
        from_input = np.sum(self._input_errors(smoothing, scaling.span) * self._gains)
        signal = np.sum(self._variances * self._gains)
        return math.sqrt((from_input + self._weight_error(smoothing)) / (signal or 1.0))

    def _input_errors(self, smoothing: Array, span: tuple[float, float] | None) -> Array:
        stats, rows = self._seen, self._seen.sample / smoothing
        low, high = span or (rows.min(1, initial=0, keepdims=True), rows.max(1, initial=0, keepdims=True))
        step, zero = grid(low, high, self._qmax)
        misses = np.clip(np.rint(rows / step), -zero, self._qmax - zero) * step - rows
        squares = np.square(misses, dtype=float).mean(0)
        if span and len(rows) < stats.count:  # The sample is likely to have missed each channel's extremes.
            excess = np.maximum(stats.high / smoothing - high, low - stats.low / smoothing)
            squares += np.square(np.maximum(excess, 0), dtype=float) / stats.count
        errors: Array = squares * smoothing**2
        return errors

    def _weight_error(self, smoothing: Array) -> float:
        if (key := smoothing.tobytes()) not in self._weight_errors:
            factor = smoothing[:, None]
            rounded = (np.multiply(*by_output(x * factor, self._qmax < 256)) / factor for x in self._matrices)
            misses = map(np.subtract, rounded, self._matrices)
            self._weight_errors[key] = float(np.sum(sum(map(_channel_squares, misses)) * self._variances))
        return self._weight_errors[key]


def _channel_squares(matrix: Array) -> Array:
    squares: Array = np.square(matrix).sum(-1).reshape(-1, matrix.shape[-2]).sum(0)
    return squares
