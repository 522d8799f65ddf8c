"""The forms that text may take, and the error for each way that it can be wrong."""

import numpy as np
import pytest
from frontends.programs import f32, graph_of, main, run

from tensorweld.errors import LimitError, ParseError, ShapeError, UnsupportedError
from tensorweld.formats.limits import MAX_NESTING, MAX_RANK
from tensorweld.formats.source import Parameter
from tensorweld.formats.stablehlo import module_source, parse_module
from tensorweld.ir import ops
from tensorweld.ir.types import DType

V2 = "tensor<2xf32>"
NEGATE = main(f"%x: {V2}", f"%r = stablehlo.negate %x : {V2}", V2)


def constant(literal: str, type: str, trailer: str = "") -> str:
    return main("", f"%r = stablehlo.constant {literal} : {type}", type) + trailer


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + NEGATE,
        NEGATE.replace("\n", "\r\n"),
        NEGATE.replace("\n", " "),
        NEGATE.replace("\n", ' // a "comment { %x\n'),
        NEGATE.replace(V2, "tensor< 2 x f32 >"),
        f"!t = {V2}\n" + NEGATE.replace(V2, "!t"),
        NEGATE.replace("stablehlo", "mhlo"),
        NEGATE.replace("@main", '@"the only one"'),
        f'module @m attributes {{a.b = "c\\"}}", unit, d = #e.f<(g) -> [h]>}} {{ {NEGATE} }}',
        f""""builtin.module"() ({{
          "func.func"() <{{function_type = ({V2}) -> {V2}, sym_name = "main"}}> ({{
          ^bb0(%x: {V2}):
            %r = "stablehlo.negate"(%x) : ({V2}) -> {V2}
            "func.return"(%r#0) : ({V2}) -> ()
          }}) : () -> ()
        }}) : () -> ()""",
    ],
)
def test_spellings_of_one_program(text: str) -> None:
    assert run(text, f32(1, -2))[0].tolist() == [-1, 2]


@pytest.mark.parametrize(
    ("literal", "type", "expected"),
    [
        ("[[1, 2], // a > b\n [3, 0x10]]", "2x2xi32", [[1, 2], [3, 16]]),
        ("[255, -128]", "2xi8", [-1, -128]),
        ("[-8, 7]", "2xi4", [-8, 7]),
        ('"0xF807"', "2xi4", [-8, 7]),
        ("18446744073709551615", "ui64", 2**64 - 1),
        ("[true, false, 1]", "3xi1", [True, False, True]),
        ('"0x010001"', "3xi1", [True, False, True]),
        ('"0x05"', "3xi1", [True, False, True]),
        ('"0xFF"', "9xi1", [True] * 9),
        ("[1.5e+00, 0xFF80]", "2xbf16", [1.5, -np.inf]),
        ('"0x0000803F00000040"', "2xf32", [1, 2]),
        ('"0x0000803F"', "2xf32", [1, 1]),
        ("[(1.0, 0x7F800000), (3.0,-4.0)]", "2xcomplex<f32>", [complex(1, np.inf), 3 - 4j]),
        ("(1.0, 2.0)", "2xcomplex<f64>", [1 + 2j, 1 + 2j]),
        ("", "0x3xf32", []),
        ("[[], []]", "2x0xf32", [[], []]),
    ],
)
def test_literals(literal: str, type: str, expected: object) -> None:
    assert run(constant(f"dense<{literal}>", f"tensor<{type}>"))[0].tolist() == expected


def test_a_list_longer_than_one_chunk() -> None:
    numbers = list(range(300_000))
    assert run(constant(f"dense<{numbers}>", "tensor<300000xi32>"))[0].tolist() == numbers


def test_a_resource_is_read_from_the_end_of_the_file() -> None:
    trailer = '{-#\n dialect_resources: {\n builtin: {\n w: "0x040000000000803F00000040"\n }\n }\n#-}'
    assert run(constant("dense_resource<w>", V2, trailer))[0].tolist() == [1, 2]


def test_a_repeated_value_is_never_expanded() -> None:
    scalar, broadcast = graph_of(constant("dense<1.0>", "tensor<1000000x1000000xf32>")).nodes
    assert scalar.results[0].shape == ()
    assert isinstance(broadcast.op, ops.Broadcast)


@pytest.mark.parametrize(
    "literal",
    ["dense_resource<__elided__>", "dense_resource<lost>", "dense<...>", 'opaque<"_", "0xDEADBEEF">'],
)
def test_an_elided_constant_is_refused(literal: str) -> None:
    with pytest.raises(UnsupportedError, match=r"2:25: this constant was elided"):
        parse_module(constant(literal, V2))


@pytest.mark.parametrize(
    ("literal", "type", "problem"),
    [
        ("[1.0]", "2xf32", "do not have the shape"),
        ("[[1, 2, 3], [4]]", "2x2xi32", "do not have the shape"),
        ("[1.0]", "1000000x1000000xf32", "do not have the shape"),
        ("[1.0 2.0, 3.0]", "2xf32", "'1.0 2.0' is not a value of f32"),
        ("", "2xf32", "do not have the shape"),
        ("1.5", "i32", "'1.5' is not a value of i32"),
        ("256", "i8", "'256' is not a value of i8"),
        ("-1", "ui8", "'-1' is not a value of ui8"),
        ("0x10000", "f16", "is not a value of f16"),
        ('"0x000080"', "f32", "takes 4 bytes, but this constant has 3"),
        ('"0xZZ"', "i8", "hexadecimal"),
        ("1.0", "?xf32", "cannot have open dimensions"),
    ],
)
def test_malformed_literals(literal: str, type: str, problem: str) -> None:
    with pytest.raises(ParseError, match=problem):
        parse_module(constant(f"dense<{literal}>", f"tensor<{type}>"))


def test_an_error_has_a_line_a_column_and_a_caret() -> None:
    with pytest.raises(ParseError) as caught:
        parse_module(NEGATE.replace("negate %x", "negate %y"), "model.mlir")
    assert str(caught.value).splitlines() == [
        "model.mlir:2:23: %y is not defined",
        "    %r = stablehlo.negate %y : tensor<2xf32>",
        "                          ^",
    ]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "has no function"),
        ("HloModule m", "expected an operation, found 'HloModule'"),
        (NEGATE.replace("%r =", "%x ="), "%x is defined twice"),
        (NEGATE.replace("%r =", "%r:2 ="), "2 results are named, but 1 have types"),
        (NEGATE.replace("%r =", "%r:999999999 ="), "cannot stand for 999999999 results"),
        (NEGATE + NEGATE, "@main is defined twice"),
        (NEGATE.replace("main", "f") + NEGATE.replace("main", "g"), "none is called @main"),
        (NEGATE.replace("%x :", '%x {a = "b} :'), "never closed"),
    ],
)
def test_malformed_programs(text: str, problem: str) -> None:
    with pytest.raises(ParseError, match=problem):
        parse_module(text)


def test_truncated_text_says_so() -> None:
    with pytest.raises(
        ParseError, match=r"(?s)3:26: expected an operation or '}', but the text ends.*in full"
    ):
        parse_module(NEGATE[:-2])


def test_a_declared_type_is_checked() -> None:
    text = main(f"%x: {V2}", f"%r = stablehlo.abs %x : ({V2}) -> tensor<3xf32>", "tensor<3xf32>")
    with pytest.raises(ShapeError, match=r"2:1: stablehlo.abs gives tensor<2xf32>, but .* tensor<3xf32>"):
        graph_of(text)


def test_all_that_is_unsupported_is_reported_at_once() -> None:
    body = f"""%a = stablehlo.custom_call @mine(%x) : ({V2}) -> {V2} loc(#call)
        %b = tosa.clamp %a {{max = 1.0 : f32}} : ({V2}) -> {V2}
        %c = stablehlo.convert %b : ({V2}) -> tensor<2xf6E2M3FN>
        %r = stablehlo.custom_call @mine(%x) : ({V2}) -> {V2}"""
    locs = '#file = loc("net.py":14:2 to :9)\n#call = loc("f"(callsite(#file at #call)))'
    with pytest.raises(UnsupportedError) as caught:
        parse_module(main(f"%x: {V2}", body, V2) + locs)
    assert caught.value.problem.splitlines()[1:] == [
        "  stablehlo.custom_call @mine: lines 2 (from net.py:14), 5",
        "  tosa.clamp: line 3",
        "  the type tensor<2xf6E2M3FN>: line 4",
    ]


def test_parameters_are_flattened_and_named() -> None:
    arguments = f"""%x: {V2} loc("input"), %t: !stablehlo.token, %p: tuple<tensor<?xi8>, tensor<i1>> loc(#p),
        %y: {V2} loc("a.py":1:2), %z: {V2} {{tf._user_specified_name = "input"}}"""
    text = '#p = loc("pair")\n' + main(arguments, f"%r = stablehlo.abs %x : {V2}", V2)
    module = parse_module(text)
    assert [parameter.name for parameter in module.parameters] == [
        "input",
        "pair.0",
        "pair.1",
        "arg3",
        "arg4",
    ]
    assert module.parameters[1] == Parameter("pair.0", DType.I8, (None,))
    assert not module.is_static
    assert module_source(module).text() == text


def test_each_node_has_the_place_of_its_op() -> None:
    (node,) = graph_of("\n\n" + NEGATE.replace("%r =", "  %r =")).nodes
    assert (node.where.line, node.where.column) == (4, 3)
    assert "stablehlo.negate" in node.where.text


def nested_cases(depth: int) -> str:
    opening = "".join(f'%r{level or ""} = "stablehlo.case"(%i) ({{\n' for level in range(depth))
    closing = "".join(
        "stablehlo.return %i : tensor<i32>\n}) : (tensor<i32>) -> tensor<i32>\n" for _ in range(depth)
    )
    return main("%i: tensor<i32>", opening + closing, "tensor<i32>")


def call_chain(depth: int, calls: int = 1) -> str:
    """Each function calls the next `calls` times. @main calls them all, the deepest first."""
    signature = f"({V2}) -> {V2}"
    functions = [NEGATE.replace("@main", f"@f{depth}")]
    for level in range(depth):
        body = "\n".join(f"%r{index or ''} = call @f{level + 1}(%x) : {signature}" for index in range(calls))
        functions.append(main(f"%x: {V2}", body, V2).replace("@main", f"@f{level}"))
    body = "\n".join(f"%r{level or ''} = call @f{level}(%x) : {signature}" for level in range(depth, -1, -1))
    return "".join(functions) + main(f"%x: {V2}", body, V2)


def test_nesting_up_to_the_limit_is_accepted() -> None:
    assert len(list(graph_of(nested_cases(MAX_NESTING - 2)).walk())) == MAX_NESTING - 1


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (nested_cases(2000), "nests more than"),
        (call_chain(2 * MAX_NESTING), "nests more than"),
        (NEGATE.replace("%x :", f"%x {{a = {'[' * 5000}}} :"), "nests more than"),
        (NEGATE.replace(V2, "tuple<" * 5000), "nests more than"),
        (call_chain(60, calls=2), "with its calls expanded"),
        (NEGATE.replace("2x", "1x" * (MAX_RANK + 1)), f"rank {MAX_RANK + 1}"),
        (NEGATE.replace("2x", "99999999999x" * 2), "bytes"),
    ],
    ids=["regions", "calls", "attributes", "types", "expansion", "rank", "bytes"],
)
def test_limits(text: str, problem: str) -> None:
    with pytest.raises(LimitError, match=problem):
        graph_of(text)


def test_a_long_program_needs_no_deep_stack() -> None:
    body = "\n".join(f"%v{index + 1} = stablehlo.negate %v{index} : {V2}" for index in range(5000))
    assert len(graph_of(main(f"%v0: {V2}", body.replace("%v5000", "%r"), V2)).nodes) == 5000
