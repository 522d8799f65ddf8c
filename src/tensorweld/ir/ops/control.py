"""Loops, branches, calls, sizes and random seeds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tensorweld.errors import ShapeError
from tensorweld.ir.graph import Graph, Op, Regions, Types, Value
from tensorweld.ir.guards import Guard
from tensorweld.ir.ops.checks import check_region, exactly, only_region
from tensorweld.ir.sizes import Symbol
from tensorweld.ir.types import DType, TensorType

COUNTER_TYPES = DType.I32, DType.I64
SEED = TensorType(DType.U64)
COUNT = TensorType(DType.I64)


@dataclass(frozen=True, slots=True)
class Loop(Op):
    """The first `carried` operands change from step to step, and are the results.

    Every region has a parameter for each operand. The last region is the body, and returns the carried ones.
    """

    carried: int

    @property
    def varying(self) -> int:
        """From this position on, a parameter is the same at every step."""
        return self.carried


@dataclass(frozen=True, slots=True)
class While(Loop):
    """The regions are the condition and the body."""

    def infer(self, operands: Types, regions: Regions) -> Types:
        if len(regions) != 2 or not 0 <= self.carried <= len(operands):
            raise ShapeError("a loop needs a condition, a body and a value for all that it carries")
        check_region("condition", regions[0], operands, [TensorType(DType.BOOL)])
        check_region("loop body", regions[1], operands, operands[: self.carried])
        return operands[: self.carried]


@dataclass(frozen=True, slots=True)
class For(Loop):
    """`for i in range(start, stop)`. The bounds follow the carried operands. The body gets `i` for `start`.

    Front ends need not write it: `passes/loops.py` makes one of each While that is counted.
    """

    most_steps: int | None = None  # Where ranges prove a bound. It only decides how often to look for Ctrl-C.

    @property
    def varying(self) -> int:
        return self.carried + 1

    def infer(self, operands: Types, regions: Regions) -> Types:
        bounds = list(operands[self.carried : self.carried + 2])
        if not any(bounds == [TensorType(dtype)] * 2 for dtype in COUNTER_TYPES):
            raise ShapeError(f"a counted loop needs a scalar start and stop, of i32 or of i64, not {bounds}")
        check_region("loop body", only_region(regions), operands, operands[: self.carried])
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
class SizeValue(Op):
    """A size as an i64 scalar."""

    size: int

    def infer(self, operands: Types, regions: Regions) -> Types:
        exactly(0, operands)
        return [COUNT]


@dataclass(frozen=True, slots=True)
class DefineSize(Op):
    """From here on, the symbol is the i64 operand, which is also the result.

    If that is outside the symbol's range, or fails a guard, the program ends with STATUS_OTHER_SIZES. This op
    is for front ends. `passes/sizes.py` turns it into a WithSize before any pass could move it.
    """

    symbol: Symbol
    guards: tuple[Guard, ...] = ()

    def infer(self, operands: Types, regions: Regions) -> Types:
        if list(operands) != [COUNT]:
            raise ShapeError("a size must be a scalar i64")
        return operands


@dataclass(frozen=True, slots=True)
class WithSize(Case):
    """As DefineSize, for the one branch that it runs. Only the program's own results outlive the symbol."""

    symbol: Symbol
    guards: tuple[Guard, ...] = ()

    def infer(self, operands: Types, regions: Regions) -> Types:
        if list(operands[:1]) != [COUNT]:
            raise ShapeError("a size must be a scalar i64")
        check_region("body", body := only_region(regions), operands[1:], body.result_types)
        return body.result_types


@dataclass(frozen=True, slots=True)
class Call(Op):
    """The region is the function, shared by all its calls."""

    name: str

    def infer(self, operands: Types, regions: Regions) -> Types:
        callee = only_region(regions)
        check_region(f"function {self.name}", callee, operands, callee.result_types)
        return callee.result_types


@dataclass(frozen=True, slots=True)
class Composite(Op):
    """A function of `library/` that is kept whole, so that a back end may use an algorithm of its own.

    Any other back end gets what `define(builder, operands, flags)` builds.
    """

    name: str
    flags: tuple[bool, ...]
    results: tuple[TensorType, ...]
    define: Callable[..., Sequence[Value]] = field(compare=False, repr=False)

    def infer(self, operands: Types, regions: Regions) -> Types:
        return self.results


@dataclass(frozen=True, slots=True)
class Seed(Op):
    """Random bits that are new in each call. `passes/seeds.py` leaves a program at most one, at its top."""

    def infer(self, operands: Types, regions: Regions) -> Types:
        exactly(0, operands)
        return [SEED]


def has_seed(graph: Graph) -> bool:
    return any(isinstance(node.op, Seed) for node in graph.nodes)
