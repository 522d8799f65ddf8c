"""Generated code gives the right results on each target, under an emulator or Node."""

from dataclasses import replace

import numpy as np
import pytest
from kernel_code.test_elements import DTYPES
from targets import suites
from targets.batch import failures, graph_job
from targets.toolchains import TOOLCHAINS

from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType

FOREIGN = ["aarch64", "riscv64", "wasm32", "cortex-m4", "cortex-m7"]


def assert_all_right(name, folder, suite, *arguments, small_code=False):
    toolchain = TOOLCHAINS[name]
    toolchain.require()
    target = replace(toolchain.target, small_code=small_code)
    assert failures(list(suite(target, *arguments)), toolchain, folder, target) == {}


@pytest.mark.parametrize("name", FOREIGN)
def test_edge_cases(name, tmp_path):
    """The two Cortex-Ms differ little, so one of them stands for small code."""
    assert_all_right(name, tmp_path, suites.edge_cases, small_code=name == "cortex-m7")


@pytest.mark.skipif(not suites.TESTDATA, reason="TENSORWELD_STABLEHLO_TESTS is not set")
@pytest.mark.parametrize("name", FOREIGN)
def test_conformance_programs(name, tmp_path):
    """A tenth on AArch64. Each of the others takes a different thirtieth."""
    step = 10 if name == "aarch64" else 30
    assert_all_right(name, tmp_path, suites.conformance, FOREIGN.index(name), step)


@pytest.mark.parametrize("name", FOREIGN)
def test_math_functions_are_within_three_ulp(name, tmp_path):
    assert_all_right(name, tmp_path, suites.math_functions, 300)


@pytest.mark.parametrize("name", FOREIGN)
def test_other_ops_give_the_exact_bits(name, tmp_path):
    some = DType.I4, DType.U8, DType.I64, DType.F16, DType.F32, DType.F64
    assert_all_right(name, tmp_path, suites.exact_ops, DTYPES if name == "cortex-m4" else some, 2000)


@pytest.mark.parametrize("name", ["aarch64", "aarch64-dotprod", "wasm32", "cortex-m4"])
def test_integer_products_are_exact(name, tmp_path):
    assert_all_right(name, tmp_path, suites.integer_products)


@pytest.mark.parametrize(("name", "seed"), [("x86-64", 1), ("wasm32", 2)])
def test_random_programs_as_small_code(name, seed, tmp_path):
    assert_all_right(name, tmp_path, suites.fuzzed, seed, 12, small_code=True)


@pytest.mark.parametrize("name", FOREIGN)
def test_larger_programs(name, tmp_path):
    assert_all_right(name, tmp_path, suites.larger_programs, small_code=name == "cortex-m7")


def test_a_wrong_result_and_a_library_call_are_noticed(tmp_path):
    toolchain, b = TOOLCHAINS["cortex-m4"], Builder()
    toolchain.require()
    x = np.array([1.5, 2.5], np.float32)
    graph = b.finish([b.apply(Fn.FLOOR, b.parameter(TensorType.of(x)))])

    def job(target, wanted):
        return graph_job("floor", graph, [x], target, lambda got: np.testing.assert_equal(got[0], wanted))

    assert failures([job(toolchain.target, [1, 2])], toolchain, tmp_path) == {}
    assert "floor" in failures([job(toolchain.target, [1, 3])], toolchain, tmp_path)
    with_rounding = job(TOOLCHAINS["cortex-m7"].target, [1, 2])
    assert failures([with_rounding], toolchain, tmp_path) == {"floor": "it needs ['floorf']"}
