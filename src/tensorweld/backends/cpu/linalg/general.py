"""The steps around the QR iteration on a general matrix, and the pivoted QR factorisation.

Each reduction goes over the matrix once for each reflector, with the columns laid along memory.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Final

from tensorweld.backends.cpu.linalg.formula import Formula
from tensorweld.backends.cpu.linalg.products import ceiling, clear, copy, cycles_of
from tensorweld.backends.cpu.linalg.reflectors import reflector
from tensorweld.codegen.expr import INDEX, Expr, Prim, any_lane, apply, constant, minimum, select
from tensorweld.codegen.math.arithmetic import powers_of_two
from tensorweld.codegen.procedures import (
    Cell,
    Code,
    Int,
    Lanes,
    Matrix,
    Number,
    Numbers,
    Reals,
    Workspace,
    across_lanes,
    known,
    larger,
    procedure,
    shared,
)
from tensorweld.ir.types import DType
from tensorweld.library.linalg import balancing, eigen

_TOGETHER: Final = 4  # Real columns that share a pass. Their sums hide each other's latency.
_TASKS: Final = 4
_TASK_CYCLES: Final = 10_000  # The least that a task should take.


def _total(x: Number) -> Number:
    return x.map(lambda part: across_lanes(Expr.__add__, part))


def _measure(p: Code, out: Numbers, x: Numbers) -> Expr:
    _length(p, out, x)
    return out[0].real


@procedure
def _length(p: Code, out: Numbers, x: Numbers) -> None:
    """As the library's `lengths`."""
    largest, squares = (Cell(p, x.zero(p.target.lanes(x.dtype)).real) for _ in range(2))
    for at in p.lanes(x):
        largest.value = larger(x[at].size(), largest.value)
    unit, inverse = powers_of_two(across_lanes(larger, largest.value))
    for at in p.summing(x, [squares]):
        squares.value += (x[at] * inverse).squared()
    out.reals()[0] = apply(Prim.SQRT, across_lanes(Expr.__add__, squares.value)) * unit


def balanced(p: Code, w: Workspace, a: Matrix, places: Reals, scales: Numbers, scale: bool) -> None:
    n, order, given = a.rows, w.reals(a.rows), w.matrix(a.rows, a.rows, like=a)
    for i in p.range(n):
        order[i], scales[i] = i, scales.zero().like(1.0)
    stop = _sink_rows(p, a, order, constant(0))
    start = n - _sink_rows(p, a.transposed(), order.reversed(), n - stop)
    with p.when(stop - start < n):
        copy(p, given, a)
        for i in p.range(n):
            for j in p.range(n):
                a[i][j] = given[order[i]][order[j]]
    for i in p.range(n):
        places[order[i]] = i
    if scale:
        _balance(p, a, scales.reals(), start, stop, w.matrix(2, n, like=a))


def _sink_rows(p: Code, a: Matrix, order: Reals, start: Expr) -> Expr:
    """As the library's."""
    stop, row, idle = Cell(p, a.rows), Cell(p, a.rows), Cell(p, constant(0))
    with p.repeat():
        p.break_if(idle.value >= stop.value - start)
        row.value = i = select(row.value > start, row.value, stop.value) - 1
        column = Cell(p, start)
        with p.repeat():
            p.break_if(column.value >= stop.value)
            p.break_if(column.value.ne(i) & a[order[i]][order[column.value]].size().ne(0.0))
            column.value += 1
        idle.value += 1
        with p.when(column.value >= stop.value):
            stop.value, idle.value = stop.value - 1, constant(0)
            order[i], order[stop.value] = order[stop.value], order[i]
    return stop.value


@procedure
def _balance(p: Code, a: Matrix, scales: Reals, start: Expr, stop: Expr, room: Matrix) -> None:
    column, out = room[0], room[1]
    with p.repeat():
        is_steady = Cell(p, constant(True, DType.BOOL))
        for i in p.range(start, stop):
            copy(p, room[:1], a.transposed()[i:])
            f = Formula(p)
            sizes = [_measure(p, out, x) for x in (column[start:stop], a[i][start:stop], column, a[i])]
            factor = f.real(balancing.factor_for(list(map(f.given, sizes)), f.given(scales[i])))
            with p.when(factor.ne(1.0)):
                own, is_steady.value = a[i][i], constant(False, DType.BOOL)
                for j in p.range(a.rows):
                    a[j][i] *= factor
                    a[i][j] *= 1.0 / factor
                a[i][i] = own
                scales[i] *= factor
        p.poll()
        p.break_if(is_steady.value)


def _padded(p: Code, w: Workspace, rows: Expr | int, columns: Expr, like: Matrix) -> Matrix:
    """Zeros, with room for whole vectors and for a last group of rows."""
    length = known(columns) + _TOGETHER
    whole = w.matrix(known(rows) + _TOGETHER, length + -length % p.target.lanes(like.dtype), like=like)
    clear(p, whole)
    return whole[:rows, :columns]


def _whole_vectors(p: Code, x: Numbers, start: Int = 0, sums: Sequence[Cell[Any]] = ()) -> Iterator[Lanes]:
    lanes = p.target.lanes(x.dtype)
    for first, stop in p.blocks(start & -lanes, x.length, sums):
        yield from (Lanes(at, lanes) for at in p.range(first, stop, lanes))


def _groups(p: Code, columns: Matrix, start: Expr) -> Iterator[Expr]:
    """The first column of each group. Passes go to and fro, to begin with what the last one left in cache."""
    height = _TOGETHER // len(columns.planes)
    last = start + ((columns.rows - 1 - start) & -height)
    return (select((start & 1).eq(0), c, last + start - c) for c in p.range(start, columns.rows, height))


def _pack(p: Code, x: Numbers, v: Numbers, head: Expr, tau: Numbers, beta: Numbers) -> None:
    """Finds the reflector for `x`, and leaves its packed form there."""
    reflector(p, v, x, head, tau, beta)
    for at in p.lanes(x):
        x[at] = x[at].where(at.below(head), x.zero().like(beta[0].real).where(at.holds(head), v[at]))


def hessenberg_form(p: Code, w: Workspace, a: Matrix, taus: Numbers) -> None:
    columns = _padded(p, w, a.rows, a.rows, a)
    copy(p, columns, a.transposed())
    _hessenberg(p, columns, taus, _padded(p, w, 7, a.rows, a))
    copy(p, a.transposed(), columns)


@procedure
def _hessenberg(p: Code, columns: Matrix, taus: Numbers, room: Matrix) -> None:
    """A step subtracts `y v^H + v z^T`. One pass does that, and finds the next `y` and `z`."""
    zero, height = taus.zero(), _TOGETHER // len(columns.planes)
    for j in p.range(columns.rows):
        earlier, (v, y, z) = room[(j & 1) * 3 :], (room[(~j & 1) * 3 + k] for k in range(3))
        for at in _whole_vectors(p, v):
            x = p.multiply_add(-earlier[0][j].conj(), earlier[1][at], columns[j][at])
            columns[j][at] = x.where(at.below(j), p.multiply_add(-earlier[2][j], earlier[0][at], x))
            y[at] = zero
        _pack(p, columns[j], v, j + 1, taus[j:], room[6])
        for first in _groups(p, columns, j + 1):
            group = [first + k for k in range(height)]
            weights = [(-earlier[0][c].conj(), -earlier[2][c], v[c]) for c in group]
            dots = [Cell(p, v.zero(p.target.lanes(v.dtype))) for _ in group]
            for at in _whole_vectors(p, v):
                old_v, old_y, new_v, total = earlier[0][at], earlier[1][at], v[at].conj(), y[at]
                for c, (of_y, of_v, weight), dot in zip(group, weights, dots, strict=True):
                    x = p.multiply_add(of_y, old_y, columns[c][at])
                    columns[c][at] = x = x.where(at.below(j), p.multiply_add(of_v, old_v, x))
                    total = p.multiply_add(weight, x, total)
                    dot.value = dot.value.where(at.below(j + 1), p.multiply_add(new_v, x, dot.value))
                y[at] = total
            for c, dot in zip(group, dots, strict=True):
                z[c] = _total(dot.value)
        _finish_update(p, v, y, z, taus[j], j + 1)
        p.poll()


def _finish_update(p: Code, v: Numbers, y: Numbers, z: Numbers, tau: Number, head: Expr) -> None:
    """`y` starts as `a v`, and `z` as `v^H a`. An idle reflector must not spread what is not finite."""
    dot, is_idle = Cell(p, v.zero(p.target.lanes(v.dtype))), tau.size().eq(0.0)
    for at in p.lanes(v):
        y[at] = x = v.zero().where(is_idle, y[at] * tau)
        dot.value = dot.value.where(at.below(head), p.multiply_add(v[at].conj(), x, dot.value))
    overlap = _total(dot.value)
    for at in p.lanes(v):
        z[at] = v.zero().where(is_idle, (z[at] - overlap * v[at].conj()) * tau.conj())


def pivoted_qr(p: Code, w: Workspace, a: Matrix, marks: Reals, order: Reals, taus: Numbers) -> None:
    columns = _padded(p, w, a.columns, a.rows, a)
    copy(p, columns, a.transposed())
    _pivoted_qr(
        p, columns, marks, order, taus, _padded(p, w, 1, a.columns, a)[0], _padded(p, w, 2, a.rows, a)
    )
    copy(p, a.transposed(), columns)


@procedure
def _pivoted_qr(
    p: Code, columns: Matrix, marks: Reals, order: Reals, taus: Numbers, sizes: Numbers, room: Matrix
) -> None:
    for c in p.range(columns.rows):
        order[c] = c
        _length(p, sizes[c:], columns[c])
    for j in p.range(taus.length):
        best, longest = Cell(p, j), Cell(p, constant(-1.0, columns.dtype))
        for c in p.range(j, columns.rows):
            size = select(marks[order[c].cast(INDEX)].ne(0), math.inf, sizes[c].real)
            best.value, longest.value = (
                select(size > longest.value, c, best.value),
                larger(size, longest.value),
            )
        pivot = best.value
        order[j], order[pivot], sizes[pivot] = order[pivot], order[j], sizes[j]
        for at in _whole_vectors(p, room[0]):
            columns[j][at], columns[pivot][at] = columns[pivot][at], columns[j][at]
        _pack(p, columns[j], room[0], j, taus[j:], room[1])
        cycles = cycles_of(p, 6 * (columns.rows - j) * (columns.columns - j), columns)
        tasks = select(cycles > _TASKS * _TASK_CYCLES, _TASKS, 1)
        _reflect_later(p, tasks, cycles, tasks, columns, sizes, room[0], taus[j], j)
        p.poll()


@shared
def _reflect_later(
    p: Code, task: Expr, tasks: Expr, columns: Matrix, sizes: Numbers, v: Numbers, tau: Number, j: Expr
) -> None:
    count = (ceiling(columns.rows - 1 - j, _TOGETHER) + tasks - 1) / tasks * _TOGETHER
    start = j + 1 + task * count
    for first in _groups(p, columns[: minimum(start + count, columns.rows)], start):
        _reflect_group(p, columns[first:], sizes[first:], v, tau, j)


def _reflect_group(p: Code, columns: Matrix, sizes: Numbers, v: Numbers, tau: Number, head: Expr) -> None:
    """Also measures what is left of each column, scaled by its last length unless that loses digits."""
    group, zero = (
        [columns[c] for c in range(_TOGETHER // len(columns.planes))],
        v.zero(p.target.lanes(v.dtype)),
    )
    dots, squares = [Cell(p, zero) for _ in group], [Cell(p, zero.real) for _ in group]
    for at in _whole_vectors(p, v, head, dots):
        for x, dot in zip(group, dots, strict=True):
            dot.value = dot.value.where(at.below(head), p.multiply_add(v[at].conj(), x[at], dot.value))
    weights = [v.zero().where(tau.size().eq(0.0), -(_total(dot.value) * tau.conj())) for dot in dots]
    scales = [powers_of_two(sizes[c].real) for c in range(len(group))]
    for at in _whole_vectors(p, v, head, squares):
        for x, weight, (_, inverse), total in zip(group, weights, scales, squares, strict=True):
            x[at] = reflected = x[at].where(at.below(head), p.multiply_add(weight, v[at], x[at]))
            for part in (reflected * inverse).parts:
                total.value = select(at.below(head + 1), total.value, p.fused(part, part, total.value))
    limits = v.dtype.finfo
    for c, (x, (unit, _), total) in enumerate(zip(group, scales, squares, strict=True)):
        found, before = across_lanes(Expr.__add__, total.value), sizes[c].real
        sizes.reals()[c] = apply(Prim.SQRT, found) * unit
        with p.when((found < float(limits.tiny / limits.eps)) & (before > 0.0)):
            _length(p, sizes[c:], x[head + 1 :])


def triangular_eigenvectors(p: Code, w: Workspace, t: Matrix) -> None:
    lanes = p.target.lanes(t.dtype)
    _substitute(p, t, w.matrix(t.rows, lanes, like=t), w.numbers(t.rows, like=t))


@procedure
def _substitute(p: Code, t: Matrix, x: Matrix, values: Numbers) -> None:
    """Each lane solves for one vector. Their columns of `t` are then free to hold them."""
    lanes = p.target.lanes(t.dtype)
    whole, zero = Lanes(constant(0), lanes), values.zero(lanes)
    for i in p.range(t.rows):
        values[i] = t[i][i]
    for step in p.range(0, t.rows, lanes):
        at = Lanes(((t.rows - 1) & -lanes) - step, lanes).within(t.rows)
        end = minimum(at.start + lanes, t.rows)
        for back in p.range(end):
            i, sums = end - 1 - back, [Cell(p, zero) for _ in range(2)]
            for k in p.range(i + 1, end):
                for total, weight in zip(sums, t[i][k].parts, strict=True):
                    total.value = p.multiply_add(Number((weight,)), x[k][whole], total.value)
            (a, b), (c, d), f = sums[0].value.parts, sums[1].value.parts, Formula(p)
            rest, diagonal, value = map(f.given, (Number((a - d, b + c)), values[i], values[at]))
            found, shrink = f.numbers(*eigen.substitution(rest, diagonal, value, f.given(t.rows)))
            is_closed = at.below(i + 1)
            x[i][whole] = zero.like(1.0).where(at.holds(i), zero.where(is_closed, found))
            factor = select(is_closed, 1.0, shrink.real)
            with p.when(any_lane(factor < 1.0)):
                for k in p.range(i + 1, end):
                    x[k][whole] *= factor
        for i in p.range(t.rows):
            t[i][at] = x[minimum(i, end - 1)][whole].where(i < end, zero)
        p.poll()
