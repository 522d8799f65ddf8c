"""Doing index arithmetic in 32 bits changes no value, however close to the limits it comes."""

import functools
import operator
import random

import numpy as np
from targets.batch import Job, failures
from targets.toolchains import TOOLCHAINS

from tensorweld.backends.cpu.llvm.render import render
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.expr import constant, maximum, minimum, select
from tensorweld.ir.types import DType, TensorType
from tensorweld.schedule.buffer import Buffer, Space

STEPS, FORMULAS = 6, 150
NUMBERS = 1, 2, 3, 7, 46341, 65536, 2**30, 2**31 - 1, 2**31, 2**32, -1, -5, -(2**31)
I64, U64 = DType.I64, DType.U64
# Each operation on expressions, and on arrays of int64.
OPERATIONS = [
    *((op, op) for op in (operator.add, operator.sub, operator.mul)),
    (minimum, np.minimum),
    (maximum, np.maximum),
    (lambda x, y: select(x < y, y, x + 1), lambda x, y: np.where(x < y, y, x + 1)),
    (lambda x, y: (x.cast(U64) <= y.cast(U64)).cast(I64), lambda x, y: 1 * (x.view("u8") <= y.view("u8"))),
    (lambda x, y: x % maximum(y, 1), lambda x, y: np.fmod(x, np.maximum(y, 1))),
    (lambda x, y: x / maximum(y, 1), lambda x, y: (x - np.fmod(x, np.maximum(y, 1))) // np.maximum(y, 1)),
    (lambda x, y: (x.cast(U64) / 3).cast(I64), lambda x, y: (x.view("u8") // 3).view("i8")),
    (lambda x, y: x.cast(DType.I32).cast(I64), lambda x, y: x.astype("i4").astype("i8")),
]


def job(start, step, target):
    b, chance = LoopBuilder(), random.Random(start)
    with b.loop(start, start + step * (STEPS - 1) + 1, step) as counter:
        pool = [(counter, start + step * np.arange(STEPS))]
        for index in range(FORMULAS):
            number = chance.choice(NUMBERS)
            operands = (
                chance.choice(pool),
                chance.choice([(constant(number), np.full(STEPS, number)), *pool[-1:]]),
            )
            functions = chance.choice(OPERATIONS)
            pool.append(tuple(f(*pair) for f, *pair in zip(functions, *operands, strict=True)))
            b.store(Buffer(Space.OUTPUT, 0, 0), (counter - start) / step + index * STEPS, pool[-1][0])
    wanted = np.array([values for _, values in pool[1:]])
    judge = functools.partial(np.testing.assert_array_equal, [wanted])
    return Job(f"from {start} by {step}", render(b.body, target), [], [TensorType.of(wanted)], judge)


def test_random_formulas_of_a_counter(tmp_path):
    toolchain = TOOLCHAINS["cortex-m4"]
    toolchain.require()
    loops = (0, 1), (-3, 1), (46338, 1), (2**31 - 8, 1), (2**31 - 4, 1), (1 - 2**31, 3), (5, 400_000_000)
    assert failures([job(*loop, toolchain.target) for loop in loops], toolchain, tmp_path) == {}
