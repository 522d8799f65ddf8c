"""A nest: the loops that compute one stored value, and the formula inside them.

Whatever is inlined into a nest appears as terms. A term is one element of a value, at indices
written in the nest's loop variables; the leaves read values that other nests have stored.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import TypeAlias

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.sizes import is_symbolic, surely_le
from tensorweld.ir.types import Array
from tensorweld.schedule.index import Division, Index, Indices, Var

_MOST_STACKED = 16  # Pieces.
_MOST_JOINED = 64
_SMALL_PIECE = 2048  # Elements.
_LARGE_STENCIL = 1 << 18
_STENCIL_TERMS = 150

INSTRUCTIONS_PER_CYCLE = 2  # Roughly. Costs rank choices, and need only be right to within a small factor.


@dataclass(frozen=True, slots=True)
class Read:
    """The element is in memory. Out of range, as under padding, it reads as anything."""


@dataclass(frozen=True, slots=True)
class Literal:
    scalar: Array


@dataclass(frozen=True, slots=True)
class Count:
    """The index itself, as a number."""

    index: Index


@dataclass(frozen=True, slots=True)
class Compute:
    op: ops.Elementwise
    operands: tuple["Term", ...]


@dataclass(frozen=True, slots=True)
class Combine:
    """A reduction short enough to write out, from left to right."""

    fn: ops.Fn
    operands: tuple["Term", ...]


@dataclass(frozen=True, slots=True)
class Choose:
    """`operands[n]`, where n of the ascending `bounds` are at or below `position`."""

    position: Index
    bounds: tuple[int, ...]
    operands: tuple["Term", ...]


Form: TypeAlias = Read | Literal | Count | Compute | Combine | Choose


@dataclass(slots=True, eq=False)
class Term:
    value: Value
    at: Indices
    variables: frozenset[Var]
    evaluations: float = 0  # An estimate of how often it is computed.
    form: Form = field(default_factory=Read)


class Lookup(Var):
    """An integer that the program computes, clamped to this variable's range if it might leave it."""

    __slots__ = ("needs_clamp", "source")

    def __init__(self, source: Term, low: int, high: int, needs_clamp: bool = True) -> None:
        super().__init__(low, high)
        self.source = source
        self.needs_clamp = needs_clamp
        self.variables = source.variables


def lookups(indices: Iterable[Index]) -> list[Lookup]:
    found = []
    for index in indices:
        for atom in index.terms:
            if isinstance(atom, Division):
                found += lookups([atom.dividend])
            elif isinstance(atom, Lookup):
                found.append(atom)
    return found


class Pattern(Enum):
    """What a nest's loops do with its inputs."""

    MAP = auto()  # Stores the one input.
    UPDATE = auto()  # The same, over part of a tensor that is already there.
    SCATTER = auto()  # Combines the inputs with what is already there.
    REDUCE = auto()  # Reduces along `inner`. The inputs are the elements, then the initial values.
    MATMUL = auto()  # `inner` is the depth, then the column within a panel. The inputs are the factors.
    SPARSE = auto()  # `inner` is the depth, then the axes of the tables. The first input is the dense factor.
    GPU_MATMUL = auto()  # On a GPU. `inner` is the depth. The inputs are the factors.
    SCAN = auto()
    RANK = auto()
    MERGE = auto()
    SORT = auto()
    FFT = auto()  # The first input is the table. Each lane has a signal, along the last of the outer loops.


class Signature:
    """Equal for nests that differ only in `stored`, the values that they read and write."""

    __slots__ = ("_hash", "_structure", "is_sized", "stored")

    def __init__(self, structure: Hashable, stored: tuple[Value, ...], is_sized: bool) -> None:
        self._structure = structure
        self._hash = hash(structure)
        self.stored = stored
        self.is_sized = is_sized  # Whether there is a symbolic size anywhere in it.

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Signature):
            return False
        if self._structure is not other._structure and self._structure != other._structure:
            return False
        other._structure = self._structure  # The next comparison is instant, and one copy is freed.
        return True


@dataclass(eq=False)
class Nest:
    """`variables` are the loops, from the outermost. `writes` says where the results go."""

    pattern: Pattern
    node: Node
    results: tuple[Value, ...]
    variables: tuple[Var, ...]
    writes: Indices
    inner: tuple[Var, ...] = ()  # The loops that each result depends on the whole of.
    whole: set[Var] = field(default_factory=set)  # Other loops that tiles must not cut.
    inputs: tuple[Term, ...] = ()
    terms: list[Term] = field(default_factory=list)
    edges: tuple[Index, ...] = ()  # Of masks, beyond which there is less to do. See `masks.py`.
    masked_factor: int | None = None  # That of a product which is likely to start or end with zeros.
    vector: tuple[Var, ...] = ()  # The loops, taken as one, that lanes run along.
    lanes: int = 1
    across: Var | None = None  # A loop taken in blocks, so that a transposed read loads runs of memory.
    jammed: dict[Var, int] = field(default_factory=dict)  # Outer loops taken this many steps at a time.
    interleaved: Var | None = None  # A short last loop whose vectors are woven together to be stored.
    team: int = 1  # On a GPU, how many threads share `inner`.
    cycles: float = 0  # An estimate for all of it, with its operands in the first-level cache.
    why_stored: str = ""  # Rather than inlined.
    why_cut: str = ""  # Why it ends a kernel, if it does.
    signature: Signature = field(init=False)  # Set once the formula is finished.

    @cached_property
    def reads(self) -> list[Term]:
        """Only for a nest whose formula is finished."""
        return [term for term in self.terms if isinstance(term.form, Read)]

    @cached_property
    def outer(self) -> tuple[Var, ...]:
        return tuple(var for var in self.variables if var not in self.inner)

    @property
    def working(self) -> tuple[Var, ...]:
        """The loops whose lengths multiply its work. The bands of a scatter only divide that."""
        return self.variables[isinstance(self.node.op, ops.BandedScatter) :]

    @property
    def points(self) -> int:
        return math.prod([var.extent for var in self.variables])

    @property
    def targets(self) -> tuple[Value, ...]:
        """The tensors that the results start out as."""
        return updated(self.node)


def is_control(node: Node) -> bool:
    """Whether the program runs it between kernels, on operands that are whole in memory."""
    return isinstance(node.op, ops.Loop | ops.Case | ops.Effect | ops.Procedural)


def updated(node: Node) -> tuple[Value, ...]:
    updates = isinstance(node.op, ops.DynamicUpdateSlice | ops.Scatter)
    return tuple(map(storage, node.operands[: len(node.results)])) if updates else ()


def storage(value: Value) -> Value:
    """The value whose bytes are this one's: a reshape or a pin needs no memory of its own."""
    while isinstance(value.op, ops.Reshape | ops.Pin):
        value = value.operands[0]
    return value


def is_long_join(nest: Nest) -> bool:
    """Whether it concatenates so many pieces that its code should be several functions."""
    op, pieces = nest.node.op, nest.node.operands
    if not isinstance(op, ops.Concatenate) or len(pieces) <= _MOST_JOINED:
        return False
    return not is_symbolic(x.shape[op.axis] for x in pieces)


def joins_small_pieces(nest: Nest) -> bool:
    """Such a nest is shared out by pieces. Cutting each of them to a tile would cost more than copying it."""
    return is_long_join(nest) and all(surely_le(x.type.size, _SMALL_PIECE) for x in nest.node.operands)


def may_share_rows(nest: Nest, more_terms: float = 0) -> bool:
    """Whether a CPU can afford to write out several rows of this map together, as suits a stencil."""
    is_plain = nest.pattern is Pattern.MAP and not isinstance(nest.node.op, ops.Concatenate)
    is_large = len(nest.variables) > 1 and nest.results[0].type.typical.size >= _LARGE_STENCIL
    return is_plain and is_large and len(nest.terms) + more_terms <= _STENCIL_TERMS


def stacked_loop(nest: Nest) -> Var | None:
    """The loop along which a few pieces are joined, one step each. A CPU takes those steps together."""
    if not isinstance(op := nest.node.op, ops.Concatenate):
        return None
    var = nest.variables[op.axis]
    return var if var.extent == len(nest.node.operands) <= _MOST_STACKED else None
