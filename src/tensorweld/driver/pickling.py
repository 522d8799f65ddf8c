"""What programs and compiled functions are pickled as. Code is compiled again, or found on disk."""

import functools
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

from tensorweld.errors import Location
from tensorweld.frontends.origins import Origin, Origins
from tensorweld.frontends.source import GraphSource, Source
from tensorweld.ir.graph import Graph

_NAMED: Final = "_tensorweld_function"


@dataclass(frozen=True, slots=True)
class _KnownOrigins:
    by_location: Mapping[Location, Origin]


def graph_source(
    graph: Graph, names: Sequence[str], origins: Origins, result_names: tuple[str, ...] = ()
) -> Source:
    """A program with fixed shapes, free of the front end that read it."""
    source = GraphSource(graph, names, _KnownOrigins(dict(origins.by_location)))
    source.result_names = result_names
    return source


def reduce_wrapper(wrapper: Any, wrap: Callable[..., Any], *options: Any) -> tuple[Any, ...]:
    """For `__reduce__`, where `wrap(wrapper.__wrapped__, *options)` makes the wrapper."""
    function = wrapper.__wrapped__
    is_decorated = isinstance(function, types.FunctionType) and _by_name(function) is wrapper
    return _rewrap, (wrap, getattr(wrapper, _NAMED) if is_decorated else function, *options)


class Picklable:
    """A decorator takes over its function's name, by which `pickle` must find the function.

    So a copy gets a name under the wrapper's. cloudpickle still sends whole what cannot be imported.
    """

    __slots__ = ()
    __wrapped__: Callable[..., Any]

    @functools.cached_property
    def _tensorweld_function(self) -> types.FunctionType:
        f: Any = self.__wrapped__
        made = types.FunctionType(f.__code__, f.__globals__, f.__name__, f.__defaults__, f.__closure__)
        made.__kwdefaults__, made.__dict__, made.__module__ = f.__kwdefaults__, f.__dict__, f.__module__
        made.__qualname__ = f"{f.__qualname__}.{_NAMED}"
        return made


def _by_name(function: Any) -> Any:
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.removesuffix(f".{_NAMED}").split("."):
        found = getattr(found, name, None)
    return found


def _rewrap(wrap: Callable[..., Any], function: Any, *options: Any) -> Any:
    """A worker that can import the wrapper uses that one, and so compiles once for all its tasks."""
    if (
        isinstance(function, types.FunctionType)
        and getattr(own := _by_name(function), _NAMED, None) is function
    ):
        return own
    return wrap(function, *options)
