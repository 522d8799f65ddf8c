"""Works out small tensors of sizes as formulas, while a program with symbolic sizes is imported.

    %n = size_value n
    %shape = concatenate(%n * 2, %counts[0], 64)      ->      [2*n, Element(%counts, 0), 64]

A comparison is answered for the call at hand, so it may record a guard.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from tensorweld.formats.importing import Constants
from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Op, Value, mentioned
from tensorweld.ir.ops import Direction, Fn
from tensorweld.ir.sizes import Size, ceiling, estimate, multiple_of
from tensorweld.ir.types import Array, DType
from tensorweld.reference.evaluate import evaluate_node

_LARGEST: Final = 256  # Elements.
_COMPARISONS: Final = {x: getattr(operator, x.value.lower()) for x in Direction}
_LOGIC: Final[dict[Fn, Callable[..., Any]]] = {
    Fn.NOT: operator.not_,
    Fn.AND: operator.and_,
    Fn.OR: operator.or_,
    Fn.XOR: operator.xor,
}


@dataclass(frozen=True, slots=True)
class Element:
    """One that has no formula, so only the running program knows it. `index` is row-major."""

    tensor: Value
    index: int


@dataclass(frozen=True, slots=True)
class _Ratio:
    """A float, as in `floor(height * 0.5)`. The denominator is positive, and is not symbolic."""

    numerator: int
    denominator: int = 1

    @property
    def is_exact(self) -> bool:
        """Otherwise the float is only the nearest to it, and may be rounded to an integer but no more."""
        return self.denominator.bit_count() == 1


class Formulas:
    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._known: dict[Value, Array] = {}

    def integers(self, root: Value) -> list[int | Element]:
        """The elements of a tensor of static shape, in row-major order. A float must be a whole number."""
        elements = enumerate(self._evaluate(root).flat)
        return [Element(root, at) if (whole := _whole(x)) is None else whole for at, x in elements]

    def _evaluate(self, root: Value) -> Array:
        pending = [root]
        while pending:
            if (value := pending[-1]) in self._known:
                pending.pop()
            elif (array := self._constants.evaluate(value)) is not None:
                self._known[value] = _objects([_number(x, value.dtype) for x in array.flat], value)
            elif missing := [x for x in self._inputs(value) if x not in self._known]:
                pending += missing
            else:
                results = self._compute(value, [self._known[x] for x in self._inputs(value)])
                elements = [Element(value, at) if x is None else x for at, x in enumerate(results)]
                self._known[value] = _objects(elements, value)
        return self._known[root]

    def _inputs(self, value: Value) -> Sequence[Value]:
        """None at all for a value that is not worth following."""
        inputs = self._constants.inputs(value)
        is_small = all(x.type.is_static and x.type.size <= _LARGEST for x in inputs)
        is_plain = ops.Elementwise | ops.View | ops.Concatenate | ops.Gather | ops.Reduce | None
        return inputs if is_small and isinstance(value.op, is_plain) and not mentioned(value.op) else ()

    def _compute(self, value: Value, inputs: Sequence[Array]) -> Sequence[Any]:
        """The elements, with None for each that has no formula."""
        node, nothing = value.node, [None] * value.type.size
        if isinstance(value.op, ops.SizeValue):
            return [value.op.size]
        if not inputs or node is None or self._constants.inputs(value) != node.operands:
            return list(inputs[0].flat) if inputs else nothing
        if isinstance(node.op, ops.Elementwise):
            return [_elementwise(node, *xs) for xs in zip(*(x.flat for x in inputs), strict=True)]
        if isinstance(node.op, ops.Reduce):
            return _reduced(node, node.op, inputs) or nothing
        if isinstance(node.op, ops.Gather):
            if (indices := self._constants.evaluate(node.operands[1])) is None:
                return nothing
            places = np.arange(inputs[0].size).reshape(inputs[0].shape)
            return list(inputs[0].flat[evaluate_node(node, [places, indices])[0].reshape(-1)])
        return list(evaluate_node(node, inputs)[0].flat)


def _objects(elements: Sequence[Any], like: Value) -> Array:
    return np.fromiter(elements, object, len(elements)).reshape(like.shape)


def _number(x: Any, dtype: DType) -> Any:
    if dtype is DType.BOOL or dtype.is_integer:
        return x.item()
    return _Ratio(*float(x).as_integer_ratio()) if dtype.is_float and math.isfinite(x) else math.nan


def _whole(x: Any) -> Any:
    if isinstance(x, _Ratio):
        return x.numerator if x.denominator == 1 else None
    return None if isinstance(x, float) else x


def _reduced(node: Node, op: ops.Reduce, inputs: Sequence[Array]) -> list[Any]:
    """Only to one element, by one function."""
    (body,), (x, *initial) = node.regions, inputs
    if len(op.axes) < x.ndim or len(initial) > 1 or len(body.nodes) != 1:
        return []
    step = body.nodes[0]
    if step.operands != body.parameters or step.results != body.results:
        return []
    return [functools.reduce(functools.partial(_elementwise, step), x.flat, initial[0].item())]


def _elementwise(node: Node, *xs: Any) -> Any:
    op, dtype = node.op, node.results[0].dtype
    if isinstance(op, ops.Select) and isinstance(xs[0], bool):
        return xs[1] if xs[0] else xs[2]
    if not all(isinstance(x, int | Size | _Ratio) for x in xs):
        return None
    if isinstance(op, ops.Convert):
        return _converted(xs[0], dtype)
    if isinstance(xs[0], _Ratio):
        return _of_floats(op, xs, dtype)
    if isinstance(op, ops.Compare):
        return bool(_COMPARISONS[op.direction](*xs))
    if not isinstance(op, ops.Apply):
        return None
    if dtype is DType.BOOL:
        return _LOGIC[op.fn](*xs) if op.fn in _LOGIC else None
    return _held(_of_integers(op.fn, *xs), dtype)


def _truncated(x: int, y: int) -> int:
    """The quotient, as in C."""
    if y < 0:
        x, y = -x, -y
    return x // y if x >= 0 else -(-x // y)


def _of_integers(fn: Fn, x: int, y: int = 0, *others: int) -> int | None:
    match fn:
        case Fn.ADD | Fn.SUBTRACT:
            return x + y if fn is Fn.ADD else x - y
        case Fn.MULTIPLY:
            return x * y
        case Fn.NEGATE | Fn.ABS:
            return x if fn is Fn.ABS and x >= 0 else -x
        case Fn.DIVIDE | Fn.REMAINDER if y != 0:
            return _truncated(x, y) if fn is Fn.DIVIDE else x - _truncated(x, y) * y
        case Fn.MAXIMUM | Fn.MINIMUM:  # A guard, since an equation with `larger` in it cannot be solved.
            x, y = (x, y) if isinstance(x, Size) else (y, x)
            return x if (x >= y if fn is Fn.MAXIMUM else x <= y) else y
    return None


def _held(x: int | None, dtype: DType) -> int | None:
    """None if it overflows. No size comes near the ends of 64 bits, so there it needs no guard."""
    low, high = dtype.limits
    if x is None or (isinstance(x, Size) and dtype is DType.I64):
        return x if x is None or abs(estimate(x)) < 1 << 48 else None
    return x if low <= x <= high else None


def _converted(x: Any, dtype: DType) -> Any:
    ratio = x if isinstance(x, _Ratio) else _Ratio(+x)
    if dtype is DType.BOOL:
        return bool(ratio.numerator != 0)
    if dtype.is_integer:
        whole = ratio.numerator if ratio.denominator == 1 else _truncated(ratio.numerator, ratio.denominator)
        return _held(whole, dtype)
    return _float(ratio.numerator, ratio.denominator, dtype) if ratio.is_exact else None


def _float(numerator: int, denominator: int, dtype: DType) -> _Ratio | None:
    """None unless the type has the digits for it."""
    if dtype not in (DType.F32, DType.F64):
        return None
    common = math.gcd(multiple_of(numerator), denominator)
    numerator, denominator, limit = numerator // common, denominator // common, 2 << dtype.finfo.nmant
    fits = max(abs(estimate(numerator)), denominator) < limit and -limit < numerator < limit
    return _Ratio(numerator, denominator) if fits else None


def _of_floats(op: Op, xs: Sequence[_Ratio], dtype: DType) -> Any:
    x, y, fn = xs[0], xs[-1], op.fn if isinstance(op, ops.Apply) else None
    if fn is Fn.FLOOR or fn is Fn.CEIL:
        return _Ratio((operator.floordiv if fn is Fn.FLOOR else ceiling)(x.numerator, x.denominator))
    if not x.is_exact or not y.is_exact:
        return None
    left, right, below = (
        x.numerator * y.denominator,
        y.numerator * x.denominator,
        x.denominator * y.denominator,
    )
    if isinstance(op, ops.Compare) and not op.total:
        return bool(_COMPARISONS[op.direction](left, right))
    if fn is Fn.MULTIPLY:
        return _float(x.numerator * y.numerator, below, dtype)
    if fn is Fn.DIVIDE:
        return _float(left, right, dtype) if not isinstance(right, Size) and right > 0 else None
    if fn in (Fn.ADD, Fn.SUBTRACT, Fn.NEGATE, Fn.MAXIMUM, Fn.MINIMUM):
        numerator = _of_integers(fn, left, right)
        return None if numerator is None else _float(numerator, below, dtype)
    return None
