"""Turns a model into a graph, for one set of argument types."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Final

from tensorweld.errors import LimitError, ParseError, ShapeError, TensorweldError, UnsupportedError
from tensorweld.frontends.limits import check_nesting, check_shape
from tensorweld.frontends.onnx.control import CONTROL
from tensorweld.frontends.onnx.dtypes import CODES, dtype_of
from tensorweld.frontends.onnx.model import Attribute, Body, Function, Model, Node, Opsets
from tensorweld.frontends.onnx.region import Facts, Region
from tensorweld.frontends.onnx.site import Item, Site
from tensorweld.frontends.onnx.support import HANDLERS, supported_schema
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array, TensorType
from tensorweld.library.tensor import Tensor

MAX_NODES: Final = 1_000_000  # With functions expanded and loops unrolled.


def import_model(model: Model, types: Sequence[TensorType], values: Mapping[int, Array]) -> Graph:
    """`values` are those of some arguments, by position. Raises ValuesNeeded to ask for more."""
    facts = Facts()
    region = Region(facts)
    arguments = [region.argument(position, type, values) for position, type in enumerate(types)]
    scope = _Scope(ChainMap(), model.main.opsets, {}, 0)
    results = _Importer(model).run(scope, model.main.body, region, arguments)
    tensors = [x.value for x in results if isinstance(x, Tensor)]
    if len(tensors) < len(results):
        raise UnsupportedError("an output is a sequence or an optional, but only tensors are supported")
    region.b.where = None
    return facts.checks.finish(region.b, region.status, tensors)


@dataclass(frozen=True, slots=True)
class _Scope:
    """What a body can refer to. `attributes` are those of the call of the function that it is in."""

    names: ChainMap[str, Item | None]
    opsets: Opsets
    attributes: Mapping[str, Attribute]
    depth: int

    def read(self, name: str, region: Region) -> Item | None:
        if not name:
            return None
        try:
            x = self.names[name]
        except KeyError:
            raise ParseError(f"nothing before this point gives the value {name!r}") from None
        return None if x is None else region.capture_item(x)


class _Importer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._count = 0

    def run(self, outer: _Scope, body: Body, region: Region, arguments: Sequence[Item | None]) -> list[Item]:
        """Adds the body's nodes to the region, and returns its results."""
        scope = self._enter(outer, body, region, arguments)
        results = [scope.read(name, region) for name in body.outputs]
        if any(x is None for x in results):
            raise ShapeError("an output of the graph has no value")
        return [x for x in results if x is not None]

    def _enter(self, outer: _Scope, body: Body, region: Region, arguments: Sequence[Item | None]) -> _Scope:
        if len(arguments) != len(body.inputs):
            raise ShapeError(f"the body takes {len(body.inputs)} inputs, but is given {len(arguments)}")
        check_nesting(outer.depth, region.b.where)
        self._spend(1)
        names = dict(zip(body.inputs, arguments, strict=True))
        names |= {name: Tensor(region.b, region.b.add(op)) for name, op in body.constants.items()}
        scope = replace(outer, names=outer.names.new_child(names), depth=outer.depth + 1)
        _check_declared(body, body.inputs, scope)
        caller = region.b.where
        for node in body.nodes:
            region.b.where = node.where or caller
            with _blaming(node, region):
                self._add(node, scope, region)
                _check_declared(body, node.outputs, scope)
        region.b.where = caller
        return scope

    def _spend(self, nodes: int) -> None:
        self._count += nodes
        if self._count > MAX_NODES:
            raise LimitError(f"the model expands to more than {MAX_NODES:,} nodes")

    def _add(self, node: Node, scope: _Scope, region: Region) -> None:
        self._spend(1)
        results = self._results(node, scope, region)
        if any(node.outputs[len(results) :]):
            raise ShapeError(f"the node has {len(node.outputs)} outputs, but {node.op} gives {len(results)}")
        for name, x in zip(node.outputs, results, strict=False):
            if isinstance(x, Tensor):
                check_shape(x.shape, x.dtype.itemsize)
            scope.names[name] = x

    def _results(self, node: Node, scope: _Scope, region: Region) -> Sequence[Item | None]:
        items = [scope.read(name, region) for name in node.inputs]
        passed = {name: scope.attributes[x] for name, x in node.references.items() if x in scope.attributes}
        attributes = {**node.attributes, **passed}
        if function := self._model.functions.get(node.key):
            return self._call(function, node, items, attributes, scope, region)
        schema = supported_schema(node, scope.opsets)
        schema.check(node, items, attributes)
        values = {name: attribute.value for name, attribute in attributes.items()}
        site = Site(region, node.op, scope.opsets[node.domain], items, node.outputs, values)
        if node.key in CONTROL:
            return CONTROL[node.key](site, region, partial(self.run, scope))
        if node.key in HANDLERS:
            results = HANDLERS[node.key](site)
            return results if isinstance(results, Sequence) else [results]
        inputs = tuple("" if x is None else name for name, x in zip(node.inputs, items, strict=True))
        function = schema.body(replace(node, inputs=inputs), items, attributes)
        return self._call(function, node, items, attributes, scope, region)

    def _call(
        self,
        function: Function,
        node: Node,
        items: Sequence[Item | None],
        attributes: Mapping[str, Attribute],
        caller: _Scope,
        region: Region,
    ) -> list[Item | None]:
        body = function.body
        opsets = {**caller.opsets, **function.opsets}
        outer = _Scope(ChainMap(), opsets, {**function.defaults, **attributes}, caller.depth)
        scope = self._enter(outer, body, region, [*items, *[None] * (len(body.inputs) - len(items))])
        return [
            scope.read(x, region) if used else None
            for x, used in zip(body.outputs, node.outputs, strict=False)
        ]


def _check_declared(body: Body, names: Sequence[str], scope: _Scope) -> None:
    """ONNX Runtime holds a graph to the element types that it declares, though not to the shapes."""
    for name in names:
        x, declared = scope.names.get(name), body.declared.get(name)
        if isinstance(x, Tensor) and declared and declared.code not in (0, CODES[x.dtype]):
            raise ShapeError(f"{name!r} is declared as {dtype_of(declared.code)}, but is {x.value.type}")


@contextmanager
def _blaming(node: Node, region: Region) -> Iterator[None]:
    where = region.b.where
    try:
        yield
    except TensorweldError as error:
        error.where = error.where or where
        raise
    except (ArithmeticError, IndexError, ValueError) as error:
        # Schemas say nothing of ranks, or of the lengths and ranges of attributes.
        raise ShapeError(f"the inputs and attributes do not fit {node.op} ({error})", where=where) from error
    except MemoryError:
        raise LimitError("there is not enough memory for the node's constants", where=where) from None
