"""Calls generated code with every buffer against a page that faults when touched."""

import ctypes
import mmap

import numpy as np

from tensorweld.backends.cpu.llvm.objects import object_code
from tensorweld.backends.cpu.llvm.render import ENTRY
from tensorweld.ir.callbacks import Callback
from tensorweld.passes.status import final_check
from tensorweld.runtime import abi
from tensorweld.runtime.loader import load_object
from tensorweld.runtime.native.callbacks import call_on_buffers

_GARBAGE = 0x7B  # Huge as a float or an integer, and not a boolean.
_GUARD_BYTES = 16 * mmap.PAGESIZE
_WORKERS = 3
_NO_ACCESS = 0

_POINTER, _WORD = ctypes.c_void_p, ctypes.c_int64
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, *[_POINTER] * 5)
_Task = ctypes.CFUNCTYPE(None, _POINTER, _WORD, _WORD, _WORD)
_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = _POINTER, ctypes.c_size_t, ctypes.c_int


class StrayWrite(Exception):
    """The side of a buffer that is not against its guard page was written."""


class _Fenced:
    def __init__(self, nbytes, guard_start, contents=None):
        inside = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, inside + 2 * _GUARD_BYTES), np.uint8)
        pages, start = whole[_GUARD_BYTES : _GUARD_BYTES + inside], 0 if guard_start else inside - nbytes
        pages[:] = _GARBAGE
        self.bytes, self.margins = pages[start : start + nbytes], (pages[:start], pages[start + nbytes :])
        self.address = whole.ctypes.data + _GUARD_BYTES + start
        self._mapping = whole
        _protect(whole.ctypes.data, _GUARD_BYTES, _NO_ACCESS)
        _protect(whole.ctypes.data + _GUARD_BYTES + inside, _GUARD_BYTES, _NO_ACCESS)
        if contents is not None:
            self.bytes[:] = np.frombuffer(contents.tobytes(), np.uint8)
            _protect(whole.ctypes.data + _GUARD_BYTES, inside, mmap.PROT_READ)


def _protect(address, nbytes, access):
    if _mprotect(address, nbytes, access):
        raise OSError(ctypes.get_errno(), "mprotect failed")


@ctypes.CFUNCTYPE(None, _POINTER, _Task, _POINTER, _WORD)
def _parallel_for(context, task, closure, count):
    """Backwards and as changing workers, so that a tile which depends on another goes wrong every time."""
    for index in reversed(range(count)):
        task(closure, index, index + 1, index % _WORKERS)


@ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER)
def _interrupted(context):
    return 0


@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.py_object, _POINTER, _POINTER)
def _call_python(callback, context, buffers):
    call_on_buffers(callback, buffers)
    return 0


def _context(callbacks):
    target = ctypes.cast(_call_python, _POINTER)
    calls = (_POINTER * (2 * len(callbacks)))(*(word for each in callbacks for word in (target, id(each))))
    services = {
        abi.CONTEXT_PARALLEL_FOR: _parallel_for,
        abi.CONTEXT_INTERRUPTED: _interrupted,
        abi.CONTEXT_CALLS: calls,
    }
    context = (_POINTER * 3)(*(ctypes.cast(services[offset], _POINTER) for offset in sorted(services)))
    context.keeps = calls, callbacks
    return context


def run_guarded(case, generated):
    """Inputs and weights are read-only, and outputs and scratch start as garbage."""
    code, types = load_object(object_code(generated.llvm, case.target)), case.graph.result_types
    inputs, weights = (
        [_Fenced(x.nbytes, case.guard_start, x) for x in arrays]
        for arrays in (case.inputs, [weight.array for weight in generated.layout.weights])
    )
    outputs = [_Fenced(type.nbytes, case.guard_start) for type in types]
    workers = _WORKERS if generated.code.parallel else 1
    nbytes = generated.layout.arena_bytes + workers * generated.code.local_bytes
    scratch = _Fenced(-(-nbytes // abi.ALIGNMENT) * abi.ALIGNMENT, case.guard_start)
    tables = [(_POINTER * len(group))(*(x.address for x in group)) for group in (inputs, outputs, weights)]
    status = _Entry(code.address(ENTRY))(
        *tables, scratch.address, _context([Callback.find(*site) for site in generated.code.calls])
    )
    if status > abi.STATUS_INTERRUPTED and (check := final_check(case.graph)):
        raise check.failure(status - abi.STATUS_INTERRUPTED).error()
    if status != abi.STATUS_OK:
        raise RuntimeError(f"the program returned status {status}")
    if any((margin != _GARBAGE).any() for buffer in (*outputs, scratch) for margin in buffer.margins):
        raise StrayWrite
    return [x.bytes.view(t.dtype.numpy).reshape(t.shape) for x, t in zip(outputs, types, strict=True)]
