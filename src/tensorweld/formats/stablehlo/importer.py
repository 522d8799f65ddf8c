"""Turns a module into a graph for given argument types, one op at a time through the table of handlers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tensorweld import errors
from tensorweld.errors import Location, ShapeError, UnsupportedError
from tensorweld.formats import limits
from tensorweld.formats.formulas import Element
from tensorweld.formats.importing import Constants
from tensorweld.formats.source import Parameter
from tensorweld.formats.stablehlo import (
    callbacks,
    collectives,
    composites,
    control,
    elementwise,
    movement,
    quantized,
    reductions,
    sharding,
    syntax,
)
from tensorweld.formats.stablehlo.context import Handler, Handlers, ImportContext, Item, flatten, regroup
from tensorweld.formats.stablehlo.formulas import ExportedFormulas
from tensorweld.formats.stablehlo.module import Function, Module
from tensorweld.formats.stablehlo.quantized import with_quantized
from tensorweld.formats.stablehlo.syntax import Operation, Region, Tensor, Tuple, Type
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder, OpenRegion
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.patterns import splat
from tensorweld.ir.types import Array, Axes, DType, TensorType
from tensorweld.library import tensor
from tensorweld.passes.seeds import share_seed
from tensorweld.passes.xla import DEPARTING, as_xla_runs_it

RETURNS = frozenset({"func.return", "stablehlo.return", "mhlo.return", "sdy.return"})
OPS: Handlers = {
    **composites.OPS,
    **elementwise.CHLO_OPS,
    **elementwise.OPS,
    **reductions.OPS,
    **control.OPS,
    **collectives.OPS,
    **sharding.OPS,
    **movement.OPS,
    **quantized.OPS,
}
CUSTOM_CALLS: Handlers = {**control.CUSTOM_CALLS, **composites.CUSTOM_CALLS, **callbacks.CUSTOM_CALLS}

_LINES_SHOWN = 8


def import_module(module: Module, types: Sequence[TensorType] | None = None) -> Graph:
    """The graph of the entry function. `types` are the actual arguments', needed if any size is open."""
    types = _argument_types(module.parameters, types)
    try:
        return _imported(_Import(module, has_symbols=not all(type.is_static for type in types)), types)
    except _FirstSymbolError:
        return _imported(_Import(module, has_symbols=True), types)


def import_static(module: Module) -> Graph | None:
    """The one graph of a module that has no open dimension, and no size that the data decides."""
    try:
        return (
            _imported(_Import(module, False), _argument_types(module.parameters, None))
            if module.is_static
            else None
        )
    except _FirstSymbolError:
        return None


class _FirstSymbolError(Exception):
    """The data decides a size, in an import that began with no symbol."""


def _imported(shared: "_Import", types: Sequence[TensorType]) -> Graph:
    module, entry = shared.module, shared.module.entry
    scope = _Scope(shared, Builder(entry.where), depth=0)
    values = iter([scope.b.parameter(type) for type in types])
    declared = entry.body.arguments[module.takes_platform :]
    arguments = [_grouped(argument.type, values) for argument in declared]
    if module.takes_platform:
        type = entry.body.arguments[0].type
        arguments.insert(
            0, scope.b.full(module.platform, type.dtype if isinstance(type, Tensor) else DType.I32)
        )
    graph = share_seed(scope.b.finish(flatten(scope.run_function(entry, arguments))))
    return as_xla_runs_it(graph, module.jaxlib, shared.departing) if module.jaxlib else graph


def _argument_types(parameters: Sequence[Parameter], types: Sequence[TensorType] | None) -> list[TensorType]:
    if types is None:
        return [_static_type(parameter) for parameter in parameters]
    if len(types) != len(parameters):
        raise errors.ArgumentError(f"the program takes {len(parameters)} arguments, but got {len(types)}")
    for parameter, type in zip(parameters, types, strict=True):
        declared = Tensor(parameter.dtype, parameter.shape)
        if not _fits(Value(type), declared):
            raise errors.ArgumentError(f"the argument {parameter.name} must be a {declared}, but is {type}")
    return list(types)


def _static_type(parameter: Parameter) -> TensorType:
    shape = tuple(size for size in parameter.shape if size is not None)
    if shape != parameter.shape:
        raise errors.ArgumentError(
            f"the argument {parameter.name} has open dimensions: {Tensor(parameter.dtype, parameter.shape)}",
            fix="give the shape of each argument",
        )
    return TensorType(parameter.dtype, shape)


def _grouped(type: Type, values: Iterator[Value]) -> Item:
    return (
        tuple(_grouped(part, values) for part in type.elements) if isinstance(type, Tuple) else next(values)
    )


@dataclass(frozen=True, slots=True)
class _Instance:
    """A function imported for some argument types, and for the values of those its shapes depend on."""

    block: OpenRegion
    results: list[Item]
    assumed: dict[int, bytes | None]
    operations: int
    depth: int


@dataclass(slots=True)
class _Import:
    """What all the scopes of one import share.

    If it `has_symbols`, calls are inlined, so that a formula or a size from the data can leave a function.
    """

    module: Module
    has_symbols: bool
    constants: Constants = field(default_factory=Constants)
    formulas: ExportedFormulas = field(init=False)
    instances: dict[tuple[str, tuple[TensorType, ...]], list[_Instance]] = field(default_factory=dict)
    local_sizes: dict[tuple[Element, Builder], int] = field(default_factory=dict)
    active: list[str] = field(default_factory=list)
    departing: set[Location] = field(default_factory=set)
    operations: int = 0
    deepest: int = 0

    def __post_init__(self) -> None:
        self.formulas = ExportedFormulas(self.constants)

    def count(self, operations: int, depth: int, where: Location | None) -> None:
        self.operations += operations
        self.deepest = max(self.deepest, depth)
        limits.check_nesting(depth, where)
        if self.operations > limits.MAX_OPERATIONS:
            problem = f"with its calls expanded, the program has over {limits.MAX_OPERATIONS:,} ops"
            raise errors.LimitError(problem, where=where)

    def bits(self, value: Value) -> bytes | None:
        array = self.constants.evaluate(value)
        return None if array is None else array.tobytes()


class _Scope:
    """Imports one region. `context.Scope` documents the methods that handlers use."""

    def __init__(self, shared: _Import, b: Builder, depth: int, is_nested: bool = False) -> None:
        self.b = b
        self._is_nested = is_nested  # In a loop or a branch.
        self.module = shared.module
        self.has_symbols = shared.has_symbols
        self._shared = shared
        self._depth = depth
        self._items: dict[str, Item] = {}
        self._types: dict[str, Type] = {}  # As declared, for an item does not say how it is quantized.

    def run_function(self, function: Function, arguments: Sequence[Item]) -> list[Item]:
        active = self._shared.active
        if function.name in active:
            cycle = " -> ".join(
                f"@{name}" for name in [*active[active.index(function.name) :], function.name]
            )
            raise UnsupportedError(f"the program is recursive: {cycle}", fix="write it as a while loop")
        active.append(function.name)
        results = self._run(function.body, arguments)
        active.pop()
        _check(
            f"@{function.name} returns", results, function.result_types, function.body.operations[-1].where
        )
        return results

    def _run(self, region: Region, arguments: Sequence[Item]) -> list[Item]:
        self._shared.count(len(region.operations), self._depth, self.b.where)
        _check(
            "the region is given", arguments, [argument.type for argument in region.arguments], self.b.where
        )
        self._items.update(zip((argument.name for argument in region.arguments), arguments, strict=True))
        self._types.update((argument.name, argument.type) for argument in region.arguments)
        if not region.operations or region.operations[-1].name not in RETURNS:
            where = region.operations[-1].where if region.operations else self.b.where
            raise ShapeError("a region must end with a return", where=where)
        outer = self.b.where
        for operation in region.operations[:-1]:
            try:
                self._add(operation)
            except errors.TensorweldError as error:
                error.where = error.where or operation.where
                raise
            except MemoryError:
                raise errors.LimitError(
                    "there is not enough memory for this op's tables", where=operation.where
                ) from None
        self.b.where = outer
        return self._operands(region.operations[-1])

    def _operands(self, operation: Operation) -> list[Item]:
        items = [self._items[name] for name in operation.operands]
        if operation.operand_types:
            _check(f"{operation.name} is given", items, operation.operand_types, operation.where)
            for name, declared in zip(operation.operands, operation.operand_types, strict=True):
                if syntax.quantization(self._types[name]) != syntax.quantization(declared):
                    problem = f"{name} is a {self._types[name]}, but the text declares {declared}"
                    raise ShapeError(problem, where=operation.where)
        return items

    def _add(self, operation: Operation) -> None:
        handler = find_handler(operation)
        self.b.where = operation.where
        if self.module.jaxlib and operation.name in DEPARTING:
            self._shared.departing.add(operation.where)
        items, declared = self._operands(operation), operation.result_types
        types = [self._types[name] for name in operation.operands]
        if any(map(syntax.quantization, (*types, *declared))):
            handler = partial(with_quantized, handler, types)
        made = handler(
            ImportContext(
                operation.attributes, operation.name, self, self.b, items, operation.regions, declared
            )
        )
        results: Sequence[Item] = [made] if isinstance(made, Value) else made
        if len(declared) == 1 and isinstance(declared[0], Tuple) and len(results) > 1:
            results = [tuple(results)]  # Custom calls converted from HLO return one tuple.
        _check(f"{operation.name} gives", results, declared, operation.where)
        self._items.update(zip(operation.results, results, strict=False))
        self._types.update(zip(operation.results, declared, strict=False))

    def constant(self, value: Value) -> Array | None:
        return self._shared.constants.evaluate(value)

    def formulas(self, value: Value) -> tuple[int, ...] | None:
        elements = self._elements(value)
        known = tuple(x for x in elements if not isinstance(x, Element))
        return known if len(known) == len(elements) else None

    def sizes(self, value: Value, high: int | None = None) -> tuple[int, ...]:
        elements = enumerate(self._elements(value))
        return tuple(
            self._from_data(x, value, at, high) if isinstance(x, Element) else x for at, x in elements
        )

    def _elements(self, value: Value) -> list[int | Element]:
        if (array := self.constant(value)) is not None:
            return list(map(int, array.flat))
        if not self.has_symbols:
            raise _FirstSymbolError
        return self._shared.formulas.integers(value)

    def _from_data(self, element: Element, value: Value, at: int, high: int | None) -> int:
        """The symbol for an element of `value`."""
        b, local = self.b, self._shared.local_sizes
        count = tensor.Tensor(b, b.reshape(value, (value.type.size,))).at(0, at).astype(DType.I64)
        if not self._is_nested:
            return self._shared.formulas.define(b, element, count.value, high)
        if (element, b) not in local:
            local[element, b] = _local_size(count, high)
        return local[element, b]

    def keep(self, result: Value, source: Value) -> None:
        self._shared.constants.bind(result, source)

    def captured(self, regions: Sequence[Region]) -> list[Value]:
        values = flatten([self._items[name] for region in regions for name in region.captures])
        return [value for value in dict.fromkeys(values) if splat(value) is None]

    def block(
        self, region: Region, arguments: Sequence[Item], captured: Sequence[Value] = (), kept: Axes = ()
    ) -> tuple[OpenRegion, list[Item]]:
        inner = _Scope(self._shared, self.b.nested(), self._depth + 1, is_nested=True)
        parameters = regroup(arguments, [inner.b.parameter(value.type) for value in flatten(arguments)])
        for at in (at for at in kept if at < len(arguments)):
            for parameter, source in zip(flatten([parameters[at]]), flatten([arguments[at]]), strict=True):
                self.keep(parameter, source)
        copies = dict(zip(captured, inner._bound(captured), strict=True))
        for name in region.captures:
            values = flatten([self._items[name]])
            copies |= {value: inner._copy(value) for value in values if value not in copies}
            inner._items[name] = regroup([self._items[name]], [copies[value] for value in values])[0]
            inner._types[name] = self._types[name]
        results = inner._run(region, parameters)
        return inner.b.block(flatten(results)), results

    def _bound(self, sources: Sequence[Value]) -> list[Value]:
        """New parameters that always hold these values from outside."""
        parameters = [self.b.parameter(source.type) for source in sources]
        for parameter, source in zip(parameters, sources, strict=True):
            self._shared.constants.bind(parameter, source)
        return parameters

    def _copy(self, outer: Value) -> Value:
        if (scalar := splat(outer)) is not None:
            return self.b.full(scalar, outer.dtype, outer.shape)
        array = self.constant(outer)
        if array is None:
            raise UnsupportedError(
                "the region of this op uses a value from outside it that is not a constant",
                fix="pass the value as one more operand of the op",
            )
        return self.b.constant(np.array(array))

    def inline(self, region: Region, arguments: Sequence[Item]) -> list[Item]:
        self._depth += 1
        results = self._run(region, arguments)
        self._depth -= 1
        return results

    def call(self, name: str, arguments: Sequence[Item]) -> list[Item]:
        function = self.module.functions.get(name)
        if function is None:
            raise ShapeError(f"the function @{name} is not defined")
        _check(f"@{name} is given", arguments, [argument.type for argument in function.body.arguments], None)
        if self.has_symbols:
            return _Scope(self._shared, self.b, self._depth + 1, self._is_nested).run_function(
                function, arguments
            )
        values = flatten(arguments)
        instances = self._shared.instances.setdefault((name, tuple(value.type for value in values)), [])
        for instance in instances:
            if all(self._shared.bits(values[index]) == bits for index, bits in instance.assumed.items()):
                self._shared.count(instance.operations, self._depth + instance.depth, None)
                break
        else:
            instance = self._instantiate(function, arguments)
            instances.append(instance)
        if instance.block.tokens:
            return regroup(instance.results, self.b.run(instance.block, values))
        return regroup(instance.results, self.b.node(ops.Call(name), values, [instance.block.graph]))

    def _instantiate(self, function: Function, arguments: Sequence[Item]) -> _Instance:
        shared = self._shared
        operations, deepest, shared.deepest = shared.operations, shared.deepest, 0
        inner = _Scope(shared, self.b.nested(), self._depth + 1, self._is_nested)
        inner.b.where = function.where
        parameters = inner._bound(flatten(arguments))
        results = inner.run_function(function, regroup(arguments, parameters))
        asked = [index for index, value in enumerate(parameters) if shared.constants.was_asked(value)]
        assumed = {index: shared.bits(parameters[index]) for index in asked}
        depth, shared.deepest = shared.deepest - self._depth, max(deepest, shared.deepest)
        return _Instance(
            inner.b.block(flatten(results)), results, assumed, shared.operations - operations, depth
        )


def _local_size(count: tensor.Tensor, high: int | None) -> int:
    if high is None:
        raise UnsupportedError(
            "a size in this loop or branch depends on the data, and has no bound",
            fix="give the result a fixed size, for example by padding it and passing a mask",
        )
    b, within = count.b, tensor.minimum(tensor.maximum(count, 0), high)
    problem = "the data gives a size that is negative, or is past its bound"
    b.require((within == count).value, ops.Failure(ops.Fault.VALUE, problem, b.where))
    return b.define_size(within.value, high, is_local=True)


def _check(subject: str, items: Sequence[Item], declared: Sequence[Type], where: Location | None) -> None:
    if len(items) != len(declared) or not all(map(_fits, items, declared)):
        actual, expected = (
            ", ".join(map(str, types)) or "nothing" for types in (map(_type, items), declared)
        )
        raise ShapeError(f"{subject} {actual}, but the text declares {expected}", where=where)


def _fits(item: Item, declared: Type) -> bool:
    if not isinstance(item, Value):
        parts = declared.elements if isinstance(declared, Tuple) else None
        return parts is not None and len(item) == len(parts) and all(map(_fits, item, parts))
    if not isinstance(declared, Tensor) or item.dtype is not declared.dtype:
        return False
    if item.shape == declared.shape:
        return True
    limits.check_shape(item.shape, item.dtype.itemsize)  # The parser saw only the sizes that are written.
    pairs = zip(item.shape, declared.shape, strict=False)
    return item.rank == len(declared.shape) and all(want in (None, size) for size, want in pairs)


def _type(item: Item) -> Type:
    return Tensor(item.dtype, item.shape) if isinstance(item, Value) else Tuple(tuple(map(_type, item)))


# Finding the handler of an op, and the report of all that a program lacks.


def _lookup(operation: Operation) -> Handler | None:
    name = _standard_name(operation)
    if name == "stablehlo.custom_call":
        handler = CUSTOM_CALLS.get(_text(operation, "call_target_name"))
        return handler and partial(control.with_result_shapes, handler)
    if name == "stablehlo.composite" and _text(operation, "name") in elementwise.CHLO_OPS:
        return _chlo_composite
    if name == "stablehlo.composite" and _text(operation, "name") == "tensorweld.check":
        return control.check
    if name == "stablehlo.composite" and _text(operation, "name") in composites.OWN:
        return composites.OWN[_text(operation, "name")]
    return OPS.get(name)


def _standard_name(operation: Operation) -> str:
    """The mhlo dialect is StableHLO under an older name, with a few more ops."""
    name = operation.name
    return f"stable{name[1:]}" if name.startswith("mhlo.") and name not in OPS else name


def _text(operation: Operation, attribute: str) -> str:
    value = operation.attributes.get(attribute)
    return value if isinstance(value, str) else ""


def _chlo_composite(ctx: ImportContext) -> Value | Sequence[Item]:
    """The op itself is faster than its decomposition, and at least as accurate."""
    name = ctx.text("name")
    wrapped = (
        ctx.fields("composite_attributes").attributes if "composite_attributes" in ctx.attributes else {}
    )
    return elementwise.CHLO_OPS[name](replace(ctx, name=name, attributes=wrapped))


def find_handler(operation: Operation) -> Handler:
    if handler := _lookup(operation):
        return handler
    if operation.name in RETURNS:
        raise ShapeError("a return must be the last op of its region")
    raise UnsupportedError(f"{_title(operation)} is not supported")


def _title(operation: Operation) -> str:
    target = _text(operation, "call_target_name")
    return f"{operation.name} @{target}" if target else operation.name


def check_supported(module: Module) -> None:
    """Reports every op and type that cannot be imported, in one error."""
    places: dict[str, list[tuple[Location, str]]] = {}
    for title, where, origin in _unsupported(module):
        places.setdefault(title, []).append((where, origin))
    if not places:
        return
    for uses in places.values():
        uses.sort(key=lambda use: use[0].line)
    ordered = sorted(places.items(), key=lambda entry: entry[1][0][0].line)
    lines = "".join(f"\n  {title}: {_lines(uses)}" for title, uses in ordered)
    raise UnsupportedError(
        f"the program uses what tensorweld does not support:{lines}", where=ordered[0][1][0][0]
    )


def _lines(uses: list[tuple[Location, str]]) -> str:
    shown = list(
        {f"{where.line} (from {origin})" if origin else str(where.line): None for where, origin in uses}
    )
    more = f" and {len(shown) - _LINES_SHOWN} more" if len(shown) > _LINES_SHOWN else ""
    return f"line{'s' * (len(shown) > 1)} {', '.join(shown[:_LINES_SHOWN])}{more}"


def _unsupported(module: Module) -> Iterator[tuple[str, Location, str]]:
    for argument in module.entry.body.arguments:
        yield from ((title, module.entry.where, "") for title in _opaque(argument.type))
    for operation, calls in _reachable(module):
        if operation.name not in RETURNS and _lookup(operation) is None:
            titles = [_title(operation)]
        else:
            titles = [title for type in operation.result_types for title in _opaque(type)]
        for title in titles:
            # JAX gives no line to the ops of its own library's functions, only to the calls of them.
            yield title, operation.where, next(filter(None, map(module.origin, (operation, *calls))), "")


def _opaque(type: Type) -> list[str]:
    return [f"the type {leaf.text[:80]}" for leaf in syntax.leaves(type) if isinstance(leaf, syntax.Opaque)]


def _reachable(module: Module) -> Iterator[tuple[Operation, tuple[Operation, ...]]]:
    """The ops that the entry function may run, each with the nearest few calls that lead to it."""
    pending: list[tuple[Region, tuple[Operation, ...]]] = [(module.entry.body, ())]
    seen = {module.entry.name}
    while pending:
        region, calls = pending.pop()
        for operation in region.operations:
            yield operation, calls
            # An export for several platforms has branches for other machines, which are never imported.
            if not (module.takes_platform and operation.name == "stablehlo.case"):
                pending += [(inner, calls) for inner in operation.regions]
            callee = _text(operation, "callee") or _text(operation, "decomposition")
            if callee in module.functions and callee not in seen:
                seen.add(callee)
                pending.append((module.functions[callee].body, (operation, *calls[:7])))
