"""Keeps traced arrays out of what outlives the trace."""

from typing import Any

from tensorweld.frontends.numpy import trees
from tensorweld.frontends.numpy.array import Traced
from tensorweld.frontends.numpy.conversion import is_symbolic, mapped, within
from tensorweld.frontends.numpy.errors import refuse
from tensorweld.frontends.numpy.selection import Selection


def assigned_outside(place: str) -> Exception:
    return refuse(
        f"the function assigns an array to {place}, which lives outside it",
        "return the array, or keep it in an object, list or dict that is an argument",
    )


def settle(x: Any, keys: trees.Keys, values: tuple[Any, ...]) -> None:
    """For a container that the traced code had as it is. It gets real arrays for the constants put in it."""
    if not trees.has_changed(x, keys, values):
        return
    new_keys, new_values = trees.parts(x) or ((), ())
    if is_symbolic(new_values) or any(isinstance(each, Selection) for each in within(new_values)):
        trees.refill(x, keys, values)
        raise assigned_outside(f"a {type(x).__name__}")
    real = mapped(lambda each: each.concrete().copy() if isinstance(each, Traced) else each, new_values)
    trees.refill(x, new_keys, real)
