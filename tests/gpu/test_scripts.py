"""The host follows a script, on each driver."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu.scripted import FLAG, FUNCTIONS, OUT, RAMP, SECOND, SPARE, VECTOR, X, Y, add, less, load
from numpy.testing import assert_array_equal

from tensorweld.backends.gpu.runtime.script import Case, Copy, Repeat, Script, While, from_json, to_json
from tensorweld.errors import ArgumentError, BadIndexError
from tensorweld.ir import ops
from tensorweld.ir.types import DType, TensorType
from tensorweld.schedule.buffer import Buffer, Space

WEIGHT = Buffer(Space.WEIGHT, 0, VECTOR.nbytes)


def test_launches_and_copies_reach_every_space(device):
    steps = add(X, WEIGHT, SPARE), Copy(SPARE, SECOND), add(SPARE, Y, OUT), add(OUT, OUT, OUT)
    program = load(device, *steps, outputs=(VECTOR, VECTOR), weights=[ops.Constant.of(100 * RAMP)])
    calls = [program(k * RAMP, RAMP[::-1]) for k in range(3)]
    for k, (out, second) in enumerate(calls):
        assert_array_equal(second, (100 + k) * RAMP)
        assert_array_equal(out, 2 * (second + RAMP[::-1]))


@pytest.mark.parametrize("count", [0, 1, 5, 150])
def test_repeat(device, count):
    program = load(device, Copy(X, OUT), Repeat(count, (add(OUT, Y, OUT), Repeat(2, (add(OUT, X, OUT),)))))
    assert_array_equal(program(RAMP, 10 * RAMP)[0], (1 + 12 * count) * RAMP)


def test_while(device):
    program = load(device, Copy(X, OUT), While((less(OUT, Y),), FLAG, (add(OUT, OUT, OUT),)))
    assert [program(RAMP, limit * RAMP)[0][1] for limit in (0, 2, 100)] == [1, 2, 128]


def test_case_takes_the_last_branch_for_any_index_out_of_range(device):
    index = Buffer(Space.INPUT, 1, 4)
    case = Case(index, ((), (add(OUT, OUT, OUT),), (Repeat(3, (add(OUT, X, OUT),)),)))
    program = load(device, Copy(X, OUT), case, inputs=(VECTOR, TensorType(DType.I32)))
    assert [program(RAMP, at)[0][1] for at in (0, 1, 2, 3, 256, -1)] == [1, 2, 4, 4, 4, 4]


def test_a_status_raises_its_failure(device):
    check = ops.Check((ops.Failure(ops.Fault.INDEX, "first"), ops.Failure(ops.Fault.INDEX, "second")))
    steps = Copy(X, OUT), Copy(Buffer(Space.INPUT, 1, 4), Buffer(Space.OUTPUT, 1, 4))
    program = load(device, *steps, inputs=(VECTOR, TensorType(DType.I32)), check=check)
    with pytest.raises(BadIndexError, match="second"):
        program(RAMP, 2)
    (out,) = program(RAMP, 0)
    assert_array_equal(out, RAMP)


def test_arrays_of_any_type_and_empty_ones_pass_through(device):
    halves, empty = TensorType(DType.BF16, (3,)), TensorType(DType.F32, (0, 2))
    copy = Copy(Buffer(Space.INPUT, 0, 6), Buffer(Space.OUTPUT, 0, 6))
    program = load(device, copy, inputs=(halves, empty), outputs=(halves, empty))
    first, second = program([1, 2, 3], np.zeros((0, 2), np.float32))
    assert (TensorType.of(first), first.tolist(), TensorType.of(second)) == (halves, [1, 2, 3], empty)


def test_arguments_are_checked(device):
    program = load(device, add(X, Y, OUT))
    with pytest.raises(ArgumentError, match=r"argument 2 must be i32\[8\], but got f32\[8\]"):
        program(RAMP, RAMP.astype(np.float32))
    with pytest.raises(ArgumentError, match="takes 2 arguments, but got 1"):
        program(RAMP)


def test_programs_share_a_weight_until_the_last_is_dropped(device):
    reads = []
    weight = ops.Constant.on_demand(lambda: reads.append(1) or 7 * RAMP)
    programs = [load(device, add(X, WEIGHT, OUT), weights=[weight]) for _ in range(2)]
    assert len(reads) == 2  # Once for its digest.
    assert_array_equal(programs[1](RAMP, RAMP)[0], 8 * RAMP)
    del programs
    gc.collect()
    assert (weight.type, weight.digest) not in device.weights


def test_threads_share_one_arena_safely(device):
    loop = While((less(SPARE, Y),), FLAG, (add(SPARE, X, SPARE),))
    program = load(device, Copy(X, SPARE), loop, Copy(SPARE, OUT))
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda k: program(k * RAMP, 5 * k * RAMP)[0], range(1, 41)))
    assert_array_equal(found, np.outer(np.arange(1, 41), 5 * RAMP))


def test_a_script_survives_json():
    inner = Case(FLAG, ((Copy(X, OUT),), ()))
    script = Script(FUNCTIONS, (Repeat(2, (While((less(X, Y),), FLAG, (inner,)),)),), 192)
    assert from_json(json.loads(json.dumps(to_json(script)))) == script
    with pytest.raises(ValueError, match="not a"):
        from_json([[], [["launch", 0, []]], 0])
