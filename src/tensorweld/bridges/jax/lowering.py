"""Turns a function that JAX has traced into a Source."""

import linecache
import re
from typing import Any

import jaxlib

from tensorweld.bridges.jax.internals import Lowering, describe
from tensorweld.errors import Location, UnsupportedError
from tensorweld.frontends.source import Source
from tensorweld.frontends.stablehlo import for_xla, module_source, parse_module

_USER_LINE = re.compile(r"\(from (.+?):([0-9]+)\)")


def lower(traced: Any) -> tuple[Source, Lowering]:
    lowered, name = traced.lower(lowering_platforms=("cpu",)), traced.fun_name
    lowering = describe(lowered)
    if lowering.has_references:
        raise UnsupportedError(
            f"{name} uses a jax.Ref from outside it",
            fix="pass the array, return its new value and donate it",
        )
    try:
        module = parse_module(
            for_xla(lowered.as_text(debug_info=True), jaxlib.__version__), f"<StableHLO of {name}>"
        )
    except UnsupportedError as error:
        where = _user_line(error) or error.where
        if lowering.calls_back:
            raise UnsupportedError(
                f"{name} calls back into Python (jax.debug.print or a callback), and compiled code cannot",
                where=where,
                fix="return the values, and print or use them outside the function",
            ) from None
        raise UnsupportedError(error.problem, where=where, fix=error.fix) from None
    return module_source(module), lowering


def _user_line(error: UnsupportedError) -> Location | None:
    found = _USER_LINE.search(error.problem)
    if found is None:
        return None
    file, line = found[1], int(found[2])
    return Location(file, line, text=linecache.getline(file, line).strip())
