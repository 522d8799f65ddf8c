"""Chooses the self-test's inputs, and computes their results with this machine's JIT.

Unless the user gives inputs, each element is picked from a short list by a hash of its index, which C
repeats on the device. So the test stays small however large the inputs are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from tensorweld.aot.shapes import ShapeSet
from tensorweld.driver.build import build
from tensorweld.driver.notices import warn
from tensorweld.driver.settings import check_settings
from tensorweld.ir import ops
from tensorweld.ir.types import Array, DType, Kind, TensorType

_CHOICES = 101
_REFUSALS = tuple(fault.value for fault in ops.Fault)
# What is tried, until the results are finite and no check fails: the number of distinct integers, which are
# often indices or masks, and whether floats may be negative.
_RANGES = (8, True), (2, True), (2, False), (1, False)


@dataclass(frozen=True, slots=True)
class Sample:
    values: Sequence[Array]  # For each input, its elements or what they are picked from.
    is_picked: bool
    results: Sequence[Array] | None  # None if a check fails.


def make_sample(shapes: ShapeSet, exact: bool) -> Sample:
    graph = shapes.graph
    call = build(graph, check_settings((), exact=exact)).call
    if shapes.inputs is not None:
        return Sample(shapes.inputs, False, call(*shapes.inputs))
    tried = []
    for integers, signed in _RANGES:
        choices = [_choices(type.dtype, integers, signed) for type in graph.parameter_types]
        inputs = map(_picked, choices, graph.parameter_types, range(len(choices)))
        try:
            tried.append(Sample(choices, True, call(*inputs)))
        except _REFUSALS:
            tried.append(Sample(choices, True, None))
        if _finite_share(tried[-1]) == 1:
            break
    best = max(tried, key=_finite_share)
    if _finite_share(best) <= 0:
        warn("the self-test proves little, since its made-up inputs do not suit the program: give it some")
    return best


def _finite_share(sample: Sample) -> float:
    if sample.results is None:
        return -1
    with np.errstate(all="ignore"):
        finite = sum(np.count_nonzero(np.isfinite(x)) for x in sample.results)
    total = sum(x.size for x in sample.results)
    return float(finite / total) if total else 1


def _choices(dtype: DType, integers: int, signed: bool) -> Array:
    if dtype.kind not in Kind.INEXACT:
        if dtype.bits == 8 and integers > 2:  # These are pixels or quantized values, rather than indices.
            return np.linspace(*dtype.limits, _CHOICES).astype(dtype.numpy)
        return np.arange(min(integers, dtype.limits[1] + 1)).astype(dtype.numpy)
    # Rounded, so that they do not depend on this machine's math library.
    values = np.array([round(NormalDist().inv_cdf((at + 0.3) / _CHOICES), 4) for at in range(_CHOICES)])
    if not signed or dtype is DType.F8E8M0FNU:
        values = np.abs(values) / 4
    return (values + 1j * np.roll(values, 37) if dtype.is_complex else values).astype(dtype.numpy)


def _picked(choices: Array, type: TensorType, position: int) -> Array:
    """`pick` in support/self_test.c does the same."""
    hashes = np.arange(type.size, dtype=np.uint32) + np.uint32((position + 1) * 0x9E3779B9 % 2**32)
    for multiplier in 0x85EBCA6B, 0xC2B2AE35:
        hashes = (hashes ^ hashes >> 16) * np.uint32(multiplier)
    return choices[(hashes >> 8) % len(choices)].reshape(type.shape)
