import ml_dtypes
import numpy as np
import pytest

from tensorweld.errors import ArgumentError
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.runtime.arguments import check_arguments

MATRIX = TensorType(DType.F32, (2, 3))
VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


class Wrapped:
    def __init__(self, array: Array | None) -> None:
        self.array = array

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        if self.array is None:
            raise RuntimeError("it is on another device")
        return self.array


class Subclass(np.ndarray):
    pass


FORMS = {
    "strided": np.repeat(VALUES, 2, axis=1)[:, ::2],
    "fortran": np.asfortranarray(VALUES),
    "reversed": VALUES[::-1].copy()[::-1],
    "unaligned": np.frombuffer(b"x" + VALUES.tobytes(), np.float32, offset=1).reshape(2, 3),
    "swapped": VALUES.astype(VALUES.dtype.newbyteorder()),
    "subclass": VALUES.view(Subclass),
    "wrapped": Wrapped(VALUES),
    "list": [[0, 1.0, 2], (3, np.int8(4), np.array(5.0))],
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_becomes_a_plain_dense_array(form: str) -> None:
    [array] = check_arguments([MATRIX], [FORMS[form]])
    assert type(array) is np.ndarray
    assert array.flags.c_contiguous and array.flags.aligned
    np.testing.assert_array_equal(array, VALUES, strict=True)


def test_a_read_only_array_is_not_copied() -> None:
    array = np.frombuffer(VALUES.tobytes(), np.float32).reshape(2, 3)
    assert check_arguments([MATRIX], [array])[0] is array


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (DType.BOOL, True),
        (DType.I4, -8),
        (DType.I32, True),
        (DType.U64, 2**64 - 1),
        (DType.I64, -(2**63)),
        (DType.F32, 2**70),
        (DType.F16, -np.inf),
        (DType.F32, np.nan),
        (DType.BF16, 0.5),
        (DType.C64, 1 - 2j),
        (DType.C128, 3),
        (DType.F32, np.float32(1.5)),
        (DType.BF16, ml_dtypes.bfloat16(1.5)),
    ],
)
def test_a_scalar_that_fits_takes_the_wanted_type(dtype: DType, value: complex) -> None:
    [array] = check_arguments([TensorType(dtype)], [value])
    assert TensorType.of(array) == TensorType(dtype)
    np.testing.assert_equal(array.item(), value)


@pytest.mark.parametrize(
    ("wanted", "argument", "got", "fix"),
    [
        (MATRIX, VALUES.astype(np.float64), "f64[2,3]", ".astype(np.float32)"),
        (MATRIX, VALUES.astype(">f8"), "dtype >f8", ".astype(np.float32)"),
        (MATRIX, VALUES.astype(object), "dtype object", ".astype(np.float32)"),
        (MATRIX, VALUES.T, "f32[3,2]", "`.T`"),
        (MATRIX, VALUES[None], "f32[1,2,3]", "np.reshape(argument, (2, 3))"),
        (MATRIX, VALUES[:1], "f32[1,3]", "compile the program for shape (1, 3)"),
        (MATRIX, np.ma.array(VALUES), "a masked array", ".filled"),
        (MATRIX, Wrapped(np.ma.array(VALUES)), "a masked array", ".filled"),
        (MATRIX, Wrapped(None), "it is on another device", "pass a NumPy array"),
        (MATRIX, None, "type NoneType", "pass a NumPy array"),
        (MATRIX, 1.0, "a scalar", "shape (2, 3)"),
        (MATRIX, [1, 2], "a list of shape (2,)", "shape (2, 3)"),
        (MATRIX, [[1, 2, 3], [4]], "differ in shape", "same length"),
        (MATRIX, [VALUES, VALUES[:, :1]], "differ in shape", "same length"),
        (MATRIX, [["1"] * 3] * 2, "type str", "dtype np.float32"),
        (TensorType(DType.BF16), np.float64(1), "f64[]", ".astype(ml_dtypes.bfloat16)"),
        (TensorType(DType.I32), 1.0, "type float", "dtype np.int32"),
        (TensorType(DType.BOOL), 1, "type int", "dtype np.bool"),
        (TensorType(DType.F32), 1j, "type complex", "dtype np.float32"),
        (TensorType(DType.U8), -1, "out of its range", "from 0 to 255"),
        (TensorType(DType.I4), 8, "out of its range", "from -8 to 7"),
        (TensorType(DType.F16), 1e6, "out of its range", "wider type"),
        (TensorType(DType.F4E2M1FN), -8.0, "out of its range", "wider type"),
        (TensorType(DType.F8E4M3FN), 1e6, "out of its range", "wider type"),
        (TensorType(DType.F64), 2**1024, "out of its range", "wider type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mismatch_says_which_what_and_how_to_fix(
    wanted: TensorType, argument: object, got: str, fix: str
) -> None:
    with pytest.raises(ArgumentError) as caught:
        check_arguments([MATRIX, wanted], [VALUES, argument])
    assert caught.value.problem.startswith(f"argument 2 must be {wanted}, but got ")
    assert got in caught.value.problem
    assert fix in caught.value.fix


def test_a_wrong_count_lists_the_types() -> None:
    with pytest.raises(ArgumentError, match=r"takes 1 argument, but got 2\nfix: pass f32\[2,3\]"):
        check_arguments([MATRIX], [VALUES, VALUES])


def test_a_jax_array_is_accepted() -> None:
    jnp = pytest.importorskip("jax.numpy")
    np.testing.assert_array_equal(check_arguments([MATRIX], [jnp.asarray(VALUES)])[0], VALUES, strict=True)
