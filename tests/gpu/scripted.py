"""A few kernels on vectors of 32-bit integers, from which tests write scripts."""

import functools

import numpy as np
from gpu.running import build, function_of, make_grid

from tensorweld.backends.gpu.runtime.program import LoadedProgram
from tensorweld.backends.gpu.runtime.script import Launch, Script
from tensorweld.ir.types import DType, TensorType
from tensorweld.schedule.buffer import Buffer, Space

SIZE = 8
VECTOR = TensorType(DType.I32, (SIZE,))
X, Y = (Buffer(Space.INPUT, at, VECTOR.nbytes) for at in range(2))
OUT, SECOND = (Buffer(Space.OUTPUT, at, VECTOR.nbytes) for at in range(2))
SPARE, FLAG = Buffer(Space.ARENA, 64, VECTOR.nbytes), Buffer(Space.ARENA, 128, 1)
ARENA_BYTES = 192
RAMP = np.arange(SIZE, dtype=np.int32)


def _add(b, block, thread, x, y, out):
    at = block * (SIZE // 2) + thread
    b.store(out, at, b.load(x, DType.I32, at) + b.load(y, DType.I32, at))


def _less(b, block, thread, x, y, flag):
    b.store(flag, 0, (b.load(x, DType.I32, 1) < b.load(y, DType.I32, 1)).cast(DType.U8))


_GRIDS = {"add": make_grid(_add, 3, 2, SIZE // 2), "less": make_grid(_less, 3)}
FUNCTIONS = tuple(function_of(name, grid) for name, grid in _GRIDS.items())


def add(x, y, out):
    return Launch(FUNCTIONS[0], (x, y, out))


def less(x, y):
    """Sets FLAG from the second element of each."""
    return Launch(FUNCTIONS[1], (x, y, FLAG))


@functools.cache
def module_for(device):
    return build(device, _GRIDS)


def load(device, *steps, inputs=(VECTOR, VECTOR), outputs=(VECTOR,), weights=(), aliases=(), check=None):
    script = Script(FUNCTIONS, steps, ARENA_BYTES)
    return LoadedProgram(device, module_for(device), script, inputs, outputs, weights, aliases, check)
