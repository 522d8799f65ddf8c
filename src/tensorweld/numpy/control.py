"""Loops and branches that are compiled, not unrolled. Outside `tw.jit` they are plain Python.

A loop's body means what it would in a Python loop, writes included, or is refused.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Final, TypeVar

import numpy as np

from tensorweld.analysis.ranges import counter_range, value_range
from tensorweld.errors import ArgumentError, BadIndexError, BadValueError
from tensorweld.ir import ops
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import mentioned
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import Role
from tensorweld.ir.types import TensorType
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import regions, trees
from tensorweld.numpy.array import Traced
from tensorweld.numpy.array import length as size_standin
from tensorweld.numpy.carries import FIX, Form, flatten, leaves_like, traced, without_effects
from tensorweld.numpy.conversion import is_symbolic, tensor
from tensorweld.numpy.errors import refuse, users_line
from tensorweld.numpy.lengths import counter, size_of
from tensorweld.numpy.trace import Buffer, Scope, active, running

T = TypeVar("T")

# Takes the loop's own state and the carry, and gives the next of each.
Advance = Callable[[list[Tensor], Any], tuple[list[Tensor], Any]]

_HANDED_ON: Final = (
    "this array was a loop's first carry, and the body wrote to it but did not return it in the same place",
    "start the loop from a copy, as in `u.copy()`",
)


def fori_loop(
    lower: Any, upper: Any, body_fun: Callable[[Any, Any], Any], init_val: Any, *, unroll: Any = None
) -> Any:
    """`for i in range(lower, upper): val = body_fun(i, val)`. The compiler decides what to unroll."""
    trace, lower, upper = running(), _bound(lower), _bound(upper)
    if trace is None:
        return functools.reduce(lambda carry, i: body_fun(i, carry), range(lower, upper), init_val)
    low, high = (x.size_value if isinstance(x, Traced) else x for x in (lower, upper))
    if (is_fixed := low is not None and high is not None) and high <= low:
        return init_val
    trace.locate()
    first, limit = tensor(lower, np.int64), tensor(upper, np.int64)
    steps = counter_range(*(value_range(x.value, trace.ranges) for x in (first, limit)))

    def advance(state: list[Tensor], carry: Any) -> tuple[list[Tensor], Any]:
        active().ranges[state[0].value] = steps
        return [state[0] + 1, *state[1:]], without_effects(body_fun, is_sure=is_fixed)(
            counter(state[0], first, lower, upper), carry
        )

    if high is None:
        return loop([first, limit], operator.lt, advance, init_val, is_counted=False)
    return loop([first], lambda i: i < high, advance, init_val, is_counted=True)


def while_loop(cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any) -> Any:
    """`while cond_fun(val): val = body_fun(val)`."""
    trace = running()
    if trace is None:
        while cond_fun(init_val):
            init_val = body_fun(init_val)
        return init_val

    def advance(state: list[Tensor], carry: Any) -> tuple[list[Tensor], Any]:
        carry = without_effects(body_fun)(carry)
        return [_truth(without_effects(cond_fun)(carry))], carry

    going = _truth(cond_fun(init_val))
    trace.locate()
    return loop([going], lambda going: going, advance, init_val, is_counted=False)


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> tuple[Any, Any]:
    """`for x in xs: carry, y = f(carry, x)`. Gives the last carry, and the `y`s stacked."""
    tree, arrays = flatten(xs)
    trace = running()
    outer, arrays = (trace.scope, [traced(x) for x in arrays]) if trace else (None, arrays)
    lengths = [x.shape[0] if np.ndim(x) else 0 for x in arrays]
    lengths += [] if length is None else [size_of(length, problem=None) if trace else operator.index(length)]
    if not lengths or any(each != lengths[0] for each in lengths) or (count := lengths[0]) < 1:
        raise _wrong(f"scan needs one length of 1 or more, from `xs` or `length`, but has {lengths}")
    stacked: list[Any] = []  # The structure of the `y`s, then an array for each leaf.

    def step(i: Any, carry: Any) -> Any:
        at = count - 1 - i if reverse else i
        pair = f(carry, trees.build(tree, [x[at] for x in arrays]))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise _wrong(
                "the function of a scan must return a pair", "return `carry, y`, where y may be None"
            )
        if outer or not stacked:
            structure, leaves = flatten(pair[1])
            stacked[:] = [structure, *(_room(count, y, outer) for y in leaves)]
        ys = leaves_like(stacked[0], pair[1], "each step of a scan must give a `y` of one structure")
        for k, y in enumerate(ys, 1):
            if not outer:  # The first may have been a Python int.
                stacked[k] = stacked[k].astype(np.result_type(stacked[k], y), copy=False)
            stacked[k][at] = y
        return pair[0]

    last = fori_loop(0, size_standin(count), step, init)
    return last, trees.build(stacked[0], stacked[1:])


def cond(pred: Any, true_fun: Callable[..., Any], false_fun: Callable[..., Any], *operands: Any) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`. Only that branch runs."""
    trace = running()
    if trace is None or not is_symbolic(pred):
        return true_fun(*operands) if pred else false_fun(*operands)
    trace.locate()
    test = _truth(pred)
    if not (yes := _unless_it_fails(lambda: _Branch(true_fun, operands, None), lambda: test)):
        return false_fun(*operands)
    if not (no := _unless_it_fails(lambda: _Branch(false_fun, operands, yes), lambda: ~test)):
        return true_fun(*operands)
    problem = "both branches must return the same types"
    forms = [Form.of(x).joined(Form.of(y), problem) for x, y in zip(yes.arrays, no.arrays, strict=True)]
    finals = regions.add_case(test, yes.arm(forms), no.arm(forms))
    return trees.build(
        yes.tree, _merged(yes, no, [form.holding(x) for form, x in zip(forms, finals, strict=True)])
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
            for x in self.returned:
                _check_lasting(Form.of(x).type)
            self.forms = [
                form.joined(Form.of(x), problem) for form, x in zip(forms, self.returned, strict=True)
            ]
            self.results = [
                tensor(x, form.type.dtype) for x, form in zip(self.returned, self.forms, strict=True)
            ]

    def digest(self) -> str:
        b, written = self.scope.builder, self.scope.written.values()
        return graph_digest(
            b.block([x.value for x in (*self.next_state, *self.results, *written)]).threaded(0)
        )

    def keeps(self, at: int) -> bool:
        """Whether it returns the very array that it is given."""
        new, old = self.returned[at], self.given[at]
        return new.buffer is old.buffer and new.view_as is None and new.layout.is_same(old.layout)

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


def _unless_it_fails(trace_it: Callable[[], T], runs: Callable[[], Tensor]) -> T | None:
    """A body may be wrong for the sizes that the data has given, as `found[0]` is if nothing was found.

    That is an error only if it runs.
    """
    try:
        return trace_it()
    except (BadIndexError, BadValueError) as error:
        if not (guards := Guards.current()) or not any(x.role is Role.DATA for x in guards.symbols):
            raise
        fault = ops.Fault.INDEX if isinstance(error, IndexError) else ops.Fault.VALUE
        active().builder.require((~runs()).value, ops.Failure(fault, error.problem, error.where, error.fix))
        return None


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
        trace_body = functools.partial(_steady_body, functools.partial(_Body, state, tree, forms, advance))
        if not (body := _unless_it_fails(trace_body, lambda: test(*state))):
            return init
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
    carried = list(
        zip(state + values, body.state + body.parameters, body.next_state + body.results, strict=True)
    )
    finals = regions.add_while(body.scope, carried, lambda *xs: test(*xs[: len(state)]), is_counted)[
        len(state) :
    ]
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


def _check_lasting(type: TensorType) -> None:
    """For an array that leaves the innermost loop body or branch."""
    nodes = active().builder.nodes if not type.is_static else []
    if mentioned(type) & {node.op.symbol for node in nodes if isinstance(node.op, ops.DefineSize)}:
        raise refuse(
            "an array whose size is decided inside a loop body or branch cannot be a result of it",
            "write it into a part of a larger array, as in `out[:k] = ...`",
        )


def _wrong(problem: str, fix: str = "") -> ArgumentError:
    return ArgumentError(problem, where=users_line(), fix=fix)


def _truth(x: Any) -> Tensor:
    array = traced(x) if flatten(x)[0] == trees.Leaf(0) else None
    if array is None or array.size != 1:
        raise _wrong(
            f"a condition must be one truth value, not {x!r}", "reduce an array with `.any()` or `.all()`"
        )
    return tensor(array, bool).reshape(())


def _bound(x: Any) -> Any:
    if np.ndim(x) or np.result_type(x).kind not in "iu":
        raise _wrong(f"the bounds of fori_loop must be integers, not {x!r}")
    return x if is_symbolic(x) else operator.index(x)


def _room(count: int, y: Any, scope: Scope | None) -> Any:
    if scope is None:
        return np.empty((count, *np.shape(y)), np.result_type(y))
    type, b = Form.of(traced(y)).type, scope.builder
    _check_lasting(type)
    return Traced(Buffer(Tensor(b, b.full(0, type.dtype, (count, *type.shape))), scope))


class _Branch:
    def __init__(self, function: Callable[..., Any], operands: Sequence[Any], like: "_Branch | None") -> None:
        with active().nested() as self.scope:
            result = without_effects(function, operands)(*operands)
            self.tree: trees.Tree = like.tree if like else flatten(result)[0]
            self.leaves = leaves_like(self.tree, result, "both branches must return the same structure")
            self.arrays = [traced(x) for x in self.leaves]
            self.values = [tensor(x) for x in self.arrays]
            for x in self.values:
                _check_lasting(x.value.type)

    def arm(self, forms: list[Form]) -> regions.Arm:
        return self.scope, [x.astype(form.type.dtype) for x, form in zip(self.values, forms, strict=True)]


def _merged(yes: _Branch, no: _Branch, made: list[Traced]) -> list[Any]:
    """A result may be an array from outside, or another result, depending on the branch."""
    results = [x if x is y else new for x, y, new in zip(yes.leaves, no.leaves, made, strict=True)]
    for branch in (yes, no):
        owners: dict[Buffer, Buffer] = {}
        for x, result, new in zip(branch.arrays, results, made, strict=True):
            if result is new and not x.is_scalar:
                other = owners.setdefault(
                    x.buffer, new.buffer if x.buffer.scope is branch.scope else x.buffer
                )
                if other is not new.buffer:
                    new.buffer.entangle(other)
    return results
