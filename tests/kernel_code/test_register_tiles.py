"""A product's innermost loop keeps all its sums in registers."""

import re
from dataclasses import replace

import numpy as np
import pytest
from compiling import compile_graph

import tensorweld as tw
from tensorweld.backends.cpu.compiler import generate
from tensorweld.backends.cpu.llvm.objects import assembly
from tensorweld.backends.cpu.lowering.panels import register_tile
from tensorweld.ir.types import DType
from tensorweld.runtime.options import Options
from tensorweld.schedule.tuning import Tuning
from tensorweld.target import AVX2, AVX512, NEON, host_target


def multiply_adds(code):
    return len(re.findall("vfmadd|fmla", code))


def innermost_loop(program, target):
    code = assembly(generate(program._source.graph(), target).llvm, target)
    return max(re.split(r"\n(?=\.LBB)|\n\t(?:j|b\.)", code), key=multiply_adds)


@pytest.mark.parametrize("target", [AVX512, AVX2, NEON], ids=["avx512", "avx2", "neon"])
@pytest.mark.parametrize(("rows", "vectors"), [(128, 24), (126, 3), (26, 2), (40, 2), (56, 2), (36, 4)])
def test_nothing_spills(target, rows, vectors):
    columns = max(16, vectors * target.lanes(DType.F32))  # Fewer make a reduction, not a tile.
    a, b = np.zeros((rows, 384), np.float32), np.zeros((384, columns), np.float32)
    innermost = innermost_loop(tw.jit(np.matmul).lower(a, b), target)
    assert multiply_adds(innermost) >= 8
    assert not re.search(r"\(%rsp\)|\[sp", innermost)


@pytest.mark.parametrize("cpu", ["icelake-server", "znver4"])
@pytest.mark.parametrize("rows", [96, 196])
def test_nothing_spills_beside_the_prefetches_of_large_weights(cpu, rows):
    weights = np.random.default_rng(0).random((1024, 1024), np.float32)
    program = tw.jit(lambda x: x @ weights).lower(np.zeros((rows, 1024), np.float32))
    innermost = innermost_loop(program, replace(AVX512, cpu=cpu))
    assert "prefetch" in innermost
    assert "(%rsp)" not in innermost


def test_rows_that_share_a_set_of_the_cache_do_not_outnumber_its_ways():
    assert register_tile(2048, 1536, DType.F32, AVX512, row_bytes=1536).height == 9
    assert register_tile(2048, 1536, DType.F32, AVX512, row_bytes=8192).height < 8


def test_a_tall_tile_takes_its_rows_a_few_at_a_time():
    random = np.random.default_rng(0)
    a, b = (random.integers(-4, 5, shape).astype(np.float32) for shape in [(1501, 64), (64, 700)])
    graph, target = tw.jit(np.matmul).lower(a, b)._source.graph(), replace(host_target(), l2_bytes=64 << 10)
    options = Options(threads=2, tuning=Tuning(cache=1000, hand_off=50))  # So the tiles are large.
    np.testing.assert_array_equal(compile_graph(graph, options, target).call(a, b)[0], a @ b)
