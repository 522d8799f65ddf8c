"""Errors met while a branch or a loop body is traced, which a call raises only if it gets there."""

import dis
from typing import Any, Final

import numpy as np

from tensorweld.errors import Location, TensorweldError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fault
from tensorweld.ir.ops.effects import copy_of
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.errors import BadTypeError, is_users, raised_at, refuse
from tensorweld.numpy.handlers import uncaught, would_be_caught
from tensorweld.numpy.texts import holds_traced
from tensorweld.numpy.trace import active

# These follow from values, and not from something that tracing lacks.
_OF_VALUES: Final = (ArithmeticError, LookupError, NameError, ValueError)


def is_programs(error: Exception) -> bool:
    """Whether plain Python would raise it too."""
    cause = error.__cause__ or (None if error.__context__ is active().handled else error.__context__)
    if isinstance(cause, UnsupportedError):
        return False
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    is_users_own = last is not None and is_users(last.tb_frame.f_globals.get("__name__"))
    if last and is_users_own and last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]:
        return True
    is_numpys = isinstance(error, BadTypeError) and cause is None
    return (is_numpys or isinstance(error, _OF_VALUES)) and not holds_traced(error)


def passing(error: Exception, leave: Any) -> Exception:
    """For an error on its way out of a `with`, whose `__exit__` cannot be run for one path only."""
    is_harmless = isinstance(getattr(leave, "__self__", None), np.errstate)
    return error if is_harmless or not is_programs(error) else _uncaught(error)


def refuse_if_caught(error: Exception) -> None:
    """By an `except` in a function that has called this one."""
    if would_be_caught(type(error)):
        raise _uncaught(error)


def _uncaught(error: Exception) -> Exception:
    refusal = uncaught(type(error))
    refusal.where = raised_at(error) or refusal.where
    return refusal


def fail_unless(holds: Tensor, error: Exception) -> None:
    trace = active()
    fault = next((x for x in Fault if type(error) is x.value), None)
    if isinstance(error, TensorweldError) and fault:
        failure = ops.Failure(fault, error.problem, error.where, error.fix)
    else:
        where: Location | None = raised_at(error) or trace.builder.where
        if holds_traced(error):
            raise refuse("the message of this error has a traced value in it", "leave the value out")
        problem = f"{type(error).__name__}: {error}"
        failure = ops.Failure(Fault.VALUE, problem, where, raised=copy_of(error))
    trace.check(holds, failure)
