"""One built function for a range of sizes."""

import ctypes
import json

import numpy as np
import pytest
from aot.networks import reference, self_test, shell
from aot.test_c_interface import assert_valid_everywhere, macros
from samples import OpenSource
from targets.toolchains import TOOLCHAINS, inspect, require

import tensorweld as tw
from tensorweld.errors import ArgumentError, LimitError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, TensorType

BAD_SIZE = -8


def first_few(b: Builder, x: Value, y: Value) -> Value:
    """`(x + y)[: (y != 0).sum()]`, with a product in place of the sum if the arrays are long."""
    count = b.reduce(ops.Fn.ADD, b.convert(b.convert(y, DType.BOOL), y.dtype), b.full(0, y.dtype), (0,))
    both = b.apply(ops.Fn.MULTIPLY if x.shape[0] // 3 > 2 else ops.Fn.ADD, x, y)
    return b.slice_axis(both, 0, 0, b.define_size(count, x.shape[0]))


FIRST_FEW = tw.Program(OpenSource(first_few, 1, 1))
RANGES = {"x0": ((0, 40),), "x1": ((0, 40),)}


def pointers(*arrays: np.ndarray) -> ctypes.Array:
    return (ctypes.c_void_p * len(arrays))(*(x.ctypes.data for x in arrays))


def test_every_size_in_the_range_runs_and_no_other(tmp_path):
    require("cc")
    tw.build(FIRST_FEW, tmp_path, shapes=RANGES, shared=True, self_test=False)
    assert_valid_everywhere(tmp_path, '#include "net.h"\n')
    found, run = macros(tmp_path), ctypes.CDLL(str(tmp_path / "libnet.so")).net_run_sized
    indices = [found[f"NET_{port}_DIM0_INDEX"] for port in ("IN_X0", "IN_X1", "OUT_RESULT0")]
    assert (indices, found["NET_SIZE_COUNT"], found["NET_OUT_RESULT0_LENGTH"]) == ([0, 0, 1], 2, 40)
    memory = np.empty(found["NET_SCRATCH_BYTES"] + 64, np.uint8)
    scratch, out = ctypes.c_void_p(memory.ctypes.data + -memory.ctypes.data % 64), np.empty(40, np.int32)
    for length in range(-1, 42):
        x, y = np.random.default_rng(length + 1).integers(-5, 5, (2, abs(length)), np.int32)
        sizes, count = (ctypes.c_int64 * 2)(length, -1), np.count_nonzero(y)
        status = run(pointers(x, y), pointers(out), scratch, sizes)
        assert (status, sizes[1]) == ((0, count) if 0 <= length <= 40 else (BAD_SIZE, -1))
        assert status or out[:count].tolist() == (x * y if length > 8 else x + y)[:count].tolist()
    assert run(pointers(x, y), pointers(out), scratch, None) == BAD_SIZE


@pytest.mark.parametrize("machine", ["x86-64", "cortex-m4"])
def test_the_self_test_tries_the_ends_of_the_ranges(machine, models, tmp_path):
    toolchain = TOOLCHAINS[machine]
    toolchain.require()
    options = {"target": toolchain.triple, "cpu": toolchain.cpu}
    tw.build(tw.load(models["open"]), tmp_path, shapes={"x": ((1, 19), 96)}, **options)
    assert self_test(tmp_path, toolchain=toolchain).stdout == "net at 1: passed\nnet at 19: passed\n"
    found = inspect(tmp_path / "net.o")
    assert (found.defined[1:], found.writable_bytes) == (["net_run_sized", "net_run_sized_parallel"], 0)
    if machine == "cortex-m4":
        tw.build(FIRST_FEW, tmp_path, name="few", shapes=RANGES, **options)
        ran = self_test(tmp_path, "few", toolchain).stdout.splitlines()
        assert sorted(ran) == [f"few at {length}: passed" for length in (0, 40, 8, 9)]


def test_javascript_passes_the_shapes(models, tmp_path):
    require("node", "wasm-ld")
    tw.build(tw.load(models["open"]), tmp_path, target="wasm32", shapes={"x": ((1, 4), 96)}, self_test=False)
    x, y = reference(models["open"], 3, 96)
    (tmp_path / "main.mjs").write_text(f"""
        import {{ load }} from "./net.mjs";
        const model = await load(), x = new Float32Array({x.ravel().tolist()}), shapes = {{ x: [3, 96] }};
        const fails = (given) => {{ try {{ model.run({{ x }}, "", given); }} catch {{ return true; }} }};
        const wrong = [{{}}, {{ x: [2, 96] }}, {{ x: [5, 96] }}].map(fails);
        console.log(JSON.stringify([[...model.run({{ x }}, "", shapes).y], shapes.y, wrong]));
    """)
    values, shape, wrong = json.loads(shell(tmp_path, "node", "main.mjs"))
    np.testing.assert_allclose(np.reshape(values, shape), y, rtol=1e-4, atol=1e-6)
    assert wrong == [True] * 3


def test_what_cannot_be_built_for_a_range_is_refused(models, tmp_path):
    def unbounded(b: Builder, x: Value) -> Value:
        return b.add(ops.Iota(TensorType(DType.I32, (b.define_size(x, None),)), 0))

    with pytest.raises(UnsupportedError, match="has no bound"):
        tw.build(tw.Program(OpenSource(unbounded, 0)), tmp_path)
    with pytest.raises(LimitError, match=r"the largest sizes need .* but memory_limit is 64"):
        tw.build(FIRST_FEW, tmp_path, shapes=RANGES, memory_limit=64)
    with pytest.raises(ArgumentError, match="not built for those shapes"):
        tw.build(FIRST_FEW, tmp_path, shapes=RANGES, inputs=[np.zeros(41, np.int32)] * 2)
