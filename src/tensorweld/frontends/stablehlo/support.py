"""The tables of supported ops and custom calls, and the report of all that a program lacks."""

from collections.abc import Iterator

from tensorweld.errors import Location, ShapeError, UnsupportedError
from tensorweld.frontends.stablehlo import contractions, control, elementwise, linalg, movement, reductions
from tensorweld.frontends.stablehlo.module import Module
from tensorweld.frontends.stablehlo.site import Handler, Handlers
from tensorweld.frontends.stablehlo.syntax import Opaque, Operation, Type, leaves

RETURNS = frozenset({"func.return", "stablehlo.return", "mhlo.return", "sdy.return"})
OPS: Handlers = {
    **elementwise.OPS,
    **movement.OPS,
    **reductions.OPS,
    **contractions.OPS,
    **control.OPS,
    **linalg.OPS,
}
CUSTOM_CALLS: Handlers = {**linalg.CUSTOM_CALLS}

_LINES_SHOWN = 8


def _lookup(operation: Operation) -> Handler | None:
    """The mhlo dialect is StableHLO under an older name, with a few more ops."""
    name = operation.name
    if name.endswith("hlo.custom_call"):
        return CUSTOM_CALLS.get(str(operation.attributes.get("call_target_name")))
    if name.endswith("hlo.composite") and (inner := str(operation.attributes.get("name"))).startswith(
        "chlo."
    ):
        return OPS.get(inner) or OPS["stablehlo.composite"]
    return OPS.get(name) or OPS.get(name.replace("mhlo.", "stablehlo.", 1))


def find_handler(operation: Operation) -> Handler:
    if handler := _lookup(operation):
        return handler
    if operation.name in RETURNS:
        raise ShapeError("a return must be the last op of its region")
    raise UnsupportedError(f"{_title(operation)} is not supported")


def _title(operation: Operation) -> str:
    target = operation.attributes.get("call_target_name")
    return f"{operation.name} @{target}" if isinstance(target, str) else operation.name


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
    for operation in _reachable(module):
        if operation.name not in RETURNS and _lookup(operation) is None:
            yield _title(operation), operation.where, module.origin(operation)
            continue
        for type in operation.result_types:
            yield from ((title, operation.where, module.origin(operation)) for title in _opaque(type))


def _opaque(type: Type) -> list[str]:
    return [f"the type {leaf.text[:80]}" for leaf in leaves(type) if isinstance(leaf, Opaque)]


def _reachable(module: Module) -> Iterator[Operation]:
    """The ops that the entry function may run."""
    pending, seen = [module.entry.body], {module.entry.name}
    while pending:
        for operation in pending.pop().operations:
            yield operation
            # An export for several platforms has branches for other machines, which are never imported.
            if not (module.takes_platform and operation.name == "stablehlo.case"):
                pending += operation.regions
            callee = operation.attributes.get("callee") or operation.attributes.get("decomposition")
            if isinstance(callee, str) and callee in module.functions and callee not in seen:
                seen.add(callee)
                pending.append(module.functions[callee].body)
