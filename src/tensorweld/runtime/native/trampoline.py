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

_NAME = "compiled_program"
_WRITABLE = cpython.WRITEABLE | cpython.ALIGNED


@dataclass(frozen=True, slots=True)
class Trampoline:
    bind: Callable[[tuple[int, object]], Callable[..., Any]]  # Takes a Program's address and its owner.
    serial_for: int  # The address of a `parallel_for` that stays on the calling thread.


@once
def trampoline() -> Trampoline:
    cpython.require_known_layout()
    call_address, serial_address = TRAMPOLINE_CODE.load()
    return Trampoline(cpython.builtin_maker(_NAME, call_address), serial_address)


def program_of(call: Callable[..., Any]) -> int | None:
    """The address of the Program that a function from `bind` runs. None for any other function."""
    bound: Any = getattr(call, "__self__", None)
    return int(bound[0]) if isinstance(call, BuiltinFunctionType) and call.__name__ == _NAME else None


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


def _refuse_if(b: Builder, condition: Word) -> None:
    with b.when(condition):
        b.give(False)


def _arguments_fit(b: Builder, program: Word, arguments: Word, count: Word) -> Word:
    """Whether the entry can read the arguments as they are."""
    _refuse_if(b, count.differs(program[Program.INPUT_COUNT]))
    with b.loop(count) as index:
        array, tensor = arguments[index * WORD], program[Program.INPUTS][index * WORD]
        refuse_unreadable(b, array, tensor)
        refuse_other_shape(b, array, tensor, tensor[Tensor.SHAPE])
    return may_donate(b, program, arguments, b.word(0))


def refuse_unreadable(b: Builder, array: Word, tensor: Word) -> None:
    _refuse_if(b, array[Object.TYPE].differs(cpython.constant(b, np.ndarray)))
    _refuse_if(b, array[Ndarray.DTYPE].differs(tensor[Tensor.DTYPE]))
    _refuse_if(b, (array.load_int(Ndarray.FLAGS) & cpython.C_CONTIGUOUS).equals(0))
    _refuse_if(b, array.load_int(Ndarray.RANK).differs(tensor[Tensor.RANK]))


def refuse_other_shape(b: Builder, array: Word, tensor: Word, shape: Word) -> None:
    with b.loop(tensor[Tensor.RANK]) as axis:
        _refuse_if(b, array[Ndarray.SHAPE][axis * WORD].differs(shape[axis * WORD]))


def may_donate(b: Builder, program: Word, arguments: Word, table: Word) -> Word:
    """`table` is that of the sizes, or null if the program has no symbols."""
    inputs = program[Program.INPUTS]
    with (
        b.loop(program[Program.INPUT_COUNT]) as index,
        b.when(inputs[index * WORD][Tensor.ALIAS].equals(index)),
    ):
        _refuse_if(b, b.call(_may_write, program, arguments, index, table).equals(0))
    return b.word(True)


def _may_write(b: Builder, program: Word, arguments: Word, position: Word, table: Word) -> int:
    """Whether an argument is writable and aligned, and overlaps no other."""

    def span(index: Word) -> tuple[Word, Word]:
        start, field = (
            arguments[index * WORD][Ndarray.DATA],
            program[Program.INPUTS][index * WORD] + Tensor.NBYTES,
        )
        return start, start + b.select(table, table + field[0], field)[0]

    start, end = span(position)
    with b.loop(program[Program.INPUT_COUNT]) as index:
        other_start, other_end = span(index)
        _refuse_if(b, index.differs(position) & (other_start < end) & (start < other_end))
    _refuse_if(b, (arguments[position * WORD].load_int(Ndarray.FLAGS) & _WRITABLE).differs(_WRITABLE))
    return True


def _run(b: Builder, program: Word, arrays: Word) -> Word:
    """The tuple of results for arguments that fit."""
    results = b.call(_new_results, program, arrays)
    with b.when(results.equals(0)):
        b.give(b.call(allocation_failed, program))
    scratch = b.call(take_block, program[Program.SCRATCH])
    with b.when(scratch.equals(0)):
        cpython.call(b, "Py_DecRef", results)
        b.give(b.call(allocation_failed, program))
    context = new_context(b, program)
    status = enter(b, program, context, program[Program.RELEASE_GIL], arrays, results, scratch)
    with b.when(context[Context.RAISED].equals(0) & status.equals(STATUS_OK)):
        b.give(results)
    cpython.call(b, "Py_DecRef", results)
    with b.when(context[Context.RAISED].equals(0)):
        b.call(raise_failure, program, status)
    return b.word(0)


def _data_pointers(b: Builder, arrays: Word, count: Word) -> Word:
    pointers = b.stack(count)
    with b.loop(count) as index:
        pointers[index * WORD] = arrays[index * WORD][Ndarray.DATA]
    return pointers


def _new_results(b: Builder, program: Word, arrays: Word) -> Word:
    outputs = program[Program.OUTPUTS]
    return new_tuple(
        b, program[Program.OUTPUT_COUNT], lambda at: b.call(_new_result, outputs[at * WORD], arrays)
    )


def new_tuple(b: Builder, count: Word, new_item: Callable[[Word], Word]) -> Word:
    made = cpython.call(b, "PyTuple_New", count)
    with b.when(made), b.loop(count) as index:
        item = new_item(index)
        with b.when(item.equals(0)):
            cpython.call(b, "Py_DecRef", made)
            b.give(0)
        made[index * WORD + TUPLE_ITEMS] = item
    return made


def _new_result(b: Builder, tensor: Word, arrays: Word) -> Word:
    give_aliased(b, tensor, arrays)
    pool, shape = tensor[Tensor.BUFFER_POOL], tensor[Tensor.SHAPE]
    with b.when(pool.equals(0)):
        b.give(b.call(new_array, tensor, shape, 0, 0))
    return b.call(array_in_block, tensor, shape, b.call(take_block, pool))


def give_aliased(b: Builder, tensor: Word, arrays: Word) -> None:
    """Returns the argument that a result is written over, if there is one."""
    with b.when(tensor[Tensor.ALIAS].differs(-1)):
        b.give(cpython.call(b, "Py_NewRef", arrays[tensor[Tensor.ALIAS] * WORD]))


def array_in_block(b: Builder, tensor: Word, shape: Word, block: Word) -> Word:
    """It takes the reference to the block, which is null if there was no memory for one."""
    with b.when(block.equals(0)):
        b.give(0)
    array = b.call(new_array, tensor, shape, aligned_data(block), cpython.C_CONTIGUOUS | _WRITABLE)
    with b.when(array.equals(0)):
        cpython.call(b, "Py_DecRef", block)
        b.give(0)
    cpython.call(b, "PyArray_SetBaseObject", array, block)  # Never fails on a new array.
    return array


def new_array(b: Builder, tensor: Word, shape: Word, data: Word, flags: Word) -> Word:
    ndarray, dtype = cpython.constant(b, np.ndarray), cpython.call(b, "Py_NewRef", tensor[Tensor.DTYPE])
    return cpython.call(
        b, "PyArray_NewFromDescr", ndarray, dtype, tensor[Tensor.RANK], shape, 0, data, flags, 0
    )


def allocation_failed(b: Builder, program: Word) -> int:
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


def enter(
    b: Builder, program: Word, context: Word, is_long: Word, arrays: Word, results: Word, scratch: Word
) -> Word:
    """Runs the entry, and gives its status. It takes the reference to the block of scratch."""
    inputs = _data_pointers(b, arrays, program[Program.INPUT_COUNT])
    outputs = _data_pointers(b, results + TUPLE_ITEMS, program[Program.OUTPUT_COUNT])
    memory = aligned_data(scratch)
    with b.when(is_long):
        release_gil(b, context)
    status = b.call(program[Program.ENTRY], inputs, outputs, program[Program.WEIGHTS], memory, context)
    take_gil(b, context)
    cpython.call(b, "Py_DecRef", scratch)
    return status.as_int()


def raise_failure(b: Builder, program: Word, status: Word) -> int:
    number = cpython.call(b, "PyLong_FromLong", status)
    with b.when(number):
        cpython.call(b, "PyObject_CallOneArg", program[Program.FAIL], number)
        cpython.call(b, "Py_DecRef", number)
    return 0
