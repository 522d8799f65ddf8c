"""Loops, branches and calls."""

from dataclasses import dataclass

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops.checks import check_region, only_region
from tensorweld.ir.types import DType, TensorType


@dataclass(frozen=True, slots=True)
class While(Op):
    """The first `carried` operands change from step to step, and are the results; the rest do not.

    Both regions, the condition and the body, take all the operands. The body returns the carried ones.
    """

    carried: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        if len(regions) != 2 or not 0 <= self.carried <= len(operands):
            raise ShapeError("a loop needs a condition, a body and a value for all that it carries")
        check_region("condition", regions[0], operands, [TensorType(DType.BOOL)])
        check_region("loop body", regions[1], operands, operands[: self.carried])
        return operands[: self.carried]


@dataclass(frozen=True, slots=True)
class Case(Op):
    """Operands: an i32 index, then what every branch takes. An index out of range picks the last."""

    def infer(self, operands: Types, regions: Regions) -> Types:
        if not regions or list(operands[:1]) != [TensorType(DType.I32)]:
            raise ShapeError("a case needs a scalar i32 index and at least one branch")
        for branch in regions:
            check_region("branch", branch, operands[1:], regions[0].result_types)
        return regions[0].result_types


@dataclass(frozen=True, slots=True)
class Call(Op):
    """The region is the function, shared by all its calls."""

    name: str

    def infer(self, operands: Types, regions: Regions) -> Types:
        callee = only_region(regions)
        check_region(f"function {self.name}", callee, operands, callee.result_types)
        return callee.result_types
