"""Traces a loop. Its body means what it would in a Python loop, writes included, or is refused."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Final

from tensorweld.frontends.checks import first_failure
from tensorweld.frontends.numpy import trees
from tensorweld.frontends.numpy.array import Traced
from tensorweld.frontends.numpy.carries import Form, flatten, leaves_like, traced
from tensorweld.frontends.numpy.conversion import tensor
from tensorweld.frontends.numpy.effects import FIX
from tensorweld.frontends.numpy.errors import refuse
from tensorweld.frontends.numpy.trace import Scope, active
from tensorweld.ir import ops
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor

# Takes the loop's own state and the carry, and gives the next of each.
Advance = Callable[[list[Tensor], Any], tuple[list[Tensor], Any]]

_HANDED_ON: Final = (
    "this array was a loop's first carry, and the body wrote to it but did not return it in the same place",
    "start the loop from a copy, as in `u.copy()`",
)


class _Body:
    """One tracing of the body."""

    def __init__(
        self, state: Sequence[Tensor], tree: trees.Tree, forms: Sequence[Form], advance: Advance
    ) -> None:
        with active().nested() as self.scope:
            b = self.scope.builder
            self.state = [Tensor(b, b.parameter(x.value.type)) for x in state]
            self.parameters = [Tensor(b, b.parameter(form.type)) for form in forms]
            self.given = [form.holding(x) for form, x in zip(forms, self.parameters, strict=True)]
            self.next_state, carry = advance(self.state, trees.build(tree, self.given))
            problem = "the body must return a carry of the structure that it takes"
            self.returned = [traced(x) for x in leaves_like(tree, carry, problem)]
            problem = "the body must return a carry of the type that it takes"
            self.forms = [
                form.joined(Form.of(x), problem) for form, x in zip(forms, self.returned, strict=True)
            ]
            self.results = [
                tensor(x, form.type.dtype) for x, form in zip(self.returned, self.forms, strict=True)
            ]

    def digest(self) -> str:
        b, written = self.scope.builder, self.scope.written.values()
        return graph_digest(b.finish([x.value for x in (*self.next_state, *self.results, *written)]))

    def keeps(self, at: int) -> bool:
        """Whether it returns the very array that it is given."""
        new, old = self.returned[at], self.given[at]
        return (
            new.buffer is old.buffer and not new.layout.moves and (new.layout, new.lens) == (old.layout, None)
        )

    def touched(self) -> set[int]:
        """The carries whose first array may be written to, in the first step or a later one."""
        pairs = enumerate(zip(self.given, self.parameters, strict=True))
        found = {
            at
            for at, (x, first) in pairs
            if not x.is_scalar and (x.buffer.contents is not first or x.buffer.doubt)
        }
        for _ in self.given:
            handed = {self.returned[at].buffer for at in found}
            found |= {at for at, x in enumerate(self.given) if x.buffer in handed}
        return found


def _steady_body(trace_body: Callable[[], _Body]) -> _Body:
    """One that ran unknown code, or set something up, is traced again to see that a second step is alike."""
    first = trace_body()
    if not (first.scope.is_suspect or first.scope.change):
        return first
    second = trace_body()
    if second.scope.change:
        raise refuse(second.scope.change, FIX)
    if not first.scope.is_stale and first.digest() != second.digest():
        raise refuse("the loop body does something else in its second step, but is compiled only once", FIX)
    return second


def loop(
    state: list[Tensor], test: Callable[..., Tensor], advance: Advance, init: Any, is_counted: bool
) -> Any:
    """Advances while `test(*state)`, and gives the last carry."""
    trace = active()
    place = trace.builder.where
    tree, leaves = flatten(init)
    starts = [traced(x) for x in leaves]
    forms = [Form.of(x) for x in starts]
    while True:
        body = _steady_body(functools.partial(_Body, state, tree, forms, advance))
        touched = body.touched()
        unseen = [starts[at].buffer for at in touched if starts[at].is_concrete]
        for buffer in unseen:  # Only then does it show if the body also reads it by another name.
            trace.open(buffer)
        if body.forms == forms and not body.scope.is_stale and not unseen:
            break
        forms = body.forms
    trace.builder.where = place
    _check_sharing(body, starts, touched)
    values = [tensor(x, form.type.dtype) for x, form in zip(starts, forms, strict=True)]
    finals = _emit(body, [*state, *values], test, is_counted)
    results = []
    for at, (start, final) in enumerate(zip(starts, finals, strict=True)):
        if at in touched and body.keeps(at):
            start.write(final)
        elif at in touched:
            trace.distrust(start.buffer, _HANDED_ON)
        results.append(leaves[at] if body.keeps(at) else forms[at].holding(final))
    return trees.build(tree, results)


def _check_sharing(body: _Body, starts: Sequence[Traced], touched: set[int]) -> None:
    """Each carry is its own memory in the program, so none that is written may have a second name."""
    scope: Scope = body.scope
    for at, (start, returned) in enumerate(zip(starts, body.returned, strict=True)):
        if start.is_scalar:
            continue
        shared = start.buffer in scope.written or returned.buffer in scope.written
        if at in touched:
            shared |= start.buffer in scope.borrowed or returned.buffer.scope is not scope
            shared |= sum(x.buffer is start.buffer for x in starts) > 1
            shared |= sum(x.buffer is returned.buffer for x in body.returned) > 1
        if shared:
            raise refuse(
                "the body writes to an array that it knows by two names, one of them a carry",
                "carry a copy, as in `u.copy()`",
            )


def _emit(body: _Body, starts: list[Tensor], test: Callable[..., Tensor], is_counted: bool) -> list[Tensor]:
    """Adds the While, and gives the last carries. Written buffers and the status go round with them."""
    trace, scope = active(), body.scope
    b, inner = trace.builder, scope.builder
    pairs = [(x.value, p.value) for x, p in zip(starts, body.state + body.parameters, strict=True)]
    pairs += [(scope.borrowed[buffer][0].value, scope.borrowed[buffer][1].value) for buffer in scope.written]
    results = [x.value for x in (*body.next_state, *body.results, *scope.written.values())]
    if scope.status:
        pairs.append((trace.scope.status or b.full(0, DType.I32), inner.parameter(TensorType(DType.I32))))
        results.append(first_failure(pairs[-1][1], Tensor(inner, scope.status)))
    pairs += [(x.value, p.value) for buffer, (x, p) in scope.borrowed.items() if buffer not in scope.written]
    pairs += scope.captured.items()

    def condition(own: Any, *values: Value) -> list[Value]:
        going = test(*(Tensor(own, x) for x in values[: len(body.state)]))
        if scope.status and not is_counted:  # After a failure, it might never end.
            going &= Tensor(own, values[len(results) - 1]) == 0
        return [going.value]

    outer, parameters = zip(*pairs, strict=True)
    regions = (
        b.region([x.type for x in outer], condition),
        Graph(parameters, tuple(inner.nodes), tuple(results)),
    )
    finals = [Tensor(b, x) for x in b.node(ops.While(len(results)), outer, regions)]
    for buffer, final in zip(scope.written, finals[len(starts) :], strict=False):
        buffer.contents = final
    if scope.status:
        trace.scope.status = finals[-1].value
    return finals[len(body.state) : len(starts)]
