"""With the switch on, unchanged JAX code runs on tensorweld and behaves as it did."""

import gc
import os
import resource
import runpy
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from samples import ROOT

import tensorweld as tw
import tensorweld.jax

jax = pytest.importorskip("jax")
jnp, lax = jax.numpy, jax.lax
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

XLA_ERRORS = jax.errors.JaxRuntimeError, ValueError  # JAX raises the second from its fast path.
PRELUDE = """
import sys, jax, jax.numpy as jnp
is_ours = lambda f, *args: 'target="tensorweld"' in jax.jit(f).lower(*args).compile().as_text()
"""


@pytest.fixture(autouse=True)
def switch():
    tensorweld.jax.LEFT_TO_XLA.clear()
    tensorweld.jax.enable()
    yield
    tensorweld.jax.disable()


def is_ours(f, *args):
    return 'target="tensorweld"' in f.lower(*args).compile().as_text()


def with_xla(f, *args):
    tensorweld.jax.disable()
    results = f(*args)
    tensorweld.jax.enable()
    return results


def run_apart(code, **environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done


def test_an_export_with_symbolic_shapes_is_called_at_any_size():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    call = jax.jit(jax.export.export(jax.jit(lambda x: x[1:] * x.shape[0]))(spec).call)
    for x in np.ones(2, np.float32), np.ones(5, np.float32):
        assert is_ours(call, x) and call(x).tolist() == [len(x)] * (len(x) - 1)


def test_the_switch_reaches_functions_that_are_compiled_already():
    f = jax.jit(jnp.sin)
    assert is_ours(f, 1.0)
    tensorweld.jax.disable()
    assert not is_ours(f, 1.0)
    tensorweld.jax.enable(backend="reference")
    assert is_ours(f, 1.0)
    np.testing.assert_allclose(f.lower(1.0).compile()(1.0), np.sin(1.0), rtol=1e-6)
    with pytest.raises(tw.TensorweldError, match="no option 'donate'"):
        tensorweld.jax.enable(donate=(0,))


def test_the_variable_turns_it_on_and_without_it_nothing_is_imported():
    run_apart("assert is_ours(jnp.sin, 1.0)", TENSORWELD_JAX="1")
    run_apart("assert not is_ours(jnp.sin, 1.0) and 'tensorweld' not in sys.modules", TENSORWELD_JAX="0")
    run_apart("import tensorweld.jax as t; t.disable(); assert not is_ours(jnp.sin, 1.0)", TENSORWELD_JAX="1")


def test_eager_ops_transformations_and_x64_give_xlas_results():
    def work():
        x = jax.random.normal(jax.random.key(0), (5, 3), jnp.float64)
        slopes = jax.vmap(jax.grad(jax.jit(lambda row: jnp.tanh(row).prod())))(x)
        return slopes, jnp.argsort(x, axis=0), x[:0] @ x.T, x[:, :0].sum(axis=1), jnp.fft.fft(x), x > 0

    with jax.enable_x64():
        for ours, theirs in zip(work(), with_xla(work), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-10, strict=True)


def test_other_layouts_are_followed():
    from jax.experimental.layout import Format, Layout

    x = jnp.arange(6.0).reshape(2, 3)
    by_columns = Format(Layout((1, 0)), x.sharding)
    f = jax.jit(lambda x: jnp.cumsum(x, axis=1), in_shardings=by_columns, out_shardings=by_columns)
    given = jax.device_put(x, by_columns)
    assert is_ours(f, given)
    assert f(given).tolist() == [[0, 1, 3], [3, 7, 12]]


def test_subnormals_are_kept_on_every_thread():
    tiny = np.full(1 << 20, 1e-40, np.float32)
    np.testing.assert_array_equal(jax.jit(lambda x: x + x)(tiny), tiny + tiny)


def test_donation_is_in_place_even_if_results_swap():
    f = jax.jit(lambda x, y: (y[::-1] + 1, x * 2), donate_argnums=(0, 1))
    x, y = jnp.arange(1000.0) + 0, jnp.arange(1000.0) * 3
    addresses = [each.unsafe_buffer_pointer() for each in (x, y)]
    results = f(x, y)
    assert [each.unsafe_buffer_pointer() for each in results] == addresses
    np.testing.assert_array_equal(results, [np.arange(1000)[::-1] * 3 + 1, np.arange(1000) * 2])


def test_threads_may_compile_and_call_at_once():
    f = jax.jit(lambda x: jnp.sort(x @ x, axis=0))

    def work(scale):
        x = np.eye(96 + scale % 2, dtype=np.float32) * scale
        return all(np.array_equal(f(x), np.sort(x @ x, axis=0)) for _ in range(30))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(8)))


def test_callbacks_run_in_order_in_loops_branches_and_calls(capsys):
    from jax.experimental import io_callback

    seen = []

    def note(x):
        seen.append(int(x))
        return x + 1

    @jax.jit
    def bump(x):
        return io_callback(note, x, x, ordered=True)

    @jax.jit
    def f(x):
        jax.debug.print("from {}", x, ordered=True)
        x = lax.fori_loop(0, 4, lambda i, x: lax.cond(i % 2, bump, lambda x: x * 10, x), x)
        x = lax.while_loop(lambda x: bump(x) < 114, lambda x: x + 1, x)
        jax.debug.callback(lambda x: seen.append(-int(x)), x)
        jax.debug.print("to {}", x, ordered=True)
        return jax.pure_callback(np.negative, x, x)

    assert is_ours(f, jnp.int32(1))
    assert (f(jnp.int32(1)), seen) == (-113, [10, 110, 111, 112, 113, -113])
    assert capsys.readouterr().out == "from 1\nto 113\n"


def test_programs_with_the_same_text_keep_their_own_callbacks(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path))

    def through(function):
        return jax.jit(lambda x: jax.pure_callback(function, x, x))

    # The second calls JAX, and so runs a program inside a program.
    functions = through(np.square), through(lambda x: jnp.cumsum(x))
    assert [f(jnp.array([2, 3])).tolist() for f in functions * 2] == [[4, 9], [2, 5]] * 2


def test_a_callback_raises_only_if_its_branch_is_taken():
    def fail(x):
        raise KeyError("no such row")

    f = jax.jit(lambda x: lax.cond(x > 0, lambda: jax.pure_callback(fail, x, x), lambda: x))
    for _ in range(2):
        with pytest.raises(XLA_ERRORS, match=r"(?s)error calling callback.*KeyError: 'no such row'"):
            f(1.0)
        assert f(-1.0) == -1


def test_a_failed_check_raises():
    def check(status, x, failures):
        return x

    failures = (("VALUE", "too large", "", ""),)
    checked = lax.composite(check, "tensorweld.check")
    f = jax.jit(lambda x: checked((x > 1).astype(jnp.int32), x, failures=failures))
    assert f(1.0) == 1
    with pytest.raises(XLA_ERRORS, match="too large"):
        f(2.0)


def test_ctrl_c_ends_a_call(request):
    before = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # A background job starts by ignoring it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    f = jax.jit(lambda x: lax.while_loop(lambda x: x > 0, lambda x: jnp.sin(x) + 1, x))
    for _ in range(2):
        assert f(-1.0) == -1
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            f(1.0)


def test_what_cannot_be_compiled_goes_to_xla_with_one_warning():
    lapack = pytest.importorskip("jaxlib.lapack")
    name = lapack.prepare_lapack_call("geqrf_ffi", np.dtype(np.float32))
    handlers = {entry[0]: entry[1] for entry in lapack.registrations()["cpu"]}
    jax.ffi.register_ffi_target("another_library", handlers[name])

    def spectrum(a):
        return jax.ffi.ffi_call("another_library", (a, a[0]))(a)[0].max()

    with pytest.warns(RuntimeWarning, match=r"(?s)XLA runs jit_spectrum.*another_library") as warned:
        assert jax.jit(spectrum)(2 * jnp.eye(2)) == 2
        assert jax.jit(lambda a: -spectrum(a))(jnp.eye(3)) == -1
    assert [each.filename for each in warned] == [__file__]
    left = tensorweld.jax.left_to_xla()
    assert len(left) == 2
    assert __file__ in left["jit_spectrum"]


def test_several_devices_go_to_xla():
    done = run_apart(
        """
        import tensorweld.jax
        jax.config.update("jax_num_cpu_devices", 2)
        assert jax.pmap(lambda x: jax.lax.psum(x, "i"), "i")(jnp.ones(2)).tolist() == [2, 2]
        assert "it runs on 2 devices" in tensorweld.jax.left_to_xla().values()
        assert (jax.device_put(1.0, jax.devices()[1]) + 1).device == jax.devices()[1]""",
        TENSORWELD_JAX="1",
    )
    assert done.stderr.count("XLA runs") == 1


def test_a_changed_hook_is_reported_and_jax_still_works():
    done = run_apart("""
        import tensorweld.jax
        from jax._src import compiler
        original = compiler.compile_or_get_cached
        compiler.compile_or_get_cached = lambda *renamed: original(*renamed)
        tensorweld.jax.enable()
        assert jnp.add(1, 2) == tensorweld.jax.jit(jnp.add)(1, 2) == 3 and not is_ours(jnp.sin, 1.0)
        assert list(tensorweld.jax.left_to_xla()) == ["every program"]""")
    assert done.stderr.count("takes other arguments, so XLA runs every program") == 1


def test_code_is_freed_with_the_executable():
    from tensorweld.jax.program import LoadedProgram

    def loaded():
        gc.collect()
        return weakref.WeakSet(x for x in gc.get_objects() if type(x) is LoadedProgram)

    before = loaded()
    compiled = jax.jit(lambda x: x * 3).lower(1.0).compile()
    made = loaded() - before
    jax.clear_caches()
    gc.collect()
    assert (len(made), compiled(1.0)) == (1, 3)
    del compiled
    gc.collect()
    jax.device_put(0.0)  # JAX drops Python objects when it is next used.
    assert not made


def test_large_results_reuse_their_pages():
    f, x = jax.jit(lambda x: [x + n for n in range(1, 13)]), jnp.ones(1 << 18)
    faults = []
    for _ in range(30):
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        f(x)
    assert np.median(np.diff(faults)) < 100  # The results have 3,072 pages.


def test_both_disk_caches_serve_other_processes(tmp_path):
    caches = {
        "TENSORWELD_CACHE": str(tmp_path / "ours"),
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "theirs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    code = """
        f = lambda x: x * 2 + 1
        assert jax.jit(f)(3) == 7
        print(is_ours(f, 3), "tensorweld.backends.cpu.compiler" in sys.modules)"""
    printed = [run_apart(code, TENSORWELD_JAX=on, **caches).stdout for on in "101"]
    assert printed == ["True True\n", "False False\n", "True False\n"]
    assert any((tmp_path / "theirs").iterdir())


def test_a_serialized_executable_that_has_outlived_its_code_says_so():
    from jax.experimental.serialize_executable import deserialize_and_load, serialize

    compiled = jax.jit(lambda x: x * 3).lower(1.0).compile()
    copy = deserialize_and_load(*serialize(compiled))
    assert copy(1.0) == 3
    del compiled
    jax.clear_caches()
    gc.collect()
    with pytest.raises(XLA_ERRORS, match="compiled in another process, or has freed"):
        copy(1.0).block_until_ready()


@pytest.mark.parametrize("name", ["diffrax_ode", "optimistix_least_squares", "equinox_rnn_gradient"])
def test_library_programs_give_xlas_results(name):
    pytest.importorskip("diffrax")
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "jax_libraries.py"))
    run = benchmark["PROGRAMS"][name][0]()
    assert benchmark["agree"](name, jax.tree.leaves(run()), jax.tree.leaves(with_xla(run)))
    assert tensorweld.jax.left_to_xla() == {}


def test_equinox_raises_its_own_errors():
    eqx = pytest.importorskip("equinox")
    f = eqx.filter_jit(lambda x: eqx.error_if(x, x < 0, "x is negative"))
    for _ in range(2):
        with pytest.raises((eqx.EquinoxRuntimeError, ValueError), match="x is negative"):
            f(jnp.array(-1.0))
        assert f(jnp.array(1.0)) == 1
