"""Programs that come from the cache behave as those that were just compiled."""

import gc
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.driver import cache, store
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor

TEXT = """func.func @main(%x: tensor<3xf32> loc("x")) -> tensor<3xf32> {
  %c = stablehlo.constant dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
  %dead = stablehlo.negate %x : tensor<3xf32>
  %0 = stablehlo.multiply %x, %c : tensor<3xf32>
  %1 = stablehlo.add %0, %x : tensor<3xf32>
  return %1 : tensor<3xf32>
}"""
X = np.ones(3, np.float32)
WEIGHTS = np.random.default_rng(0).integers(-4, 5, (2, 192, 192)).astype(np.float32)


def run(text=TEXT, **options):
    return tw.compile(tw.parse(text), **options)(x=X.copy())[0].tolist()


def with_weights(rows, body):
    shape = f"tensor<{rows}x192xf32>"
    constants = "".join(
        f'%w{at} = stablehlo.constant dense<"0x{w.tobytes().hex()}"> : tensor<192x192xf32>\n'
        for at, w in enumerate(WEIGHTS)
    )
    return f"func.func @main(%x: {shape}) -> {shape} {{\n{constants}{body}\nreturn %y : {shape}\n}}"


def layers(rows):
    """Its weights are packed, so the compiler derives them."""
    types = f"(tensor<{rows}x192xf32>, tensor<192x192xf32>) -> tensor<{rows}x192xf32>"
    dot = "{} = stablehlo.dot_general {}, contracting_dims = [1] x [0] : " + types + "\n"
    text = with_weights(rows, dot.format("%h", "%x, %w0") + dot.format("%y", "%h, %w1"))
    executable, x = tw.compile(tw.parse(text)), WEIGHTS[0, :rows]
    np.testing.assert_array_equal(executable(x)[0], x @ WEIGHTS[0] @ WEIGHTS[1])
    return executable


def large_files(root):
    return [path for path in root.glob("programs/*.tw") if path.stat().st_size >= WEIGHTS[0].nbytes]


def test_a_program_is_compiled_once(builds):
    assert run() == run() == run("// The same graph.\n" + TEXT) == [2, 3, 4]
    assert len(builds) == 1
    assert run(TEXT.replace("3.0]", "5.0]")) == [2, 3, 6] and len(builds) == 2


def test_a_remembered_text_is_still_a_whole_program(tmp_path, builds):
    path = tmp_path / "program.mlir"
    path.write_text(TEXT)
    first, second = tw.load(path), tw.load(path)
    path.write_text(TEXT.replace("add", "subtract"))
    assert (str(first), repr(first)) == (str(second), repr(second))
    assert tw.compile(second, "reference")(X)[0].tolist() == tw.compile(second)(X)[0].tolist() == [2, 3, 4]
    assert tw.compile(tw.load(path))(X)[0].tolist() == [0, 1, 2]


def test_a_bad_text_is_refused_each_time():
    for _ in range(2):
        with pytest.raises(tw.TensorweldError, match="%nothing is not defined"):
            tw.parse(TEXT.replace("%0, %x", "%0, %nothing"))


def test_each_shape_of_an_open_program_is_kept(builds):
    text = "func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {\n%0 = stablehlo.negate %x : tensor<?xf32>\nreturn %0 : tensor<?xf32>\n}"
    for size in 2, 3, 2, 3:
        assert tw.compile(tw.parse(text))(X[:size])[0].tolist() == [-1] * size
    assert len(builds) == 2


def test_donation_is_part_of_the_key(builds):
    for donate in (), (0,), (), (0,):
        x = X.copy()
        (y,) = tw.compile(tw.parse(TEXT), donate=donate)(x)
        assert y.tolist() == [2, 3, 4] and (y is x) == bool(donate)
    assert len(builds) == 2


def test_a_broken_pin_warns_each_time(builds):
    run()
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="cannot stage '%dead'"):
            assert run(pins={"%dead": "stage"}) == [2, 3, 4]
    assert len(builds) == 2


def test_dump_and_explain_work_on_a_cached_program(tmp_path):
    run()
    run(dump=tmp_path / "dump")
    assert list((tmp_path / "dump").glob("*-llvm.ll"))
    assert "%1" in str(tw.compile(tw.parse(TEXT)).explain(X))


def test_a_failure_has_the_text_of_the_live_graph(builds):
    for problem in "the first text", "the second text":
        b = Builder()
        x = b.parameter(TensorType(DType.F32, (3,)))
        b.require((Tensor(b, x) > 0).value, ops.Failure(ops.Fault.INDEX, problem))
        executable = tw.compile(tw.Program(GraphSource(b.finish([x]), ["x"])))
        with pytest.raises(IndexError, match=problem):
            executable(-X)
    assert len(builds) == 1


@pytest.mark.filterwarnings("error")
def test_damage_costs_one_compilation(root, builds):
    run()
    for path in root.glob("programs/*.tw"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert run() == run() == [2, 3, 4] and len(builds) == 2


@pytest.mark.filterwarnings("error")
def test_a_cache_that_cannot_be_made_is_passed_by(root):
    root.write_text("a file")
    assert run() == [2, 3, 4] and root.read_text() == "a file"


def test_nothing_is_kept_once_the_compiler_has_been_edited(builds, monkeypatch):
    monkeypatch.setattr("tensorweld.driver.cache.is_unchanged", lambda: False)
    assert run() == run() and len(builds) == 2


def test_a_programs_own_weights_are_not_stored(root, builds):
    body = "%h = stablehlo.multiply %x, %w0 : tensor<192x192xf32>\n%y = stablehlo.add %h, %w1 : tensor<192x192xf32>"
    for _ in range(2):
        (y,) = tw.compile(tw.parse(with_weights(192, body)))(WEIGHTS[1])
        np.testing.assert_array_equal(y, WEIGHTS[1] * WEIGHTS[0] + WEIGHTS[1])
    assert len(builds) == 1 and not large_files(root)


def test_derived_weights_are_shared_on_disk_and_in_memory(root, builds, monkeypatch):
    layers(48), layers(96)
    gc.collect()
    reads, read = [], cache._InFile.array.fget
    monkeypatch.setattr(cache._InFile, "array", property(lambda weight: reads.append(1) or read(weight)))
    both = layers(48), layers(96)
    assert len(builds) == len(large_files(root)) == len(reads) == len(both)


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 1000)])
def test_lost_weights_cost_one_compilation(root, builds, harm):
    layers(48)
    for path in large_files(root):
        harm(path)
    for _ in range(2):
        gc.collect()
        layers(48)
    assert len(builds) == len(large_files(root)) == 2


def test_a_program_too_large_for_the_bound_leaves_no_weights(root, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE_BYTES", str(3 * WEIGHTS.nbytes))
    layers(48)
    assert not large_files(root)


SCRIPT = """
import sys, numpy as np, tensorweld as tw
from tensorweld.runtime.native import linking
if sys.argv[1] == "warm":
    linking.emit_object = None
T = "tensor<256x256xf32>"
text = f'''func.func @main(%x: {T}) -> {T} {{
  %y = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : ({T}, {T}) -> {T}
  return %y : {T} }}'''
x = 2 * np.eye(256, dtype=np.float32)
assert np.array_equal(tw.compile(tw.parse(text), threads=2)(x)[0], 2 * x)
print(*sys.modules)
"""


def test_other_processes_share_the_cache_until_the_compiler_is_edited(tmp_path):
    package = shutil.copytree(store.PACKAGE, tmp_path / "site" / "tensorweld")

    def start(word):
        environment = {**os.environ, "PYTHONPATH": str(package.parent)}
        return subprocess.Popen(
            [sys.executable, "-c", SCRIPT, word], env=environment, stdout=subprocess.PIPE, text=True
        )

    def modules(process):
        output, _ = process.communicate(timeout=300)
        assert process.returncode == 0
        return set(output.split())

    late = {
        f"tensorweld.{x}"
        for x in ("formats.stablehlo", "passes.pipeline", "schedule.plan", "codegen", "ir.ops")
    }
    racing = [modules(each) for each in [start("cold"), start("cold")]]
    assert late <= racing[0] | racing[1] and "ml_dtypes" not in racing[0] | racing[1]
    assert modules(start("warm")).isdisjoint(late)
    with (package / "codegen" / "__init__.py").open("a") as file:
        file.write("# Edited.\n")
    assert late <= modules(start("cold"))
