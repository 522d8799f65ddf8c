"""Stands between the driver and a plug-in, and checks all that passes either way."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Final

import numpy as np

from tensorweld.errors import BackendError, TensorweldError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Types, Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.ops.effects import refuse_custom_calls
from tensorweld.ir.patterns import monoid, splat
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array, TensorType
from tensorweld.library.tensor import Tensor, where
from tensorweld.passes.fft import lower_ffts
from tensorweld.passes.lifting import lift_constants, liftable_constants
from tensorweld.passes.pipeline import optimize
from tensorweld.passes.rewrite import rewrite
from tensorweld.passes.status import final_check, status_as_result
from tensorweld.passes.xla import as_specified
from tensorweld.plugin.module import Function, Module, Type
from tensorweld.runtime.arguments import check_arguments
from tensorweld.runtime.backend import Compiled
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.forks import ProcessLock
from tensorweld.runtime.weights import all_resident

LARGE_BYTES: Final = 4096
_REPORT: Final = "report this to the authors of the back end"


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


def export(
    graph: Graph, observe: Callable[[str, object], None], exact: bool
) -> tuple[Graph, Sequence[ops.Constant]]:
    """A graph that says everything in plain StableHLO, and the constants that its last parameters stand for.

    A check becomes one more result, hints for our planner go, narrow sums say that they are kept in f32, and
    large constants become parameters: as text they would take twice their size, and long to parse.
    """
    refuse_custom_calls(graph, "this back end")
    observe("input", graph)
    graph = rewrite(optimize(lower_ffts(status_as_result(graph)), observe, exact), as_specified)
    graph = rewrite(graph, _spell_out)
    weights = {node: op for node, op in liftable_constants(graph).items() if op.type.nbytes >= LARGE_BYTES}
    graph = lift_constants(graph, weights)
    observe("export", graph)
    return graph, list(dict.fromkeys(weights.values()))


def _spell_out(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
    if isinstance(node.op, ops.Pin):
        return operands
    if node.op == ops.Apply(Fn.POWER) and operands[0].dtype.is_integer:
        return [_integer_power(*(Tensor(b, x) for x in operands)).value]
    if not operands or not (dtype := operands[0].dtype).is_narrow_float:
        return None
    if isinstance(node.op, ops.Reduce | ops.ReduceWindow):
        if (fn := monoid(regions[0])) is not Fn.ADD and fn is not Fn.MULTIPLY:
            return None
        regions = [b.region([TensorType(dtype.accumulator)] * 2, lambda inner, *xs: [inner.apply(fn, *xs)])]
    elif not isinstance(node.op, ops.Dot | ops.Convolution):
        return None
    (total,) = b.node(node.op, [b.convert(x, dtype.accumulator) for x in operands], regions)
    return [b.convert(total, dtype)]


def _integer_power(x: Tensor, y: Tensor) -> Tensor:
    """By squaring, since XLA looks only at the six lowest bits of an exponent."""
    known = splat(y.value)
    places = x.dtype.bits - x.dtype.is_signed if known is None or known < 0 else int(known).bit_length()
    result, square = x.wrap(x.b.full(1, x.dtype, x.shape)), x
    for place in range(places):
        result, square = where((y & 1 << place) != 0, result * square, result), square * square
    return where((y < 0) & (abs(x) != 1), 0, result) if x.dtype.is_signed else result
