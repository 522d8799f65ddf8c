"""Runs the steps of factorisations as procedures that work in place, on blocks that shrink.

A routine takes a builder and a workspace, then one matrix's operands and results, and then the flags. Its
first result is written over its first operand, and is passed once.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Final, NamedTuple

from tensorweld.backends.cpu.linalg import divide, francis, general, reflectors, triangular
from tensorweld.codegen import statements as s
from tensorweld.codegen.expr import INDEX, Expr, constant, size_of
from tensorweld.codegen.procedures import Code, Matrix, Memory, Numbers, Reals, Vector, Workspace
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Types, Value
from tensorweld.ir.sizes import Size, estimate, larger, same, smaller, surely_le
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor, imag, make_complex, real
from tensorweld.passes.rewrite import rewrite
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.target import Target


class Routine(NamedTuple):
    """Matrices with too few rows take the library's form, which can put a batch across the lanes."""

    emit: Callable[..., None]
    least_rows: int
    least_rows_in_batch: int
    spoils: bool = False  # Whether what it leaves in its first operand is no result.


ROUTINES: Final[Mapping[str, Routine]] = {
    "upper_factor": Routine(triangular.upper_factor, 9, 16),
    "lu_blocked": Routine(triangular.lu_blocked, 9, 11),
    "solve_triangular": Routine(triangular.solve_triangular, 9, 11),
    "qr_blocked": Routine(reflectors.qr_blocked, 9, 22),
    "reflect": Routine(reflectors.reflect, 9, 22),
    "tridiagonal_form": Routine(reflectors.tridiagonal_form, 9, 22, spoils=True),
    "bidiagonal_form": Routine(reflectors.bidiagonal_form, 9, 22, spoils=True),
    "balanced": Routine(general.balanced, 2, 2),
    "hessenberg_form": Routine(general.hessenberg_form, 2, 2),
    "schur_form": Routine(francis.schur_form, 2, 2),
    "hessenberg_eigenvalues": Routine(francis.hessenberg_eigenvalues, 2, 2, spoils=True),
    "triangular_eigenvectors": Routine(general.triangular_eigenvectors, 2, 2),
    "pivoted_qr": Routine(general.pivoted_qr, 2, 2),
    # As in LAPACK. The QR iteration keeps more digits of the least values of a graded matrix.
    "tridiagonal_eigh": Routine(divide.tridiagonal_eigh, 26, 26),
    "bidiagonal_svd": Routine(divide.bidiagonal_svd, 26, 26),
}

_BATCH: Final = 8  # Matrices.
_SHARED_INSIDE: Final = 160  # From so many rows, threads share each matrix rather than the batch.
_MOST_TASKS: Final = 256
_POLLED: Final = 100_000  # Cycles between polls in a batch. An iteration takes far more than its estimate.
_POLLED_INSIDE: Final = 20_000_000  # Cycles. A poll reads the clock, so only so large a matrix has its own.
_WORTH_SHARING: Final = 20_000  # Cycles.


def use_procedures(graph: Graph, target: Target) -> Graph:
    """Takes a graph from a front end."""

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        op = node.op
        if isinstance(op, ops.Composite) and op.name in ROUTINES and _suits(op, [x.type for x in operands]):
            return _procedural(b, op, operands, target)
        return None

    return rewrite(graph, rule)


def _suits(op: ops.Composite, operands: Types) -> bool:
    (count, rows, *columns), routine = operands[0].shape, ROUTINES[op.name]
    if rows < (routine.least_rows_in_batch if estimate(count) >= _BATCH else routine.least_rows):
        return False
    # The library never gives these, but a program's text could.
    if op.name in ("bidiagonal_form", "reflect") and rows < operands[-1].shape[-1]:
        return False
    return bool(columns) or not operands[0].dtype.is_complex


def _procedural(b: Builder, op: ops.Composite, operands: list[Value], target: Target) -> list[Value]:
    first, spoils = operands[0].type, ROUTINES[op.name].spoils
    wholes = (*[first] * spoils, *op.results)
    outputs = _planes(wholes)
    own = ops.Procedural(op.name, op.flags, outputs, op.define, wholes, tuple(x.type for x in operands))
    nbytes = _emit(Code(target, may_poll=False, may_share=False), own, constant(0), constant(0))
    tasks = smaller(first.shape[0], _MOST_TASKS) if _shares_batch(first) else 1
    room = TensorType(DType.U8, (tasks, max(nbytes, 1)))
    define = partial(_on_planes, op, own.takes, spoils, room)
    own = ops.Procedural(op.name, op.flags, (*outputs, room), define, wholes, own.takes)
    return _joined(b, b.node(own, _split(b, operands)), wholes)[spoils:]


def _on_planes(
    op: ops.Composite,
    takes: Types,
    spoils: bool,
    room: TensorType,
    b: Builder,
    planes: Sequence[Value],
    *_: object,
) -> list[Value]:
    operands = _joined(b, planes, takes)
    results = [*operands[:spoils], *op.define(b, operands, op.flags)]
    return [*_split(b, results), b.full(0, room.dtype, room.shape)]


def _planes(types: Types) -> tuple[TensorType, ...]:
    return tuple(TensorType(x.dtype.real, x.shape) for x in types for _ in range(1 + x.dtype.is_complex))


def _split(b: Builder, values: Sequence[Value]) -> list[Value]:
    tensors = (Tensor(b, x) for x in values)
    return [part.value for x in tensors for part in ((real(x), imag(x)) if x.dtype.is_complex else (x,))]


def _joined(b: Builder, planes: Sequence[Value], types: Types) -> list[Value]:
    parts = (Tensor(b, x) for x in planes)
    return [
        (make_complex(next(parts), next(parts)) if x.dtype.is_complex else next(parts)).value for x in types
    ]


def _shares_batch(first: TensorType) -> bool:
    return not same(first.shape[0], 1) and max(first.shape[1:]) < _SHARED_INSIDE


def shares_inside(op: ops.Procedural) -> bool:
    return not _shares_batch(op.takes[0]) and op.cycles_each >= _WORTH_SHARING


def kernel_of(op: ops.Procedural, target: Target, may_poll: bool, may_share: bool) -> s.Kernel:
    """Its parameters are the results, and then the operands that none of those is written over.

    Each task has a row of the workspace, and an equal share of the matrices.
    """
    count, (tasks, stride) = op.takes[0].shape[0], op.results[-1].shape
    is_apart, is_sized = _shares_batch(op.takes[0]), isinstance(count, Size)
    p = Code(target, may_poll and op.cycles_each >= _POLLED_INSIDE, may_share and shares_inside(op))
    unpolled = (1 << (_POLLED // op.cycles_each).bit_length()) - 1
    task, total, shares = p.symbol(INDEX), size_of(count, p.epoch()), size_of(larger(tasks, 1), p.epoch())
    for matrix in p.range(task * total / shares, (task + 1) * total / shares):
        if may_poll and not surely_le(count, unpolled):
            with p.when((matrix & unpolled).eq(unpolled)):
                p.emit(s.Poll())
            p.polls = True
        _emit(p, op, matrix, task * stride)
    parameters, beyond = len(op.results) + len(_planes(op.takes[1:])), op.cycles - _WORTH_SHARING
    parallel, shares_if = may_share and is_apart and (is_sized or beyond >= 0), beyond if is_sized else 0
    return s.Kernel(task, tasks, parallel, False, parameters, 0, p.body, p.polls, is_sized, shares_if, True)


def _emit(p: Code, op: ops.Procedural, matrix: Expr, room: Expr) -> int:
    """For one matrix of the batch. Gives the bytes of workspace that it takes, from byte `room` on."""
    buffers = (Buffer(Space.PARAMETER, at, 0) for at in itertools.count())

    def array(type: TensorType) -> Matrix | Numbers | Reals:
        sizes = type.shape[1:] or (1,)
        start = matrix * math.prod(sizes)
        memory = Memory(p, tuple((next(buffers), start) for _ in _planes([type])), type.dtype.real)
        if sizes[1:]:
            return Matrix(memory, constant(sizes[0]), constant(sizes[1]), constant(sizes[1]))
        return Vector(memory, constant(sizes[0]), holds_numbers=not type.dtype.is_integer)

    first, *results = map(array, op.gives)
    w = Workspace(p, next(buffers), room)
    ROUTINES[op.name].emit(p, w, first, *map(array, op.takes[1:]), *results, *op.flags)
    return w.nbytes
