"""The GIL during a call, and how a long call notices Ctrl-C."""

from typing import Final

from tensorweld.errors import UnsupportedError
from tensorweld.runtime.builder import Builder, Word
from tensorweld.runtime.native import cpython
from tensorweld.runtime.native.records import Context
from tensorweld.runtime.os import calls

SIGNAL_CHECK_NS: Final = 100_000_000  # Taking the GIL from a busy thread costs 5 ms each time.


def interrupted(b: Builder, context: Word) -> Word:
    """Now and then, run Python's signal handlers. Say whether one has raised an exception.

    Any thread of the call may ask, but Python runs handlers only on the main one.
    """
    with b.when(context[Context.THREAD_STATE].equals(0)):
        release_gil(b, context)  # The call has turned out to be long.
    raised, now, due = context.load_atomic(Context.RAISED), calls.now(b), context[Context.NEXT_CHECK]
    with b.when((now < due) | raised.differs(0)):
        b.give(raised)
    with b.when(calls.is_main_thread(b)):
        with b.when(due):  # The first poll only starts the clock, which a short call never reads.
            _run_handlers(b, context)
        context[Context.NEXT_CHECK] = calls.now(b) + SIGNAL_CHECK_NS
    return context.load_atomic(Context.RAISED)


def _run_handlers(b: Builder, context: Word) -> None:
    take_gil(b, context)
    process = calls.process(b)
    context.publish(Context.RAISED, cpython.call(b, "PyErr_CheckSignals").as_int() & 1)
    has_lost_workers = calls.process(b).differs(process) & context[Context.IS_SHARING].differs(0)
    with b.when(has_lost_workers & context[Context.RAISED].equals(0)):
        problem = b.text("a signal handler forked during a threaded call, which the child cannot finish")
        cpython.call(b, "PyErr_SetString", cpython.constant(b, UnsupportedError), problem)
        context[Context.RAISED] = True
    release_gil(b, context)


def release_gil(b: Builder, context: Word) -> None:
    context[Context.THREAD_STATE] = cpython.call(b, "PyEval_SaveThread")


def take_gil(b: Builder, context: Word) -> None:
    state = context[Context.THREAD_STATE]
    with b.when(state):
        cpython.call(b, "PyEval_RestoreThread", state)
