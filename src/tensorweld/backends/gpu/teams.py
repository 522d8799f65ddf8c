"""Chooses how a GPU's threads share a nest: which loop neighbours run along, and who works together.

Neighbouring threads must touch neighbouring addresses. So `vector` is the loop along which most bytes are
consecutive, and each thread takes up to `lanes` of its steps, to move 16 bytes at a time. A `team` of threads
shares one reduction or scan. `cycles` counts the instructions of all the threads together.
"""

import math
from collections.abc import Iterable

from tensorweld.backends.gpu.target import VECTOR_BYTES, Gpu
from tensorweld.ir import ops
from tensorweld.ir.graph import Value
from tensorweld.ir.ops.elementwise import instructions
from tensorweld.ir.patterns import monoid
from tensorweld.schedule.index import Var, flatten
from tensorweld.schedule.nest import Compute, Nest, Pattern, Term

NEAR_STRIDE = 4  # Up to here, a thread's lanes still come from whole vectors.
_MOST_LANES = 8
_LONGEST_CODE = 1200  # Instructions, for all of a thread's lanes.
_LONGEST_CHAIN = 1024  # Terms in one running sum. Lowering has relied on this for accuracy.
_BUSY_THREADS = 1024  # On each processor, to hide the wait for memory.
_STEPS_OF_A_MEMBER = 8  # With more, so many long rows are under way that the cache cannot keep them.
_SIDE_BY_SIDE = 8  # Threads that read one run of memory, when a team works down columns.
_FEW_POINTS = 1024  # So small a transpose is in the cache anyway.


def power_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << max(0, count - 1).bit_length()


def choose_team(nest: Nest, gpu: Gpu) -> None:
    points = math.prod(var.extent for var in nest.variables)
    each = 2 + sum(map(term_instructions, nest.terms)) + sum(len(body.nodes) for body in nest.node.regions)
    nest.cycles = points * each
    loops = [var for var in nest.variables if var.extent > 1]
    if not loops or nest.pattern is Pattern.GPU_MATMUL:
        return
    can_share = nest.pattern is Pattern.SCAN or (
        nest.pattern is Pattern.REDUCE and monoid(nest.node.regions[0]) is not None
    )
    if not can_share and nest.pattern is not Pattern.SORT:
        loops = [var for var in loops if var in nest.outer and var not in nest.whole] or loops
    is_map = nest.pattern in (Pattern.MAP, Pattern.UPDATE)
    nest.vector = (loops[-1] if is_map else max(reversed(loops), key=lambda var: _consecutive(nest, var)),)
    has_lanes = (
        is_map or can_share or (isinstance(nest.node.op, ops.SortedScatter) and loops[-1] not in nest.whole)
    )
    if has_lanes and points >= gpu.processors * gpu.usual_threads:
        nest.lanes = _lanes(nest, each)
    if can_share:
        nest.team = _team(nest, gpu)
    elif is_map and points > _FEW_POINTS:
        nest.across = next((var for var in reversed(loops) if var.extent > 2 and _crossing(nest, var)), None)


def term_instructions(term: Term) -> int:
    return instructions(term.form.op, term.value.dtype) if isinstance(term.form, Compute) else 1


def consecutive_bytes(reads: Iterable[Term], var: Var) -> int:
    """Of each point, how many lie next to those of the point before it along this loop."""
    return sum(term.value.dtype.itemsize for term in reads if 0 < abs(_stride(term, var) or 0) <= NEAR_STRIDE)


def crossed(nest: Nest) -> list[Value]:
    """The values that the nest reads across their rows, as a transpose does."""
    return _crossing(nest, nest.across) if nest.across else []


def _stride(term: Term, var: Var) -> int | None:
    return flatten(term.at, term.value.shape).stride(var)


def _crossing(nest: Nest, var: Var) -> list[Value]:
    far = (term for term in nest.reads if abs(_stride(term, nest.vector[0]) or 0) > NEAR_STRIDE)
    return list(dict.fromkeys(term.value for term in far if _stride(term, var) == 1))


def _consecutive(nest: Nest, var: Var) -> float:
    """A large operand counts for more than a small one, which is in the cache."""
    result = nest.results[0]
    written = result.type.nbytes if flatten(nest.writes, result.shape).stride(var) == 1 else 0
    return written + sum(consecutive_bytes([term], var) * term.value.type.size for term in nest.reads)


def _lanes(nest: Nest, each: int) -> int:
    streams = [term.value for term in nest.reads if nest.vector[0] in term.variables]
    narrowest = min(x.dtype.itemsize for x in (*streams, *nest.results))
    lanes = min(_MOST_LANES, VECTOR_BYTES // narrowest)
    while lanes > 1 and lanes * each > _LONGEST_CODE:
        lanes //= 2
    return lanes


def _team(nest: Nest, gpu: Gpu) -> int:
    length, results = (math.prod(var.extent for var in loops) for loops in (nest.inner, nest.outer))
    along_rows = nest.vector[0] in nest.inner
    steps = length // nest.lanes if along_rows else length
    for_all = -(-gpu.processors * _BUSY_THREADS * (1 if along_rows else nest.lanes) // max(1, results))
    if along_rows:
        wanted = min(max(for_all, 32, steps // _STEPS_OF_A_MEMBER), steps // 2)
    else:
        wanted = min(for_all, steps // 4, gpu.usual_threads // min(_SIDE_BY_SIDE, power_above(results)))
    return min(gpu.usual_threads, power_above(max(wanted, -(-length // _LONGEST_CHAIN))))
