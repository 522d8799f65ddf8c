"""Rules for stateless random ops, on which Generator and Keras's dropout are built.

XLA has TensorFlow's Philox bits, but makes keys from seeds, and floats from bits, in other ways.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Final

import tensorflow as tf

from tensorweld.frontends.tensorflow.kernels.site import Rules, Site, as_xla, each

_PHILOX, _AUTOMATIC = tf.random.Algorithm.PHILOX.value, tf.random.Algorithm.AUTO_SELECT.value
_SCRAMBLING_KEY: Final = 0x02461E29_3EC8F720
_LEAST_FRACTION: Final = 1e-7  # Of which Box-Muller takes the logarithm.
# The unsigned type of each float's width, and the bits of its fraction.
_FORMATS: Final = {
    tf.float16: (tf.uint16, 10),
    tf.bfloat16: (tf.uint16, 7),
    tf.float32: (tf.uint32, 23),
    tf.float64: (tf.uint64, 52),
}


def _bits(shape: Any, key: Any, counter: Any, dtype: Any) -> Any:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape, key=key, counter=counter, alg=_PHILOX, dtype=dtype
    )


def _key_and_counter(seed: Any) -> list[Any]:
    words = tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    mixed = _bits([2], tf.constant([_SCRAMBLING_KEY], tf.uint64), words, tf.uint64)
    return [mixed[:1], tf.concat([tf.zeros([1], tf.uint64), mixed[1:]], 0)]


def _fractions(shape: Any, key: Any, counter: Any, dtype: Any) -> Any:
    """The low bits become the fraction of a number from 1 to 2. A double takes its high word first."""
    unsigned, digits = _FORMATS[dtype]
    if dtype == tf.float64:
        bits = _bits(shape, key, counter, unsigned)
        bits = tf.bitwise.left_shift(bits, 32) | tf.bitwise.right_shift(bits, 32)
    else:
        bits = tf.cast(_bits(shape, key, counter, tf.uint32), unsigned)
    one = tf.constant(1, dtype)
    return tf.bitcast(bits & (1 << digits) - 1 | tf.bitcast(one, unsigned), dtype) - one


def _uniform(site: Site, shape: Any, key: Any, counter: Any) -> Any:
    return _fractions(shape, key, counter, site.attribute("dtype"))


def _normal(site: Site, shape: Any, key: Any, counter: Any) -> Any:
    """The Box-Muller transform, which makes two numbers of two."""
    dtype, count = site.attribute("dtype"), tf.reduce_prod(shape)
    pairs = _fractions([(count + 1) // 2, 2], key, counter, dtype if dtype == tf.float64 else tf.float32)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(pairs[:, 0], _LEAST_FRACTION)))
    angle = math.tau * pairs[:, 1]
    numbers = tf.reshape(tf.stack([radius * tf.sin(angle), radius * tf.cos(angle)], 1), [-1])
    return tf.cast(tf.reshape(numbers[:count], shape), dtype)


def _integers(site: Site, shape: Any, key: Any, counter: Any, *bounds: Any) -> Any:
    if not bounds:
        return _bits(shape, key, counter, site.attribute("dtype"))
    low, high = bounds
    site.require((low < high) | tf.reduce_any(tf.equal(shape, 0)), "its minval is not below its maxval")
    return tf.raw_ops.StatelessRandomUniformIntV2(
        shape=shape, key=key, counter=counter, alg=_PHILOX, minval=low, maxval=high
    )


def _assume_philox(site: Site, algorithm: Any) -> None:
    site.assume(tf.equal(algorithm, _PHILOX) | tf.equal(algorithm, _AUTOMATIC), "its algorithm is not Philox")


def _from_seed(draw: Callable[..., Any], site: Site, shape: Any, seed: Any, *others: Any) -> Any:
    return draw(site, shape, *_key_and_counter(seed), *others)


def _from_key(
    draw: Callable[..., Any], site: Site, shape: Any, key: Any, counter: Any, algorithm: Any, *others: Any
) -> Any:
    _assume_philox(site, algorithm)
    return draw(site, shape, key, counter[:2], *others)


_DRAWS: Final = {"Normal": _normal, "Uniform": _uniform, "UniformFullInt": _integers, "UniformInt": _integers}

RULES: Rules = {
    **{f"StatelessRandom{name}": partial(_from_seed, draw) for name, draw in _DRAWS.items()},
    **{f"StatelessRandom{name}V2": partial(_from_key, draw) for name, draw in _DRAWS.items()},
    **each("RngReadAndSkip RngSkip", as_xla),
    "StatelessRandomGetAlg": lambda site: tf.constant(_PHILOX),
    "StatelessRandomGetKeyCounter": lambda site, seed: _key_and_counter(seed),
    "StatelessRandomGetKeyCounterAlg": lambda site, seed: [*_key_and_counter(seed), tf.constant(_PHILOX)],
}
