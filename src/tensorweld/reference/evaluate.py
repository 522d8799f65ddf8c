"""Runs a graph in plain NumPy. This is the oracle for tests, and the constant folder.

Transcendental functions, and float sums and products over an axis, are computed in double precision
and rounded once. Every other op is exact. Where StableHLO leaves a value open, it is XLA's.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from inspect import isfunction
from typing import Final, TypeAlias, get_args

import numpy as np

from tensorweld.errors import ArgumentError, InternalError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.callbacks import Callback
from tensorweld.ir.graph import Graph, Node, Op, substituted
from tensorweld.ir.ops.collective import refuse_collectives
from tensorweld.ir.ops.effects import calls_python
from tensorweld.ir.sizes import Role, Symbol, substitute, symbols_in
from tensorweld.ir.types import Array, TensorType
from tensorweld.reference import elementwise, fourier, indexing, movement, reduction
from tensorweld.reference.numbers import Region

# It takes the op, then its regions if it has any, then its operands.
_Meaning: TypeAlias = Callable[..., Array | Sequence[Array]]


class OtherSizesError(InternalError):
    """The data has given a size that the graph is not for."""


def evaluate(
    graph: Graph, arrays: Sequence[Array], sizes: Mapping[Symbol, int] | None = None
) -> tuple[Array, ...]:
    """The graph's results, as row-major arrays that share memory with nothing.

    `sizes` are the values of the symbols that the graph does not define itself.
    """
    arrays, known = [np.asarray(array) for array in arrays], dict(sizes or {})
    given = [(array.dtype, array.shape) for array in arrays]
    if given != [(value.dtype.numpy, substituted(value.shape, known)) for value in graph.parameters]:
        shown = ", ".join(f"{dtype}{list(shape)}" for dtype, shape in given)
        raise ArgumentError(f"the program takes {list(graph.parameter_types)}, but was given [{shown}]")
    with np.errstate(all="ignore"):
        return tuple(np.array(result, order="C") for result in _run(graph, arrays, known))


def evaluate_node(
    node: Node, arrays: Sequence[Array], sizes: Mapping[Symbol, int] | None = None
) -> tuple[Array, ...]:
    """The node's results for these operands. They may be views of the operands."""
    with np.errstate(all="ignore"):
        return _run_node(node, [np.asarray(array) for array in arrays], dict(sizes or {}))


def _run(graph: Graph, arrays: Sequence[Array], sizes: dict[Symbol, int]) -> list[Array]:
    last_reader: dict[object, Node | None] = {x: node for node in graph.nodes for x in node.operands}
    last_reader.update(dict.fromkeys(graph.results))
    live = dict(zip(graph.parameters, arrays, strict=True))
    for node in graph.nodes:
        live.update(zip(node.results, _run_node(node, [live[x] for x in node.operands], sizes), strict=True))
        for value in node.operands + node.results:
            if last_reader.get(value, node) is node:
                live.pop(value, None)
    return [live[result] for result in graph.results]


def _run_node(node: Node, arrays: Sequence[Array], sizes: dict[Symbol, int]) -> tuple[Array, ...]:
    if isinstance(node.op, ops.Collective):
        refuse_collectives(Graph((), (node,), ()), "the reference evaluator")
    if isinstance(node.op, ops.Seed):
        raise UnsupportedError("this value must be a constant, but it is random", where=node.where)
    if isinstance(node.op, ops.DefineSize | ops.WithSize):
        _define(node.op, int(arrays[0]), sizes)
    meaning, op = MEANINGS[type(node.op)], substituted(node.op, sizes) if sizes else node.op
    if node.regions:
        results = meaning(
            op, [Region(region, partial(_run, sizes=sizes)) for region in node.regions], *arrays
        )
    else:
        results = meaning(op, *arrays)
    # NumPy often turns an array of rank 0 into a scalar.
    return tuple(map(np.asarray, results)) if isinstance(results, list | tuple) else (np.asarray(results),)


def _define(op: ops.DefineSize | ops.WithSize, size: int, sizes: dict[Symbol, int]) -> None:
    """A room is as large as it need be."""
    symbol, sizes[op.symbol] = op.symbol, size
    sizes.update(
        (x, size) for x in symbols_in(symbol.high) if x.role is Role.ROOM and sizes.get(x, -1) < size
    )
    is_in_range = symbol.least <= size <= substitute(symbol.high, sizes)
    if not is_in_range or not all(x.relation.holds(substitute(x.size, sizes)) for x in op.guards):
        raise OtherSizesError(f"the graph is not for {symbol} = {size}")


def size_value(op: ops.SizeValue) -> Array:
    return np.array(op.size, np.int64)


def define_size(op: ops.DefineSize, size: Array) -> Array:
    return size


def while_loop(op: ops.While, regions: Sequence[Region], *operands: Array) -> Sequence[Array]:
    condition, body = regions
    carried: Sequence[Array] = operands[: op.carried]
    invariants = operands[op.carried :]
    while condition([*carried, *invariants])[0]:
        carried = body([*carried, *invariants])
    return carried


def for_loop(op: ops.For, regions: Sequence[Region], *operands: Array) -> Sequence[Array]:
    carried: Sequence[Array] = operands[: op.carried]
    start, stop, *invariants = operands[op.carried :]
    for counter in range(start, stop):
        carried = regions[0]([*carried, np.array(counter, start.dtype), stop, *invariants])
    return carried


def case(
    op: ops.Case | ops.WithSize, regions: Sequence[Region], index: Array, *operands: Array
) -> Sequence[Array]:
    return regions[int(index) if 0 <= int(index) < len(regions) else -1](operands)


def call(op: ops.Call, regions: Sequence[Region], *operands: Array) -> Sequence[Array]:
    return regions[0](operands)


def composite(op: ops.Composite | ops.Procedural, *operands: Array) -> Sequence[Array]:
    types = [TensorType.of(x) for x in operands]
    return _run(Builder().region(types, lambda b, *xs: op.define(b, xs, op.flags)), operands, {})


def assertion(op: ops.Assert, token: Array, holds: Array) -> Array:
    return token if token or holds else np.array(op.number, token.dtype)


def custom_call(op: ops.CustomCall, token: Array, *operands: Array) -> Sequence[Array]:
    """Python is not called once a check has failed."""
    if token:
        return [token, *(np.zeros(x.shape, x.dtype.numpy) for x in op.results)]
    if not calls_python(op):
        raise UnsupportedError(f"the reference evaluator cannot call {op.target}")
    return [token, *Callback.find(op.target, op.attributes).call(operands)]


def check(op: ops.Check, status: Array, *results: Array) -> Sequence[Array]:
    if status:
        raise op.failure(int(status)).error()
    return results


def _meanings() -> Iterator[tuple[type[Op], _Meaning]]:
    """A public function of these modules is the meaning of the ops that its parameter `op` is declared as."""
    for names in (globals(), *map(vars, (elementwise, fourier, indexing, movement, reduction))):
        for name, function in names.items():
            is_own = isfunction(function) and function.__module__ == names["__name__"]
            if is_own and not name.startswith("_") and (kinds := function.__annotations__.get("op")):
                yield from ((kind, function) for kind in get_args(kinds) or [kinds])


MEANINGS: Final[Mapping[type[Op], _Meaning]] = dict(_meanings())
