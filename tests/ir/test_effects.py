"""Calls to Python and checks that branch out, in graphs that are built by hand."""

import itertools
import threading

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu import compiler
from tensorweld.codegen.statements import print_loops
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.callbacks import callback, register
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor
from tensorweld.target import host_target

I32, NAMES = TensorType(DType.I32), (f"test{number}" for number in itertools.count())
both_back_ends = pytest.mark.parametrize("backend", ["cpu", "reference"])


def python(function, x, *results):
    register(name := next(NAMES), function)
    return [x.wrap(y) for y in x.b.effect(callback(name, [x.value.type], results), x.value)]


def program(build, type=I32):
    b = Builder()
    return tw.Program(GraphSource(b.finish([y.value for y in build(Tensor(b, b.parameter(type)))]), ["x"]))


def block(b, types, build):
    inner = b.nested()
    return inner.block([y.value for y in build(*(Tensor(inner, inner.parameter(type)) for type in types))])


def count_to(n, step, test=lambda i, n: i < n):
    def body(i, n):
        step(i)
        return [i + 1]

    blocks = [block(n.b, [I32] * 2, build) for build in (lambda i, n: [test(i, n)], body)]
    return n.wrap(n.b.control(ops.While(1), [n.like(0).value, n.value], blocks)[0])


def when(condition, x, act):
    blocks = [block(x.b, [I32], build) for build in (lambda x: [], lambda x: act(x) or [])]
    x.b.control(ops.Case(), [condition.astype(DType.I32).value, x.value], blocks)


@both_back_ends
def test_calls_run_once_each_and_in_order_though_nothing_uses_them(backend):
    heard = []

    def say(word, x):
        python(lambda x: heard.append(f"{word}{x}"), x)

    def step(i):
        say("step", i)
        when(i % 2 == 1, i, lambda i: say("odd", i))
        say("same", i.like(7))

    def build(n):
        say("first", n)
        count_to(n, step)
        say("last", n)
        return [n]

    executable = tw.compile(program(build), backend)
    assert not heard
    executable(np.int32(2))
    assert heard == ["first2", "step0", "same7", "step1", "odd1", "same7", "last2"]


@both_back_ends
def test_a_condition_may_call_python(backend):
    asked = []

    def test(i, n):
        return python(lambda i: asked.append(int(i)) or [i < 3], i, TensorType(DType.BOOL))[0]

    assert tw.compile(program(lambda n: [count_to(n, lambda i: None, test)]), backend)(np.int32(0)) == (3,)
    assert asked == [0, 1, 2, 3]


@both_back_ends
@pytest.mark.parametrize("dtype", [DType.F32, DType.C128, DType.BOOL, DType.BF16])
@pytest.mark.parametrize("shape", [(), (0, 2), (300, 70)])
def test_arrays_go_out_and_come_back(backend, dtype, shape):
    kept, type = [], TensorType(dtype, shape)

    def build(x):
        return python(lambda y: kept.append(y) or [y.T], x * x, TensorType(dtype, shape[::-1]))

    x = (np.arange(type.size).reshape(shape) % 5 * (1 + 2j if dtype.is_complex else 1)).astype(dtype.numpy)
    executable = tw.compile(program(build, type), backend)
    np.testing.assert_array_equal(executable(x)[0], (x * x).T)
    executable(np.zeros_like(x))
    np.testing.assert_array_equal(kept[0], x * x)


@both_back_ends
@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_an_exception_ends_the_call_and_reaches_the_caller(backend, kind):
    heard, error = [], kind("from Python")

    def listen(i):
        heard.append(int(i))
        if i == 2:
            raise error

    executable = tw.compile(program(lambda n: [count_to(n, lambda i: python(listen, i))]), backend)
    with pytest.raises(kind) as caught:
        executable(np.int32(2**31 - 1))
    assert caught.value is error
    assert (executable(np.int32(2)), heard) == ((2,), [0, 1, 2, 0, 1])


@both_back_ends
def test_python_is_not_called_after_a_check_has_failed(backend):
    heard = []

    def step(i):
        i.b.require((i < 2).value, ops.Failure(ops.Fault.INDEX, "too far"))
        python(lambda i: heard.append(int(i)), i)

    with pytest.raises(IndexError, match="too far"):
        tw.compile(program(lambda n: [count_to(n, step)]), backend)(np.int32(2**31 - 1))
    assert heard == [0, 1]


@both_back_ends
def test_a_result_of_the_wrong_type_is_an_error(backend):
    executable = tw.compile(program(lambda x: python(lambda x: [1.5], x, I32)), backend)
    with pytest.raises(ArgumentError, match=r"must return \[i32\[\]\], not \[float64\[\]\]"):
        executable(np.int32(0))


def test_threads_and_callbacks_may_call_the_same_executable():
    def recurse(x):
        return [executable(x - 1)[0] + x if x else x]

    executable, totals = tw.compile(program(lambda x: python(recurse, x, I32))), []
    threads = [threading.Thread(target=lambda: totals.extend(executable(np.int32(40)))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == [820] * 4


def test_a_target_is_found_by_name_when_cached_code_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path))
    graph = program(lambda x: python(lambda x: [x + np.int32(1)], x, I32))._source.graph()
    assert tw.compile(tw.Program(GraphSource(graph, ["x"])))(np.int32(1)) == (2,)
    monkeypatch.setattr(compiler, "build_module", None)
    name = graph.nodes[-2].op.target.removeprefix("python.")
    monkeypatch.setattr("tensorweld.ir.callbacks._FUNCTIONS", {})
    with pytest.raises(ArgumentError, match="has not registered"):
        tw.compile(tw.Program(GraphSource(graph, ["x"])))
    register(name, lambda x: [-x])
    assert tw.compile(tw.Program(GraphSource(graph, ["x"])))(np.int32(1)) == (-1,)
    with pytest.raises(ArgumentError, match="another function"):
        register(name, abs)


@pytest.mark.parametrize(
    "use",
    [
        lambda program, path: tw.build(program, path / "out"),
        lambda program, path: program.save(path / "model.tw"),
        lambda program, path: pytest.importorskip("jax") and tw.compile(program, "pjrt"),
    ],
    ids=["build", "save", "pjrt"],
)
def test_what_cannot_call_python_says_so(use, tmp_path):
    with pytest.raises(UnsupportedError, match="cannot take a program that calls Python"):
        use(program(lambda x: python(lambda x: [x], x, I32)), tmp_path)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def scatter_ones(x, at, steps):
    def step(i, _):
        x[at[i]] += 1

    tw.fori_loop(0, steps, step, None)
    return x


def test_a_check_in_a_loop_branches_out_and_leaves_the_loop_counted():
    def fresh(at, steps):
        return scatter_ones(np.zeros(4), at, steps)

    at = np.array([0, -1, 4, 1])
    loops = print_loops(
        compiler.generate(tw.jit(fresh).lower(at, np.int64(0))._source.graph(), host_target()).code.body
    )
    assert "fail with 1" in loops and "scalar nest" in loops
    np.testing.assert_array_equal(tw.jit(fresh)(at, np.int64(2)), [1, 0, 0, 1])
    with pytest.raises(IndexError, match="size 4"):
        tw.jit(fresh)(at, np.int64(1 << 60))
    with pytest.raises(IndexError, match="size 4"):
        tw.jit(fresh).explain(at, np.int64(3))


def test_a_loop_that_writes_to_an_argument_stops_at_its_first_failure():
    x = np.zeros(4)
    with pytest.raises(IndexError):
        tw.jit(lambda x, at: scatter_ones(x, at, len(at)))(x, np.array([0, 9] + [1] * 99))
    assert list(x) == [1, 0, 0, 0]
