"""An update that reads its own array at other places gives NumPy's values, with no copy of the array."""

import numpy as np
import pytest
from fuzz.by_hand import assert_passes, sized_case

import tensorweld as tw
from tensorweld.backends.cpu.lowering import lower, stencils
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.target import AVX2


def cross(a, w):
    a[1:-1, 1:-1] = a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:]


def far_back(a, w):
    a[7:, :-3] += a[:-7, 3:] * w[7:, 3:]


def ahead(a, w):
    a[:-2] = a[2:] * w[0] + w[2:, :1] + w[3, 3]


def fluxes(a, w):
    a[0] = 1
    flux = (a[1:] - a[:-1]) * w[1:]
    a[1:-1] += flux[1:] - flux[:-1]


def with_old_values(a, w):
    a[1:-1] = a[:-2] * a[0] + a.max() + a[2:].sum(0)


def reversed_rows(a, w):
    a[1:] = a[::-1][1:] + a[:-1]


def rolled(a, w):
    a[2:-1] = np.roll(a, 1, 0)[2:-1] - a[3:]


def flat(a, w):
    line = a.reshape(-1)
    line[1:-1] = line[:-2] - line[2:]


def change(a, w):
    new = a[:-2] + a[2:]
    most = abs(new - a[1:-1]).max()
    a[1:-1] = new
    return most


def in_time(step):
    def steps(a, w):
        for _ in range(9):
            step(a, w)

    return steps


def grids(rows):
    return np.random.default_rng(0).integers(-9, 9, (2, rows, 37))


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(stencils, "_BAND_BYTES", 2000)


@pytest.mark.parametrize(
    "function",
    [cross, far_back, ahead, fluxes, with_old_values, reversed_rows, rolled, flat, change]
    + [in_time(step) for step in (cross, far_back, fluxes)],
)
def test_values_are_numpys(function):
    (a, w), expected = (x.copy() for x in grids(211)), grids(211)
    assert tw.jit(function)(a, w) == function(*expected)
    np.testing.assert_array_equal(a, expected[0])


def dumped(function, folder, stage):
    tw.jit(function, dump=folder)(*(x.copy() for x in grids(500)))
    (file,) = folder.rglob(f"*-{stage}.txt")
    return file.read_text()


@pytest.mark.parametrize("function", [cross, far_back, ahead])
def test_one_step_needs_no_second_array(function, tmp_path):
    arena = dumped(function, tmp_path, "buffers").partition("arena: ")[2].split()[0]
    assert int(arena.replace(",", "")) < grids(500)[0].nbytes / 8


def test_a_step_of_a_loop_is_one_kernel_that_writes_a_new_array(tmp_path):
    plan = dumped(in_time(cross), tmp_path, "plan")
    assert plan.count("materialise v") == plan.count("= map concatenate") == 1


def test_symbolic_sizes():
    def body(b, x):
        inner = b.slice_axis(x, 1, 1, x.shape[1] - 1)
        above, below = (b.slice_axis(inner, 0, k, x.shape[0] - 2 + k) for k in (0, 2))
        starts = [b.full(1, DType.I32)] * 2
        return [b.add(ops.DynamicUpdateSlice(), x, b.apply(ops.Fn.ADD, above, below), *starts)]

    calls = [(60, 70), (0, 0), (1, 0), (0, 5), (3, 17)]
    assert_passes(sized_case(lambda n, m: [TensorType(DType.I32, (n + 2, m + 2))], body, calls))


@pytest.mark.parametrize("length", [2**31 - 1, 2**31 + 2**20])
def test_bands_are_counted_only_where_32_bits_suffice(length):
    def body(b, x):
        left, right = (b.slice_axis(x, 0, k, length - 2 + k) for k in (0, 2))
        return [b.add(ops.DynamicUpdateSlice(), x, b.apply(ops.Fn.ADD, left, right), b.full(1, DType.I32))]

    lowered = lower(Builder().region([TensorType(DType.U8, (length,))], body), AVX2, aliases=((0, 0),))
    assert any(isinstance(node.op, ops.For) for node in lowered.nodes) == (length < 2**31)
