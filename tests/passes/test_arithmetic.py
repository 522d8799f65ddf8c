import pytest
from passes.checking import checked, formula, program
from reference.values import special_values

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.passes.simplify import simplify


@pytest.mark.parametrize(
    ("op", "dtype", "constant", "expected"),
    [
        ("add", "f32", "-0.0", "a"),
        ("add", "f32", "0.0", "add(a, 0.0)"),
        ("add", "i32", "0", "a"),
        ("subtract", "f32", "0.0", "a"),
        ("subtract", "f32", "-0.0", "subtract(a, -0.0)"),
        ("multiply", "bf16", "1.0", "a"),
        ("multiply", "complex<f32>", "(1.0, 0.0)", "multiply(a, (1+0j))"),
        ("multiply", "i8", "0", "0"),
        ("multiply", "f32", "0.0", "multiply(a, 0.0)"),
        ("divide", "f64", "1.0", "a"),
        ("divide", "f32", "-8.0", "multiply(a, -0.125)"),
        ("divide", "f32", "3.0", "divide(a, 3.0)"),
        ("divide", "f16", "0x0001", "divide(a, 6e-08)"),
        ("divide", "i32", "8", "divide(a, 8)"),
        ("remainder", "i32", "1", "0"),
        ("remainder", "f32", "1.0", "remainder(a, 1.0)"),
        ("maximum", "f32", "0xFF800000", "a"),
        ("maximum", "f32", "0x7F800000", "maximum(a, inf)"),
        ("maximum", "i8", "127", "127"),
        ("and", "i1", "true", "a"),
        ("or", "i1", "true", "True"),
        ("shift_left", "i32", "0", "a"),
        ("shift_right_logical", "i32", "32", "0"),
        ("shift_right_arithmetic", "i32", "32", "shift_right_arithmetic(a, 32)"),
        ("power", "f32", "0.0", "1.0"),
        ("power", "f32", "1.0", "a"),
        ("power", "f32", "2.0", "multiply(a, a)"),
        ("power", "f32", "-1.0", "divide(1.0, a)"),
        ("power", "i32", "-1", "power(a, -1)"),
        ("power", "f32", "3.0", "power(a, 3.0)"),
        ("power", "f32", "0.5", "power(a, 0.5)"),
    ],
)
def test_with_a_constant(op: str, dtype: str, constant: str, expected: str) -> None:
    t = f"<32x{dtype}>"
    graph = program(f"%a: {t}", f"%c = .constant dense<{constant}> : {t}\n %r = .{op} %a, %c : {t}", t)
    assert formula(checked(simplify, graph)) == expected


@pytest.mark.parametrize(
    ("dtype", "body", "expected"),
    [
        ("i32", "%r = .subtract %a, %a : T", "0"),
        ("f32", "%r = .subtract %a, %a : T", "subtract(a, a)"),
        ("f32", "%r = .minimum %a, %a : T", "a"),
        ("f32", "%n = .negate %a : T\n %r = .negate %n : T", "a"),
        ("i32", "%n = .not %a : T\n %r = .negate %n : T", "negate(not(a))"),
        ("f32", "%e = .exponential %a : T\n %r = .log %e : T", "log(exponential(a))"),
        ("i8", "%c = .constant dense<100> : T\n %s = .add %c, %a : T\n %r = .add %s, %c : T", "add(a, -56)"),
        (
            "f32",
            "%c = .constant dense<3.0> : T\n %s = .add %c, %a : T\n %r = .add %s, %c : T",
            "add(add(a, 3.0), 3.0)",
        ),
        ("i32", "%p = .compare LE, %a, %a : (T, T) -> <32xi1>\n %r = .select %p, %a, %b : <32xi1>, T", "a"),
        (
            "f32",
            "%p = .compare LE, %a, %a : (T, T) -> <32xi1>\n %r = .select %p, %a, %b : <32xi1>, T",
            "select(compare(a, a), a, b)",
        ),
        ("f32", "%z = .complex %a, %b : <32xcomplex<f32>>\n %r = .imag %z : (<32xcomplex<f32>>) -> T", "b"),
    ],
)
def test_identities(dtype: str, body: str, expected: str) -> None:
    t = f"<32x{dtype}>"
    assert formula(checked(simplify, program(f"%a: {t}, %b: {t}", body.replace("T", t), t))) == expected


@pytest.mark.parametrize(
    ("types", "expected"),
    [
        ("bf16 f32 bf16", "a"),
        ("f32 bf16 f32", "convert(convert(a))"),
        ("bf16 f16 f32", "convert(convert(a))"),
        ("i8 i32 f32", "convert(a)"),
        ("i8 ui32 i64", "convert(convert(a))"),
        ("i16 f32 i32", "convert(a)"),
        ("i16 f32 i8", "convert(convert(a))"),
        ("i32 f32 i32", "convert(convert(a))"),
    ],
)
def test_conversion_chains(types: str, expected: str) -> None:
    first, middle, last = (f"<32x{name}>" for name in types.split())
    body = f"%m = .convert %a : ({first}) -> {middle}\n %r = .convert %m : ({middle}) -> {last}"
    assert formula(checked(simplify, program(f"%a: {first}", body, last))) == expected


@pytest.mark.parametrize("source", DType, ids=str)
def test_every_chain_of_two_conversions_keeps_its_bits(source: DType) -> None:
    b, values = Builder(), special_values(source)
    x = b.parameter(TensorType.of(values))
    middles = [b.add(ops.Convert(dtype), x) for dtype in DType]
    graph = b.finish([b.add(ops.Convert(dtype), middle) for middle in middles for dtype in DType])
    assert len(checked(simplify, graph, [values]).nodes) < len(graph.nodes)


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_every_function_with_every_special_constant_keeps_its_bits(dtype: DType) -> None:
    b, values = Builder(), special_values(dtype)
    x = b.parameter(TensorType.of(values))
    others = [x, *(b.full(number, dtype, x.shape) for number in (*values, values.dtype.type(2)))]
    fns = [fn for fn in Fn if fn.arity == 2 and dtype.kind in fn.kinds and fn is not Fn.COMPLEX]
    graph = b.finish([b.apply(fn, *pair) for fn in fns for y in others for pair in ((x, y), (y, x))])
    assert len(checked(simplify, graph, [values]).nodes) < len(graph.nodes)
