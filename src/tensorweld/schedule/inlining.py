"""The first decision: which values are recomputed where they are used, and which get a nest."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from tensorweld.analysis.proofs import Proofs
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Placement
from tensorweld.ir.ops.elementwise import instructions
from tensorweld.ir.sizes import same
from tensorweld.ir.types import pick
from tensorweld.schedule.index import Indices
from tensorweld.schedule.nest import Nest, Term, is_control, is_long_join, may_share_rows, storage, updated
from tensorweld.schedule.terms import TermWriter, can_inline
from tensorweld.schedule.tuning import Tuning

_STORE_COST = 4  # Instructions' worth, for each element.
_NEST_COST = 100  # The same, for each nest.
_MAX_TERMS = 600  # Bounds straight-line code, which LLVM is slow on.
_TERMS_PER_PIECE = 10  # The same, in a long concatenation.
_LARGE_CARRY = 1024  # Elements. A loop replaces it in place if it can, and so it counts as updated.
_HUGE_BYTES = 1 << 28
_MAX_COPIES = 32
_MAX_PIECES = 4  # Inlined, a concatenation may have to compute every piece for every element.


def kept_in_memory(graph: Graph) -> dict[Value, int]:
    """The values that something other than a formula needs whole, and the first node that does."""
    kept = dict.fromkeys(map(storage, graph.results), len(graph.nodes))
    for position, node in reversed(list(enumerate(graph.nodes))):
        whole = map(storage, node.operands) if is_control(node) else updated(node)
        kept.update(dict.fromkeys(whole, position))
    return kept


def saved_from_updates(graph: Graph, carries: Iterable[Value]) -> set[Value]:
    """Small parts of a tensor that is updated. Read later than the update, they would force a copy of it."""
    exposed = {x: x.type.typical.size for node in graph.nodes for x in updated(node)}
    exposed |= {
        x: x.type.typical.size // 4
        for x in carries
        if x.type.typical.size >= _LARGE_CARRY and x not in exposed
    }
    saved, reduced = set(), _reduced_before_updates(graph) if exposed else {}
    for node in graph.nodes if exposed else ():
        size = max((exposed.get(x, 0) for x in node.operands), default=0)
        if size and can_inline(node):
            (result,) = node.results
            if 2 * result.type.typical.size <= size:
                saved.add(reduced.get(result, result))
            else:
                exposed.setdefault(result, size)
    return saved


def _reduced_before_updates(graph: Graph) -> dict[Value, Value]:
    """For each value that only goes into one reduction before the first update, the smaller result."""
    first = next((at for at, node in enumerate(graph.nodes) if updated(node)), 0)
    users = Counter([*graph.results, *(x for node in graph.nodes for x in set(node.operands))])
    found: dict[Value, Value] = {}
    for node in reversed(graph.nodes[:first]):
        result = node.results[0] if len(node.results) == 1 else None
        is_passed_on = result in found and isinstance(node.op, ops.Elementwise | ops.Reshape)
        if result and (is_passed_on or isinstance(node.op, ops.Reduce)):
            found.update((x, found.get(result, result)) for x in node.operands if users[x] == 1)
    return found


def choose_nests(
    graph: Graph,
    kept: set[Value],
    pins: Mapping[Value, Placement],
    proofs: Proofs,
    tuning: Tuning,
    hoists: bool,
) -> list[Nest]:
    """A nest for each value that is stored, from the last to the first."""
    users = Counter(x for node in graph.nodes for x in set(node.operands))
    cost, long = _formula_costs(graph, users), _long_formulas(graph, users)
    stored = dict.fromkeys(kept, "it is needed in memory") | dict(_always_stored(graph.nodes))
    stored |= {value: "it is pinned or packed" for value, pin in pins.items() if pin is not Placement.INLINE}
    writer = TermWriter(stored, _rearranged(graph.nodes), proofs, hoists)
    nests = []
    for node in reversed(graph.nodes):
        if isinstance(node.op, ops.Constant) or is_control(node):
            continue
        value = node.results[0]
        if not any(result in kept or writer.uses.get(result) for result in node.results):
            continue
        why = stored.get(value, "") if can_inline(node) else "it has loops of its own"
        if not why and value not in pins and not isinstance(node.op, ops.Iota | ops.SizeValue):
            uses = writer.uses[value]
            recompute = tuning.recompute * (2 if hoists and _is_in_stencil(value, uses, cost[value]) else 1)
            why = _against_inlining(value, uses, cost[value], value in long, recompute)
        if why:
            nests.append(writer.nest(node))
            nests[-1].why_stored = why
        else:
            for (nest, _), term in writer.uses.pop(value).items():
                writer.inline(nest, term)
    return nests


def _against_inlining(
    value: Value, uses: Mapping[tuple[Nest, Indices], Term], cost: float, long: bool, recompute: float
) -> str:
    evaluations, size = sum(term.evaluations for term in uses.values()), value.type.typical.size
    code = max(long * 2, len(uses) / _MAX_COPIES, *(len(nest.terms) / _most_terms(nest) for nest, _ in uses))
    # A large value of which little is used gets more room, and a huge one is never stored for this.
    mostly_unused = size >= 64 * max(evaluations, 1 << 10)
    if code > (1 if not mostly_unused else 4 if value.type.typical.nbytes < _HUGE_BYTES else math.inf):
        return "inlined, it would make too much code"
    storing = size * _STORE_COST + evaluations + _NEST_COST
    if (evaluations - size) * cost > storing * recompute:
        times = evaluations / max(size, 1)
        return f"inlined, its {cost:.0f} instructions would run {times:.1f} times for each element"
    return ""


def _is_in_stencil(value: Value, uses: Mapping[tuple[Nest, Indices], Term], cost: float) -> bool:
    """Whether one nest takes neighbouring elements. Its rows then share about half of what they recompute."""
    if len(uses) < 2 or value.dtype.itemsize < 4:  # A narrow value is cheap to store.
        return False
    (nest, at), *others = uses
    return may_share_rows(nest, len(uses) * cost) and all(
        user is nest and other[:-2] == at[:-2] and [x.terms for x in other] == [x.terms for x in at]
        for user, other in others
    )


def _most_terms(nest: Nest) -> int:
    return _TERMS_PER_PIECE * len(nest.node.operands) if is_long_join(nest) else _MAX_TERMS


def _always_stored(nodes: Iterable[Node]) -> Iterator[tuple[Value, str]]:
    for node in nodes:
        if isinstance(node.op, ops.Sort) and not isinstance(node.op, ops.Bitonic):
            compared = (x for x in node.operands if not isinstance(x.op, ops.Iota))
            yield from ((x, "a sort reads it many times") for x in compared)
        elif isinstance(node.op, ops.Stockham):
            yield node.operands[0], "it is a transform's table"
        elif isinstance(node.op, ops.Concatenate) and len(node.operands) > _MAX_PIECES:
            yield node.results[0], "it has many pieces"


def _rearranged(nodes: Iterable[Node]) -> set[Value]:
    """The values whose formulas may read memory in an order other than their own."""
    found: set[Value] = set()
    for node in filter(can_inline, nodes):
        if isinstance(node.op, ops.Elementwise | ops.Reshape | ops.Pin) or _is_one_part(node):
            if not found.isdisjoint(node.operands):
                found.add(node.results[0])
        elif not (isinstance(node.op, ops.Broadcast) and node.operands[0].type.size == 1):
            found.add(node.results[0])
    return found


def _is_one_part(node: Node) -> bool:
    """Whether it takes one element of each pair, as of complex numbers, and so keeps their order."""
    if not isinstance(node.op, ops.Slice):
        return False
    whole, part = node.operands[0].shape, node.results[0].shape
    return bool(whole) and same((*whole, 1), (*part[:-1], 2, part[-1]))


def _long_formulas(graph: Graph, users: Counter[Value]) -> set[Value]:
    """Cuts big trees of ops from their leaves. Cut from the root, each leaf would be a nest of its own."""
    terms: dict[Value, int] = {}
    long = set()
    for node in filter(can_inline, graph.nodes):
        count = 1 + sum(terms.get(x, 1) if users[x] == 1 else 1 for x in set(node.operands))
        if count > _MAX_TERMS // 2 and not isinstance(node.op, ops.View):
            long.add(node.results[0])
        else:
            terms[node.results[0]] = count
    return long


def _formula_costs(graph: Graph, users: Counter[Value]) -> dict[Value, float]:
    """Instructions for an element of each value, with the operands that only it uses inlined too."""
    cost: dict[Value, float] = {}
    for node in graph.nodes:
        if isinstance(node.op, ops.Constant):
            cost[node.results[0]] = int(node.op.type.typical.size > 1)
        if not can_inline(node):
            continue
        (result,) = node.results
        # A shared or broadcast operand is weighed when its own turn comes.
        alone = [users[x] == 1 and x.type.typical.size >= result.type.typical.size for x in node.operands]
        parts = {
            x: cost.get(x, 1) if own else min(cost.get(x, 1), 1)
            for x, own in zip(node.operands, alone, strict=True)
        }
        match node.op:
            case ops.Elementwise():
                cost[result] = instructions(node.op, result.dtype) + sum(parts.values())
            case ops.Reduce(axes):
                x = node.operands[0]
                cost[result] = math.prod(pick(x.shape, axes)) * (1 + parts[x])
            case ops.Pad() | ops.Concatenate():
                cost[result] = 1 + sum(parts.values())
            case _:
                cost[result] = sum(parts.values())
    return cost
