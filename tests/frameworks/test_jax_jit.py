"""tensorweld.jax.jit behaves as jax.jit does."""

import copy
import dataclasses
import pickle
import runpy
import subprocess
import sys
import warnings

import cloudpickle
import numpy as np
import pytest
from samples import ROOT

import tensorweld as tw
from tensorweld.jax import jit

jax = pytest.importorskip("jax")
jnp = jax.numpy
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

N = 1 << 13


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (isinstance(a, jax.Array), jax.typeof(a)) == (isinstance(b, jax.Array), jax.typeof(b))
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if a.dtype.kind in "fc":
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)
        else:
            assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


def ramp(size=N):
    return jnp.arange(size, dtype=jnp.float32)


def test_trees_keywords_scalars_constants_and_unused_arguments():
    table = jnp.asarray(np.linspace(0, 1, 40, dtype=np.float32))

    def f(tree, unused, scale, *, flag, shift):
        x = tree["x"] * table
        return {
            "y": (jnp.where(flag, x, -x), None),
            "weak": scale * 2,
            "rest": [tree["n"][0] + shift, 3, x[:0]],
        }

    ours = jit(f)
    for x, scale, flag in (ramp(40), 1.5, True), (np.arange(80.0)[::2], 2.5, False), (ramp(40), 2, True):
        args, kwargs = ({"x": x, "n": [np.int8(3)]}, ramp(3), scale), {"shift": 4, "flag": flag}
        assert_same(ours(*args, **kwargs), jax.jit(f)(*args, **kwargs))


def test_every_kind_of_element_passes_through():
    dtypes = (
        "bool",
        "uint8",
        "int2",
        "int4",
        "float4_e2m1fn",
        "bfloat16",
        "float8_e4m3fn",
        "float16",
        "complex64",
    )
    arrays = [jnp.asarray((np.arange(300) % 3).astype(jnp.dtype(dtype))) for dtype in dtypes]
    assert_same(
        jit(lambda xs: [x[::-1] for x in xs])(arrays), [jnp.asarray(np.asarray(x)[::-1]) for x in arrays]
    )


def test_static_arguments_are_traced_once_for_each_value_and_type():
    seen = []

    @jit(static_argnames="k", backend="reference")
    def f(x, k):
        seen.append(k)
        return x * k

    x = jnp.arange(3)
    for k in 2, 2, 3, 2.0:
        assert_same(f(x, k), x * k)
    assert seen == [2, 3, 2.0]
    assert_same(f(k=5, x=x), x * 5)
    assert_same(jit(lambda *a: a[0][: a[1]], static_argnums=-1, backend="reference")(x, 2), x[:2])
    with pytest.raises(ValueError, match="Non-hashable static arguments"):
        f(x, [1])
    with pytest.raises(TypeError, match="Error interpreting argument"):
        f("text", 1)


def test_keys_grad_and_vmap():
    def f(key, raw, other, w):
        key, used = jax.random.split(key)
        xs = jax.random.uniform(used, (5, 3))
        grads = jax.vmap(jax.grad(lambda w, x: jnp.tanh(w @ x)), (None, 0))(w, xs)
        return key, jax.random.split(raw), other, grads, jax.grad(lambda n: 1.0 * n, allow_int=True)(1)

    args = jax.random.key(1), jax.random.PRNGKey(2), jax.random.key(3, impl="rbg"), ramp(3)
    assert_same(jit(f)(*args), jax.jit(f)(*args))


def test_settings_that_change_tracing_are_noticed():
    f = jit(lambda x, n: (x / 3, jnp.ones(2) + n), backend="reference")
    assert f(np.ones(2), 1)[0].dtype == np.float32
    with jax.enable_x64():
        third, ones = f(np.ones(2), 1)
        assert (third.tolist(), ones.dtype) == ([1 / 3] * 2, np.float64)
    add = jit(jnp.add, backend="reference")
    add(np.ones((2, 2)), np.ones(2))
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        add(np.ones((2, 2)), np.ones(2))


@pytest.mark.parametrize(
    "setting",
    [
        lambda: jax.threefry_partitionable(False),
        lambda: jax.default_matmul_precision("F16_F16_F16"),
    ],
)
def test_settings_that_change_results_are_followed(setting):
    def f(seed, x):
        return jax.random.bits(jax.random.key(seed), (3,)), x @ x

    ours, arguments = jit(f, backend="reference"), (1, np.float32([[1.001, 0], [0, 1]]))
    before = ours(*arguments)
    with setting():
        assert_same(after := ours(*arguments), jax.jit(f)(*arguments))
    assert not all(map(np.array_equal, before, after))


def test_clearing_jaxs_caches_traces_again():
    scale = [1]
    f = jit(lambda x: x * scale[0], backend="reference")
    assert f(1) == 1
    scale[0] = 2
    assert f(1) == 1
    jax.clear_caches()
    assert f(1) == 2


def test_a_reused_key_is_caught_if_jax_is_told_to():
    f = jit(jax.random.bits, backend="reference")
    with jax.debug_key_reuse(True):
        f(key := jax.random.key(0))
        with pytest.raises(jax.errors.KeyReuseError):
            f(key)


def element(x, at):
    return x[at]


@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_a_function_pickles_with_its_options(module):
    f = jit(element, static_argnums=1, backend="reference")
    for _ in range(2):
        copied = module.loads(module.dumps(f))
        assert copied is not f
        assert copied(ramp(5), 3) == f(ramp(5), 3) == 3


def test_a_decorated_function_reaches_a_worker(tmp_path):
    (script := tmp_path / "script.py").write_text("""if True:
        import multiprocessing, cloudpickle, tensorweld.jax

        @tensorweld.jax.jit(backend="reference")
        def double(x):
            return x * 2

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(double(1), *pool.map(double, [2]), cloudpickle.loads(cloudpickle.dumps(double))(3))""")
    assert subprocess.check_output([sys.executable, script], text=True) == "2 4 6\n"


def test_methods():
    @dataclasses.dataclass(frozen=True)
    class Scale:
        by: int

        @jit(static_argnums=0, backend="reference")
        def apply(self, x):
            return x * self.by

    assert [Scale(by).apply(2.0) for by in (2, 3)] == [4, 6]


def test_results_outlive_later_calls_and_feed_queued_work():
    f = jit(lambda x: x + 1)
    kept = [f(ramp() * step) for step in range(8)]
    views = [np.asarray(f(x)) for x in kept]
    sums = [jnp.sort(-f(x))[0] for x in kept]
    for step in range(8):
        np.testing.assert_array_equal([kept[step] + 1, views[step]], [np.arange(N) * step + 2] * 2)
        assert sums[step] == -((N - 1) * step + 2)


@pytest.fixture(scope="module")
def increment():
    return jit(lambda x, y: x + y, donate_argnames="x")


def test_donation_is_in_place(increment):
    x, one = ramp() + 0, jnp.ones(N)
    address = x.unsafe_buffer_pointer()
    for _ in range(3):
        old, x = x, increment(x, one)
        assert old.is_deleted()
        assert x.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(x, np.arange(N) + 3)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        increment(old, one)
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        increment(one, old)
    assert not one.is_deleted()


@pytest.mark.parametrize("ours", [False, True])
def test_donation_spares_memory_that_is_shared(increment, ours):
    one = jnp.ones(N)

    def fresh():
        return increment(ramp() - 1, one) if ours else ramp() + 0

    view = np.asarray(x := fresh())
    np.testing.assert_array_equal([increment(x, one) - 1, view], [np.arange(N)] * 2)
    with pytest.raises((RuntimeError, ValueError), match="donated in the same call"):
        increment(x := fresh(), x)
    assert not x.is_deleted()
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, y: jnp.maximum(jnp.sin(y) - 1, x), x))
    slow(one)
    queued = slow(x := fresh())
    increment(x, one)
    np.testing.assert_array_equal(queued, np.arange(N))


def test_donation_spares_numpy_arrays(increment):
    raw = np.zeros(N + 16, np.float32)
    aligned = raw[-raw.ctypes.data % 64 // 4 :][:N]
    for x in aligned, jax.device_put(aligned):
        np.testing.assert_array_equal(increment(x, jnp.ones(N)), 1)
    assert not raw.any()


def test_donating_small_arrays_keys_and_what_no_result_can_use():
    f = jit(lambda x, key, y: (x + y.sum(), jax.random.fold_in(key, 1)), donate_argnums=(0, 1, 2))
    x, y = ramp(3), ramp(4)
    with pytest.warns(UserWarning, match="not usable"):
        got = f(x, jax.random.key(0), y)
    assert_same(got, (ramp(3) + 6, jax.random.fold_in(jax.random.key(0), 1)))
    assert (x.is_deleted(), y.is_deleted()) == (True, False)


@pytest.mark.parametrize("transform", [jax.grad, jax.jit, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_under_a_transformation_it_is_still_ours(transform, tmp_path):
    assert_same(transform(jit(jnp.sin, dump=tmp_path))(jnp.float32(1)), transform(jnp.sin)(jnp.float32(1)))
    assert any("sin" in file.read_text() for file in tmp_path.rglob("*") if file.is_file())


def test_other_functions_stay_with_xla():
    assert 'target="tensorweld"' not in jax.jit(jnp.sin).lower(jit(jnp.sin)(1.0)).compile().as_text()


@pytest.mark.parametrize("options", [{}, {"backend": "reference"}, {"backend": "pjrt"}, {"autotune": 0.2}])
def test_every_way_to_run_takes_donation_and_empty_arrays(options):
    f = jit(lambda x, none: (x[::-1] + 1, none * 2, x.sum()), donate_argnums=0, **options)
    x, none = ramp(64) + 0, jnp.ones((0, 3))
    for _ in range(2):
        x, none, total = f(x, none)
    assert_same((x, none, total), (ramp(64) + 2, jnp.ones((0, 3)), ramp(64).sum() + 64))


@pytest.mark.parametrize("options", [{}, {"backend": "reference"}, {"autotune": 0.2}])
def test_callbacks_run_once_for_each_call(options):
    seen = []
    f = jit(lambda x: jax.debug.callback(seen.append, x + 1, ordered=True), **options)
    f(1), f(2)
    assert seen == [2, 3]
    with pytest.raises(tw.TensorweldError, match="calls back into Python"):
        f.lower(1)


def test_one_inside_another_is_inlined_quietly():
    inner = jit(jnp.sin)
    with warnings.catch_warnings(action="error"):
        assert_same(jit(jax.grad(inner), backend="reference")(1.0), jax.grad(jnp.sin)(1.0))


def test_what_cannot_be_compiled_is_refused_at_the_users_line():
    f = lambda x: jax.ffi.ffi_call("another_library", x)(x)  # noqa: E731
    with pytest.raises(tw.TensorweldError, match="another_library") as caught:
        jit(f)(jnp.eye(2))
    assert (caught.value.where.file, caught.value.where.line) == (__file__, f.__code__.co_firstlineno)


def test_references_work_but_not_in_a_program():
    ref = jax.new_ref(jnp.zeros(2))

    def bump(r):
        r[...] += 1

    jit(bump)(ref)
    assert jit(lambda: ref[...])().tolist() == [1, 1]
    with pytest.raises(tw.TensorweldError, match=r"jax\.Ref"):
        jit(lambda: ref[...]).lower()


def test_wrong_options_are_refused():
    with pytest.raises(tw.TensorweldError, match="no option 'out_shardings'"):
        jit(out_shardings=None)
    with pytest.raises(tw.TensorweldError, match="threads must be"):
        jit(jnp.sin, threads=0)


def test_lower_gives_a_program_with_the_arguments_names():
    program = jit(lambda p, unused, x: p["w"] * x).lower(
        {"w": ramp(2)}, 1, jax.ShapeDtypeStruct((), "float32")
    )
    assert repr(program) == "<tensorweld.Program(p['w']: f32[2], x: f32[])>"
    np.testing.assert_array_equal(tw.compile(program, "reference")(ramp(2), x=3.0), [[0, 3]])


def test_the_example_trains_as_xla_does():
    ours, theirs = runpy.run_path(str(ROOT / "examples" / "train_jax.py"))["main"](steps=12)
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < 0.9 * ours[0]


def test_an_object_that_holds_a_function_can_be_copied():
    double = jit(lambda x: x * 2, backend="reference")
    assert double(1.0) == 2
    assert copy.deepcopy({"step": double})["step"](2.0) == 4


def test_functions_that_each_version_of_jax_writes_in_its_own_way():
    special = jax.scipy.special
    functions = jnp.exp2, jnp.log2, jnp.sinh, special.gammaln, special.digamma, special.erfc, special.ndtr

    def f(key, x):
        return jax.random.normal(key, x.shape), jax.nn.gelu(x, approximate=False), [g(x) for g in functions]

    arguments = jax.random.key(0), ramp(8) / 2 - 1.25
    assert_same(jit(f)(*arguments), jax.jit(f)(*arguments))


def test_one_warning_names_the_argument_that_keeps_changing():
    f = jit(lambda tree, scale: tree["x"] * scale, static_argnums=1, backend="reference")
    with pytest.warns(RuntimeWarning, match=r"argument 0\['x'\] keeps changing \(float32\[0\], ") as warned:
        for size in range(10):
            assert f({"x": np.ones(size, np.float32)}, 2).sum() == 2 * size
    assert [each.filename for each in warned] == [__file__]
