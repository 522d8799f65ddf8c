"""When a kernel may write over a value that it reads, judged from the indices it really reads."""

from weakref import WeakKeyDictionary

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.plan.index import flatten
from tensorweld.plan.nest import Pattern, storage, updated
from tensorweld.plan.steps import Fusion

# Each result of a case asks about the cases inside it, which would be exponential in their nesting.
_PASSED_THROUGH: WeakKeyDictionary[Node, dict[int, int]] = WeakKeyDictionary()


def can_overwrite(fusion: Fusion, new: Value, old: Value) -> bool:
    """True if each element of `old` is read only by the step that replaces it, or safely before."""
    before = True
    for stage in fusion.stages:
        nest = stage.nest
        reads = [term for term in nest.reads if term.value is old]
        if new not in nest.results:
            if reads and not (before and not fusion.tiles):
                return False
            continue
        before = False
        if reads and (
            nest.pattern not in (Pattern.MAP, Pattern.UPDATE) or old.dtype.itemsize != new.dtype.itemsize
        ):
            return False
        written = flatten(nest.writes, new.shape)
        if any(flatten(term.at, old.shape) != written for term in reads):
            return False
    return True


def passed_through(case: Node) -> dict[int, int]:
    """For each result that some branch makes by updating or returning an operand, that operand's index."""
    if case in _PASSED_THROUGH:
        return _PASSED_THROUGH[case]
    pairs: dict[int, int] = {}
    for branch in case.regions:
        operand = {parameter: index + 1 for index, parameter in enumerate(branch.parameters)}
        for index, result in enumerate(branch.results):
            source = operand.get(_origin(result))
            if source is not None and source not in pairs.values():
                pairs.setdefault(index, source)
    _PASSED_THROUGH[case] = pairs
    return pairs


def _origin(value: Value) -> Value:
    """The value that this one is made from by updates alone."""
    while node := (value := storage(value)).node:
        if updated(node) or isinstance(node.op, ops.While):
            value = node.operands[value.index]
        elif isinstance(node.op, ops.Case) and value.index in (pairs := passed_through(node)):
            value = node.operands[pairs[value.index]]
        else:
            break
    return value
