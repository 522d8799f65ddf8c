"""Digests that are the same in every process."""

import functools
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np
import xxhash

from tensorweld.errors import InternalError
from tensorweld.ir.graph import Graph, Op
from tensorweld.ir.sizes import Size, Symbol, structure

_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


def graph_digest(graph: Graph, with_elements: bool = True) -> str:
    """Of the ops and how they connect. Locations and the texts of failures are left out."""
    from tensorweld.ir import ops

    def attributes(op: Op) -> object:
        if isinstance(op, ops.Constant):
            return "Constant", op.type, op.digest if with_elements else None
        if isinstance(op, ops.Check):  # The text of the user's own error is part of what a program does.
            return "Check", len(op.failures), *(x.problem for x in op.failures if x.raised is not None)
        if isinstance(op, ops.Composite):
            return "Composite", op.name, op.flags, plain(op.results)
        return plain(op)

    digest = xxhash.xxh3_128()
    parts = {part: number for number, part in enumerate(graph.walk())}
    for part in parts:
        made = (value for node in part.nodes for value in node.results)
        numbers = {value: number for number, value in enumerate((*part.parameters, *made))}
        nodes = [
            (attributes(node.op), [numbers[x] for x in node.operands], [parts[x] for x in node.regions])
            for node in part.nodes
        ]
        digest.update(
            ascii((plain(part.parameter_types), nodes, [numbers[x] for x in part.results])).encode()
        )
    return digest.hexdigest()


def plain(value: Any) -> object:
    """The value in types whose `repr` leaves nothing out, and is the same in every process."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, tuple | list):
        return [item if type(item) is int else plain(item) for item in value]
    if isinstance(value, Size):
        return structure(value), [plain(x) for x in sorted(value.symbols, key=lambda x: x.number)]
    if isinstance(value, Symbol):
        facts = [structure(fact) for fact in value.facts]
        return value.number, value.role.name, value.least, plain(value.high), value.typical, facts
    if isinstance(value, Enum):
        return kind.__name__, value.name
    if is_dataclass(kind):
        return kind.__name__, [plain(getattr(value, name)) for name in field_names(kind)]
    if isinstance(value, frozenset):
        return "frozenset", sorted(ascii(plain(item)) for item in value)
    if isinstance(value, np.generic):
        return value.dtype.name, value.tobytes()
    raise InternalError(f"a value of type {kind.__name__} cannot be part of a cache key")


@functools.cache
def field_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in fields(kind))
