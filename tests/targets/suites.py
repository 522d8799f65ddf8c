"""The jobs that each target runs. They and their judges are those of this processor's own tests."""

import functools
import itertools
import os
from pathlib import Path

import numpy as np
from conformance.testdata import Grade, grade, read_case
from edge_cases import test_cases as edge
from fuzz.campaign import draw_cases
from fuzz.check import disagreements
from fuzz.oracle.expect import expect
from kernel_code import test_elements as elements
from kernel_code import test_integer_products as products
from kernel_code.lanewise import Lanewise, differences
from kernel_code.math_sweeps import TRUTH, sweep, true_values, ulp_errors
from targets import programs
from targets.batch import Job, graph_job

from tensorweld.formats.stablehlo import import_module, parse_module, read_module
from tensorweld.ir import ops
from tensorweld.ir.types import DType, TensorType
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime import abi

TESTDATA = os.environ.get("TENSORWELD_STABLEHLO_TESTS")


def edge_cases(target):
    for path in edge.CASES:
        graph, judge = import_module(read_module(path)), functools.partial(edge.assert_right, path)
        yield graph_job(path.stem, graph, edge.arrays(path, "in"), target, judge)


def conformance(target, first, step):
    paths = sorted(Path(TESTDATA, "testdata").glob("*.mlir"))[first::step]
    for path in paths:
        case = read_case(path.read_text())
        graph = import_module(parse_module(case.program))
        yield graph_job(path.stem, graph, case.inputs, target, functools.partial(_assert_conforms, case))


def _assert_conforms(case, results):
    for got, (check, want) in zip(results, case.checks, strict=True):
        assert grade(check, got, want) is not Grade.WRONG, f"{got.ravel()[:5]}, not {want.ravel()[:5]}"


def fuzzed(target, seed, count):
    for number, case in enumerate(itertools.islice(draw_cases(seed), count)):
        judge = functools.partial(_assert_within_bounds, case.graph, case.inputs)
        yield graph_job(f"case {number} of seed {seed}", case.graph, case.inputs, target, judge)


def _assert_within_bounds(graph, inputs, results):
    wanted = zip(evaluate(graph, inputs), expect(graph, inputs), strict=True)
    for got, (reference, bound) in zip(results, wanted, strict=True):
        wrong = disagreements(got, reference, bound.slack)
        assert not wrong.any(), f"{got[wrong][:3]}, not {reference[wrong][:3]}"


def larger_programs(target):
    for build in programs.network, programs.long_sums, programs.long_sorts, programs.long_loop:
        graph, inputs = build()
        judge = functools.partial(_assert_within_bounds, graph, inputs)
        yield graph_job(build.__name__, graph, inputs, target, judge)
    graph, inputs = programs.failing_check()
    yield graph_job("a failed check", graph, inputs, target, lambda results: None, abi.STATUS_INTERRUPTED + 1)


def integer_products(target):
    for name, build in products.PROGRAMS.items():
        p = products.Products()
        graph = p.graph(*build(p))
        yield graph_job(name, graph, p.inputs, target, functools.partial(_assert_equal, graph, p.inputs))


def _assert_equal(graph, inputs, results):
    for got, wanted in zip(results, evaluate(graph, inputs), strict=True):
        np.testing.assert_array_equal(got, wanted)


def _lanewise_job(name, calls, arrays, target, judge):
    """The arrays are repeated to fill whole vectors, and `judge` takes them before the results."""
    lanes = target.lanes(DType.F32)
    arrays = [np.resize(x, len(x) + -len(x) % lanes) for x in arrays]
    loop = Lanewise(calls, [DType.of(x.dtype) for x in arrays], target, lanes)
    types = [TensorType(dtype, arrays[0].shape) for dtype in loop.results]
    count = np.array(arrays[0].shape, np.int64)
    return Job(name, loop.llvm, [*arrays, count], types, functools.partial(judge, arrays))


def math_functions(target, count):
    for fn, dtype in itertools.product(TRUTH, (DType.F32, DType.F64)):
        call, judge = (ops.Apply(fn), range(fn.arity)), functools.partial(_assert_within_three_ulp, fn)
        yield _lanewise_job(f"{fn.spelling} of {dtype}", [call], _sweep(fn, dtype, count), target, judge)


_sweep = functools.cache(sweep)


def _assert_within_three_ulp(fn, arguments, results):
    errors = ulp_errors(results[0], true_values(fn, arguments))
    worst = errors.argmax()
    assert errors[worst] <= 3, f"{[x[worst] for x in arguments]} gives {results[0][worst]}"


def exact_ops(target, dtypes, most):
    """Every op that is not a math function, on about `most` values of each of these types."""
    for dtype in dtypes:
        unary = [*elements.exact_functions(dtype, 1), *map(ops.Convert, elements.DTYPES)]
        comparisons = itertools.product(ops.Direction, sorted({False, dtype.is_float}))
        binary = [*elements.exact_functions(dtype, 2), *itertools.starmap(ops.Compare, comparisons)]
        for each, arrays in zip((unary, binary), _operands(dtype, most), strict=True):
            calls = [(op, range(len(arrays))) for op in each]
            judge = functools.partial(_assert_same_bits, calls)
            yield _lanewise_job(f"{len(arrays)} of {dtype}", calls, arrays, target, judge)


@functools.cache
@np.errstate(all="ignore")
def _operands(dtype, most):
    edges = elements.edge_values(dtype)
    random = np.random.default_rng(0)
    single = np.concatenate([edges, random.permutation(elements.values(dtype))[:most]])
    x, y = elements.pairs(dtype)
    chosen = np.concatenate([np.arange(min(len(x), len(edges) ** 2)), random.permutation(len(x))[:most]])
    return [single], [x[chosen], y[chosen]]


@np.errstate(all="ignore")
def _assert_same_bits(calls, arrays, results):
    for call, found in zip(calls, results, strict=True):
        right = elements.evaluate(call, arrays)
        wrong = differences(found, right)[:4]
        assert not len(wrong), f"{call}: {[array[wrong] for array in (*arrays, found, right)]}"
