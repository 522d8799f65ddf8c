"""Each format loads, and `str(program)` is StableHLO that both tensorweld and XLA read."""

import io
from pathlib import Path

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from samples import EXAMPLE, difference

import tensorweld as tw

X = np.random.default_rng(0).standard_normal((6, 6), np.float32)
FUNCTIONS = {
    "softmax": lambda x: jax.nn.softmax(x @ x.T),
    "scan": lambda x: jax.lax.scan(lambda state, row: (jnp.tanh(state + row), state), x[0], x),
    "cond": lambda x: jax.lax.cond(x.sum() > 0, jnp.sin, jnp.exp, x),
    "indexing": lambda x: x.at[x.argmax(0)].add(jnp.sort(x, 1)).cumsum(0),
    "convolution": lambda x: jax.scipy.signal.convolve2d(x, x[:3, :3], "same"),
    "solve": lambda x: jnp.linalg.solve(x @ x.T + 6 * jnp.eye(6, dtype=x.dtype), x),
    "fft": lambda x: jnp.fft.rfft(x),
    "random": lambda x: x + jax.random.uniform(jax.random.key(1), x.shape, x.dtype),
}


def assert_close(actual, expected) -> None:
    for got, want in zip(actual, jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4, strict=True)


def assert_round_trip(program: tw.Program, *inputs: np.ndarray) -> None:
    again = tw.parse(str(program))
    assert repr(again) == repr(program)
    assert str(tw.parse(str(again))) == str(again)
    results = tw.compile(again)(*inputs)
    assert_close(results, tw.compile(program, "reference")(*inputs))
    client = jax.extend.backend.get_backend("cpu")
    xla = client.compile_and_load(str(program), client.devices()[:1])
    assert_close(results, xla.execute([*map(jax.device_put, inputs)]))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_programs_from_jax(name: str) -> None:
    function = jax.jit(FUNCTIONS[name])
    program = tw.parse(function.lower(X).as_text(debug_info=True))
    assert_close(tw.compile(program)(x=X), function(X))
    assert_round_trip(program, X)


def test_the_example() -> None:
    random, shapes = np.random.default_rng(0), [(128, 256), (256, 768), (256, 256)]
    assert_round_trip(tw.load(EXAMPLE), *(random.standard_normal(shape, np.float32) for shape in shapes))


def test_open_dimensions_stay_open() -> None:
    again = tw.parse(str(tw.parse(difference("?x"))))
    assert repr(again) == "<tensorweld.Program(x: f32[?], y: f32[?])>"
    assert_close(tw.compile(again)(X[0], X[1]), X[0] - X[1])


def bytecode(function) -> bytes:
    stream = io.BytesIO()
    function.lower(X).compiler_ir().operation.write_bytecode(stream)
    return stream.getvalue()


def open_artifact(function) -> bytes:
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 6"), np.float32)
    return jax.export.export(function)(spec).serialize()


@pytest.mark.parametrize("serialize", [bytecode, open_artifact])
def test_binary_formats(serialize, tmp_path: Path) -> None:
    function = jax.jit(FUNCTIONS["softmax"])
    (path := tmp_path / "model").write_bytes(serialize(function))
    program = tw.load(path)
    for each in program, tw.parse(str(program)):
        assert_close(tw.compile(each)(X), function(X))
