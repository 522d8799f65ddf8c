"""Work that a mask makes needless is skipped, and no result shows it."""

import numpy as np
import pytest
from compiling import compile_graph

from tensorweld.backends.cpu.compiler import generate
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.schedule.nest import Pattern
from tensorweld.target import AVX2, can_run, host_target

ROWS, KEYS = 150, 275


def constant(lead, array):
    return Tensor(lead.b, lead.b.constant(array))


MASKS = {
    "causal": lambda lead: lead <= 0,
    "upper": lambda lead: lead > 20,
    "window": lambda lead: (lead <= 100) & (lead > 60),
    "empty rows": lambda lead: lead < -40,
    "constant": lambda lead: constant(lead, np.tri(ROWS, KEYS, 7, dtype=bool)),
    "constant band": lambda lead: (
        constant(lead, np.tri(ROWS, KEYS, 90, np.float32) - np.tri(ROWS, KEYS, -3, np.float32)) != 0
    ),
}


def traced(function, *arrays):
    b = Builder()
    return b.finish([function(*(Tensor(b, b.parameter(TensorType.of(x))) for x in arrays)).value])


def normals(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def attention(hide):
    def attend(q, k, v):
        scores = hide(layers.scores(q, k))
        powers = t.exp(scores - scores.reduce(ops.Fn.MAXIMUM, (2,)).broadcast(scores.shape, (0, 1)))
        return layers.mix(powers / powers.sum((2,)).broadcast(scores.shape, (0, 1)), v)

    return attend


def hidden_by(mask, fill):
    return lambda scores: t.where(mask(layers.lead(scores)).broadcast(scores.shape, (1, 2)), scores, fill)


def nests(graph):
    return [stage.nest for fusion in generate(graph, host_target()).plan.fusions() for stage in fusion.stages]


def check(graph, *calls, target=None):
    function = compile_graph(graph, Options(threads=2), target)
    for arrays in calls:
        with np.errstate(all="ignore"):
            (expected,) = evaluate(graph, arrays)
        np.testing.assert_allclose(function.call(*arrays)[0], expected, rtol=1e-4, atol=1e-4)


def spoiled(arrays):
    """The arrays, and then the same with an infinity or a NaN near each end of each."""
    yield arrays
    for which, x in enumerate(arrays):
        for at, number in (3, np.inf), (x.size - 3, np.nan), (x.size // 2 - 1, -np.inf):
            copy = x.copy()
            copy.flat[at] = number
            yield [*arrays[:which], copy, *arrays[which + 1 :]]


@pytest.mark.parametrize(("name", "fill"), [*((name, -1e9) for name in MASKS), ("empty rows", -np.inf)])
def test_attention_skips_what_is_hidden(name, fill):
    q, k, v = arrays = normals((2, ROWS, 16), (2, KEYS, 16), (2, KEYS, 32))
    graph = traced(attention(hidden_by(MASKS[name], fill)), *arrays)
    first, second = (nest for nest in nests(graph) if nest.pattern is Pattern.MATMUL)
    assert first.edges
    assert second.masked_factor is not None
    # Scores far below the fill leave all the weight with the hidden keys.
    check(graph, *spoiled(arrays), [abs(q) * 1e5, abs(k) * -1e5, v])


@pytest.mark.parametrize("fill", [-2.0, -np.inf])
def test_an_added_mask_hides_no_nan(fill):
    arrays = normals((2, ROWS, 16), (2, KEYS, 16), (2, KEYS, 32))
    mask = np.where(np.tri(ROWS, KEYS), 0, fill).astype(np.float32)
    check(traced(attention(lambda x: layers.masked(x, constant(x, mask))), *arrays), *spoiled(arrays))


def triangle(x, mask):
    return t.where(mask(layers.lead(x)), x, 0.0)


PRODUCTS = {
    "left": lambda mask: lambda x, y: layers.mix(triangle(x, mask), y),
    "right": lambda mask: lambda x, y: layers.mix(x, triangle(y, mask)),
    "result": lambda mask: lambda x, y: triangle(layers.mix(x, y), mask),
}


@pytest.mark.parametrize("side", PRODUCTS)
@pytest.mark.parametrize(("name", "dtype"), [("causal", np.float32), ("upper", np.float64)])
def test_triangular_products(side, name, dtype):
    arrays = normals((ROWS, KEYS), (KEYS, 200), dtype=dtype)
    graph = traced(PRODUCTS[side](MASKS[name]), *arrays)
    (product,) = (nest for nest in nests(graph) if nest.pattern is Pattern.MATMUL)
    assert product.edges if side == "result" else product.masked_factor is not None
    check(graph, *spoiled(arrays), target=AVX2 if name == "upper" and can_run(AVX2) else None)


def test_a_product_that_is_also_read_unmasked_is_computed_whole():
    def both(x, y):
        product = layers.mix(x, y)
        return triangle(product, MASKS["causal"]) + triangle(product, MASKS["upper"])

    arrays = normals((ROWS, 32), (32, KEYS))
    check(traced(both, *arrays), arrays)


def test_positions_that_wrap_are_no_edge():
    def wrapped(x):
        rows, columns = (t.iota(x.b, DType.I32, x.shape, axis).astype(DType.I8) for axis in (0, 1))
        return t.where(columns <= rows, x, 0.0)

    arrays = normals((ROWS, KEYS))
    check(traced(wrapped, *arrays), arrays)


def test_a_constant_that_is_nearly_a_triangle_is_kept():
    mask = np.tri(ROWS, KEYS, dtype=bool)
    mask[5, 200] = True
    arrays = normals((ROWS, KEYS))
    check(traced(lambda x: t.where(constant(x, mask), x, 0.0), *arrays), arrays)
