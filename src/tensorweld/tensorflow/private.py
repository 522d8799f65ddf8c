"""All that is needed from TensorFlow beyond its public interface."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_custom_call_v2
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager.context import context
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.framework.kernels import get_all_registered_kernels, get_registered_kernels_for_op
from tensorflow.python.framework.tensor_util import try_evaluate_constant
from tensorflow.python.ops.cond_v2 import cond_v2, indexed_case
from tensorflow.python.ops.control_flow_util_v2 import maybe_set_lowering_attr
from tensorflow.python.ops.distributions.special_math import ndtri
from tensorflow.python.ops.handle_data_util import copy_handle_data, get_resource_handle_data
from tensorflow.python.ops.while_v2 import while_loop

__all__ = [
    "cond_v2",
    "context",
    "copy_handle_data",
    "function_def_to_graph",
    "get_all_registered_kernels",
    "get_registered_kernels_for_op",
    "get_resource_handle_data",
    "indexed_case",
    "maybe_set_lowering_attr",
    "ndtri",
    "try_evaluate_constant",
    "while_loop",
    "xla",
    "xla_custom_call_v2",
]

# The names of a concrete function's flat arguments.
argument_names: Callable[[Any], Sequence[str] | None] = operator.attrgetter("_arg_keywords")
# An eager tensor's own memory, where `numpy()` would copy it.
shared_numpy: Callable[[Any], Any] = operator.methodcaller("_numpy")
