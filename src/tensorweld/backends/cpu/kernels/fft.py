"""Generates Fourier transforms, with a signal in each lane, so that a butterfly needs no shuffle.

A stage copies a vector's worth of signals into a buffer of *slots*. Each slot is one vector, and the real and
imaginary parts of an element are neighbours. Stockham's passes then go back and forth between two such
buffers. A pass is a function that takes its sizes as arguments, so a program has one for each radix, however
many transforms it has. Only the loops that copy in and out are written for each stage.
"""

import copy
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensorweld.backends.cpu.kernels.loops import LoopEmitter
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.context import CodegenContext, Point, transposed
from tensorweld.codegen.expr import INDEX, Expr, constant, minimum, select
from tensorweld.codegen.formula import Formula, call_region, multiply_add
from tensorweld.codegen.statements import Kernel, Launch
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.complex import Complex
from tensorweld.library.fft import butterfly
from tensorweld.library.tensor import Tensor
from tensorweld.schedule.bounds import Span
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.schedule.index import ZERO, Index, Var
from tensorweld.schedule.plan import Stage
from tensorweld.target import Target

_LARGEST_BUTTERFLY = 8  # Up to this radix, one is written out.
# The parameters of every function here. `_SIZES` are its integer arguments.
_SIZES, _TABLE, _SOURCE, _DESTINATION, _SPARE = (Buffer(Space.PARAMETER, at, 0) for at in range(5))


@dataclass(frozen=True, slots=True)
class _Vectors:
    """Moves and multiplies complex vectors, each of which is a list of its two parts."""

    target: Target
    dtype: DType
    lanes: int

    def load(self, b: LoopBuilder, buffer: Buffer, at: Expr | int, step: Expr | int = 0) -> list[Expr]:
        """Element `at + step`, where `step` is what a loop does not change."""
        first = at * (2 * self.lanes) + step * (2 * self.lanes)
        return [b.load(buffer, self.dtype, first + part * self.lanes, self.lanes) for part in (0, 1)]

    def store(
        self, b: LoopBuilder, buffer: Buffer, z: Sequence[Expr], at: Expr | int, step: Expr | int = 0
    ) -> None:
        first = at * (2 * self.lanes) + step * (2 * self.lanes)
        for part in (0, 1):
            b.store(buffer, first + part * self.lanes, z[part])

    def root(self, b: LoopBuilder, power: Expr) -> list[Expr]:
        return [b.load(_TABLE, self.dtype, 2 * power + part) for part in (0, 1)]

    def fma(self, x: Expr, y: Expr, z: Expr) -> Expr:
        return multiply_add(x, y, z, self.dtype, self.target)

    def times(self, z: Sequence[Expr], w: Sequence[Expr]) -> list[Expr]:
        return [self.fma(z[0], w[0], -(z[1] * w[1])), self.fma(z[0], w[1], z[1] * w[0])]


def emit_fft(ctx: CodegenContext, stage: Stage) -> None:
    b, nest, op = ctx.b, stage.nest, stage.nest.node.op
    assert isinstance(op, ops.Stockham)
    (table, *parts), lanes, dtype = nest.inputs, nest.lanes, nest.results[0].dtype
    (along,), (result_along,), last = nest.inner, nest.writes[op.to].terms, len(nest.variables) - 1
    assert isinstance(result_along, Var)
    elements = -(-(op.length if op.kind == "FFT" else op.length // 2 + 1) // lanes) * lanes
    lengths = elements, elements, max(op.radices, default=1)
    buffers = ctx.temporaries([2 * length * lanes * dtype.itemsize for length in lengths])
    transform = _transform(_Vectors(ctx.target, dtype, lanes), op, op.axis == last, op.to == last)
    for (outer,) in LoopEmitter(ctx, stage).over(nest.outer[:-1], [Point()]):
        for signals, count in _emitter(ctx, stage, along, nest.outer[-1]).whole_vectors(outer):
            for point, slot in _elements(ctx, stage, signals, count, along, op.axis == last, fills=True):
                formula = Formula(ctx, point)
                for number, term in enumerate(parts):
                    b.store(
                        buffers[0], (slot * len(parts) + number) * lanes, formula.value(term).splat(lanes)
                    )
            _call(b, transform, [], ctx.windows[table.value].buffer, *buffers)
            for point, slot in _elements(ctx, stage, signals, count, result_along, op.to == last):
                at = Formula(ctx, point).indices(nest.writes)
                for number, result in enumerate(nest.results):
                    first = (slot * len(nest.results) + number) * lanes
                    element = b.load(buffers[len(op.radices) % 2], dtype, first, lanes)
                    ctx.store(result, at, element if op.scale == 1 else element * op.scale, point)


def _emitter(ctx: CodegenContext, stage: Stage, along: Var, vector: Var) -> LoopEmitter:
    """One that knows the loop `along` the results too, and whose lanes take the steps of `vector`."""
    nest = copy.copy(stage.nest)
    nest.vector = (vector,)
    return LoopEmitter(ctx, Stage(nest, {along: Span(ZERO, along.extent), **stage.loops}, stage.staged))


def _elements(
    ctx: CodegenContext,
    stage: Stage,
    signals: Point,
    count: Expr,
    along: Var,
    are_rows: bool,
    fills: bool = False,
) -> Iterator[tuple[Point, Expr]]:
    """Loops over the vectors of `count` signals in memory, and gives each one's place in a buffer.

    Vectors of rows go in squares, which are transposed there. With `fills`, the last row stands in for those
    that are missing, since whatever else a lane held might be subnormal, and slow.
    """
    lanes, across = stage.nest.lanes, stage.nest.outer[-1]
    if not are_rows:
        for (point,) in _emitter(ctx, stage, along, across).over([along], [signals]):
            yield point, ctx.scalar(point.indices[along])
        return
    first = signals.indices[across] - Index.of(signals.lane)
    with ctx.b.loop(0, lanes if fills else count, most_steps=lanes) as row:
        index = ctx.bind(ctx.scalar(first) + minimum(row, count - 1), 0, across.high)
        for (point,) in _emitter(ctx, stage, along, along).over(
            [along], [Point(signals.indices | {across: index})]
        ):
            yield point, ctx.scalar(point.indices[along] - Index.of(point.lane)) + row


def _call(b: LoopBuilder, function: Kernel, sizes: Sequence[int], *buffers: Buffer) -> None:
    passed = b.allocate(max(len(sizes), 1) * INDEX.itemsize)
    for at, size in enumerate(sizes):
        b.store(passed, at, constant(size))
    b.emit(Launch(function, (passed, *buffers)))


def _sizes(b: LoopBuilder, count: int) -> list[Expr]:
    return [b.load(_SIZES, INDEX, at) for at in range(count)]


def _function(b: LoopBuilder) -> Kernel:
    return Kernel(b.symbol(INDEX), 1, False, False, _SPARE.at + 1, 0, b.body)


@functools.lru_cache(maxsize=256)
def _transform(v: _Vectors, op: ops.Stockham, from_rows: bool, to_rows: bool) -> Kernel:
    """Each pass leaves the signals in the other buffer. A real one is a complex one of half its length."""
    b, here, there, done = LoopBuilder(), _SOURCE, _DESTINATION, 1
    count = op.length if op.kind == "FFT" else op.length // 2

    def transpose(is_real: bool) -> None:
        sizes = [op.length, 1] if is_real else [count + (op.kind != "FFT"), 2]
        if v.lanes > 1:
            _call(b, _transposition(v), sizes, _TABLE, here, there, _SPARE)

    if from_rows:
        transpose(op.kind == "RFFT")
    if op.kind == "HFFT":
        for end in 0, count:
            v.store(b, here, [v.load(b, here, end)[0], constant(0, v.dtype).splat(v.lanes)], end)
        _untangle(b, v, here, count, 1)
    for radix in op.radices:
        function = _butterflies(v, radix) if radix <= _LARGEST_BUTTERFLY else _prime_pass(v)
        _call(b, function, [done, count // radix, radix], _TABLE, here, there, _SPARE)
        here, there, done = there, here, done * radix
    if op.kind == "RFFT":
        v.store(b, here, v.load(b, here, 0), count)
        _untangle(b, v, here, count, 0.5)
    if to_rows:
        transpose(op.kind == "HFFT")
    return _function(b)


def _untangle(b: LoopBuilder, v: _Vectors, buffer: Buffer, count: int, scale: float) -> None:
    """Between the spectrum of a real signal and that of its even samples plus i times its odd ones."""
    with b.loop(0, count // 2 + 1) as k:
        z, mirror = ([x * scale for x in v.load(b, buffer, at)] for at in (k, count - k))
        even = z[0] + mirror[0], z[1] - mirror[1]
        odd = v.times([z[0] - mirror[0], z[1] + mirror[1]], v.root(b, count + k))
        v.store(b, buffer, [even[0] + odd[0], even[1] + odd[1]], k)
        v.store(b, buffer, [even[0] - odd[0], odd[1] - even[1]], count - k)


@functools.lru_cache(maxsize=16)
def _transposition(v: _Vectors) -> Kernel:
    """Transposes each square of each part in place."""
    b = LoopBuilder()
    length, parts = _sizes(b, 2)
    with b.loop(0, length, v.lanes) as start, b.loop(0, parts) as part:
        places = [(start * parts + part) * v.lanes + parts * (row * v.lanes) for row in range(v.lanes)]
        square = transposed([b.load(_SOURCE, v.dtype, at, v.lanes) for at in places])
        for at, vector in zip(places, square, strict=True):
            b.store(_SOURCE, at, vector)
    return _function(b)


@contextmanager
def _each_butterfly(
    b: LoopBuilder, done: Expr, stride: Expr, radix: Expr | int
) -> Iterator[tuple[Expr, ...]]:
    """Gives the places of a butterfly's first input and first output, and the power of its twiddle.

    Its inputs are `stride` apart. Its outputs are `done` apart, which is the product of the earlier radices.
    """
    start = b.variable(constant(0))
    with b.repeat():
        power = b.get(start)
        with b.loop(power, power + done) as source:
            yield source, source + power * (radix - 1), power
        b.set(start, power + done)
        b.break_if(power + done >= stride)


@functools.lru_cache(maxsize=64)
def _butterflies(v: _Vectors, radix: int) -> Kernel:
    b, formula = LoopBuilder(), Builder()
    zs = [
        Complex(*(Tensor(formula, formula.parameter(TensorType(v.dtype))) for _ in "xy"))
        for _ in range(radix)
    ]
    graph = formula.finish([part.value for z in butterfly(zs) for part in z])
    done, stride = _sizes(b, 2)
    with _each_butterfly(b, done, stride, radix) as (source, destination, power):
        inputs = [part for k in range(radix) for part in v.load(b, _SOURCE, source, stride * k)]
        outputs = call_region(graph, inputs, v.target)
        _store_turned(
            b, v, [outputs[k : k + 2] for k in range(0, 2 * radix, 2)], range(radix), destination, done, power
        )
    return _function(b)


def _store_turned(
    b: LoopBuilder,
    v: _Vectors,
    zs: Sequence[Sequence[Expr]],
    numbers: Sequence[Expr | int],
    first: Expr,
    done: Expr,
    power: Expr,
) -> None:
    """Stores these outputs of a butterfly times their twiddles. In the last pass, those are all 1."""
    outputs = [([b.variable(part) for part in z], k) for z, k in zip(zs, numbers, strict=True)]
    with b.when(power.ne(0)):
        for z, k in (output for output in outputs if isinstance(output[1], Expr) or output[1]):
            for variable, part in zip(z, v.times([*map(b.get, z)], v.root(b, power * k)), strict=True):
                b.set(variable, part)
    for z, k in outputs:
        v.store(b, _DESTINATION, [*map(b.get, z)], first, done * k)


@functools.lru_cache(maxsize=16)
def _prime_pass(v: _Vectors) -> Kernel:
    """For any odd radix. Inputs j and n - j meet the same cosines and opposite sines, and so do outputs."""
    b = LoopBuilder()
    done, stride, radix = _sizes(b, 3)
    half, zero = (radix >> 1) + 1, constant(0, v.dtype).splat(v.lanes)
    with _each_butterfly(b, done, stride, radix) as (source, destination, power):
        first = v.load(b, _SOURCE, source)
        totals = [b.variable(part) for part in first]
        with b.loop(1, half) as j:
            z, mirror = (v.load(b, _SOURCE, source + stride * at) for at in (j, radix - j))
            v.store(b, _SPARE, [z[0] + mirror[0], z[1] + mirror[1]], 2 * j - 2)
            v.store(b, _SPARE, [z[0] - mirror[0], z[1] - mirror[1]], 2 * j - 1)
            for total, x, y in zip(totals, z, mirror, strict=True):
                b.set(total, b.get(total) + (x + y))
        v.store(b, _DESTINATION, [*map(b.get, totals)], destination)
        with b.loop(1, half) as k:
            sums, angle = [b.variable(x) for x in (*first, zero, zero)], b.variable(stride * k)
            with b.loop(1, half) as j:
                at, terms = b.get(angle), [*v.load(b, _SPARE, 2 * j - 2), *v.load(b, _SPARE, 2 * j - 1)]
                cosine, sine = v.root(b, at)
                for total, term, factor in zip(sums, terms, (cosine, cosine, sine, sine), strict=True):
                    b.set(total, v.fma(term, factor, b.get(total)))
                back = stride * (radix - k)
                b.set(angle, select(at < back, at + stride * k, at - back))
            x, y, p, q = map(b.get, sums)
            _store_turned(b, v, [(x - q, y + p), (x + q, y - p)], (k, radix - k), destination, done, power)
    return _function(b)
