"""Common cases compile to the few instructions that they should."""

import re

import numpy as np
import pytest
from kernel_code.lanewise import Lanewise, function_loop

from tensorweld.backends.cpu.llvm import objects
from tensorweld.backends.cpu.llvm.render import render
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.codegen.elements import compute
from tensorweld.codegen.expr import Expr
from tensorweld.codegen.storage import scalar
from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.target import AVX2, AVX512, Target


def vector_work(assembly: str) -> list[str]:
    """The x86 vector instructions that do more than move data."""
    return re.findall(r"^\t(v(?!mov|p?broadcast|zero)\w+)", assembly, re.MULTILINE)


def loop_work(loop: Lanewise) -> list[str]:
    """From the top of the entry function's loop to the jump back there."""
    found = re.search(r"\nrun:.*?\n(\.LBB\w+):(.*?)\tjl\t\1\n", loop.assembly(), re.DOTALL)
    assert found
    return vector_work(found[2])


def test_two_shifts_become_a_rotate() -> None:
    def apply(fn: Fn, x: Expr, y: Expr) -> Expr:
        return compute(ops.Apply(fn), [x, y], [DType.U32] * 2, AVX512)

    b = LoopBuilder()
    x = b.load(Buffer(Space.INPUT, 0, 64), DType.U32, 0, 16)
    left, right = (scalar(np.array(count, np.uint32)) for count in (13, 19))
    rotated = apply(Fn.OR, apply(Fn.SHIFT_LEFT, x, left), apply(Fn.SHIFT_RIGHT, x, right))
    b.store(Buffer(Space.OUTPUT, 0, 64), 0, rotated)
    assert vector_work(objects.assembly(render(b.body, AVX512), AVX512)) == ["vprold"]


@pytest.mark.parametrize("target", [AVX512, AVX2], ids=["avx512", "avx2"])
@pytest.mark.parametrize(
    ("fn", "operand", "most"),
    [
        (Fn.MAXIMUM, np.float32(0), 2),
        (Fn.MAXIMUM, np.float32(-1), 1),
        (Fn.MINIMUM, np.float32(6), 1),
        (Fn.POWER, np.float32(2), 1),
        (Fn.POWER, np.int32(2), 1),
        (Fn.DIVIDE, np.uint32(8), 1),
        (Fn.REMAINDER, np.uint32(8), 1),
        (Fn.SHIFT_RIGHT_SIGNED, np.int32(3), 1),
    ],
    ids=str,
)
def test_a_constant_operand_leaves_no_guard(fn: Fn, operand: np.generic, most: int, target: Target) -> None:
    dtype = DType.of(operand.dtype)
    loop = Lanewise([(ops.Apply(fn), [0, np.asarray(operand)])], [dtype], target, target.lanes(dtype))
    assert 1 <= len(loop_work(loop)) <= most


@pytest.mark.parametrize(
    ("fn", "on_avx512", "on_avx2"),
    [
        (Fn.MAXIMUM, 3, 5),
        (Fn.MINIMUM, 3, 3),
        (Fn.EXP, 12, 18),
        (Fn.TANH, 16, 19),
        (Fn.ERF, 16, 27),
        (Fn.LOG, 11, 18),
    ],
    ids=str,
)
def test_instruction_budgets_in_f32(fn: Fn, on_avx512: int, on_avx2: int) -> None:
    for target, most in (AVX512, on_avx512), (AVX2, on_avx2):
        assert 1 <= len(loop_work(function_loop(fn, DType.F32, target))) <= most
