import numpy as np
import pytest
from passes.checking import checked, formula, nodes_of, program

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.passes.simplify import simplify

WEIGHTS = np.arange(30_000, dtype=np.float32).reshape(300, 100)
CONSTANTS = "%v = .constant dense<[4.0, 9.0]> : <2xf32>\n %z = .constant dense<0.0> : <f32>\n "


@pytest.mark.parametrize(
    ("body", "type", "expected"),
    [
        ("%r = .sqrt %v : <2xf32>", "<2xf32>", "constant"),
        ("%r = .divide %v, %v : <2xf32>", "<2xf32>", "1.0"),
        ("%r = .exponential %v : <2xf32>", "<2xf32>", "exponential(constant)"),
        (
            "%r = .reduce(%v init: %z) applies .maximum across dimensions = [0] : (<2xf32>, <f32>) -> <f32>",
            "<f32>",
            "9.0",
        ),
        (
            "%r = .reduce(%v init: %z) applies .add across dimensions = [0] : (<2xf32>, <f32>) -> <f32>",
            "<f32>",
            "reduce(constant, 0.0)",
        ),
        (
            "%r = .broadcast_in_dim %v, dims = [0] : (<2xf32>) -> <2x2xf32>",
            "<2x2xf32>",
            "broadcast(constant)",
        ),
        ("%i = .iota dim = 0 : <100xi32>\n %r = .add %i, %i : <100xi32>", "<100xi32>", "constant"),
        ("%i = .iota dim = 0 : <9000xi32>\n %r = .add %i, %i : <9000xi32>", "<9000xi32>", "add(iota, iota)"),
        ("%c = .constant dense<3> : <9000xi32>\n %r = .add %c, %c : <9000xi32>", "<9000xi32>", "6"),
        (
            "%r = .pad %v, %z, low = [0], high = [8998], interior = [0] : (<2xf32>, <f32>) -> <9000xf32>",
            "<9000xf32>",
            "pad(constant, 0.0)",
        ),
    ],
)
def test_what_is_folded(body: str, type: str, expected: str) -> None:
    assert formula(checked(simplify, program("", CONSTANTS + body, type))) == expected


def test_weights_are_packed_at_compile_time() -> None:
    b = Builder()
    padded = b.add(ops.Pad((0, 0), (0, 12), (0, 0)), b.constant(WEIGHTS), b.full(0, DType.F32))
    panels = b.transpose(b.reshape(padded, (300, 7, 16)), (1, 0, 2))
    assert formula(checked(simplify, b.finish([panels]))) == "constant"


def test_a_long_chain_on_large_constants_is_folded_only_in_part() -> None:
    b = Builder()
    x = weights = b.constant(WEIGHTS)
    for _ in range(200):
        x = b.apply(Fn.ADD, x, weights)
    assert 100 < len(nodes_of(checked(simplify, b.finish([x]), []), ops.Apply)) < 200


@pytest.mark.parametrize(("op", "count"), [("multiply", 1), ("subtract", 2)])
def test_only_commutative_operands_match_in_either_order(op: str, count: int) -> None:
    body = f"%p = .{op} %a, %b : <8xf32>\n %q = .{op} %b, %a : <8xf32>\n %r = .divide %p, %q : <8xf32>"
    assert len(checked(simplify, program("%a: <8xf32>, %b: <8xf32>", body, "<8xf32>")).nodes) == count + 1


@pytest.mark.parametrize(("second", "count"), [(Fn.ADD, 1), (Fn.MAXIMUM, 2)])
def test_reductions_merge_if_their_regions_have_one_structure(second: Fn, count: int) -> None:
    b = Builder()
    x = b.parameter(TensorType(DType.I32, (8,)))
    graph = b.finish([b.reduce(fn, x, b.full(0, DType.I32), (0,)) for fn in (Fn.ADD, second)])
    assert len(nodes_of(checked(simplify, graph), ops.Reduce)) == count


def test_the_two_zeros_are_not_merged() -> None:
    b = Builder()
    graph = b.finish([b.full(zero, DType.F32, (2,)) for zero in (0.0, -0.0)])
    assert formula(checked(simplify, graph)) == "0.0; -0.0"
