"""Large folded constants are recipes, and are computed only if compiled code ends up reading them.

So the steps from a model's weights to their packed form take no memory, and a second specialisation,
which arrives at the same digest, finds the packed weights already there.
"""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

import xxhash

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.types import Array
from tensorweld.reference.evaluate import evaluate_node

_DEEPEST: Final = 48  # Steps. Following a recipe recurses.


@dataclass(frozen=True, slots=True, eq=False)
class _Recipe:
    """The operands of `node` are constants and iotas, or broadcasts of them."""

    node: Node
    depth: int

    def __call__(self) -> Array:
        return _Evaluation([self.node]).result(self.node)


def deferred(node: Node) -> ops.Constant | None:
    """The one result of a node with no regions. None if it should rather be computed now."""
    depth = 1 + max(map(_depth, node.operands))
    if depth > _DEEPEST:
        return None
    return ops.Constant(node.results[0].type, xxhash.xxh3_128_digest(_described(node)), _Recipe(node, depth))


def is_recipe(op: ops.Constant) -> bool:
    return isinstance(op.source, _Recipe)


def origins(op: ops.Constant) -> set[ops.Constant]:
    """The constants that a recipe starts from. Any other constant is its own origin."""
    if not isinstance(op.source, _Recipe):
        return {op}
    nodes = _Evaluation([op.source.node]).nodes
    return {node.op for node in nodes if isinstance(node.op, ops.Constant)}


def sharing_reads(constants: Sequence[ops.Constant]) -> Iterator[ops.Constant]:
    """Equal constants, each to be read once and in turn.

    Recipes that are cut from one weight, as the experts of a stack are, come together and read it only once.
    """
    groups: dict[ops.Constant, list[ops.Constant]] = {}
    for op in constants:
        groups.setdefault(max(origins(op), key=lambda x: (x.type.nbytes, x.digest), default=op), []).append(
            op
        )
    for group in groups.values():
        roots = {op: op.source.node for op in group if isinstance(op.source, _Recipe)}
        evaluation = _Evaluation(list(roots.values()))
        for op in group:
            yield replace(op, source=functools.partial(evaluation.result, roots[op])) if op in roots else op


def _described(node: Node) -> bytes:
    return repr((node.op, [_described(_node(x)) for x in node.operands])).encode()


def _node(value: Value) -> Node:
    assert value.node is not None
    return value.node


def _recipe(node: Node) -> _Recipe | None:
    source = node.op.source if isinstance(node.op, ops.Constant) else None
    return source if isinstance(source, _Recipe) else None


def _depth(value: Value) -> int:
    recipe = _recipe(_node(value))
    return recipe.depth if recipe else max(map(_depth, value.operands), default=0)


def _ingredients(node: Node) -> list[Node]:
    return [recipe.node if (recipe := _recipe(x)) else x for x in map(_node, node.operands)]


class _Evaluation:
    """Computes each step once, and drops it after its last use."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self._uses = Counter(roots)
        self._made: dict[Node, Array] = {}
        pending = list(self._uses)
        while pending:
            for node in _ingredients(pending.pop()):
                pending += [] if node in self._uses else [node]
                self._uses[node] += 1

    @property
    def nodes(self) -> list[Node]:
        return list(self._uses)

    def result(self, node: Node) -> Array:
        if node not in self._made:
            (self._made[node],) = evaluate_node(node, [self.result(x) for x in _ingredients(node)])
        self._uses[node] -= 1
        return self._made[node] if self._uses[node] else self._made.pop(node)
