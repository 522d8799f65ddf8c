"""The scalar regions of reductions, scatters and sorts."""

from collections.abc import Sequence

from tensorweld.errors import UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value


def check_scalar(region: Graph) -> None:
    for node in region.nodes:
        simple = isinstance(node.op, ops.Elementwise | ops.Constant | ops.Reshape | ops.Broadcast)
        if not simple or node.results[0].type.size != 1:
            raise UnsupportedError(
                f"the body of a reduction, scatter or sort uses {type(node.op).__name__}",
                where=node.where,
                fix='write it with elementwise ops on scalars, or pass backend="reference"',
            )


def over_tensors(b: Builder, region: Graph, arguments: Sequence[Value]) -> dict[Value, Value]:
    """Each value of the region, computed for whole tensors of one shape at once."""
    values = dict(zip(region.parameters, arguments, strict=True))
    for node in region.nodes:
        operands = [values[x] for x in node.operands]
        if isinstance(node.op, ops.Constant):
            result = b.broadcast(b.reshape(b.add(node.op), ()), arguments[0].shape, ())
        else:
            result = b.add(node.op, *operands) if isinstance(node.op, ops.Elementwise) else operands[0]
        values[node.results[0]] = result
    return values
