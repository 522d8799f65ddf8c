"""Errors met while a branch or a loop body is traced, which a call raises only if it gets there."""

import dis
from typing import Final

from tensorweld.errors import Location, TensorweldError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fault
from tensorweld.ir.ops.effects import copy_of
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.errors import is_users, raised_at, refuse
from tensorweld.numpy.texts import holds_traced
from tensorweld.numpy.trace import active

# These follow from values, and not from something that tracing lacks.
_OF_VALUES: Final = (ArithmeticError, LookupError, NameError, ValueError)


def is_programs(error: BaseException) -> bool:
    """Whether plain Python would raise it too."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    is_users_own = last is not None and is_users(last.tb_frame.f_globals.get("__name__"))
    if last and is_users_own and last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]:
        return True
    return isinstance(error, _OF_VALUES)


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
