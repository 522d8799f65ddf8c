"""How a processor multiplies narrow integers, and adds the products into 32-bit sums."""

from dataclasses import dataclass

from tensorweld.ir.types import DType
from tensorweld.target.cpu import Target


@dataclass(frozen=True, slots=True)
class DotStep:
    """Adds `group` neighbouring products to each lane of a vector of sums."""

    group: int
    lhs: DType
    rhs: DType
    instructions: int
    saturates: bool = False  # Whether each two neighbouring products are first summed in 16 bits.


PORTABLE = DotStep(1, DType.I32, DType.I32, 2)


def has_vnni(target: Target) -> bool:
    return target.has("avx512vnni") or (target.has("avxvnni") and target.vector_bytes <= 32)


def dot_steps(target: Target) -> tuple[DotStep, ...]:
    """From the quickest. No two have the same group."""
    if has_vnni(target):
        return DotStep(4, DType.U8, DType.I8, 1), DotStep(2, DType.I16, DType.I16, 1), PORTABLE
    if target.triple.startswith("x86_64"):
        return (
            DotStep(4, DType.U8, DType.I8, 3, saturates=True),
            DotStep(2, DType.I16, DType.I16, 2),
            PORTABLE,
        )
    if target.has("dotprod"):
        return DotStep(4, DType.I8, DType.I8, 1), PORTABLE
    if target.has("simd128") or target.has("dsp"):
        return DotStep(2, DType.I16, DType.I16, 1 if target.has("dsp") else 2), PORTABLE
    return (PORTABLE,)


def dot_step(target: Target, group: int) -> DotStep:
    return next(step for step in dot_steps(target) if step.group == group)
