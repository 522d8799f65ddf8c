"""Fourier transforms against NumPy's."""

import numpy as np
import pytest
from library.running import build, normal, run

from tensorweld.backends.cpu import CPU
from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.fft import fft
from tensorweld.runtime.options import Options

NUMPY = {"FFT": np.fft.fftn, "IFFT": np.fft.ifftn, "RFFT": np.fft.rfftn, "IRFFT": np.fft.irfftn}
LENGTHS = [
    (1,),
    (2,),
    (3,),
    (16,),
    (30,),
    (127,),
    (77,),
    (2 * 13 * 17,),
    (131,),
    (262,),
    (1000,),
    (4096,),
    (6, 5),
    (3, 1, 4),
    (131, 2),
]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("kind", NUMPY)
def test_agrees_with_numpy(kind, lengths, dtype):
    x = normal((2, *lengths[:-1], lengths[-1] // 2 + 1 if kind == "IRFFT" else lengths[-1]), dtype)
    x = x.real.copy() if kind == "RFFT" else x
    actual = run(lambda b, x: fft(b, x, kind, lengths), x)
    expected = NUMPY[kind](x.astype(np.result_type(x, np.longdouble)), lengths, range(-len(lengths), 0))
    assert actual.shape == expected.shape
    assert actual.dtype == (x.real.dtype if kind == "IRFFT" else dtype)
    assert np.linalg.norm(actual - expected) <= 4 * np.finfo(dtype).eps * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("kind", "shape", "axes"),
    [
        ("FFT", (3, 1000), 1),
        ("FFT", (40, 22), 1),
        ("IFFT", (2, 35, 3), 2),
        ("RFFT", (3, 1024), 1),
        ("RFFT", (50, 14), 1),
        ("IRFFT", (5, 18, 45), 2),
    ],
)
def test_generated_code_agrees_with_numpy(kind, shape, axes):
    lengths = shape[-axes:]
    x = normal((*shape[:-1], shape[-1] // 2 + 1) if kind == "IRFFT" else shape, np.complex64)
    x = x.real.copy() if kind == "RFFT" else x
    (actual,) = CPU.compile(build(lambda b, x: fft(b, x, kind, lengths), x), Options(threads=2)).call(x)
    expected = NUMPY[kind](x.astype(np.result_type(x, np.float64)), lengths, range(-axes, 0))
    assert np.linalg.norm(actual - expected) <= 4 * np.finfo(np.float32).eps * np.linalg.norm(expected)


def test_a_batch_of_rows_goes_through_every_stage_in_cache():
    x = np.zeros((256, 2048), np.float32)
    compiled = CPU.compile(build(lambda b, x: fft(b, x, "RFFT", (2048,)), x), Options(threads=1))
    assert compiled.scratch_bytes < x.nbytes / 8


@pytest.mark.parametrize("length", [2**16, 65537, 3**10])
def test_the_ops_grow_with_the_logarithm_of_the_length(length):
    b = Builder()
    fft(b, b.parameter(TensorType(DType.C64, (length,))), "FFT", (length,))
    assert len(b.nodes) < 200 * np.log2(length)


def test_empty_transforms():
    assert run(lambda b, x: fft(b, x, "RFFT", (0,)), np.zeros((2, 0), np.float32)).shape == (2, 0)
    assert run(lambda b, x: fft(b, x, "IRFFT", (6,)), np.zeros((0, 4), np.complex64)).shape == (0, 6)


def test_a_wrong_length_is_refused():
    with pytest.raises(ShapeError, match=r"needs a shape of \[5\]"):
        build(lambda b, x: fft(b, x, "IRFFT", (8,)), np.zeros(8, np.complex64))
