"""All that is needed from TensorFlow beyond its public interface."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_custom_call_v2
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute
from tensorflow.python.eager.polymorphic_function.function_type_utils import canonicalize_function_inputs
from tensorflow.python.eager.record import could_possibly_record
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.framework.kernels import get_all_registered_kernels, get_registered_kernels_for_op
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.framework.tensor_util import try_evaluate_constant
from tensorflow.python.ops.cond_v2 import cond_v2, indexed_case
from tensorflow.python.ops.control_flow_util_v2 import maybe_set_lowering_attr
from tensorflow.python.ops.distributions.special_math import ndtri
from tensorflow.python.ops.handle_data_util import copy_handle_data, get_resource_handle_data
from tensorflow.python.ops.while_v2 import while_loop

__all__ = [
    "EagerTensor",
    "cond_v2",
    "context",
    "copy_handle_data",
    "could_possibly_record",
    "execute",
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
# An eager tensor's dtype as a number and its shape as a tuple, far quicker than `dtype` and `shape`.
dtype_number: Callable[[Any], int] = EagerTensor._datatype_enum
shape_tuple: Callable[[Any], tuple[int, ...]] = EagerTensor._shape_tuple


def bind_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments as a tf.function that has been traced converts them, with its defaults."""
    return canonicalize_function_inputs(args, kwargs, function._function_type, function._default_values)
