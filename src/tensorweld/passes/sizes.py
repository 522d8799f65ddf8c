"""Closes the symbols of an imported graph, and gives the sizes that the data decides their scopes.

Closing turns guards into what the passes can use. A bound becomes part of a symbol's range, and an equation
is solved for one symbol, so that sizes which must be equal are the same formula:

    x: [past], y: [new], mask: [total]      ->      x: [past], y: [new], mask: [past + new]
    guards: total == past + new, new >= 1           new is from 1 up
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Final

from tensorweld.errors import ShapeError
from tensorweld.ir import ops, sizes
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Op, Value, mentioned, substituted
from tensorweld.ir.guards import Guard, Guards
from tensorweld.ir.sizes import Relation, Role, Size, Symbol, substitute, symbols_in
from tensorweld.ir.types import pick
from tensorweld.passes.rewrite import innermost_first

# Any plan is quick on small tensors, so plans are made for sizes at which lanes, tiles and threads matter.
_LEAST_TYPICAL: Final = 4
_PRODUCTS_PER_ELEMENT: Final = 16
_WORTH_PLANNING: Final = 1 << 18  # Elements, in all the tensors whose size is symbolic.


@dataclass(frozen=True, slots=True)
class Closed:
    """A graph that is right for each call whose symbols are in their ranges, and meet the guards.

    The guards that are about the data are not here: the graph tests those itself.
    """

    graph: Graph
    symbols: tuple[Symbol, ...]  # One for each open symbol, with its number, even if the graph has lost it.
    guards: tuple[Guard, ...]


def resized(
    graph: Graph, values: Mapping[Symbol, int], definitions: Mapping[Symbol, Op] | None = None
) -> Graph:
    """The graph with these ints or formulas in place of its symbols.

    `definitions` replace the ops that define symbols. Each keeps a symbol of its own even if that has been
    solved for, since it must test the equation.
    """
    copies: dict[Graph, Graph] = {}
    for part in innermost_first(graph):
        made = {x: Value(substituted(x.type, values)) for x in part.parameters}
        nodes = []
        for node in part.nodes:
            op, regions = substituted(node.op, values), [copies[region] for region in node.regions]
            op = definitions[op.symbol] if definitions and isinstance(op, ops.DefineSize) else op
            nodes.append(Node(op, [made[x] for x in node.operands], regions, node.where))
            made.update(zip(node.results, nodes[-1].results, strict=True))
        parameters, results = (tuple(made[x] for x in group) for group in (part.parameters, part.results))
        copies[part] = Graph(parameters, tuple(nodes), results)
    return copies[graph]


def close(
    graph: Graph, guards: Guards, fixed: Collection[int] = (), planned: Mapping[int, int] | None = None
) -> Closed:
    """`fixed` and `planned` go by the symbols' numbers.

    Args:
        fixed: The symbols to specialise to their values in the call at hand.
        planned: Values to plan for, in place of those.
    """
    pins = [Guard(x.size - x.typical, Relation.ZERO) for x in guards.symbols if x.number in fixed]
    recorded = [*pins, *guards.recorded]
    solved, unsolved, assumed = _solved(recorded)
    try:
        return _closed(graph, guards.symbols, [*recorded, *assumed], solved, planned or {})
    except ShapeError:  # Two sizes are equal by an equation that could not be solved.
        if not unsolved:
            raise
        return close(graph, guards, {*fixed, *(x.number for x in unsolved)}, planned)


def _solved(guards: Sequence[Guard]) -> tuple[dict[Symbol, int], set[Symbol], list[Guard]]:
    """What the equations make of each symbol that they decide, and the symbols of those that are left.

    A solution may assume a symbol's remainder, which its equation need not imply. Those guards come last.
    """
    solved: dict[Symbol, int] = {}
    assumed = []
    equations = [guard.size for guard in guards if guard.relation is Relation.ZERO]
    while step := next(filter(None, map(_solution, equations)), None):
        assumed += [Guard(x.size - y, Relation.ZERO) for x, y in step.items() if x in symbols_in(y)]
        solved = step | {symbol: substitute(size, step) for symbol, size in solved.items()}
        equations = [size for x in equations if isinstance(size := substitute(x, step), Size)]
    return solved, {symbol for size in equations for symbol in symbols_in(size)}, assumed


def _solution(zero: int) -> dict[Symbol, int]:
    """One symbol in terms of others, which are known no later than it is."""
    symbols = sorted(symbols_in(zero), key=lambda symbol: (symbol.is_computed, symbol.number), reverse=True)
    found = []
    for symbol in symbols[:1] if symbols and symbols[0].is_computed else symbols:
        factor, rest = sizes.split(zero, symbol.size)
        if not isinstance(factor, Size) and factor and symbol not in symbols_in(rest):
            value = sizes.exact_quotient(-rest if factor > 0 else rest, abs(factor))
            found += [] if value is None else [(symbol, value)]
    if found:  # total = past + new is evidently a size, and past = total - new is not.
        return dict([max(found, key=lambda pair: sizes.least(pair[1]) >= 0)])
    for dividend, divisor in sizes.moduli(zero):  # n % 4 == 0 makes n the formula 4 * (n // 4).
        symbol, *others = symbols_in(dividend)
        if not others and not isinstance(dividend - symbol.size, Size) and len(symbols) < 4:
            step = {symbol: symbol.size // divisor * divisor + symbol.typical % divisor}
            if not sizes.same(substitute(zero, step), zero):
                return step
    return {}


def _closed(
    graph: Graph,
    symbols: Sequence[Symbol],
    guards: Sequence[Guard],
    solved: Mapping[Symbol, int],
    planned: Mapping[int, int],
) -> Closed:
    typical = _typical(graph, symbols, solved, planned)
    bounds = [replace(guard, size=substitute(guard.size, solved)) for guard in guards]
    renamed: dict[Symbol, int] = {}
    made = []
    for x in symbols:
        low, high = _narrowed(x, [*guards, *bounds])
        high = (
            substitute(x.high, renamed)
            if high == x.most
            else sizes.smaller(substitute(x.high, renamed), high)
        )
        # In a loop, both `i` and `n - i` must be worth planning for.
        middle = (low + sizes.estimate(high)) // 2 if x.role is Role.LOCAL else typical[x]
        made.append(Symbol(x.number, x.name, x.role, low, high, min(max(middle, low), sizes.most(high))))
        renamed[x] = made[-1].size
    known = renamed | {x: y.least for x, y in zip(symbols, made, strict=True) if y.least == y.most}
    values = {x: substitute(solved.get(x, x.size), known) for x in symbols}
    left = [replace(guard, size=substitute(guard.size, renamed)) for guard in guards]
    left = list({(x.size, x.relation): x for x in reversed(left) if not _is_implied(x)}.values())[::-1]
    left += _note_facts(symbols, made, values, guards)
    definitions = {
        x: ops.DefineSize(y, tuple(guard for guard in left if _latest_computed(guard) is y))
        for x, y in zip(symbols, made, strict=True)
    }
    closed = resized(graph, values, definitions)
    return Closed(closed, tuple(made), tuple(guard for guard in left if not _latest_computed(guard)))


def _narrowed(symbol: Symbol, guards: Sequence[Guard]) -> tuple[int, int]:
    """The range that the guards about this symbol alone leave it."""
    low, high, excluded = symbol.least, symbol.most, set()
    for guard in (guard for guard in guards if symbols_in(guard.size) == {symbol}):
        factor, rest = sizes.split(guard.size, symbol.size)
        if isinstance(factor, Size) or isinstance(rest, Size):
            continue
        if guard.relation is Relation.NOT_ZERO:
            excluded.update([] if rest % factor else [-rest // factor])
        elif guard.relation is Relation.ZERO:
            low = high = symbol.typical
        elif factor > 0:
            low = max(low, -(rest // factor))
        else:
            high = min(high, rest // -factor)
    while low in excluded:
        low += 1
    return low, high


def _is_implied(guard: Guard) -> bool:
    low, high = sizes.least(guard.size), sizes.most(guard.size)
    if guard.relation is Relation.NOT_ZERO:
        return low > 0 or high < 0
    return low >= 0 if guard.relation is Relation.NOT_NEGATIVE else low == high == 0


def _note_facts(
    symbols: Sequence[Symbol], made: Sequence[Symbol], values: Mapping[Symbol, int], guards: Sequence[Guard]
) -> list[Guard]:
    """What a range cannot hold, such as that one size is no less than another, is kept for proofs.

    An equation may have turned a guard about the data into a fact about the arguments. Those are returned,
    since they must now be tested before the call.
    """
    known = [guard.size for guard in guards if guard.relation is Relation.NOT_NEGATIVE]
    known += [x.size - y.least for x, y in zip(symbols, made, strict=True)]
    known += [x.high - x.size for x in symbols if x.is_computed]
    facts = [fact for size in known if sizes.least(fact := substitute(size, values)) < 0]
    for fact in dict.fromkeys(facts):
        if symbols_in(fact):
            latest = max(symbols_in(fact), key=lambda symbol: (symbol.is_computed, symbol.number))
            latest.facts = (*latest.facts, fact)
    sizes.forget_proofs()
    tests = (Guard(fact, Relation.NOT_NEGATIVE) for fact in dict.fromkeys(facts))
    return [x for x in tests if not _latest_computed(x) and any(y.is_computed for y in made)]


def _latest_computed(guard: Guard) -> Symbol | None:
    computed = (symbol for symbol in symbols_in(guard.size) if symbol.is_computed)
    return max(computed, key=lambda symbol: symbol.number, default=None)


def _typical(
    graph: Graph, symbols: Sequence[Symbol], solved: Mapping[Symbol, int], planned: Mapping[int, int]
) -> dict[Symbol, int]:
    typical = {x: max(planned.get(x.number, x.typical), _LEAST_TYPICAL) for x in symbols}
    counts = [size for size in _element_counts(graph) if isinstance(size, Size)]
    total = substitute(sum(counts), solved)
    for _ in range(_WORTH_PLANNING.bit_length()):
        if not counts or substitute(total, typical) >= _WORTH_PLANNING:
            break
        typical = {x: min(2 * value, x.most) for x, value in typical.items()}
    return typical


def _element_counts(graph: Graph) -> Iterator[int]:
    yield from (x.type.size for x in graph.parameters)
    for node in graph.all_nodes():
        if isinstance(node.op, ops.Dot):  # Planned for many rows, it would pack a large factor for each few.
            depth = math.prod(pick(node.operands[0].shape, node.op.lhs_contract))
            yield node.results[0].type.size * (depth // _PRODUCTS_PER_ELEMENT)
        yield from (x.type.size for x in node.results if not isinstance(node.op, ops.View))


def has_symbols(graph: Graph) -> bool:
    """Takes a graph whose symbols are those of its parameters, and those that it defines."""
    defines = any(isinstance(node.op, ops.DefineSize | ops.WithSize) for node in graph.all_nodes())
    return defines or not all(x.is_static for x in graph.parameter_types)


def largest_tensors(graph: Graph) -> tuple[int, ...]:
    """Element counts, of which one is above `sizes.MOST` if that of any tensor is."""
    values = (*graph.parameters, *(x for node in graph.all_nodes() for x in node.results))
    counts = dict.fromkeys(sizes.before_call(math.prod(shape)) for shape in {x.shape: 0 for x in values})
    kept: list[int] = []
    for count in sorted((x for x in counts if sizes.most(x) > sizes.MOST), key=sizes.estimate, reverse=True):
        if not any(sizes.surely_le(count, other) for other in kept):
            kept.append(count)
    return tuple(kept)


def scope_sizes(graph: Graph) -> Graph:
    """Turns each DefineSize into a WithSize around the nodes that follow it, so that none moves above it.

    %k = define_size k, %count             %y = with_size k, %count, %x {
    %y = slice %x [0:k]            ->        yield slice %x [0:k]
                                           }
    """
    if not any(isinstance(node.op, ops.DefineSize) for node in graph.all_nodes()):
        return graph
    scoped: dict[Graph, Graph] = {}
    for part in innermost_first(graph):
        b = Builder()
        copies = {x: b.parameter(x.type) for x in part.parameters}
        _copy_scoped(b, part.nodes, part.results, copies, scoped)
        scoped[part] = b.finish([copies[x] for x in part.results])
    return scoped[graph]


def _copy_scoped(
    b: Builder,
    nodes: Sequence[Node],
    wanted: Sequence[Value],
    copies: dict[Value, Value],
    scoped: Mapping[Graph, Graph],
) -> None:
    """`wanted` are the values that are read after these nodes."""
    at = 0
    while at < len(nodes):
        node, at = nodes[at], at + 1
        b.where, operands = node.where, [_copy_of(b, x, copies) for x in node.operands]
        if isinstance(op := node.op, ops.DefineSize):
            copies[node.results[0]], end = operands[0], _end_of_scope(nodes, at - 1)
            later = [*(x for each in nodes[end:] for x in each.operands), *wanted]
            _copy_as_region(b, op, operands[0], nodes[at:end], later, copies, scoped)
            at = end
        else:
            results = b.node(node.op, operands, [scoped[region] for region in node.regions])
            copies.update(zip(node.results, results, strict=True))
    for x in wanted:
        _copy_of(b, x, copies)


def _copy_of(b: Builder, x: Value, copies: dict[Value, Value]) -> Value:
    """A region makes its own copy of a constant, which lowering must be able to see."""
    if x not in copies:
        assert x.node is not None
        copies[x] = b.add(x.node.op, *(_copy_of(b, operand, copies) for operand in x.operands))
    return copies[x]


def _is_constant(x: Value, undefined: Set[Symbol] = frozenset()) -> bool:
    """Whether it can be made again from a constant, in a place where these symbols have no value."""
    while (
        isinstance(x.op, ops.View | ops.Convert) and x.node and undefined.isdisjoint(symbols_needed(x.node))
    ):
        x = x.operands[0]
    return isinstance(x.op, ops.Constant)


def _end_of_scope(nodes: Sequence[Node], start: int) -> int:
    """After the last node that needs the symbol, or one that is defined meanwhile.

    A size that has guards must be tested before any result is trusted, so its scope has no end.
    """
    defined: set[Symbol] = set()
    end = start + 1
    for at, node in enumerate(nodes[start:], start):
        if isinstance(op := node.op, ops.DefineSize) and op.symbol.role is Role.DATA:
            return len(nodes)
        if not defined.isdisjoint(symbols_needed(node)):
            end = at + 1
        if isinstance(op, ops.DefineSize):
            defined.add(op.symbol)
    return end


def symbols_needed(node: Node) -> set[Symbol]:
    """Defining a size tests it against its bound, so that needs the bound's symbols too."""
    nodes = (node, *(inner for region in node.regions for inner in region.all_nodes()))
    found = {symbol for each in nodes for symbol in mentioned(each.op)}
    defining = (x.op for x in nodes if isinstance(x.op, ops.DefineSize | ops.WithSize))
    found.update(*(symbols_in(op.symbol.high) for op in defining))
    return found.union(*(mentioned(x.type) for each in nodes for x in (*each.operands, *each.results)))


def _copy_as_region(
    b: Builder,
    op: ops.DefineSize,
    count: Value,
    nodes: Sequence[Node],
    later: Sequence[Value],
    copies: dict[Value, Value],
    scoped: Mapping[Graph, Graph],
) -> None:
    own = {x for node in nodes for x in node.results}
    defined = {op.symbol, *(node.op.symbol for node in nodes if isinstance(node.op, ops.DefineSize))}
    results = [x for x in dict.fromkeys(later) if x in own and not _is_constant(x, defined)]
    if op.symbol.role is Role.DATA and not results:
        results = list(later[:1])  # Or the test of its guards would be dead code.
    read = dict.fromkeys([*(x for node in nodes for x in node.operands), *results])
    passed = [x for x in read if x not in own and not _is_constant(x)]
    inner = Builder(where := b.where)
    inside = {x: inner.parameter(x.type) for x in passed}
    _copy_scoped(inner, nodes, results, inside, scoped)
    b.where, body = where, inner.finish([inside[x] for x in results])
    made = b.node(ops.WithSize(op.symbol, op.guards), [count, *(copies[x] for x in passed)], [body])
    copies.update(zip(results, made, strict=True))
