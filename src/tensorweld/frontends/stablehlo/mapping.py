"""The handler of `map`, which applies a function of scalars to each element."""

from collections.abc import Sequence

from tensorweld.frontends.stablehlo.site import Handlers, Site
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.ops.checks import check_region, check_same_shape, scalars
from tensorweld.ir.types import DType, Shape, TensorType

_LIFTABLE = (ops.Elementwise, ops.Constant, ops.Call)


def _map(site: Site) -> Value:
    operands, body = site.operands, site.scalar_region(site.take_regions(1)[0])
    types = [x.type for x in operands]
    check_same_shape(types)
    check_region("computation", body, scalars(types), [TensorType(site.result_dtype())])
    shape = operands[0].shape
    nodes = list(body.all_nodes())
    if all(isinstance(node.op, _LIFTABLE) and not any(x.shape for x in node.results) for node in nodes):
        return _lifted(site.b, body, operands, shape)[0]
    return _one_by_one(site.b, body, operands)


def _lifted(b: Builder, body: Graph, operands: Sequence[Value], shape: Shape) -> list[Value]:
    """Applies each op of a scalar graph to whole tensors."""
    values = dict(zip(body.parameters, operands, strict=True))
    for node in body.nodes:
        inputs = [values[operand] for operand in node.operands]
        if isinstance(node.op, ops.Call):
            results = _lifted(b, node.regions[0], inputs, shape)
        else:
            result = b.add(node.op, *inputs)
            results = [result if inputs else b.broadcast(result, shape, ())]
        values.update(zip(node.results, results, strict=True))
    return [values[result] for result in body.results]


def _one_by_one(b: Builder, body: Graph, operands: Sequence[Value]) -> Value:
    """A loop over the elements, for a function that has loops or branches of its own."""
    shape, size, dtype = operands[0].shape, operands[0].type.size, body.results[0].dtype
    if size == 0:
        return b.full(0, dtype, shape)

    def unfinished(b: Builder, index: Value, *_: Value) -> list[Value]:
        return [b.add(ops.Compare(ops.Direction.LT), index, b.full(size, DType.I64))]

    def step(b: Builder, index: Value, result: Value, *inputs: Value) -> list[Value]:
        elements = [b.reshape(b.add(ops.DynamicSlice((1,)), x, index), ()) for x in inputs]
        update = b.reshape(b.inline(body, elements)[0], (1,))
        following = b.apply(ops.Fn.ADD, index, b.full(1, DType.I64))
        return [following, b.add(ops.DynamicUpdateSlice(), result, update, index)]

    state = [b.full(0, DType.I64), b.full(0, dtype, (size,)), *(b.reshape(x, (size,)) for x in operands)]
    regions = [b.region([x.type for x in state], function) for function in (unfinished, step)]
    return b.reshape(b.node(ops.While(2), state, regions)[1], shape)


OPS: Handlers = {"stablehlo.map": _map}
