"""Builds and runs library functions, and measures how far off they are."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import mpmath
import numpy as np
import pytest

from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.ir.verifier import verify
from tensorweld.passes.complex import split_complex
from tensorweld.reference.evaluate import evaluate


def build(function: Callable[..., Any], *arrays: Array) -> Graph:
    """The graph of `function(builder, *parameters)`, with a parameter like each array."""
    b = Builder()
    results = function(b, *(b.parameter(TensorType.of(array)) for array in arrays))
    graph = b.finish([results] if isinstance(results, Value) else results)
    verify(graph, blame="the library")
    return graph


def evaluate_split(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """Evaluates the graph as the code generator gets it: without complex numbers."""
    split = split_complex(graph)
    verify(split, blame="split_complex")
    pairs = [np.stack([x.real, x.imag], -1) if x.dtype.kind == "c" else x for x in arrays]
    return [
        np.ascontiguousarray(result).view(type.dtype.numpy).reshape(type.shape)
        for result, type in zip(evaluate(split, pairs), graph.result_types, strict=True)
    ]


def run(function: Callable[..., Any], *arrays: Array) -> Any:
    """The result, or a list if there are several."""
    results = evaluate_split(build(function, *arrays), arrays)
    return results[0] if len(results) == 1 else results


def jax_with_64_bits() -> Any:
    jax = pytest.importorskip("jax")
    return jax.enable_x64()


def normal(shape: Shape, dtype: Any, seed: int = 0) -> Array:
    real, imag = np.random.default_rng(seed).normal(size=(2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def any_magnitude(count: int, dtype: Any, seed: int = 0) -> Array:
    """Real numbers of both signs, from the least subnormal to the largest."""
    generator, info = np.random.default_rng(seed), np.finfo(dtype)
    powers = generator.uniform(info.minexp - info.nmant, info.maxexp - 0.001, count)
    return (generator.choice([-1, 1], count) * 2**powers).astype(dtype)


def from_parts(real: Array, imag: Array) -> Array:
    return np.stack([real, imag], -1).view(np.result_type(real, np.complex64))[..., 0]


def ulps(actual: Array, exact: Callable[..., Any], *arrays: Array, bits: int = 120) -> Array:
    """Each element's error against an mpmath function, in units in the last place of the true value.

    A complex error is that of the worse part, in that part's own units.
    """
    info = ml_dtypes.finfo(actual.real.dtype)

    def error(got: float, want: Any) -> float:
        if abs(want) > float(info.max):
            return 0 if got * mpmath.sign(want) >= float(info.max) else np.inf
        power = max(mpmath.frexp(want)[1] - 1, info.minexp) if want else info.minexp
        return float(abs(got - want) / mpmath.ldexp(1, power - info.nmant)) if np.isfinite(got) else np.inf

    errors = []
    with mpmath.workprec(bits):
        for got, *operands in zip(actual.tolist(), *(x.tolist() for x in arrays), strict=True):
            want = exact(*map(mpmath.mpmathify, operands))
            errors.append(max(error(got.real, mpmath.re(want)), error(got.imag, mpmath.im(want))))
    return np.array(errors)
