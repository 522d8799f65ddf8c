"""Trains a small Keras conv net with tensorweld and with TensorFlow's XLA, and compares losses and times."""

import functools
import time

import keras
import numpy as np
import tensorflow as tf

import tensorweld.tensorflow

BATCH, SIDE, CLASSES = 64, 28, 10


def make_batches(count):
    """Each class is a pattern of blocks, under noise that is twice as strong."""
    random = np.random.default_rng(0)
    patterns = random.standard_normal((CLASSES, SIDE // 4, SIDE // 4, 1)).repeat(4, 1).repeat(4, 2)
    for labels in random.integers(CLASSES, size=(count, BATCH)):
        images = 0.4 * patterns[labels] + 0.8 * random.standard_normal((BATCH, SIDE, SIDE, 1))
        yield tf.constant(images, tf.float32), tf.constant(labels, tf.int32)


def make_model():
    keras.utils.set_random_seed(1)
    layers = [keras.Input((SIDE, SIDE, 1))]
    for filters in 16, 32:
        layers += [
            keras.layers.Conv2D(filters, 3, padding="same", use_bias=False),
            keras.layers.BatchNormalization(),
            keras.layers.ReLU(),
            keras.layers.MaxPooling2D(),
        ]
    return keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(CLASSES)])


def make_step(function):
    model, optimizer = make_model(), keras.optimizers.SGD(0.001, momentum=0.9)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @function
    def step(images, labels):
        with tf.GradientTape() as tape:
            value = loss(labels, model(images, training=True))
        optimizer.apply(tape.gradient(value, model.trainable_variables), model.trainable_variables)
        return value

    return step


def train(function, batches):
    """The loss at each step, and the median time of a step in ms."""
    step, losses, times = make_step(function), [], []
    for images, labels in batches:
        start = time.perf_counter()
        losses.append(step(images, labels).numpy())
        times.append(time.perf_counter() - start)
    return np.array(losses), 1000 * np.median(times)


def main(steps=100):
    batches = list(make_batches(steps))
    ours, our_ms = train(tensorweld.tensorflow.function, batches)
    theirs, their_ms = train(functools.partial(tf.function, jit_compile=True), batches)
    print("step  tensorweld       XLA")
    for at in [0, *range(9, steps, 10)]:
        print(f"{at + 1:4}  {ours[at]:10.5f}{theirs[at]:10.5f}")
    print(f"ms    {our_ms:10.2f}{their_ms:10.2f}  a step")
    print(f"The losses differ by at most {np.abs(ours - theirs).max():.1e}.")
    return ours, theirs


if __name__ == "__main__":
    main()
