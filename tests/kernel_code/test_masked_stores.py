"""A masked store writes the bytes of the lanes that are on, and no others."""

import re

import numpy as np
import pytest

from tensorweld.backends.cpu.llvm.objects import assembly, object_code
from tensorweld.backends.cpu.llvm.render import ENTRY, render
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import constant, vector
from tensorweld.ir.types import DType, TensorType
from tensorweld.runtime.call import native_function
from tensorweld.runtime.loader import load_object
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.target import AVX2, AVX512, SSE4, host_target


def compiled(b, source, result, target):
    code = load_object(object_code(render(b.body, target), target))
    return native_function(
        code,
        ENTRY,
        inputs=[source],
        outputs=[result],
        weights=[],
        scratch_bytes=0,
        threads=1,
        release_gil=False,
    )


@pytest.mark.parametrize("lanes", [2, 4, 8, 16, 32])
@pytest.mark.parametrize("wide", [DType.I32, DType.I64])
@pytest.mark.parametrize("narrow", [DType.I8, DType.I16])
def test_a_truncated_lane_leaves_its_neighbours_alone(lanes, wide, narrow):
    source, result, target = TensorType(wide, (64,)), TensorType(narrow, (64,)), host_target()
    b, out = LoopBuilder(), Buffer(Space.OUTPUT, 0, result.nbytes)
    b.store(out, 0, constant(7, narrow).splat(64))
    loaded = b.load(Buffer(Space.INPUT, 0, source.nbytes), wide, 0, lanes)
    b.store(out, 0, loaded.cast(narrow), vector([lane == 0 for lane in range(lanes)], DType.BOOL))
    call = compiled(b, source, result, target)
    assert call(np.full(64, -2, wide.numpy))[0].tolist() == [-2] + [7] * 63


def guarded_store(with_lanes):
    """Writes eight ones over zeros if the first input is positive, and if asked only below the second."""
    b, source, out = LoopBuilder(), Buffer(Space.INPUT, 0, 8), Buffer(Space.OUTPUT, 0, 32)
    b.store(out, 0, constant(0, DType.I32).splat(8))
    mask = b.load(source, DType.I32, 0) > 0
    if with_lanes:
        mask &= vector(range(8), DType.I32) < b.load(source, DType.I32, 1)
    b.store(out, 0, constant(1, DType.I32).splat(8), mask)
    return b


@pytest.mark.skipif(host_target().architecture != "x86_64", reason="needs an x86 host")
@pytest.mark.parametrize("target", [SSE4, host_target()], ids=["sse4", "host"])
@pytest.mark.parametrize("with_lanes", [False, True])
def test_a_mask_may_be_wholly_on_partly_on_or_off(target, with_lanes):
    call = compiled(
        guarded_store(with_lanes), TensorType(DType.I32, (2,)), TensorType(DType.I32, (8,)), target
    )
    for is_on, below in (1, 8), (1, 7), (1, 1), (1, 0), (0, 8):
        ones = is_on * (below if with_lanes else 8)
        assert call(np.array([is_on, below], np.int32))[0].tolist() == [1] * ones + [0] * (8 - ones)


def test_avx2_branches_on_a_mask_that_is_the_same_in_every_lane():
    def has_masked_store(with_lanes):
        return re.search(r"maskmov\w*\t%", assembly(render(guarded_store(with_lanes).body, AVX2), AVX2))

    assert has_masked_store(with_lanes=True)
    assert not has_masked_store(with_lanes=False)


@pytest.mark.parametrize("lanes", [1, 2, 3, 5, 6, 7, 9, 15, 17, 31])
@pytest.mark.parametrize("narrow", [DType.I8, DType.I16, DType.I32])
def test_a_vector_need_not_fill_whole_words(lanes, narrow):
    source, result = TensorType(DType.I64, (64,)), TensorType(narrow, (64,))
    b, out = LoopBuilder(), Buffer(Space.OUTPUT, 0, result.nbytes)
    b.store(out, 0, constant(7, narrow).splat(64))
    loaded = b.load(Buffer(Space.INPUT, 0, source.nbytes), DType.I64, 0, lanes)
    b.store(out, 0, loaded.cast(narrow), loaded < 0)
    assert object_code(render(b.body, AVX512), AVX512)  # Only this target fences, whatever the host is.
    x = np.where(np.arange(64) % 3 == 1, 1, -1 - np.arange(64))
    wanted = np.where((x < 0) & (np.arange(64) < lanes), x, 7)
    assert compiled(b, source, result, host_target())(x)[0].tolist() == wanted.tolist()
