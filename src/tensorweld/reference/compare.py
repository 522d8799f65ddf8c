"""Decides whether a result agrees with the reference evaluator's.

Sums may be taken in any order and math functions are within a few ULP, so floats cannot be compared
bit for bit. Rounding stays far below the square root of epsilon unless a program is ill-conditioned,
while a wrong index or a dropped term is far above it. A sum that cancels keeps the absolute error of its
terms, so an element may also err in proportion to the typical size of its array. That size is a
median, which a few huge values cannot inflate.
"""

import math
from dataclasses import dataclass

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array, DType, Kind

_ROUNDING = (
    ops.Apply,
    ops.Convert,
    ops.Convolution,
    ops.Cumulative,
    ops.Dot,
    ops.Fft,
    ops.Reduce,
    ops.ReduceWindow,
)


@dataclass(frozen=True, slots=True)
class Verdict:
    agrees: bool
    detail: str


def default_tolerance(graph: Graph) -> float:
    """The square root of the epsilon of the coarsest type that the program rounds to; 0 if there is none."""
    nodes = (node for node in graph.all_nodes() if isinstance(node.op, _ROUNDING))
    dtypes = {value.dtype.real for node in nodes for value in node.results}
    return math.sqrt(max((float(d.finfo.eps) for d in dtypes if d.is_float), default=0))


def compare(actual: Array, expected: Array, tolerance: float) -> Verdict:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return Verdict(False, f"is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}")
    if DType.of(expected.dtype).kind in Kind.INEXACT:
        errors = _errors(actual, expected)
    else:
        errors, tolerance = np.asarray(actual != expected, float).reshape(-1), 0
    worst = float(errors.max(initial=0))
    if worst <= tolerance:
        return Verdict(True, f"largest error {worst:.1e}" if worst else "equal")
    index = np.unravel_index(errors.argmax(), expected.shape)
    place = f"[{', '.join(map(str, index))}]"
    count = f"{np.count_nonzero(errors > tolerance):,} of {errors.size:,} elements"
    return Verdict(False, f"in {count}; at {place} it is {actual[index]!s}, not {expected[index]!s}")


def _errors(actual: Array, expected: Array) -> Array:
    """|actual - expected| / (|expected| + typical size) for each element; infinite if a special differs."""
    dtype = DType.of(expected.dtype)
    with np.errstate(all="ignore"):
        got, want = (
            np.ravel(array).view(dtype.real.numpy).astype(float).reshape(-1, 1 + dtype.is_complex)
            for array in (actual, expected)
        )
        sizes = np.where(np.isfinite(want), np.abs(want), 0).max(axis=1, keepdims=True)
        typical = np.quantile(sizes[sizes > 0], 0.5, method="lower") if sizes.any() else 0.0
        # Below the least normal number, rounding errors stop shrinking with the values.
        typical = max(typical, float(dtype.real.finfo.tiny))
        scale = np.maximum(sizes, typical)  # Dividing by it first keeps huge values from overflowing.
        errors = np.abs(got / scale - want / scale) / (sizes / scale + typical / scale)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    worst: Array = np.where(same, 0, np.where(np.isnan(errors), np.inf, errors)).max(axis=1)
    return worst
