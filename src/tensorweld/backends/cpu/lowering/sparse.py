"""A dot or a convolution with sparse weights becomes a `SparseMatmul`, if that is expected to be faster.

    %y = dot %x, %weights      ->      %y = sparse_matmul %x, %tables...

A zero weight makes NaN of an input that is not finite. So each call tests for those, and takes a slower way.
"""

import functools
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

import numpy as np

from tensorweld.analysis.ranges import value_range
from tensorweld.backends.cpu.lowering import sparse_tables
from tensorweld.backends.cpu.lowering.convolution import winograd_block
from tensorweld.backends.cpu.lowering.panels import Machine
from tensorweld.backends.cpu.lowering.sparse_tables import Tables, in_blocks, make_tables
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.patterns import passed_unchanged
from tensorweld.ir.sizes import estimate, multiple_of
from tensorweld.ir.types import Array, Axes, DType, other_axes, pick
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.passes.fold import origins
from tensorweld.passes.lower.integers import is_narrow
from tensorweld.passes.lower.products import last_in_memory, working_dtype
from tensorweld.passes.lower.windows import padded, windows_view
from tensorweld.reference.evaluate import evaluate_node

_FEWEST: Final = 512  # Elements.
_SAMPLES: Final = 128
_SUSPICIOUS: Final = 0.3  # The share of zeros in a sample from which all the weights are looked at.
_MOST_VALUES: Final = 48  # In the formula of a weight.
_GROWTH: Final = 8  # How many times more elements than its largest constant a weight may have.
_FORMULA: Final = (ops.Elementwise, ops.View, ops.Pad, ops.Concatenate, ops.Constant)

_DTYPES: Final = DType.F32, DType.F64, DType.I32
_WORTHWHILE: Final = 0.8  # Of the dense product's cycles. The estimates are no better than that.
_NAN: Final = 2  # A mark that is no sign.
_WHOLE_FLOATS: Final = 1 << 24  # Up to here, f32 holds every integer.
_TRANSFORMS: Final = 0.28  # What Winograd's transforms take, as a share of a direct convolution's cycles.


@dataclass(frozen=True, slots=True)
class Weights:
    """`elements`, times `scales` if they are quantized. Both have the shape of the value."""

    elements: Array
    scales: Array | None
    stored_bytes: int


@dataclass(frozen=True, slots=True)
class _Matrix:
    """`elements[output, input] * scales[output]`, for sums of `dtype`."""

    elements: Array
    scales: Array | None
    dtype: DType
    stored_bytes: int


@dataclass(frozen=True, slots=True)
class _Product:
    op: ops.SparseMatmul
    tables: Tables
    matrix: _Matrix


class Finder:
    """Finds the constant weights that may be sparse. Dense ones cost only a look at a few elements."""

    def __init__(self, graph: Graph) -> None:
        self._outside = passed_unchanged(graph)
        self._verdicts: dict[ops.Constant, bool] = {}

    def weights(self, x: Value) -> Weights | None:
        """None unless `x` is a short formula over constants, of which a large one is largely zeros."""
        formula = self._formula(x) if x.type.size >= _FEWEST else []
        constants = {value.op for value in formula if isinstance(value.op, ops.Constant)}
        if _GROWTH * sum(op.type.size for op in constants) < x.type.size:
            return None
        large = (y for op in constants for y in origins(op) if _GROWTH * y.type.size >= x.type.size)
        if not any(map(self._is_suspect, large)):
            return None
        stored = sum(op.type.nbytes for op in constants)
        product = self._resolved(x)
        while isinstance(product.op, ops.View):
            product = self._resolved(product.operands[0])
        if x.dtype in (DType.F32, DType.F64) and product.op == ops.Apply(ops.Fn.MULTIPLY):
            factors = sorted(product.operands, key=lambda factor: isinstance(factor.op, ops.Broadcast))
            elements, scales = (self._evaluate(x, {product: self._evaluate(y, {})}) for y in factors)
            return Weights(elements, scales, stored)
        return Weights(self._evaluate(x, {}), None, stored)

    def _resolved(self, x: Value) -> Value:
        while x in self._outside:
            x = self._outside[x]
        return x

    def _formula(self, x: Value) -> list[Value]:
        """Empty if it is too long, or depends on an argument."""
        values = [self._resolved(x)]
        for value in values:
            if not isinstance(value.op, _FORMULA) or len(values) > _MOST_VALUES:
                return []
            values += map(self._resolved, value.operands)
        return values

    def _evaluate(self, x: Value, known: dict[Value, Array]) -> Array:
        x = self._resolved(x)
        if x not in known:
            assert x.node is not None
            (known[x],) = evaluate_node(x.node, [self._evaluate(operand, known) for operand in x.operands])
        return known[x]

    def _is_suspect(self, op: ops.Constant) -> bool:
        if op not in self._verdicts:
            positions = (_fractions() * op.type.size).astype(np.intp)
            array = op.glimpse
            sample = array[np.unravel_index(positions, op.type.shape)].astype(DType.F64.numpy)
            # Integers may have a zero point, and one for each output.
            is_repeated = op.type.dtype.is_integer and _repeats(array, positions)
            self._verdicts[op] = bool(np.mean(sample == 0) >= _SUSPICIOUS) or is_repeated
        return self._verdicts[op]


class SparseLowering:
    def __init__(self, finder: Finder, machine: Machine, exact: bool) -> None:
        self._finder, self._machine, self._exact = finder, machine, exact

    def dot(self, b: Builder, node: Node, operands: list[Value]) -> Value | None:
        op = node.op
        assert isinstance(op, ops.Dot)
        contract = op.lhs_contract, op.rhs_contract
        for side in () if op.lhs_batch else (1, 0):
            x, summed = operands[1 - side], contract[1 - side]
            if matrix := self._matrix(node.operands[side], contract[side], x):
                free = other_axes(x.rank, summed)
                rows = math.prod(pick(x.shape, free))
                is_turned = last_in_memory(x) in free and estimate(rows) > 1
                if product := self._product(matrix, x, rows, is_turned, may_pack=True):
                    y = _multiplied(b, product, x, free, summed)
                    return b.reshape(y if side else b.transpose(y, (1, 0)), node.results[0].shape)
        return None

    def convolution(self, b: Builder, node: Node, operands: list[Value]) -> Value | None:
        op, (x, kernel), shape = node.op, operands, node.results[0].shape
        assert isinstance(op, ops.Convolution)
        sliding, last = op.sliding, x.rank - 1
        if op.feature_groups * op.batch_groups * math.prod(sliding.input_dilation) > 1 or 0 in shape:
            return None
        if not (matrix := self._matrix(node.operands[1], tuple(range(last)), x)):
            return None
        share, usual = 1.0, [max(estimate(size), 1) for size in shape]
        if not self._exact and (block := winograd_block(op, kernel, shape, self._machine)):
            growth, waste = (block + 2) ** 2 / 9, math.prod(1 + -size % block / size for size in usual[1:3])
            share = (growth / block**2 + _TRANSFORMS) * waste
            matrix = replace(matrix, stored_bytes=int(matrix.stored_bytes * growth))
        if not (product := self._product(matrix, x, math.prod(shape[:-1]), share=share)):
            return None
        rows = [(shape[0], 0, 1), *((shape[k + 1], k + 1, step) for k, step in enumerate(sliding.strides))]
        taps = [(kernel.shape[k], k + 1, step) for k, step in enumerate(sliding.window_dilation)]
        view = windows_view([*rows, *taps, (x.shape[-1], last, 1)])
        windows = b.add(view, padded(b, x, b.full(0, x.dtype), sliding, 1))
        if x.shape[-1] % self._machine.target.lanes(matrix.dtype) or not product.op.along_rows:
            windows = b.add(ops.Pin(ops.Placement.STORE), windows)  # Or finding each element takes divisions.
        y = _multiplied(b, product, windows, tuple(range(last)), tuple(range(last, windows.rank)))
        return b.reshape(y, shape)

    def _matrix(self, weights: Value, summed: Axes, x: Value) -> _Matrix | None:
        dtype = working_dtype(x.dtype)
        if dtype not in _DTYPES or x.dtype is DType.BOOL or (self._exact and dtype.is_float):
            return None
        if not x.type.size or not weights.type.is_static or not (found := self._finder.weights(weights)):
            return None
        matrix = _arranged(found, summed, dtype)
        if not np.isfinite(matrix.elements).all():
            return None
        target = self._machine.target
        if dtype is DType.I32 and target.vector_bytes and _sums_fit_floats(matrix.elements, x):
            return replace(matrix, dtype=DType.F32)  # Vectors of floats multiply several times as fast.
        return matrix

    def _product(
        self,
        matrix: _Matrix,
        x: Value,
        rows: int,
        is_turned: bool = False,
        may_pack: bool = False,
        share: float = 1,
    ) -> _Product | None:
        """None if a dense product, which does this `share` of a plain one's work, is about as fast."""
        (outputs, depth), stored = matrix.elements.shape, DType.of(matrix.elements.dtype)
        packs = may_pack and multiple_of(rows) % self._machine.target.lanes(matrix.dtype) == 0
        rows = max(estimate(rows), 1)
        problem = sparse_tables.Problem(rows, depth, outputs, matrix.dtype, stored, packs, self._machine)
        used = {1: matrix.elements != 0}
        for block in sparse_tables.BLOCKS[1:]:
            pairs = in_blocks(used[block // 2], 0, 2)
            used[block] = pairs[:, 0] | pairs[:, 1]
        form = sparse_tables.best_format(
            problem, {size: np.count_nonzero(x) / x.size for size, x in used.items()}
        )
        narrow = x.dtype.is_integer and (x.dtype.bits <= 16 or is_narrow(x))
        dense = sparse_tables.dense_cycles(
            problem, working_dtype(x.dtype), narrow, matrix.stored_bytes, share
        )
        budget = _WORTHWHILE * dense - sparse_tables.moving_cycles(problem, form)
        if (
            sparse_tables.product_cycles(problem, form, np.count_nonzero(used[form.block]) / form.members)
            > budget
        ):
            return None
        tables = make_tables(matrix.elements, used[form.block], form)
        cycles = sparse_tables.product_cycles(problem, form, len(tables.weights))
        each = cycles / len(tables.weights) / -(-rows // form.width)
        packed = form.along_rows and packs and not is_turned
        rows_last = packed or (form.along_rows and is_turned)
        op = ops.SparseMatmul(
            outputs, rows_last, form.along_rows, form.width, form.slab, form.chunk, packed, round(each)
        )
        return _Product(op, tables, matrix) if cycles <= budget else None


def _repeats(array: Array, positions: Array) -> bool:
    """Whether elements often equal others that are in line with them."""
    at = np.unravel_index(positions, array.shape)
    for axis, size in enumerate(array.shape):
        others = (*at[:axis], (at[axis] + size // 2) % size, *at[axis + 1 :])
        if size > 1 and np.mean(array[at] == array[others]) >= _SUSPICIOUS:
            return True
    return False


@functools.cache
def _fractions() -> Array:
    """Spread evenly from 0 to 1, with no period for a pattern of blocks to fall in with."""
    return np.arange(1, _SAMPLES + 1) * ((5**0.5 - 1) / 2) % 1


def _arranged(weights: Weights, summed: Axes, dtype: DType) -> _Matrix:
    shape = weights.elements.shape
    free = other_axes(len(shape), summed)

    def as_matrix(x: Array) -> Array:
        return x.transpose(free + summed).reshape(math.prod(pick(shape, free)), -1)

    elements = as_matrix(weights.elements).astype(dtype.numpy, copy=False)
    if weights.scales is None:
        return _Matrix(elements if dtype.is_float else _narrowed(elements), None, dtype, weights.stored_bytes)
    scales, narrow = as_matrix(weights.scales), _narrowed(elements)
    if narrow is not elements and np.all(scales == scales[:, :1]) and np.all(np.isfinite(scales[:, 0])):
        return _Matrix(narrow, scales[:, 0].astype(dtype.numpy), dtype, weights.stored_bytes)
    with np.errstate(all="ignore"):
        scaled = (as_matrix(weights.elements) * scales).astype(dtype.numpy, copy=False)
    return _Matrix(scaled, None, dtype, weights.stored_bytes)


def _narrowed(x: Array) -> Array:
    """As small integers, if that loses nothing."""
    with np.errstate(invalid="ignore"):
        candidates = (x.astype(dtype) for dtype in (np.int8, np.int16))
        return next((narrow for narrow in candidates if np.array_equal(narrow, x)), x)


def _sums_fit_floats(elements: Array, x: Value) -> bool:
    """Whether every partial sum is an integer that f32 holds exactly."""
    low, high = value_range(x)
    heaviest = int(np.abs(elements, dtype=np.int64).sum(axis=1).max())
    return max(-low, high, 1) * max(heaviest, 1) <= _WHOLE_FLOATS


def _multiplied(b: Builder, product: _Product, x: Value, free: Axes, summed: Axes) -> Value:
    """Gives [rows, outputs]."""
    op, matrix = product.op, product.matrix
    sizes = tuple(math.prod(pick(x.shape, axes)) for axes in (free, summed))
    dense = b.reshape(b.transpose(b.convert(x, matrix.dtype), free + summed), sizes)
    if op.rows_last:
        dense = b.transpose(dense, (1, 0))
    if op.packed:
        dense = b.add(ops.Pin(ops.Placement.STORE), dense)
    y = b.add(op, dense, *map(b.constant, product.tables))
    if x.dtype.is_float:
        y = _with_special_values(product, Tensor(b, dense), Tensor(b, y)).value
    y = b.transpose(y, (1, 0)) if op.rows_last else y
    if matrix.scales is not None:
        y = b.apply(Fn.MULTIPLY, y, b.broadcast(b.constant(matrix.scales), y.shape, (1,)))
    return b.convert(b.convert(y, working_dtype(x.dtype)), x.dtype)


def _with_special_values(product: _Product, x: Tensor, y: Tensor) -> Tensor:
    """Only the marks come from a branch, so that the product still fuses with what reads it."""
    is_finite = t.is_finite(x).reduce(Fn.AND, (0, 1)).value
    marks = x.wrap(
        x.b.branch(is_finite, lambda b, _: b.full(0, DType.I8, y.shape), partial(_marks, product), x.value)
    ).astype(y.dtype)
    return t.where(marks == 0, y, t.where(marks == _NAN, y.like(math.nan), marks * math.inf))


def _marks(product: _Product, b: Builder, dense: Value) -> Value:
    """For each output: 0 if its row is finite, the sign of an infinity, or _NAN.

    A NaN or an infinity meets a weight or a zero in each output of its row. That is an infinity if every such
    input adds one of the same sign, which the weights' signs count.
    """
    x, op = Tensor(b, dense), replace(product.op, signs=True)
    depth, rows = (0, 1) if op.rows_last else (1, 0)
    signs = t.where(t.is_inf(x), t.sign(x), 0).value
    votes = x.wrap(b.add(op, signs, *map(b.constant, product.tables)))
    special = (~t.is_finite(x)).astype(x.dtype).sum((depth,)).broadcast(votes.shape, (rows,))
    return t.where(abs(votes) == special, t.sign(votes), _NAN).astype(DType.I8).value
