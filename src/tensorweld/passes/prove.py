"""Drops the checks, clamps and wraps of negative indices that `analysis/proofs.py` shows to be needless.

    if j >= 0 { k = select (j < 0), j + n, j }      ->      if j >= 0 { k = j }

`simplify` does the same with ranges alone, which know nothing of tests or of how two values are related.
"""

from collections.abc import Sequence

from tensorweld.analysis.proofs import Proofs
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.passes.rewrite import rewrite


def prove_indices(graph: Graph) -> Graph:
    """Only in loops is that worth the time."""
    bodies = (node.regions[-1] for node in graph.all_nodes() if isinstance(node.op, ops.Loop))
    questions = {node for body in bodies for node in body.all_nodes() if _is_question(node)}
    proofs = Proofs(graph)

    def decide(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        if node not in questions:
            return None
        scope = proofs.scope_of(result := node.results[0])
        if isinstance(node.op, ops.Compare):
            return None if (holds := scope.decided(result)) is None else [b.full(holds, result.dtype)]
        return None if (at := scope.chosen(result)) is None else [operands[at]]

    return rewrite(graph, decide) if questions else graph


def _is_question(node: Node) -> bool:
    is_clamp = isinstance(op := node.op, ops.Apply) and op.fn in (Fn.MINIMUM, Fn.MAXIMUM)
    is_choice = is_clamp or isinstance(node.op, ops.Compare)
    return is_choice and node.operands[0].dtype.is_integer and not node.operands[0].shape
