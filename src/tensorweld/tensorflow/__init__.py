"""`function`, which takes the place of `tf.function`, and the reader of SavedModels.

Every other module here imports TensorFlow, so `require_tensorflow` comes before importing them.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from tensorweld.driver.compile import check_option_names, compile_options
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.formats.source import Source

if TYPE_CHECKING:
    from tensorweld.tensorflow.bridge import Function


__all__ = ["function"]


@overload
def function(func: Callable[..., Any], /, **options: Any) -> "Function": ...
@overload
def function(**options: Any) -> Callable[[Callable[..., Any]], "Function"]: ...
def function(
    func: Callable[..., Any] | None = None,
    /,
    *,
    input_signature: Sequence[Any] | None = None,
    autograph: bool = True,
    reduce_retracing: bool = False,
    jit_compile: bool | None = None,
    **options: Any,
) -> Any:
    """Compiles what it can of a function, method or Keras model, and leaves the rest to TensorFlow.

    The named options are those of `tf.function`. The rest are those of `tensorweld.compile`, less `donate`.
    Results and errors are those of TensorFlow's own kernels, or of XLA if `jit_compile` is true.
    """
    tracing = {
        "input_signature": input_signature,
        "autograph": autograph,
        "reduce_retracing": reduce_retracing,
    }
    check_option_names(options, (*tracing, "jit_compile"), without=("donate",))
    compile_options(**options)  # A wrong value is an error now, not at the first call.
    if func is None:
        return functools.partial(function, jit_compile=jit_compile, **tracing, **options)
    if not callable(func):
        raise ArgumentError(f"function takes a function or a model, but got a {type(func).__name__}")
    require_tensorflow("tensorweld.tensorflow")
    from tensorweld.tensorflow.bridge import wrap

    return wrap(func, jit_compile, tracing, options)


def saved_model_source(folder: Path) -> Source:
    require_tensorflow(f"reading the SavedModel {folder}")
    from tensorweld.tensorflow.saved_model import read_saved_model

    return read_saved_model(folder)


def require_tensorflow(subject: str) -> None:
    if importlib.util.find_spec("tensorflow") is None:
        fix = "install it with pip install tensorflow"
        raise UnsupportedError(f"{subject} needs TensorFlow, which is not installed", fix=fix)
