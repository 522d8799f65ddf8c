from collections.abc import Sequence

import pytest
from passes.checking import checked, formula, nodes_of, parse

from tensorweld.errors import InternalError, LimitError, Location
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.passes.inline import DEEPEST_NESTING, inline_calls
from tensorweld.passes.pipeline import OPTIMIZE, TIDY, Pass, optimize
from tensorweld.passes.rewrite import rewrite

SCALAR = TensorType(DType.I32)


@pytest.mark.parametrize("passes", [OPTIMIZE, TIDY])
def test_each_pass_comes_after_those_it_needs(passes: Sequence[Pass]) -> None:
    for place, step in enumerate(passes):
        assert set(step.after) <= {earlier.run for earlier in passes[:place]}


def test_calls_are_inlined() -> None:
    graph = parse("""
    func.func @main(%a: <4xf32>, %b: <4xf32>) -> <4xf32> {
      %p = call @f(%a, %b) : (<4xf32>, <4xf32>) -> <4xf32>
      %q = call @f(%b, %p) : (<4xf32>, <4xf32>) -> <4xf32>
      return %q : <4xf32>
    }
    func.func private @f(%x: <4xf32>, %y: <4xf32>) -> <4xf32> {
      %r = .subtract %x, %y : <4xf32>
      return %r : <4xf32>
    }""")
    assert formula(checked(inline_calls, graph)) == "subtract(b, subtract(a, b))"


def call_tower(height: int, calls: int) -> Graph:
    graph = Builder().region([SCALAR], lambda b, x: [b.apply(Fn.MULTIPLY, x, x)])
    for _ in range(height):
        b = Builder()
        x = b.parameter(SCALAR)
        for _ in range(calls):
            (x,) = b.node(ops.Call("f"), [x], [graph])
        graph = b.finish([b.apply(Fn.MULTIPLY, x, x)])
    return graph


def test_a_deep_chain_of_calls_and_ops_needs_no_recursion() -> None:
    assert len(optimize(call_tower(5000, calls=1)).nodes) == 5001


def test_exponential_inlining_is_refused() -> None:
    with pytest.raises(LimitError, match="would add over 1,000,000 ops"):
        optimize(call_tower(60, calls=2))


def test_excessive_nesting_is_refused() -> None:
    graph = call_tower(0, calls=0)
    for _ in range(DEEPEST_NESTING + 1):
        b = Builder()
        x = b.parameter(SCALAR)
        graph = b.finish(b.node(ops.Case(), [x, x], [graph]))
    with pytest.raises(LimitError, match="nested more than"):
        optimize(graph)


def test_a_replacement_keeps_its_source_location() -> None:
    b = Builder(Location("model.py", 3))
    x = b.parameter(TensorType(DType.F32))
    (product,) = optimize(b.finish([b.apply(Fn.POWER, x, b.full(2, x.dtype))])).nodes
    assert (product.op, product.where) == (ops.Apply(Fn.MULTIPLY), b.where)


def test_rewrite_reaches_into_regions() -> None:
    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> list[Value] | None:
        return [b.apply(Fn.ADD, *operands)] if isinstance(node.op, ops.Apply) else None

    graph = call_tower(2, calls=2)
    assert [node.op for node in nodes_of(rewrite(graph, rule), ops.Apply)] == [ops.Apply(Fn.ADD)] * 3
    assert rewrite(graph, lambda *_: None) is graph


def test_rewrite_refuses_a_replacement_of_another_type() -> None:
    with pytest.raises(InternalError, match=r"\[i32\[\]\] of Apply with \[f32\[\]\]"):
        rewrite(call_tower(0, calls=0), lambda b, *_: [b.full(0, DType.F32)])
