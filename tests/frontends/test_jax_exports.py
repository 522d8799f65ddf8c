"""What JAX emits, as text, bytecode and artifacts, gives the results that JAX gives."""

import importlib.util
import io
from pathlib import Path

import jax
import numpy as np
import pytest
from frontends.exports import FUNCTIONS, X, assert_close, elementwise, exported, lowered
from frontends.programs import run

from tensorweld.errors import ArgumentError, ParseError, UnsupportedError
from tensorweld.formats.stablehlo import import_module, parse_module, read_module
from tensorweld.ir.types import TensorType
from tensorweld.reference.evaluate import evaluate


def run_file(path: Path, data: bytes) -> tuple[np.ndarray, ...]:
    path.write_bytes(data)
    return evaluate(import_module(read_module(path), [TensorType.of(X)]), [X])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_pretty_and_generic_text(function) -> None:
    module = jax.jit(function).lower(X).compiler_ir()
    expected = jax.jit(function)(X)
    assert_close(run(lowered(function, debug_info=True), X), expected)
    assert_close(run(module.operation.get_asm(print_generic_op_form=True), X), expected)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_open_dimensions(function) -> None:
    text = exported(function, platforms=("cpu", "tpu")).mlir_module()
    for x in X, X[:3, :5].copy():
        assert_close(run(text, x), jax.jit(function)(x))


def test_an_export_keeps_the_names_of_its_arguments_and_hides_the_platform() -> None:
    (parameter,) = parse_module(exported(elementwise, platforms=("cpu", "tpu")).mlir_module()).parameters
    assert (parameter.name, parameter.shape) == ("x", (None, None))


def test_a_failed_shape_assertion_gives_its_message() -> None:
    with pytest.raises(ArgumentError, match=r"constraint columns >= 4.* found -1"):
        run(exported(elementwise).mlir_module(), X[:, :3].copy())


def test_collectives_on_one_device() -> None:
    def sharded(x):
        return (jax.lax.psum(x, "i") + jax.lax.all_gather(x, "i", tiled=True) + jax.lax.axis_index("i"),)

    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.P("i")
    function = jax.shard_map(sharded, mesh=mesh, in_specs=spec, out_specs=spec)
    assert_close(run(lowered(function), X), [2 * X])


def test_an_artifact_runs_its_cpu_branch(tmp_path: Path) -> None:
    def function(x):
        return jax.lax.platform_dependent(
            x, cpu=lambda x: x + 1, default=lambda x: jax.numpy.linalg.qr(x[:2, :2])[0].sum() + x
        )

    blob = exported(function, platforms=("cuda", "cpu")).serialize()
    assert_close(run_file(tmp_path / "model.bin", blob), [X + 1])


def test_bytecode(tmp_path: Path) -> None:
    plain = io.BytesIO()
    jax.jit(elementwise).lower(X).compiler_ir().operation.write_bytecode(plain)
    for data in plain.getvalue(), exported(elementwise).mlir_module_serialized:
        assert_close(run_file(tmp_path / "model.mlirbc", data), elementwise(X))


def test_text_in_utf16(tmp_path: Path) -> None:
    assert_close(run_file(tmp_path / "model.mlir", lowered(elementwise).encode("utf-16")), elementwise(X))


def test_files_that_cannot_be_read(tmp_path: Path) -> None:
    with pytest.raises(ArgumentError, match="No such file"):
        read_module(tmp_path / "missing.mlir")
    with pytest.raises(ParseError, match="jaxlib cannot read the bytecode"):
        run_file(tmp_path / "cut.mlirbc", exported(elementwise).mlir_module_serialized[:200])
    with pytest.raises(ParseError, match="is not StableHLO text"):
        run_file(tmp_path / "zeros.bin", bytes(100))


def test_bytecode_without_jaxlib_says_what_to_install(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match="pip install jaxlib"):
        run_file(tmp_path / "model.mlirbc", b"ML\xefR")
