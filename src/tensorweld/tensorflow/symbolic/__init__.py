"""Imports ops whose sizes are symbolic, or are decided by the data.

TensorFlow writes StableHLO only for exact shapes, so here the ops are taken one at a time. One that computes
with sizes has a handler. The others still go through TensorFlow and their rules, as `bridged.py` describes.
"""

from collections.abc import Sequence

from tensorweld.errors import TensorweldError
from tensorweld.formats.source import TracedOrigins
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.library.tensor import Tensor
from tensorweld.tensorflow.lowering import Lowered, Piece
from tensorweld.tensorflow.rules.context import Untranslatable
from tensorweld.tensorflow.symbolic import arithmetic, movement
from tensorweld.tensorflow.symbolic.bridged import Bridge
from tensorweld.tensorflow.symbolic.context import Handlers, ImportContext

__all__ = ["HANDLERS", "Bridge", "import_piece"]

HANDLERS: Handlers = {**arithmetic.HANDLERS, **movement.HANDLERS}


def import_piece(piece: Piece, b: Builder, inputs: Sequence[Value], bridge: Bridge) -> Lowered:
    """Finishes the builder's graph. `inputs` are the values of the piece's."""
    ctx = ImportContext(b, {edge: Tensor(b, x) for edge, x in zip(piece.inputs, inputs, strict=True)})
    used = {*piece.outputs, *(edge for op in piece.ops for edge in op.inputs)}
    for op in piece.ops:
        ctx.op, b.where = op, op.where
        try:
            operands = list(map(ctx.tensor, op.inputs))
            if op.type not in HANDLERS or (made := HANDLERS[op.type](ctx, *operands)) is None:
                bridge.add(ctx, operands, used)
            else:
                ctx.tensors.update(zip(op.outputs, [made] if isinstance(made, Tensor) else made, strict=True))
        except TensorweldError as error:
            raise Untranslatable(error.problem, op) from None
    graph = b.finish([*(ctx.tensor(edge).value for edge in piece.outputs), ctx.status.value])
    return Lowered(graph, TracedOrigins(graph), list(ctx.checks))
