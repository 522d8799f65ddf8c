"""Python's `sum`, `any`, `all`, `min` and `max`, as loops that can be compiled."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from tensorweld.numpy.conversion import is_symbolic
from tensorweld.numpy.flow.conversion import converted, folding
from tensorweld.numpy.flow.hooks import NOT, truth
from tensorweld.numpy.flow.iteration import is_counted
from tensorweld.numpy.trace import running


def _is_expression(x: Any) -> bool:
    """Whether it is a generator expression that has not begun."""
    if not inspect.isgenerator(x) or inspect.getgeneratorstate(x) != inspect.GEN_CREATED or not running():
        return False
    return folding(x.gi_code) is not None


def is_loop(x: Any) -> bool:
    return _is_expression(x) or (is_counted(x) and type(x) is not range)


@functools.cache
def _converted(function: Callable[..., Any]) -> Callable[..., Any]:
    return types.FunctionType(converted(function.__code__), function.__globals__)


def _each(items: Any, total: Any, step: Callable[..., Any]) -> Any:
    for item in items:
        total, is_done = step(total, item)
        if is_done:
            break
    return total


def _folded(items: Any, total: Any, step: Callable[[Any, Any], tuple[Any, Any]]) -> Any:
    if not _is_expression(items) or (code := folding(items.gi_code)) is None:
        return _converted(_each)(items, total, step)
    given, scope = dict(items.gi_frame.f_locals), items.gi_frame.f_globals
    closure = tuple(types.CellType(*([given[name]] if name in given else [])) for name in code.co_freevars)
    items.close()
    return types.FunctionType(code, scope, None, None, closure)(given[".0"], total, step)


def total(iterable: Any, /, start: Any = 0) -> Any:
    if not is_loop(iterable) or isinstance(start, str | bytes):
        return sum(iterable, start)
    return _folded(iterable, start, lambda so_far, x: (so_far + x, False))


def is_any(iterable: Any, /) -> Any:
    if not is_loop(iterable) and not is_symbolic(iterable):
        return any(iterable)
    return _folded(iterable, False, lambda _, x: (truth(x),) * 2)


def are_all(iterable: Any, /) -> Any:
    if not is_loop(iterable) and not is_symbolic(iterable):
        return all(iterable)
    return _folded(iterable, True, lambda _, x: (truth(x), NOT[x]))


def _better(best: Any, x: Any, choose: Callable[..., Any]) -> tuple[Any, bool]:
    return x if best is None else choose(best, x), False


def _found(best: Any) -> Any:
    if best is None:
        raise ValueError("min() or max() of an empty iterable")
    return best


def extreme(choose: Callable[[Any, Any], Any], iterable: Any) -> Any:
    return _converted(_found)(_folded(iterable, None, functools.partial(_converted(_better), choose=choose)))


def _best(items: Any, key: Callable[[Any], Any], is_least: bool) -> Any:
    best = score = None
    for item in items:
        own = key(item)
        if score is None or (own < score if is_least else own > score):
            best, score = item, own
    return best


def extreme_by(is_least: bool, iterable: Any, key: Callable[[Any], Any]) -> Any:
    return _converted(_found)(_converted(_best)(iterable, key, is_least))
