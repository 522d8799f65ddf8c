"""Calls generated code with every buffer against a page that faults when touched."""

import ctypes
import mmap

import numpy as np
from fuzz.schedule import THREADS

from tensorweld.ir.callbacks import Callback
from tensorweld.ir.graph import substituted
from tensorweld.ir.sizes import before_call, substitute
from tensorweld.passes.status import final_check
from tensorweld.reference.evaluate import OtherSizesError
from tensorweld.runtime import abi
from tensorweld.runtime.loader import load_object
from tensorweld.runtime.native.callbacks import call_on_buffers

_GARBAGE = 0x7B  # Huge as a float or an integer, and not a boolean.
_GUARD_BYTES = 16 * mmap.PAGESIZE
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
        task(closure, index, index + 1, index % THREADS)


@ctypes.CFUNCTYPE(ctypes.c_int32, _POINTER)
def _interrupted(context):
    return 0


@ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.py_object, _POINTER, _POINTER)
def _call_python(callback, context, buffers):
    call_on_buffers(callback, buffers)
    return 0


def _context(callbacks, sizes):
    target = ctypes.cast(_call_python, _POINTER)
    calls = (_POINTER * (2 * len(callbacks)))(*(word for each in callbacks for word in (target, id(each))))
    services = {
        abi.CONTEXT_PARALLEL_FOR: _parallel_for,
        abi.CONTEXT_INTERRUPTED: _interrupted,
        abi.CONTEXT_CALLS: calls,
        abi.CONTEXT_SIZES: sizes,
    }
    context = (_POINTER * 4)(*(ctypes.cast(services[offset], _POINTER) for offset in sorted(services)))
    context.keeps = calls, callbacks
    return context


class Guarded:
    """Inputs and weights are read-only, and outputs and scratch start as garbage."""

    def __init__(self, module):
        self._module, self._code = module, load_object(*module.objects)

    def run(self, case):
        module, sizes = self._module, case.sizes
        inputs, weights = (
            [_Fenced(x.nbytes, case.guard_start, x) for x in arrays]
            for arrays in (case.inputs, [weight.array for weight in module.weights])
        )
        types = case.graph.result_types
        outputs = [_Fenced(substitute(before_call(x.nbytes), sizes), case.guard_start) for x in types]
        scratch = _Fenced(self._scratch_bytes(sizes), case.guard_start)
        table = _Fenced(8 * len(case.symbols), case.guard_start)
        table.bytes.view(np.int64)[[symbol.number for symbol in sizes]] = list(sizes.values())
        tables = [
            (_POINTER * len(group))(*(x.address for x in group)) for group in (inputs, outputs, weights)
        ]
        context = _context([Callback.find(*site) for site in module.calls], table.address)
        _check_status(_Entry(self._code.address(module.entry))(*tables, scratch.address, context), case.graph)
        if any((margin != _GARBAGE).any() for buffer in (*outputs, scratch) for margin in buffer.margins):
            raise StrayWrite
        types = substituted(
            tuple(types), dict(zip(case.symbols, table.bytes.view(np.int64).tolist(), strict=True))
        )
        pairs = zip(outputs, types, strict=True)
        return [x.bytes[: type.nbytes].view(type.dtype.numpy).reshape(type.shape) for x, type in pairs]

    def _scratch_bytes(self, sizes):
        nbytes = self._module.scratch_bytes
        if needs := self._module.needs:
            nbytes = max(substitute(needs.arena_bytes + self._module.threads * needs.local_bytes, sizes), 1)
        return -(-nbytes // abi.ALIGNMENT) * abi.ALIGNMENT


def _check_status(status, graph):
    if status == abi.STATUS_OTHER_SIZES:
        raise OtherSizesError("the program is not for the sizes that the data gives")
    if status > abi.STATUS_INTERRUPTED and (check := final_check(graph)):
        raise check.failure(status - abi.STATUS_INTERRUPTED).error()
    if status != abi.STATUS_OK:
        raise RuntimeError(f"the program returned status {status}")
