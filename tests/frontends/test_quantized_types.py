"""StableHLO's quantized types, against the spec's formulas in NumPy."""

import numpy as np
import pytest
from passes.checking import nodes_of

import tensorweld as tw
from tensorweld.backends.cpu.compiler import generate, prepare
from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir import ops
from tensorweld.target import host_target

A, B = "!quant.uniform<i8:f32, 0.5:-3>", "!quant.uniform<i8:f32, 2.5e-1:1>"
LEVELS = np.array([[-128, -4, 0], [1, 6, 127]], np.int8)


def run(arguments, body, result, *inputs):
    text = f"func.func @main({arguments}) -> {result} {{\n{body}\nreturn %r : {result}\n}}"
    return tw.compile(tw.parse(text))(*inputs)[0]


def quantize(x, scale, zero, low=-128, high=127):
    return np.round(np.clip(x / scale + zero, low, high))


def test_ties_ranges_and_axes():
    type = "tensor<2x3x!quant.uniform<u8<1:200>:f32:0, {1.0:1, 0.5:4}>>"
    x = np.array([[0.5, 1.5, -9], [0.25, 1e9, np.inf]], np.float32)
    got = run(
        "%x: tensor<2x3xf32>", f"%r = stablehlo.uniform_quantize %x : (tensor<2x3xf32>) -> {type}", type, x
    )
    assert got.dtype == np.uint8 and got.tolist() == [[2, 2, 1], [4, 200, 200]]


def test_dequantizing_does_not_wrap():
    type = "tensor<2x!quant.uniform<i32:f64, 2.0:-5>>"
    body = f"%r = stablehlo.uniform_dequantize %x : ({type}) -> tensor<2xf64>"
    assert run(f"%x: {type}", body, "tensor<2xf64>", np.array([2**31 - 1, 0], np.int32)).tolist() == [
        2**32 + 8,
        10,
    ]


def test_operands_of_different_scales():
    a, b = f"tensor<2x3x{A}>", f"tensor<2x3x{B}>"
    body = f"""%less = stablehlo.compare LT, %x, %y : ({a}, {b}) -> tensor<2x3xi1>
        %sum = stablehlo.add %x, %y : ({a}, {b}) -> {b}
        %most = stablehlo.maximum %x, %y : ({a}, {b}) -> {a}
        %r = stablehlo.select %less, %sum, %most : (tensor<2x3xi1>, {b}, {a}) -> {a}"""
    x, y = (LEVELS + 3.0) / 2, (LEVELS[::-1] - 1.0) / 4
    expected = np.where(x < y, quantize((quantize(x + y, 0.25, 1) - 1) / 4, 0.5, -3), LEVELS)
    np.testing.assert_array_equal(run(f"%x: {a}, %y: {b}", body, a, LEVELS, LEVELS[::-1]), expected)


def test_constants_aliases_loops_and_a_sum_in_a_wider_type():
    text = f"""!q = {A}
    !wide = !quant.uniform<i32:f32, 0.25>
    func.func @main(%x: tensor<2x3x!q>) -> tensor<2x!wide> {{
      %zero = stablehlo.constant() <{{value = dense<-3> : tensor<i8>}}> : () -> tensor<!q>
      %go = stablehlo.constant dense<true> : tensor<i1>
      %y:2 = stablehlo.while(%more = %go, %v = %x) : tensor<i1>, tensor<2x3x!q>
        cond {{ stablehlo.return %more : tensor<i1> }} do {{
          %stop = stablehlo.not %more : tensor<i1>
          %w = stablehlo.subtract %v, %x : tensor<2x3x!q>
          %u = stablehlo.subtract %w, %x : tensor<2x3x!q>
          stablehlo.return %stop, %u : tensor<i1>, tensor<2x3x!q>
        }}
      %r = stablehlo.reduce(%y#1 init: %zero) across dimensions = [1] : (tensor<2x3x!q>, tensor<!q>) -> tensor<2x!wide>
        reducer(%a: tensor<!wide>, %b: tensor<!wide>) {{
          %s = stablehlo.add %a, %b : tensor<!wide>
          stablehlo.return %s : tensor<!wide>
        }}
      return %r : tensor<2x!wide>
    }}"""
    expected = 2 * (quantize(-(LEVELS + 3.0) / 2, 0.5, -3) + 3).sum(1)
    np.testing.assert_array_equal(tw.compile(tw.parse(text))(LEVELS)[0], expected)


@pytest.mark.parametrize("hybrid", [False, True])
def test_products_keep_their_weights_narrow(hybrid):
    random = np.random.default_rng(0)
    x, weights = random.integers(-128, 128, (16, 64), np.int8), random.integers(-128, 128, (64, 96), np.int8)
    scales = 2.0 ** random.integers(-9, -6, 96)
    w = f"tensor<64x96x!quant.uniform<i8:f32:1, {{{', '.join(map(str, scales))}}}>>"
    a, r = (f"tensor<16x{size}x{'f32' if hybrid else A}>" for size in (64, 96))
    text = f"""func.func @main(%x: {a}) -> {r} {{
      %w = "stablehlo.constant"() {{value = dense<{weights.tolist()}> : tensor<64x96xi8>}} : () -> {w}
      %r = stablehlo.dot_general %x, %w, contracting_dims = [1] x [0] : ({a}, {w}) -> {r}
      return %r : {r}
    }}"""
    expected = x @ (weights * scales) if hybrid else quantize((x + 3.0) / 2 @ (weights * scales), 0.5, -3)
    np.testing.assert_array_equal(tw.compile(tw.parse(text))(x.astype("f" if hybrid else "b"))[0], expected)
    graph = import_module(parse_module(text))
    (product,) = nodes_of(prepare(graph, host_target()), ops.Matmul)
    assert bool(product.op.group) != hybrid
    assert sum(x.type.nbytes for x in generate(graph, host_target()).layout.weights) < 1.3 * weights.size


@pytest.mark.parametrize(
    ("element", "message"),
    [
        ("i8:f32, 0.0", "positive and finite"),
        ("i8:f16, 1.0e9", "positive and finite"),
        ("i8:f32, 1.0:128", "zero point outside"),
        ("i8<-129:0>:f32, 1.0", "beyond its storage"),
        ("i8:f32:1, {1.0, 2.0}", "dimension 1"),
        ("i8:f32:0, {1.0, 2.0, 3.0}", "has 3 scales, but needs 2"),
        ("i8:f32:{0:1}, {1.0, 2.0}", "does not support"),
        ("i3:f32, 1.0", "does not support"),
    ],
)
def test_bad_types(element, message):
    type = f"tensor<2x!quant.uniform<{element}>>"
    with pytest.raises(tw.TensorweldError, match=message):
        tw.parse(f"func.func @main(%x: {type}) -> {type} {{ return %x : {type} }}")


@pytest.mark.parametrize(
    ("op", "result", "message"),
    [
        ("convert %x : (tensor<2x{A}>) ->", "f32", "uniform_dequantize"),
        ("reshape %x : (tensor<2x{A}>) ->", "i8", "cannot turn"),
        ("negate %x : (tensor<2x{B}>) ->", B, "but the text declares"),
        ("not %x :", A, "not defined for f32"),
        ("uniform_quantize %x : (tensor<2x{A}>) ->", "!quant.uniform<i8:f16, 1.0>", "expresses f16"),
    ],
)
def test_bad_ops(op, result, message):
    type = f"tensor<2x{result}>"
    with pytest.raises(tw.TensorweldError, match=message):
        run(f"%x: tensor<2x{A}>", f"%r = stablehlo.{op.format(A=A, B=B)} {type}", type, LEVELS[0, :2])
