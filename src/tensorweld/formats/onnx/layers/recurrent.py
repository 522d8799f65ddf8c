"""RNN, GRU and LSTM. Each direction is one loop."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Final, NamedTuple, TypeAlias

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import ImportContext, Table
from tensorweld.formats.onnx.layers import ranked, shaped
from tensorweld.ir import ops
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_to, clip, dot, wide
from tensorweld.library.layers import Cell, recur
from tensorweld.library.tensor import Tensor

Tensors: TypeAlias = Sequence[Tensor]
Activation: TypeAlias = Callable[[Tensor], Tensor]

# Each with ONNX Runtime's defaults for the alpha and beta that it takes.
_ACTIVATIONS: Final[dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]]] = {
    "relu": (layers.relu, ()),
    "tanh": (t.tanh, ()),
    "sigmoid": (t.logistic, ()),
    "softsign": (layers.softsign, ()),
    "softplus": (layers.softplus, ()),
    "leakyrelu": (layers.leaky_relu, (0.01,)),
    "thresholdedrelu": (layers.thresholded_relu, (0.0,)),
    "elu": (layers.elu, (1.0,)),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (0.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: alpha * t.tanh(beta * x), (0.0, 0.0)),
    "hardsigmoid": (layers.hard_sigmoid, (0.2, 0.5)),
}
_BACKWARD: Final = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class _Direction(NamedTuple):
    """What one direction's cell is made from."""

    ctx: ImportContext
    number: int
    recurrence: Tensor
    input_bias: Tensor
    state_bias: Tensor
    activations: Sequence[Activation]

    def gate(self, which: int, x: Tensor) -> Tensor:
        if self.ctx.has("clip"):
            x = clip(x, -self.ctx.number("clip"), self.ctx.number("clip"))
        return self.activations[which](x)


class _Step(NamedTuple):
    cell: Cell
    bias: Tensor  # Added to the projected inputs.
    weights: Tensors


def _project(x: Tensor, weights: Tensor) -> Tensor:
    return dot(x, weights, ops.Dot((x.rank - 1,), (1,)))


def _split(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [x.slice(-1, k * size, (k + 1) * size) for k in range(count)]


def _rnn(d: _Direction) -> _Step:
    def cell(x: Tensor, states: Tensors, weights: Tensors) -> Tensors:
        return [d.gate(0, x + _project(states[0], weights[0]))]

    return _Step(cell, d.input_bias + d.state_bias, [d.recurrence])


def _gru(d: _Direction) -> _Step:
    size = d.recurrence.shape[1]

    def cell(x: Tensor, states: Tensors, weights: Tensors) -> Tensors:
        (old,), (update, reset, new) = states, _split(x, 3)
        recurrent = _project(old, weights[0])
        update = d.gate(0, update + recurrent.slice(1, 0, size))
        reset = d.gate(0, reset + recurrent.slice(1, size, 2 * size))
        if d.ctx.flag("linear_before_reset"):
            new += reset * (recurrent.slice(1, 2 * size, 3 * size) + broadcast_to(weights[1], old.shape))
        else:
            new += _project(reset * old, weights[1])
        return [(1 - update) * d.gate(1, new) + update * old]

    if d.ctx.flag("linear_before_reset"):
        bias = d.input_bias + d.state_bias.slice(0, 0, 2 * size).pad(0, 0, size)
        return _Step(cell, bias, [d.recurrence, d.state_bias.slice(0, 2 * size, 3 * size)])
    parts = [d.recurrence.slice(0, 0, 2 * size), d.recurrence.slice(0, 2 * size, 3 * size)]
    return _Step(cell, d.input_bias + d.state_bias, parts)


def _lstm(d: _Direction) -> _Step:
    def cell(x: Tensor, states: Tensors, weights: Tensors) -> Tensors:
        (hidden, memory), (recurrence, *peepholes) = states, weights
        gates = _split(x + _project(hidden, recurrence), 4)

        def opening(which: int, seen: Tensor) -> Tensor:
            peek = gates[which] + broadcast_to(peepholes[which], seen.shape) * seen if peepholes else None
            return d.gate(0, gates[which] if peek is None else peek)

        admit = opening(0, memory)
        keep = 1 - admit if d.ctx.flag("input_forget") else opening(2, memory)
        memory = keep * memory + admit * d.gate(1, gates[3])
        return [opening(1, memory) * d.activations[2](memory), memory]

    weights, peepholes = [d.recurrence], d.ctx.optional(7)
    if peepholes is not None:
        shaped(peepholes, (d.ctx.input(2).shape[0], 3 * d.recurrence.shape[1]), "P")
        weights += _split(wide(peepholes).at(0, d.number), 3)
    return _Step(cell, d.input_bias + d.state_bias, weights)


def _activations(ctx: ImportContext, defaults: Sequence[str], directions: int) -> list[Activation]:
    """Those of each direction in turn. One that takes an alpha or a beta uses up the next in the list."""
    names, count = ctx.texts("activations", ()) or list(defaults) * directions, len(defaults) * directions
    if len(names) not in (count, 2 * len(defaults)):
        raise ShapeError(f"activations must have {count} entries, but has {len(names)}")
    supplies = [iter(ctx.numbers(f"activation_{name}", ())) for name in ("alpha", "beta")]

    def activation(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise UnsupportedError(f"the activation {name!r} is not supported")
        formula, usual = _ACTIVATIONS[name.lower()]
        numbers = [next(supply, default) for supply, default in zip(supplies, usual, strict=False)]
        return lambda x: formula(x, *numbers)

    return [activation(name) for name in names]


def _initial(ctx: ImportContext, index: int, shape: tuple[int, int, int]) -> Tensor:
    """A state as [directions, batch, hidden]."""
    state, order = ctx.optional(index), (1, 0, 2) if ctx.flag("layout") else (0, 1, 2)
    if state is None:
        return ctx.full(0, ctx.input(0).dtype.accumulator, shape)
    return wide(shaped(state, [shape[axis] for axis in order], "an initial state")).transpose(order)


def _layer(
    make: Callable[[_Direction], _Step], gates: int, states: int, defaults: Sequence[str], ctx: ImportContext
) -> list[Tensor]:
    given, backward = ranked(ctx.input(0), (3,), "X"), ctx.choice("direction", "forward", _BACKWARD)
    x = wide(given.transpose((1, 0, 2)) if ctx.flag("layout") else given)
    (steps, batch, features), count = x.shape, len(backward)
    size = ctx.integer("hidden_size", ranked(ctx.input(2), (3,), "R").shape[2])
    weights = wide(shaped(ctx.input(1), (count, gates * size, features), "W"))
    recurrence = wide(shaped(ctx.input(2), (count, gates * size, size), "R"))
    bias, lengths, biases = ctx.optional(3), ctx.optional(4), (count, 2 * gates * size)
    bias = ctx.full(0, x.dtype, biases) if bias is None else wide(shaped(bias, biases, "B"))
    if lengths is not None:
        shaped(lengths, (batch,), "sequence_lens")
        ctx.require((lengths >= 0) & (lengths <= steps), "sequence_lens is outside the sequence")
    if ctx.number("clip", 1) <= 0:
        raise ShapeError("clip must be above 0")
    initial = [_initial(ctx, 5 + k, (count, batch, size)) for k in range(states)]
    functions, runs = _activations(ctx, defaults, count), []
    for k in range(count):
        input_bias, state_bias = _split(bias.at(0, k), 2)
        own = functions[k * len(defaults) : (k + 1) * len(defaults)]
        step = make(_Direction(ctx, k, recurrence.at(0, k), input_bias, state_bias, own))
        projected = _project(x, weights.at(0, k))
        projected += broadcast_to(step.bias, projected.shape)
        start = [state.at(0, k) for state in initial]
        outputs, final = recur(
            step.cell, projected, start, step.weights, lengths=lengths, backward=backward[k]
        )
        runs.append([outputs, *final])
    return [result.astype(given.dtype) for result in _laid_out(ctx, runs)]


def _laid_out(ctx: ImportContext, runs: Sequence[Tensors]) -> list[Tensor]:
    """Joins each direction's outputs and final states."""
    outputs, *final = (t.stack(parts, -3) for parts in zip(*runs, strict=True))
    if (lengths := ctx.optional(4)) is not None:
        # The specification is silent on an empty sequence. ONNX Runtime ends it in zeros.
        final = [t.where((lengths > 0).broadcast(state.shape, (1,)), state, 0) for state in final]
    if ctx.flag("layout"):
        return [outputs.transpose((2, 0, 1, 3)), *(state.transpose((1, 0, 2)) for state in final)]
    return [outputs, *final]


OPS: Final[Table] = {
    "RNN": partial(_layer, _rnn, 1, 1, ["Tanh"]),
    "GRU": partial(_layer, _gru, 3, 1, ["Sigmoid", "Tanh"]),
    "LSTM": partial(_layer, _lstm, 4, 2, ["Sigmoid", "Tanh", "Tanh"]),
}
