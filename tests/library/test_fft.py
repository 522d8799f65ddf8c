"""Fourier transforms against NumPy's."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import compile_graph
from fuzz.by_hand import assert_passes, sized_case
from library.running import build, evaluate_split, normal, run

from tensorweld.backends.cpu import CPU
from tensorweld.backends.cpu.compiler import generate, prepare
from tensorweld.backends.cpu.lowering.fft import StockhamTransforms
from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.fft import fft
from tensorweld.passes.fft import lower_ffts
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.target import AVX2, AVX512, SSE4, can_run

NUMPY = {"FFT": np.fft.fftn, "IFFT": np.fft.ifftn, "RFFT": np.fft.rfftn, "IRFFT": np.fft.irfftn}
SMALL_CACHE = replace(AVX2, l2_bytes=1 << 10)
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
    (1890,),
    (4096,),
    (300, 20),
    (6, 5),
    (3, 1, 4),
    (131, 2),
]


def signal(kind, shape, dtype):
    """`shape` is that of the time domain."""
    x = normal((*shape[:-1], shape[-1] // 2 + 1) if kind == "IRFFT" else shape, dtype)
    return x.real.copy() if kind == "RFFT" else x


def transform(kind, lengths, x):
    return build(lambda b, x: fft(b, x, kind, lengths), x)


def assert_transformed(actual, kind, lengths, x):
    expected = NUMPY[kind](x.astype(np.result_type(x, np.longdouble)), lengths, range(-len(lengths), 0))
    assert actual.shape == expected.shape
    assert actual.dtype == (x.real.dtype if kind == "IRFFT" else np.result_type(x, 1j))
    assert np.linalg.norm(actual - expected) <= 4 * np.finfo(x.dtype).eps * np.linalg.norm(expected)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("lengths", LENGTHS, ids=str)
@pytest.mark.parametrize("kind", NUMPY)
def test_the_op_and_its_lowerings_agree_with_numpy(kind, lengths, dtype):
    x = signal(kind, (2, *lengths), dtype)
    graph = transform(kind, lengths, x)
    assert_transformed(*evaluate(graph, [x]), kind, lengths, x)
    for transforms in None, StockhamTransforms(SMALL_CACHE):
        assert_transformed(*evaluate_split(lower_ffts(graph, transforms), [x]), kind, lengths, x)


@pytest.mark.parametrize(
    ("kind", "shape", "axes", "dtype", "target"),
    [
        ("FFT", (3, 1000), 1, np.complex64, AVX512),
        ("FFT", (40, 22), 1, np.complex128, AVX2),
        ("FFT", (19, 131), 1, np.complex64, AVX2),
        ("FFT", (600, 9), 2, np.complex64, SMALL_CACHE),
        ("IFFT", (2, 35, 3), 2, np.complex64, AVX512),
        ("IFFT", (2 * 13 * 127,), 1, np.complex128, AVX512),
        ("RFFT", (3, 1024), 1, np.complex128, AVX2),
        ("RFFT", (50, 14), 1, np.complex64, SSE4),
        ("RFFT", (7, 33, 2), 3, np.complex64, AVX512),
        ("IRFFT", (5, 18, 45), 2, np.complex64, AVX2),
        ("IRFFT", (37, 64), 2, np.complex128, AVX512),
        ("IRFFT", (1890,), 1, np.complex64, SSE4),
    ],
)
def test_generated_code_agrees_with_numpy(kind, shape, axes, dtype, target):
    x, target = signal(kind, shape, dtype), target if can_run(target) else None
    (actual,) = compile_graph(transform(kind, shape[-axes:], x), Options(threads=2), target).call(x)
    assert_transformed(actual, kind, shape[-axes:], x)


@pytest.mark.parametrize(("kind", "lengths"), [("RFFT", (20,)), ("IRFFT", (6, 600))])
def test_one_compilation_serves_every_batch(kind, lengths):
    example = signal(kind, (1, *lengths), np.complex64)
    case = sized_case(
        lambda rows: [TensorType(DType.of(example.dtype), (rows, *example.shape[1:]))],
        lambda b, x: [fft(b, x, kind, lengths)],
        [(40,), (0,), (1,), (17,)],
    )
    assert_passes(case)


@pytest.mark.parametrize("length", [16, 1000, 1890])
def test_the_ends_of_a_real_signals_spectrum_are_real(length):
    x = signal("RFFT", (2, length), np.complex128)
    (spectrum,) = CPU.compile(transform("RFFT", (length,), x), Options(threads=1)).call(x)
    assert not spectrum.imag[:, [0, -1]].any()
    spectrum.imag[:, [0, -1]] = np.nan
    (back,) = CPU.compile(transform("IRFFT", (length,), spectrum), Options(threads=1)).call(spectrum)
    np.testing.assert_allclose(back, x, atol=1e-14)


def test_transforms_share_their_passes():
    def fmas(*lengths):
        xs = [np.zeros((length, 64), np.complex64) for length in lengths]
        graph = build(lambda b, *xs: [fft(b, x, "FFT", x.shape) for x in xs], *xs)
        return generate(graph, AVX2).llvm.count("@llvm.fma")

    assert fmas(48, 144, 192) == fmas(12) > 0


def test_a_transform_along_another_axis_moves_nothing():
    def columns(b, x):
        return b.transpose(fft(b, b.transpose(x, (1, 2, 0)), "FFT", (12,)), (2, 0, 1))

    x = normal((12, 5, 7), np.complex64)
    graph = build(columns, x)
    assert not any(isinstance(node.op, ops.Transpose) for node in prepare(graph, AVX2).nodes)
    (actual,) = CPU.compile(graph, Options(threads=1)).call(x)
    assert_transformed(np.moveaxis(actual, 0, -1), "FFT", (12,), np.moveaxis(x, 0, -1))


def test_a_batch_of_rows_goes_through_every_stage_in_cache():
    x = np.zeros((1024, 2048), np.float32)
    compiled = CPU.compile(build(lambda b, x: fft(b, x, "RFFT", (2048,)), x), Options(threads=1))
    assert compiled.scratch_bytes < x.nbytes / 8


@pytest.mark.parametrize("length", [2**16, 65537, 3**10])
def test_the_ops_grow_with_the_logarithm_of_the_length(length):
    composed = lower_ffts(transform("FFT", (length,), np.zeros(length, np.complex64)))
    assert len(composed.nodes) < 200 * np.log2(length)


def test_empty_transforms():
    assert run(lambda b, x: fft(b, x, "RFFT", (0,)), np.zeros((2, 0), np.float32)).shape == (2, 0)
    assert run(lambda b, x: fft(b, x, "IRFFT", (6,)), np.zeros((0, 4), np.complex64)).shape == (0, 6)


def test_a_wrong_length_is_refused():
    with pytest.raises(ShapeError, match=r"needs a shape of \[5\]"):
        build(lambda b, x: fft(b, x, "IRFFT", (8,)), np.zeros(8, np.complex64))
