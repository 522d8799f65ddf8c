"""Which dimensions become symbols, and when a program whose shapes change is compiled."""

import copy
import gc
import pickle
import threading
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from samples import OpenSource, difference

import tensorweld as tw
from tensorweld.backends import FOUND, find_backend
from tensorweld.driver import dispatch, replanning, symbolic
from tensorweld.errors import ArgumentError, BadValueError, ShapeError, UnsupportedError
from tensorweld.ir import callbacks, ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, TensorType
from tensorweld.runtime import sizing


def program(function: Callable[..., Value], *ranks: int) -> tw.Program:
    return tw.Program(OpenSource(function, *ranks))


def numbers(*shape: int) -> np.ndarray:
    return np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)


def doubled(b: Builder, x: Value) -> Value:
    return b.apply(ops.Fn.ADD, x, x)


def added(b: Builder, x: Value, y: Value) -> Value:
    return b.apply(ops.Fn.ADD, x, y)


def squared_if_long(b: Builder, x: Value) -> Value:
    return b.apply(ops.Fn.MULTIPLY if x.shape[0] > 8 else ops.Fn.ADD, x, x)


def counted(b: Builder, x: Value) -> Value:
    """`arange(x.sum())`"""
    total = b.reduce(ops.Fn.ADD, x, b.full(0, x.dtype), (0,))
    return b.add(ops.Iota(TensorType(DType.I32, (b.define_size(total, None),)), 0))


def notes(executable: tw.Executable, *arrays: np.ndarray) -> str:
    return "\n".join(executable._code.specialisation(arrays).notes)


def with_build(monkeypatch: pytest.MonkeyPatch, before: Callable[..., None]) -> None:
    """Calls `before(graph)` as each compilation starts."""
    cpu = find_backend("cpu")
    monkeypatch.setitem(
        FOUND, "cpu", replace(cpu, build=lambda *given: before(given[0]) or cpu.build(*given))
    )


def test_a_thousand_lengths_take_two_compilations() -> None:
    executable, x = tw.compile(program(doubled, 1)), numbers(10**6)
    lengths = np.random.default_rng(0).permutation(np.geomspace(1, 10**6, 1000).astype(int))
    for length in *lengths, 0:
        np.testing.assert_array_equal(executable(x[:length])[0][-3:], 2 * x[:length][-3:], strict=True)
    assert executable.compilations == 2
    assert notes(executable, x[: lengths[0]]) == ""


def test_only_what_changes_is_symbolic_and_equal_dimensions_share_a_symbol() -> None:
    executable = tw.compile(program(lambda b, x, y: doubled(b, x), 2, 1))
    for rows in 3, 5, 1:
        executable(numbers(rows, 4), numbers(rows))
    assert executable.compilations == 2
    assert notes(executable, numbers(6, 4), numbers(6)).count("is symbolic") == 1
    for shapes in [(2, 7), (9,)], [(0, 1), (3,)]:
        np.testing.assert_array_equal(executable(*(numbers(*x) for x in shapes))[0], 2 * numbers(*shapes[0]))
    assert executable.compilations == 3


def test_a_call_that_fails_a_guard_gets_another_variant() -> None:
    executable = tw.compile(program(squared_if_long, 1))
    for length in 3, 20, 8, 9, 1, 100:
        x = numbers(length)
        np.testing.assert_array_equal(executable(x)[0], x * x if length > 8 else x + x)
    assert executable.compilations == 3
    assert "test_changing_shapes.squared_if_long" in notes(executable, numbers(5))


def test_wrong_shapes_are_reported_with_their_sizes() -> None:
    executable = tw.compile(program(added, 1, 1))
    for length in 2, 3:
        executable(numbers(length), numbers(length))
    with pytest.raises(ShapeError, match=r"i32\[4\].*i32\[5\]"):
        executable(numbers(4), numbers(5))
    with pytest.raises(ArgumentError, match="but got i64"):
        executable(numbers(4), np.arange(4))
    assert (executable([1], numbers(1))[0].tolist(), executable.compilations) == ([1], 2)


def test_a_size_that_the_back_end_must_know_is_fixed_and_the_rest_stay_open(monkeypatch) -> None:
    def needs_columns(graph) -> None:
        range(graph.parameters[0].shape[1])

    with_build(monkeypatch, needs_columns)
    executable = tw.compile(program(doubled, 2))
    for shape in (1, 2), (3, 4), (5, 4), (6, 7), (2, 7):
        np.testing.assert_array_equal(executable(numbers(*shape))[0], 2 * numbers(*shape))
    assert executable.compilations == 3
    assert "needs_columns must know it" in notes(executable, numbers(9, 7))


def test_code_that_cannot_take_a_symbol_gets_exact_shapes_and_the_warning_says_why(monkeypatch) -> None:
    def unconverted(b: Builder, x: Value) -> Value:
        return x if isinstance(x.shape[0], int) else x.shape[0].no_such_method()

    monkeypatch.setattr(dispatch, "WARN_AT_COMPILATION", 3)
    monkeypatch.delenv("TENSORWELD_STRICT_SIZES", raising=False)
    executable = tw.compile(program(unconverted, 1))
    with pytest.warns(
        RuntimeWarning, match=r"keeps changing.*unconverted cannot take a symbolic size \(Attr"
    ):
        assert [len(executable(numbers(length))[0]) for length in range(3)] == [0, 1, 2]
    monkeypatch.setenv("TENSORWELD_STRICT_SIZES", "1")
    with pytest.raises(AttributeError):
        executable(numbers(9))


def test_a_call_that_is_too_large_for_symbols_gets_exact_shapes(monkeypatch) -> None:
    for module in symbolic, sizing:
        monkeypatch.setattr(module, "MOST", 1000)
    executable = tw.compile(program(doubled, 2))
    for shape in (1, 2), (3, 4), (40, 50), (10, 100):
        np.testing.assert_array_equal(executable(numbers(*shape))[0], 2 * numbers(*shape))
    assert executable.compilations == 3
    assert "is fixed at 40, because code with symbolic sizes takes no" in notes(executable, numbers(40, 50))


def test_options_that_need_exact_sizes_say_so() -> None:
    executable = tw.compile(program(doubled, 1), memory_limit=1 << 20)
    executable(numbers(1))
    assert "because memory_limit takes only exact sizes" in notes(executable, numbers(2))
    with pytest.raises(UnsupportedError, match="without memory_limit"):
        tw.compile(program(counted, 1), memory_limit=1 << 20)(numbers(3))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_size_from_the_data_outgrows_its_room_without_a_compilation_or_a_donation(backend: str) -> None:
    executable = tw.compile(program(counted, 1), backend, donate=(0,))
    for count in 3, 0, 5000, 10, 100_000:
        np.testing.assert_array_equal(executable(np.int32([count, 0]))[0], numbers(count), strict=True)
    assert executable.compilations == 1


def test_data_that_fails_a_guard_gets_another_variant_and_its_argument_back() -> None:
    def first_or_all(b: Builder, x: Value) -> Value:
        return doubled(b, x) if counted(b, x).shape[0] > 2 else b.apply(ops.Fn.NEGATE, x)

    executable = tw.compile(program(first_or_all, 1), donate=(0,))
    assert [executable(np.int32([x, 1]))[0].tolist() for x in (5, 1, 2, 0)] == [
        [10, 2],
        [-1, -1],
        [4, 2],
        [0, -1],
    ]
    assert executable.compilations == 2


def test_compiled_code_is_believed_where_the_evaluator_counts_otherwise(monkeypatch) -> None:
    monkeypatch.setattr("tensorweld.driver.observing.Observer.__call__", lambda *_: 7)
    executable = tw.compile(program(lambda b, x: b.full(int(counted(b, x).shape[0]), DType.I32), 1))
    assert executable(np.int32([3]))[0] == 3


def test_a_thread_that_compiles_holds_up_no_other_and_racers_compile_once(monkeypatch) -> None:
    executable, is_compiling, may_finish = (
        tw.compile(program(squared_if_long, 1)),
        threading.Event(),
        threading.Event(),
    )
    for length in 1, 2:
        executable(numbers(length))
    with_build(monkeypatch, lambda graph: is_compiling.set() or (may_finish.wait(20) and None))
    with ThreadPoolExecutor(3) as pool:
        racers = [pool.submit(executable, numbers(length)) for length in (10, 11, 12)]
        assert is_compiling.wait(20)
        assert [executable(numbers(length))[0].sum() for length in (1, 4)] == [0, 12]
        may_finish.set()
    assert ([x.result()[0][-1] for x in racers], executable.compilations) == ([81, 100, 121], 3)


def test_calls_far_from_the_plan_earn_two_more_variants_at_most(monkeypatch) -> None:
    monkeypatch.setattr(replanning, "PATIENCE_CYCLES", 0)
    monkeypatch.setattr(replanning, "PATIENCE_CYCLES_PER_NODE", 0)
    executable, x = tw.compile(program(doubled, 2)), numbers(1 << 23)

    def serve(shapes) -> int:
        for rows, columns in shapes:
            given = x[: rows * columns].reshape(rows, columns)
            np.testing.assert_array_equal(executable(given)[0][-1, -5:], 2 * given[-1, -5:])
        return executable.compilations

    assert serve((rows, 2 * rows) for rows in range(2, 40)) == 2
    assert serve((1, 500 + at) for at in range(20)) == 3
    assert "x0.shape[0] is fixed at 1, because it has stayed the same" in notes(executable, numbers(1, 7))
    assert serve((2800 + at, 2900 + at) for at in range(14)) == 4
    assert "plans made for 280" in notes(executable, numbers(2800, 2800))
    assert "plans made for 280" not in notes(executable, numbers(3, 3))
    assert serve((500 + at, 1) for at in range(20)) == 4


def test_symbolic_code_is_found_in_the_disk_cache(monkeypatch, tmp_path) -> None:
    def halves(b: Builder, x: Value) -> Value:
        running = b.reduce(ops.Fn.ADD, x, b.full(0, x.dtype), (1,))
        return b.slice_axis(added(b, x, b.broadcast(running, x.shape, (0,))), 0, 0, x.shape[0] // 2)

    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path))
    graphs, shapes, x = [], {"x0": ((0, 900), 3)}, numbers(701, 3)
    with_build(monkeypatch, graphs.append)
    first, second = (tw.compile(program(halves, 2), shapes=shapes) for _ in range(2))
    np.testing.assert_array_equal(second(x)[0], (x + x.sum(1, keepdims=True))[:350])
    first(x)
    assert (len(graphs), second.scratch_bytes) == (1, first.scratch_bytes)


def test_explain_gives_the_symbols_and_times_the_call_at_hand(tmp_path) -> None:
    executable = tw.compile(program(counted, 1), shapes={"x0": ((1, 64),)})
    report = executable.explain(np.int32([5000, 7]))
    report.save(tmp_path / "page.html")
    for text in str(report), (tmp_path / "page.html").read_text():
        assert "x0.shape[0] is symbolic, from 1 to 64" in text
        assert "the data decides it" in " ".join(text.split())
    assert report._findings.kernels[-1].roof.traffic == 5007 * 4


# Ranges.


def test_every_size_in_a_range_is_ready_even_past_a_guard() -> None:
    executable = tw.compile(program(squared_if_long, 2), shapes={"x0": ((0, 50), (1, 3))})
    assert executable.compilations == 2
    for x in (numbers(rows, columns) for rows in range(51) for columns in (1, 2, 3)):
        np.testing.assert_array_equal(executable(x)[0], x * x if len(x) > 8 else x + x)
    assert executable.compilations == 2
    assert executable(numbers(60, 1))[0][-1] == 59 * 59


def test_equal_ranges_are_equal_sizes_only_if_the_program_says_so() -> None:
    def joined(b: Builder, past: Value, new: Value, mask: Value, other: Value) -> Value:
        return added(b, b.add(ops.Concatenate(0), past, new), mask)

    shapes = {"x0": ((0, 99),), "x1": ((1, 16),), "x2": ((1, 100),), "x3": ((1, 16),)}
    executable = tw.compile(program(joined, 1, 1, 1, 1), shapes=shapes)
    for past, new, other in (0, 16, 1), (99, 1, 7), (0, 1, 16):
        (result,) = executable(numbers(past), numbers(new), 0 * numbers(past + new), numbers(other))
        assert result.tolist() == [*range(past), *range(new)]
    assert executable.compilations == 1


def test_sizes_that_the_program_refuses_are_left_out() -> None:
    def in_fives(b: Builder, x: Value) -> Value:
        if x.shape[0] % 5 != 0 or x.shape[0] < 90:
            raise BadValueError("too short, or not in fives")
        return b.reshape(x, (x.shape[0] // 5, 5))

    executable = tw.compile(program(in_fives, 1), shapes={"x0": ((1, 100),)})
    assert [executable(numbers(length))[0].shape for length in (90, 100)] == [(18, 5), (20, 5)]
    assert executable.compilations == 1
    with pytest.raises(BadValueError, match="too short"):
        tw.compile(program(in_fives, 1), shapes={"x0": ((1, 80),)})


def test_a_range_that_takes_a_compilation_for_each_size_must_be_short() -> None:
    exact = program(lambda b, x: b.constant(numbers(int(x.shape[0]))), 1)
    with pytest.raises(
        UnsupportedError, match=r"over 32 compilations: x0.shape\[0\] is fixed at .* must know it"
    ):
        tw.compile(exact, shapes={"x0": ((1, 1000),)})
    assert tw.compile(exact, shapes={"x0": ((2, 4),)}).compilations == 3
    with warnings.catch_warnings(action="error"):
        both = tw.compile(program(added, 1, 1), "reference", shapes={"x0": ((1, 9),), "x1": ((1, 9),)})
    assert both.compilations == 9


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": ((1, 4), 2)}, "the input 'y' has open dimensions"),
        ({"x": ((4, 1), 2), "y": (1, 2)}, r"the range \(4, 1\) of 'x' is empty"),
        ({"x": ((1, 2, 3), 2), "y": (1, 2)}, "must be a tuple of sizes"),
        ({"x": (1, (2, 3)), "y": (1, 2)}, r"must be f32\[\?,2\], but has shape \(1, 3\)"),
        ({"x": ((1, 1 << 30), 2), "y": (1, 2)}, "at most 1,073,741,824 elements"),
        ({"z": (1,)}, "z"),
        ([(1, 2)], "must map the names of inputs"),
    ],
)
def test_wrong_shapes_are_refused(shapes: object, message: str) -> None:
    with pytest.raises(ArgumentError, match=message):
        tw.compile(tw.parse(difference("?x2x")), shapes=shapes)


def test_a_copy_is_ready_for_the_same_ranges() -> None:
    executable = tw.compile(program(doubled, 1), shapes={"x0": ((1, 9),)})
    for other in copy.copy(executable), pickle.loads(pickle.dumps(executable)):
        assert (other.compilations, other(numbers(3))[0].tolist(), other.compilations) == (1, [0, 2, 4], 1)


# With the rest of the driver.


def test_a_dropped_executable_frees_its_code_at_once() -> None:
    executable = tw.compile(program(doubled, 1))
    for length in 1, 2:
        executable(numbers(length))
    tables = weakref.ref(executable._code.specialisation([numbers(2)]).call.__self__[1])
    gc.disable()
    try:
        del executable
        assert tables() is None
    finally:
        gc.enable()


def test_checks_seeds_and_donation_work_at_any_size() -> None:
    def noisy(b: Builder, x: Value) -> Value:
        b.require(b.convert(x, DType.BOOL), ops.Failure(ops.Fault.VALUE, "a zero"))
        seed = b.add(ops.Seed())
        return added(b, x, b.broadcast(b.convert(seed, x.dtype), x.shape, ()))

    executable = tw.compile(program(noisy, 1), shapes={"x0": ((1, 99),)}, donate=(0,))
    given = [np.ones(length, np.int32) for length in (3, 50, 50)]
    assert [executable(x)[0] is x for x in given] == [True] * 3
    assert len({int(x[-1]) for x in given}) == 3
    with pytest.raises(BadValueError, match="a zero"):
        executable(numbers(7))
    assert executable.compilations == 1


def test_python_is_called_once_with_the_actual_sizes_or_the_program_is_refused() -> None:
    def logged(b: Builder, x: Value) -> Value:
        b.effect(callbacks.callback("log", [x.type], []), x)
        return x

    seen = []
    with callbacks.provided({"log": lambda x: seen.append(x.tolist())}):
        after = tw.compile(program(lambda b, x: logged(b, counted(b, x)), 1))
        assert [len(after(np.int32(x))[0]) for x in ([2], [1, 2], [1, 0, 0])] == [2, 3, 1]
        with pytest.raises(UnsupportedError, match="would call Python twice"):
            tw.compile(program(lambda b, x: counted(b, logged(b, x)), 1))(numbers(3))
    assert seen == [[0, 1], [0, 1, 2], [0]]


def test_a_size_that_follows_a_long_loop_is_found_by_compiled_code() -> None:
    @tw.jit
    def survivors(x):
        x = tw.fori_loop(0, 3_000_000, lambda step, x: (x * 5 + 1) % 7, x)
        return x[x > 2] + np.arange(4)  # The import must know the size.

    assert survivors(np.arange(7)).tolist() == [3, 5, 7, 9]
