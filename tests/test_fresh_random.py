"""`stablehlo.rng` never repeats its numbers."""

import os
import subprocess
import sys

import numpy as np
import pytest

import tensorweld as tw

V, M = "tensor<4xf64>", "tensor<3x4xf64>"
DRAW = f"""
func.func private @draw() -> {V} {{
  %low = stablehlo.constant dense<0.0> : tensor<f64>
  %high = stablehlo.constant dense<1.0> : tensor<f64>
  %shape = stablehlo.constant dense<4> : tensor<1xi64>
  %r = stablehlo.rng %low, %high, %shape, distribution = UNIFORM : (tensor<f64>, tensor<f64>, tensor<1xi64>) -> {V}
  return %r : {V}
}}"""
# Two calls of a function with a loop, a branch and a map, each of which draws.
NESTED = f"""{DRAW}
func.func private @rows() -> {M} {{
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %three = stablehlo.constant dense<3> : tensor<i32>
  %empty = stablehlo.constant dense<0.0> : {M}
  %r:2 = stablehlo.while(%i = %zero, %m = %empty) : tensor<i32>, {M} cond {{
    %more = stablehlo.compare LT, %i, %three : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  }} do {{
    %row = "stablehlo.case"(%i) ({{
      %a = func.call @draw() : () -> {V}
      stablehlo.return %a : {V}
    }}, {{
      %b = func.call @draw() : () -> {V}
      stablehlo.return %b : {V}
    }}) : (tensor<i32>) -> {V}
    %wide = stablehlo.reshape %row : ({V}) -> tensor<1x4xf64>
    %n = stablehlo.dynamic_update_slice %m, %wide, %i, %zero : ({M}, tensor<1x4xf64>, tensor<i32>, tensor<i32>) -> {M}
    %j = stablehlo.add %i, %one : tensor<i32>
    stablehlo.return %j, %n : tensor<i32>, {M}
  }}
  return %r#1 : {M}
}}
func.func @main(%x: {V}) -> ({M}, {M}, {V}) {{
  %a = func.call @rows() : () -> {M}
  %b = func.call @rows() : () -> {M}
  %c = "stablehlo.map"(%x) ({{
  ^bb0(%e: tensor<f64>):
    %v = func.call @draw() : () -> {V}
    %first = stablehlo.slice %v [0:1] : ({V}) -> tensor<1xf64>
    %s = stablehlo.reshape %first : (tensor<1xf64>) -> tensor<f64>
    stablehlo.return %s : tensor<f64>
  }}) {{dimensions = array<i64: 0>}} : ({V}) -> {V}
  return %a, %b, %c : {M}, {M}, {V}
}}"""
NOISE = f"""{DRAW}
func.func @main(%x: {V}) -> {V} {{
  %r = func.call @draw() : () -> {V}
  %y = stablehlo.add %x, %r : {V}
  return %y : {V}
}}"""
X = np.zeros(4)


def assert_all_new(*results):
    numbers = np.concatenate([np.ravel(array) for each in results for array in each])
    assert len(np.unique(numbers)) == len(numbers)
    assert np.all((numbers > 0) & (numbers < 1))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_each_call_step_branch_and_call_site_draws_its_own(backend):
    run = tw.compile(tw.parse(NESTED), backend)
    assert_all_new(run(X), run(X))


def test_a_loop_tests_new_numbers_at_each_step():
    text = """func.func @main() -> tensor<i32> {
      %zero = stablehlo.constant dense<0> : tensor<i32>
      %one = stablehlo.constant dense<1> : tensor<i32>
      %four = stablehlo.constant dense<4> : tensor<i32>
      %shape = stablehlo.constant dense<> : tensor<0xi64>
      %steps = stablehlo.while(%i = %zero) : tensor<i32> cond {
        %die = stablehlo.rng %zero, %four, %shape, distribution = UNIFORM : (tensor<i32>, tensor<i32>, tensor<0xi64>) -> tensor<i32>
        %again = stablehlo.compare NE, %die, %zero : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %again : tensor<i1>
      } do {
        %j = stablehlo.add %i, %one : tensor<i32>
        stablehlo.return %j : tensor<i32>
      }
      return %steps : tensor<i32>
    }"""
    run = tw.compile(tw.parse(text))
    assert abs(np.mean([run()[0] for _ in range(5000)]) - 3) < 0.5  # Ten standard errors.


def test_text_files_and_open_dimensions_keep_drawing(tmp_path):
    program = tw.parse(NOISE)
    program.save(tmp_path / "noise.tw")
    opened = NOISE.replace(f"@main(%x: {V})", "@main(%x: tensor<?xf64>)").replace(
        f"%x, %r : {V}", f"%x, %r : (tensor<?xf64>, {V}) -> {V}"
    )
    for each in tw.parse(str(program)), tw.load(tmp_path / "noise.tw"), tw.parse(opened):
        run = tw.compile(each, "reference")
        assert_all_new(run(X), run(X))


def test_the_seed_is_no_argument_of_the_users(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path))
    run = tw.compile(tw.parse(NOISE), donate=[0], autotune=0.01)
    assert_all_new(run(x := X.copy()), [x.copy() / 2], run(X.copy()))
    assert x.all()
    with pytest.raises(tw.TensorweldError, match="takes 1 argument, but got 2"):
        run(X, X)
    assert "k0" in run.explain(X.copy()).details()


def test_processes_that_share_a_cache_and_forks_differ(tmp_path):
    script = """if True:
        import os, sys, numpy as np, tensorweld as tw
        run = tw.compile(tw.parse(sys.argv[1]))
        child = os.fork()
        os.write(1, run(np.zeros(4))[0].tobytes())
        child and os.waitpid(child, 0)"""
    command, environment = (
        [sys.executable, "-c", script, NOISE],
        os.environ | {"TENSORWELD_CACHE": str(tmp_path)},
    )
    drawn = [np.frombuffer(subprocess.check_output(command, env=environment)) for _ in range(2)]
    assert np.size(drawn) == 16
    assert_all_new(drawn)


def test_a_quantized_program_keeps_drawing_and_is_compared_on_the_same_numbers():
    jax = pytest.importorskip("jax")
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(shape, np.float32) for shape in ((8, 64), (64, 64)))
    noisy = jax.jit(lambda x: (x + jax.lax.rng_uniform(0.0, 1.0, x.shape)) @ w)
    small = tw.quantize(tw.parse(noisy.lower(x).as_text()), [(x,)], max_error=0.05)
    assert "xi8>" in str(small)
    run = tw.compile(small)
    assert np.std(run(x)[0] - run(x)[0]) > 1


def test_where_numbers_cannot_be_new_it_is_refused(tmp_path):
    with pytest.raises(tw.TensorweldError, match="ahead of time has no state"):
        tw.build(tw.parse(NOISE), tmp_path)
    with pytest.raises(tw.TensorweldError, match="body of a reduction, scatter or sort draws"):
        tw.parse(f"""{DRAW}
        func.func @main(%x: {V}, %zero: tensor<f64>) -> tensor<f64> {{
          %y = "stablehlo.reduce"(%x, %zero) ({{
          ^bb0(%a: tensor<f64>, %b: tensor<f64>):
            %r = func.call @draw() : () -> {V}
            stablehlo.return %a : tensor<f64>
          }}) {{dimensions = array<i64: 0>}} : ({V}, tensor<f64>) -> tensor<f64>
          return %y : tensor<f64>
        }}""")


def test_verify_draws_the_same_numbers_twice(tmp_path):
    (path := tmp_path / "noise.mlir").write_text(NOISE)
    assert "1 of 1 results agree" in subprocess.check_output(
        [sys.executable, "-m", "tensorweld", "verify", path], text=True
    )
