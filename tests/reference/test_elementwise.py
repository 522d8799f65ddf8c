import itertools
import math

import numpy as np
import pytest
from reference.values import assert_same_bits, special_values

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Op, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.reference.evaluate import evaluate_node

INF, NAN = math.inf, math.nan
INTEGERS = [dtype for dtype in DType if dtype.is_integer]


def run(op: Op, *arrays: Array) -> Array:
    node = Node(op, [Value(TensorType.of(np.asarray(array))) for array in arrays])
    (result,) = evaluate_node(node, arrays)
    assert TensorType.of(result) == node.results[0].type
    return result


def quotient(x: int, y: int) -> int:
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


def signed(x: int, bits: int) -> int:
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


# Each integer function in Python's unbounded integers, before wrapping.
WHOLE = {
    Fn.NEGATE: lambda bits, x: -x,
    Fn.NOT: lambda bits, x: ~x,
    Fn.POPCOUNT: lambda bits, x: (x % 2**bits).bit_count(),
    Fn.LEADING_ZEROS: lambda bits, x: bits - (x % 2**bits).bit_length(),
    Fn.ADD: lambda bits, x, y: x + y,
    Fn.MULTIPLY: lambda bits, x, y: x * y,
    Fn.DIVIDE: lambda bits, x, y: quotient(x, y) if y else -1,
    Fn.REMAINDER: lambda bits, x, y: x - y * quotient(x, y) if y else x,
    Fn.POWER: lambda bits, x, y: pow(x, abs(y), 2**bits) if y >= 0 or abs(x) == 1 else 0,
    Fn.SHIFT_LEFT: lambda bits, x, y: x << y if 0 <= y < bits else 0,
    Fn.SHIFT_RIGHT: lambda bits, x, y: x % 2**bits >> y if 0 <= y < bits else 0,
    Fn.SHIFT_RIGHT_SIGNED: lambda bits, x, y: signed(x, bits) >> (y if 0 <= y < bits else bits),
}


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("fn", WHOLE, ids=repr)
def test_integer_functions_wrap_and_never_trap(fn: Fn, dtype: DType) -> None:
    cases = list(itertools.product(special_values(dtype).tolist(), repeat=fn.arity))
    got = run(ops.Apply(fn), *(np.array(column, dtype.numpy) for column in zip(*cases, strict=True)))
    modulus = 2**dtype.bits
    assert [x % modulus for x in got.tolist()] == [WHOLE[fn](dtype.bits, *case) % modulus for case in cases]


@pytest.mark.parametrize("fn", Fn, ids=repr)
def test_scalars_and_arrays_agree_for_every_type(fn: Fn) -> None:
    for dtype in DType:
        if dtype.kind in fn.kinds and not (fn is Fn.COMPLEX and dtype.bits < 32):
            values = special_values(dtype)
            operands = [values, np.roll(values, 3), np.roll(values, 5)][: fn.arity]
            together = run(ops.Apply(fn), *operands)
            alone = [run(ops.Apply(fn), *(x[index, ...] for x in operands)) for index in range(len(values))]
            if dtype in (DType.F64, DType.C128):  # NumPy's vector code may round differently.
                np.testing.assert_allclose(np.stack(alone), together, rtol=1e-15)
            else:
                assert_same_bits(np.stack(alone), together)


@pytest.mark.parametrize("dtype", [DType.BF16, DType.F16, DType.F32, DType.F64], ids=str)
@pytest.mark.parametrize(
    ("fn", "operands", "expected"),
    [
        (Fn.MAXIMUM, ([0.0, -0.0, -0.0, NAN, 1], [-0.0, 0.0, -0.0, 1, NAN]), [0.0, 0.0, -0.0, NAN, NAN]),
        (Fn.MINIMUM, ([0.0, -0.0, 0.0, NAN, 1], [-0.0, 0.0, 0.0, 1, NAN]), [-0.0, -0.0, 0.0, NAN, NAN]),
        (Fn.SIGN, ([-0.0, 0.0, NAN, -3, INF],), [-0.0, 0.0, NAN, -1, 1]),
        (Fn.ROUND_AWAY, ([-0.25, 0.5, -2.5, INF],), [-0.0, 1, -3, INF]),
        (Fn.ROUND_EVEN, ([-0.5, 1.5, 2.5],), [-0.0, 2, 2]),
        (Fn.RSQRT, ([-0.0, 0.0, INF, -1, 4],), [-INF, INF, 0, NAN, 0.5]),
        (Fn.LOGISTIC, ([-INF, 0, INF, NAN],), [0, 0.5, 1, NAN]),
        (Fn.ERF, ([-INF, -0.0, 9, NAN],), [-1, -0.0, 1, NAN]),
        (Fn.REMAINDER, ([-5, -4, 1, 1], [3, 2, 0, INF]), [-2, -0.0, NAN, 1]),
        (Fn.POWER, ([-0.0, -INF, NAN, 1, -8], [0.5, 0.5, 0, NAN, 0.5]), [0.0, INF, 1, 1, NAN]),
    ],
)
def test_special_floats(
    fn: Fn, operands: tuple[list[float], ...], expected: list[float], dtype: DType
) -> None:
    got = run(ops.Apply(fn), *(np.array(x, dtype.numpy) for x in operands))
    assert_same_bits(got, np.array(expected, dtype.numpy))


def test_booleans_add_as_or_and_multiply_as_and() -> None:
    x, y = np.array([False, True, True]), np.array([False, False, True])
    assert run(ops.Apply(Fn.ADD), x, y).tolist() == [False, True, True]
    assert run(ops.Apply(Fn.MULTIPLY), x, y).tolist() == [False, False, True]


def test_complex_numbers_order_by_real_then_imaginary_part() -> None:
    x, y = np.array([1 + 9j, 2 + 1j], np.complex64), np.array([2 + 0j, 2 + 0j], np.complex64)
    assert run(ops.Compare(Direction.LT), x, y).tolist() == [True, False]
    assert run(ops.Apply(Fn.MAXIMUM), x, y).tolist() == [2, 2 + 1j]


@pytest.mark.parametrize("dtype", [DType.F8E5M2, DType.BF16, DType.F32, DType.F64], ids=str)
def test_total_order(dtype: DType) -> None:
    x = np.array([-NAN, -INF, -1, -0.0, 0.0, 1, INF, NAN], dtype.numpy)
    assert run(ops.Compare(Direction.LT, total=True), x[:-1], x[1:]).all()
    assert run(ops.Compare(Direction.EQ, total=True), x, x).all()


@pytest.mark.parametrize("target", INTEGERS, ids=str)
def test_floats_saturate_to_integers(target: DType) -> None:
    least, greatest = target.limits
    got = run(ops.Convert(target), np.array([NAN, -INF, INF, 2.0**target.bits, 1.9, -0.9], np.float32))
    assert got.tolist() == [0, least, greatest, greatest, 1, 0]


def test_conversions_to_narrow_floats_round_once() -> None:
    assert float(run(ops.Convert(DType.BF16), np.array(1 + 2.0**-8 + 2.0**-40))) == 1 + 2.0**-7
    assert float(run(ops.Convert(DType.BF16), np.array(1 + 3 * 2.0**-8 - 2.0**-40))) == 1 + 2.0**-7
    assert float(run(ops.Convert(DType.BF16), np.array(2**62 + 2**54 + 1))) == 2.0**62 + 2.0**55


@pytest.mark.parametrize("source", DType, ids=str)
def test_one_converts_between_all_types(source: DType) -> None:
    for target in DType:
        run(ops.Convert(target), special_values(source))
        assert_same_bits(run(ops.Convert(target), np.ones((), source.numpy)), np.ones((), target.numpy))


def test_bitcast() -> None:
    assert run(ops.Bitcast(DType.U32), np.array(-1, np.float32)) == 0xBF800000
    assert run(ops.Bitcast(DType.U4), np.array([-1, -8], DType.I4.numpy)).tolist() == [15, 8]
