"""Compiles and runs elementwise ops on flat arrays, with no planner in between."""

import ctypes
from collections.abc import Sequence

import numpy as np

from tensorweld.backends.cpu.llvm import objects
from tensorweld.backends.cpu.llvm.render import ENTRY, render
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.elements import compute
from tensorweld.codegen.expr import INDEX
from tensorweld.codegen.storage import from_memory, memory_dtype, scalar, to_memory
from tensorweld.ir import ops
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.runtime.loader import load_object
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.target import AVX2, AVX512, NEON, SSE4, Target, can_run

TARGETS = {"avx512": AVX512, "avx2": AVX2, "sse4": SSE4, "neon": NEON}
RUNNABLE = {name: target for name, target in TARGETS.items() if can_run(target)}

# An op, and for each of its operands an input's position or a constant.
Call = tuple[ops.Elementwise, Sequence[int | Array]]


class Lanewise:
    """One loop that makes several calls on the same inputs, `lanes` elements at a time."""

    def __init__(self, calls: Sequence[Call], dtypes: Sequence[DType], target: Target, lanes: int) -> None:
        self._target, self._lanes = target, lanes
        self.results: list[DType] = []
        self._code = None
        b = LoopBuilder()
        with b.loop(0, b.load(Buffer(Space.INPUT, len(dtypes), 8), INDEX, 0), lanes) as index:
            inputs = [
                from_memory(b.load(Buffer(Space.INPUT, at, 0), memory_dtype(dtype), index, lanes), dtype)
                for at, dtype in enumerate(dtypes)
            ]
            for at, (op, sources) in enumerate(calls):
                operands = [inputs[s] if isinstance(s, int) else scalar(s) for s in sources]
                types = [dtypes[s] if isinstance(s, int) else DType.of(s.dtype) for s in sources]
                self.results.append(op.infer([TensorType(dtype) for dtype in types], ())[0].dtype)
                result = to_memory(compute(op, operands, types, target), self.results[-1])
                b.store(Buffer(Space.OUTPUT, at, 0), index, result)
        self.llvm = render(b.body, target)

    def object_code(self) -> bytes:
        return objects.object_code(self.llvm, self._target)

    def assembly(self) -> str:
        return objects.assembly(self.llvm, self._target)

    def __call__(self, *arrays: Array) -> list[Array]:
        self._code = self._code or load_object(self.object_code())
        size = len(arrays[0])
        inputs = [np.concatenate([array, np.ones(-size % self._lanes, array.dtype)]) for array in arrays]
        inputs.append(np.array([size], np.int64))
        outputs = [np.empty(len(inputs[0]), dtype.numpy) for dtype in self.results]
        tables = [
            (ctypes.c_void_p * len(group))(*(x.ctypes.data for x in group)) for group in (inputs, outputs)
        ]
        ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 5)(self._code.address(ENTRY))(*tables, 0, 0, 0)
        return [output[:size] for output in outputs]


def function_loop(fn: ops.Fn, dtype: DType, target: Target, lanes: int | None = None) -> Lanewise:
    call = ops.Apply(fn), range(fn.arity)
    return Lanewise([call], [dtype] * fn.arity, target, lanes or target.lanes(dtype))


def differences(found: Array, wanted: Array) -> Array:
    """Where the bits differ, with all NaNs counted as equal."""
    assert found.dtype == wanted.dtype
    unsigned = f"u{found.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (found != found) & (wanted != wanted)
    return np.flatnonzero((found.view(unsigned) != wanted.view(unsigned)) & ~both_nan)
