from collections.abc import Callable, Sequence

import pytest
from passes.checking import checked, formula, nodes_of, program

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.types import DType, Shape, TensorType
from tensorweld.passes.dead_code import remove_dead_code
from tensorweld.passes.inline import DEEPEST_NESTING
from tensorweld.passes.loops import count_loops
from tensorweld.passes.pipeline import optimize, tidy


def loop_text(step: str, *, steps: int = 20, second: str = "%b", returned: str = "%y") -> Graph:
    """A loop in which `step` defines %next, the first carry's new value, from the carries %x and %y."""
    body = f"""%zero = .constant dense<0> : <i32>
     %two = .constant dense<2.0> : <8xf32>
     %w:3 = .while(%i = %zero, %x = %a, %y = {second}) : <i32>, <8xf32>, <8xf32>
     cond {{
       %n = .constant dense<{steps}> : <i32>
       %more = .compare LT, %i, %n : (<i32>, <i32>) -> <i1>
       .return %more : <i1>
     }} do {{
       %one = .constant dense<1> : <i32>
       %j = .add %i, %one : <i32>
       {step}
       .return %j, %next, {returned} : <i32>, <8xf32>, <8xf32>
     }}
     %r = .abs %w#1 : <8xf32>"""
    return program("%a: <8xf32>, %b: <8xf32>", body, "<8xf32>")


def loop(b: Builder, steps: int, step: Callable[..., Value], x: Value, *invariants: Value) -> Value:
    operands = [b.full(0, DType.I32), x, *invariants]
    types = [operand.type for operand in operands]
    test = b.region(types, lambda c, i, *_: [c.add(ops.Compare(Direction.LT), i, c.full(steps, i.dtype))])
    body = b.region(types, lambda c, i, *rest: [c.apply(Fn.ADD, i, c.full(1, i.dtype)), step(c, *rest)])
    return b.node(ops.While(2), operands, [test, body])[1]


def looped(step: Callable[..., Value], *shapes: Shape, steps: int = 20) -> Graph:
    b = Builder()
    return b.finish([loop(b, steps, step, *(b.parameter(TensorType(DType.I32, shape)) for shape in shapes))])


def summary(graph: Graph) -> tuple[str, str]:
    """For the innermost loop: its operands but the bounds, and the new values of those carried.

    In the body, the counter is `a`, and those operands are `b`, `c` and so on.
    """
    node = nodes_of(graph, ops.For)[0]
    outer = next(part for part in graph.walk() if node in part.nodes)
    (body,), at = node.regions, node.op.carried
    operands, parameters = (xs[:at] + xs[at + 2 :] for xs in (node.operands, body.parameters))
    return formula(Graph(outer.parameters, outer.nodes, operands)), formula(
        Graph((body.parameters[at], *parameters), body.nodes, body.results)
    )


SCALE = "%next = .multiply %x, %y : <8xf32>"
SCALE_BY_EXP = "%e = .exponential %y : <8xf32>\n %next = .multiply %x, %e : <8xf32>"


@pytest.mark.parametrize(
    ("graph", "operands", "step"),
    [
        (loop_text(SCALE), "a; b", "multiply(b, c)"),
        (loop_text(SCALE, returned="%x"), "a; b", "multiply(b, c); b"),
        (loop_text(SCALE, second="%two"), "a", "multiply(b, 2.0)"),
        (loop_text(SCALE, second="%two", returned="%two"), "a", "multiply(b, 2.0)"),
        (loop_text(SCALE, returned="%two"), "a; b", "multiply(b, c); 2.0"),
        (
            loop_text(SCALE + "\n %same = .maximum %y, %y : <8xf32>", second="%two", returned="%same"),
            "a",
            "multiply(b, 2.0)",
        ),
        (
            loop_text("%next = .sine %x : <8xf32>\n %junk = .add %y, %x : <8xf32>", returned="%junk"),
            "a",
            "sine(b)",
        ),
        (loop_text(SCALE_BY_EXP), "a; exponential(b)", "multiply(b, c)"),
        (loop_text(SCALE_BY_EXP, returned="%x"), "a; b", "multiply(b, exponential(c)); b"),
    ],
)
def test_what_a_loop_carries(graph: Graph, operands: str, step: str) -> None:
    assert summary(checked(optimize, graph)) == (operands, step)


def test_only_the_source_of_a_broadcast_is_hoisted() -> None:
    def step(b: Builder, x: Value, w: Value) -> Value:
        return b.apply(Fn.ADD, x, b.apply(Fn.NOT, b.broadcast(w, x.shape, (0,))))

    assert summary(checked(optimize, looped(step, (90, 90), (90,)))) == ("a; not(b)", "add(b, broadcast(c))")


def test_a_bulky_value_stays_in_the_loop_but_its_reduction_does_not() -> None:
    def outer_product(b: Builder, w: Value) -> Value:
        return b.apply(
            Fn.MULTIPLY, b.broadcast(w, (90, 90), (0,)), b.add(ops.Iota(TensorType(w.dtype, (90, 90)), 1))
        )

    def reduced(b: Builder, x: Value, w: Value) -> Value:
        return b.apply(Fn.ADD, x, b.reduce(Fn.ADD, outer_product(b, w), b.full(0, w.dtype), (1,)))

    bulky = looped(lambda b, x, w: b.apply(Fn.ADD, x, outer_product(b, w)), (90, 90), (90,))
    assert summary(checked(optimize, bulky)) == ("a; b", "add(b, multiply(broadcast(c), iota))")
    assert summary(checked(optimize, looped(reduced, (90,), (90,))))[1] == "add(b, c)"


def multiply_by_panels(b: Builder, x: Value, w: Value, *, packed: bool = True) -> Value:
    padded = b.add(ops.Pad((0, 0), (0, 15), (0, 0)), w, b.full(0, w.dtype))
    panels = b.reshape(padded, (1, 90, 16))
    panels = b.add(ops.Pin(ops.Placement.STORE), panels) if packed else panels
    product = b.add(ops.Matmul(0, columns=1, height=1), x, panels)
    return b.broadcast(product, x.shape, (0, 1))


def test_packing_is_hoisted_whole() -> None:
    packed = looped(multiply_by_panels, (2, 90), (90, 1))
    assert summary(checked(tidy, count_loops(packed))) == (
        "a; reshape(pad(b, 0))",
        "broadcast(matmul(b, pin(c)))",
    )
    unpacked = looped(lambda b, x, w: multiply_by_panels(b, x, w, packed=False), (2, 90), (90, 1))
    assert summary(checked(tidy, count_loops(unpacked)))[0] == "a; b"


def test_packing_is_hoisted_out_of_nested_loops() -> None:
    graph = checked(
        tidy, looped(lambda b, x, w: loop(b, 3, multiply_by_panels, x, w), (2, 90), (90, 1), steps=3)
    )
    assert formula(graph).startswith("while(0, a, reshape(pad(b, 0)))")


def test_a_loop_is_never_hoisted() -> None:
    def step(b: Builder, x: Value, w: Value) -> Value:
        return b.apply(Fn.ADD, x, loop(b, 9, lambda c, y: c.apply(Fn.MULTIPLY, y, y), w))

    graph = checked(optimize, looped(step, (4,), (4,)))
    assert len(nodes_of(nodes_of(graph, ops.For)[-1].regions[0], ops.For)) == 1


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(0, "abs(a)"), (1, "abs(multiply(a, b))"), (2, "abs(multiply(multiply(a, b), b))")],
)
def test_short_loops_are_unrolled(steps: int, expected: str) -> None:
    assert formula(checked(optimize, loop_text(SCALE, steps=steps))) == expected


def test_heavy_loops_are_not_unrolled() -> None:
    def step(b: Builder, x: Value) -> Value:
        for _ in range(3):
            x = b.add(ops.Dot((1,), (0,)), x, x)
        return x

    assert len(nodes_of(checked(optimize, looped(step, (4, 4), steps=5)), ops.Dot)) == 3


def nest(depth: int, steps: int) -> Callable[..., Value]:
    def step(b: Builder, x: Value) -> Value:
        return loop(b, steps, nest(depth - 1, steps), x) if depth else b.apply(Fn.MULTIPLY, x, x)

    return step


def test_unrolling_nested_loops_is_bounded() -> None:
    assert 64 <= len(nodes_of(optimize(looped(nest(12, 8), (4,), steps=8)), ops.Apply)) < 1000


def test_the_deepest_nesting_fits_the_stack() -> None:
    graph = optimize(looped(nest(DEEPEST_NESTING - 1, 20), (4,)))
    assert len(nodes_of(graph, ops.For)) == DEEPEST_NESTING


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ("%zero", "add(b, 2.0)"),
        ("%negative", "negate(b)"),
        ("%a", "case(a, b){add(a, 2.0)}{negate(a)}"),
    ],
)
def test_branches(index: str, expected: str) -> None:
    body = f"""%zero = .constant dense<0> : <i32>
     %negative = .constant dense<-1> : <i32>
     %two = .constant dense<2.0> : <8xf32>
     %r, %unused = ".case"({index}) ({{
       %s = .add %b, %two : <8xf32>
       .return %s, %c : <8xf32>, <8xf32>
     }}, {{
       %n = .negate %b : <8xf32>
       .return %n, %n : <8xf32>, <8xf32>
     }}) : (<i32>) -> (<8xf32>, <8xf32>)"""
    assert (
        formula(checked(optimize, program("%a: <i32>, %b: <8xf32>, %c: <8xf32>", body, "<8xf32>")))
        == expected
    )


def test_a_shared_branch_keeps_what_any_user_needs() -> None:
    def both(b: Builder, x: Value, y: Value, z: Value) -> Sequence[Value]:
        return [b.apply(Fn.NOT, x), b.apply(Fn.NEGATE, y), z]

    b = Builder()
    index, *values = (b.parameter(TensorType(DType.I32)) for _ in range(4))
    branch = b.region([index.type] * 3, both)
    first, second = (b.node(ops.Case(), [index, *order], [branch] * 2) for order in (values, values[::-1]))
    cases = nodes_of(checked(remove_dead_code, b.finish([first[0], second[1]])), ops.Case)
    assert [(len(node.operands), len(node.results)) for node in cases] == [(3, 2), (3, 2)]
