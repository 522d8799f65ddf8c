"""Adds traced scopes to the graph as a loop or a branch, with all that they read and write outside them."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder, OpenRegion
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.trace import Buffer, Scope, active

Arm: TypeAlias = tuple[Scope, Sequence[Tensor]]  # With its results.


def _inputs(scope: Scope) -> dict[Buffer | Value, tuple[Value, Value]]:
    """Each value from outside, with its parameter."""
    found: dict[Buffer | Value, tuple[Value, Value]] = {x: (x, p) for x, p in scope.captured.items()}
    return {buffer: (x.value, p.value) for buffer, (x, p) in scope.borrowed.items()} | found


def add_case(test: Tensor, yes: Arm, no: Arm) -> list[Tensor]:
    """Each arm takes what either needs, and gives the buffers that either writes."""
    trace, b = active(), active().builder
    written = list(yes[0].written | no[0].written)
    if not (written or yes[1] or yes[0].builder.token or no[0].builder.token):
        return []
    results = []
    for scope, own in no, yes:
        kept = [scope.written[x] if x in scope.written else trace.borrow(x, scope) for x in written]
        results.append([x.value for x in (*own, *kept)])
    inputs = [_inputs(scope) for scope, _ in (no, yes)]
    outer = {key: x for each in inputs for key, (x, _) in each.items()}
    blocks = [
        scope.builder.block(given, [own[key][1] if key in own else Value(x.type) for key, x in outer.items()])
        for (scope, _), own, given in zip((no, yes), inputs, results, strict=True)
    ]
    index = test.astype(DType.I32).value
    return _assigned(b.control(ops.Case(), [index, *outer.values()], blocks), written)


def add_while(
    scope: Scope,
    carried: Sequence[tuple[Tensor, Tensor, Tensor]],
    test: Callable[..., Tensor],
    is_counted: bool,
) -> list[Tensor]:
    """Takes the first value, the parameter and the next value of each carry, and gives the last values.

    `test` is given all the carries. Written buffers go round with them.
    """
    b, inputs = active().builder, _inputs(scope)
    pairs = [(x.value, p.value) for x, p, _ in carried] + [inputs.pop(buffer) for buffer in scope.written]
    results = [x.value for x in (*(x for _, _, x in carried), *scope.written.values())]

    def condition(own: Builder, *values: Value) -> list[Value]:
        return [test(*(Tensor(own, x) for x in values[: len(carried)])).value]

    outer, parameters = zip(*pairs, *inputs.values(), strict=True)
    blocks = (
        OpenRegion(b.region([x.type for x in outer], condition)),
        scope.builder.block(results, parameters),
    )
    return _assigned(b.control(ops.While(len(results)), outer, blocks, not is_counted), list(scope.written))


def _assigned(results: Sequence[Value], written: Sequence[Buffer]) -> list[Tensor]:
    """The last results are the buffers' new contents. Gives the others."""
    finals = [Tensor(active().builder, x) for x in results]
    count = len(finals) - len(written)
    for buffer, final in zip(written, finals[count:], strict=True):
        buffer.contents = final
    return finals[:count]
