"""TensorFlow functions and SavedModels are compiled once for all sizes, with TensorFlow's results and errors."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.tensorflow import function

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
pytestmark = pytest.mark.filterwarnings("error:TensorFlow runs")

ROWS, VECTOR, INDICES = tf.TensorSpec([None, 4]), tf.TensorSpec([None]), tf.TensorSpec([None], tf.int32)


def wave(*shape):
    return tf.constant(np.sin(np.arange(np.prod(shape), dtype=np.float32) * 1.7 + 1).reshape(shape))


def assert_same(got, wanted):
    for at, (a, b) in enumerate(zip(tf.nest.flatten(got), tf.nest.flatten(wanted), strict=True)):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, err_msg=f"result {at}", strict=True)


def agreeing(f, signature, rows, **options):
    ours = function(f, input_signature=signature, **options)
    theirs = tf.function(f, input_signature=signature)
    for row in rows:
        assert_same(ours(*row), theirs(*row))
    return ours


def gradient(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        total = tf.add_n([tf.reduce_sum(y * y) for y in tf.nest.flatten(f(x))])
    return tape.gradient(total, x)


def movement(x):
    n = tf.shape(x)[0]
    return (
        tf.reshape(x, [n, 2, -1])[:, None, ..., 1],
        tf.concat([x[1:] - x[:-1], x[::-2], x[:3], tf.tile(x, [2, 1])], 0),
        tf.pad(tf.squeeze(tf.expand_dims(x, 1), [1]), [[0, -n % 4], [1, 0]]),
        tf.transpose(tf.stack(tf.unstack(x, axis=1)[::-1] + tf.split(x[:, 0], [n // 2, -1])[:0])),
        tf.slice(tf.reverse(x, [0]), [n // 2, 1], [-1, 2]),
        tf.range(2 * n, 0, -3) // 2 + tf.size(x),
        tf.broadcast_to(tf.fill([n, 1], 2.0), tf.shape(x)) * tf.split(x, 2, 1)[1][:, :1],
        tf.reduce_mean(tf.ensure_shape(x, [None, 4]), 0) + tf.reduce_max(x, keepdims=True),
    )


def test_ops_that_move_elements_serve_every_size():
    assert agreeing(movement, [ROWS], [[wave(n, 4)] for n in (5, 6, 1, 2, 3, 17)]).compilations == 2


def test_gradients_of_slices_and_of_broadcasts():
    def parts(x):
        return x[1::2, None], x[::-1, 2], tf.concat([x, tf.tanh(x) * x[-1]], 0), tf.reduce_mean(x, 0)

    ours = agreeing(lambda x: gradient(parts, x), [ROWS], [[wave(n, 4)] for n in (5, 6, 2, 3, 17)])
    assert ours.compilations == 2, ours.report()


def test_a_network_trains_on_any_batch():
    runs = []
    for wrap in tf.function, function:
        keras.utils.set_random_seed(0)
        layers = keras.layers
        model = keras.Sequential(
            [layers.Conv2D(2, 3), layers.MaxPool2D(), layers.Flatten(), layers.Dropout(0.3), layers.Dense(3)]
        )
        model.build((None, 6, 6, 1))

        def step(x, labels, model=model):
            with tf.GradientTape() as tape:
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(x, training=True))
                loss = tf.reduce_mean(losses)
            weights = model.trainable_variables
            for x, slope in zip(weights, tape.gradient(loss, weights), strict=True):
                x.assign_sub(0.1 * slope)
            return loss

        step = wrap(step, input_signature=[tf.TensorSpec([None, 6, 6, 1]), INDICES])
        losses = [step(wave(n, 6, 6, 1), tf.range(n) % 3) for n in (4, 5, 2, 9)]
        runs.append((losses, [x.numpy() for x in model.trainable_variables]))
    assert_same(*runs)
    assert step.compilations == 2, step.report()
    with pytest.raises(tf.errors.InvalidArgumentError, match="outside the valid range"):
        step(wave(7, 6, 6, 1), tf.range(7))


def test_attention_takes_any_batch_and_length():
    def attend(x, at):
        x = tf.nn.gelu(x) + tf.gather(wave(5, 4), at)
        scores = tf.nn.softmax(tf.matmul(x, x, transpose_b=True))
        return tf.einsum("bqk,bkd->bqd", scores, x), tf.argmax(scores, -1), tf.cumsum(x, 1)

    signature = [tf.TensorSpec([None, None, 4]), INDICES]
    ours = agreeing(
        attend, signature, [[wave(b, n, 4), tf.range(n) % 5] for b, n in ((2, 3), (4, 5), (1, 9))]
    )
    assert ours.compilations == 2, ours.report()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"is not in \[0, 5\)"):
        ours(wave(2, 6, 4), tf.range(6))


def test_a_constant_index_is_checked_against_each_size():
    ours = agreeing(lambda x: tf.gather_nd(x, [[3]]), [VECTOR], [[wave(n)] for n in (5, 6, 4)])
    assert ours.compilations == 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not index into"):
        ours(wave(3))


def test_traces_for_other_shapes_share_their_code():
    ours = function(lambda x, y: tf.reduce_sum(x // y))
    for n in 3, 4, 5, 0:
        assert ours(tf.range(n) * 2, tf.constant(2)) == sum(range(n))
    assert ours.compilations == 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="division by zero"):
        ours(tf.range(6), tf.constant(0))


def test_an_op_that_needs_exact_sizes_is_compiled_for_each_and_is_named():
    ours = agreeing(lambda x: tf.roll(x, 2, 0), [VECTOR], [[wave(n)] for n in (3, 4, 5)])
    assert ours.compilations == 3
    assert "TensorFlow can write Roll only for exact sizes" in ours.report()


def test_shapes_that_do_not_fit_raise_tensorflows_error():
    ours = agreeing(tf.add, [VECTOR, VECTOR], [[wave(n), wave(n)] for n in (3, 4)] + [[wave(1), wave(5)]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="Incompatible shapes"):
        ours(wave(2), wave(3))


def selections(x):
    whole = tf.cast(x * 3, tf.int32)
    kept = tf.boolean_mask(x, x[:, 0] > 0)
    return kept * 2, tf.reduce_sum(kept, 0), tf.where(whole), *tf.unique_with_counts(whole[:, 1])


def test_the_data_decides_sizes():
    rows = [[wave(5, 4)], [wave(5, 4) * -1], [wave(8, 4)], [wave(3, 4) * 0], [wave(20, 4)]]
    ours = agreeing(selections, [ROWS], rows)
    assert ours.compilations == 2, ours.report()


def test_unique_keeps_each_nan_and_the_first_zero():
    x = tf.constant([-0.0, np.nan, 2.0, 0.0, np.nan, 2.0])
    (values, _) = agreeing(tf.unique, [VECTOR], [[x]], backend="reference")(x)
    assert np.signbit(values[0])


def test_a_size_may_be_computed():
    def sized(x, counts):
        n = tf.reduce_sum(counts)
        return tf.repeat(x, counts), tf.range(n), tf.zeros([n, 2]), x[:n], x[n - 3 :: 2], x[counts[0]]

    rows = [[wave(40), tf.constant([*counts] + [0] * 37)] for counts in ((1, 2, 0), (0, 50, 3), (2, 0, 0))]
    ours = agreeing(sized, [tf.TensorSpec([40]), tf.TensorSpec([40], tf.int32)], rows)
    assert ours.compilations == 1, ours.report()
    with pytest.raises(tf.errors.InvalidArgumentError):
        ours(wave(40), tf.range(40) * -1)


def test_a_saved_model_is_compiled_once_for_all_sizes(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(wave(4, 10))

    def serve(x):
        scores = tf.nn.softmax(x @ module.w)
        return {"best": tf.math.top_k(scores, 2).indices, "large": scores[scores > 0.1]}

    concrete = tf.function(serve).get_concrete_function(ROWS)
    tf.saved_model.save(module, str(tmp_path), signatures=concrete)
    executable = tw.compile(tw.load(tmp_path))
    for n in 3, 4, 1, 30:
        assert_same(executable(wave(n, 4).numpy()), concrete(wave(n, 4)))
    assert executable.compilations == 2


def test_a_saved_model_may_take_a_size_as_an_input(tmp_path):
    serve = tf.function(lambda n: tf.range(n)).get_concrete_function(tf.TensorSpec([], tf.int32))
    tf.saved_model.save(tf.Module(), str(tmp_path), signatures=serve)
    executable = tw.compile(tw.load(tmp_path))
    assert [executable(np.int32(n))[0].tolist() for n in (2, 0, 3)] == [[0, 1], [], [0, 1, 2]]
    assert executable.compilations == 1
    with pytest.raises(tw.TensorweldError, match=r"Range op .* a size of -1"):
        executable(np.int32(-1))
