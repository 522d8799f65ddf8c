"""Ctrl-C stops a long call of any shape. Nothing is timed: each of these would outlast the test's limit."""

import numpy as np
import pytest
from runtime.entries import run_alone

import tensorweld as tw
from tensorweld.backends.cpu.compiler import generate
from tensorweld.backends.cpu.kernels import polls
from tensorweld.backends.cpu.llvm import render
from tensorweld.codegen.statements import print_loops
from tensorweld.target import host_target


def test_ctrl_c_stops_kernels_of_many_tiles_and_of_few() -> None:
    output = run_alone("""
        import tensorweld as tw
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        x, outer = np.ones(4_000_000, np.float32), lambda x: np.sin(x[:, None] * x[None, :])
        calls = [
            (lambda x: outer(x).sum(1), x),
            (lambda x: outer(x).max(), x),
            (lambda x, y: np.sin(y[:, None, None] * outer(x)).max((1, 2)), x[:1_000_000], x[:2]),
        ]
        for function, *arguments in calls:
            for threads in 1, 2:
                executable = tw.compile(tw.jit(function).lower(*arguments), threads=threads)
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.05)
                    executable(*arguments)
                except KeyboardInterrupt:
                    print("stopped")
        print(sorted(meeting_of(2)(2, 2)[0].tolist()))
    """)
    assert output.splitlines() == ["stopped"] * 6 + ["[0, 1]"]


def test_an_executable_gives_the_right_answer_after_it_was_stopped() -> None:
    output = run_alone("""
        import tensorweld as tw
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        work = lambda x, steps: tw.fori_loop(0, steps, lambda _, y: np.abs(y[:, None] - y).max(1), x)
        f, x = tw.jit(work, threads=2), np.arange(30_000, dtype=np.float32)
        f(x, np.int64(0))
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            f(x, np.int64(1 << 60))
        except KeyboardInterrupt:
            print(np.array_equal(f(x, np.int64(1)), np.maximum(x, x[::-1])))
    """)
    assert output == "True"


def test_a_caller_that_is_only_waiting_for_a_worker_notices() -> None:
    output = run_alone("""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        f = function(wait_for_stuck_worker, scratch_bytes=16, threads=2)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            f()
        except KeyboardInterrupt:
            print("stopped")
    """)
    assert output == "stopped"


def test_the_child_of_a_signal_handler_does_not_finish_a_threaded_call() -> None:
    output = run_alone("""
        from tensorweld.errors import UnsupportedError
        def handle(number, frame):
            if child := os.fork():
                os.waitpid(child, 0)
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, handle)
        f = function(wait_for_stuck_worker, scratch_bytes=16, threads=2)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            f()
        except (UnsupportedError, KeyboardInterrupt) as error:
            print(type(error).__name__)
    """)
    assert output.split() == ["UnsupportedError", "KeyboardInterrupt"]


def loops(function, *shapes: tuple[int, ...], **options: bool) -> str:
    program = tw.jit(function).lower(*(np.zeros(shape, np.float32) for shape in shapes))
    return print_loops(generate(program._source.graph(), host_target(), **options).code.body)


@pytest.mark.parametrize("function", [np.sort, np.cumsum, lambda x: x[:, None] @ x[None, :1000]])
def test_only_long_kernels_poll(function) -> None:
    assert "poll" not in loops(function, (1000,))
    assert "poll" in loops(function, (200_000_000,)).partition("\nkernel0,")[2]
    assert "poll" not in loops(function, (200_000_000,), polls=False)


def test_a_long_run_of_short_kernels_polls_between_them() -> None:
    def powers(x):
        for _ in range(100):
            x = np.cumsum(x, 0) @ x
        return x

    program, _, kernels = loops(powers, (300, 300)).partition("\nkernel0,")
    assert "poll" in program and "poll" not in kernels


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sort(x.ravel()),
        lambda x: np.argsort(x, kind="stable"),
        lambda x: np.cumsum(x.ravel()),
        lambda x: x @ x.T,
        lambda x: np.concatenate([x[k:] + k for k in range(70)]).max(1),
        lambda x: (x + 1,) * 2 + (x.copy(),),
    ],
    ids=["sort", "argsort", "scan", "product", "long join", "copy"],
)
def test_polling_changes_no_result(function, monkeypatch: pytest.MonkeyPatch) -> None:
    for name in "LONG_CYCLES", "_LONG_TASK_CYCLES", "_BETWEEN_POLLS", "_WORTH_COUNTING":
        monkeypatch.setattr(polls, name, 100)
    monkeypatch.setattr(render, "_COPIED_AT_ONCE", 1000)
    x = np.random.default_rng(0).integers(-9, 9, (75, 131)).astype(np.float32)
    np.testing.assert_array_equal(tw.jit(function, threads=1)(x), function(x))


def test_ctrl_c_stops_a_scalar_nest_whichever_loop_is_long() -> None:
    output = run_alone("""
        import tensorweld as tw
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        def nest(x, *counts):
            step = lambda i, y: nest(y, *counts[1:]) if counts[1:] else y * y - 1
            return tw.fori_loop(0, counts[0], step, x)
        one, many = np.int64(1), np.int64(1 << 62)
        for function, *counts in [
            (nest, one, many), (nest, many, one), (nest, many, 0 * one), (lambda x: nest(x, *[1000] * 6),)
        ]:
            executable = tw.compile(tw.jit(function).lower(np.float64(0.3), *counts))
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                executable(np.float64(0.3), *counts)
            except KeyboardInterrupt:
                print("stopped")
    """)
    assert output.splitlines() == ["stopped"] * 4


def test_ctrl_c_stops_a_shared_loop_and_so_does_an_earlier_failure() -> None:
    output = run_alone("""
        import tensorweld as tw
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def orbits(x, order):
            y = np.zeros(len(x))

            def follow(i, _):
                y[i] = tw.while_loop(lambda z: z < 2, lambda z: z * z, x[order[i]])

            tw.fori_loop(0, len(x), follow, None)
            return y

        compiled, order = tw.jit(orbits, threads=2), np.arange(5000)
        print(compiled(np.full(5000, 1.5), order).sum())
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            compiled(np.where(order < 4000, 1.5, 1), order)
        except KeyboardInterrupt:
            print("stopped")
        try:
            compiled(np.where(order < 2500, 1 + 1e-15, 1), np.where(order == 2400, 5000, order))
        except IndexError:
            print("failed")
    """)
    assert output.splitlines() == ["11250.0", "stopped", "failed"]
