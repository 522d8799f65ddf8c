"""tensorweld.tensorflow.function behaves as tf.function does, and SavedModels load.

test_tensorflow_ops.py compares the ops one by one.
"""

import gc
import importlib.util
import pickle
import re
import runpy
import shutil
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
from samples import ROOT

import tensorweld as tw
from tensorweld.tensorflow import function

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")

quick = function(backend="reference")
partly_compiled = pytest.mark.filterwarnings("ignore:TensorFlow runs")


@pytest.fixture(autouse=True)
def wholly_compiled(request):
    with warnings.catch_warnings():
        if not request.node.get_closest_marker("filterwarnings"):
            warnings.filterwarnings("error", "TensorFlow runs")
        yield


def assert_same(got, wanted):
    tf.nest.assert_same_structure(got, wanted, expand_composites=True)
    for a, b in zip(*(tf.nest.flatten(x, expand_composites=True) for x in (got, wanted)), strict=True):
        if b is None:
            assert a is None
            continue
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        if a.dtype in (tf.float32, tf.float64):
            np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(a.numpy(), b.numpy())


def ramp(*shape):
    return tf.constant(np.arange(np.prod(shape), dtype=np.float32).reshape(shape))


def layout(f):
    return [cluster.compiled for cluster in f.clusters]


def left(f):
    return {op.type: op.reason for cluster in f.clusters for op in cluster.ops if op.reason}


def address(x):
    return np.asarray(memoryview(x)).ctypes.data


def test_structures_keywords_captures_and_constants():
    table = ramp(100)

    def f(tree, unused, scale=2.0, *, shift):
        y = (tree["z"] - tree["a"][0]) * table * scale + shift
        return {"y": (y, None), "same": shift, "constant": tf.constant([1, 2]), "number": 3, "empty": y[:0]}

    ours, theirs, x = function(f), tf.function(f), ramp(100)
    for args, kwargs in [
        (({"z": x, "a": [x]}, "text"), {"shift": x}),
        (({"z": x * 3, "a": [x]}, "text"), {"shift": x + 1}),
        (({"z": x * 5, "a": [x + 2]}, "text"), {"shift": x - 1}),
        (({"a": [x], "z": x * 3},), {"shift": x + 1, "unused": ramp(2), "scale": 0.5}),
        (({"z": x.numpy() * 2, "a": [x]}, "text"), {"shift": x}),
    ]:
        assert_same(ours(*args, **kwargs), theirs(*args, **kwargs))
    program = ours.clusters[0].program
    ours({"z": x.numpy(), "a": [x]}, "text", shift=x)
    assert ours.clusters[0].program._source is program._source  # It was not compiled again.


def test_every_kind_of_element_and_size_comes_back_usable():
    dtypes = tf.bool, tf.uint8, tf.int64, tf.half, tf.bfloat16, tf.float64, tf.complex64
    xs = [tf.cast(ramp(size) % 3, dtype) for dtype in dtypes for size in (3, 300)]
    got = function(lambda xs: [tf.reverse(x, [0]) for x in xs])(xs)
    assert_same([tf.reverse(x, [0]) for x in got], xs)
    ragged = tf.ragged.constant([[1.0], [2.0, 3.0]])
    assert_same(quick(lambda x: x * 2)(ragged), ragged * 2)


def test_variables_are_updated_in_order_and_earlier_values_are_kept():
    def make():
        a, b, rows = tf.Variable(ramp(100)), tf.Variable(ramp(100) * 2), tf.Variable(ramp(4, 3))

        def f(x, at):
            before = b + a
            a.assign_add(x)
            b.assign(a * 2)
            rows.scatter_add(tf.IndexedSlices(tf.ones((1, 3)), at))
            return before, a.read_value(), tf.gather(rows, at)

        return f, (a, b, rows)

    (f, ours), (g, theirs) = make(), make()
    f, got, wanted = function(f), [], []
    for step in range(6):
        for call, state, results in (f, ours, got), (g, theirs, wanted):
            results.append((call(ramp(100), tf.constant([step % 4])), [x.read_value() for x in state]))
            state[0].assign_sub(tf.ones(100))
    assert_same(got, wanted)


def test_a_variable_that_comes_twice_is_one_variable():
    v, other = tf.Variable(1.0), tf.Variable(10.0)

    @quick
    def f(w):
        w.assign_add(1.0)
        return v * 1

    assert [f(other), f(v), f(v), f(other)] == [1, 2, 3, 3]
    assert other.numpy() == 12


def test_methods_have_their_own_variables_made_at_the_first_call():
    class Counter:
        total = None

        @quick
        def add(self, x):
            if self.total is None:
                self.total = tf.Variable(tf.ones(2))
            return self.total.assign_add(x)

    first, second, x = Counter(), Counter(), ramp(2)
    got = [first.add(x), first.add(x), second.add(x), Counter().add(x)]
    np.testing.assert_array_equal(got, [[1, 2], [1, 3], [1, 2], [1, 2]])
    assert layout(first.add) == [True]
    gone = weakref.ref(second)
    del second
    gc.collect()
    assert gone() is None


def test_loops_branches_nested_functions_and_their_gradients():
    def make():
        w, count = tf.Variable(ramp(3) / 4), tf.Variable(0)
        inner = tf.function(lambda x: tf.tanh(x * w))

        def f(x, n):
            with tf.GradientTape() as tape:
                steps, y = tf.TensorArray(tf.float32, 4), inner(x)
                for i in tf.range(4):
                    y = y * w + 1 if i < n else y - w
                    steps = steps.write(i, y)
                total = tf.reduce_sum(steps.stack())
            while count < 2 * n:
                count.assign_add(1)
            return total, tape.gradient(total, w), count + 0

        return f

    ours, theirs = function(make()), tf.function(make())
    for n in 1, 3:
        assert_same(ours(ramp(3), tf.constant(n)), theirs(ramp(3), tf.constant(n)))
    assert layout(ours) == [True]


def test_shapes_from_arguments_and_variables_are_never_stale():
    rows = tf.Variable(2)

    @quick
    def f(x, n, other):
        return tf.reshape(x, [n, -1]) * other, tf.reshape(x, [rows, -1]), tf.range(n), x[:n]

    for n, other, r in (2, 1.0, 2), (3, 2.0, 2), (2, 3.0, 4), (3, 4.0, 6), (2, 5.0, 2):
        rows.assign(r)
        args = ramp(12), tf.constant(n), tf.constant(other)
        assert_same(f(*args), f.python_function(*args))
    assert layout(f) == [True]


@partly_compiled
def test_a_variable_as_a_shape_inside_a_loop_is_never_stale():
    rows = tf.Variable(2)

    def f(x):
        for _ in tf.range(2):
            x = tf.reshape(tf.transpose(tf.reshape(x, [rows, -1])), [12])
        return x

    ours = quick(f)
    for r in 2, 3, 6:
        rows.assign(r)
        assert_same(ours(ramp(12)), f(ramp(12)))


@partly_compiled
def test_a_cluster_whose_shapes_keep_changing_goes_back_to_tensorflow(monkeypatch):
    monkeypatch.setattr("tensorweld.driver.dispatch.MAX_SPECIALISATIONS", 2)
    f = function(lambda x: x + 1, input_signature=[tf.TensorSpec([None])], backend="reference")
    for size, compiled in (1, True), (2, True), (1, True), (3, False):
        assert_same(f(list(range(size))), ramp(size) + 1)
        assert layout(f) == [compiled]


@partly_compiled
def test_random_ops_differ_between_calls_and_follow_tensorflows_seeds():
    def f(x):
        y = tf.nn.dropout(x * 2, 0.5, seed=3) + tf.random.normal([50], seed=4)
        for _ in tf.range(2):
            y += tf.random.uniform([50], seed=5)
        return y

    runs = []
    for wrap in tf.function, quick:
        tf.random.set_seed(1)
        wrapped = wrap(f)
        runs.append([wrapped(ramp(50)) for _ in range(2)])
    tf.random.set_seed(None)
    assert_same(*runs)
    assert not np.allclose(*runs[1])
    assert layout(wrapped) == [False, True, False]


def test_a_generators_state_is_compiled_and_advances():
    ours, theirs = (tf.random.Generator.from_seed(1) for _ in range(2))
    f, g = quick(lambda: ours.uniform([5])), tf.function(lambda: theirs.uniform([5]))
    first, second = f(), f()
    assert_same([first, second, ours.state], [g(), g(), theirs.state])
    assert not np.allclose(first, second)


def test_asserts_fire_and_effects_keep_their_order():
    v, seen = tf.Variable(0.0), []

    @tf.function
    def check(x):
        tf.debugging.assert_positive(x, "too low")

    @quick
    def f(x):
        v.assign_add(x)
        tf.py_function(lambda: seen.append(float(v)), [], [])
        check(x)
        v.assign_add(100.0)
        tf.py_function(lambda: seen.append(float(v)), [], [])
        return tf.debugging.check_numerics(1 / (x - 2), "pole")

    with pytest.warns(
        RuntimeWarning, match=r"TensorFlow runs \d+ of the \d+ ops of f, such as EagerPyFunc at "
    ):
        assert f(tf.constant(1.0)) == -1
    with pytest.raises(tf.errors.InvalidArgumentError, match="too low"):
        f(tf.constant(-5.0))
    assert (seen, v.numpy()) == ([1, 101, 96], 96)
    with pytest.raises(tf.errors.InvalidArgumentError, match="pole"):
        f(tf.constant(2.0))
    assert layout(f) == [True, False, True, False]
    assert f"CheckNumerics at {__file__}:" in f.report()


@partly_compiled
def test_strings_lookups_prints_and_changing_shapes_stay_in_tensorflow(capfd):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [1.0, 2.0]), -1.0)

    def f(words, x):
        y = table.lookup(tf.strings.lower(words)) * x
        kept = tf.dynamic_partition(y, tf.cast(y > 0, tf.int32), 2)[1] * 2
        total = tf.reduce_sum(kept) + 1
        tf.print("total", total)
        return kept, tf.strings.as_string(total)

    ours = quick(f)
    for words in ["A", "b", "c"], ["c", "c", "B"]:
        args = tf.constant(words), ramp(3) + 1
        assert_same(ours(*args), f(*args))
    assert capfd.readouterr().err.count("total 11") == 2
    assert {"StringLower", "LookupTableFindV2", "DynamicPartition", "PrintV2", "Sum"} <= left(ours).keys()
    assert layout(ours) == [False, True, False, True, False]


@partly_compiled
def test_an_op_that_fails_to_compile_is_left_and_its_neighbours_are_not():
    def f(x, n):
        counts = tf.math.bincount(tf.cast(x * 2, tf.int32) + n)
        return tf.reduce_sum(counts) + 1, tf.math.segment_sum(x + 1, tf.cast(x, tf.int32))

    ours = quick(f)
    for scale in 1, 2:
        assert_same(ours(ramp(40) * scale, tf.constant(1)), f(ramp(40) * scale, tf.constant(1)))
    assert left(ours)
    assert not {"Cast", "AddV2"} & left(ours).keys()


def test_under_a_tape_tensorflow_runs_it_and_says_so_once():
    f, x = quick(lambda x: x * x), ramp(3)
    with pytest.warns(RuntimeWarning, match="under a GradientTape"), tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    assert_same(tape.gradient(y, x), 2 * x)
    assert_same([tf.function(f)(x), f(x)], [x * x] * 2)
    inner = quick(tf.sin)
    assert_same(quick(lambda x: inner(x) + 1)(x), tf.sin(x) + 1)


def test_results_and_variables_share_the_compiled_codes_memory():
    from tensorweld.tensorflow import cluster

    x = ramp(1000)
    array = cluster.to_array(x)
    assert array.ctypes.data == address(x)
    v, fresh = tf.Variable(x), tw.compile(function_program(x))(array)[0]
    cluster.writer([tf.float32])([v.handle, cluster.to_tensor(fresh)])
    assert address(cluster.reader([tf.float32])([v.handle])[0]) == fresh.ctypes.data


def function_program(x):
    f = quick(lambda x: x + 1)
    f(x)
    return f.clusters[0].program


def small_model():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential(
        [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(2)]
    )


def test_a_keras_model_trains_as_in_tensorflow():
    x, runs = tf.sin(ramp(6, 3)), []
    for wrap in quick, tf.function:
        model, optimizer = small_model(), keras.optimizers.Adam(0.1, epsilon=1e-2)

        def step(x, model=model, optimizer=optimizer):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(x, training=True) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
            return loss

        model.build(x.shape)
        step = wrap(step)
        runs.append(([step(x) for _ in range(3)], [v.value for v in model.variables], wrap(model)(x.numpy())))
    assert_same(*runs)


def test_the_example_trains_as_xla_does():
    ours, theirs = runpy.run_path(str(ROOT / "examples" / "train_tensorflow.py"))["main"](steps=12)
    np.testing.assert_allclose(ours, theirs, rtol=1e-3)
    assert ours[-1] < 0.9 * ours[0]


def test_wrong_options_and_a_missing_tensorflow(monkeypatch, saved):
    with pytest.raises(tw.TensorweldError, match="no option 'colour'"):
        function(colour=True)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    for attempt in lambda: function(abs), lambda: tw.load(saved[0]):
        with pytest.raises(tw.TensorweldError, match=r"needs TensorFlow(.|\n)*pip install tensorflow"):
            attempt()


class Model(tf.Module):
    def __init__(self):
        self.w, self.rows, self.table = tf.Variable(ramp(10, 6) / 9), tf.Variable(2), tf.cos(ramp(60))

    @tf.function(input_signature=[tf.TensorSpec([None, 10], name="x"), tf.TensorSpec([None], tf.int32, "at")])
    def serve(self, x, at):
        y = tf.reshape(x @ self.w, [tf.shape(x)[0], self.rows, -1])
        return {"scores": y, "picked": tf.gather(self.table, at)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("modèle enregistré"), Model()
    tf.saved_model.save(model, str(folder), signatures=model.serve)
    return folder, model


def test_a_saved_model_takes_names_and_any_batch(saved):
    folder, model = saved
    program = tw.load(folder / "saved_model.pb")
    gc.collect()
    assert repr(program) == "<tensorweld.Program(at: i32[?], x: f32[?,10])>"
    executable = tw.compile(program)
    for batch in 1, 5:
        x, at = ramp(batch, 10).numpy(), np.arange(batch, dtype=np.int32)
        picked, scores = executable(x=x, at=at)
        assert_same({"picked": tf.constant(picked), "scores": tf.constant(scores)}, model.serve(x, at))
    assert repr(tw.parse(str(program))) == "<tensorweld.Program(at: i32[1], x: f32[1,10])>"


def test_an_exported_keras_model(tmp_path):
    model, x = small_model(), tf.sin(ramp(6, 3))
    model(x, training=True)  # It moves the statistics.
    model.export(str(tmp_path), input_signature=[tf.TensorSpec((6, 3))], verbose=False)
    assert_same(tf.constant(tw.compile(tw.load(tmp_path))(x.numpy())[0]), model(x))
    loaded = tf.saved_model.load(str(tmp_path))
    assert_same(quick(loaded.serve)(x), model(x))


@pytest.mark.parametrize("damage", ["saved_model.pb", "variables/variables.data-00000-of-00001", "variables"])
def test_a_damaged_saved_model(saved, tmp_path, damage):
    target = shutil.copytree(saved[0], tmp_path / "copy") / damage
    shutil.rmtree(target) if target.is_dir() else target.write_bytes(target.read_bytes()[:100])
    with pytest.raises(tw.TensorweldError, match="cannot load the SavedModel"):
        tw.load(tmp_path / "copy")


@pytest.mark.parametrize(
    ("body", "dtype", "names", "message"),
    [
        (lambda x, v: x + v, "float32", ["a", "b"], "the signatures 'a', 'b', and none is 'serving_default'"),
        (lambda x, v: x, "float32", [], "no signature"),
        (lambda x, v: tf.strings.length(x), "string", ["a"], "the input 'x' has the dtype string"),
        (lambda x, v: v.assign_add(x), "float32", ["a"], "it updates a variable"),
        (lambda x, v: x + tf.random.normal([]), "float32", ["a"], "RandomStandardNormal.*random state"),
        (lambda x, v: tf.dynamic_partition([v], [x], 2)[0], "int32", ["a"], "depends on the data"),
    ],
)
def test_saved_models_that_are_refused(tmp_path, body, dtype, names, message):
    module = tf.Module()
    module.v = tf.Variable(0.0)
    traced = tf.function(lambda x: {"y": body(x, module.v)}, autograph=False)
    concrete = traced.get_concrete_function(tf.TensorSpec([], dtype, "x"))
    tf.saved_model.save(module, str(tmp_path), signatures=dict.fromkeys(names, concrete))
    with pytest.raises(tw.TensorweldError, match=message):
        tw.load(tmp_path)


@partly_compiled
def test_the_manuals_examples_run(tmp_path, capsys):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "tensorflow.md").read_text(), re.S)
    (script := tmp_path / "manual.py").write_text("\n".join(examples))
    assert runpy.run_path(str(script))["total"].numpy() == 1
    assert "it checks values" in capsys.readouterr().out


def test_it_takes_jit_compile_and_gives_concrete_functions():
    def double(x):
        return x * 2

    compiled, x = function(jit_compile=True, backend="reference")(double), tf.constant(3.0)
    assert compiled(x) == 6 and compiled.clusters[0].compiled
    assert compiled.get_concrete_function(x)(x) == 6
    assert compiled.python_function is double


def test_jit_compile_keeps_the_meaning_that_xla_gives():
    def f(x, at):
        return tf.gather(x, at), tf.cast(x * 1e20, tf.int32), tf.random.stateless_normal([3], at)

    args = ramp(3), tf.constant([5, -1])
    assert_same(quick(f, jit_compile=True)(*args), tf.function(f, jit_compile=True)(*args))


def test_a_failed_check_raises_tensorflows_error_after_the_updates_before_it():
    before, after = tf.Variable(0), tf.Variable(0.0)

    @function
    def f(x, at):
        return after.assign_add(tf.gather(x, at + before.assign_add(1) * 0))

    assert f(ramp(3), tf.constant(2)) == 2
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"indices = 3 is not in \[0, 3\)") as caught:
        f(ramp(3), tf.constant(3))
    assert isinstance(caught.value, tw.TensorweldError) and caught.value.where.file == __file__
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert (before.numpy(), after.numpy()) == (2, 2)
    assert f(ramp(3), tf.constant(1)) == 3 and layout(f) == [True]


def test_an_update_that_waits_for_a_failed_op_is_not_made():
    count = tf.Variable(0)

    @quick
    def f(x, at):
        y = tf.gather(tf.sin(x @ x), at)
        with tf.control_dependencies([y]):
            count.assign_add(1)
        return y

    with pytest.raises(tf.errors.InvalidArgumentError):
        f(ramp(200, 200), tf.constant(200))
    assert count.numpy() == 0


@partly_compiled
def test_an_assert_speaks_before_the_op_that_it_guards():
    @quick
    def f(x, at):
        tf.debugging.assert_less(at, 3, "no such row")
        return tf.gather(x, at)

    with pytest.raises(tf.errors.InvalidArgumentError, match="no such row"):
        f(ramp(3), tf.constant(5))


def test_an_op_that_needs_tensorflows_kernel_is_handed_back_with_a_warning():
    v = tf.Variable(0.0)
    f = quick(lambda x: tf.cast(x + v.assign_add(1.0), tf.uint8) + 1)
    assert f(tf.constant(3.0)) == 5 and layout(f) == [True]
    with pytest.warns(RuntimeWarning, match="does not fit in uint8"):
        assert f(tf.constant(300.0)) == tf.cast(302.0, tf.uint8) + 1
    assert v.numpy() == 2 and layout(f) == [True, False, True]


@partly_compiled
def test_an_op_with_no_rule_is_left_even_if_xla_has_it(monkeypatch):
    monkeypatch.delitem(importlib.import_module("tensorweld.tensorflow.rules").RULES, "Sin")
    f = quick(lambda x: tf.sin(x) + 1)
    assert_same(f(ramp(3)), tf.sin(ramp(3)) + 1)
    assert list(left(f)) == ["Sin"]


def test_a_short_loop_with_checks_still_has_a_plain_counter():
    from tensorweld.analysis.trip_counts import step_count
    from tensorweld.ir import ops
    from tensorweld.passes.pipeline import optimize

    f = quick(
        lambda x, at: tf.while_loop(lambda i, y: i < 20, lambda i, y: (i + 1, y + x[at + i]), (0, 0.0))[1]
    )
    assert f(ramp(30), tf.constant(1)) == 210
    loops = [
        node
        for node in optimize(f.clusters[0].program._source.graph()).nodes
        if isinstance(node.op, ops.Loop)
    ]
    assert list(map(step_count, loops)) == [20]


def test_a_saved_model_checks_its_indices_and_pickles_without_its_folder(saved, tmp_path):
    program = tw.load(shutil.copytree(saved[0], tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    executable, x = tw.compile(pickle.loads(pickle.dumps(program))), ramp(1, 10).numpy()
    assert_same(tf.constant(executable(x=x, at=np.int32([59]))[1]), saved[1].serve(x, [59])["scores"])
    with pytest.raises(tw.TensorweldError, match=r"GatherV2 .* an index is out of range"):
        executable(x=x, at=np.int32([60]))


def test_a_saved_model_keeps_its_factorisations(tmp_path):
    module, x = tf.Module(), tf.sin(ramp(3, 3) ** 2) * 1e-7
    serve = tf.function(lambda x: tf.linalg.pinv(x) @ x, input_signature=[tf.TensorSpec([3, 3])])
    tf.saved_model.save(module, str(tmp_path), signatures=serve.get_concrete_function())
    assert_same(tf.constant(tw.compile(tw.load(tmp_path), backend="reference")(x.numpy())[0]), tf.eye(3))


class Scaler:
    def __init__(self, scale):
        self.scale = scale

    @quick
    def apply(self, x):
        return x * self.scale


@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_functions_and_methods_pickle_before_and_after_a_call(module):
    lookup = quick(tf.gather, jit_compile=True)
    for _ in range(2):
        copy, method = module.loads(module.dumps((lookup, Scaler(2.0).apply)))
        assert copy(ramp(3), tf.constant(9)) == lookup(ramp(3), tf.constant(9)) == 2
        assert method(tf.constant(3.0)) == 6 and layout(copy) == layout(method) == [True]


def test_a_thread_that_compiles_holds_up_no_update_of_a_variable(monkeypatch):
    variants = importlib.import_module("tensorweld.driver.variants")
    total, inside, released = tf.Variable(0.0), threading.Event(), threading.Event()
    f = quick(lambda x: total.assign_add(tf.reduce_sum(x)))
    f(tf.ones(2))
    compile_source = variants.compile_source

    def paused(*arguments):
        inside.set()
        assert released.wait(60)
        return compile_source(*arguments)

    monkeypatch.setattr(variants, "compile_source", paused)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(f, tf.ones(3))
        assert inside.wait(60)
        assert f(tf.ones(2)).numpy() == 4
        released.set()
        assert compiling.result().numpy() == 7
