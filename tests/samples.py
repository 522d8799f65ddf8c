"""Small programs for the tests of the public interface and the command line."""

from pathlib import Path

from tensorweld.formats.source import Parameter, Source, TracedOrigins
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "attention.mlir"


def difference(shape: str = "3x", dtype: str = "f32") -> str:
    """x - y, which shows whether the arguments were swapped."""
    type = f"tensor<{shape}{dtype}>"
    return f"""
func.func @main(%x: {type} loc("x"), %y: {type} loc("y")) -> {type} {{
  %0 = stablehlo.subtract %x, %y : {type}
  return %0 : {type}
}}"""


def identity(type: str, name: str = "x") -> str:
    return f'func.func @main(%x: tensor<{type}> loc("{name}")) -> tensor<{type}> {{\n  return %x : tensor<{type}>\n}}'


def cube(size: int) -> str:
    """x @ x @ x. It needs scratch, and is split across threads when it is large."""
    type = f"tensor<{size}x{size}xf32>"
    return f"""
func.func @main(%x: {type} loc("x")) -> {type} {{
  %0 = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0] : ({type}, {type}) -> {type}
  %1 = stablehlo.dot_general %0, %x, contracting_dims = [1] x [0] : ({type}, {type}) -> {type}
  return %1 : {type}
}}"""


# Shrinks x until it is zero, which a NaN never becomes.
ENDLESS_ON_NAN = """
func.func @main(%x: tensor<f32> loc("x")) -> tensor<f32> {
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %factor = stablehlo.constant dense<-0.25> : tensor<f32>
  %0 = stablehlo.while(%v = %x) : tensor<f32> cond {
    %more = stablehlo.compare NE, %v, %zero : (tensor<f32>, tensor<f32>) -> tensor<i1>
    stablehlo.return %more : tensor<i1>
  } do {
    %next = stablehlo.multiply %v, %factor : tensor<f32>
    stablehlo.return %next : tensor<f32>
  }
  return %0 : tensor<f32>
}"""


class OpenSource(Source):
    """The program `function(builder, x0, x1, ...)`, for int32 arrays of these ranks and of any sizes."""

    def __init__(self, function, *ranks: int) -> None:
        parameters = [Parameter(f"x{at}", DType.I32, (None,) * rank) for at, rank in enumerate(ranks)]
        super().__init__(parameters, TracedOrigins(Builder().finish([])), is_static=False)
        self._function = function

    def graph(self, types=None):
        b = Builder()
        return b.finish([self._function(b, *map(b.parameter, types))])

    def text(self) -> str:
        return self.usual_text()
