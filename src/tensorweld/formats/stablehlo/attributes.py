"""Parses types and attributes."""

import re
from collections.abc import Callable

import numpy as np

from tensorweld.errors import LimitError, ParseError, TensorweldError, UnsupportedError
from tensorweld.formats.limits import check_shape
from tensorweld.formats.stablehlo import literals, syntax
from tensorweld.formats.stablehlo.lexer import Lexer
from tensorweld.formats.stablehlo.syntax import Attribute, Attributes, Dense, Opaque, Type
from tensorweld.ir.types import Array, Kind, TensorType

_PLAIN_TENSOR = re.compile(r"tensor<\w*+>")
_SIZE = re.compile(r"\s*+([0-9]{1,30}+|[?*])\s*+x")
_ELEMENTS = re.compile(r'(?:[^>/:"%]++|//[^\n]*+)*+')
_ENUMERATION = re.compile(r"<\s*+(?:\w++\s++)?(\w++)\s*+>")
_COMPLEX_NUMBER = re.compile(r"#complex\.number<\s*:\s*\w+\s([^>]*)>")
_STRUCTURES = frozenset({"gather", "scatter", "dot", "conv", "channel_handle"})
_TOKEN_TYPES = frozenset({"!stablehlo.token", "!mhlo.token"})
_LAYOUT_FIELDS = (
    ("input", {"b": "batch", "f": "feature"}),
    ("kernel", {"i": "input_feature", "o": "output_feature"}),
    ("output", {"b": "batch", "f": "feature"}),
)

# The parts of a `!quant.uniform` type.
_INTEGER = r"-?[0-9]{1,20}"
_TYPE = re.compile(
    rf"!quant\.uniform<(?P<storage>\w+)(?:<(?P<low>{_INTEGER}):(?P<high>{_INTEGER})>)?:(?P<expressed>\w+)"
    rf"(?::(?P<axis>{_INTEGER}))?,(?P<parameters>\{{[^{{}}]*\}}|[^{{}},]*)>"
)
_PARAMETER = re.compile(rf"(-?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)(?::({_INTEGER}))?")


def _tensor_type(element: str, sizes: list[str]) -> syntax.Tensor | None:
    shape = tuple(None if size == "?" else int(size) for size in sizes)
    type = (
        syntax.Tensor(syntax.DTYPES[element], shape)
        if element in syntax.DTYPES
        else quantized_tensor(element, shape)
    )
    if type:
        check_shape(shape, type.dtype.itemsize)
    return type


class AttributeParser:
    """Also holds what the file defines by name: aliases, and constants stored at its end."""

    def __init__(self, lexer: Lexer) -> None:
        self.lexer = lexer
        self.aliases: Attributes = {}
        self._type_aliases: dict[str, Type] = {}
        self._tensors: dict[str, Type] = {}
        self._awaited: list[tuple[str, Dense, int]] = []

    def type(self) -> Type:
        lexer = self.lexer
        if lexer.token == "tensor":
            return self._cached_tensor()
        if lexer.accept("tuple"):
            with lexer.nested():
                return syntax.Tuple(tuple(lexer.listed("<", self.type)))
        if lexer.accept("!stablehlo.future"):
            with lexer.nested():
                parts = lexer.listed("<", self.type)
            return parts[0] if len(parts) == 1 else syntax.Tuple(tuple(parts))
        if lexer.token in _TOKEN_TYPES:
            lexer.advance()
            return syntax.Tuple(())
        if lexer.token in self._type_aliases:
            return self._type_aliases[lexer.advance()]
        if not lexer.at_word() and not lexer.token.startswith("!"):
            raise lexer.expected("a type")
        return Opaque(self._name_with_parameters())

    def define_type(self, name: str) -> None:
        """Reads the type that an alias stands for."""
        start = self.lexer.start
        type = self.type()
        # Aliases of tuples of aliases could describe an exponentially large type in a few lines.
        if isinstance(type, syntax.Tuple) and any(isinstance(part, syntax.Tuple) for part in type.elements):
            type = Opaque(self.lexer.text[start : self.lexer.previous_end])
        self._type_aliases[name] = type

    def _name_with_parameters(self) -> str:
        name = self.lexer.advance()
        return name + self.lexer.skip() if self.lexer.token == "<" else name

    def _cached_tensor(self) -> Type:
        """Most of a program's text is the same few types over and over."""
        match = _PLAIN_TENSOR.match(self.lexer.text, self.lexer.start)
        if match is None:
            return self._tensor()
        if match[0] in self._tensors:
            self.lexer.resume(match.end())
        else:
            self._tensors[match[0]] = self._tensor()
        return self._tensors[match[0]]

    def _tensor(self) -> Type:
        lexer = self.lexer
        start = lexer.start
        lexer.expect("tensor", "<")
        sizes, offset = [], lexer.previous_end
        while match := _SIZE.match(lexer.text, offset):
            sizes.append(match[1])
            offset = match.end()
        lexer.resume(offset)
        if not lexer.at_word() and not lexer.token.startswith("!"):
            raise lexer.expected("a size followed by 'x', or an element type")
        element = self._name_with_parameters()
        element = "".join(str(self._type_aliases.get(element, element)).split())
        if lexer.accept(","):  # An encoding, such as the bounds of open dimensions.
            with lexer.nested():
                self.attribute()
        lexer.expect(">")
        try:
            type = None if "*" in sizes else _tensor_type(element, sizes)
        except (LimitError, ParseError) as error:
            error.where = lexer.location(start)
            raise
        return type or Opaque(lexer.text[start : lexer.previous_end])

    def types(self) -> tuple[Type, ...]:
        """One type or more, separated by commas."""
        types = [self.type()]
        while self.lexer.accept(","):
            types.append(self.type())
        return tuple(types)

    def result_types(self) -> tuple[Type, ...]:
        return tuple(self.lexer.listed("(", self.type)) if self.lexer.token == "(" else (self.type(),)

    def signature(self) -> syntax.Signature:
        operands = tuple(self.lexer.listed("(", self.type))
        self.lexer.expect("->")
        return syntax.Signature(operands, self.result_types())

    def attribute(self) -> Attribute:
        """An attribute, with the type that may follow it. A typed float is read as a scalar tensor."""
        lexer = self.lexer
        start = lexer.start
        value = self.untyped()
        end = lexer.previous_end
        if not isinstance(value, int | float | str | Opaque) or not lexer.accept(":"):
            return value
        dtype = syntax.DTYPES.get("".join(str(self.type()).split()))
        if dtype is None or dtype.kind not in Kind.INEXACT:
            return value
        literal = lexer.text[start:end]
        if match := _COMPLEX_NUMBER.fullmatch(literal):
            literal = f"({match[1]})"
        dense = Dense(syntax.Tensor(dtype, ()), None)
        self._fill(dense, start, lambda type: literals.decode_list(literal, type))
        return dense

    def untyped(self) -> Attribute:
        """An attribute inside a pretty form, where a colon starts the op's types."""
        lexer = self.lexer
        first = lexer.token[:1]
        if first == "[":
            with lexer.nested():
                return lexer.listed("[", self.attribute)
        if first == "{":
            return self.dictionary()
        if first == "<":
            return Opaque(lexer.skip())
        if first == "(":
            return self.signature()
        if first == '"':
            return lexer.string()
        if first == "@":
            return lexer.symbol()
        if first == "#":
            return self._dialect_attribute()
        if first == "!" or lexer.token in ("tensor", "tuple"):
            return self.type()
        return self._keyword() if lexer.at_word() else self._number()

    def _number(self) -> int | float:
        token = self.lexer.token
        if not token.isascii() or not token.removeprefix("-")[:1].isdigit():
            raise self.lexer.expected("an attribute")
        if "x" in token or token.removeprefix("-").isdigit():
            return self.lexer.integer()
        return float(self.lexer.advance())

    def _keyword(self) -> Attribute:
        lexer = self.lexer
        match lexer.token:
            case "true" | "false":
                return lexer.advance() == "true"
            case "dense":
                return self._dense()
            case "dense_resource":
                return self._resource()
            case "opaque":
                raise self._elided(lexer.start)
            case "array":
                return self._array()
            case "loc":
                return Opaque(self.loc())
        return self._name_with_parameters()

    def _array(self) -> list[Attribute]:
        self.lexer.expect("array", "<")
        self.lexer.word()
        items: list[Attribute] = []
        while self.lexer.accept("," if items else ":"):
            items.append(self._keyword() if self.lexer.token in ("true", "false") else self._number())
        self.lexer.expect(">")
        return items

    def dictionary(self, opener: str = "{") -> Attributes:
        with self.lexer.nested():
            return dict(self.lexer.listed(opener, self._entry))

    def optional_dictionary(self) -> Attributes:
        return self.dictionary() if self.lexer.token == "{" else {}

    def _entry(self) -> tuple[str, Attribute]:
        name = self.lexer.string() if self.lexer.token.startswith('"') else self.lexer.word()
        return name, self.attribute() if self.lexer.accept("=") else True

    def loc(self) -> str:
        """The text inside a `loc(...)`, if one is next."""
        if not self.lexer.accept("loc"):
            return ""
        if self.lexer.token != "(":
            raise self.lexer.expected("'('")
        return self.lexer.skip()[1:-1].strip()

    def _dialect_attribute(self) -> Attribute:
        lexer = self.lexer
        name = lexer.advance()
        if lexer.token != "<":
            return self.aliases.get(name, Opaque(name))
        dialect, _, kind = name[1:].partition(".")
        if dialect in ("stablehlo", "mhlo", "chlo"):
            if kind in _STRUCTURES:
                return self._convolution_attribute() if kind == "conv" else self.dictionary("<")
            if match := _ENUMERATION.match(lexer.text, lexer.start):
                lexer.resume(match.end())
                return match[1]
        return Opaque(name + lexer.skip())

    def _convolution_attribute(self) -> Attributes:
        lexer = self.lexer
        lexer.expect("<")
        if lexer.accept("raw"):
            fields: Attributes = {}
            while lexer.token != ">":
                name = lexer.word()
                lexer.expect("=")
                with lexer.nested():
                    fields[name] = self.untyped()
                lexer.accept(",")
        else:
            fields = self.convolution_layouts()
        lexer.expect(">")
        return fields

    def convolution_layouts(self) -> Attributes:
        """Reads `[b, 0, f]x[0, i, o]->[b, 0, f]` into the fields that the spec names."""
        fields: Attributes = {}
        for (tensor, letters), separator in zip(_LAYOUT_FIELDS, ([], ["x"], ["->"]), strict=True):
            self.lexer.expect(*separator)
            start = self.lexer.start
            labels = self.lexer.listed("[", self.lexer.skip)
            spatial = [str(axis) for axis in range(len(labels) - 2)]
            if sorted(labels) != sorted([*letters, *spatial]):
                raise self.lexer.error(f"this layout must name {', '.join([*letters, *spatial])}", start)
            places = {label: axis for axis, label in enumerate(labels)}
            fields |= {f"{tensor}_{role}_dimension": places[letter] for letter, role in letters.items()}
            fields[f"{tensor}_spatial_dimensions"] = [places[label] for label in spatial]
        return fields

    def _dense(self) -> Dense:
        lexer = self.lexer
        start = lexer.start
        lexer.expect("dense", "<")
        if lexer.token.startswith('"'):
            literal = lexer.advance()
        else:
            match = _ELEMENTS.match(lexer.text, lexer.start)
            assert match, "the pattern matches the empty string"
            literal = match[0]
            lexer.resume(match.end())
        lexer.expect(">", ":")
        if literal[:16].lstrip('"').startswith(("...", "{...", "__elided__")):
            raise self._elided(start)
        dense = Dense(self.type(), None)
        if literal.startswith('"'):
            self._fill(dense, start, lambda type: literals.decode_bytes(literals.decode_hex(literal), type))
        else:
            self._fill(dense, start, lambda type: literals.decode_list(literal, type))
        return dense

    def _fill(self, dense: Dense, offset: int, decode: Callable[[TensorType], Array]) -> None:
        if not isinstance(dense.type, syntax.Tensor):
            return
        shape = tuple(size for size in dense.type.shape if size is not None)
        if shape != dense.type.shape:
            raise self.lexer.error("a constant cannot have open dimensions", offset)
        try:
            dense.array = decode(TensorType(dense.type.dtype, shape))
        except ParseError as error:
            error.where = self.lexer.location(offset)
            raise

    def _resource(self) -> Dense:
        start = self.lexer.start
        self.lexer.expect("dense_resource", "<")
        name = self.lexer.string() if self.lexer.token.startswith('"') else self.lexer.word()
        self.lexer.expect(">", ":")
        dense = Dense(self.type(), None)
        self._awaited.append((name, dense, start))
        return dense

    def fill_resources(self, blobs: dict[str, str]) -> None:
        """Gives each `dense_resource` its elements, once the end of the file has been read."""
        for name, dense, start in self._awaited:
            if name not in blobs:
                raise self._elided(start)

            def decode(type: TensorType, blob: str = blobs[name]) -> Array:
                return literals.decode_bytes(literals.decode_hex(blob)[4:], type)  # After the alignment.

            self._fill(dense, start, decode)

    def _elided(self, offset: int) -> TensorweldError:
        return UnsupportedError(
            "this constant was elided: its elements are not in the file",
            where=self.lexer.location(offset),
            fix="print the program again with no limit on the size of constants",
        )


# Reads `!quant.uniform` element types.


def quantized_tensor(element: str, shape: syntax.OpenShape) -> syntax.Tensor | None:
    """`element` has no spaces. None if it is some other type, or a form that is not supported."""
    match = _TYPE.fullmatch(element)
    if match is None:
        return None
    storage = syntax.DTYPES.get(re.sub(r"^u(?=[0-9])", "ui", match["storage"]))
    expressed = syntax.DTYPES.get(match["expressed"])
    entries = [_PARAMETER.fullmatch(entry) for entry in match["parameters"].strip("{}").split(",")]
    if not (storage and storage.is_integer and storage.bits <= 32 and expressed and all(entries)):
        return None
    if not expressed.is_float or expressed.bits < 16:
        return None
    quantization = syntax.Quantization(
        expressed,
        tuple(float(entry[1]) for entry in entries if entry),
        tuple(int(entry[2] or 0) for entry in entries if entry),
        None if match["axis"] is None else int(match["axis"]),
        (int(match["low"]), int(match["high"])) if match["low"] else storage.limits,
    )
    if problem := _problem(quantization, storage.limits, shape):
        raise ParseError(f"this quantized type {problem}")
    return syntax.Tensor(storage, shape, quantization)


def _problem(type: syntax.Quantization, room: tuple[int, int], shape: syntax.OpenShape) -> str:
    low, high = type.limits
    if not room[0] <= low < high <= room[1]:
        return f"has the range {low}:{high}, which is empty or beyond its storage type"
    if not all(low <= zero <= high for zero in type.zeros):
        return f"has a zero point outside its range {low}:{high}"
    with np.errstate(over="ignore"):
        scales = np.array(type.scales).astype(type.expressed.numpy)
    if not np.all((scales > 0) & np.isfinite(scales)):
        return f"needs scales that are positive and finite in {type.expressed}"
    if type.axis is not None and not 0 <= type.axis < len(shape):
        return f"names dimension {type.axis} of a tensor of rank {len(shape)}"
    wanted = 1 if type.axis is None else shape[type.axis]
    return "" if wanted in (None, len(scales)) else f"has {len(scales)} scales, but needs {wanted}"
