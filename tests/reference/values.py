"""Awkward values of every type, and comparison by bits."""

import ml_dtypes
import numpy as np

from tensorweld.ir.types import Array, DType, TensorType


def special_values(dtype: DType) -> Array:
    if dtype.is_complex:
        parts = special_values(dtype.real)
        return np.stack([parts, np.roll(parts, 5)], axis=-1).view(dtype.numpy)[:, 0]
    if not dtype.is_float:
        least, greatest = dtype.limits
        numbers = {least, least + 1, -7, -2, -1, 0, 1, 2, 3, 7, dtype.bits, greatest - 1, greatest}
        return np.array(sorted(n for n in numbers if least <= n <= greatest), dtype.numpy)
    info = ml_dtypes.finfo(dtype.numpy)
    sizes = [
        0.0,
        float(info.smallest_subnormal),
        float(info.tiny),
        0.1,
        0.5,
        1,
        2.5,
        3,
        300,
        float(info.max),
        np.inf,
    ]
    with np.errstate(all="ignore"):
        return np.array([*sizes, *(-size for size in sizes), np.nan]).astype(dtype.numpy)


def edge_values(type: TensorType, random: np.random.Generator) -> Array:
    """Every special value, as far as there is room, in a random order."""
    return np.resize(random.permutation(special_values(type.dtype)), type.shape)


def assert_same_bits(got: Array, want: Array) -> None:
    """All NaNs count as equal, and the two zeros do not."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    dtype = DType.of(got.dtype)
    if dtype.is_complex:
        assert_same_bits(got.real, want.real)
        assert_same_bits(got.imag, want.imag)
    elif dtype.is_float:
        with np.errstate(invalid="ignore"):
            got, want = got.astype(np.float64), want.astype(np.float64)
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(want) & (want == 0))
    else:
        assert got.tolist() == want.tolist()
