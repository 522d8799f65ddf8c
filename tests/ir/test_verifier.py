import pytest

from tensorweld.errors import InternalError, Location
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.ir.verifier import verify

X = Value(TensorType(DType.F32))
FIRST = Node(ops.Apply(Fn.NEGATE), [X], where=Location("model.py", 7))
SECOND = Node(ops.Apply(Fn.EXP), FIRST.results)
VALID = Graph((X,), (FIRST, SECOND), SECOND.results)


def tampered(**attributes: object) -> Graph:
    node = Node(ops.Apply(Fn.NEGATE), [X])
    for name, value in attributes.items():
        setattr(node, name, value)
    return Graph((X,), (node,), ())


@pytest.mark.parametrize(
    ("graph", "fault"),
    [
        (Graph(FIRST.results, (), ()), "a parameter is the result of a node"),
        (Graph((X, X), (), ()), "a parameter is listed twice"),
        (Graph((X,), (FIRST, FIRST), ()), r"node 1 \(Apply, from model.py:7\) is listed twice"),
        (Graph((X,), (SECOND, FIRST), ()), "node 0 .* not defined before it"),
        (Graph((X,), (FIRST,), SECOND.results), "a result is not defined"),
        (tampered(regions=(VALID,)), "its op takes none"),
        (tampered(results=FIRST.results), "does not own its result 0"),
        (tampered(op=ops.Apply(Fn.NOT)), "ill-typed: not is not defined for f32"),
        (tampered(op=ops.Apply(Fn.IS_FINITE)), r"but its op gives \[i1\[\]\]"),
    ],
)
def test_each_fault_is_found_and_blamed(graph: Graph, fault: str) -> None:
    with pytest.raises(InternalError, match=f"after some_pass: .*{fault}"):
        verify(graph, blame="some_pass")


def test_a_region_may_be_shared_but_must_be_closed() -> None:
    y = Value(X.type)
    calls = tuple(Node(ops.Call("f"), [y], [VALID]) for _ in range(2))
    verify(Graph((y,), calls, calls[1].results), blame="nobody")
    capturing = Node(ops.Call("f"), [], [Graph((), (), (y,))])
    with pytest.raises(InternalError, match="a result is not defined"):
        verify(Graph((y,), (capturing,), capturing.results), blame="some_pass")
