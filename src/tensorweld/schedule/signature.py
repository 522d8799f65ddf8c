"""Signatures, which are equal for nests and kernels that differ only in which tensors they work on.

A signature is a copy of the data structure with each value, variable and term replaced by a number, given
in order of appearance. It takes every field of every dataclass, and refuses a type that it does not know,
so a new field cannot be overlooked. Of a value it keeps the type and whether it is a constant: lanes,
tiles and kernels must not depend on anything else about where a value comes from.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from enum import Enum
from typing import Any

import numpy as np

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Op, Value
from tensorweld.ir.sizes import Size, is_symbolic
from tensorweld.schedule.index import Division, Index, Var
from tensorweld.schedule.nest import Combine, Lookup, Nest, Signature, Term
from tensorweld.schedule.plan import Fusion, Strip

_NOTES = "why_stored", "why_cut", "signature"
_FORMULA = "node", "writes", "inputs", "terms"  # The large fields of a nest. They are read only once.


def nest_signature(nest: Nest) -> Signature:
    """Takes a nest whose formula is finished, and whose lanes are yet to be chosen."""
    copier = _Copier()
    copier.numbers.update((term, number) for number, term in enumerate(nest.terms))
    fields = [copier.copy(getattr(nest, name)) for name in _fields(Nest, _NOTES)]
    stored = dict.fromkeys([*(term.value for term in nest.reads), *nest.results, *nest.targets])
    structure = (*fields, *map(copier.term, nest.terms), copier.copy(list(stored)))
    return Signature(structure, tuple(stored), copier.is_sized)


def group_signature(nests: Sequence[Nest], staged: Collection[Nest]) -> Hashable:
    """Equal for groups that are best tiled in the same way."""
    numbers: dict[Value, int] = {}
    return tuple(
        (
            nest.signature,
            nest in staged,
            *[numbers.setdefault(x, len(numbers)) for x in nest.signature.stored],
        )
        for nest in nests
    )


def kernel_signature(fusion: Fusion) -> Hashable:
    """Equal for fusions that one kernel can run, given the buffers of their own parameters."""
    return _Copier().copy(fusion)


class _Copier:
    def __init__(self) -> None:
        self.numbers: dict[Value | Var | Term, Hashable] = {}
        self.is_sized = False

    def copy(self, thing: object) -> Hashable:
        kind: type = type(thing)
        return _method(kind)(self, thing)

    def term(self, term: Term) -> Hashable:
        # A sum fuses with a product only if it reduces that very value.
        reduced = term.value.operands if isinstance(term.form, Combine) else ()
        return self.record(term), self.sequence(reduced)

    def record(self, thing: object) -> Hashable:
        kind: type = type(thing)
        return kind, *[self.copy(getattr(thing, name)) for name in _fields(kind)]

    def sequence(self, things: Sequence[object]) -> Hashable:
        return tuple(map(self.copy, things))

    def value(self, value: Value) -> Hashable:
        if value in self.numbers:
            return self.numbers[value]
        self.numbers[value] = len(self.numbers)
        self.is_sized |= is_symbolic(value.shape)
        return value.dtype, value.shape, isinstance(value.op, ops.Constant)

    def var(self, var: Var) -> Hashable:
        if var in self.numbers:
            return self.numbers[var]
        self.numbers[var] = len(self.numbers)
        self.is_sized |= type(var.high) is Size
        return (
            var.low,
            var.steps if isinstance(var, Strip) else None,
            var.high,
            (self.numbers[var.source], var.needs_clamp) if isinstance(var, Lookup) else None,
        )

    def size(self, size: Size) -> Hashable:
        self.is_sized = True
        return size

    def index(self, index: Index) -> Hashable:
        self.is_sized |= type(index.high) is Size or type(index.low) is Size
        return index.offset, *[(self.copy(atom), scale) for atom, scale in index.terms.items()]

    def node(self, node: Node) -> Hashable:
        return node.op, self.sequence((node.operands, node.regions, node.results))

    def nest(self, nest: Nest) -> Hashable:
        rest = [getattr(nest, name) for name in _fields(Nest, _NOTES + _FORMULA)]
        return nest.signature, self.sequence(nest.signature.stored), self.sequence(rest)


_METHODS: dict[type | tuple[type, ...], Callable[[_Copier, Any], Hashable]] = {
    (int, float, str, type(None), Enum, Op): lambda copier, thing: thing,
    (tuple, list): _Copier.sequence,
    dict: lambda copier, items: copier.sequence(list(items.items())),
    (set, frozenset): lambda copier, seen: frozenset([copier.numbers[var] for var in seen]),
    np.ndarray: lambda copier, array: (array.dtype, array.shape, array.tobytes()),
    Size: _Copier.size,
    Value: _Copier.value,
    Var: _Copier.var,
    Index: _Copier.index,
    Division: lambda copier, atom: (
        copier.index(atom.dividend),
        copier.copy(atom.divisor),
        atom.is_remainder,
    ),
    Term: lambda copier, term: copier.numbers[term],
    Node: _Copier.node,
    Graph: lambda copier, graph: _Copier().record(graph),
    Nest: _Copier.nest,
}


@functools.cache
def _method(kind: type) -> Callable[[_Copier, Any], Hashable]:
    for kinds, method in _METHODS.items():
        if issubclass(kind, kinds):
            return method
    if dataclasses.is_dataclass(kind):
        return _Copier.record
    raise InternalError(f"a {kind.__name__} has no signature")


@functools.cache
def _fields(kind: type, leaving_out: tuple[str, ...] = ()) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind) if field.name not in leaving_out)
