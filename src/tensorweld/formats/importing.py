"""What importers share: checks that fail a call, and the values that shapes depend on."""

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.types import Array, DType
from tensorweld.library.tensor import Tensor, where
from tensorweld.reference.evaluate import evaluate_node

# Lets a front end make a call fail, as when an index is out of range.


def first_failure(earlier: Value | None, own: Tensor) -> Value:
    """The status after two steps, from that of each."""
    return own.value if earlier is None else where(own.wrap(earlier) == 0, own, own.wrap(earlier)).value


class Checks:
    """The failures of one program. A status is an i32 scalar, or None while nothing can have failed.

    The front end threads the status through its loops and branches as one more value, and should end a
    loop once it is not 0. The program runs on after a failure, with its indices clamped.
    """

    def __init__(self) -> None:
        self._numbers: dict[ops.Failure, int] = {}

    def require(self, status: Value | None, holds: Tensor, failure: ops.Failure) -> Value:
        """The new status. The call fails unless every element of `holds` is true; the first failure wins."""
        b = holds.b
        number = Tensor(b, b.full(self._numbers.setdefault(failure, len(self._numbers) + 1), DType.I32))
        fine = holds.reduce(ops.Fn.AND, tuple(range(holds.rank))) if holds.rank else holds
        return first_failure(status, where(fine, 0, number))

    def finish(self, b: Builder, status: Value | None, results: Sequence[Value]) -> Graph:
        """The whole program."""
        if status is None or not self._numbers:
            return b.finish(results)
        return b.finish(b.node(ops.Check(tuple(self._numbers)), [status, *results]))


# Computes the values that shapes depend on, while a program is being imported.

_LARGEST = 1 << 16  # Elements. Sizes are never computed from a larger tensor.
# A small result may cost these much, a collective waits for other ranks, and a seed is random.
_UNBOUNDED = (ops.Loop, ops.ReduceWindow, ops.Convolution, ops.Collective, ops.Seed)


class Constants:
    """Evaluates a value only when it is asked for, so a program with fixed shapes pays nothing."""

    def __init__(self) -> None:
        self._known: dict[Value, Array | None] = {}
        self._sources: dict[Value, Value] = {}

    def bind(self, parameter: Value, source: Value) -> None:
        """Records that a region's parameter always holds a value from outside it."""
        self._sources[parameter] = source

    def was_asked(self, value: Value) -> bool:
        return value in self._known

    def evaluate(self, root: Value) -> Array | None:
        """The elements of `root`, or None if they depend on the program's arguments."""
        pending = [root]
        while pending:
            value = pending[-1]
            inputs = (self._sources[value],) if value in self._sources else value.operands
            if value in self._known:
                pending.pop()
            elif value.type.size > _LARGEST:
                self._known[value] = None
            elif missing := [source for source in inputs if source not in self._known]:
                pending += missing
            else:
                self._compute(value, [self._known[source] for source in inputs])
        return self._known[root]

    def _compute(self, value: Value, inputs: list[Array | None]) -> None:
        arrays = [array for array in inputs if array is not None]
        if value.node is None:
            self._known[value] = arrays[0] if arrays else None
        elif len(arrays) < len(inputs) or _is_costly(value.node):
            self._known[value] = None
        else:
            self._known.update(zip(value.node.results, evaluate_node(value.node, arrays), strict=True))


def _is_costly(node: Node) -> bool:
    """Whether running the node could take long, which reading a program must never do."""
    nested = (inner for region in node.regions for inner in region.all_nodes())
    return any(
        isinstance(each.op, _UNBOUNDED) or any(result.type.size > _LARGEST for result in each.results)
        for each in (node, *nested)
    )
