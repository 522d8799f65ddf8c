"""The ops that are known to compile to what TensorFlow's own CPU kernels do, each with the rule that does it.

A rule is written in TensorFlow's ops, with the meaning that XLA gives them. An op that is not here stays in
TensorFlow. A test holds that each has a case that compares it with tf.function.
"""

from tensorweld.tensorflow.rules import arithmetic, indexing, layers
from tensorweld.tensorflow.rules.context import Rules

RULES: Rules = {**arithmetic.RULES, **indexing.RULES, **layers.RULES}
