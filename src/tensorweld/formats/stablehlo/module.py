"""A parsed program: its functions, and the arguments of the one that is run."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tensorweld.errors import Location, ParseError
from tensorweld.formats.source import Origin, Parameter
from tensorweld.formats.stablehlo import syntax
from tensorweld.formats.stablehlo.lexer import unquote
from tensorweld.formats.stablehlo.syntax import Operation

_STRING = r'"(?:[^"\\]|\\.)*+"'
LOC_PART = re.compile(rf"({_STRING})(?::([0-9]++))?|(#[\w$.-]++)")
_NAME_ATTRIBUTES = ("tf._user_specified_name", "jax.arg_info", "mhlo.name")

_WRAPPER = re.compile(r"^p?jit\([^/]*\)/")  # JAX starts every name with that of the traced function.


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    body: syntax.Region
    result_types: tuple[syntax.Type, ...]
    argument_attributes: tuple[syntax.Attributes, ...]
    is_public: bool
    where: Location


@dataclass(frozen=True, slots=True, eq=False, repr=False, weakref_slot=True)
class Module:
    """A program that JAX would hand to XLA has the version of `jaxlib`, and gets that XLA's answers.

    `platform` is the index that an export for several platforms is specialised to.
    """

    text: str
    functions: dict[str, Function]
    entry: Function
    parameters: tuple[Parameter, ...]
    attributes: syntax.Attributes
    locs: dict[str, str]
    meshes: dict[str, str]  # The text of each.
    jaxlib: tuple[int, ...] = ()
    platform: int = 0

    @property
    def is_static(self) -> bool:
        return all(None not in parameter.shape for parameter in self.parameters)

    @property
    def takes_platform(self) -> bool:
        return _takes_platform(self.entry)

    def origin(self, operation: Operation) -> str:
        """The file and line that the exporter made this op from, if it recorded them."""
        return exporter_line(operation.loc, self.locs)


def exporter_line(loc: str, locs: dict[str, str]) -> str:
    pending, seen = [loc], set()
    while pending:
        parts = LOC_PART.findall(pending.pop())
        if places := [f"{unquote(file)}:{line}" for file, line, _ in parts if line]:
            return places[0]
        aliases = [alias for _, _, alias in reversed(parts) if alias in locs and alias not in seen]
        seen.update(aliases)
        pending += [locs[alias] for alias in aliases]
    return ""


def build_module(source: syntax.ParsedFile, text: str, file: str) -> Module:
    operations, attributes = source.operations, {}
    while len(operations) == 1 and operations[0].name == "builtin.module" and operations[0].regions:
        operations, attributes = operations[0].regions[0].operations, operations[0].attributes
    functions = collect_functions(operations)
    entry = _entry(functions, file)
    parameters = _parameters(entry, functions.get("_wrapped_jax_export_main", entry), source.locs)
    meshes = {
        str(op.attributes.get("sym_name")): mesh.text
        for op in operations
        if op.name == "sdy.mesh" and isinstance(mesh := op.attributes.get("mesh"), syntax.Opaque)
    }
    return Module(text, functions, entry, parameters, attributes, source.locs, meshes)


def collect_functions(operations: list[Operation]) -> dict[str, Function]:
    """The functions that have bodies."""
    functions = {}
    for operation in operations:
        if operation.name not in ("func.func", "sdy.mesh"):
            raise ParseError(f"expected a function, found {operation.name}", where=operation.where)
        if operation.name == "func.func" and operation.regions:
            function = _function(operation)
            if function.name in functions:
                raise ParseError(f"@{function.name} is defined twice", where=operation.where)
            functions[function.name] = function
    return functions


def _function(operation: Operation) -> Function:
    attributes, body = operation.attributes, operation.regions[0]
    name, signature = attributes.get("sym_name"), attributes.get("function_type")
    if not isinstance(name, str) or not isinstance(signature, syntax.Signature):
        raise ParseError("a function needs a sym_name and a function_type", where=operation.where)
    listed = attributes.get("arg_attrs")
    given = [entry if isinstance(entry, dict) else {} for entry in listed] if isinstance(listed, list) else []
    given += [{}] * (len(body.arguments) - len(given))
    is_public = attributes.get("sym_visibility", "public") == "public"
    return Function(name, body, signature.results, tuple(given), is_public, operation.where)


def _entry(functions: dict[str, Function], file: str) -> Function:
    if "main" in functions:
        return functions["main"]
    candidates = [function for function in functions.values() if function.is_public] or [*functions.values()]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise ParseError("the program has no function", where=Location(file, 1, 1))
    problem = f"the program has {len(candidates)} functions, and none is called @main"
    raise ParseError(problem, where=candidates[0].where, fix="rename the function to run @main")


def _takes_platform(entry: Function) -> bool:
    first = entry.argument_attributes[0] if entry.body.arguments else {}
    return first.get("jax.global_constant") == "_platform_index"


def _parameters(entry: Function, wrapped: Function, locs: dict[str, str]) -> tuple[Parameter, ...]:
    """The tensors among the arguments, under distinct names.

    Where jax.export wraps a function to pass it sizes first, only the one inside has the names.
    """
    arguments = entry.body.arguments[_takes_platform(entry) :]
    source = wrapped if len(wrapped.body.arguments) >= len(arguments) else entry
    pairs = zip(source.body.arguments, source.argument_attributes, strict=False)
    names = [_given_name(argument, attributes, locs) for argument, attributes in pairs]
    parameters: dict[str, Parameter] = {}
    for argument, given in zip(arguments, names[len(names) - len(arguments) :], strict=True):
        tensors = [leaf for leaf in syntax.leaves(argument.type) if isinstance(leaf, syntax.Tensor)]
        for index, tensor in enumerate(tensors):
            name = f"{given}.{index}" if given and len(tensors) > 1 else given
            if not name or name in parameters:
                name = f"arg{len(parameters)}"
            while name in parameters:
                name += "_"
            parameters[name] = Parameter(name, tensor.dtype, tensor.shape)
    return tuple(parameters.values())


def _given_name(argument: syntax.Argument, attributes: syntax.Attributes, locs: dict[str, str]) -> str:
    for key in _NAME_ATTRIBUTES:
        if isinstance(name := attributes.get(key), str):
            return name
    match = LOC_PART.match(locs.get(argument.loc, argument.loc))
    return unquote(match[1]) if match and match[1] and not match[2] else ""


# What the text calls each op, so that a report can show it and a user can refer to it.


class TextOrigins:
    """Keeps little of the module, and reads the text of each `loc(...)` only when asked."""

    def __init__(self, module: Module) -> None:
        self._locs = module.locs
        self._operations: list[tuple[Location, str, str, str]] = []
        for function in module.functions.values():
            prefix = "" if function is module.entry else f"@{function.name}/"
            self._operations += [
                (each.where, prefix + each.results[0], each.name, each.loc)
                for each in walk(function.body)
                if each.results
            ]

    @functools.cached_property
    def by_location(self) -> Mapping[Location, Origin]:
        """A name is `%5` in the entry, `@f/%5` elsewhere, and `%5:12` with its line if regions reuse it."""
        counts = Counter(name for _, name, _, _ in self._operations)
        return {
            where: Origin(
                name if counts[name] == 1 else f"{name}:{where.line}",
                op.rpartition(".")[2],
                self._label(loc),
                exporter_line(loc, self._locs),
            )
            for where, name, op, loc in sorted(self._operations, key=lambda each: each[0].line)
        }

    def _label(self, loc: str) -> str:
        """The name of a named location. TensorFlow fuses two, of which the first is the op's type."""
        text = self._locs.get(loc, loc)
        parts = [text]
        if text.startswith("fused"):
            parts = [self._locs.get(part[0], part[0]) for part in LOC_PART.finditer(text)]
        matches = filter(None, map(LOC_PART.match, parts))
        names = (unquote(match[1]) for match in matches if match[1] and not match[2])
        return next((_WRAPPER.sub("", name) for name in names if not name.endswith(":")), "")


def walk(region: syntax.Region) -> Iterator[Operation]:
    """The ops that are written in it, at any depth."""
    pending = [region]
    while pending:
        for operation in pending.pop().operations:
            yield operation
            # The parser makes up a region for `reduce ... applies`, and puts it where the op is.
            pending += [
                inner
                for inner in operation.regions
                if all(each.where != operation.where for each in inner.operations[:1])
            ]
