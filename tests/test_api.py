"""Reading, compiling and calling, and every mistake that a user can make on the way."""

import inspect
import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from samples import cube, difference, identity

import tensorweld as tw
from tensorweld.errors import ArgumentError, LimitError, ParseError, ShapeError, UnsupportedError

X, Y = np.float32([5, 7, 9]), np.float32([1, 2, 3])
BACKENDS = ["cpu", "reference"]


@pytest.fixture(scope="module", params=itertools.product(BACKENDS, ["3x", "?x"]), ids="-".join)
def subtract(request: pytest.FixtureRequest) -> tw.Executable:
    backend, shape = request.param
    return tw.compile(tw.parse(difference(shape)), backend)


def test_the_public_surface() -> None:
    functions = [
        "build",
        "compare",
        "compile",
        "cond",
        "fori_loop",
        "jit",
        "load",
        "parse",
        "prune",
        "quantize",
        "scan",
        "while_loop",
    ]
    functions += ["all_gather", "all_reduce", "all_to_all", "collective_broadcast", "collective_permute"]
    functions += ["rank", "ranks", "reduce_scatter", "to_device"]
    assert dir(tw) == ["DeviceArray", "Executable", "Program", "TensorweldError", *sorted(functions)]
    assert [name for name in dir(tw.Program) if name[0] != "_"] == ["layers", "save"]
    assert [name for name in dir(tw.Executable) if name[0] != "_"] == [
        "compilations",
        "explain",
        "scratch_bytes",
    ]
    defaults = {name: each.default for name, each in inspect.signature(tw.compile).parameters.items()}
    del defaults["program"]
    assert defaults == {
        "backend": "cpu",
        "shapes": None,
        "threads": None,
        "memory_limit": None,
        "autotune": False,
        "exact": False,
        "donate": (),
        "recompute": 1.0,
        "pins": None,
        "dump": None,
        "tf32": False,
    }
    assert not hasattr(tw, "Source")


@pytest.mark.parametrize(
    ("statement", "absent"),
    [
        ("pass", "ml_dtypes click rich jax tensorweld.ir.ops"),
        (
            f"tw.compile(tw.parse({difference()!r}), 'reference')",
            "ml_dtypes click rich jax tensorweld.backends.cpu.planner",
        ),
    ],
    ids=["import", "reference"],
)
def test_nothing_is_imported_before_it_is_needed(statement: str, absent: str) -> None:
    script = f"import sys, tensorweld as tw; {statement}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert set(done.stdout.split()).isdisjoint(absent.split())


def test_arguments_go_by_position_or_by_name(subtract: tw.Executable) -> None:
    for results in subtract(X, Y), subtract(X, y=Y), subtract(y=Y, x=X), subtract([5, 7, 9], y=(1, 2, 3)):
        assert type(results) is tuple
        np.testing.assert_array_equal(results, [X - Y], strict=True)


def test_an_input_may_be_called_self() -> None:
    assert tw.compile(tw.parse(identity("3xf32", "self")))(self=X)[0].tolist() == X.tolist()


def test_awkward_arrays_are_read_correctly(subtract: tw.Executable) -> None:
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1)
    for x in unaligned, np.repeat(X, 2)[::2], X[::-1].copy()[::-1], X.astype(">f4"):
        assert subtract(x, Y)[0].tolist() == [4, 5, 6]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.complex64, np.int16, np.int64])
def test_arrays_at_odd_addresses_give_the_same_results(dtype: type) -> None:
    def moved(x):
        return np.frombuffer(bytearray(b"\0" + x.tobytes()), x.dtype, offset=1).reshape(x.shape)

    def f(x, w, rows):
        return x @ w.T, w[rows] + x.T[:, 0], w[:, ::3].sum(axis=0)

    random = np.random.default_rng(0)
    x, w = (random.integers(0, 3, shape).astype(dtype) for shape in [(37, 70), (45, 70)])
    arrays = x, w, random.integers(0, 45, 19)
    executable = tw.compile(tw.jit(f).lower(*arrays))
    for got, wanted in zip(executable(*map(moved, arrays)), f(*arrays), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_donated_array_at_an_odd_address_is_left_alone() -> None:
    x = np.frombuffer(bytearray(b"\0" + X.tobytes()), np.float32, offset=1)
    (y,) = tw.compile(tw.jit(lambda x: x + 1).lower(X), donate=(0,))(x)
    assert y.flags.aligned and y.tolist() == (X + 1).tolist() and x.tolist() == X.tolist()


@pytest.mark.parametrize(
    ("arrays", "named", "message"),
    [
        ((X,), {}, "takes 2 arguments, but got 1"),
        ((X, Y, Y), {}, "takes 2 arguments, but got 3"),
        ((), {"x": X}, "no value is given for 'y'"),
        ((X,), {"x": X, "y": Y}, "'x' is given both by position and by name"),
        ((X,), {"yy": Y}, "no input named 'yy'\nfix: did you mean 'y'"),
        ((X, Y), {"other": Y}, "its inputs are 'x', 'y'"),
        ((X, Y.astype(float)), {}, r"argument 2 must be f32\[3\], but got f64\[3\]"),
        ((X, Y[None]), {}, r"must be f32\[.\], but (got f32\[1,3\]|has shape \(1, 3\))"),
        ((X, None), {}, "argument 2 .* an object of type NoneType"),
        ((X, [[1], [2, 3]]), {}, "items differ in shape"),
    ],
)
def test_wrong_arguments(subtract: tw.Executable, arrays: tuple, named: dict, message: str) -> None:
    with pytest.raises(ArgumentError, match=message):
        subtract(*arrays, **named)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [2, 1000])
def test_results_share_memory_with_nothing(backend: str, size: int) -> None:
    type = f"tensor<{size}xf32>"
    types = ", ".join([type] * 6)
    text = f"""
func.func @main(%x: {type}) -> ({types}) {{
  %c = stablehlo.constant dense<{list(map(float, range(size)))}> : {type}
  %y = stablehlo.add %x, %c : {type}
  return %x, %x, %c, %c, %y, %y : {types}
}}"""
    executable, x = tw.compile(tw.parse(text), backend), np.ones(size, np.float32)
    first, second = executable(x), executable(x)
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([x, *first, *second], 2))
    for result in first:
        result[...] = -1
    np.testing.assert_array_equal(executable(x), second)


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_arguments_and_no_results(backend: str) -> None:
    assert tw.compile(tw.parse("func.func @main() {\n return\n}"), backend)() == ()


def test_repr_names_the_inputs() -> None:
    program = tw.parse(difference("?x2x"))
    assert repr(program) == "<tensorweld.Program(x: f32[?,2], y: f32[?,2])>"
    assert repr(tw.compile(program)) == "<tensorweld.Executable(x, y)>"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "gpu"}, ArgumentError, "no back end 'gpu'\nfix: choose from 'cpu', 'reference'"),
        ({"backend": ["cpu"]}, ArgumentError, "no back end"),
        *(({"threads": n}, ArgumentError, "from 1 to 256") for n in (0, -1, 257, 2.0, "2", True)),
        *(({"memory_limit": n}, ArgumentError, "whole number of bytes") for n in (-1, 1e9, "1G", True)),
        ({"memory_limit": 1, "backend": "reference"}, UnsupportedError, "cannot take memory_limit"),
        ({"autotune": "no"}, ArgumentError, "autotune must be True, False or a positive number"),
        ({"exact": None}, ArgumentError, "exact must be True or False"),
        *(({"donate": value}, ArgumentError, "donate must list") for value in (0, "x", None)),
        *(({"donate": [entry]}, ArgumentError, "not an input") for entry in (2, -1, 0.0, True)),
        ({"donate": ["z"]}, ArgumentError, "no input named 'z'"),
        ({"donate": [0, "x"]}, ArgumentError, "'x' twice"),
    ],
    ids=str,
)
@pytest.mark.parametrize("shape", ["3x", "?x"])
def test_wrong_options(shape: str, options: dict, error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        tw.compile(tw.parse(difference(shape)), **options)


def test_every_option_at_once() -> None:
    options = {"threads": np.int64(3), "memory_limit": 0, "autotune": False, "exact": True}
    assert tw.compile(tw.parse(difference()), donate=(0, "y"), **options)(X.copy(), Y.copy())[0].tolist() == [
        4,
        5,
        6,
    ]


def test_the_thread_setting_is_a_default(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TENSORWELD_THREADS", "many")
    with pytest.raises(ArgumentError, match="TENSORWELD_THREADS is 'many'"):
        tw.compile(tw.parse(difference()))
    assert tw.compile(tw.parse(difference()), threads=1)(X, Y)[0].tolist() == [4, 5, 6]


def test_the_memory_limit_is_on_scratch() -> None:
    program = tw.parse(cube(200))
    needed = tw.compile(program).scratch_bytes
    assert tw.compile(program, memory_limit=needed).scratch_bytes == needed > 0
    with pytest.raises(LimitError, match=r"needs at least [\d,]+ bytes of scratch, but .* is 1,000"):
        tw.compile(program, memory_limit=1000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.parse(b"module {}"), "type bytes"),
        (lambda: tw.parse(Path("a.mlir")), "call tensorweld.load"),
        (lambda: tw.load(3), "takes a path"),
        (lambda: tw.load(difference()), "call tensorweld.parse"),
        (lambda: tw.compile(difference()), "takes a Program"),
        (lambda: tw.Program(difference()), "not made directly"),
    ],
)
def test_mixing_up_the_functions(call, message: str) -> None:
    with pytest.raises(ArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (difference()[:-30], ParseError),
        (difference().replace("subtract", "frobnicate"), UnsupportedError),
        (difference().replace("-> tensor<3", "-> tensor<4"), ShapeError),
    ],
    ids=["truncated", "unknown op", "wrong type"],
)
def test_a_bad_program_is_refused_when_it_is_read(text: str, error: type[Exception], tmp_path: Path) -> None:
    (path := tmp_path / "bad.mlir").write_text(text)
    with pytest.raises(error, match=r"bad\.mlir:\d") as raised:
        tw.load(path)
    assert isinstance(raised.value, tw.TensorweldError)


def test_files_that_cannot_be_loaded(tmp_path: Path) -> None:
    for name in "model.onnx", "noise.bin":
        (tmp_path / name).write_bytes(b"\x08\x07\0\0")
    for name, message in [
        ("model.onnx", "is not an ONNX model"),
        ("noise.bin", "is not StableHLO text"),
        ("missing.mlir", "No such file"),
        ("x" * 300, "File name too long"),
        (".", "is a folder"),
    ]:
        with pytest.raises(tw.TensorweldError, match=message):
            tw.load(str(tmp_path / name))
