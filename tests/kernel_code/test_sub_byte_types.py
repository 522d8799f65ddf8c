"""The 2-bit integers and the 4-bit float, from text to results. ml_dtypes is the oracle, not our reference."""

import ml_dtypes
import numpy as np
import pytest

import tensorweld as tw
from tensorweld.ir.types import DType

F4 = DType.F4E2M1FN
every_type = pytest.mark.parametrize("dtype", [DType.I2, DType.U2, F4], ids=str)
every_backend = pytest.mark.parametrize("backend", ["reference", "cpu"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_value(dtype):
    return np.arange(1 << dtype.bits).astype(f"u{dtype.itemsize}").view(dtype.numpy)


def tensor(x):
    return f"tensor<{''.join(f'{size}x' for size in x.shape)}{DType.of(x.dtype)}>"


def check(backend, inputs, expected):
    """`expected` maps the text of each op, up to its result's type, to that result."""
    parameters = ", ".join(f"%{name}: {tensor(x)}" for name, x in inputs.items())
    body = "\n".join(f"%{at} = stablehlo.{op} {tensor(y)}" for at, (op, y) in enumerate(expected))
    names, types = (
        ", ".join(f"%{at}" for at in range(len(expected))),
        ", ".join(tensor(y) for _, y in expected),
    )
    text = f"func.func @main({parameters}) -> ({types}) {{\n{body}\nreturn {names} : {types}\n}}"
    results = tw.compile(tw.parse(str(tw.parse(text))), backend, threads=1)(*inputs.values())
    for got, (op, wanted) in zip(results, expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(got.view(np.uint8), wanted.view(np.uint8), op)


def to_four_bits(x):
    """The sign of a NaN is unspecified, so every one gives what ml_dtypes makes of a positive one."""
    return np.where(np.isnan(x), np.nan, x).astype(ml_dtypes.float4_e2m1fn)


@every_backend
@every_type
def test_every_value_is_written_read_and_widened(dtype, backend):
    x = every_value(dtype)
    literals = str(x.astype(float if dtype.is_float else int).tolist()), f'"0x{x.tobytes().hex()}"'
    widened = [x.astype(np.float32).astype(wide) for wide in (np.float16, np.float32, np.float64, np.int8)]
    constants = [(f"constant dense<{literal}> :", x) for literal in literals]
    check(backend, {"x": x}, constants + [(f"convert %x : ({tensor(x)}) ->", y) for y in widened])


@every_backend
def test_every_half_is_narrowed(backend):
    x = every_value(DType.F16)
    whole = np.trunc(np.nan_to_num(x.astype(np.float32)))
    narrowed = [
        np.clip(whole, *each.limits).astype(np.int8).astype(each.numpy) for each in (DType.I2, DType.U2)
    ]
    check(backend, {"x": x}, [(f"convert %x : ({tensor(x)}) ->", y) for y in (*narrowed, to_four_bits(x))])


@every_backend
def test_a_double_beside_a_tie_rounds_once(backend):
    sizes = every_value(F4)[:8].astype(np.float64)
    ties = (sizes[:-1] + sizes[1:]) / 2
    x, y = (
        np.concatenate([np.nextafter(ties, 0), np.nextafter(ties, 9)]),
        np.concatenate([sizes[:-1], sizes[1:]]),
    )
    check(backend, {"x": x}, [(f"convert %x : ({tensor(x)}) ->", y.astype(F4.numpy))])


@every_backend
@every_type
def test_every_pair_is_combined(dtype, backend):
    x, y = (np.ravel(each) for each in np.meshgrid(every_value(dtype), every_value(dtype)))
    a, b = (each.astype(np.float32 if dtype.is_float else np.int8) for each in (x, y))
    exact = {"add": a + b, "subtract": a - b, "multiply": a * b} | (
        {"divide": a / b} if dtype.is_float else {}
    )
    narrow = to_four_bits if dtype.is_float else lambda z: (z & 3).view(dtype.numpy)
    less = f"compare LT, %x, %y : ({tensor(x)}, {tensor(y)}) ->", a < b
    check(backend, {"x": x, "y": y}, [less, *((f"{op} %x, %y :", narrow(z)) for op, z in exact.items())])


@every_backend
@every_type
def test_every_byte_is_split_and_joined(dtype, backend):
    whole = every_value(DType.U8)
    parts = whole[:, None] >> np.arange(0, 8, dtype.bits, dtype=np.uint8) & (1 << dtype.bits) - 1
    parts = parts.view(dtype.numpy)
    split, joined = f"bitcast_convert %x : ({tensor(whole)}) ->", f"bitcast_convert %y : ({tensor(parts)}) ->"
    check(backend, {"x": whole, "y": parts}, [(split, parts), (joined, whole)])


@every_backend
def test_reducing_the_precision_of_four_bits(backend):
    x = every_value(F4)
    sizes = np.array([0, 0.5, 1, 2, 2, 2, 4, 6])  # Ties go to an even exponent, and 8 saturates.
    rounded = np.concatenate([sizes, -sizes]).astype(F4.numpy)
    formats = [("e2m1", x), ("e8m0", rounded)]
    check(backend, {"x": x}, [(f"reduce_precision %x, format = {name} :", y) for name, y in formats])
