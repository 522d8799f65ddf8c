"""Splits and orders each group to suit the groups that read it, so that stacks pass on without copies.

    a = (x0 * p, x1 * p, y0 * q, y1 * q)      ->      a = (x1 * p, x0 * p); b = (y0 * q, y1 * q)
    sin(a1, a0); cos(a2, a3)                          sin(a); cos(b)

The parts of a group take its place in the order, which therefore stays valid.
"""

from collections import defaultdict
from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.passes.merge.batching import can_stack, stacked_count
from tensorweld.passes.merge.grouping import FEWEST_MEMBERS, Group

Column = tuple[Value, ...]  # Values of one type that are wanted as one stack.


def is_join(node: Node) -> bool:
    """A concatenation of many equal parts is a stack in all but shape."""
    if not isinstance(node.op, ops.Concatenate) or len(node.operands) < FEWEST_MEMBERS:
        return False
    first = node.operands[0]
    return can_stack(first) and all(x.shape == first.shape for x in node.operands)


def columns(group: Group) -> list[Column]:
    """The stacks that a group reads."""
    first = group[0]
    if len(group) == 1:
        return [first.operands] if is_join(first) else []
    return [tuple(node.operands[slot] for node in group) for slot in range(stacked_count(first))]


def align(groups: Sequence[Group]) -> list[Group]:
    owners = {node: index for index, group in enumerate(groups) if len(group) > 1 for node in group}
    wanted: defaultdict[int, list[Group]] = defaultdict(list)
    aligned = []
    for index in reversed(range(len(groups))):
        parts = _split(groups[index], wanted[index]) if index in wanted else [groups[index]]
        aligned += parts
        for column in (column for part in parts for column in columns(part)):
            by_owner: defaultdict[int, dict[Node, None]] = defaultdict(dict)
            for x in column:
                if x.node in owners:
                    by_owner[owners[x.node]][x.node] = None
            for owner, nodes in by_owner.items():
                wanted[owner].append(tuple(nodes))
    return aligned[::-1]


def _split(group: Group, wanted: Sequence[Group]) -> list[Group]:
    """The longest wishes come true first."""
    left = dict.fromkeys(group)
    parts = []
    for wish in sorted(wanted, key=len, reverse=True):
        if len(wish) < FEWEST_MEMBERS:
            break
        if all(node in left for node in wish):
            parts.append(wish)
            for node in wish:
                del left[node]
        elif any(node in left for node in wish):
            return [group]  # Overlapping ranges, as of neighbours in a chain, are slices of the whole.
    if 0 < len(left) < FEWEST_MEMBERS:
        return [group]
    return [*parts, tuple(left)] if left else parts
