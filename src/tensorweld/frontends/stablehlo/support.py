"""The tables of supported ops and custom calls, and the report of all that a program lacks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tensorweld.errors import Location, ShapeError, UnsupportedError
from tensorweld.frontends.stablehlo import (
    chlo,
    collectives,
    composed,
    contractions,
    control,
    custom_calls,
    elementwise,
    linalg,
    mapping,
    movement,
    quantized,
    reductions,
    sharding,
)
from tensorweld.frontends.stablehlo.module import Module
from tensorweld.frontends.stablehlo.site import Handler, Handlers, Item, Site
from tensorweld.frontends.stablehlo.syntax import Opaque, Operation, Region, Type, leaves
from tensorweld.ir.graph import Value

RETURNS = frozenset({"func.return", "stablehlo.return", "mhlo.return", "sdy.return"})
OPS: Handlers = {
    **chlo.OPS,
    **composed.OPS,
    **contractions.OPS,
    **control.OPS,
    **collectives.OPS,
    **sharding.OPS,
    **elementwise.OPS,
    **linalg.OPS,
    **mapping.OPS,
    **movement.OPS,
    **quantized.OPS,
    **reductions.OPS,
}
CUSTOM_CALLS: Handlers = {**custom_calls.CUSTOM_CALLS, **linalg.CUSTOM_CALLS}

_LINES_SHOWN = 8


def _lookup(operation: Operation) -> Handler | None:
    name = _standard_name(operation)
    if name == "stablehlo.custom_call":
        handler = CUSTOM_CALLS.get(_text(operation, "call_target_name"))
        return handler and partial(custom_calls.with_result_shapes, handler)
    if name == "stablehlo.composite" and _text(operation, "name") in chlo.OPS:
        return _chlo_composite
    if name == "stablehlo.composite" and _text(operation, "name") == "tensorweld.check":
        return control.check
    return OPS.get(name)


def _standard_name(operation: Operation) -> str:
    """The mhlo dialect is StableHLO under an older name, with a few more ops."""
    name = operation.name
    return f"stable{name[1:]}" if name.startswith("mhlo.") and name not in OPS else name


def _text(operation: Operation, attribute: str) -> str:
    value = operation.attributes.get(attribute)
    return value if isinstance(value, str) else ""


def _chlo_composite(site: Site) -> Value | Sequence[Item]:
    """The op itself is faster than its decomposition, and at least as accurate."""
    name = site.text("name")
    wrapped = (
        site.fields("composite_attributes").attributes if "composite_attributes" in site.attributes else {}
    )
    return chlo.OPS[name](replace(site, name=name, attributes=wrapped))


def find_handler(operation: Operation) -> Handler:
    if handler := _lookup(operation):
        return handler
    if operation.name in RETURNS:
        raise ShapeError("a return must be the last op of its region")
    raise UnsupportedError(f"{_title(operation)} is not supported")


def _title(operation: Operation) -> str:
    target = _text(operation, "call_target_name")
    if target.endswith("geev_ffi"):
        return f"eig and eigvals (@{target}; for a symmetric matrix, use eigh or eigvalsh)"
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
    return [f"the type {leaf.text[:80]}" for leaf in leaves(type) if isinstance(leaf, Opaque)]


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
