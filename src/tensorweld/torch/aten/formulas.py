"""Dynamo's symbolic numbers, which are formulas in SymPy: as our sizes, and as Python functions.

Our sizes are polynomials with quotients and maxima. Any other part of a formula, such as `int(0.7 * n)`, is
an *atom*, as a symbol is: Python works it out before each call, and compiled code is given its value.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final, TypeAlias

import sympy  # type: ignore[import-untyped]
import torch

from tensorweld.errors import UnsupportedError
from tensorweld.ir.sizes import larger, smaller
from tensorweld.ir.types import Axes
from tensorweld.torch import private

Formula: TypeAlias = Any

SYMBOLIC: Final = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ARITHMETIC: Final[Mapping[str, Callable[[int, int], int]]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    "Max": larger,
    "Min": smaller,
    "Pow": lambda x, exponent: math.prod([x] * exponent),
}


def formula_of(number: Any) -> Formula:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def formulas_in(example: Any) -> list[Formula]:
    """The symbolic numbers, sizes and strides of what a node gives."""
    numbers = []
    for x in example if isinstance(example, list | tuple) else [example]:
        if isinstance(x, torch.Tensor):
            numbers += [*x.shape, *x.stride()] if x.layout == torch.strided and not x.is_nested else []
        else:
            numbers.append(x)
    return [x.node.expr for x in numbers if isinstance(x, SYMBOLIC) and x.node.expr.free_symbols]


def symbols_in(formulas: Iterable[Formula]) -> set[Formula]:
    return set().union(*(x.free_symbols for x in formulas))


def _arithmetic(formula: Formula) -> Callable[[int, int], int] | None:
    if formula.is_Pow and not (formula.exp.is_Integer and formula.exp > 0):
        return None
    is_whole = all(getattr(x, "is_integer", False) for x in formula.args)
    return _ARITHMETIC.get(type(formula).__name__) if is_whole else None


def atoms_in(formulas: Iterable[Formula]) -> Iterator[Formula]:
    for x in formulas:
        if _arithmetic(x):
            yield from atoms_in(x.args)
        elif x.free_symbols:
            yield x


def is_size(number: Any) -> bool:
    """Whether it is an integer that is made of symbols which are never negative, as dimensions are."""
    if not isinstance(number, torch.SymInt):
        return False
    atoms = atoms_in([number.node.expr])
    return all(x.is_Symbol and private.range_of(number, x)[0] >= 0 for x in atoms)


def value_of(formula: Formula, known: Mapping[Formula, Any]) -> Any:
    """From the values of its atoms or symbols, which may be our sizes. It may raise UnsupportedError."""
    if formula in known:
        return known[formula]
    if formula.is_Integer:
        return int(formula)
    if rule := _arithmetic(formula):
        return functools.reduce(rule, [value_of(x, known) for x in formula.args])
    symbols = list(formula.free_symbols)
    if not known.keys() >= set(symbols):
        raise UnsupportedError("a size or a number in it depends on the data")
    return evaluator(symbols, formula)(
        *[x if isinstance(x := known[each], float) else int(x) for each in symbols]
    )


def solution(formula: Formula) -> tuple[Formula, int, int] | None:
    """(symbol, scale, offset), if the formula is `scale * symbol + offset`."""
    if formula.is_Symbol:
        return formula, 1, 0
    if not getattr(formula, "is_integer", False):
        return None
    offset, rest = formula.as_coeff_Add()
    scale, symbol = rest.as_coeff_Mul()
    return (symbol, int(scale), int(offset)) if symbol.is_Symbol and scale.is_Integer else None


def evaluator(given: Sequence[Formula], wanted: Formula) -> Callable[..., Any]:
    """A quick function from the values of some formulas to that of another, or of nested tuples of others."""
    body = private.python_text(wanted, {x: f"x{at}" for at, x in enumerate(given)})
    text = f"lambda {', '.join(f'x{at}' for at in range(len(given)))}: {body}"
    function: Callable[..., Any] = eval(text, {"math": math, "torch": torch})
    return function


def dense_order(example: Any) -> Axes | None:
    """A fake tensor's axes, outermost in memory first, if its formulas show that it has no gaps."""
    shape, strides = (tuple(map(formula_of, x)) for x in (example.shape, example.stride()))
    return _dense_order(shape, strides)


@functools.lru_cache(maxsize=1024)
def _dense_order(shape: Sequence[Formula], strides: Sequence[Formula]) -> Axes | None:
    steps = [_if_not_empty(x) for x in strides]
    left, order, step = list(reversed(range(len(shape)))), list[int](), sympy.Integer(1)
    while left:
        ones = [axis for axis in left if shape[axis] == 1]
        fitting = [axis for axis in (*ones, *left) if steps[axis] == step] or ones
        if not fitting:
            return None
        left.remove(fitting[0])
        order.insert(0, fitting[0])
        step = _if_not_empty(step * shape[fitting[0]])
    return tuple(order)


def _if_not_empty(formula: Formula) -> Formula:
    """PyTorch counts an empty axis as 1 in a stride."""
    is_floor = lambda x: type(x).__name__ == "Max" and len(x.args) == 2 and 1 in x.args  # noqa: E731
    return formula.replace(is_floor, lambda x: x.args[x.args[0] == 1]).expand()
