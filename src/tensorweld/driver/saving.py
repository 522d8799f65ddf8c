"""Programs outside the process: what `Program.save` writes, and what they are pickled as.

A pickle holds no code: the other process compiles it again, or finds it on disk.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import numpy as np

from tensorweld.driver.dispatch import argument_types
from tensorweld.errors import ArgumentError, Location, listed, unknown_input
from tensorweld.formats.limits import check_shape
from tensorweld.formats.source import GraphSource, Origin, Source
from tensorweld.ir.types import Shape, TensorType
from tensorweld.runtime.os.files import as_path, replacing, writing

_OTHER_FORMATS = (".onnx", ".mlir", ".mlirbc")
_SHAPES = "pass a list of dicts from input names to shapes, as in [{'x': (1, 16)}, {'x': (1, 128)}]"
_NAMED: Final = "_tensorweld_function"


def save(source: Source, path: object, shapes: object = None, stays_open: bool = False) -> None:
    """With `shapes`, an open program is saved for only those, unless it `stays_open`."""
    from tensorweld.formats.saved.program import write_program  # It imports the parser.
    from tensorweld.formats.saved.symbolic import Symbolic, import_symbolic

    destination = check_path(path)
    signatures = source.usual_types if shapes is None else check_shapes(source, shapes)
    symbolic: list[Symbolic] = []
    if (shapes is None or stays_open) and not source.is_static and not source.has_open_text:
        for example in signatures or source.example_types():
            if not any(x.serves(example) for x in symbolic) and (found := import_symbolic(source, example)):
                symbolic.append(found)
    with writing(destination), replacing(destination) as file:
        write_program(file, source, signatures, symbolic)


def check_path(path: object) -> Path:
    destination = as_path("the file to save", path)
    if (suffix := destination.suffix.lower()) in _OTHER_FORMATS:
        raise ArgumentError(
            f"a program is saved in tensorweld's own format, so it should not be named {suffix}",
            fix="end the name with .tw; for StableHLO text, write str(program) to a file",
        )
    return destination


def check_shapes(source: Source, shapes: object) -> tuple[tuple[TensorType, ...], ...]:
    entries = [shapes] if isinstance(shapes, Mapping) else [*shapes] if isinstance(shapes, Iterable) else []
    if not entries or not all(isinstance(entry, Mapping) for entry in entries):
        raise ArgumentError(f"shapes cannot be {shapes!r}", fix=_SHAPES)
    return tuple(dict.fromkeys(_signature(source, entry) for entry in entries))


def _signature(source: Source, shapes: Mapping[object, object]) -> tuple[TensorType, ...]:
    for name in shapes:
        if name not in source.names:
            raise unknown_input(str(name), source.names)
    is_open = (x for x in source.parameters if None in x.shape or not x.has_rank)
    if missing := [x.name for x in is_open if x.name not in shapes]:
        raise ArgumentError(f"no shape is given for {listed(missing)}", fix=f"it takes {source.signature}")
    return tuple(argument_types(source, [_shape(shapes.get(x.name, x.shape)) for x in source.parameters]))


def _shape(sizes: object) -> Shape:
    if not isinstance(sizes, tuple | list) or not all(
        isinstance(x, int | np.integer) and x >= 0 for x in sizes
    ):
        raise ArgumentError(f"{sizes!r} is not a shape", fix=_SHAPES)
    check_shape(shape := tuple(map(int, sizes)), 1)
    return shape


@dataclass(frozen=True, slots=True)
class _KnownOrigins:
    by_location: Mapping[Location, Origin]


def picklable(source: Source) -> Source:
    """A program with fixed shapes is freed of the front end that read it."""
    if not source.is_static:
        return source
    plain = GraphSource(source.graph(), source.names, _KnownOrigins(dict(source.origins.by_location)))
    plain.result_names = source.result_names
    return plain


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
