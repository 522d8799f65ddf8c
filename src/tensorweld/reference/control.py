"""What loops, branches and calls mean."""

from collections.abc import Sequence

from tensorweld.ir import ops
from tensorweld.ir.types import Array
from tensorweld.reference.region import Region


def loop(op: ops.While, regions: Sequence[Region], *operands: Array) -> Sequence[Array]:
    condition, body = regions
    carried: Sequence[Array] = operands[: op.carried]
    invariants = operands[op.carried :]
    while condition([*carried, *invariants])[0]:
        carried = body([*carried, *invariants])
    return carried


def case(op: ops.Case, regions: Sequence[Region], index: Array, *operands: Array) -> Sequence[Array]:
    return regions[int(index) if 0 <= int(index) < len(regions) else -1](operands)


def call(op: ops.Call, regions: Sequence[Region], *operands: Array) -> Sequence[Array]:
    return regions[0](operands)


def check(op: ops.Check, status: Array, *results: Array) -> Sequence[Array]:
    if status:
        raise op.failure(int(status)).error()
    return results
