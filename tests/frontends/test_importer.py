"""Ops that are not primitives, on hand-written programs that no exporter here produces."""

import numpy as np
import pytest
from frontends.programs import f32, graph_of, main, run

from tensorweld.errors import ArgumentError, ShapeError, UnsupportedError
from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir import ops
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.ir.types import DType, TensorType

S, V2, V3, M = "tensor<f32>", "tensor<2xf32>", "tensor<3xf32>", "tensor<2x2xf32>"
OPEN = "tensor<?xf32>"


def test_a_loop_takes_captured_values_as_operands_and_copies_constants() -> None:
    body = f"""%limit = stablehlo.constant dense<10.0> : {S}
        %r = stablehlo.while(%total = %x) : {S}
        cond {{
          %c = stablehlo.compare LT, %total, %limit : ({S}, {S}) -> tensor<i1>
          stablehlo.return %c : tensor<i1>
        }} do {{
          %next = stablehlo.add %total, %x : {S}
          stablehlo.return %next : {S}
        }}"""
    text = main(f"%x: {S}", body, S)
    loop = graph_of(text).nodes[-1]
    assert (loop.op, len(loop.operands)) == (ops.While(1), 2)
    assert run(text, np.float32(3))[0] == 12


def summing(addend: str) -> str:
    body = f"""%one = stablehlo.constant dense<1.0> : {S}
        %r = stablehlo.reduce(%x init: %y) across dimensions = [0] : ({V2}, {S}) -> {S}
        reducer(%a: {S}, %b: {S}) {{
          %scaled = stablehlo.multiply %b, {addend} : {S}
          %sum = stablehlo.add %a, %scaled : {S}
          stablehlo.return %sum : {S}
        }}"""
    return main(f"%x: {V2}, %y: {S}", body, S)


def test_a_reducer_may_capture_only_constants() -> None:
    assert run(summing("%one"), f32(1, 2), np.float32(0))[0] == 3
    with pytest.raises(UnsupportedError, match=r"3:9: .* not a constant"):
        graph_of(summing("%y"))


def test_a_reducer_may_be_wider_than_its_operands() -> None:
    body = """%r = stablehlo.reduce(%x init: %y) across dimensions = [0] : (tensor<2xi8>, tensor<i8>) -> tensor<i32>
        reducer(%a: tensor<i32>, %b: tensor<i32>) {
          %sum = stablehlo.add %a, %b : tensor<i32>
          stablehlo.return %sum : tensor<i32>
        }"""
    text = main("%x: tensor<2xi8>, %y: tensor<i8>", body, "tensor<i32>")
    assert run(text, np.int8([100, 100]), np.int8(0))[0] == 200


def test_calls_share_one_graph() -> None:
    callee = main(f"%x: {V2}", f"%r = stablehlo.negate %x : {V2}", V2).replace("@main", "private @f")
    body = f"%a = call @f(%x) : ({V2}) -> {V2}\n%r = call @f(%a) : ({V2}) -> {V2}"
    first, second = graph_of(main(f"%x: {V2}", body, V2) + callee).nodes
    assert first.regions[0] is second.regions[0]


def test_recursion_is_refused() -> None:
    with pytest.raises(UnsupportedError, match="recursive: @main -> @main"):
        graph_of(main(f"%x: {V2}", f"%r = call @main(%x) : ({V2}) -> {V2}", V2))


def test_tuples_and_tokens_are_flattened() -> None:
    pair = f"tuple<{V2}, tuple<!stablehlo.token, {S}>>"
    body = f"""%first = stablehlo.get_tuple_element %p[0] : ({pair}) -> {V2}
        %token = stablehlo.after_all : !stablehlo.token
        %r = stablehlo.tuple %p, %token, %first : tuple<{pair}, !stablehlo.token, {V2}>"""
    text = main(f"%p: {pair}", body, f"tuple<{pair}, !stablehlo.token, {V2}>")
    assert [result.tolist() for result in run(text, f32(1, 2), np.float32(3))] == [[1, 2], 3, [1, 2]]


@pytest.mark.parametrize(
    ("step", "loops"),
    [
        (f"%c = stablehlo.multiply %a, %two : {S}", False),
        (
            f"""%zero = stablehlo.constant dense<0> : tensor<i32>
            %c = "stablehlo.case"(%zero) ({{
              %d = stablehlo.multiply %a, %two : {S}
              stablehlo.return %d : {S}
            }}) : (tensor<i32>) -> {S}""",
            True,
        ),
    ],
)
def test_map_loops_only_if_it_must(step: str, loops: bool) -> None:
    body = f"""%two = stablehlo.constant dense<2.0> : {S}
        %r = "stablehlo.map"(%x) ({{ ^bb0(%a: {S}): {step}
          stablehlo.return %c : {S}
        }}) {{dimensions = array<i64: 0, 1>}} : ({M}) -> {M}"""
    text = main(f"%x: {M}", body, M)
    assert any(isinstance(node.op, ops.While) for node in graph_of(text).nodes) == loops
    assert run(text, f32(1, 2, 3, 4).reshape(2, 2))[0].tolist() == [[2, 4], [6, 8]]


ONE_OP_PROGRAMS = [
    (f"%r = stablehlo.dot %m, %v : ({M}, {V2}) -> {V2}", V2, [50, 110]),
    (f"%r = stablehlo.broadcast %v, sizes = [2] : ({V2}) -> {M}", M, [[10, 20], [10, 20]]),
    (f"%r = chlo.broadcast_add %m, %v : ({M}, {V2}) -> {M}", M, [[11, 22], [13, 24]]),
    (
        f"%r = chlo.broadcast_add %m, %v {{broadcast_dimensions = array<i64: 0>}} : ({M}, {V2}) -> {M}",
        M,
        [[11, 12], [23, 24]],
    ),
    (
        f"%r = chlo.broadcast_compare %v, %m {{comparison_direction = #chlo<comparison_direction GT>}} : ({V2}, {M}) -> tensor<2x2xi1>",
        "tensor<2x2xi1>",
        [[True, True], [True, True]],
    ),
    (f'%r = "chlo.constant_like"(%v) {{value = 0x7F800000 : f32}} : ({V2}) -> {V2}', V2, [np.inf, np.inf]),
    (f'%r = "chlo.constant_like"(%v) {{value = 3 : i8}} : ({V2}) -> tensor<2xi8>', "tensor<2xi8>", [3, 3]),
    (
        f'%r = "chlo.constant_like"(%v) {{value = #complex.number<:f32 1.0, 2.0> : complex<f32>}} : ({V2}) -> tensor<2xcomplex<f32>>',
        "tensor<2xcomplex<f32>>",
        [1 + 2j, 1 + 2j],
    ),
    (f"%r = chlo.square %v : {V2} -> {V2}", V2, [100, 400]),
    (f"%r = chlo.broadcast_next_after %m, %m : ({M}, {M}) -> {M}", M, [[1, 2], [3, 4]]),
    (f"%r = mhlo.copy %v : {V2}", V2, [10, 20]),
    (f"%r = mhlo.erf %v : {V2}", V2, [1, 1]),
    (f"%r, %i = mhlo.topk(%v, k = 2, largest = true) : {V2} -> ({V2}, tensor<2xi32>)", V2, [20, 10]),
    (
        f"%r:2 = stablehlo.custom_call @mhlo.topk(%v) {{mhlo.attributes = {{k = 2 : i64}}}} : ({V2}) -> ({V2}, tensor<2xi32>)",
        V2,
        [20, 10],
    ),
    (
        f"%t = stablehlo.custom_call @TopK(%v) : ({V2}) -> tuple<{V2}, tensor<2xi32>>\n"
        f"%r = stablehlo.get_tuple_element %t[0] : (tuple<{V2}, tensor<2xi32>>) -> {V2}",
        V2,
        [20, 10],
    ),
    (
        f'%r = stablehlo.custom_call @Sharding(%v) {{mhlo.sharding = "{{replicated}}"}} : ({V2}) -> {V2}',
        V2,
        [10, 20],
    ),
    (f'%r = sdy.sharding_constraint %v <@mesh, [{{"a", ?}}]> : {V2}', V2, [10, 20]),
    (
        f"""%r = sdy.manual_computation(%v) in_shardings=[<@mesh, [{{"a"}}]>] out_shardings=[<@mesh, [{{}}]>]
            manual_axes={{"a"}} (%part: {V2}) {{
              %negated = stablehlo.negate %part : {V2}
              sdy.return %negated : {V2}
            }} : ({V2}) -> {V2}""",
        V2,
        [-10, -20],
    ),
    (
        f"""%future = "stablehlo.async_start"(%v) ({{
              %all = "stablehlo.all_gather"(%v) {{all_gather_dim = 0 : i64, replica_groups = dense<0> : tensor<1x1xi64>}} : ({V2}) -> {V2}
              stablehlo.return %all : {V2}
            }}) : ({V2}) -> !stablehlo.future<{V2}>
            %r = "stablehlo.async_done"(%future) : (!stablehlo.future<{V2}>) -> {V2}""",
        V2,
        [10, 20],
    ),
    (
        f"""%r = "stablehlo.dot_general"(%m, %v) {{dot_dimension_numbers = #stablehlo.dot<
              lhs_contracting_dimensions = [0], rhs_contracting_dimensions = [0],
            >}} : ({M}, {V2}) -> {V2}""",
        V2,
        [70, 100],
    ),
    ("%r = stablehlo.replica_id : tensor<ui32>", "tensor<ui32>", 0),
    (
        f"""%x = stablehlo.reshape %m : ({M}) -> tensor<1x1x4xf32>
            %k = stablehlo.reshape %v : ({V2}) -> tensor<2x1x1xf32>
            %r = stablehlo.convolution(%x, %k) dim_numbers = [b, f, 0]x[0, o, i]->[0, b, f], window = {{reverse = [1]}}
              {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}} : (tensor<1x1x4xf32>, tensor<2x1x1xf32>) -> tensor<3x1x1xf32>""",
        "tensor<3x1x1xf32>",
        [[[40]], [[70]], [[100]]],
    ),
    (
        f"""%r = "stablehlo.batch_norm_inference"(%m, %v, %v, %v, %v) {{epsilon = 0x7F800000 : f32, feature_index = 1 : i64}}
            : ({M}, {V2}, {V2}, {V2}, {V2}) -> {M}""",
        M,
        [[10, 20], [10, 20]],
    ),
    (
        f"""%r:3 = "stablehlo.batch_norm_training"(%m, %v, %v) {{epsilon = 0.0 : f32, feature_index = 1 : i64}}
            : ({M}, {V2}, {V2}) -> ({M}, {V2}, {V2})""",
        M,
        [[0, 0], [20, 40]],
    ),
    (
        f"""%a, %b, %r = "stablehlo.batch_norm_grad"(%m, %v, %v, %v, %m) {{epsilon = 0.0 : f32, feature_index = 1 : i64}}
            : ({M}, {V2}, {V2}, {V2}, {M}) -> ({M}, {V2}, {V2})""",
        V2,
        [4, 6],
    ),
]


@pytest.mark.parametrize(("body", "type", "expected"), ONE_OP_PROGRAMS, ids=range(len(ONE_OP_PROGRAMS)))
def test_composed_ops(body: str, type: str, expected: object) -> None:
    (result,) = run(main(f"%m: {M}, %v: {V2}", body, type), f32(1, 2, 3, 4).reshape(2, 2), f32(10, 20))
    assert result.tolist() == expected


def test_a_dot_with_a_narrow_result_does_not_round_its_operands() -> None:
    body = f"%r = stablehlo.dot %x, %y : ({V2}, {V2}) -> tensor<bf16>"
    assert run(main(f"%x: {V2}, %y: {V2}", body, "tensor<bf16>"), f32(1025, -1024), f32(1, 1))[0] == 1


@pytest.mark.parametrize(
    ("attributes", "groups"),
    [("", "[[0, 1]]> : tensor<1x2xi64>"), ("mhlo.num_replicas = 2", "0> : tensor<1x1xi64>")],
)
def test_a_module_runs_on_the_ranks_that_it_states_or_names(attributes: str, groups: str) -> None:
    body = f'%r = "stablehlo.collective_broadcast"(%x) {{replica_groups = dense<{groups}}} : ({V2}) -> {V2}'
    module = parse_module(f"module attributes {{{attributes}}} {{ {main(f'%x: {V2}', body, V2)} }}")
    assert ranks_of(import_module(module)) == 2


COUNT_UP = main(
    "%n: tensor<i32>",
    f"""%shape = stablehlo.reshape %n : (tensor<i32>) -> tensor<1xi32>
        %r = stablehlo.dynamic_iota %shape, dim = 0 : (tensor<1xi32>) -> {OPEN}""",
    OPEN,
)


def test_a_function_is_specialised_to_each_size_that_it_is_passed() -> None:
    body = f"""%n = stablehlo.get_dimension_size %x, dim = 0 : ({OPEN}) -> tensor<i32>
        %twice = stablehlo.add %n, %n : tensor<i32>
        %a = call @count(%n) : (tensor<i32>) -> {OPEN}
        %b = call @count(%twice) : (tensor<i32>) -> {OPEN}
        %c = call @count(%n) : (tensor<i32>) -> {OPEN}
        %r = stablehlo.concatenate %a, %b, %c, dim = 0 : ({OPEN}, {OPEN}, {OPEN}) -> {OPEN}"""
    text = main(f"%x: {OPEN}", body, OPEN) + COUNT_UP.replace("@main", "@count")
    assert run(text, f32(7, 7))[0].tolist() == [0, 1, 0, 1, 2, 3, 0, 1]
    assert len(list(graph_of(text, [TensorType(DType.F32, (2,))]).walk())) == 3


def test_a_shape_that_depends_on_data_is_refused() -> None:
    with pytest.raises(UnsupportedError, match=r"3:9: a size here depends on the data"):
        graph_of(COUNT_UP)


@pytest.mark.parametrize(
    ("types", "problem"),
    [
        (None, "arg0 has open dimensions"),
        ([], "takes 1 arguments, but got 0"),
        ([TensorType(DType.F32, (2, 2))], r"arg0 must be a tensor<\?xf32>, but is f32\[2,2\]"),
    ],
)
def test_argument_types_are_checked(types: list[TensorType] | None, problem: str) -> None:
    with pytest.raises(ArgumentError, match=problem):
        graph_of(main(f"%x: {OPEN}", f"%r = stablehlo.abs %x : {OPEN}", OPEN), types)


def test_open_sizes_that_disagree_are_reported_at_the_op() -> None:
    text = main(f"%x: {OPEN}, %y: {OPEN}", f"%r = stablehlo.add %x, %y : {OPEN}", OPEN)
    with pytest.raises(ShapeError, match=r"2:1: add needs operands of one type, got \[f32\[1\], f32\[2\]\]"):
        run(text, f32(1), f32(1, 2))


@pytest.mark.parametrize(
    ("op", "given", "wanted"),
    [
        ("stablehlo.exp2 %x", [-149, 0.5, 127, 128, -np.inf, np.nan], [2**-149, 2**0.5, 2**127, np.inf, 0, np.nan]),
        ("stablehlo.log2 %x", [2**-149, 8, 3, 0, -1, np.inf], [-149, 3, np.log2(3), -np.inf, np.nan, np.inf]),
        ("stablehlo.fma %x, %x, %x", [-1, 1, 2, 3, 0.5, np.inf], [0, 2, 6, 12, 0.75, np.inf]),
        ("stablehlo.custom_call @cpu_lgamma_ffi(%x)", [1, 2, 5, 0, -1, np.nan], [0, 0, np.log(24), np.inf, np.inf, np.nan]),
        ("stablehlo.custom_call @cpu_digamma_ffi(%x)", [1, 2, 0, -0.0, -1, np.nan], np.array([0, 1, -np.inf, np.inf, np.nan, np.nan]) - np.euler_gamma),
    ],
)  # fmt: skip
def test_the_functions_that_jax_0_12_writes(op: str, given: list[float], wanted: list[float]) -> None:
    type = "tensor<6xf32>"
    signature = f"({type}) -> {type}" if "custom_call" in op else type
    text = f"func.func @main(%x: {type}) -> {type} {{ %y = {op} : {signature}\n return %y : {type} }}"
    np.testing.assert_allclose(run(text, np.float32(given))[0], np.float32(wanted), rtol=2e-7)
