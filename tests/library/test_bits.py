"""Bit casts against NumPy's views, and reduce_precision against real narrow floats and XLA."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from library.running import any_magnitude, build, jax_with_64_bits, run

from tensorweld.errors import ShapeError
from tensorweld.ir.types import DType
from tensorweld.library.bits import bitcast, reduce_precision

WHOLE_BYTES = [DType.I8, DType.F16, DType.U32, DType.F32, DType.I64, DType.C64, DType.C128]


@pytest.mark.parametrize(("source", "target"), list(itertools.product(WHOLE_BYTES, repeat=2)), ids=str)
def test_bitcast_keeps_the_bytes(source, target):
    pieces = target.bits // source.bits
    shape = (3, pieces) if pieces > 1 else (3,)
    data = (
        np.random.default_rng(0).integers(0, 256, np.prod(shape) * source.itemsize, np.uint8) & 0xBF
    )  # No NaNs.
    actual = run(lambda b, x: bitcast(b, x, target), data.view(source.numpy).reshape(shape))
    assert actual.dtype == target.numpy
    assert actual.shape == ((3,) if pieces else (3, source.bits // target.bits))
    assert actual.tobytes() == data.tobytes()


@pytest.mark.parametrize(("dtype", "pieces"), [(DType.BOOL, [1, 0, 0, 0, 0, 1, 1, 1]), (DType.I4, [1, -2])])
def test_bitcast_within_a_byte(dtype, pieces):
    byte, parts = np.array(0xE1, np.uint8), np.array(pieces).astype(dtype.numpy)
    np.testing.assert_array_equal(run(lambda b, x: bitcast(b, x, dtype), byte), parts)
    assert run(lambda b, x: bitcast(b, x, DType.U8), parts) == byte


def test_bitcast_needs_the_right_number_of_pieces():
    with pytest.raises(ShapeError, match="last dimension of 4"):
        build(lambda b, x: bitcast(b, x, DType.F32), np.zeros(3, np.uint8))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_reduce_precision_is_a_round_trip_that_flushes_subnormals(dtype):
    edges = [0.0, -0.0, 65519, 65520, -np.inf, np.nan, 1 + 2**-11, 1 + 3 * 2**-11, 2**-14, -(2**-15)]
    x = np.concatenate([any_magnitude(500, np.float32), edges]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = np.where(abs(x) < 2**-14, 0 * x, x.astype(np.float16).astype(dtype))
    assert run(lambda b, x: reduce_precision(b, x, 5, 10), x).tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("format", [(1, 3), (4, 1), (5, 2), (8, 5), (11, 52), (3, 20)])
def test_reduce_precision_agrees_with_xla(dtype, format):
    x = np.arange(0, 2**16, 7, dtype=np.uint16).view(dtype)
    with jax_with_64_bits():
        from jax import lax

        expected = np.asarray(lax.reduce_precision(x, *format))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            run(lambda b, x: reduce_precision(b, x, *format), x).astype(float), expected.astype(float)
        )
