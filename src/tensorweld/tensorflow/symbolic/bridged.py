"""Has TensorFlow translate one op, through its rule, and makes the result serve symbolic sizes.

An op whose inputs have exact shapes needs nothing more. An elementwise op is translated for scalars. An op in
UNIFORM is translated twice, with other primes in place of the symbols, and where the two texts differ the
numbers become formulas:

    broadcast_in_dim %max -> tensor<10007x4>       tensor<10037x4>       tensor<n x 4>

That would be wrong for an op that is written in another way above or below some size, as a slice is. So only
ops are listed whose form is the same for every size from 1 up.
"""

import copy
import dataclasses
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final, TypeAlias

import numpy as np
import tensorflow as tf

from tensorweld.errors import Location, ShapeError, UnsupportedError
from tensorweld.formats.stablehlo import Module
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.sizes import Size, estimate, is_symbolic, same
from tensorweld.ir.types import Array, TensorType
from tensorweld.library import arrays
from tensorweld.library.tensor import Tensor
from tensorweld.tensorflow.lowering import Piece, graph_of, translated
from tensorweld.tensorflow.rules.context import Check, Untranslatable
from tensorweld.tensorflow.support import written_variables
from tensorweld.tensorflow.symbolic.context import ImportContext
from tensorweld.tensorflow.trace import Edge, Op, meaning

BROADCASTING: Final = frozenset(
    """Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Complex Div DivNoNan Equal FloorDiv FloorMod Greater
    GreaterEqual LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual Pow
    RealDiv RightShift SelectV2 SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
    """.split()  # noqa: SIM905
)
ELEMENTWISE: Final = BROADCASTING | frozenset(
    """Abs Acos Acosh AddN Angle Asin Asinh Atan Atanh Cast Ceil ComplexAbs Conj Cos Cosh Digamma Elu EluGrad
    Erf Erfc Erfinv Exp Expm1 Floor Imag Inv Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Lgamma Log
    Log1p LogicalNot Neg OnesLike PopulationCount Real Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad
    Rint Round Rsqrt RsqrtGrad Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Snapshot Softplus SoftplusGrad
    Softsign SoftsignGrad Sqrt SqrtGrad Square Tan Tanh TanhGrad ZerosLike""".split()  # noqa: SIM905
)
UNIFORM: Final = frozenset(
    """ArgMax ArgMin AvgPool AvgPool3D AvgPoolGrad BatchMatMul BatchMatMulV2 BatchMatMulV3 Bitcast ClipByValue
    Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2
    Cumprod Cumsum DepthToSpace DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
    DepthwiseConv2dNativeBackpropInput Einsum FusedBatchNormV3 GatherNd GatherV2 L2Loss LogSoftmax LowerBound
    MaxPool MaxPool3D MaxPool3DGrad MaxPoolGrad OneHot ResizeBilinear ResizeNearestNeighbor ResourceScatterAdd
    ResourceScatterSub ResourceScatterUpdate ScatterNd Select Softmax SoftmaxCrossEntropyWithLogits
    SpaceToDepth SparseSoftmaxCrossEntropyWithLogits StatelessRandomUniform StatelessRandomUniformV2
    TensorScatterAdd TensorScatterUpdate TopKV2 UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentSum
    UpperBound""".split()  # noqa: SIM905
)
# The inputs that XLA must know, by their names in the op's definition.
_SIZES: Final = frozenset(
    {"depth", "filter_sizes", "input_sizes", "k", "num_segments", "orig_input_shape", "shape", "size"}
)
_SETTINGS: Final = frozenset({"alg", "axis", "dimension"})
# For the two translations. With more symbols they are smaller, so that no tensor is past the limits.
_FEW_PRIMES: Final = (10007, 10009), (10037, 10039)
_MANY_PRIMES: Final = (211, 223, 227, 229), (233, 239, 241, 251)
_UNCOMPARED: Final = frozenset({"where", "loc", "locs", "text", "xla_shape"})  # No handler reads these.

_Known: TypeAlias = Mapping[
    int, Array
]  # The inputs that TensorFlow is shown. Sizes among them may be formulas.
_Translation: TypeAlias = tuple[Module, list[Check]]


class Bridge:
    """Keeps each translation, since it takes some tens of milliseconds and a model repeats its layers."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._made: dict[Hashable, _Translation] = {}

    def add(self, ctx: ImportContext, operands: Sequence[Tensor], used: Container[Edge]) -> None:
        """The context gains the op's checks, its updates, and those of its outputs that are used."""
        piece = _alone(ctx.op, used)
        results = self._elementwise(ctx, piece, operands) if ctx.op.type in ELEMENTWISE else None
        ctx.tensors.update(zip(piece.outputs, results or self._whole(ctx, piece, operands), strict=True))

    def _elementwise(
        self, ctx: ImportContext, piece: Piece, operands: Sequence[Tensor]
    ) -> list[Tensor] | None:
        """None if its rule looks at more than one element."""
        if ctx.op.type in BROADCASTING:
            operands = arrays.broadcast_together(*operands)
        if any(x.shape != operands[0].shape for x in operands):
            raise ShapeError(f"the inputs of {ctx.op.type} have different shapes")
        types = [TensorType(x.dtype) for x in operands]
        module, checks = self._translated(piece, types, {})
        if (region := _of_scalars(graph_of(piece, module, types, {}))) is None:
            return None
        results = arrays.map_elements(ctx.b, region, [x.value for x in operands], operands[0].shape)
        return _with_checks(ctx, results, checks)

    def _whole(self, ctx: ImportContext, piece: Piece, operands: Sequence[Tensor]) -> list[Tensor]:
        op, types = ctx.op, [x.value.type for x in operands]
        names = dict(enumerate(each.name for each in op.operation.op_def.input_arg))
        known = {at: array for at, x in enumerate(operands) if (array := ctx.constant(x)) is not None}
        if op.type in UNIFORM:  # Were it shown constant indices, it would check them against a prime.
            known = {at: x for at, x in known.items() if names[at] in _SIZES | _SETTINGS}
        for at in (at for at, name in names.items() if name in _SIZES and at not in known):
            if op.type not in UNIFORM:
                raise _exact_only(op)
            known[at] = _objects(ctx.sizes(operands[at])).reshape(operands[at].shape)
        module, checks = self._general(piece, types, known)
        taken = [x.value for at, x in enumerate(operands) if at not in known]
        return _with_checks(ctx, _inlined(ctx.b, graph_of(piece, module, types, known), taken), checks)

    def _general(self, piece: Piece, types: Sequence[TensorType], known: _Known) -> _Translation:
        sizes = [*(n for x in types for n in x.shape), *(n for x in known.values() for n in x.flat)]
        if not is_symbolic(sizes):
            return self._translated(piece, types, known)
        if _is_uniform(piece.ops[0], types):
            symbolic = [
                size for size in sizes if isinstance(size, Size) and size > 0
            ]  # A 0 is left as it is.
            # Sizes with different formulas may have to be equal, but asking costs a guard.
            for are_equal in same, lambda x, y: estimate(x - y) == 0 and x == y:
                with suppress(Untranslatable, _NotUniformError):
                    return self._from_primes(piece, types, known, symbolic, are_equal)
        raise _exact_only(piece.ops[0])

    def _from_primes(
        self,
        piece: Piece,
        types: Sequence[TensorType],
        known: _Known,
        sizes: Sequence[int],
        are_equal: Callable[[int, int], bool],
    ) -> _Translation:
        distinct = [x for at, x in enumerate(sizes) if not any(are_equal(x, y) for y in sizes[:at])]
        trials = _FEW_PRIMES if len(distinct) <= len(_FEW_PRIMES[0]) else _MANY_PRIMES
        if len(distinct) > len(trials[0]):
            raise _NotUniformError

        def translation(primes: Sequence[int]) -> _Translation:
            def exact(size: int) -> int:
                pairs = zip(distinct, primes, strict=False) if isinstance(size, Size) else ()
                return next((prime for each, prime in pairs if are_equal(size, each)), None) or int(size)

            given = {at: _mapped(exact, x) for at, x in known.items()}
            return self._translated(
                piece, [TensorType(x.dtype, tuple(map(exact, x.shape))) for x in types], given
            )

        (first, checks), (second, _) = map(translation, trials)
        return _merged(first, second, partial(_formula, list(zip(distinct, *trials, strict=False)))), checks

    def _translated(self, piece: Piece, types: Sequence[TensorType], known: _Known) -> _Translation:
        (op,), known = piece.ops, {at: x.astype(types[at].dtype.numpy) for at, x in known.items()}
        wanted, given = (
            tuple(x in piece.outputs for x in op.outputs),
            [(at, x.tobytes()) for at, x in known.items()],
        )
        if (key := (meaning(op), wanted, *types, *given)) not in self._made:
            module, checks = translated(piece, types, known, self._title)
            self._made[key] = dataclasses.replace(module, attributes={}), checks  # Each has a new name.
        return self._made[key]


def _exact_only(op: Op) -> UnsupportedError:
    return UnsupportedError(f"TensorFlow can write {op.type} only for exact sizes")


def _is_uniform(op: Op, types: Sequence[TensorType]) -> bool:
    """Where a size is hidden in a float, or in a common divisor, two translations may agree by chance."""
    if op.type.startswith("Resize") and is_symbolic(types[0].shape[1:]):
        return False
    if op.type == "FusedBatchNormV3" and op.operation.get_attr("is_training"):
        return False
    variables = (x for x, edge in zip(types, op.inputs, strict=True) if edge.variable)
    return op.type in UNIFORM and all(x.is_static for x in variables)


def _alone(op: Op, used: Container[Edge]) -> Piece:
    """The op, with an edge of its own for each input. Its checks are only those that lead to what is used."""
    variables, outputs = [x for x in op.inputs if x.variable], [x for x in op.outputs if x in used]
    if len(set(variables)) < len(variables) or any(x.dtype in (tf.variant, tf.resource) for x in outputs):
        raise _exact_only(op)
    alone = copy.copy(op)
    alone.inputs = [edge if edge.variable else Edge(edge.tensor, edge.shape) for edge in op.inputs]
    return Piece([alone], alone.inputs, [*outputs, *dict.fromkeys(written_variables(op))])


def _inlined(b: Builder, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
    """Its nodes take the place of the op in the user's code, not that of their text."""
    values = dict(zip(graph.parameters, arguments, strict=True))
    for node in graph.nodes:
        results = b.node(node.op, [values[x] for x in node.operands], node.regions)
        values.update(zip(node.results, results, strict=True))
    return [values[x] for x in graph.results]


def _with_checks(ctx: ImportContext, results: Sequence[Value], checks: Sequence[Check]) -> list[Tensor]:
    """The last result is the op's own status. The checks may have been made for another op like it."""
    *outputs, status = (Tensor(ctx.b, x) for x in results)
    for number, check in enumerate(checks, 1):
        problem = check.failure.problem.replace(repr(check.op.name), repr(ctx.op.name))
        failure = dataclasses.replace(check.failure, problem=problem, where=ctx.op.where)
        ctx.add_check(status != number, Check(failure, ctx.op, check.tensorflow_raises))
    return outputs


def _of_scalars(graph: Graph) -> Graph | None:
    """Without the views and reductions that do nothing to a scalar. None if it is still not elementwise."""
    if any(x.shape for node in graph.nodes for x in node.results):
        return None
    b = Builder()
    values = {x: b.parameter(x.type) for x in graph.parameters}
    for node in graph.nodes:
        results: Sequence[Value] = [values[x] for x in node.operands]
        if isinstance(node.op, ops.Reduce):
            half = len(results) // 2
            results = b.inline(node.regions[0], [*results[half:], *results[:half]])
        elif not isinstance(node.op, ops.View):
            results = b.node(node.op, results, node.regions)
        values.update(zip(node.results, results, strict=True))
    region = b.finish([values[x] for x in graph.results])
    return region if arrays.is_elementwise(region) else None


# One module with formulas, from two with primes.


class _NotUniformError(Exception):
    pass


def _objects(elements: Sequence[int]) -> Array:
    return np.fromiter(elements, object, len(elements))


def _mapped(function: Callable[[int], int], x: Array) -> Array:
    return _objects(list(map(function, x.flat))).reshape(x.shape) if x.dtype == object else x


def _formula(sizes: Sequence[tuple[int, ...]], first: int, second: int) -> int:
    """The product of sizes, give or take 1, that is each number in its translation.

    `sizes` have each formula with its two primes.
    """
    for offset in 0, -1, 1:
        rest, product, expected = first - offset, 1, 1
        for size, prime, other in sizes:
            while rest and rest % prime == 0:
                rest, product, expected = rest // prime, product * size, expected * other
        if rest * expected + offset == second:
            return rest * product + offset
    raise _NotUniformError


def _merged(x: Any, y: Any, formula: Callable[[int, int], int]) -> Any:
    """Takes two parts of syntax trees."""
    if type(x) is not type(y):
        raise _NotUniformError
    if type(x) is int:
        return x if x == y else formula(x, y)
    if isinstance(x, np.ndarray):
        if x.shape == y.shape and x.tobytes() == y.tobytes():
            return x
        return _objects(_merged(x.ravel().tolist(), y.ravel().tolist(), formula)).reshape(x.shape)
    if isinstance(x, list | tuple) and len(x) == len(y):
        return type(x)(_merged(*pair, formula) for pair in zip(x, y, strict=True))
    if isinstance(x, dict) and x.keys() == y.keys():
        return {name: _merged(x[name], y[name], formula) for name in x if name not in _UNCOMPARED}
    if dataclasses.is_dataclass(x) and not isinstance(x, type | Location):
        names = (field.name for field in dataclasses.fields(x) if field.name not in _UNCOMPARED)
        return dataclasses.replace(x, **{n: _merged(getattr(x, n), getattr(y, n), formula) for n in names})
    if x != y:
        raise _NotUniformError
    return x
