"""Computes the values that shapes depend on, while a program is being imported."""

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value, mentioned
from tensorweld.ir.sizes import Symbol, estimate
from tensorweld.ir.types import Array
from tensorweld.reference.evaluate import evaluate_node

_LARGEST = 1 << 16  # Elements. Sizes are never computed from a larger tensor.
# A small result may cost these much, a collective or custom call leaves the program, and a seed is random.
_UNBOUNDED = (
    ops.Loop,
    ops.Composite,
    ops.ReduceWindow,
    ops.Convolution,
    ops.Collective,
    ops.CustomCall,
    ops.Seed,
)


class Constants:
    """Evaluates a value only when it is asked for, so a program with fixed shapes pays nothing.

    A value that depends on a symbolic size is unknown, unless `fixes_sizes` lets it specialise the program.
    """

    def __init__(self, fixes_sizes: bool = False) -> None:
        self._fixes_sizes = fixes_sizes
        self._known: dict[Value, Array | None] = {}
        self._sources: dict[Value, Value] = {}

    def bind(self, parameter: Value, source: Value) -> None:
        """Records that a region's parameter, or a loop's result, always holds a value from outside."""
        self._sources[parameter] = source

    def inputs(self, value: Value) -> tuple[Value, ...]:
        return (self._sources[value],) if value in self._sources else value.operands

    def was_asked(self, value: Value) -> bool:
        return value in self._known

    def evaluate(self, root: Value) -> Array | None:
        """The elements of `root`, or None if they depend on the program's arguments."""
        pending = [root]
        while pending:
            value = pending[-1]
            inputs = self.inputs(value)
            if value in self._known:
                pending.pop()
            elif estimate(value.type.size) > _LARGEST:
                self._known[value] = None
            elif missing := [source for source in inputs if source not in self._known]:
                pending += missing
            else:
                self._compute(value, [self._known[source] for source in inputs])
        return self._known[root]

    def _compute(self, value: Value, inputs: list[Array | None]) -> None:
        arrays = [array for array in inputs if array is not None]
        if value.node is None or value in self._sources:
            self._known[value] = arrays[0] if arrays else None
        elif (
            len(arrays) < len(inputs)
            or _is_costly(value.node)
            or ((symbols := _symbols(value.node)) and not self._fixes_sizes)
        ):
            self._known[value] = None
        else:
            results = evaluate_node(value.node, arrays, {x: int(x.size) for x in symbols})
            self._known.update(zip(value.node.results, results, strict=True))


def _symbols(node: Node) -> set[Symbol]:
    nodes = (node, *(inner for region in node.regions for inner in region.all_nodes()))
    return {y for x in nodes if not isinstance(x.op, ops.Constant | ops.Elementwise) for y in mentioned(x.op)}


def _is_costly(node: Node) -> bool:
    """Whether running the node could take long, which reading a program must never do."""
    nested = (inner for region in node.regions for inner in region.all_nodes())
    return any(
        isinstance(each.op, _UNBOUNDED) or any(estimate(x.type.size) > _LARGEST for x in each.results)
        for each in (node, *nested)
    )
