"""Executables among threads, forks and signals, and what is left when they are dropped."""

import gc
import subprocess
import sys
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import ENDLESS_ON_NAN, cube, difference

import tensorweld as tw

PRELUDE = f"""
import os, signal, threading
import numpy as np
import tensorweld as tw
CUBE, OPEN, ENDLESS = {cube(256)!r}, {difference("?x")!r}, {ENDLESS_ON_NAN!r}

def in_child(check):
    if (child := os.fork()) == 0:
        signal.alarm(100)  # A child that hangs must not outlive the test.
        os._exit(0 if check() else 1)
    return os.waitpid(child, 0)[1]
"""


def output_of(script: str) -> str:
    """Runs a script in a process of its own. The time limit is only there to end a hang."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def matrix(seed: int, size: int = 256) -> np.ndarray:
    """Small whole numbers, whose products are exact."""
    return np.random.default_rng(seed).integers(-2, 3, (size, size)).astype(np.float32)


def test_many_threads_call_one_executable() -> None:
    executable = tw.compile(tw.parse(cube(256)), threads=3)

    def agrees(seed: int) -> bool:
        x = matrix(seed)
        expected = x @ x @ x
        return all(np.array_equal(executable(x)[0], expected) for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(8)))


def test_many_threads_compile_at_once() -> None:
    def agrees(size: int) -> bool:
        x = matrix(0, size)
        return np.array_equal(tw.compile(tw.parse(cube(size)))(x)[0], x @ x @ x)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, [2, 5, 17, 33]))


def test_results_do_not_depend_on_the_thread_count() -> None:
    program, x = tw.parse(cube(256)), np.random.default_rng(0).standard_normal((256, 256), np.float32)
    assert len({tw.compile(program, threads=threads)(x)[0].tobytes() for threads in (1, 2, 7)}) == 1


def test_a_forked_child_calls_and_compiles() -> None:
    script = """
        x = 2 * np.eye(256, dtype=np.float32)
        executable = tw.compile(tw.parse(CUBE), threads=2)
        right = lambda executable: np.array_equal(executable(x)[0], 4 * x)
        print(right(executable), in_child(lambda: right(executable) and right(tw.compile(tw.parse(CUBE)))))
        print(right(executable))
    """
    assert output_of(script) == "True 0\nTrue"


def test_a_fork_while_another_thread_is_specialising() -> None:
    script = """
        from tensorweld.backends import FOUND, find_backend
        from tensorweld.runtime.backend import Backend
        executable, x = tw.compile(tw.parse(OPEN)), np.ones(3, np.float32)
        inside, forked, cpu = threading.Event(), threading.Event(), find_backend("cpu")

        def paused(graph, options):
            FOUND["cpu"] = cpu
            inside.set()
            forked.wait()
            return cpu.compile(graph, options)

        FOUND["cpu"] = Backend(paused)
        threading.Thread(target=executable, args=(x, x)).start()
        assert inside.wait(100)
        print(in_child(lambda: executable(x + x, x)[0].tolist() == [1, 1, 1]))
        forked.set()
    """
    assert output_of(script) == "0"


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_ctrl_c_stops_an_endless_loop(backend: str) -> None:
    script = f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        executable = tw.compile(tw.parse(ENDLESS), {backend!r})
        try:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            executable(np.nan)
        except KeyboardInterrupt:
            print("stopped", executable(1.0)[0] == 0)
    """
    assert output_of(script) == "stopped True"


def test_results_outlive_their_executable() -> None:
    x, program = matrix(0), tw.parse(cube(256))
    executable = tw.compile(program)
    (result,), references = executable(x), [weakref.ref(program), weakref.ref(executable)]
    del program, executable
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    tw.compile(tw.parse(cube(256)))(matrix(1))
    np.testing.assert_array_equal(result, x @ x @ x)


def test_dropping_executables_frees_their_code_and_memory() -> None:
    script = """
        import gc

        def in_use():
            gc.collect()
            code = sum("x" in line.split()[1] for line in open("/proc/self/maps"))
            return np.array([code, int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")])

        def used_executable():
            executable = tw.compile(tw.parse(OPEN))
            executable(x, x)
            return executable

        x = np.ones(4 << 20, np.float32)
        used_executable()
        before = in_use()
        executables = [used_executable() for _ in range(8)]
        held = in_use() - before
        del executables
        print(*held, *(in_use() - before))
    """
    code_held, bytes_held, code_left, bytes_left = map(int, output_of(script).split())
    assert code_held > 0 and bytes_held > 32 << 20
    assert code_left <= 0 and bytes_left < 16 << 20
