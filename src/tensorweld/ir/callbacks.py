"""Python functions that programs call. A graph has only their names, so it can be cached on disk.

register("log", print)
call_back(b, "log", [x], [])
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Final, NamedTuple

import numpy as np

from tensorweld.errors import ArgumentError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Types, Value
from tensorweld.ir.ops.effects import PYTHON, CustomCall
from tensorweld.ir.sizes import Size
from tensorweld.ir.types import Array, DType, TensorType

_OPEN: Final = 1 << 62  # No array is so long.
_DTYPES: Final = list(DType)
_FUNCTIONS: Final[dict[str, Callable[..., Any]]] = {}
_provided = ContextVar[Mapping[str, Callable[..., Any]]]("provided")


def register(name: str, function: Callable[..., Any]) -> None:
    """The function takes an array for each operand, which it may keep, and returns a sequence of results."""
    if _FUNCTIONS.setdefault(name, function) is not function:  # Compiled code is shared by digest.
        raise ArgumentError(f"another function is registered as {name!r}", fix="choose another name")


@contextmanager
def provided(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Names functions only for the programs that this thread loads or evaluates meanwhile."""
    token = _provided.set(functions)
    try:
        yield
    finally:
        _provided.reset(token)


def callback(name: str, operands: Types, results: Types) -> CustomCall:
    """The op that calls the function of this name. Its attributes spell out the types."""
    spelt = (number for x in (*operands, *results) for number in (_DTYPES.index(x.dtype), x.rank, *x.shape))
    return CustomCall(PYTHON + name, tuple(results), (len(operands), *spelt))


def call_back(b: Builder, name: str, operands: Sequence[Value], results: Types) -> list[Value]:
    """Adds such a call. Symbolic sizes are spelt as open, and their values follow as one more operand."""
    sizes = [
        size for x in (*(x.type for x in operands), *results) for size in x.shape if isinstance(size, Size)
    ]
    if sizes:
        table = b.add(ops.Concatenate(0), *(b.full(size, DType.I64, (1,)) for size in sizes))
        operands = [*operands, table]
    op = callback(name, [x.type for x in operands], results)
    return b.effect(replace(op, attributes=tuple(map(_spelt, op.attributes))), *operands)


def _spelt(number: int) -> int:
    return _OPEN if isinstance(number, Size) else number


class Callback(NamedTuple):
    name: str
    function: Callable[..., Any]
    operands: Types
    results: Types

    @staticmethod
    def find(target: str, attributes: Sequence[int]) -> "Callback":
        """Takes those of an op that `callback` made."""
        name = target.removeprefix(PYTHON)
        if (function := _provided.get({}).get(name, _FUNCTIONS.get(name))) is None:
            problem = f"the program calls the Python function {name!r}, which this process has not registered"
            raise ArgumentError(problem, fix="register it before the program is compiled")
        count, *spelt = attributes
        types = list(_read_types(iter(spelt)))
        return Callback(name, function, types[:count], types[count:])

    @property
    def is_open(self) -> bool:
        return any(_OPEN in x.shape for x in (*self.operands, *self.results))

    def sized(self, table: Array) -> "Callback":
        """For one call of an open one, given its last operand, which is then left out."""
        sizes = iter(table.tolist())
        operands, results = (
            [TensorType(x.dtype, tuple(next(sizes) if n == _OPEN else n for n in x.shape)) for x in types]
            for types in (self.operands[:-1], self.results)
        )
        return self._replace(operands=operands, results=results)

    def call(self, arrays: Sequence[Array]) -> list[Array]:
        if self.is_open:
            return self.sized(arrays[-1]).call(arrays[:-1])
        returned = self.function(*(x.copy() for x in arrays))
        listed = returned if isinstance(returned, tuple | list) else [] if returned is None else [returned]
        results = [np.asarray(x) for x in listed]
        if [(x.dtype, x.shape) for x in results] != [(x.dtype.numpy, x.shape) for x in self.results]:
            shown = ", ".join(f"{x.dtype}{list(x.shape)}" for x in results)
            problem = f"the Python function {self.name!r} must return {list(self.results)}, not [{shown}]"
            raise ArgumentError(problem, fix="return arrays of the types that the call declares")
        return results


def _read_types(numbers: Iterator[int]) -> Iterator[TensorType]:
    for dtype in numbers:
        yield TensorType(_DTYPES[dtype], tuple(itertools.islice(numbers, next(numbers))))
