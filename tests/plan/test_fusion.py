"""Each test shows that a decision was taken, and that the program is still right."""

from dataclasses import replace

import numpy as np
import pytest
from compiling import compile_graph

import tensorweld as tw
from tensorweld.backends.cpu.compiler import generate
from tensorweld.backends.cpu.llvm.objects import assembly, object_code
from tensorweld.codegen.statements import Launch
from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.reference.evaluate import evaluate
from tensorweld.runtime.options import Options
from tensorweld.runtime.symbols import undefined_symbols
from tensorweld.schedule.nest import Pattern
from tensorweld.target import AVX2, AVX512, NEON, SSE4

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax

# Plans are checked for a fixed machine, and run on this one.
SERVER = replace(AVX512, l1_bytes=48 << 10, l2_bytes=1280 << 10)
NHWC = "NHWC", "HWIO", "NHWC"


def graph_of(function, *arguments):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(x, np.float32) if isinstance(x, tuple) else x for x in arguments]
    return import_module(parse_module(jax.jit(function, keep_unused=True).lower(*arrays).as_text())), arrays


def generated(function, *arguments, target=SERVER):
    graph, arrays = graph_of(function, *arguments)
    results = compile_graph(graph, Options(threads=2)).call(*arrays)
    for got, wanted in zip(results, evaluate(graph, arrays), strict=True):
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * scale)
    return generate(graph, target)


def nests(made):
    return [stage.nest for fusion in made.plan.fusions() for stage in fusion.stages]


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def attention(q, k, v):
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) / 8), v)


def convolve(x, kernel, groups=1, stride=1):
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), "SAME", dimension_numbers=NHWC, feature_group_count=groups
    )


@pytest.mark.parametrize("function", [jax.nn.softmax, layer_norm])
@pytest.mark.parametrize("shape", [(1021, 997), (3, 7), (8, 64, 200)])
def test_a_row_normalisation_is_one_kernel_whose_tiles_stay_in_cache(function, shape):
    made = generated(function, shape)
    (fusion,) = made.plan.fusions()
    assert made.layout.arena_bytes == 0
    tile = np.prod([span.extent for span in fusion.stages[-1].loops.values()])
    assert 4 * tile <= SERVER.l2_bytes / 4


def test_a_stencil_pipeline_runs_tile_by_tile():
    def blur(x):
        for _ in range(3):
            x = jnp.tanh(x[:-2] + x[1:-1] + x[2:])
            x = x[:, :-2] + x[:, 1:-1] + x[:, 2:]
        return x

    made = generated(blur, (1001, 1203))
    (fusion,) = made.plan.fusions()
    assert len(fusion.stages) > 2
    assert made.code.local_bytes < SERVER.l2_bytes / 2


@pytest.mark.parametrize("target", [SERVER, AVX2], ids=["large caches", "small caches"])
def test_attention_never_stores_its_scores(target):
    made = generated(attention, *[(1001, 4, 64)] * 3, target=target)
    assert made.layout.arena_bytes + made.code.local_bytes < 1001 * 1001 * 4


def test_an_expanded_activation_stays_in_cache():
    def block(x, expand, depthwise, project):
        return convolve(jax.nn.relu(convolve(jax.nn.relu(convolve(x, expand)), depthwise, 144)), project)

    made = generated(block, (1, 56, 56, 24), (1, 1, 24, 144), (3, 3, 1, 144), (1, 1, 144, 24))
    assert made.layout.arena_bytes + made.code.local_bytes < 56 * 56 * 144 * 4 / 2


def test_a_gather_feeds_a_scatter_directly():
    edges = np.random.default_rng(0).integers(0, 500, (2, 9000), np.int32)
    made = generated(lambda x, a, b: jax.ops.segment_sum(2 * x[a], b, 500), (500, 64), *edges)
    assert made.layout.arena_bytes == 0 and made.code.local_bytes <= 2048  # A short list of positions.


def test_a_products_epilogue_is_in_its_kernel():
    made = generated(lambda x, w, b: jnp.tanh(x @ w / 16 + b), (301, 200), (200, 515), (515,))
    assert [stage.nest.pattern for stage in made.plan.fusions()[-1].stages][-2:] == [
        Pattern.MATMUL,
        Pattern.MAP,
    ]


def test_a_cheap_value_is_recomputed_and_a_dear_one_is_stored():
    def twice(function):
        return lambda x: function(x)[1:] * function(x)[:-1]

    assert len(nests(generated(twice(jnp.negative), (100_000,)))) == 1
    assert len(nests(generated(twice(jnp.tanh), (100_000,)))) == 2


def test_transposes_fold_away():
    made = generated(lambda x, y: (jnp.exp(x.T) + y.T).T, (300, 200), (300, 200))
    (nest,) = nests(made)
    assert nest.across is None
    assert "gather" not in made.llvm


def test_a_transpose_is_shuffled_instead_of_gathered():
    assert "gather" not in generated(jnp.transpose, (64, 96)).llvm


def test_a_short_last_axis_wastes_no_lanes():
    made = generated(lambda x: x / jnp.linalg.norm(x, axis=1, keepdims=True), (5003, 3))
    assert {nest.lanes for nest in nests(made)} == {16}
    assert "gather" not in made.llvm and "scatter" not in made.llvm


def test_an_operand_that_is_read_many_times_gets_the_layout_its_reader_wants():
    def forces(x):
        offset = x[None] - x[:, None]
        return (offset / ((offset**2).sum(-1, keepdims=True) + 1)).sum(1)

    made = generated(forces, (701, 3))
    assert (3, 701) in [nest.results[0].shape for nest in nests(made)]


def test_a_tiny_loop_touches_no_memory():
    def steps(s, count):
        return lax.fori_loop(0, count, lambda _, s: jnp.stack([s[1], 0.5 * s[0] + 1]), s)

    made = generated(steps, (2,), np.int32(100))
    assert made.layout.arena_bytes == 0
    assert "(%rsp)" not in assembly(made.llvm, SERVER).split("run:")[1].split("callq")[0].split(".p2align")[1]


def test_many_small_outputs_share_a_launch():
    shapes = [(6000 + 64 * k,) for k in range(12)]
    made = generated(lambda *xs: [jnp.exp(x) for x in xs], *shapes)
    (launch,) = [statement for statement in made.code.body if isinstance(statement, Launch)]
    assert (launch.kernel.tasks, launch.kernel.parallel) == (12, True)


def descent(u):
    """Each step has sums over the whole grid between its elementwise kernels."""

    def step(_, state):
        x, r = state
        p = jnp.pad(r, 1)
        q = 5 * r - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]
        length = (r * r).sum() / (r * q).sum()
        return x + length * r, r - length * q

    return lax.fori_loop(0, 5, step, (jnp.zeros_like(u), u))


def test_kernels_stay_with_the_sums_that_read_them_from_cache():
    made = generated(descent, (90, 90), target=AVX2)
    assert any(fusion.at_home for fusion in made.plan.fusions())
    assert not made.code.parallel


@pytest.mark.parametrize("side", [160, 173, 400])
def test_sums_follow_their_terms_onto_threads(side):
    made = generated(descent, (side, side), target=AVX2)
    long = [fusion for fusion in made.plan.fusions() if fusion.cycles + fusion.saved > 10_000]
    assert any(stage.nest.pattern is Pattern.REDUCE for fusion in long for stage in fusion.stages)
    assert all(fusion.parallel for fusion in long)


def test_heavy_kernels_stay_on_threads_though_their_data_bounces():
    def heavy(u):
        v = jnp.arctan2(jnp.tan(u) ** u, jnp.cos(u))
        return v, jnp.cumsum(v.ravel())

    first, *rest = generated(heavy, np.linspace(0, 1, 8100, dtype=np.float32)).plan.fusions()
    assert first.parallel
    assert not any(fusion.parallel for fusion in rest)


@pytest.mark.parametrize("function", [jnp.argmax, jnp.argmin])
def test_argmax_runs_along_the_lanes_and_finds_the_first(function):
    x = np.random.default_rng(0).integers(-50, 50, (4, 40_001)).astype(np.float32)
    x[1, [700, 39_000]], x[2], x[3] = np.nan, np.inf, -np.inf
    made = generated(lambda x: function(x, 1), x)
    assert all(len(nest.results) == 1 for nest in nests(made))


@pytest.mark.parametrize("weight", [1.0, np.inf])
@pytest.mark.parametrize("taps", [1, 3, 4])
def test_a_strided_convolutions_gradient_skips_the_holes(taps, weight):
    kernel = np.random.default_rng(1).standard_normal((taps, taps, 40, 48), np.float32)
    kernel[0, 0, 3, 5] = weight

    def gradient(kernel, dy):
        return jax.vjp(lambda x: convolve(x, kernel, stride=2), jnp.zeros((2, 17, 18, 40)))[1](dy)

    products = [
        nest for nest in nests(generated(gradient, kernel, (2, 9, 9, 48))) if nest.pattern is Pattern.MATMUL
    ]
    assert sum(np.prod([var.extent for var in nest.inner[:-1]]) for nest in products) == taps * taps * 48


def test_a_deep_product_with_few_results_is_shared_out():
    made = generated(lambda a: a.T @ a, (20_011, 19))
    assert made.plan.fusions()[0].parallel


def test_a_thin_product_does_not_copy_its_large_factor():
    made = generated(lambda x, w: x @ w.T, (5, 700), (1003, 700))
    assert made.layout.arena_bytes == made.code.local_bytes == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.cumlogsumexp(x, axis=1),
        lambda x: lax.reduce_window(x, 0.5, lax.add, (1, 701), (1, 1), "SAME"),
    ],
    ids=["cumlogsumexp", "moving sum"],
)
def test_a_wide_window_is_not_quadratic(function):
    made = generated(function, (3, 1500))
    assert all(not nest.inner for nest in nests(made))


def test_a_long_sum_is_accurate_whichever_way_its_lanes_run():
    x = np.full((32768, 16), 0.1, np.float32)
    generated(lambda x: (x.T.sum(1), x.sum(0), x.cumsum(0)), x)


@pytest.mark.parametrize("target", [SSE4, AVX2, AVX512, NEON], ids=lambda target: target.cpu)
def test_no_target_needs_a_library(target):
    def mixed(q, image, kernel):
        ranked = jnp.sort(q, 0).cumsum(0) % 3 + lax.top_k(q, 5)[0].sum()
        return attention(q, ranked, q).astype(jnp.bfloat16), convolve(image, kernel).argmax(-1)

    graph, _ = graph_of(mixed, (70, 2, 19), (1, 9, 11, 5), (3, 3, 5, 7))
    assert set(undefined_symbols(object_code(generate(graph, target).llvm, target))) <= {
        "memcpy",
        "memset",
        "memmove",
    }


@pytest.mark.parametrize("shape", [(515, 531), (3, 301, 299)])
def test_a_large_stencil_takes_several_rows_at_once(shape):
    def blur(x):
        x = np.pad(x * x, [(0, 0)] * (x.ndim - 2) + [(1, 1)] * 2)
        rows = x[..., :-2, :] + x[..., 1:-1, :] + x[..., 2:, :]
        return rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]

    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    plan = generate(tw.jit(blur).lower(x)._source.graph(), AVX2).plan
    assert any(stage.nest.jammed for fusion in plan.fusions() for stage in fusion.stages)
    np.testing.assert_array_equal(tw.jit(blur)(x), blur(x))
