"""Long scatters, which threads share, against the reference evaluator and between guard pages."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import compile_graph
from fuzz.by_hand import sized_case
from fuzz.case import Case
from fuzz.guarded import Guarded

from tensorweld.backends.cpu.compiler import build_module, prepare
from tensorweld.backends.cpu.lowering import scatter as lowering
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn, IndexAxes
from tensorweld.ir.sizes import substitute
from tensorweld.ir.types import DType, TensorType
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.target import AVX2, AVX512, NEON, SSE4, can_run, host_target

TARGETS = [target for target in (AVX512, AVX2, SSE4, NEON) if can_run(target)]
ELEMENTS, ROWS = IndexAxes((), (0,), (0,), 1), IndexAxes((1,), (0,), (0,), 1)
PLAIN, PRIVATE, BANDED = ops.Scatter, ops.UnorderedScatter, ops.BandedScatter

# The axes; the shapes of the target, the indices and the updates; and what a sum becomes.
LAYOUTS = {
    "elements": (ELEMENTS, (37,), (20_011,), (20_011,), PRIVATE),
    "few hits": (ELEMENTS, (2000,), (3001,), (3001,), PLAIN),
    "pairs": (IndexAxes((), (0, 1), (1, 0), 0), (9, 14), (2, 2050), (2050,), PRIVATE),
    "positions": (IndexAxes((), (0,), (0,), 2), (50,), (3, 700), (3, 700), PRIVATE),
    "spans": (IndexAxes((1,), (), (0,), 1), (90,), (1500, 1), (1500, 5), PRIVATE),
    "columns": (IndexAxes((0,), (1,), (1,), 1), (3, 20), (1203,), (3, 1203), PRIVATE),
    "batches": (IndexAxes((), (1,), (1,), 2, (0,), (0,)), (3, 20), (3, 1100), (3, 1100), PLAIN),
    "few rows": (ROWS, (5, 33), (2000,), (2000, 33), PRIVATE),
    "rows": (ROWS, (301, 70), (1100,), (1100, 70), BANDED),
    "cells": (IndexAxes((2,), (0, 1), (1, 0), 2), (7, 43, 67), (2, 600, 2), (2, 600, 67), BANDED),
}


@pytest.fixture(autouse=True)
def short_ones_too(monkeypatch):
    monkeypatch.setattr(lowering, "_LEAST_UPDATES", 1000)


def scattering(axes, fn):
    def body(b, x, indices, updates):
        element = TensorType(x.dtype)
        combiner = b.region([element] * 2, lambda b, old, new: [b.apply(fn, old, new) if fn else new])
        return b.node(ops.Scatter(axes), [x, indices, updates], [combiner])

    return body


def program(layout, fn=Fn.ADD, dtype=DType.F32, index=DType.I32):
    axes, *shapes, _ = LAYOUTS[layout]
    types = [TensorType(*pair) for pair in zip((dtype, index, dtype), shapes, strict=True)]
    return Builder().region(types, scattering(axes, fn))


def samples(types):
    """Whole numbers, whose sums are exact. Indices are shuffled, sorted, and all equal, and some are far out."""
    rng, (target, index, update) = np.random.default_rng(0), types
    x, updates = (rng.integers(-9, 9, each.shape).astype(each.dtype.numpy) for each in (target, update))
    indices = rng.integers(-6, max(target.shape) + 70, index.shape)
    far = rng.choice([2**31 - 1, -(2**31), 2**32 + 1, 2**62 + 2, -(2**63)], index.shape)
    indices = np.where(rng.random(index.shape) < 0.05, far, indices).astype(index.dtype.numpy)
    for each in indices, np.sort(indices, None).reshape(index.shape), np.ones_like(indices):
        yield x, each, updates


def check(graph, target):
    code = Guarded(build_module(graph, target, Options(threads=3)))
    for number, inputs in enumerate(samples(graph.parameter_types)):
        (got,) = code.run(Case(graph, inputs, target, guard_start=number == 1))
        np.testing.assert_array_equal(got, evaluate(graph, inputs)[0])


def kinds(graph, exact=False):
    return {type(node.op) for node in prepare(graph, host_target(), exact=exact).all_nodes()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(layout):
    graph = program(layout)
    assert kinds(graph) & {PRIVATE, BANDED} == {LAYOUTS[layout][-1]} - {PLAIN}
    check(graph, host_target())


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.cpu)
@pytest.mark.parametrize("layout", ["elements", "rows"])
def test_each_target(layout, target):
    check(program(layout, dtype=DType.F64, index=DType.I64), target)


@pytest.mark.parametrize(
    ("layout", "fn", "dtype", "index"),
    [
        ("elements", None, DType.I16, DType.U64),
        ("elements", Fn.MAXIMUM, DType.F32, DType.U32),
        ("elements", Fn.XOR, DType.BOOL, DType.I8),
        ("pairs", Fn.MINIMUM, DType.I64, DType.U8),
        ("rows", None, DType.F16, DType.U64),
        ("rows", Fn.SUBTRACT, DType.I32, DType.I16),
    ],
)
def test_other_types_and_combiners(layout, fn, dtype, index):
    check(program(layout, fn, dtype, index), host_target())


@pytest.mark.parametrize("window", [(), (70,)])
def test_symbolic_sizes(window):
    def types(n, m):
        pairs = (DType.F32, (m, *window)), (DType.I32, (n,)), (DType.F32, (n, *window))
        return [TensorType(*pair) for pair in pairs]

    calls = [(3000, 300), (0, 5), (1, 1), (7, 0), (15, 3), (4099, 2), (300, 1000)]
    case = sized_case(types, scattering(ROWS if window else ELEMENTS, Fn.ADD), calls)
    assert (BANDED if window else PRIVATE) in kinds(case.graph)
    code = Guarded(build_module(case.graph, case.target, Options(threads=3)))
    for call in calls:
        inputs = next(samples(types(*call)))
        each = replace(case, calls=(call,), inputs=inputs)
        np.testing.assert_array_equal(code.run(each)[0], evaluate(case.graph, inputs, each.sizes)[0])


@pytest.mark.parametrize("layout", ["elements", "rows"])
def test_threads_change_no_bit_and_exact_keeps_the_order(layout):
    graph = program(layout)
    x, indices, updates = next(samples(graph.parameter_types))
    inputs = x, indices, updates * np.random.default_rng(1).random(updates.shape, np.float32)
    one, three, exact = (
        compile_graph(graph, options).call(*inputs)[0]
        for options in (Options(threads=1), Options(threads=3), Options(threads=3, exact=True))
    )
    np.testing.assert_array_equal(one, three)
    np.testing.assert_array_equal(exact, evaluate(graph, inputs)[0])
    np.testing.assert_allclose(one, exact, atol=1e-3)


def test_a_memory_limit_gives_up_the_copies():
    types = [TensorType(DType.I64, (size,)) for size in (10_000, 40_000, 40_000)]
    graph, limit = Builder().region(types, scattering(ELEMENTS, Fn.ADD)), 20_000
    assert build_module(graph, host_target(), Options(threads=1)).scratch_bytes > limit
    assert build_module(graph, host_target(), Options(threads=1, memory_limit=limit)).scratch_bytes <= limit


def test_a_target_that_may_grow_gets_few_copies():
    def types(n, m):
        return [TensorType(DType.I32, (size,)) for size in (m, n, n)]

    case = sized_case(types, scattering(ELEMENTS, Fn.ADD), [(100_000, 10)])
    needs, length = build_module(case.graph, case.target, Options(threads=1)).needs, 10**8
    assert substitute(needs.arena_bytes, dict.fromkeys(case.symbols, length)) < 3 * 4 * length
