"""A back end that takes only exact sizes compiles a program with open dimensions once for each shape."""

import functools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import numpy as np
import pytest
from samples import difference

import tensorweld as tw
from tensorweld.backends import FOUND, find_backend
from tensorweld.driver import dispatch
from tensorweld.errors import ArgumentError, LimitError

pytestmark = pytest.mark.filterwarnings("ignore:tensorweld has compiled")


@pytest.fixture
def compiled(monkeypatch: pytest.MonkeyPatch) -> list[int]:
    """The last size of the first argument, for each compilation."""
    sizes = []

    def recording(backend, graph, options):
        sizes.append(graph.parameters[0].shape[-1])
        return backend(graph, options)

    for name in ("cpu", "reference"):
        backend = find_backend(name)
        monkeypatch.setitem(FOUND, name, replace(backend, build=functools.partial(recording, backend.build)))
    return sizes


def subtractor(backend: str = "reference") -> tw.Executable:
    return tw.compile(tw.parse(difference("?x?x")), backend)


def check(executable: tw.Executable, size: int) -> None:
    x = np.arange(2 * size, dtype=np.float32).reshape(2, size)
    np.testing.assert_array_equal(executable(3 * x, x)[0], 2 * x, strict=True)


def exported(function, *shapes: str) -> tw.Program:
    scope = jax.export.SymbolicScope()
    specs = [jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), np.float32) for s in shapes]
    return tw.parse(jax.export.export(jax.jit(function))(*specs).mlir_module())


def test_each_shape_is_compiled_once(compiled: list[int]) -> None:
    executable = subtractor()
    for size in 3, 40, 3, 0, 40:
        check(executable, size)
    assert compiled == [3, 40, 0]


def test_the_least_recently_used_is_dropped(compiled: list[int]) -> None:
    executable, most = subtractor(), dispatch.MAX_SPECIALISATIONS
    for size in [*range(most), 0, most, 0, 2, 1]:
        check(executable, size)
    assert compiled == [*range(most + 1), 1]


def test_one_warning_names_the_dimension() -> None:
    executable = subtractor()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for size in range(1, dispatch.WARN_AT_COMPILATION):
            check(executable, size)
        assert not caught
        for size in range(100):
            check(executable, size)
    (warning,) = caught
    assert "dimension 1 of 'x' keeps changing (0, 1, 2, 3, 4, 5, 6, 7)" in str(warning.message)
    assert (warning.category, warning.filename) == (RuntimeWarning, __file__)


def test_threads_that_race_compile_each_shape_once(compiled: list[int]) -> None:
    executable, start = subtractor(), threading.Barrier(6)

    def work(index: int) -> None:
        start.wait()
        for step in range(30):
            check(executable, 1 + (index + step) % 3)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert sorted(compiled) == [1, 2, 3]


def test_a_wrong_dtype_compiles_nothing(compiled: list[int]) -> None:
    with pytest.raises(ArgumentError, match=r"must be f32\[2,2\], but got f64"):
        subtractor()(np.ones((2, 2)), np.ones((2, 2)))
    assert compiled == []


def test_shapes_that_break_the_program_leave_it_usable() -> None:
    executable = tw.compile(exported(lambda a, b: a @ b, "n, k", "k, 2"))
    a, b = np.ones((3, 4), np.float32), np.ones((4, 2), np.float32)
    with pytest.raises(tw.TensorweldError, match="Input shapes do not match"):
        executable(a, b[:3])
    with pytest.raises(ArgumentError, match=r"'b' must be f32\[\?,2\], but has shape \(4, 1\)"):
        executable(a, b[:, :1])
    np.testing.assert_array_equal(executable(b=b, a=a)[0], a @ b)


def test_scratch_is_counted_and_limited_for_each_shape() -> None:
    program, x = exported(lambda x: x @ x @ x, "n, n"), np.eye(300, dtype=np.float32)
    executable = tw.compile(program)
    assert executable.scratch_bytes == 0
    executable(x)
    needed = executable.scratch_bytes
    executable(x[:2, :2])
    assert executable.scratch_bytes == needed > 0
    limited = tw.compile(program, memory_limit=1000)
    assert limited(x[:2, :2])[0].tolist() == [[1, 0], [0, 1]]
    with pytest.raises(LimitError, match="memory_limit"):
        limited(x)
