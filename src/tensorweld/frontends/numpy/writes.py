"""Keeps the real objects outside a function in step with their stand-ins.

What the traced code assigns reaches them when it returns, and before it runs code that is not traced. What
that code changes is then read again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.numpy import trees
from tensorweld.frontends.numpy.array import Traced
from tensorweld.frontends.numpy.errors import refuse, users_line
from tensorweld.frontends.numpy.operators import Operators
from tensorweld.frontends.numpy.outer import Form, Outer, Source
from tensorweld.frontends.numpy.trace import active
from tensorweld.frontends.numpy.trees import ABSENT


def realised(x: Any, place: str) -> Any:
    """The real thing for a value that is about to outlive the trace."""
    outer = active().outer

    def leaf(each: Any) -> Any:
        if outer.place(each) is not None or not isinstance(each, Operators):
            return outer.real(each)
        if not (isinstance(each, Traced) and each.is_knowable):
            raise refuse(
                f"the function assigns an array to {place}, which lives outside it",
                "return the array, or keep it in an object, list or dict that is an argument",
            )
        if each.is_python_writable and each.is_concrete:
            return outer.escape(each)
        value = each.known("")
        return value.copy() if isinstance(value, np.ndarray) else value

    flattener = trees.Flattener(lambda each: isinstance(each, Operators) or outer.place(each) is not None)
    tree = flattener.flatten(x)
    made: dict[trees.Branch, Any] = {}
    result = trees.build(tree, [leaf(each) for each in flattener.leaves], outer.real, made)
    for branch, real in made.items():  # The traced code may go on changing what it has stored.
        if trees.is_mutable(branch.kind):
            source = outer.source(real, None, place.strip("`"), Form.PARTS)
            source.before, source.given = trees.items(real), trees.items(flattener.objects[branch])
            outer.track(source, flattener.objects[branch])
    return result


def write_back(is_last: bool = True) -> None:
    """Unless it is the last time, a holder of a traced array is passed over: that may yet be taken out."""
    trace = active()
    outer, found = trace.outer, []
    with outer.unheard():
        for source, writes in outer.writes().items():
            path = source.path if type(source.real) in (list, set) else source.path_of(next(iter(writes)))
            try:
                real = {key: x if x is ABSENT else realised(x, f"`{path}`") for key, x in writes.items()}
            except UnsupportedError:
                if is_last:
                    raise
                continue
            found.append((source, writes, real))
            trace.effect = trace.effect or (f"an assignment to `{path}`", trace.builder.where or users_line())
        for source, writes, real in found:
            _assign(outer, source, writes, real)


def _assign(outer: Outer, source: Source, writes: dict[Any, Any], real: dict[Any, Any]) -> None:
    """Only what was written is assigned, since another thread may have changed the rest."""
    assert source.ends is not None
    real = {outer.real(key): x for key, x in real.items()}
    if type(source.real) is list and min(writes) >= len(source.given):
        source.real.extend(real.values())
    elif source.form is Form.PARTS and list(now := source.ends.now()) != list(_merged(source.given, writes)):
        ordered = _merged(source.before, real)
        trees.refill(source.real, keys := tuple(map(outer.real, now)), [ordered[key] for key in keys])
    else:
        source.ends.assign(real)
    source.given, source.before = _merged(source.given, writes), _merged(source.before, real)
    if source.form is Form.PARTS:
        source.given = dict(source.ends.now())
    if outer.history is not None:
        outer.history.changing.add(source.path)


def _merged(parts: dict[Any, Any], writes: dict[Any, Any]) -> dict[Any, Any]:
    return {key: x for key, x in (parts | writes).items() if x is not ABSENT}


@contextmanager
def untraced_code(adapt: Callable[[Source, Any, Any], Any]) -> Iterator[None]:
    """Around a call that may read or change anything. `adapt` gives the stand-in for a new part."""
    trace = active()
    outer = trace.outer
    if trace.scope is not trace.top:  # A loop body may change nothing.
        yield
        return
    write_back(is_last=False)
    try:
        with outer.unlocked():
            yield
    finally:
        with outer.unheard():
            for source in list(outer.sources):
                if source.ends and not source.writes():
                    _read_again(outer, source, adapt)


def _read_again(outer: Outer, source: Source, adapt: Callable[[Source, Any, Any], Any]) -> None:
    assert source.ends is not None
    live, before = source.ends.live(), source.before
    keys = list(before if source.form is Form.NAMESPACE else {**before, **live})
    changed = [key for key in keys if live.get(key, ABSENT) is not before.get(key, ABSENT)]
    if not changed:
        return
    own = {outer.real(key): key for key in source.given}
    gone = {own[key]: ABSENT for key in changed if key not in live}
    for key in changed:
        if key in live:
            adapt(source, key, live[key])
        else:
            del source.before[key], source.given[own[key]]
    source.ends.show(gone | {key: x for key, x in source.given.items() if outer.real(key) in changed})
