"""What calibration learns about the inputs of layers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tensorweld.compress.calibration import Trial, compiled, watching
from tensorweld.compress.layers import Layer
from tensorweld.errors import BadValueError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType
from tensorweld.library.arrays import constant
from tensorweld.library.indexing import take
from tensorweld.library.tensor import Tensor

_KEPT_ROWS = 512


@dataclass(slots=True, eq=False)
class Seen:
    """The rows that some layers read. Each array has one entry for each channel."""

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


def observe(trials: Sequence[Trial], layers: Sequence[Sequence[Layer]]) -> list[Seen]:
    """`layers` are those to watch in each trial. Any that share an input or weights share a `Seen`."""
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


def _grouped(layers: Sequence[Layer]) -> dict[Hashable, Seen]:
    groups: dict[Hashable, Seen] = {}
    first_readers: dict[Hashable, Layer] = {}
    for layer in layers:
        own = groups.setdefault(layer.key, Seen({layer.key: layer}))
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
