"""The builtin function through which Python calls every compiled program.

It is compiled once, and reads what differs between programs from a Program record. Functions that
give a Python object follow CPython's convention: a new reference, or null with an exception set.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import BuiltinFunctionType
from typing import Any, Final

import numpy as np

from tensorweld.errors import LimitError
from tensorweld.runtime.abi import STATUS_OK
from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.loader import once
from tensorweld.runtime.native import cpython
from tensorweld.runtime.native.buffers import aligned_data, take_block
from tensorweld.runtime.native.cpython import TUPLE_ITEMS, Ndarray, Object
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.records import Context, Program, Tensor
from tensorweld.runtime.native.signals import interrupted, release_gil, take_gil

_WRITABLE = cpython.WRITEABLE | cpython.ALIGNED


@dataclass(frozen=True, slots=True)
class Trampoline:
    bind: Callable[[tuple[int, object]], Callable[..., Any]]  # Takes a Program's address and its owner.
    serial_for: int  # The address of a `parallel_for` that stays on the calling thread.


@once
def trampoline() -> Trampoline:
    cpython.require_known_layout()
    call_address, serial_address = TRAMPOLINE_CODE.load()
    return Trampoline(cpython.builtin_maker("compiled_program", call_address), serial_address)


def program_of(call: Callable[..., Any]) -> int | None:
    """The address of the Program that a function from `bind` runs. None for any other function."""
    bound: Any = getattr(call, "__self__", None)
    return int(bound[0]) if isinstance(call, BuiltinFunctionType) else None


def call_program(b: Builder, self: Word, arguments: Word, count: Word) -> Word:
    program = cpython.call(b, "PyLong_AsVoidPtr", self[TUPLE_ITEMS])
    mode = b.enter_ieee_mode()
    with b.when(b.call(_arguments_fit, program, arguments, count)):
        results = b.call(_run, program, arguments)
        b.leave_ieee_mode(mode)
        b.give(results)
    results = b.call(_convert_and_run, program, arguments, count)
    b.leave_ieee_mode(mode)
    return results


def _convert_and_run(b: Builder, program: Word, arguments: Word, count: Word) -> Word:
    converted = cpython.call(b, "PyObject_Vectorcall", program[Program.CONVERT], arguments, count, 0)
    with b.when(converted.equals(0)):
        b.give(0)
    results = b.call(_run, program, converted + TUPLE_ITEMS)
    cpython.call(b, "Py_DecRef", converted)
    return results


def serial_for(b: Builder, context: Word, task: Word, closure: Word, count: Word) -> None:
    with b.when(count > 0):
        b.call(task, closure, 0, count, 0)


TRAMPOLINE_CODE: Final = Permanent(call_program, serial_for)


def _arguments_fit(b: Builder, program: Word, arguments: Word, count: Word) -> int:
    """Whether the entry can read the arguments as they are."""

    def refuse_if(condition: Word) -> None:
        with b.when(condition):
            b.give(False)

    refuse_if(count.differs(program[Program.INPUT_COUNT]))
    with b.loop(count) as index:
        array, tensor = arguments[index * WORD], program[Program.INPUTS][index * WORD]
        refuse_if(array[Object.TYPE].differs(cpython.constant(b, np.ndarray)))
        refuse_if(array[Ndarray.DTYPE].differs(tensor[Tensor.DTYPE]))
        refuse_if((array.load_int(Ndarray.FLAGS) & cpython.C_CONTIGUOUS).equals(0))
        rank = tensor[Tensor.RANK]
        refuse_if(array.load_int(Ndarray.RANK).differs(rank))
        with b.loop(rank) as axis:
            refuse_if(array[Ndarray.SHAPE][axis * WORD].differs(tensor[Tensor.SHAPE][axis * WORD]))
    with b.loop(count) as index, b.when(program[Program.INPUTS][index * WORD][Tensor.ALIAS].equals(index)):
        refuse_if(b.call(_may_write, program, arguments, index).equals(0))
    return True


def _may_write(b: Builder, program: Word, arguments: Word, position: Word) -> int:
    """Whether an argument is writable and aligned, and overlaps no other."""

    def span(index: Word) -> tuple[Word, Word]:
        start = arguments[index * WORD][Ndarray.DATA]
        return start, start + program[Program.INPUTS][index * WORD][Tensor.NBYTES]

    start, end = span(position)
    with b.loop(program[Program.INPUT_COUNT]) as index:
        other_start, other_end = span(index)
        with b.when(index.differs(position) & (other_start < end) & (start < other_end)):
            b.give(False)
    with b.when((arguments[position * WORD].load_int(Ndarray.FLAGS) & _WRITABLE).differs(_WRITABLE)):
        b.give(False)
    return True


def _run(b: Builder, program: Word, arrays: Word) -> Word:
    """The tuple of results for arguments that fit."""
    results = b.call(_new_results, program, arrays)
    with b.when(results.equals(0)):
        b.give(b.call(_allocation_failed, program))
    scratch = b.call(take_block, program[Program.SCRATCH])
    with b.when(scratch.equals(0)):
        cpython.call(b, "Py_DecRef", results)
        b.give(b.call(_allocation_failed, program))
    inputs = _data_pointers(b, arrays, program[Program.INPUT_COUNT])
    outputs = _data_pointers(b, results + TUPLE_ITEMS, program[Program.OUTPUT_COUNT])
    succeeded = b.call(_enter, program, inputs, outputs, aligned_data(scratch))
    cpython.call(b, "Py_DecRef", scratch)
    with b.when(succeeded):
        b.give(results)
    cpython.call(b, "Py_DecRef", results)
    return b.word(0)


def _data_pointers(b: Builder, arrays: Word, count: Word) -> Word:
    pointers = b.stack(count)
    with b.loop(count) as index:
        pointers[index * WORD] = arrays[index * WORD][Ndarray.DATA]
    return pointers


def _new_results(b: Builder, program: Word, arrays: Word) -> Word:
    count = program[Program.OUTPUT_COUNT]
    results = cpython.call(b, "PyTuple_New", count)
    with b.when(results), b.loop(count) as index:
        array = b.call(_new_result, program[Program.OUTPUTS][index * WORD], arrays)
        with b.when(array.equals(0)):
            cpython.call(b, "Py_DecRef", results)
            b.give(0)
        results[index * WORD + TUPLE_ITEMS] = array
    return results


def _new_result(b: Builder, tensor: Word, arrays: Word) -> Word:
    with b.when(tensor[Tensor.ALIAS].differs(-1)):
        b.give(cpython.call(b, "Py_NewRef", arrays[tensor[Tensor.ALIAS] * WORD]))
    pool = tensor[Tensor.BUFFER_POOL]
    with b.when(pool.equals(0)):
        b.give(b.call(_new_array, tensor, 0, 0))
    block = b.call(take_block, pool)
    with b.when(block.equals(0)):
        b.give(0)
    array = b.call(_new_array, tensor, aligned_data(block), cpython.C_CONTIGUOUS | _WRITABLE)
    with b.when(array.equals(0)):
        cpython.call(b, "Py_DecRef", block)
        b.give(0)
    cpython.call(b, "PyArray_SetBaseObject", array, block)  # Takes the reference. Never fails on a new array.
    return array


def _new_array(b: Builder, tensor: Word, data: Word, flags: Word) -> Word:
    ndarray, dtype = cpython.constant(b, np.ndarray), cpython.call(b, "Py_NewRef", tensor[Tensor.DTYPE])
    rank, shape = tensor[Tensor.RANK], tensor[Tensor.SHAPE]
    return cpython.call(b, "PyArray_NewFromDescr", ndarray, dtype, rank, shape, 0, data, flags, 0)


def _allocation_failed(b: Builder, program: Word) -> int:
    # Allocating can run Python code, so the exception may be a KeyboardInterrupt instead.
    with b.when(cpython.call(b, "PyErr_ExceptionMatches", cpython.constant(b, MemoryError)).as_int()):
        cpython.call(b, "PyErr_Clear")
        cpython.call(b, "PyErr_SetObject", cpython.constant(b, LimitError), program[Program.OUT_OF_MEMORY])
    return 0


def new_context(b: Builder, program: Word) -> Word:
    """For one call, by a thread that holds the GIL."""
    context = b.stack(len(Context))
    context[Context.PARALLEL_FOR] = program[Program.PARALLEL_FOR]
    context[Context.INTERRUPTED] = b.address(interrupted)
    context[Context.CALLS] = program[Program.CALLS]
    context[Context.THREADS] = program[Program.THREADS]
    for field in Context.THREAD_STATE, Context.NEXT_CHECK, Context.RAISED, Context.IS_SHARING:
        context[field] = 0
    return context


def _enter(b: Builder, program: Word, inputs: Word, outputs: Word, scratch: Word) -> int:
    """Run the entry, and say whether it succeeded. If not, an exception is set."""
    context = new_context(b, program)
    with b.when(program[Program.RELEASE_GIL]):
        release_gil(b, context)
    status = b.call(program[Program.ENTRY], inputs, outputs, program[Program.WEIGHTS], scratch, context)
    take_gil(b, context)
    with b.when(context[Context.RAISED]):
        b.give(False)
    with b.when(status.as_int().differs(STATUS_OK)):
        number = cpython.call(b, "PyLong_FromLong", status.as_int())
        with b.when(number):
            cpython.call(b, "PyObject_CallOneArg", program[Program.FAIL], number)
            cpython.call(b, "Py_DecRef", number)
        b.give(False)
    return True
