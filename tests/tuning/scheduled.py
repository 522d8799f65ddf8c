"""Programs whose schedules leave a choice, and a way to see what was chosen."""

from pathlib import Path

import numpy as np

import tensorweld as tw


def softmax(rows: object = 512, columns: int = 256) -> str:
    """Without the shift by the maximum. `%0` has two readers, and `%1` is a reduction."""
    whole, column = f"tensor<{rows}x{columns}xf32>", f"tensor<{rows}xf32>"
    return f"""func.func @main(%x: {whole} loc("x")) -> {column} {{
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %0 = stablehlo.exponential %x : {whole} loc("jit(f)/weights/exp")
  %1 = stablehlo.reduce(%0 init: %zero) applies stablehlo.add across dimensions = [1] : ({whole}, tensor<f32>) -> {column} loc("jit(f)/total/reduce_sum")
  %2 = stablehlo.multiply %0, %x : {whole} loc("jit(f)/weighted/mul")
  %3 = stablehlo.negate %2 : {whole} loc("jit(f)/weighted/neg")
  %4 = stablehlo.reduce(%3 init: %zero) applies stablehlo.add across dimensions = [1] : ({whole}, tensor<f32>) -> {column}
  %unused = stablehlo.tanh %x : {whole}
  %5 = stablehlo.divide %4, %1 : {column}
  return %5 : {column}
}}"""


def inputs(rows: int = 512, columns: int = 256) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32)


def check_softmax(executable: tw.Executable, x: np.ndarray) -> None:
    expected = -(np.exp(x) * x).sum(axis=1) / np.exp(x).sum(axis=1)
    np.testing.assert_allclose(executable(x)[0], expected, rtol=1e-4)


def placements(folder: Path) -> dict[int, str]:
    """From a dump: the placement of each stored value, by its line in the text."""
    (plan,) = folder.glob("*-plan.txt")
    found, placement = {}, ""
    for words in map(str.split, plan.read_text().splitlines()):
        if words[0] in ("stage", "materialise"):
            placement = words[0]
        elif words[:2] == ["//", "from"]:
            found[int(words[-1].split(":")[-2])] = placement
    return found


# Doubles x while its counter is below n. Both regions have a %1.
LOOP = """func.func @main(%x: tensor<64x64xf32> loc("x"), %n: tensor<i32> loc("n")) -> tensor<64x64xf32> {
  %zero = stablehlo.constant dense<0> : tensor<i32>
  %one = stablehlo.constant dense<1> : tensor<i32>
  %0:2 = stablehlo.while(%i = %zero, %v = %x) : tensor<i32>, tensor<64x64xf32> cond {
    %1 = stablehlo.compare LT, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
    stablehlo.return %1 : tensor<i1>
  } do {
    %1 = stablehlo.add %i, %one : tensor<i32>
    %2 = func.call @double(%v) : (tensor<64x64xf32>) -> tensor<64x64xf32>
    stablehlo.return %1, %2 : tensor<i32>, tensor<64x64xf32>
  }
  return %0#1 : tensor<64x64xf32>
}
func.func private @double(%v: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %0 = stablehlo.abs %v : tensor<64x64xf32>
  %1 = stablehlo.add %0, %v : tensor<64x64xf32>
  return %1 : tensor<64x64xf32>
}"""
