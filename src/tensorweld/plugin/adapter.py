"""Stands between the driver and a plug-in, and checks all that passes either way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from tensorweld.errors import BackendError, TensorweldError
from tensorweld.ir.graph import Graph, Types
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array
from tensorweld.passes.status import final_check
from tensorweld.plugin.export import export
from tensorweld.plugin.module import Function, Module, Type
from tensorweld.runtime.arguments import check_arguments
from tensorweld.runtime.backend import Compiled, Options
from tensorweld.runtime.locks import ProcessLock
from tensorweld.runtime.weights import all_resident

_REPORT = "report this to the authors of the back end"


def compile_with(compile: Callable[[Module], Function], graph: Graph, options: Options) -> Compiled:
    who = f"the back end in {getattr(compile, '__module__', 'a plug-in')}"
    options.progress("optimising")
    exported, weights = export(graph, options.observe, options.exact)
    inputs, outputs, check = graph.parameter_types, exported.result_types, final_check(graph)
    module = Module(
        text=print_graph(exported, full_precision=True),
        inputs=_public(inputs),
        outputs=_public(outputs),
        weights=tuple(map(_read_only, all_resident(weights))),
    )
    options.progress("compiling in the back end")
    with _blaming(f"{who} failed to compile the program"):
        function = compile(module)
    if not callable(function):
        raise BackendError(f"{who} gave {_described(function)}, not a function", fix=_REPORT)
    lock = ProcessLock()

    def call(*arguments: object) -> tuple[Array, ...]:
        arrays = map(_read_only, check_arguments(inputs, arguments))
        with lock.own(), _blaming(f"{who} failed to run the program"):
            results = _checked(function(*arrays), outputs, who)
        if check and (status := int(results.pop())):
            raise check.failure(status).error()
        return tuple(results)

    return Compiled(call, scratch_bytes=0)


def _public(types: Types) -> tuple[Type, ...]:
    return tuple(Type(type.dtype.numpy, tuple(map(int, type.shape))) for type in types)


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _described(thing: object) -> str:
    return f"an object of type {type(thing).__name__}"


@contextmanager
def _blaming(problem: str) -> Iterator[None]:
    try:
        yield
    except (TensorweldError, MemoryError):
        raise
    except Exception as error:
        raise BackendError(f"{problem}: {type(error).__name__}: {error}", fix=_REPORT) from error


def _checked(results: object, types: Types, who: str) -> list[Array]:
    """Copies, since a result may be an argument, a weight or memory that the next call will use."""
    if not isinstance(results, tuple | list):
        raise BackendError(f"{who} gave {_described(results)}, not a tuple or list of results", fix=_REPORT)
    if len(results) != len(types):
        raise BackendError(f"{who} gave {len(results)} results, not {len(types)}", fix=_REPORT)
    arrays = [np.asarray(result).copy(order="C") for result in results]
    for position, (array, type) in enumerate(zip(arrays, types, strict=True), start=1):
        if (array.dtype, array.shape) != (type.dtype.numpy, type.shape):
            got, wanted = f"{array.dtype}{list(array.shape)}", f"{type.dtype.numpy}{list(type.shape)}"
            raise BackendError(f"{who} gave {got} as result {position}, not {wanted}", fix=_REPORT)
    return arrays
