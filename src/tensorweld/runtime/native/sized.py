"""The builtin function through which Python calls every program that has symbolic sizes.

It is `trampoline.py` with a table of sizes, and gives None for a call that the code is not for. Programs
without symbols never load it.
"""

from collections.abc import Callable
from enum import auto
from typing import Any, Final, NamedTuple

from tensorweld.runtime.abi import ALIGNED_RESULT_BYTES, STATUS_OK, STATUS_OTHER_SIZES
from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.loader import once
from tensorweld.runtime.native import cpython, trampoline
from tensorweld.runtime.native.buffers import take_sized_block
from tensorweld.runtime.native.cpython import TUPLE_ITEMS, List, Ndarray
from tensorweld.runtime.native.formulas import follow_steps
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.records import Context, Program, Record, Tensor

_IDLE_CALLS: Final = 16  # After this many in a row that use under half of the memory, it is given back.
_KEPT_BYTES: Final = 1 << 20  # No less is worth giving back.
_ANY_LENGTH: Final = 1 << 62


class Sized(Record):
    """What a program with symbols has besides its Program, in whose Tensors SHAPE and NBYTES are slots."""

    PROGRAM = auto()
    TABLE = auto()  # What a call's table starts as.
    TABLE_WORDS = auto()
    LATEST = auto()  # The table as the last shapes that passed left it, which holds if IS_LATEST_VALID.
    IS_LATEST_VALID = auto()
    BEFORE = auto()  # The steps that bind and test the symbols, and size the memory.
    AFTER = auto()  # Those that give the shapes which the data decides, or null if there are none.
    RESERVED = auto()  # For each result that has such a shape, a flat Tensor of its bound; otherwise null.
    SCRATCH_BYTES = auto()  # A slot, as are the next two.
    CALL_BYTES = auto()
    WORK = auto()
    BRIEF_WORK = auto()  # A call with no more keeps the GIL.
    REPLANNED = auto()  # A Python list of functions to try first.
    UNSAMPLED = auto()  # The work that may be done before the next call of SAMPLE.
    SAMPLE = auto()  # A Python function of a table's address.
    GROW = auto()  # Another, for STATUS_OTHER_SIZES. It says whether to run the program again.
    MOST_SCRATCH = auto()
    PEAK_BYTES = auto()  # Of a call, since the pools were last emptied.
    SMALL_CALLS = auto()  # The latest ones in a row that were far below it.
    EMPTY_POOLS = auto()  # A Python function.


class SizedBuiltins(NamedTuple):
    """Each takes the address of a Sized and its owner, and gives a builtin function."""

    call: Callable[[tuple[int, object]], Callable[..., Any]]
    accepts: Callable[[tuple[int, object]], Callable[..., Any]]


@once
def sized_builtins() -> SizedBuiltins:
    return SizedBuiltins(*map(cpython.builtin_maker, ("sized_program", "accepts"), SIZED_CODE.load()))


def call_sized(b: Builder, self: Word, arguments: Word, count: Word) -> Word:
    sized = cpython.call(b, "PyLong_AsVoidPtr", self[TUPLE_ITEMS])
    others = sized[Sized.REPLANNED]
    with b.loop(others[List.LENGTH]) as index:
        results = cpython.call(
            b, "PyObject_Vectorcall", others[List.ITEMS][index * WORD], arguments, count, 0
        )
        with b.when(results.differs(_none(b))):
            b.give(results)
        cpython.call(b, "Py_DecRef", results)
    mode = b.enter_ieee_mode()
    results = b.call(_call, sized, arguments, count)
    b.leave_ieee_mode(mode)
    return results


def accepts_sizes(b: Builder, self: Word, arguments: Word, count: Word) -> Word:
    """Whether the code is for the shapes of these arrays, which must have the right ranks."""
    sized = cpython.call(b, "PyLong_AsVoidPtr", self[TUPLE_ITEMS])
    return cpython.call(
        b, "PyBool_FromLong", b.call(_bind, sized, arguments, b.stack(sized[Sized.TABLE_WORDS]))
    )


SIZED_CODE: Final = Permanent(call_sized, accepts_sizes, is_hot=True)


def _none(b: Builder) -> Word:
    return b.external("python", "_Py_NoneStruct")


def _copy(b: Builder, destination: Word, source: Word, nbytes: Word) -> None:
    b.call("memcpy", destination, source, nbytes, signature="word word word word")


def _miss(b: Builder) -> Word:
    return cpython.call(b, "Py_NewRef", _none(b))


def _call(b: Builder, sized: Word, arguments: Word, count: Word) -> Word:
    program = sized[Sized.PROGRAM]
    with b.when(b.call(_are_readable, program, arguments, count)):
        b.give(b.call(_bind_and_run, sized, arguments, False))
    return b.call(_convert_and_bind, sized, arguments, count)


def _convert_and_bind(b: Builder, sized: Word, arguments: Word, count: Word) -> Word:
    convert = sized[Sized.PROGRAM][Program.CONVERT]
    converted = cpython.call(b, "PyObject_Vectorcall", convert, arguments, count, 0)
    with b.when(converted.equals(0) | converted.equals(_none(b))):
        b.give(converted)
    results = b.call(_bind_and_run, sized, converted + TUPLE_ITEMS, True)
    cpython.call(b, "Py_DecRef", converted)
    return results


def _are_readable(b: Builder, program: Word, arguments: Word, count: Word) -> int:
    with b.when(count.differs(program[Program.INPUT_COUNT])):
        b.give(False)
    with b.loop(count) as index:
        trampoline.refuse_unreadable(b, arguments[index * WORD], program[Program.INPUTS][index * WORD])
    return True


def _bind_and_run(b: Builder, sized: Word, arrays: Word, is_converted: Word) -> Word:
    program, table = sized[Sized.PROGRAM], b.stack(sized[Sized.TABLE_WORDS])
    with b.forever():
        with b.when(b.call(_bind, sized, arrays, table).equals(0)):
            b.give(_miss(b))
        with (
            b.when(is_converted.equals(0)),
            b.when(b.call(trampoline.may_donate, program, arrays, table).equals(0)),
        ):
            b.give(b.call(_convert_and_bind, sized, arrays, program[Program.INPUT_COUNT]))
        with b.when(b.call(_keep_accounts, sized, table).equals(0)):
            b.give(0)
        results = b.call(_run_sized, sized, arrays, table)
        b.break_if(results.differs(_none(b)))
        verdict = b.call(_tell, sized[Sized.GROW], table)
        with b.when(verdict.equals(0) | verdict.equals(_none(b))):
            b.give(verdict)
        cpython.call(b, "Py_DecRef", verdict)
    return results


def _bind(b: Builder, sized: Word, arrays: Word, table: Word) -> int:
    """Fills the table, and says whether the code is for these sizes."""
    program, latest, nbytes = sized[Sized.PROGRAM], sized[Sized.LATEST], sized[Sized.TABLE_WORDS] * WORD
    with b.when(sized[Sized.IS_LATEST_VALID]), b.when(b.call(_have_shapes, program, arrays, latest)):
        _copy(b, table, latest, nbytes)
        b.give(True)
    _copy(b, table, sized[Sized.TABLE], nbytes)
    with b.when(b.call(follow_steps, sized[Sized.BEFORE], table, arrays).equals(0)):
        b.give(False)
    with b.when(b.call(_have_shapes, program, arrays, table).equals(0)):
        b.give(False)
    _copy(b, latest, table, nbytes)  # The GIL is held throughout.
    sized[Sized.IS_LATEST_VALID] = True
    return True


def _have_shapes(b: Builder, program: Word, arrays: Word, table: Word) -> int:
    with b.loop(program[Program.INPUT_COUNT]) as index:
        tensor = program[Program.INPUTS][index * WORD]
        trampoline.refuse_other_shape(b, arrays[index * WORD], tensor, table + tensor[Tensor.SHAPE])
    return True


def _tell(b: Builder, function: Word, table: Word) -> Word:
    """What a Python function gives for the table's address."""
    address = cpython.call(b, "PyLong_FromVoidPtr", table)
    with b.when(address.equals(0)):
        b.give(0)
    result = cpython.call(b, "PyObject_CallOneArg", function, address)
    cpython.call(b, "Py_DecRef", address)
    return result


def _keep_accounts(b: Builder, sized: Word, table: Word) -> int:
    """Notes the work and memory of a call that is about to run. With False, an exception is set."""

    def check(result: Word) -> None:
        with b.when(result.equals(0)):
            b.give(False)
        cpython.call(b, "Py_DecRef", result)

    sized[Sized.UNSAMPLED] = left = sized[Sized.UNSAMPLED] - table[sized[Sized.WORK]]
    with b.when(left < 0):
        check(b.call(_tell, sized[Sized.SAMPLE], table))
    sized[Sized.MOST_SCRATCH] = b.maximum(table[sized[Sized.SCRATCH_BYTES]], sized[Sized.MOST_SCRATCH])
    used = table[sized[Sized.CALL_BYTES]]
    sized[Sized.PEAK_BYTES] = peak = b.maximum(used, sized[Sized.PEAK_BYTES])
    is_small = (peak > used * 2) & (peak > _KEPT_BYTES)
    sized[Sized.SMALL_CALLS] = small_calls = b.select(is_small, sized[Sized.SMALL_CALLS] + 1, 0)
    with b.when(small_calls >= _IDLE_CALLS):
        sized[Sized.PEAK_BYTES] = sized[Sized.SMALL_CALLS] = 0
        check(cpython.call(b, "PyObject_CallNoArgs", sized[Sized.EMPTY_POOLS]))
    return True


def _run_sized(b: Builder, sized: Word, arrays: Word, table: Word) -> Word:
    """The tuple of results, or for STATUS_OTHER_SIZES a borrowed None."""
    program = sized[Sized.PROGRAM]
    results = b.call(_reserve_results, sized, arrays, table)
    with b.when(results.equals(0)):
        b.give(b.call(trampoline.allocation_failed, program))

    def abandon(instead: Callable[[], Word]) -> None:
        cpython.call(b, "Py_DecRef", results)
        b.give(instead())

    scratch = b.call(
        take_sized_block, program[Program.SCRATCH], table[sized[Sized.SCRATCH_BYTES]], _ANY_LENGTH
    )
    with b.when(scratch.equals(0)):
        abandon(lambda: b.call(trampoline.allocation_failed, program))
    context = trampoline.new_context(b, program)
    context[Context.SIZES] = table
    is_long = table[sized[Sized.WORK]] > sized[Sized.BRIEF_WORK]
    status = trampoline.enter(b, program, context, is_long, arrays, results, scratch)
    with b.when(context[Context.RAISED]):
        abandon(lambda: b.word(0))
    with b.when(status.equals(STATUS_OTHER_SIZES)):
        abandon(lambda: _none(b))
    with b.when(status.differs(STATUS_OK)):
        abandon(lambda: b.call(trampoline.raise_failure, program, status))
    with b.when(sized[Sized.AFTER]), b.when(b.call(_shape_results, sized, results, table).equals(0)):
        abandon(lambda: b.call(trampoline.allocation_failed, program))
    return results


def _reserve_results(b: Builder, sized: Word, arrays: Word, table: Word) -> Word:
    program = sized[Sized.PROGRAM]

    def new_result(index: Word) -> Word:
        reserved = sized[Sized.RESERVED][index * WORD]
        tensor = b.select(reserved, reserved, program[Program.OUTPUTS][index * WORD])
        return b.call(_new_sized_result, tensor, arrays, table)

    return trampoline.new_tuple(b, program[Program.OUTPUT_COUNT], new_result)


def _new_sized_result(b: Builder, tensor: Word, arrays: Word, table: Word) -> Word:
    trampoline.give_aliased(b, tensor, arrays)
    shape, nbytes = table + tensor[Tensor.SHAPE], table[tensor[Tensor.NBYTES]]
    with b.when(nbytes < ALIGNED_RESULT_BYTES):
        b.give(b.call(trampoline.new_array, tensor, shape, 0, 0))
    block = b.call(take_sized_block, tensor[Tensor.BUFFER_POOL], nbytes, nbytes * 2)
    return b.call(trampoline.array_in_block, tensor, shape, block)


def _shape_results(b: Builder, sized: Word, results: Word, table: Word) -> int:
    """Replaces each reserved result by the real one, or by a copy if that uses under half of it."""
    program = sized[Sized.PROGRAM]
    b.call(follow_steps, sized[Sized.AFTER], table, 0)  # Each size is within a bound that has been tested.
    with (
        b.loop(program[Program.OUTPUT_COUNT]) as index,
        b.when(sized[Sized.RESERVED][index * WORD]),
    ):
        tensor, flat = program[Program.OUTPUTS][index * WORD], results[index * WORD + TUPLE_ITEMS]
        array = b.call(_shaped, tensor, flat, table)
        with b.when(array.equals(0)):
            b.give(False)
        results[index * WORD + TUPLE_ITEMS] = array
        cpython.call(b, "Py_DecRef", flat)
    return True


def _shaped(b: Builder, tensor: Word, flat: Word, table: Word) -> Word:
    nbytes = table[tensor[Tensor.NBYTES]]
    with b.when(nbytes >= ALIGNED_RESULT_BYTES), b.when(nbytes * 2 >= flat[Ndarray.BASE][Ndarray.SHAPE][0]):
        block = cpython.call(b, "Py_NewRef", flat[Ndarray.BASE])
        b.give(b.call(trampoline.array_in_block, tensor, table + tensor[Tensor.SHAPE], block))
    array = b.call(_new_sized_result, tensor, 0, table)
    with b.when(array):
        _copy(b, array[Ndarray.DATA], flat[Ndarray.DATA], nbytes)
    return array
