"""Bounded constant folding.

    %y = transpose %weights      ->      %y = constant

Only ops with one right answer are folded. The reference rounds `exp` or a float sum differently
from generated code, and inlining, unrolling and hoisting copy nodes. If one copy were folded and
another were not, `exp(c) - exp(x)` would not be 0 where x is c. So transcendental functions, complex
products, and float sums, products and dots are left to run time, as are loops.

A result is folded if it is small, or not much larger than the constants it is made of. So weights
are rearranged at compile time, but a splat, a broadcast or an iota never becomes a large constant.

A large folded constant is computed lazily, and only if the final code reads it.

So the steps from a model's weights to their packed form take no memory, and a second specialisation,
which arrives at the same digest, finds the packed weights already there.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Final

import numpy as np
import xxhash

from tensorweld.ir import ops, patterns
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType, pick
from tensorweld.passes.compressed import is_compressed, known, widens
from tensorweld.reference.evaluate import evaluate_node

_DEEPEST: Final = 48  # Steps. Computing a lazy constant recurses.

SMALL: Final = 4096  # Elements.
_DEFERRED: Final = 1 << 14  # Elements. From here on, a result is computed lazily.
_GROWTH: Final = 1.5
_PAD_GROWTH: Final = 16  # A few columns of weights are padded to a whole panel.
_SMALL_WORK: Final = 1 << 18  # Steps of a dot or a windowed reduction.
_PASSES_OVER_CONSTANTS: Final = 12

_ROUNDED_ONCE: Final = frozenset(
    {Fn.ABS, Fn.SIGN, Fn.FLOOR, Fn.CEIL, Fn.ROUND_EVEN, Fn.ROUND_AWAY, Fn.IS_FINITE, Fn.SQRT}
    | {Fn.MULTIPLY, Fn.DIVIDE, Fn.REMAINDER, Fn.MAXIMUM, Fn.MINIMUM}
)
_PART_BY_PART: Final = frozenset({Fn.NEGATE, Fn.ADD, Fn.SUBTRACT, Fn.REAL, Fn.IMAG, Fn.COMPLEX})
_MOVES: Final = (ops.View, ops.Pad, ops.Concatenate, ops.DynamicSlice, ops.DynamicUpdateSlice, ops.Gather)


class Folder:
    """Folds the nodes of one graph. All the large results together get a budget of elements."""

    def __init__(self, graph: Graph) -> None:
        constants = (node.op for node in graph.all_nodes() if isinstance(node.op, ops.Constant))
        self._budget = _PASSES_OVER_CONSTANTS * sum(op.type.size for op in constants) + 256 * SMALL
        # Many small parts may be cut from one weight, and each read of a deferred one is of the whole.
        self._read = functools.lru_cache(maxsize=1)(lambda op: op.array)

    def fold(self, node: Node) -> Sequence[ops.Constant] | None:
        """The node's results, if they can and should be computed at compile time."""
        if isinstance(node.op, ops.Reduce) and _is_exact(node) and _is_widened(node.operands[0]):
            return _reduced_weights(node)
        if not node.operands or not all(map(_source, node.operands)) or not patterns.is_static(node):
            return None
        if widens(node) or _enlarges_by_broadcast(node) or not _is_exact(node) or _work(node) > _SMALL_WORK:
            return None
        extent = max(value.type.size for value in node.operands + node.results)
        if extent > SMALL:
            is_cheap = isinstance(node.op, ops.View) and (_is_large(node) or not _reads_lazy(node))
            cost = node.results[0].type.size if is_cheap else extent
            growth = _PAD_GROWTH if isinstance(node.op, ops.Pad) else _GROWTH
            if extent > growth * _stored_size(node) or cost > self._budget:
                return None
            self._budget -= cost
        if _is_large(node) and (constant := deferred(node)):
            return [constant]
        arrays = evaluate_node(node, [self._array(operand) for operand in node.operands])
        # A view of a deferred constant would keep the whole alive.
        return [ops.Constant.of(array.copy()) for array in arrays]

    def _array(self, value: Value) -> Array:
        assert value.node is not None
        if isinstance(value.op, ops.Constant) and value.op.is_deferred:
            return np.asarray(self._read(value.op))
        return evaluate_node(value.node, [self._array(operand) for operand in value.operands])[0]


@dataclass(frozen=True, slots=True, eq=False)
class _LazyConstant:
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
    return ops.Constant(
        node.results[0].type, xxhash.xxh3_128_digest(_described(node)), _LazyConstant(node, depth)
    )


def is_lazy(op: ops.Constant) -> bool:
    return isinstance(op.source, _LazyConstant)


def origins(op: ops.Constant) -> set[ops.Constant]:
    """The constants that a lazy one is computed from. Any other constant is its own origin."""
    if not isinstance(op.source, _LazyConstant):
        return {op}
    nodes = _Evaluation([op.source.node]).nodes
    return {node.op for node in nodes if isinstance(node.op, ops.Constant)}


def sharing_reads(constants: Sequence[ops.Constant]) -> Iterator[ops.Constant]:
    """Equal constants, each to be read once and in turn.

    Those that are cut from one weight, as the experts of a stack are, come together and read it only once.
    """
    groups: dict[ops.Constant, list[ops.Constant]] = {}
    for op in constants:
        groups.setdefault(max(origins(op), key=lambda x: (x.type.nbytes, x.digest), default=op), []).append(
            op
        )
    for group in groups.values():
        roots = {op: op.source.node for op in group if isinstance(op.source, _LazyConstant)}
        evaluation = _Evaluation(list(roots.values()))
        for op in group:
            yield replace(op, source=functools.partial(evaluation.result, roots[op])) if op in roots else op


def _described(node: Node) -> bytes:
    return repr((node.op, [_described(_node(x)) for x in node.operands])).encode()


def _node(value: Value) -> Node:
    assert value.node is not None
    return value.node


def _lazy(node: Node) -> _LazyConstant | None:
    source = node.op.source if isinstance(node.op, ops.Constant) else None
    return source if isinstance(source, _LazyConstant) else None


def _depth(value: Value) -> int:
    lazy = _lazy(_node(value))
    return lazy.depth if lazy else max(map(_depth, value.operands), default=0)


def _ingredients(node: Node) -> list[Node]:
    return [lazy.node if (lazy := _lazy(x)) else x for x in map(_node, node.operands)]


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


def _is_widened(x: Value) -> bool:
    return _is_whole(x.dtype) and is_compressed(x)


def _reduced_weights(node: Node) -> Sequence[ops.Constant] | None:
    """Such as the sums of an integer product's columns, which correct for a zero point."""
    arrays = [array for array in map(known, node.operands) if array is not None]
    if len(arrays) < len(node.operands):
        return None
    return [ops.Constant.of(array) for array in evaluate_node(node, arrays)]


def _is_large(node: Node) -> bool:
    return not node.regions and len(node.results) == 1 and node.results[0].type.size >= _DEFERRED


def _reads_lazy(node: Node) -> bool:
    return any(isinstance(x.op, ops.Constant) and is_lazy(x.op) for x in node.operands)


def _source(value: Value) -> Node | None:
    """The constant or iota that a value is, or is a broadcast of."""
    node = value.node
    if node and isinstance(node.op, ops.Broadcast):
        node = node.operands[0].node
    return node if node and not node.operands and isinstance(node.op, ops.Constant | ops.Iota) else None


def _stored_size(node: Node) -> int:
    sources = {source.op for source in map(_source, node.operands) if source}
    return sum(op.type.size for op in sources if isinstance(op, ops.Constant))


def _enlarges_by_broadcast(node: Node) -> bool:
    """A broadcast of a scalar counts even at size 1, for that is how a splat is written."""
    if not isinstance(node.op, ops.Broadcast):
        return False
    (x,) = node.operands
    return not x.shape or x.type.size < node.results[0].type.size


def _is_exact(node: Node) -> bool:
    op, dtype = node.op, node.operands[0].dtype
    match op:
        case ops.Apply(fn=fn):
            return _is_whole(dtype) or fn in _PART_BY_PART or (dtype.is_float and fn in _ROUNDED_ONCE)
        case ops.Reduce() | ops.ReduceWindow():
            return _is_associative(patterns.monoid(node.regions[0]), dtype)
        case ops.Cumulative(fn=fn):
            return _is_associative(fn, dtype)
        case ops.Dot() | ops.Matmul():
            return _is_whole(dtype)
        case ops.Scatter():  # Its updates apply in a fixed order.
            steps = [step for step in node.regions[0].nodes if step.operands]
            return all(isinstance(step.op, ops.Elementwise) and _is_exact(step) for step in steps)
    return isinstance(op, (ops.Elementwise, ops.TopK, ops.LowestK, *_MOVES))


def _is_whole(dtype: DType) -> bool:
    return not dtype.is_float and not dtype.is_complex


def _is_associative(fn: Fn | None, dtype: DType) -> bool:
    return fn is not None and (_is_whole(dtype) or (dtype.is_float and fn in (Fn.MAXIMUM, Fn.MINIMUM)))


def _work(node: Node) -> int:
    """An estimate for the ops that can cost much more than a pass over their operands."""
    match node.op:
        case ops.Dot(lhs_contract=axes):
            return node.results[0].type.size * math.prod(pick(node.operands[0].shape, axes))
        case ops.Matmul(columns=columns):
            return node.operands[0].type.size * columns
        case ops.ReduceWindow(window=window):
            return max(node.results[0].type.size, 256) * math.prod(window)
        case ops.Scatter():  # At worst the updates all hit one place, and are applied one at a time.
            return node.operands[-1].type.size * 256
    return 0
