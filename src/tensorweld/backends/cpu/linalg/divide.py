"""Divide and conquer, for the vectors of a tridiagonal matrix and the singular vectors of a bidiagonal one.

It starts from blocks of one column, and merges neighbours. A *basis* has the vectors found so far as its
rows, in blocks along its diagonal. Merging two blocks is a problem for `secular.py`, once *deflation* has set
aside each vector that already serves. The rest of the work is a matrix product.

A bidiagonal matrix gets one more column, of zeros. Each block then has a column more than it has rows, and
its last right vector is a null vector. Merging adds the row between the two blocks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from tensorweld.backends.cpu.linalg import secular
from tensorweld.backends.cpu.linalg.products import assign, clear, multiply
from tensorweld.codegen.expr import INDEX, Expr, Prim, apply, constant, select
from tensorweld.codegen.math.arithmetic import powers_of_two, signed_bits_of, with_sign_of
from tensorweld.codegen.procedures import (
    Cell,
    Code,
    Matrix,
    Numbers,
    Reals,
    Workspace,
    known,
    larger,
    procedure,
    shared,
    smaller,
)
from tensorweld.ir.types import DType

_LEFT, _BOTH, _RIGHT, _DEFLATED = 0.0, 1.0, 2.0, 3.0  # The halves in which a vector is not zero.
_TOLERANCE: Final = 2  # Of deflation, in units of the last place.
_ROW_CYCLES: Final = 600  # What a merge takes for each row, at least.
_LARGE: Final = 200  # Threads share the inside of a merge of so many rows, unless there are many such merges.


@dataclass(frozen=True, slots=True)
class _State:
    """Each merge has its own span of every vector, and its own block of every matrix."""

    bases: tuple[Matrix, ...]  # The right vectors, and then any left ones.
    mixing: tuple[Matrix, ...]  # For each basis, the vectors of the secular equation.
    spare: Matrix
    values: Reals
    sides: Reals
    rows: Reals  # Those of the poles, and after them those that are deflated.
    order: Reals
    problem: secular.Problem

    @property
    def is_singular(self) -> bool:
        return self.problem.is_squared

    def part(self, span: slice) -> "_State":
        bases, mixing = (tuple(x[span, span] for x in each) for each in (self.bases, self.mixing))
        values, sides, rows, order = (x[span] for x in (self.values, self.sides, self.rows, self.order))
        return _State(
            bases, mixing, self.spare[span, span], values, sides, rows, order, self.problem.part(span)
        )


def tridiagonal_eigh(p: Code, w: Workspace, d: Numbers, e: Numbers, vectors: Matrix, info: Reals) -> None:
    _decompose(p, _state(w, d, known(d.length), 1), d, e.reals(), (vectors,))
    info[0] = constant(0)


def bidiagonal_svd(
    p: Code, w: Workspace, d: Numbers, e: Numbers, left: Matrix, right: Matrix, info: Reals
) -> None:
    _decompose(p, _state(w, d, known(d.length) + 1, 2), d, e.reals(), (right, left))
    info[0] = constant(0)


def _state(w: Workspace, like: Numbers, n: int, bases: int) -> _State:
    spare, *matrices = (w.matrix(n, n, like) for _ in range(1 + 2 * bases))
    values, sides, *others = (w.reals(n, DType.F64) for _ in range(7))
    problem = secular.Problem(bases == 2, *others)
    return _State(
        tuple(matrices[:bases]),
        tuple(matrices[bases:]),
        spare,
        values,
        sides,
        w.reals(n),
        w.reals(n),
        problem,
    )


@procedure
def _decompose(p: Code, state: _State, diagonal: Numbers, e: Reals, results: tuple[Matrix, ...]) -> None:
    """The values replace the diagonal. Eigenvalues ascend, and singular values descend."""
    d, n = diagonal.reals(), state.values.length
    for basis in state.bases:
        clear(p, basis)
    for i in p.range(n):
        for basis in state.bases:
            basis[i].reals()[i] = constant(1, d.dtype)
        if not state.is_singular:  # Cuppen's tearing. The zero that ends `e` also stands before it.
            state.values[i] = _wide(d[i]) - abs(_wide(e[i])) - abs(_wide(e[select(i > 0, i, n) - 1]))
    levels = 64 - apply(Prim.CLZ, n - 1)
    for step in p.range(levels):
        level = levels - 1 - step
        cycles = select((n >> level < _LARGE) | (level > 2), n * _ROW_CYCLES, 0)
        _merge_block(p, constant(1) << level, cycles, level, state, d, e)
    _rank(p, state.order, state.values[: d.length])
    for i in p.range(d.length):
        place = d.length - 1 - state.order[i] if state.is_singular else state.order[i]
        d[place] = state.values[i]
        for result, basis in zip(results, state.bases, strict=True):
            assign(p, result[place], basis[i])


def _wide(x: Expr) -> Expr:
    return x.cast(DType.F64)


@procedure
def _rank(p: Code, ranks: Reals, keys: Reals) -> None:
    """Where a stable sort would put each key, with -0 before 0."""

    def ordered(x: Expr) -> Expr:
        return (bits := signed_bits_of(x)) ^ (bits >> 63 & INDEX.limits[1])

    for at in p.lanes(keys):
        own, count = ordered(keys[at]), Cell(p, constant(0).splat(at.width))
        for i in p.range(keys.length):
            other = ordered(keys[i])
            count.value += select(at.below(i + 1), other < own, other <= own).cast(INDEX)
        ranks[at] = count.value


@shared
def _merge_block(p: Code, task: Expr, level: Expr, state: _State, d: Reals, e: Reals) -> None:
    start, middle, end = ((2 * task + k) * state.values.length >> level + 1 for k in range(3))
    with p.when((start < middle) & (middle < end)):
        _merge(p, state.part(slice(start, end)), middle - start, _wide(d[middle - 1]), _wide(e[middle - 1]))


def _merge(p: Code, state: _State, middle: Expr, above: Expr, coupling: Expr) -> None:
    values, problem, count = state.values, state.problem, state.values.length - state.is_singular
    norm = Cell(p, larger(abs(above), abs(coupling)) if state.is_singular else abs(coupling))
    if state.is_singular:
        values[middle - 1] = constant(-0.0, DType.F64)
    for i in p.range(count):
        norm.value = larger(abs(values[i]), norm.value)
    unit, inverse = powers_of_two(norm.value)
    z = problem.exact_z  # Until the secular equation needs it.
    reach = _find_z(p, state, z, middle, above * inverse, coupling * inverse)
    least = abs(z[middle - 1])
    kept = _deflate(p, state, z, middle, count, inverse, reach)
    _rank(p, state.order, state.sides[:count])
    secular.solve(p, problem.part(slice(kept)), state.order, state.mixing)
    for i in p.range(count):
        values[i] = select(i < kept, problem.root(i), problem.poles[i]) * unit
    if state.is_singular:  # Deflation may have raised that element of z, and the least value with it.
        values[0] = smaller(least * unit, values[0])
    _mix(p, state, middle, kept, count)


def _find_z(p: Code, state: _State, z: Reals, middle: Expr, above: Expr, coupling: Expr) -> Expr:
    """Gives what an element of `z` is multiplied by, at most, in the merged matrix."""
    basis = state.bases[0]
    if not state.is_singular:
        above = apply(Prim.SQRT, abs(coupling))
        coupling = with_sign_of(coupling, above)
    for i in p.range(basis.rows):
        z[i] = above * _wide(basis[i][middle - 1].real) + coupling * _wide(basis[i][middle].real)
    if not state.is_singular:
        return above * math.sqrt(2)
    last = basis.rows - 1
    with p.when(z[last].ne(0.0)):  # One combination of the two null vectors is still a null vector.
        unit, inverse = powers_of_two(larger(abs(z[last]), abs(z[middle - 1])))
        z[middle - 1] = (
            _rotate(p, [basis], last, middle - 1, z[last] * inverse, z[middle - 1] * inverse)[0] * unit
        )
    return constant(1, DType.F64)


def _rotate(p: Code, bases: Sequence[Matrix], lost: Expr, kept: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Rotates two rows so that their z's, `x` and `y`, become 0 and a length. Gives that, and the sine."""
    length = apply(Prim.SQRT, x * x + y * y)
    for basis in bases:
        _rotate_rows(p, basis[lost], basis[kept], *((k / length).cast(basis.dtype) for k in (y, x)))
    return length, x / length


@procedure
def _rotate_rows(p: Code, x: Numbers, y: Numbers, cos: Expr, sin: Expr) -> None:
    for at in p.lanes(x):
        first, second = x[at], y[at]
        x[at], y[at] = first * cos - second * sin, first * sin + second * cos


def _deflate(
    p: Code, state: _State, given: Reals, middle: Expr, count: Expr, inverse: Expr, reach: Expr
) -> Expr:
    """Fills the problem's poles and z, and gives their number. The deflated values follow the poles."""
    poles, zs, rows, sides, order = state.problem.poles, state.problem.z, state.rows, state.sides, state.order
    tolerance = _TOLERANCE * float(state.spare.dtype.finfo.eps)
    kept, end = Cell(p, constant(0)), Cell(p, count)

    def set_aside(row: Expr, value: Expr) -> None:
        end.value -= 1
        rows[end.value], poles[end.value], sides[end.value] = row, value, constant(_DEFLATED, DType.F64)

    _rank(p, rows, state.values[:count])
    for i in p.range(count):
        order[rows[i]] = i
    for turn in p.range(count):
        row = order[turn]
        pole, z = Cell(p, state.values[row] * inverse), Cell(p, given[row])
        side = Cell(p, select(row < middle, constant(_LEFT, DType.F64), _RIGHT))
        if state.is_singular:  # The pole at zero always stays.
            with p.when(turn.eq(0)):
                z.value = with_sign_of(z.value, larger(1.5 * tolerance, abs(z.value)))
                side.value = constant(_BOTH, DType.F64)
        is_needed = abs(z.value) * reach > tolerance
        with p.when(~is_needed):
            set_aside(row, pole.value)
        with p.when(is_needed & (kept.value > state.is_singular)):
            last = kept.value - 1
            x, y, gap = zs[last], z.value, pole.value - poles[last]
            with p.when(abs(gap * x * y) <= tolerance * (x * x + y * y)):
                z.value, sine = _rotate(p, state.bases, rows[last], row, x, y)
                pole.value -= gap * sine * sine
                side.value = select(sides[last].eq(side.value), side.value, _BOTH)
                set_aside(rows[last], poles[last] + gap * sine * sine)
                kept.value = last
        with p.when(is_needed):
            k = kept.value
            floor = select(k > 0, 0.5 * constant(tolerance, DType.F64), 0.0)
            poles[k] = larger(floor, pole.value) if state.is_singular else pole.value
            rows[k], zs[k], sides[k] = row, z.value, side.value
            kept.value = k + 1
    return kept.value


def _mix(p: Code, state: _State, middle: Expr, kept: Expr, count: Expr) -> None:
    """The old vectors are put in the order of their sides, so that the products can leave out their zeros."""
    lefts, rights = Cell(p, constant(0)), Cell(p, constant(0))
    for i in p.range(kept):
        lefts.value += state.sides[i].eq(_LEFT).cast(INDEX)
        rights.value += state.sides[i].eq(_RIGHT).cast(INDEX)
    halves = (slice(kept - rights.value), slice(middle)), (slice(lefts.value, kept), slice(middle, None))
    for basis, mixing in zip(state.bases, state.mixing, strict=True):
        for i in p.range(count):
            assign(p, state.spare[state.order[i]], basis[state.rows[i]])
        clear(p, basis[:kept])
        for i in p.range(kept, count):
            assign(p, basis[i], state.spare[i])
        for old, columns in halves:
            multiply(
                p, basis[:kept, columns], mixing[old, :kept].transposed(), state.spare[old, columns], sign=1.0
            )
