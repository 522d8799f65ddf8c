"""Settles the shapes that a program is built for, and imports it for each set of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorweld.aot.interface import check_labels
from tensorweld.driver.dispatch import argument_types, bind_names
from tensorweld.errors import ArgumentError, UnsupportedError, unknown_input
from tensorweld.formats.limits import check_shape
from tensorweld.formats.source import Parameter, Source
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.runtime.arguments import check_arguments


@dataclass(frozen=True, slots=True)
class ShapeSet:
    label: str
    graph: Graph
    inputs: Sequence[Array] | None  # The user's, if they have these shapes.


def shape_sets(source: Source, shapes: object, inputs: object) -> list[ShapeSet]:
    """`shapes` maps inputs to shapes, or labels to such mappings. `inputs` supply those that are left out."""
    arrays = None if inputs is None else _arrays(source, inputs)
    known = {} if arrays is None else {n: x.shape for n, x in zip(source.names, arrays, strict=True)}
    types = {label: _types(source, known | given, label) for label, given in _labelled(shapes).items()}
    given_types = None if arrays is None else list(map(TensorType.of, arrays))
    if arrays is not None and given_types not in types.values():
        raise ArgumentError(f"the inputs are {given_types}, but the program is not built for those shapes")
    return [
        ShapeSet(label, _graph(source, each), arrays if each == given_types else None)
        for label, each in types.items()
    ]


def _labelled(shapes: object) -> dict[str, dict[str, Any]]:
    if shapes is None:
        return {"": {}}
    nested = {isinstance(x, Mapping) for x in shapes.values()} if isinstance(shapes, Mapping) else None
    if not isinstance(shapes, Mapping) or nested == {True, False}:
        raise ArgumentError(
            f"shapes must map inputs to shapes, or labels to such mappings, but is {shapes!r}",
            fix='write {"x": (1, 128)}, or {"one": {"x": (1, 128)}, "many": {"x": (32, 128)}}',
        )
    if nested != {True}:
        return {"": dict(shapes)}
    check_labels(list(shapes))
    return {label: dict(each) for label, each in shapes.items()}


def _arrays(source: Source, inputs: object) -> list[Array]:
    if isinstance(inputs, Mapping):
        inputs = bind_names(source.names, (), inputs)
    if not isinstance(inputs, list | tuple) or not all(hasattr(x, "shape") for x in inputs):
        raise ArgumentError("inputs must be a list of arrays, or map the inputs' names to arrays")
    return check_arguments(argument_types(source, [tuple(x.shape) for x in inputs]), inputs)


def _types(source: Source, given: Mapping[str, object], label: str) -> list[TensorType]:
    for name in given:
        if name not in source.names:
            raise unknown_input(str(name), source.names)
    return argument_types(source, [_shape(x, given.get(x.name), label) for x in source.parameters])


def _shape(parameter: Parameter, given: object, label: str) -> Shape:
    if given is None:
        shape = tuple(1 if size is None else size for size in parameter.shape)
        if shape == parameter.shape and parameter.has_rank:
            return shape
        example = ("x".join(map(str, shape)) or "1x128") + (f"@{label}" if label else "")
        raise ArgumentError(
            f"the input {parameter.name!r} has open dimensions: {parameter.declared_type}",
            fix=f"give its shape, as in --shape {parameter.name}={example}, or in `shapes` from Python",
        )
    if not isinstance(given, list | tuple) or not all(map(_is_size, given)):
        raise ArgumentError(f"the shape of {parameter.name!r} must be a tuple of sizes, but is {given!r}")
    check_shape(tuple(map(int, given)), parameter.dtype.itemsize)
    return tuple(map(int, given))


def _is_size(size: object) -> bool:
    return isinstance(size, int | np.integer) and not isinstance(size, bool) and int(size) >= 0


def _graph(source: Source, types: Sequence[TensorType]) -> Graph:
    try:
        return source.graph(types)
    except UnsupportedError as error:
        if "depends on the value" in error.problem and not error.fix:
            error.fix = "a build fixes every shape, so export the model with that input as a constant"
        raise
