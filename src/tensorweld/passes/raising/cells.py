"""Scalar replacement: a part of an array that every step updates is carried on its own.

    for k (c) { yield update c, c[i] + f(k), i }   ->   update c, (for k (s = c[i]) { yield s + f(k) }), i

That turns an accumulation in memory into a plain reduction.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensorweld.analysis.affine import Scope
from tensorweld.analysis.dependence import Access, Footprint, SerialError, access_of
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Node, Value


@dataclass(frozen=True, slots=True)
class Cell:
    """A box of a carried array, which is the same at every step and overlaps no other access."""

    slot: int
    access: Access
    starts: Sequence[Value]  # Outside the loop.
    shape: tuple[int, ...]

    def read(self, b: Builder, array: Value) -> Value:
        return b.add(ops.DynamicSlice(self.shape), b.reshape(array, self.access.frame), *self.starts)

    def written(self, b: Builder, array: Value, contents: Value) -> Value:
        framed = b.reshape(array, self.access.frame)
        return b.reshape(b.add(ops.DynamicUpdateSlice(), framed, contents, *self.starts), array.shape)


@dataclass(frozen=True, slots=True)
class Promoted:
    """A For that carries its cells first, and the nodes that read them before it."""

    loop: Node
    cells: Sequence[Cell] = ()
    prelude: Sequence[Node] = ()

    def finish(self, b: Builder, results: Sequence[Value], nodes: Sequence[Node]) -> list[Value]:
        """Adds the nodes that stand for the loop, and gives the results of the one that it was made from."""
        b.nodes += [*self.prelude, *nodes]
        b.where, finals = self.loop.where, list(results[len(self.cells) :])
        for cell, contents in zip(self.cells, results, strict=False):
            finals[cell.slot] = cell.written(b, finals[cell.slot], contents)
        return finals


def with_cells(loop: Node, scope: Scope) -> Promoted:
    b, (body,), step = Builder(loop.where), loop.regions, scope.inside(loop, loop.regions[0])
    cells = [cell for slot in range(len(loop.results)) for cell in _cells(b, loop, slot, step)]
    if not cells:
        return Promoted(loop)
    inner = Builder(loop.where)
    initial = [cell.read(b, loop.operands[cell.slot]) for cell in cells]
    own = [inner.parameter(x.type) for x in initial]
    copies = {x: inner.parameter(x.type) for x in body.parameters}
    # What the cells hold in each version of their arrays.
    held: dict[Value, dict[Access, Value]] = {}
    for cell, parameter in zip(cells, own, strict=True):
        held.setdefault(body.parameters[cell.slot], {})[cell.access] = parameter
    for node in body.nodes:
        inner.where = node.where
        copies.update(zip(node.results, _copied(inner, node, copies, held, step), strict=True))
    results = [*(held[body.results[x.slot]][x.access] for x in cells), *(copies[x] for x in body.results)]
    assert isinstance(loop.op, ops.For)
    op = replace(loop.op, carried=len(results))
    return Promoted(Node(op, [*initial, *loop.operands], [inner.finish(results)], loop.where), cells, b.nodes)


def _copied(
    b: Builder, node: Node, copies: dict[Value, Value], held: dict[Value, dict[Access, Value]], step: Scope
) -> Sequence[Value]:
    operands = [copies[x] for x in node.operands]
    if contents := held.get(node.operands[0]) if operands else None:
        is_read = isinstance(node.op, ops.Slice | ops.DynamicSlice)
        if not is_read:
            held[node.results[0]] = contents
        if not isinstance(node.op, ops.Reshape) and (access := access_of(node, step)) in contents:
            if is_read:
                return [contents[access]]
            held[node.results[0]] = contents | {access: operands[1]}
            return operands[:1]
    return b.node(node.op, operands, node.regions)


def _cells(b: Builder, loop: Node, slot: int, step: Scope) -> list[Cell]:
    (body,) = loop.regions
    outside = dict(list(zip(body.parameters, loop.operands, strict=True))[len(loop.results) + 1 :])
    updates, versions = [], {body.parameters[slot]}
    for node in (node for node in body.nodes if not versions.isdisjoint(node.operands)):
        if node.regions or (isinstance(node.op, ops.Slice) and set(node.op.strides) != {1}):
            return []
        if isinstance(node.op, ops.DynamicUpdateSlice | ops.Reshape):
            versions.update(node.results)
        # Hoisting has left no other invariants in the body than those with no operands.
        is_fixed = all(x in outside or (x.node and not x.operands) for x in node.operands[2:])
        updates += [node] * (isinstance(node.op, ops.DynamicUpdateSlice) and is_fixed)
    if not updates:
        return []
    try:
        footprint = Footprint(body, slot, step)
    except SerialError:
        return []
    cells, accesses = [], footprint.reads | footprint.writes
    for access, node in {access_of(node, step): node for node in updates}.items():
        exists = node.operands[0].type.is_static or all(access.is_inside)  # Even if the loop takes no step.
        if exists and all(other == access or access.misses(other) for other in accesses):
            starts = [b.add(x.node.op) if x.node else outside[x] for x in node.operands[2:]]
            cells.append(Cell(slot, access, starts, node.operands[1].shape))
    return cells
