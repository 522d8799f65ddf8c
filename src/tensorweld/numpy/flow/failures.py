"""Errors met while a branch or a loop body is traced, which a call raises only if it gets there."""

import dis
import itertools
import types
from typing import Any, Final

import numpy as np

from tensorweld.errors import Location, TensorweldError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.ops import Fault
from tensorweld.ir.ops.effects import copy_of
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.errors import BadTypeError, is_users, raised_at, refuse, traced_frames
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
    if any(x.f_code.co_exceptiontable and _is_in_try(x.f_code, x.f_lasti) for x in traced_frames()):
        raise _uncaught(error)


def _uncaught(error: Exception) -> Exception:
    problem = (
        f"the data decides whether {type(error).__name__} is raised, so the code around it cannot catch it"
    )
    refusal = refuse(problem, "test the condition with `if`, or handle the error outside the function")
    refusal.where = raised_at(error) or refusal.where
    return refusal


def _is_in_try(code: types.CodeType, offset: int) -> bool:
    listing, seen = dis.Bytecode(code), set()
    while entry := next((x for x in vars(listing)["exception_entries"] if x.start <= offset < x.end), None):
        if entry in seen:
            break
        seen.add(entry)
        rest = (x for x in listing if x.offset >= entry.target)
        offset = next(x.offset for x in rest if x.opname in ("PUSH_EXC_INFO", "POP_EXCEPT", "RERAISE"))
        names = [x.opname for x in itertools.takewhile(lambda x: x.opcode not in dis.hasjrel, rest)]
        if names[:1] == ["POP_TOP"] or "CHECK_EXC_MATCH" in names:
            return True
    return False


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
