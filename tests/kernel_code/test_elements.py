"""Every op that is not a math function gives the reference evaluator's bits."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import pytest
from kernel_code.lanewise import RUNNABLE, TARGETS, Call, Lanewise, differences
from kernel_code.math_sweeps import TRUTH, any_bits, special_values

from tensorweld.ir import ops
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import Array, DType
from tensorweld.reference import elementwise as reference
from tensorweld.reference.numbers import total_order
from tensorweld.runtime.symbols import undefined_symbols
from tensorweld.target import Target

DTYPES = [dtype for dtype in DType if not dtype.is_complex]
NARROW_FLOATS = [dtype for dtype in DTYPES if dtype.is_narrow_float]
EVALUATORS = {
    ops.Apply: reference.apply,
    ops.Compare: reference.compare,
    ops.Select: reference.select,
    ops.Convert: reference.convert,
    ops.Bitcast: reference.bitcast,
}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_value(dtype: DType) -> Array:
    return np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


def with_neighbours(x: Array) -> Array:
    bits = x.view(f"u{x.itemsize}")
    return np.concatenate([bits - 1, bits, bits + 1]).view(x.dtype)


def edge_values(dtype: DType) -> Array:
    if dtype.is_float:
        return special_values(DType.F32 if dtype.is_narrow_float else dtype).astype(dtype.numpy)
    edges = [0, 1, 2, 3, 7, -1, -2, -3, dtype.bits - 1, dtype.bits, dtype.bits + 1, *dtype.limits]
    return np.array([edge % (1 << dtype.bits) for edge in edges], f"u{dtype.itemsize}").view(dtype.numpy)


def values(dtype: DType) -> Array:
    """All of a short type. For a long one: every tie of every narrower float, and powers of two."""
    if dtype.bits <= 16:
        return every_value(dtype)
    random = np.random.default_rng(0)
    grids = [np.unique(every_value(narrow).astype(np.float64)) for narrow in NARROW_FLOATS]
    ties = [(grid[1:] + grid[:-1]) / 2 for grid in grids] + [
        grid[np.isfinite(grid)][-1:] * 1.03125 for grid in grids
    ]
    powers = np.outer(2.0 ** np.arange(65), [1, -1, 1 + 2**-11, 1 + 2**-24, 1 + 2**-53]).ravel()
    numbers = np.concatenate([*ties, powers, np.arange(-300, 300) / 2, [65520]])
    if dtype.is_integer:
        numbers = numbers[(numbers >= dtype.limits[0]) & (numbers < dtype.limits[1]) & (numbers % 1 == 0)]
    edges = np.concatenate([numbers.astype(dtype.numpy), edge_values(dtype)])
    return np.concatenate([with_neighbours(edges), any_bits(dtype, 5000, random)])


def pairs(dtype: DType) -> list[Array]:
    grid = every_value(dtype) if dtype.bits <= 8 else edge_values(dtype)
    x, y = np.repeat(grid, len(grid)), np.tile(grid, len(grid))
    if dtype.bits <= 8:
        return [x, y]
    random = np.random.default_rng(1)
    first = every_value(dtype) if dtype.bits == 16 else any_bits(dtype, 10_000, random)
    a, b = (random.normal(size=10_000) * 2.0 ** random.uniform(0, 30, 10_000) for _ in range(2))
    a, b = (part.astype(dtype.numpy if dtype.is_float else np.int64).astype(dtype.numpy) for part in (a, b))
    multiples = with_neighbours(b * random.integers(1, 3000, len(b)).astype(dtype.numpy))
    return [
        np.concatenate([x, first, a, multiples]),
        np.concatenate([y, random.permutation(first), b, b, b, b]),
    ]


def exact_functions(dtype: DType, arity: int) -> list[ops.Apply]:
    inexact = [*TRUTH, Fn.COMPLEX] if dtype.is_float else []
    return [ops.Apply(fn) for fn in Fn if fn.arity == arity and dtype.kind in fn.kinds and fn not in inexact]


def evaluate(call: Call, arrays: Sequence[Array]) -> Array:
    op, sources = call
    operands = [arrays[s] if isinstance(s, int) else np.full_like(arrays[0], s) for s in sources]
    return EVALUATORS[type(op)](op, *operands)


def check(calls: Sequence[Call], *arrays: Array, scalars: bool = True) -> None:
    """Runs the calls on each target that this machine has. On the others they must need no library."""
    wanted = [evaluate(call, arrays) for call in calls]
    dtypes = [DType.of(array.dtype) for array in arrays]
    for name, target in TARGETS.items():
        for lanes in [target.lanes(DType.F32), 1][: 1 + scalars]:
            loop = Lanewise(calls, dtypes, target, lanes)
            if name not in RUNNABLE:
                assert not undefined_symbols(loop.object_code())
                continue
            for call, found, right in zip(calls, loop(*arrays), wanted, strict=True):
                wrong = differences(found, right)[:4]
                shown = [array[wrong] for array in (*arrays, found, right)]
                assert not len(wrong), f"{call} on {lanes} lanes of {name}: {shown}"


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_unary_ops_and_conversions(dtype: DType) -> None:
    conversions = [ops.Convert(other) for other in DTYPES]
    bitcasts = [ops.Bitcast(other) for other in DTYPES if other.bits == dtype.bits]
    check([(op, [0]) for op in [*exact_functions(dtype, 1), *conversions, *bitcasts]], values(dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_binary_ops_comparisons_and_select(dtype: DType) -> None:
    comparisons = [ops.Compare(*options) for options in product(Direction, {False, dtype.is_float})]
    calls: list[Call] = [(op, [0, 1]) for op in [*exact_functions(dtype, 2), *comparisons]]
    x, y = pairs(dtype)
    check([*calls, (ops.Select(), [2, 0, 1])], x, y, np.arange(len(x)) % 3 == 0)


def fma_operands(dtype: DType) -> list[Array]:
    """Special values, products that cancel, and sums just off a tie, at every scale that the type has."""
    random, info, count = np.random.default_rng(2), dtype.finfo, 6000
    digits, least = int(info.nmant), int(info.minexp)
    special = [each.ravel() for each in np.meshgrid(*[edge_values(dtype)[::3]] * 3)]
    x, y, z = (any_bits(DType.F64, count, random) for _ in range(3))
    x, y = (np.frexp(each)[0] * 2 for each in (x, y))
    # A product of 1 + ulp and 1 - ulp is just short of 1, so beside a larger addend it is almost a tie.
    steps = random.integers(0, 3, count // 2) * 2.0**-digits
    x[::2], y[::2] = np.sign(x[::2]) * (1 + steps), 1 + steps * random.choice([-1, 1], count // 2)
    gaps = random.choice([0, 1, digits, digits + 1, digits + 2, -digits, -2 * digits, 300, -300], count)
    z = np.where(gaps == 0, -x * y, np.frexp(z)[0] * 2)
    scales = random.choice([0, least, least - digits // 2, least - digits - 1, int(info.maxexp) - 1], count)
    ours = np.ldexp(x, scales // 2), np.ldexp(y, scales - scales // 2), np.ldexp(z, scales + gaps)
    return [np.concatenate([a, b.astype(dtype.numpy)]) for a, b in zip(special, ours, strict=True)]


@pytest.mark.parametrize("dtype", [DType.F8E5M2, DType.BF16, DType.F16, DType.F32, DType.F64], ids=str)
def test_fma_rounds_once_with_or_without_the_instruction(dtype: DType) -> None:
    check([(ops.Apply(Fn.FMA), [0, 1, 2])], *fma_operands(dtype))


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.F32, DType.F64], ids=str)
def test_fma_keeps_what_a_product_would_lose(dtype: DType) -> None:
    step = float(dtype.finfo.eps)
    # The second sum is just short of a tie. Rounded through a wider float, it would go up to the even.
    rows = [1 + step, 1 + step], [1 - step, (1 - step) * step / 2], [-1, 1 + step]
    got = evaluate((ops.Apply(Fn.FMA), [0, 1, 2]), [np.array(row, dtype.numpy) for row in rows])
    assert got.tolist() == [-(step**2), 1 + step]


@pytest.mark.parametrize("dtype", [DType.I64, DType.U64], ids=str)
def test_long_division_next_to_every_size_of_multiple(dtype: DType) -> None:
    random, count = np.random.default_rng(0), 50_000
    x, y = (any_bits(dtype, count, random) >> random.integers(0, 64, count, dtype.numpy) for _ in range(2))
    y[y == 0] = 3
    dividends = np.concatenate([x, with_neighbours(x // y * y)])
    calls = [(ops.Apply(fn), [0, 1]) for fn in (Fn.DIVIDE, Fn.REMAINDER)]
    check(calls, dividends, np.tile(y, 4), scalars=False)


@pytest.mark.parametrize("dtype", [DType.I8, DType.I32, DType.U32, DType.I64], ids=str)
def test_integer_ops_with_a_constant(dtype: DType) -> None:
    functions = Fn.DIVIDE, Fn.REMAINDER, Fn.POWER, Fn.SHIFT_LEFT, Fn.SHIFT_RIGHT, Fn.SHIFT_RIGHT_SIGNED
    constants = np.array([0, -1, 7, dtype.bits]).astype(dtype.numpy)
    calls = [(ops.Apply(fn), [0, np.asarray(c)]) for fn in functions for c in constants]
    check(calls, values(dtype), scalars=False)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F32, DType.F64], ids=str)
def test_maximum_and_minimum_with_a_constant(dtype: DType) -> None:
    constants = [np.array(c, dtype.numpy) for c in (0.0, -0.0, 1.0, -np.inf, np.nan)]
    orders = [order for c in constants for order in ([0, c], [c, 0])]
    check([(ops.Apply(fn), order) for fn in (Fn.MAXIMUM, Fn.MINIMUM) for order in orders], edge_values(dtype))


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.F8E4M3FN, DType.F4E2M1FN], ids=str)
def test_math_on_narrow_floats_is_within_one_step(dtype: DType) -> None:
    """The f32 result is rounded again, so it may land on the other side of a tie."""
    calls = [(ops.Apply(fn), range(fn.arity)) for fn in TRUTH]
    x = every_value(dtype)
    y = np.random.default_rng(2).permutation(x)
    target = next(iter(RUNNABLE.values()))
    for call, found in zip(calls, Lanewise(calls, [dtype] * 2, target, 8)(x, y), strict=True):
        wanted = evaluate(call, [x, y])
        wrong = differences(found, wanted)
        assert len(wrong) <= len(x) // 1000, call
        assert (np.abs(total_order(found[wrong]).astype(int) - total_order(wanted[wrong])) == 1).all(), call


@pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)
def test_spare_bits_of_a_byte_are_read_as_numpy_reads_them(target: Target) -> None:
    raw = np.arange(256, dtype=np.uint8)
    for dtype, wanted in (
        (DType.BOOL, raw != 0),
        (DType.U2, raw & 3),
        (DType.I2, (raw << 6).view(np.int8) >> 6),
        (DType.U4, raw & 15),
        (DType.I4, (raw << 4).view(np.int8) >> 4),
    ):
        (found,) = Lanewise([(ops.Convert(DType.I32), [0])], [dtype], target, 16)(raw.view(dtype.numpy))
        np.testing.assert_array_equal(found, wanted)
