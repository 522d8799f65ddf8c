"""Each primitive gives the bits that the cpu back end gives, and each statement does what it says."""

import ctypes
import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from gpu.running import make_grid, run_grid
from kernel_code.lanewise import differences

from tensorweld.backends.cpu.llvm import objects
from tensorweld.backends.cpu.llvm import render as cpu_render
from tensorweld.backends.gpu.render import render
from tensorweld.backends.gpu.target import A100
from tensorweld.codegen import statements as s
from tensorweld.codegen.builder import LoopBuilder, rarely
from tensorweld.codegen.elements import compute
from tensorweld.codegen.expr import Expr, Prim, apply, constant, from_bits, lookup, select, shuffle
from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.types import DType, Kind, TensorType
from tensorweld.runtime.loader import load_object
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.target import host_target

F32, F64, I32, U32, U64 = DType.F32, DType.F64, DType.I32, DType.U32, DType.U64
INTEGERS = [dtype for dtype in DType if dtype.is_integer]
THREADS = 64


def edge_bits(dtype):
    """Thirty-two values, as unsigned 64-bit words."""
    random = np.random.default_rng(dtype.bits)
    if dtype.is_float:
        info = dtype.finfo
        sizes = [
            0,
            0.5,
            1,
            1.5,
            2.5,
            np.inf,
            np.nan,
            info.max,
            info.tiny,
            info.smallest_subnormal,
            65520,
            6e-8,
        ]
        sizes += [*random.lognormal(0, 8, 3), 1 + info.eps]
        values = np.array([*sizes, *(-x for x in sizes)], dtype.numpy)
        return values.view(f"u{dtype.itemsize}").astype(np.uint64)
    half = 1 << dtype.bits - 1
    edges = [0, 1, 2, 3, -1, -2, half, half - 1, half + 1, dtype.bits, dtype.bits - 1, (1 << 24) + 1]
    edges += [half + (half >> 24) + 1, *map(int, random.integers(0, 1 << 64, 19, np.uint64))]
    return np.array([x % (1 << dtype.bits) for x in edges], np.uint64)


def from_word(word, dtype):
    return (
        word.cast(DType.sized(Kind.UNSIGNED, dtype.bits)).bitcast(dtype)
        if dtype.is_float
        else word.cast(dtype)
    )


def to_word(x):
    if x.dtype.is_float:  # No back end promises a NaN's bits.
        return select(
            x.ne(x), constant(1, U64), x.bitcast(DType.sized(Kind.UNSIGNED, x.dtype.bits)).cast(U64)
        )
    return x.cast(U64)


def check_against_cpu(device, dtypes, formulas, **changes):
    """`formulas(x, y, target)` names expressions. They are computed on every pair of edge values of each type."""
    pairs = np.stack([np.array(list(itertools.product(edge_bits(x), repeat=2))).T for x in dtypes])
    count, names = pairs.shape[-1], []

    def write(b, index, source, out, target):
        names.clear()
        for at, dtype in enumerate(dtypes):
            x, y = (from_word(b.load(source, U64, index + (2 * at + k) * count), dtype) for k in (0, 1))
            for name, value in formulas(x, y, target).items():
                b.store(out, index + len(names) * count, to_word(value))
                names.append(f"{name} of {dtype}")

    host, b = host_target(), LoopBuilder()
    thread = replace(device.gpu.thread, fma=host.fma and device.gpu.has_fma)
    with b.loop(0, count) as index:
        write(b, index, Buffer(Space.INPUT, 0, 0), Buffer(Space.OUTPUT, 0, 0), thread)
    wanted = np.empty((len(names), count), np.uint64)
    pairs = np.ascontiguousarray(pairs)
    code = load_object(objects.object_code(cpu_render.render(b.body, host), host))
    entry = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)(code.address(cpu_render.ENTRY))
    entry(*(ctypes.byref(ctypes.c_void_p(x.ctypes.data)) for x in (pairs, wanted)), 0, 0, 0)

    def kernel(b, block, lane, source, out):
        write(b, block * THREADS + lane, source, out, thread)

    grid = make_grid(kernel, 2, count // THREADS, THREADS)
    (found,) = run_grid(device, grid, [pairs], [TensorType.of(wanted)], **changes)
    assert [name for name, x, y in zip(names, found, wanted, strict=True) if (x != y).any()] == []


def common(x, y):
    named = {prim.name: apply(prim, x, y) for prim in (Prim.ADD, Prim.SUB, Prim.MUL, Prim.MIN, Prim.MAX)}
    named |= {"<": x < y, "<=": x <= y, "==": x.eq(y), "!=": x.ne(y), "-": -x, "select": select(x < y, y, x)}
    return named | {f"to {real}": x.cast(real) for real in (F32, F64)}


def integer_formulas(x, y, target):
    dtype, (least, greatest) = x.dtype, x.dtype.limits
    named = common(x, y) | {"&": x & y, "|": x | y, "^": x ^ y, "~": ~x, "wraps": x + 1 < x}
    named |= {f"to {other}": x.cast(other) for other in (DType.BOOL, *INTEGERS)}
    if dtype is DType.BOOL:
        return named
    divisor = select(y.eq(0) | (y.eq(-1) & x.eq(least)), constant(1, dtype), y)
    places = y & dtype.bits - 1
    named |= {"/": x / divisor, "%": x % divisor, "<<": x << places, ">>": x >> places}
    named |= {"<< last": x << dtype.bits - 1, "least >>": constant(least, dtype) >> places}
    named |= {"least": x.eq(least), "greatest": x < greatest, "abs": abs(x) if dtype.is_signed else x}
    named |= {prim.name: apply(prim, x) for prim in (Prim.POPCOUNT, Prim.CLZ)}
    other = DType.sized(Kind.UNSIGNED if dtype.is_signed else Kind.SIGNED, dtype.bits)
    return named | {"bitcast": x.bitcast(other)}


def float_formulas(x, y, target):
    named = common(x, y) | {"/": x / y, "not contracted": x * x - y, "+ 0": x + 0.0}
    named |= {
        p.name: apply(p, x) for p in (Prim.ABS, Prim.SQRT, Prim.FLOOR, Prim.CEIL, Prim.TRUNC, Prim.ROUND)
    }
    if target.fma:
        named["fma"] = apply(Prim.FMA, x, x, -y)
    for other in INTEGERS:
        least, greatest = map(float, other.limits)
        named[f"to {other}"] = select((x >= least) & (x < greatest), x.cast(other), 0)
    named |= {f"* {bits:x}": x * from_bits(int(bits), x.dtype) for bits in edge_bits(x.dtype)}
    named["lookup"] = lookup([np.inf, -0.0, 1e-40, 0.1], x.dtype, (to_word(x) & 3).cast(I32))
    if x.dtype is F32 and host_target().has("f16c"):
        named["to half"] = half = select(x.ne(x), 0, Expr(Prim.TO_HALF, DType.U16, 1, (x,)))
        named["from half"] = Expr(Prim.FROM_HALF, F32, 1, (half ^ y.bitcast(U32).cast(DType.U16),))
    return named


def test_integers(device):
    check_against_cpu(device, [DType.BOOL, *INTEGERS], integer_formulas)


def test_floats(device):
    check_against_cpu(device, [F32, F64], float_formulas)


def test_floats_on_a_lesser_gpu(device):
    def formulas(x, y, target):
        return {"/": x / y, "sqrt": apply(Prim.SQRT, x), **common(x, y)}

    check_against_cpu(device, [F32], formulas, has_exact_division=False, capability=75)


def test_math_functions_with_their_tables_and_routines(device):
    def formulas(x, y, target):
        functions = [ops.Fn[name] for name in ("EXP", "LOG", "TANH", "SIN", "POWER", "REMAINDER")]
        return {
            fn.name: compute(ops.Apply(fn), [x, y][: fn.arity], [x.dtype] * fn.arity, target)
            for fn in functions
        }

    check_against_cpu(device, [F32, F64], formulas)


def test_loops_branches_and_routines(device):
    def triangle(b, n):
        total = b.variable(constant(0, I32))
        with b.loop(constant(0, I32), n + 1) as k:
            b.set(total, b.get(total) + k)
        return b.get(total)

    def kernel(b, block, thread, out):
        total = b.variable(constant(0, I32))
        with b.repeat():
            b.break_if(b.get(total) > 100)
            with b.loop(constant(1, I32), constant(8, I32), 3) as k:
                b.set(total, b.get(total) + k)
                b.break_if(b.get(total).eq(thread))  # Out of both loops.
        with b.when(block.eq(1)):
            b.set(total, rarely(thread < 9, -b.get(total), triangle, thread))
        b.store(out, block * THREADS + thread, b.get(total))

    (found,) = run_grid(device, make_grid(kernel, 1, 2, THREADS), [], [TensorType(I32, (2, THREADS))])
    reached = np.cumsum([1, 4, 7] * 9)
    first = [t if t in reached else 108 for t in range(THREADS)]
    assert found.tolist() == [first, [t * (t + 1) // 2 if t < 9 else -x for t, x in enumerate(first)]]


@pytest.mark.parametrize(("dtype", "lanes"), [(F32, 4), (U32, 2), (F64, 2)])
def test_vectors_and_shared_memory_reverse_each_block(device, dtype, lanes):
    def kernel(b, block, thread, source, out):
        tile, place = Buffer(Space.SHARED, 16, 16 * THREADS), (block * THREADS + thread) * lanes
        loaded = b.load(source, dtype, place, lanes)
        backwards = tuple(shuffle(loaded, [k]) for k in reversed(range(lanes)))
        b.store(tile, thread * lanes, Expr(Prim.PACK, dtype, lanes, backwards))
        b.emit(s.Barrier())
        b.store(out, place.cast(DType.I64), b.load(tile, dtype, (THREADS - 1 - thread) * lanes, lanes))

    x = np.arange(3 * THREADS * lanes).astype(dtype.numpy).reshape(3, -1)
    (found,) = run_grid(device, make_grid(kernel, 2, 3, THREADS, 16 + 16 * THREADS), [x], [TensorType.of(x)])
    np.testing.assert_array_equal(found, x[:, ::-1])


def test_buffers_are_untyped(device):
    def kernel(b, block, thread, source, out):
        index = b.load(source, I32, 0)
        b.store(out, 0, constant(1, U32))
        b.store(out, index, constant(1.0, F32))
        b.store(out, 1, b.load(out, U32, 0))

    (found,) = run_grid(device, make_grid(kernel, 2), [np.zeros(1, np.int32)], [TensorType(F32, (2,))])
    assert found.tolist() == [1, 1]


def test_exchange(device):
    dtypes = [DType.I8, F32, DType.I64, F64]

    def kernel(b, block, thread, *buffers):
        for at, dtype in enumerate(dtypes):
            variable = s.Variable(dtype, 1)
            b.emit(s.Exchange(variable, b.load(buffers[at], dtype, thread), 2 << at))
            b.store(buffers[at + len(dtypes)], thread, b.get(variable))

    arrays = [(np.arange(THREADS) * -(3**25)).astype(x.numpy) for x in dtypes]
    found = run_grid(device, make_grid(kernel, 8, 1, THREADS), arrays, [TensorType.of(x) for x in arrays])
    for at, x in enumerate(arrays):
        assert not differences(found[at], x[np.arange(THREADS) ^ 2 << at]).size


@pytest.mark.parametrize("factor", [np.float16, ml_dtypes.bfloat16, np.float32, np.int8])
def test_tile_product(device, factor):
    dtype = DType.of(np.dtype(factor))
    wide = I32 if dtype.is_integer else F32

    def kernel(b, block, thread, left, right, out):
        """The fragments are as in the PTX manual's figures. A row of either factor has eight words."""
        warp, group, place = thread >> 5, thread >> 2 & 7, thread & 3
        a = [b.load(left, U32, (warp * 16 + group + i % 2 * 8) * 8 + place + i // 2 * 4) for i in range(4)]
        columns = [b.load(right, U32, (warp * 8 + group) * 8 + place + i * 4) for i in range(2)]
        sums = [b.variable(constant(1, wide)) for _ in range(4)]
        b.emit(s.TileProduct(dtype, tuple(sums), tuple(a), tuple(columns)))
        for i, total in enumerate(sums):
            b.store(out, (warp * 16 + group + i // 2 * 8) * 8 + place * 2 + i % 2, b.get(total))

    random = np.random.default_rng(0)
    left, right = (random.integers(-9, 9, (2, n, 32 // dtype.itemsize)) for n in (16, 8))
    arrays = left.astype(factor), right.astype(factor)
    (found,) = run_grid(device, make_grid(kernel, 3, 1, 64), arrays, [TensorType(wide, (2, 16, 8))])
    np.testing.assert_array_equal(found, 1 + left @ right.mT)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda b, x: b.store(x, 0, b.load(x, F32, 0, 4) + 1.0), "lanes"),
        (lambda b, x: b.store(x, 0, b.load(x, F64, 0, 4)), "no vector of 4 f64"),
        (lambda b, x: b.store(b.allocate(4), 0, constant(0, I32)), "cannot reach"),
        (lambda b, x: b.emit(s.Exchange(s.Variable(I32, 1), b.load(x, I32, 0), 32)), "not in one warp"),
        (lambda b, x: b.emit(s.Poll()), "cannot hold this Poll"),
    ],
)
def test_what_a_grid_may_not_hold_is_refused(write, message):
    with pytest.raises(InternalError, match=message):
        render({"bad": make_grid(lambda b, block, thread, x: write(b, x), 1)}, A100)
