"""Replaces every complex value with two real ones, so that later stages know only real numbers.

    (z: c64[8]) -> z * z        becomes        (p: f32[8,2]) -> stack(x*x - y*y, x*y + y*x)
                                               with x = p[:, 0] and y = p[:, 1]

The top graph's complex parameters and results keep their bytes, and so gain a last axis of 2. In a
region, each becomes two neighbouring parameters or results.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Op, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.sizes import is_symbolic
from tensorweld.ir.types import Axes, Shape, TensorType, other_axes, pick
from tensorweld.library.complex import FUNCTIONS, Complex, compare
from tensorweld.library.tensor import Tensor, stack
from tensorweld.passes.dead_code import used_nodes
from tensorweld.passes.rewrite import innermost_first

Parts: TypeAlias = Sequence[Value]  # A real value alone, or a real and an imaginary part.

SHALLOW = 4  # With sums this short, storing the results of four real dots costs more than the arithmetic.

# These only move elements, so they treat each part as they would the whole.
MOVES = (ops.View, ops.Pad, ops.Concatenate, ops.Select, ops.Gather, ops.DynamicSlice, ops.DynamicUpdateSlice)


def split_complex(graph: Graph) -> Graph:
    if not any(_holds_complex(part) for part in graph.walk()):
        return graph
    split: dict[Graph, Graph] = {}
    for part in innermost_first(graph):
        changes = _holds_complex(part) or any(split[r] is not r for node in part.nodes for r in node.regions)
        split[part] = _split_graph(part, split) if changes else part
    return _interleave_ends(graph, split[graph])


def _holds_complex(graph: Graph) -> bool:
    return _any_complex(graph.parameters) or any(_any_complex(node.results) for node in graph.nodes)


def _any_complex(values: Sequence[Value]) -> bool:
    return any(value.dtype.is_complex for value in values)


def _flatten(groups: Sequence[Parts]) -> list[Value]:
    return [part for parts in groups for part in parts]


def _group(flat: Sequence[Value], wholes: Sequence[Value]) -> list[Parts]:
    """Undoes `_flatten` for the parts of these values."""
    remaining = iter(flat)
    return [[next(remaining) for _ in range(1 + whole.dtype.is_complex)] for whole in wholes]


def _interleave_ends(original: Graph, split: Graph) -> Graph:
    b = Builder()
    arguments = [_from_pairs(b, b.parameter(_paired(type)), type) for type in original.parameter_types]
    results = _group(b.inline(split, _flatten(arguments)), original.results)
    return b.finish([_as_pairs(b, parts) for parts in results])


def _call_with_pairs(b: Builder, op: ops.CustomCall, operands: Sequence[Parts]) -> Parts:
    paired = replace(op, results=tuple(map(_paired, op.results)))
    token, *results = b.node(paired, [_as_pairs(b, parts) for parts in operands])
    return [token, *_flatten([_from_pairs(b, *each) for each in zip(results, op.results, strict=True)])]


def _paired(type: TensorType) -> TensorType:
    """The real type that has the same bytes."""
    return TensorType(type.dtype.real, (*type.shape, 2)) if type.dtype.is_complex else type


def _as_pairs(b: Builder, parts: Parts) -> Value:
    """Parts that one op has made are joined in its shape, so that its tiles can do that."""
    if not parts[1:]:
        return parts[0]
    made = [_before_reshapes(part) for part in parts]
    is_joint = made[0].node and made[0].node is made[1].node and made[0].type == made[1].type
    return b.reshape(stack(_complex(b, made if is_joint else parts), -1).value, (*parts[0].shape, 2))


def _before_reshapes(x: Value) -> Value:
    while isinstance(x.op, ops.Reshape):
        x = x.operands[0]
    return x


def _from_pairs(b: Builder, x: Value, type: TensorType) -> Parts:
    return [Tensor(b, x).at(-1, part).value for part in (0, 1)] if type.dtype.is_complex else [x]


def _split_graph(graph: Graph, split: Mapping[Graph, Graph]) -> Graph:
    b = Builder()
    parts: dict[Value, Parts] = {}
    for parameter in graph.parameters:
        type = TensorType(parameter.dtype.real, parameter.shape)
        parts[parameter] = [b.parameter(type) for _ in range(1 + parameter.dtype.is_complex)]
    for node in graph.nodes:
        b.where = node.where
        operands, regions = [parts[x] for x in node.operands], [split[region] for region in node.regions]
        if not _any_complex(node.operands + node.results):
            results: Parts = b.node(node.op, _flatten(operands), regions)
        elif isinstance(node.op, ops.CustomCall):
            results = _call_with_pairs(b, node.op, operands)
        elif regions:
            results = _split_with_regions(b, node, operands, regions)
        else:
            results = _split_plain(b, node.op, operands)
        parts.update(zip(node.results, _group(results, node.results), strict=True))
    return b.finish(_flatten([parts[result] for result in graph.results]))


def _complex(b: Builder, parts: Parts) -> Complex:
    return Complex(Tensor(b, parts[0]), Tensor(b, parts[1]))


def _split_plain(b: Builder, op: Op, operands: Sequence[Parts]) -> Parts:
    match op:
        case ops.Constant(array=array):
            return [b.constant(array.real.copy()), b.constant(array.imag.copy())]
        case ops.Iota(type=type):
            real = b.add(replace(op, type=TensorType(type.dtype.real, type.shape)))
            return [real, b.full(0, real.dtype, real.shape)]
        case ops.Convert(dtype=dtype):
            wanted = 1 + dtype.is_complex
            parts = [b.convert(part, dtype.real) for part in operands[0][:wanted]]
            return parts if len(parts) == wanted else [*parts, b.full(0, dtype.real, parts[0].shape)]
        case ops.Apply(fn=Fn.COMPLEX):
            return _flatten(operands)
        case ops.Apply(fn=fn):
            result = FUNCTIONS[fn](*(_complex(b, parts) for parts in operands))
            return [result.value] if isinstance(result, Tensor) else [part.value for part in result]
        case ops.Compare(direction=direction):
            return [compare(direction, *(_complex(b, parts) for parts in operands)).value]
        case ops.Dot() if _is_shallow(pick(operands[0][0].shape, op.lhs_contract)):
            return [part.value for part in _shallow_dot(op, *(_complex(b, parts) for parts in operands))]
        case ops.Dot() | ops.Convolution():
            (xx, xy), (yx, yy) = ([b.add(op, left, right) for right in operands[1]] for left in operands[0])
            return [b.apply(Fn.SUBTRACT, xx, yy), b.apply(Fn.ADD, xy, yx)]
    if isinstance(op, MOVES):  # A real operand, such as an index, is both its own first and last part.
        return [b.add(op, *(parts[which] for parts in operands)) for which in (0, -1)]
    raise InternalError(f"{op.__class__.__name__} cannot be split into real and imaginary parts")


def _shallow_dot(op: ops.Dot, lhs: Complex, rhs: Complex) -> Complex:
    """Adds up the complex products one by one, in elementwise ops."""
    shape = op.infer([lhs.real.value.type, rhs.real.value.type], ())[0].shape
    depth = math.prod(pick(lhs.real.shape, op.lhs_contract))

    def factors(z: Complex, batch: Axes, contract: Axes, first_free: int) -> list[Complex]:
        free = other_axes(z.real.rank, batch, contract)
        stacked = (depth, *pick(z.real.shape, batch + free))
        axes = (*range(len(batch)), *range(first_free, first_free + len(free)))
        real, imag = (part.transpose(contract + batch + free).reshape(stacked) for part in z)
        return [Complex(*(x.at(0, k).broadcast(shape, axes) for x in (real, imag))) for k in range(depth)]

    left = factors(lhs, op.lhs_batch, op.lhs_contract, len(op.lhs_batch))
    right = factors(rhs, op.rhs_batch, op.rhs_contract, lhs.real.rank - len(op.lhs_contract))
    zero = left[0].map(lambda part: part.like(0))
    return sum((x * y for x, y in zip(left, right, strict=True)), zero)


def _split_with_regions(b: Builder, node: Node, operands: Sequence[Parts], regions: Sequence[Graph]) -> Parts:
    op, flat = node.op, _flatten(operands)
    match op:
        case ops.Loop(carried):
            op = replace(op, carried=len(_flatten(operands[:carried])))
        case ops.Sort():
            regions = [_pair_up(regions[0], node.regions[0])]
        case ops.Reduce() | ops.ReduceWindow() | ops.Scatter():
            if combiners := _independent_combiners(regions[0]):
                return _combine_separately(b, op, flat, combiners)
    return b.node(op, flat, regions)


def _pair_up(comparator: Graph, original: Graph) -> Graph:
    """A comparator takes its two elements of each tensor side by side, and each part is now a tensor."""
    groups = _group(comparator.parameters, original.parameters)
    sides = zip(_flatten(groups[0::2]), _flatten(groups[1::2]), strict=True)
    return replace(comparator, parameters=tuple(_flatten(list(sides))))


def _independent_combiners(region: Graph) -> list[Graph] | None:
    """A region for each result, if each depends only on its own two parameters, as in a sum."""
    count = len(region.results)
    combiners = []
    for index, result in enumerate(region.results):
        nodes, own = used_nodes(region.nodes, [result]), region.parameters[index::count]
        needed = {result, *(x for node in nodes for x in node.operands)}
        if needed.intersection(region.parameters).difference(own):
            return None
        b = Builder()
        pruned = Graph(own, nodes, (result,))
        combiners.append(b.finish(b.inline(pruned, [b.parameter(value.type) for value in own])))
    return combiners


def _combine_separately(b: Builder, op: Op, operands: Sequence[Value], combiners: Sequence[Graph]) -> Parts:
    count = len(combiners)
    indices = operands[count:-count]  # A scatter's; a reduction has nothing between its two groups.
    return [
        b.node(op, [first, *indices, second], [combiner])[0]
        for first, second, combiner in zip(operands[:count], operands[-count:], combiners, strict=True)
    ]


def _is_shallow(depth: Shape) -> bool:
    return not is_symbolic(depth) and 0 < math.prod(depth) <= SHALLOW
