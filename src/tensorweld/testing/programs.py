"""A small program for each op and kind of element, with the values on which back ends tend to go wrong."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Final, NamedTuple

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import Array, DType, Shape, TensorType

_I32, _F32 = DType.I32, DType.F32
_DTYPES: Final = (
    DType.BOOL,
    DType.I8,
    DType.U8,
    _I32,
    DType.U64,
    DType.F16,
    DType.BF16,
    _F32,
    DType.F64,
    DType.C64,
)
_SHAPE: Final = 5, 7


class Case(NamedTuple):
    graph: Graph
    inputs: Sequence[Array]


def ordinary(dtype: DType, shape: Shape, seed: int = 0) -> Array:
    """Small whole numbers, whose sums are exact in any order."""
    numbers = np.random.default_rng(seed).integers(-3 * (dtype.is_signed or dtype.is_float), 4, shape)
    return np.asarray(numbers + 1j * numbers**2 if dtype.is_complex else numbers).astype(dtype.numpy)


def awkward(dtype: DType) -> Array:
    """No subnormal is among them, since many devices flush those."""
    if dtype.is_complex:
        return np.array([1 + 2j, -0.5 + 0.25j, 3 - 1j, -2 - 2j], dtype.numpy)
    if dtype.is_float:
        return np.array([0.0, -0.0, 1, -1, 0.3, -0.7, 2.5, 3.5, -6, np.inf, -np.inf, np.nan]).astype(
            dtype.numpy
        )
    least, greatest = dtype.limits
    wanted = 0, 1, -1, 2, 7, -7, dtype.bits, least, greatest
    return np.array([x for x in wanted if least <= x <= greatest], dtype.numpy)


def case_of(body: Callable[..., Value | Sequence[Value]], *inputs: Array) -> Case:
    b = Builder()
    results = body(b, *(b.parameter(TensorType.of(x)) for x in inputs))
    return Case(b.finish([results] if isinstance(results, Value) else results), inputs)


def _pairs(dtype: DType, count: int) -> list[Array]:
    return [x.copy() for x in np.meshgrid(*[awkward(dtype)] * count)]


def _elementwise(op: ops.Elementwise, dtype: DType, count: int) -> Case:
    return case_of(lambda b, *xs: b.add(op, *xs), *_pairs(dtype, count))


def _combiner(b: Builder, fn: Fn, dtype: DType) -> Graph:
    return b.region([TensorType(dtype)] * 2, lambda inner, *pair: [inner.apply(fn, *pair)])


def _sort(b: Builder, x: Value, at: Value) -> Sequence[Value]:
    positions = b.add(ops.Iota(TensorType(_I32, x.shape), 1))
    types = [TensorType(x.dtype)] * 2 + [TensorType(_I32)] * 2
    less = b.region(types, lambda inner, p, q, *_: [inner.add(ops.Compare(Direction.LT), p, q)])
    return b.node(ops.Sort(1), [x, positions], [less])


def _scatter(b: Builder, x: Value, at: Value) -> Sequence[Value]:
    op = ops.Scatter(ops.IndexAxes((1,), (0,), (0,), 1))
    return b.node(op, [x, at, x], [_combiner(b, Fn.ADD, x.dtype)])


def _pool(b: Builder, x: Value, at: Value) -> Sequence[Value]:
    op = ops.ReduceWindow((2, 3), ops.Sliding((1, 2), (1, 0), (0, 1), (1, 1), (2, 1)))
    return b.node(op, [x, b.full(0, x.dtype)], [_combiner(b, Fn.ADD, x.dtype)])


def _convolution(b: Builder, x: Value, at: Value) -> Value:
    op = ops.Convolution(ops.Sliding((2,), (1,), (2,), (1,), (1,)), 1, 1)
    return b.add(op, b.reshape(x, (1, 5, 7)), b.reshape(b.slice_axis(x, 0, 0, 4), (2, 7, 2)))


def _loop(b: Builder, x: Value, at: Value) -> Sequence[Value]:
    def goes_on(b: Builder, left: Value, y: Value) -> list[Value]:
        return [b.add(ops.Compare(Direction.GT), left, b.full(0, _I32))]

    def step(b: Builder, left: Value, y: Value) -> list[Value]:
        return [
            b.apply(Fn.SUBTRACT, left, b.full(1, _I32)),
            b.apply(Fn.SUBTRACT, b.add(ops.Reverse((1,)), y), y),
        ]

    carried = [_entry(b, at, 0), x]
    return b.node(ops.While(2), carried, [b.region([y.type for y in carried], f) for f in (goes_on, step)])


def _branch(b: Builder, x: Value, at: Value) -> Sequence[Value]:
    branches = [
        b.region([x.type], lambda inner, y, fn=fn: [inner.apply(fn, y, y)]) for fn in (Fn.ADD, Fn.MULTIPLY)
    ]
    return [b.node(ops.Case(), [_entry(b, at, k), x], branches)[0] for k in (1, 2, 3)]


def _entry(b: Builder, at: Value, k: int) -> Value:
    return b.reshape(b.slice_axis(at, 0, k, k + 1), ())


_INDICES: Final = np.array([3, 0, -2, 9, 3], np.int32)  # Out of range on both sides, and with a repeat.
_STRUCTURED: Final[Mapping[str, Callable[[Builder, Value, Value], Value | Sequence[Value]]]] = {
    "broadcast": lambda b, x, at: b.broadcast(x, (5, 2, 7), (0, 2)),
    "reshape": lambda b, x, at: b.reshape(x, (7, 5)),
    "transpose": lambda b, x, at: b.transpose(x, (1, 0)),
    "reverse": lambda b, x, at: b.add(ops.Reverse((0,)), x),
    "slice": lambda b, x, at: b.slice_axis(x, 1, 1, 7, 2),
    "pad": lambda b, x, at: b.add(ops.Pad((1, -2), (0, 3), (2, 0)), x, b.full(1, x.dtype)),
    "concatenate": lambda b, x, at: b.add(ops.Concatenate(1), x, b.slice_axis(x, 1, 0, 2)),
    "iota": lambda b, x, at: b.apply(Fn.ADD, x, b.add(ops.Iota(x.type, 1))),
    "select": lambda b, x, at: b.add(
        ops.Select(),
        b.add(ops.Compare(Direction.LT), x, b.add(ops.Reverse((0,)), x)),
        x,
        b.apply(Fn.NEGATE, x),
    ),
    "dynamic_slice": lambda b, x, at: b.add(ops.DynamicSlice((2, 3)), x, _entry(b, at, 2), _entry(b, at, 3)),
    "dynamic_update_slice": lambda b, x, at: b.add(
        ops.DynamicUpdateSlice(), x, b.slice_axis(x, 0, 0, 2), _entry(b, at, 3), _entry(b, at, 2)
    ),
    "gather": lambda b, x, at: b.add(ops.Gather(ops.IndexAxes((1,), (0,), (0,), 1), (1, 7)), x, at),
    "scatter": _scatter,
    "reduce": lambda b, x, at: [b.reduce(fn, x, b.full(0, x.dtype), (1,)) for fn in (Fn.ADD, Fn.MAXIMUM)],
    "reduce_window": _pool,
    "dot": lambda b, x, at: b.add(ops.Dot((1,), (1,)), x, x),
    "convolution": _convolution,
    "sort": _sort,
    "top_k": lambda b, x, at: b.node(ops.TopK(3), [x]),
    "while": _loop,
    "case": _branch,
}


def _long_sum(dtype: DType) -> Case:
    """A sum that is kept in half precision stops growing long before this."""
    return case_of(lambda b, x: b.reduce(Fn.ADD, x, b.full(0, dtype), (0,)), np.ones(8192, dtype.numpy))


def programs() -> Iterator[tuple[str, Callable[[], Case]]]:
    for dtype in _DTYPES:
        for fn in Fn:
            if dtype.kind in fn.kinds and not (fn is Fn.COMPLEX and dtype.bits < 32):
                yield f"{fn.spelling}/{dtype}", partial(_elementwise, ops.Apply(fn), dtype, fn.arity)
        for direction in Direction.EQ, Direction.NE if dtype.is_complex else Direction.LT:
            yield (
                f"compare_{direction.value}/{dtype}",
                partial(_elementwise, ops.Compare(direction), dtype, 2),
            )
        for wanted in (x for x in (DType.BOOL, DType.I8, _I32, DType.BF16, _F32) if x is not dtype):
            yield f"convert_to_{wanted}/{dtype}", partial(_elementwise, ops.Convert(wanted), dtype, 1)
    yield "bitcast/f32", partial(_elementwise, ops.Bitcast(_I32), _F32, 1)
    for dtype in _I32, DType.BF16, _F32:
        for name, body in _STRUCTURED.items():
            yield f"{name}/{dtype}", partial(case_of, body, ordinary(dtype, _SHAPE), _INDICES)
    yield from ((f"long_sum/{dtype}", partial(_long_sum, dtype)) for dtype in (DType.F16, DType.BF16))
