"""Lets a front end make a call fail, as when an index is out of range."""

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.types import DType
from tensorweld.library.tensor import Tensor, where


def first_failure(earlier: Value | None, own: Tensor) -> Value:
    """The status after two steps, from that of each."""
    return own.value if earlier is None else where(own.wrap(earlier) == 0, own, own.wrap(earlier)).value


class Checks:
    """The failures of one program. A status is an i32 scalar, or None while nothing can have failed.

    The front end threads the status through its loops and branches as one more value, and should end a
    loop once it is not 0. The program runs on after a failure, with its indices clamped.
    """

    def __init__(self) -> None:
        self._numbers: dict[ops.Failure, int] = {}

    def require(self, status: Value | None, holds: Tensor, failure: ops.Failure) -> Value:
        """The new status. The call fails unless every element of `holds` is true; the first failure wins."""
        b = holds.b
        number = Tensor(b, b.full(self._numbers.setdefault(failure, len(self._numbers) + 1), DType.I32))
        fine = holds.reduce(ops.Fn.AND, tuple(range(holds.rank))) if holds.rank else holds
        return first_failure(status, where(fine, 0, number))

    def finish(self, b: Builder, status: Value | None, results: Sequence[Value]) -> Graph:
        """The whole program."""
        if status is None or not self._numbers:
            return b.finish(results)
        return b.finish(b.node(ops.Check(tuple(self._numbers)), [status, *results]))
