"""A masked store with one lane on writes that lane's bytes and no others."""

import numpy as np
import pytest

from tensorweld.backends.cpu.codegen import object_code
from tensorweld.backends.cpu.render import ENTRY, render
from tensorweld.ir.types import DType, TensorType
from tensorweld.kernels.loops.builder import LoopBuilder
from tensorweld.kernels.loops.expr import constant, vector
from tensorweld.memory.buffer import Buffer, Space
from tensorweld.runtime.call import native_function
from tensorweld.runtime.loader import load_object
from tensorweld.target.host import host_target


@pytest.mark.parametrize("lanes", [2, 4, 8, 16, 32])
@pytest.mark.parametrize("wide", [DType.I32, DType.I64])
@pytest.mark.parametrize("narrow", [DType.I8, DType.I16])
def test_a_truncated_lane_leaves_its_neighbours_alone(lanes, wide, narrow):
    source, result, target = TensorType(wide, (64,)), TensorType(narrow, (64,)), host_target()
    b, out = LoopBuilder(), Buffer(Space.OUTPUT, 0, result.nbytes)
    b.store(out, 0, constant(7, narrow).splat(64))
    loaded = b.load(Buffer(Space.INPUT, 0, source.nbytes), wide, 0, lanes)
    b.store(out, 0, loaded.cast(narrow), vector([lane == 0 for lane in range(lanes)], DType.BOOL))
    code = load_object(object_code(render(b.body, target), target))
    call = native_function(
        code,
        ENTRY,
        inputs=[source],
        outputs=[result],
        weights=[],
        scratch_bytes=0,
        threads=1,
        release_gil=False,
    )
    assert call(np.full(64, -2, wide.numpy))[0].tolist() == [-2] + [7] * 63
