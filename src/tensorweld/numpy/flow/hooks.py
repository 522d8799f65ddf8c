"""What converted code calls in place of the instructions that would need the value of a traced number."""

import functools
import math
import operator
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.graph import Node
from tensorweld.numpy.array import Traced, scalar
from tensorweld.numpy.conversion import tensor
from tensorweld.numpy.errors import refuse
from tensorweld.numpy.flow.failures import fail_unless
from tensorweld.numpy.flow.forms import UNBOUND, Conflict, PartlyBound
from tensorweld.numpy.flow.iteration import Steps, is_counted
from tensorweld.numpy.flow.mixed import Mixed, kinds_of
from tensorweld.numpy.operators import call
from tensorweld.numpy.outer import outer_of
from tensorweld.numpy.sizes import decided
from tensorweld.numpy.trace import Buffer, active, running
from tensorweld.numpy.trees import original

DONE: Final = object()  # What an iterator gives when it has no more.


class Hook:
    """`hook[x]` calls the function."""

    __slots__ = ("__getitem__",)

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.__getitem__ = function


@dataclass(frozen=True, slots=True)
class Unchecked:
    """As a constant, it stands for a read of the variable that is allowed to find no value."""

    name: str


def truth(x: Any) -> Any:
    """`bool(x)`, which is a traced bool if only the program can tell."""
    if not issubclass(type(x), Traced) or not running() or not _is_traced(x):
        return bool(x)
    return x if x.is_weak and x.dtype == bool and type(x) is Traced else _python_bool(x)


def _python_bool(x: Traced) -> Traced:
    return scalar(tensor(x.held() if type(x) is Mixed else x, bool).reshape(()), is_weak=True)


def _is_traced(x: Traced) -> bool:
    """Outside all loops and branches, a test that a guard can repeat is made while tracing."""
    trace = active()
    if x.step or x.is_concrete or not decided(lambda: x.size == 1, False):
        return False
    if trace.is_nested:
        return True
    if (origins := trace.origins((x.held() if type(x) is Mixed else x).read().value)) is not None:
        return any(
            isinstance(each, Node) and isinstance(each.op, ops.Loop | ops.Composite) for each in origins
        )
    formula = x.formula
    return formula is None or decided(lambda: bool(formula()), None) is None


def _negated(x: Any) -> Any:
    answer = truth(x)
    return not answer if type(answer) is bool else scalar(~answer.read(), is_weak=True)


def identical(a: Any, b: Any) -> Any:
    """`a is b`, which has no hook of its own and would compare stand-ins."""
    if not (trace := running()):
        return original(a) is original(b)
    for x, other in (a, b), (b, a):
        if not issubclass(type(x), Traced) or not x.is_scalar or x is other:
            continue
        if type(other) in (bool, np.bool_, types.NoneType) and type(other) in kinds_of(x) and _is_traced(x):
            is_kind = x.is_kind(type(other)) if isinstance(x, Mixed) else tensor(True)
            return scalar(is_kind & (other is None or tensor(_python_bool(x)) == bool(other)), is_weak=True)
    if a is not b and type(a) is type(b) is Traced and _may_be_one(a.buffer, b.buffer):
        raise refuse(
            "whether these two arrays are the same one depends on the data", "keep a flag that says so"
        )
    return outer_of(trace).identical(a, b)


def _may_be_one(a: Buffer, b: Buffer) -> bool:
    return a is not b and b in a.aliases and (a.chosen is not None or b.chosen is not None)


def contains(x: Any, items: Any) -> Any:
    """`x in items` tests identity first, which is the only way that it finds a NaN."""
    is_number = issubclass(type(x), Traced) and x.is_scalar
    if issubclass(type(items), Traced) and items.ndim and running():
        return truth(call(np.any, items == x))
    if not is_number or not isinstance(items, tuple | list | set | frozenset | range):
        return x in items
    nans = [] if isinstance(items, range) else [y for y in items if type(y) is float and math.isnan(y)]
    if x.is_weak and any(identical(x, each) for each in nans):
        return True
    if not running() or not _is_traced(x):
        return x in items
    if isinstance(items, range):
        low, high = (items[0], items[-1])[:: 1 if items.step > 0 else -1] if items else (1, 0)
        return truth((x >= low) & (x <= high) & (x % abs(items.step) == low % abs(items.step)))
    answers = [truth(x == each) for each in items]
    return functools.reduce(operator.or_, answers) if answers else False


def _bound(x: Any, error: Callable[[], NameError]) -> Any:
    if x is UNBOUND:
        raise error()
    if type(x) is Conflict:
        x.refuse()
    if type(x) is not PartlyBound:
        return x
    active().locate()
    fail_unless(x.is_bound.read(), error())
    return x.value


def checking(name: str) -> Hook:
    problem = f"cannot access local variable '{name}' where it is not associated with a value"
    return Hook(functools.partial(_bound, error=functools.partial(UnboundLocalError, problem)))


_UNBOUND_CELL: Final = "cannot access a variable where it is not associated with a value"


def _contents(cell: types.CellType) -> Any:
    try:
        x = cell.cell_contents
    except ValueError:
        x = UNBOUND
    return _bound(x, functools.partial(UnboundLocalError, _UNBOUND_CELL))


def _special(name: str, manager: Any) -> Any:
    if not hasattr(type(manager), name):
        raise TypeError(f"{type(manager).__name__!r} object does not support the context manager protocol")
    return types.MethodType(getattr(type(manager), name), manager)


def _iterator(x: Any) -> Any:
    return Steps.of(x) if is_counted(x) else iter(x)


BOOL: Final = Hook(truth)
NOT: Final = Hook(_negated)
IS: Final = Hook(lambda pair: identical(*pair))
IS_NONE: Final = Hook(lambda x: identical(x, None) if type(x) is Mixed else x is None)
IN: Final = Hook(lambda pair: contains(*pair))
ITER: Final = Hook(_iterator)
NEXT: Final = Hook(lambda iterator: next(iterator, DONE))
FOLD: Final = Hook(lambda given: given[2](given[1], given[0]))
ENTER: Final = Hook(functools.partial(_special, "__enter__"))
EXIT: Final = Hook(functools.partial(_special, "__exit__"))
CELL: Final = Hook(lambda x: types.CellType() if x is UNBOUND else types.CellType(x))
CONTENTS: Final = Hook(_contents)
BOUND: Final = Hook(functools.partial(_bound, error=functools.partial(NameError, _UNBOUND_CELL)))
