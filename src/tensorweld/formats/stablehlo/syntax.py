"""The syntax tree: MLIR's generic form, which knows nothing about what an op means."""

from dataclasses import dataclass, field
from typing import TypeAlias

from tensorweld.errors import Location
from tensorweld.ir.types import Array, DType

OpenShape: TypeAlias = tuple[int | None, ...]

DTYPES = {dtype.spelling: dtype for dtype in DType}
DTYPES |= {f"s{dtype.spelling}": dtype for dtype in DType if dtype.is_signed} | {"index": DType.I64}


@dataclass(frozen=True, slots=True)
class Quantization:
    """An integer within `limits` stands for `(integer - zero) * scale`. Each slice of an axis has its own."""

    expressed: DType
    scales: tuple[float, ...]
    zeros: tuple[int, ...]
    axis: int | None
    limits: tuple[int, int]

    def __str__(self) -> str:
        first = f"{self.scales[0]}:{self.zeros[0]}"
        return (
            f"{self.expressed}, {first}"
            if self.axis is None
            else f"{self.expressed}:{self.axis}, {{{first}, ...}}"
        )


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor type. None is an open dimension. The `dtype` of a quantized one is its storage type."""

    dtype: DType
    shape: OpenShape
    quantization: Quantization | None = None

    def __str__(self) -> str:
        sizes = "".join("?x" if size is None else f"{size}x" for size in self.shape)
        element = f"!quant.uniform<{self.dtype}:{self.quantization}>" if self.quantization else self.dtype
        return f"tensor<{sizes}{element}>"


@dataclass(frozen=True, slots=True)
class Tuple:
    """A tuple type. A token carries no data, so it is read as the empty tuple."""

    elements: tuple["Type", ...]

    def __str__(self) -> str:
        return f"tuple<{', '.join(map(str, self.elements))}>" if self.elements else "!stablehlo.token"


@dataclass(frozen=True, slots=True)
class Opaque:
    """A type or attribute that is kept as its text."""

    text: str

    def __str__(self) -> str:
        return self.text


Type: TypeAlias = Tensor | Tuple | Opaque


@dataclass(frozen=True, slots=True)
class Signature:
    operands: tuple[Type, ...]
    results: tuple[Type, ...]


@dataclass(slots=True, eq=False)
class Dense:
    """A tensor literal. `array` is a scalar if one value repeats, and None if the type is opaque."""

    type: Type
    array: Array | None


# Strings, symbols and the members of enumerations are all `str`; structures are all `dict`.
Attribute: TypeAlias = "int | float | str | Dense | Type | Signature | list[Attribute] | dict[str, Attribute]"
Attributes: TypeAlias = dict[str, Attribute]


@dataclass(frozen=True, slots=True)
class Argument:
    name: str
    type: Type
    loc: str = ""


@dataclass(slots=True, eq=False)
class Region:
    """One block. `captures` names the values that it uses from the regions around it."""

    arguments: list[Argument]
    operations: list["Operation"] = field(default_factory=list)
    captures: dict[str, None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Operation:
    """Values are named as in the text: `%x`, and `%x#1` for the second of a group.

    `operand_types` is empty where a pretty form leaves them out. `loc` is the text of `loc(...)`.
    """

    name: str
    where: Location
    results: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    attributes: Attributes = field(default_factory=dict)
    regions: list[Region] = field(default_factory=list)
    operand_types: tuple[Type, ...] = ()
    result_types: tuple[Type, ...] = ()
    loc: str = ""


@dataclass(frozen=True, slots=True)
class ParsedFile:
    """A whole file: its top-level operations, and the text of each `#name = loc(...)`."""

    operations: list[Operation]
    locs: dict[str, str]


def leaves(type: Type) -> list[Tensor | Opaque]:
    """The types in `type`, with tuples flattened and tokens dropped."""
    return [leaf for part in type.elements for leaf in leaves(part)] if isinstance(type, Tuple) else [type]


def quantization(type: Type) -> Quantization | None:
    return type.quantization if isinstance(type, Tensor) else None
