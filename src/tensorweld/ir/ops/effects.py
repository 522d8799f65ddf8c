"""Effects: checks that fail a call, and calls out of the program.

Each effect takes a token first and gives the next one first. Loops and branches pass the token like any other
value, and the last goes to the `Check` that ends the program. So to the passes it is plain data flow that no
effect may be dropped, merged, hoisted or reordered. `Builder` does the threading.

A token is also the program's status: an i32 that is 0 until a check fails, and then that failure's number. A
back end may compute it as data, or may return at the first failure, as `passes/status.py` explains.
"""

from dataclasses import dataclass
from enum import Enum

import numpy as np

from tensorweld import errors
from tensorweld.ir.graph import Graph, Op, Regions, Types
from tensorweld.ir.ops.collective import refuse_collectives
from tensorweld.ir.types import DType, TensorType

TOKEN = TensorType(DType.I32)
PYTHON = "python."  # How the target of a call to Python begins.
REPEATABLE = PYTHON + "repeatable."  # The front end takes such a call back if the program must start again.
DRAW = REPEATABLE + "draw."  # Random numbers, for which a CPU has native code.


class BadMatrixError(errors.TensorweldError, np.linalg.LinAlgError):
    """A matrix is singular, or is not positive definite."""


class Fault(Enum):
    INDEX = errors.BadIndexError
    VALUE = errors.BadValueError
    MATRIX = BadMatrixError
    OVERFLOW = errors.BadIntegerError
    DIVISOR = errors.BadDivisorError
    FLOAT = errors.BadFloatError


def copy_of(error: BaseException) -> BaseException:
    """With no traceback. Its class is not called, as that may take other arguments than it keeps."""
    made = type(error).__new__(type(error), *error.args)
    made.args = error.args
    vars(made).update(vars(error))
    return made


@dataclass(frozen=True, slots=True)
class Failure:
    """One way in which a call can go wrong."""

    fault: Fault
    problem: str
    where: errors.Location | None = None
    fix: str = ""
    raised: BaseException | None = None  # What the user's own code raises, in the process that traced it.

    def error(self) -> BaseException:
        if self.raised is not None:
            return copy_of(self.raised)
        error: errors.TensorweldError = self.fault.value(self.problem, where=self.where, fix=self.fix)
        return error


@dataclass(frozen=True, slots=True)
class Effect(Op):
    """The base of the ops that take and give a token."""


@dataclass(frozen=True, slots=True)
class Assert(Effect):
    """Operands: the token and a boolean. If that is false, the status becomes `number` unless it is set."""

    number: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        if list(operands) != [TOKEN, TensorType(DType.BOOL)] or self.number < 1:
            raise errors.ShapeError("an assertion needs a token, a scalar boolean and a number from 1 up")
        return [TOKEN]


@dataclass(frozen=True, slots=True)
class CustomCall(Effect):
    """Calls a function outside the program, between kernels, as `runtime/abi.py` describes.

    The function is found when the program is loaded, from `target` and `attributes`. So the code holds no
    address, and can be kept on disk.
    """

    target: str
    results: tuple[TensorType, ...]  # After the token.
    attributes: tuple[int, ...] = ()

    def infer(self, operands: Types, regions: Regions) -> Types:
        if list(operands[:1]) != [TOKEN]:
            raise errors.ShapeError("a custom call takes a token first")
        return [TOKEN, *self.results]


@dataclass(frozen=True, slots=True)
class Check(Op):
    """Operands: the last token, then the program's results. A status of n above 0 raises failure n - 1.

    It can only be the last node of a whole program.
    """

    failures: tuple[Failure, ...]

    def infer(self, operands: Types, regions: Regions) -> Types:
        if list(operands[:1]) != [TOKEN]:
            raise errors.ShapeError("a check needs a scalar i32 status")
        return operands[1:]

    def failure(self, status: int) -> Failure:
        """A status out of range picks the last."""
        return self.failures[status - 1 if 0 < status <= len(self.failures) else -1]


def calls_python(op: Op) -> bool:
    return isinstance(op, CustomCall) and op.target.startswith(PYTHON)


def draws(op: Op) -> bool:
    return isinstance(op, CustomCall) and op.target.startswith(DRAW)


def refuse_python(graph: Graph, who: str) -> None:
    for node in graph.all_nodes():
        if calls_python(node.op):
            raise errors.UnsupportedError(
                f"{who} cannot take a program that calls Python",
                where=node.where,
                fix="only plain calls on the cpu and reference back ends can call Python",
            )


def refuse_custom_calls(graph: Graph, who: str) -> None:
    """Takes a graph from a front end, whose collectives would become custom calls."""
    refuse_collectives(graph, who)
    refuse_python(graph, who)
