"""The one handler through which XLA's runtime calls every compiled program.

The only attribute of a call is a random key, and its low bits index a table of the programs that are loaded.
So an executable that JAX has saved holds no address, and one that has outlived its program fails cleanly.

XLA has released the GIL. A native program runs without it, unless it must call Python or look for Ctrl-C.
"""

import array
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from enum import IntEnum, auto
from typing import Final

import jax

from tensorweld.errors import LimitError, TensorweldError
from tensorweld.runtime.abi import ALIGNMENT, STATUS_OK
from tensorweld.runtime.builder import WORD, Builder, Word, keep_forever
from tensorweld.runtime.loader import once
from tensorweld.runtime.native import cpython
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.records import Context, Program, Record, Tables
from tensorweld.runtime.native.trampoline import new_context
from tensorweld.runtime.os import calls
from tensorweld.runtime.os.machine import HUGE_PAGE, retain_freed_memory

TARGET: Final = "tensorweld"
_SLOTS: Final = 1 << 16  # Linux lets a process have fewer mappings than this, and each program takes some.
_LARGE_BYTES: Final = 2 * HUGE_PAGE  # A buffer of this size holds a whole huge page, wherever it starts.
_UNKNOWN_KEY: Final = (
    "this executable calls code that tensorweld compiled in another process, or has freed; "
    "to serialize an executable, compile it with tensorweld.jax disabled"
)

_table: Final = array.array("q", bytes(_SLOTS * WORD))  # The address of a Binding, or null, for each slot.
_owners: Final[dict[int, int]] = {}  # The key in each slot that is taken.


class _Xla(IntEnum):
    """Byte offsets and constants from xla/ffi/api/c_api.h, whose structs only ever grow at the end."""

    FRAME_EXTENSION = 8
    FRAME_API = 16
    FRAME_ARGUMENT_COUNT = 56
    FRAME_ARGUMENTS = 72
    FRAME_RESULT_COUNT = 96
    FRAME_RESULTS = 112
    FRAME_ATTRIBUTES = 160
    SCALAR_VALUE = 8
    BUFFER_DATA = 24
    API_CREATE_ERROR = 48
    EXTENSION_TYPE = 8
    EXTENSION_METADATA = 24
    METADATA_VERSION = 24  # Two ints: the major and the minor.
    METADATA_TYPE = 1
    ERROR_ARGUMENT_BYTES = 28
    ERROR_INTERNAL = 13


class Binding(Record):
    """All that the handler knows about one program."""

    KEY = auto()
    PROGRAM = auto()  # A Program, or null while calls go through Python.
    SCRATCH_BYTES = auto()
    RESULT_BYTES = auto()  # Points to the size of each.
    RUN_IN_PYTHON = auto()  # A Python function of the address of the pointers to the arguments and results.
    DESCRIBE = auto()  # A Python function from an exception to a message, or to None if it is to be raised.


class Target:
    """Lets XLA call a program by `key`, for as long as this lives."""

    def __init__(self, run_in_python: Callable[[int], None], result_bytes: Sequence[int]) -> None:
        _register()
        self.key, self._tables, self._result_bytes = _claim_slot(), Tables(), result_bytes
        fields = {
            Binding.KEY: self.key,
            Binding.PROGRAM: 0,
            Binding.SCRATCH_BYTES: 0,
            Binding.RESULT_BYTES: self._tables.words(result_bytes),
            Binding.RUN_IN_PYTHON: self._tables.keep(run_in_python),
            Binding.DESCRIBE: self._tables.keep(_describe),
        }
        self._address = _table[self.key % _SLOTS] = self._tables.record(Binding, fields)
        weakref.finalize(self, _release_slot, self.key % _SLOTS).atexit = False

    def run_natively(self, program: int, scratch_bytes: int) -> None:
        """Takes the address of a Program, which the caller keeps alive. Other threads may be in a call."""
        retain_freed_memory(scratch_bytes + sum(self._result_bytes))
        for field, value in (Binding.SCRATCH_BYTES, scratch_bytes), (Binding.PROGRAM, program):
            ctypes.c_int64.from_address(self._address + field).value = value


def _claim_slot() -> int:
    start = int.from_bytes(os.urandom(7))
    for key in range(start, start + _SLOTS):
        if _owners.setdefault(key % _SLOTS, key) == key:
            return key
    raise LimitError(f"{_SLOTS:,} programs are loaded already", fix="call jax.clear_caches() now and then")


def _release_slot(slot: int) -> None:
    _table[slot] = 0
    del _owners[slot]


def _describe(error: BaseException) -> bytes | None:
    """What a signal handler raises, such as KeyboardInterrupt, must reach the user as it is."""
    if not isinstance(error, TensorweldError) and threading.current_thread() is threading.main_thread():
        return None
    return (str(error) or repr(error)).encode(errors="replace")


@once
def _register() -> None:
    keep_forever(_table)
    handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(HANDLER_CODE.load()[0])
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")


def handle_xla_call(b: Builder, frame: Word) -> Word:
    """Gives null, or an error. So do the functions that it calls."""
    extension = frame[_Xla.FRAME_EXTENSION]
    with b.when(extension), b.when(extension.load_int(_Xla.EXTENSION_TYPE).equals(_Xla.METADATA_TYPE)):
        extension[_Xla.EXTENSION_METADATA][_Xla.METADATA_VERSION] = 1 << 32  # Version 0.1 has all we use.
        b.give(0)
    key = frame[_Xla.FRAME_ATTRIBUTES][0][_Xla.SCALAR_VALUE][0]
    binding = b.external("ffi", "table")[(key & _SLOTS - 1) * WORD]
    with b.when(binding), b.when(binding[Binding.KEY].equals(key)):
        mode = b.enter_ieee_mode()  # XLA flushes subnormals, and the pool's threads do not.
        error = b.call(_with_thread_state, frame, binding)
        b.leave_ieee_mode(mode)
        b.give(error)
    return b.call(_error, frame, b.text(_UNKNOWN_KEY))


HANDLER_CODE: Final = Permanent(handle_xla_call, ffi=lambda name: _table.buffer_info()[0])


def _with_thread_state(b: Builder, frame: Word, binding: Word) -> Word:
    state = cpython.call(b, "PyGILState_GetThisThreadState")
    with b.when(state):
        b.give(b.call(_run, frame, binding, state))
    held = cpython.call(b, "PyGILState_Ensure")  # This is one of XLA's own threads.
    state = cpython.call(b, "PyEval_SaveThread")
    error = b.call(_run, frame, binding, state)
    cpython.call(b, "PyEval_RestoreThread", state)
    cpython.call(b, "PyGILState_Release", held)
    return error


def _run(b: Builder, frame: Word, binding: Word, state: Word) -> Word:
    arguments, results = frame[_Xla.FRAME_ARGUMENT_COUNT], frame[_Xla.FRAME_RESULT_COUNT]
    inputs = b.stack(arguments + results)
    outputs = inputs + arguments * WORD
    with b.loop(arguments) as at:
        inputs[at * WORD] = frame[_Xla.FRAME_ARGUMENTS][at * WORD][_Xla.BUFFER_DATA]
    with b.loop(results) as at:
        outputs[at * WORD] = frame[_Xla.FRAME_RESULTS][at * WORD][_Xla.BUFFER_DATA]
        _prefer_huge_pages(b, outputs[at * WORD], binding[Binding.RESULT_BYTES][at * WORD])
    program = binding.load_atomic(Binding.PROGRAM)
    with b.when(program.equals(0)):
        b.give(b.call(_finish_in_python, frame, binding, state, binding[Binding.RUN_IN_PYTHON], inputs))
    block = calls.allocate(b, binding[Binding.SCRATCH_BYTES] + ALIGNMENT)
    with b.when(block.equals(0)):
        b.give(b.call(_error, frame, b.text("out of memory for the scratch of a call")))
    scratch, context = (block + (ALIGNMENT - 1)) & -ALIGNMENT, new_context(b, program)
    _prefer_huge_pages(b, scratch, binding[Binding.SCRATCH_BYTES])
    context[Context.THREAD_STATE] = state
    status = b.call(program[Program.ENTRY], inputs, outputs, program[Program.WEIGHTS], scratch, context)
    calls.free(b, block)
    with b.when(status.as_int().equals(STATUS_OK) & context[Context.RAISED].equals(0)):
        b.give(0)
    fail = b.select(context[Context.RAISED], 0, program[Program.FAIL])
    return b.call(_finish_in_python, frame, binding, state, fail, status.as_int())


def _prefer_huge_pages(b: Builder, data: Word, nbytes: Word) -> None:
    with b.when(nbytes >= _LARGE_BYTES):
        calls.prefer_huge_pages(b, data, nbytes)


def _finish_in_python(b: Builder, frame: Word, binding: Word, state: Word, function: Word, n: Word) -> Word:
    """Calls `function(n)`, if there is a function, and then reports the exception, if there is one."""
    cpython.call(b, "PyEval_RestoreThread", state)
    with b.when(function):
        argument = cpython.call(b, "PyLong_FromVoidPtr", n)
        with b.when(argument):
            cpython.call(b, "Py_DecRef", cpython.call(b, "PyObject_CallOneArg", function, argument))
            cpython.call(b, "Py_DecRef", argument)
    error = b.variable(0)
    with b.when(cpython.call(b, "PyErr_Occurred")):
        error.set(b.call(_report, frame, binding))
    cpython.call(b, "PyEval_SaveThread")
    return error.get()


def _report(b: Builder, frame: Word, binding: Word) -> Word:
    """JAX would turn an error into an exception of its own. So for one that must keep its class, the call
    succeeds, and the interpreter raises the exception as soon as JAX returns, before the results are stored.
    """
    kind, value, traceback = (b.stack(1) for _ in range(3))
    cpython.call(b, "PyErr_Fetch", kind, value, traceback)
    cpython.call(b, "PyErr_NormalizeException", kind, value, traceback)
    for unused in kind, traceback:
        cpython.call(b, "Py_DecRef", unused[0])
    message = cpython.call(b, "PyObject_CallOneArg", binding[Binding.DESCRIBE], value[0])
    text = b.variable(b.text("the call was interrupted"))
    is_raised = message.equals(b.external("python", "_Py_NoneStruct"))
    with b.when(is_raised):
        refused = cpython.call(b, "Py_AddPendingCall", b.address(_raise), value[0]).as_int()
        with b.when(refused.equals(0)):
            cpython.call(b, "Py_DecRef", message)
            b.give(0)
    with b.when(message), b.when(is_raised.equals(False)):
        text.set(message + cpython.BYTES_DATA)
    cpython.call(b, "PyErr_Clear")  # A second Ctrl-C may have come while the first was being described.
    error = b.call(_error, frame, text.get())
    for used in message, value[0]:
        cpython.call(b, "Py_DecRef", used)
    return error


def _raise(b: Builder, exception: Word) -> int:
    cpython.call(b, "PyErr_SetObject", exception[cpython.Object.TYPE], exception)
    cpython.call(b, "Py_DecRef", exception)
    return -1


def _error(b: Builder, frame: Word, message: Word) -> Word:
    arguments = b.stack(4)
    arguments[0], arguments[WORD] = _Xla.ERROR_ARGUMENT_BYTES, 0
    arguments[2 * WORD], arguments[3 * WORD] = message, _Xla.ERROR_INTERNAL
    return b.call(frame[_Xla.FRAME_API][_Xla.API_CREATE_ERROR], arguments)
