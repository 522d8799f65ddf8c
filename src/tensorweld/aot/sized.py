"""A set of shapes that has ranges, or sizes that the data decides, and so takes a table of sizes.

Its variants are those that `tensorweld.compile` makes for the same ranges. They are generated again for the
target, and C tries each in turn.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Final

from tensorweld.aot.interface import OpenSize, Port
from tensorweld.backends.cpu.compiler import Generated, needs_of
from tensorweld.driver.compile import Specialisation, compile_options
from tensorweld.driver.open_dispatcher import OpenDispatcher
from tensorweld.driver.ranges import ShapeRanges
from tensorweld.errors import LimitError, UnsupportedError, warn
from tensorweld.formats.source import Source
from tensorweld.ir import ops
from tensorweld.ir.graph import Types
from tensorweld.ir.sizes import MOST, Role, before_call, least, most, structure
from tensorweld.ir.types import TensorType

_NARROW: Final = "narrow the ranges in `shapes`"


@dataclass(frozen=True, slots=True)
class Covered:
    wanted: ShapeRanges
    dispatcher: OpenDispatcher
    variants: Sequence[Specialisation]
    ends: Sequence[Types]  # Arguments for the self-test.


def covered(source: Source, wanted: ShapeRanges, exact: bool) -> Covered:
    dispatcher = OpenDispatcher(source, compile_options(exact=exact))
    cover = dispatcher.cover(wanted)
    variants = [variant.code for variant in cover.made]
    for code in variants:
        _check_data_sizes(code)
    ends = [
        [replace(x, shape=shape) for x, shape in zip(wanted.smallest, shapes, strict=True)]
        for shapes in cover.ends()
    ]
    return Covered(wanted, dispatcher, variants, ends)


def _check_data_sizes(code: Specialisation) -> None:
    binding = code.options.binding
    nodes = [node for node in code.graph.nodes if isinstance(node.op, ops.DefineSize)]
    if binding and binding.rooms:
        raise UnsupportedError(
            "a shape depends on the value of an input and has no bound, so no memory can be set aside for it",
            where=nodes[0].where,
            fix="export the model with that input as a constant",
        )
    if binding and any(x.role is Role.DATA for x in binding.symbols) and binding.may_stop:
        warn(
            "the build serves only some of the sizes that the data may give, and returns BAD_SIZE for others"
        )


def check_limits(program: Generated, memory_limit: int | None) -> None:
    """Nothing is recomputed to keep to a limit, for the plan does not know the sizes."""
    needs = needs_of(program)
    if (count := max(map(most, needs.largest), default=0)) > MOST:
        problem = f"a tensor may have {count:,} elements, but code for a range of sizes allows {MOST:,}"
        raise LimitError(problem, fix=_NARROW)
    if memory_limit is not None and (nbytes := most(needs.scratch_bytes(program.threads))) > memory_limit:
        problem = f"the largest sizes need {nbytes:,} bytes of scratch, but memory_limit is {memory_limit:,}"
        raise LimitError(problem, fix=f"{_NARROW}, or build for fixed shapes, whose values can be recomputed")


def open_ports(
    ports: Sequence[Port], types: Sequence[Types], wanted: ShapeRanges
) -> tuple[list[Port], list[OpenSize]]:
    """`types` are those of the inputs and outputs in each variant. Gives each open dimension its index.

    Dimensions that are equal in every variant share one.
    """
    sizes: dict[object, OpenSize] = {}

    def place(at: int, axis: int) -> tuple[int, int | None]:
        """The dimension's largest size, and its index."""
        formulas = [each[at].shape[axis] for each in types]
        floor, ceiling = wanted.ranges.get((at, axis), (0, math.inf))
        low, high = max(floor, min(map(least, formulas))), max(most(before_call(x)) for x in formulas)
        if low == (high := int(min(high, ceiling))):
            return high, None
        key = tuple(map(structure, formulas))
        size = sizes.setdefault(key, OpenSize(at, axis, low, high, is_input=at < len(wanted.smallest)))
        return size.most, list(sizes).index(key)

    made = []
    for at, port in enumerate(ports):
        placed = [place(at, axis) for axis in range(port.type.rank)]
        type = TensorType(port.type.dtype, tuple(size for size, _ in placed))
        made.append(replace(port, type=type, indices=tuple(index for _, index in placed)))
    return made, list(sizes.values())
