"""Triangular solves, and the Cholesky and LU factorisations.

Each is the recursive algorithm: finish the first half, update the second by one product, and finish that.
`_halves` visits the same steps in a loop.
"""

from collections.abc import Iterator
from typing import Final

from tensorweld.backends.cpu.linalg.products import (
    copy,
    cycles_of,
    less_combination,
    multiply,
    tile_width,
)
from tensorweld.codegen.expr import INDEX, Expr, Prim, apply, constant, minimum, select, vector
from tensorweld.codegen.math.arithmetic import nan
from tensorweld.codegen.procedures import (
    Cell,
    Code,
    Lanes,
    Matrix,
    Numbers,
    Reals,
    Workspace,
    across_lanes,
    known,
    larger,
    procedure,
    shared,
)
from tensorweld.ir.types import DType, Kind

_LEAF: Final = 8  # Rows or columns that are finished one by one.
_SLAB_TILES: Final = 2


def _halves(p: Code, length: Expr) -> Iterator[tuple[slice, slice, slice]]:
    """Each leaf, the half that ends with it, and the half after that one, which is empty at the end."""
    for start in p.range(0, length, _LEAF):
        whole = start + _LEAF
        end, size = minimum(whole, length), whole & -whole
        yield slice(start, end), slice(whole - size, end), slice(end, minimum(whole + size, length))


def _two_registers(p: Code, a: Matrix | Numbers) -> int:
    """The steps in a leaf depend on each other, so they take more lanes at once."""
    return p.target.lanes(a.dtype) * (2 if p.target.masks else 1)


def solve_triangular(
    p: Code, w: Workspace, x: Matrix, a: Matrix, lower: bool, unit: bool, transposed: bool
) -> None:
    a = a.transposed() if transposed else a
    if not lower:
        a, x = a.upside_down().transposed().upside_down().transposed(), x.upside_down()
    solve_lower(p, a, x, unit)


def solve_lower(p: Code, a: Matrix, x: Matrix, unit: bool) -> None:
    """Threads take slabs of the columns if there are enough, and otherwise share each product."""
    slab = _SLAB_TILES * tile_width(p, x.dtype)
    width = select(x.columns >= 3 * slab, slab, 3 * slab)
    cycles = cycles_of(p, x.rows * x.rows * x.columns, x) / 2
    _solve_slab(p, (x.columns + width - 1) / width, cycles, width, a.strided(), x, constant(unit, DType.BOOL))


@shared
def _solve_slab(p: Code, task: Expr, width: Expr, a: Matrix, x: Matrix, unit: Expr) -> None:
    x = x[:, task * width : minimum((task + 1) * width, x.columns)]
    for leaf, done, following in _halves(p, x.rows):
        with p.when(x.columns.eq(1)):  # A load would have to wait for a masked store.
            for i in p.range(leaf.start, leaf.stop):
                _substitute(p, a, x, leaf.start, i, Lanes(constant(0), 1), unit)
        with p.when(x.columns > 1):
            for i in p.range(leaf.start, leaf.stop):
                for at in p.lanes(x[i], width=_two_registers(p, x)):
                    _substitute(p, a, x, leaf.start, i, at, unit)
        with p.when(leaf.stop < x.rows):
            multiply(p, x[following], a[following, done], x[done])


def _substitute(p: Code, a: Matrix, x: Matrix, first: Expr, i: Expr, at: Lanes, unit: Expr) -> None:
    rest = Cell(p, less_combination(p, x[i][at], a[i][first:], x[first:i], at))
    with p.when(~unit):
        rest.value /= a[i][i]
    x[i][at] = rest.value


def upper_factor(p: Code, w: Workspace, a: Matrix) -> None:
    _cholesky(p, a)


@procedure
def _cholesky(p: Code, a: Matrix) -> None:
    for leaf, done, following in _halves(p, a.rows):
        _cholesky_rows(p, a[leaf, leaf.start :])
        right = slice(leaf.stop, None)
        multiply(p, a[following, right], a[done, following].transposed().conj(), a[done, right], upper=True)


def _cholesky_rows(p: Code, a: Matrix) -> None:
    for i in p.range(a.rows):
        square = Cell(p, a[i][i].real)
        for k in p.range(i):
            square.value -= a[k][i].squared()
        root = apply(Prim.SQRT, select(square.value > 0.0, square.value, nan(a.dtype)))
        for at in p.lanes(a[i], width=_two_registers(p, a)):
            row = less_combination(p, a[i][at], a.column(i).conj(), a[:i], at) * (1.0 / root)
            a[i][at] = row.like(root).where(at.holds(i), row)


def lu_blocked(p: Code, w: Workspace, a: Matrix, pivots: Reals, permutation: Reals) -> None:
    _lu(p, a, pivots, permutation, w.matrix(min(_LEAF, known(a.columns)), a.rows, like=a))


@procedure
def _lu(p: Code, a: Matrix, pivots: Reals, permutation: Reals, room: Matrix) -> None:
    for i in p.range(a.rows):
        permutation[i] = i
    for leaf, done, following in _halves(p, pivots.length):
        tall = a[leaf.start :, leaf]
        panel = room[
            : tall.columns, : tall.rows
        ]  # Pivots are sought down columns, so those lie along memory.
        copy(p, panel.transposed(), tall)
        for j in p.range(panel.rows):
            i = leaf.start + j
            pivots[i] = pivot = leaf.start + _eliminate(p, panel, j)
            with p.when(pivot.ne(i)):
                permutation[i], permutation[pivot] = permutation[pivot], permutation[i]
                for at in p.lanes(a[i]):
                    a[i][at], a[pivot][at] = a[pivot][at], a[i][at]
        copy(p, tall, panel.transposed())
        solve_lower(p, a[done, done], a[done, following], unit=True)
        multiply(p, a[leaf.stop :, following], a[leaf.stop :, done], a[done, following])
    solve_lower(p, a, a[:, pivots.length :], unit=True)  # The rest of a wide matrix.


def _eliminate(p: Code, columns: Matrix, j: Expr) -> Expr:
    """One step on the transpose of a panel. Gives the pivot."""
    pivot = j + _largest(p, columns[j][j:])
    for k in p.range(columns.rows):
        columns[k][j], columns[k][pivot] = columns[k][pivot], columns[k][j]
    head = columns[j][j]
    divisor = head.like(1.0).where(head.size().eq(0.0), head)
    for at in p.lanes(columns[j], j + 1, _two_registers(p, columns)):
        columns[j][at] = multipliers = columns[j][at] / divisor
        for k in p.range(j + 1, columns.rows):
            columns[k][at] = p.multiply_add(-columns[k][j], multipliers, columns[k][at])
    return pivot


def _largest(p: Code, x: Numbers) -> Expr:
    """The place of the first largest element, by LAPACK's measure. A NaN counts as zero."""
    lanes, integer = _two_registers(p, x), DType.sized(Kind.SIGNED, x.dtype.bits)
    best, places = Cell(p, x.zero(lanes).real), Cell(p, constant(0, integer).splat(lanes))
    for at in p.lanes(x, width=lanes):
        size = x[at].size()
        places.value = select(
            size > best.value, vector(range(lanes), integer) + at.start.cast(integer), places.value
        )
        best.value = larger(size, best.value)
    is_best = best.value.eq(across_lanes(larger, best.value))
    return across_lanes(minimum, select(is_best, places.value, integer.limits[1])).cast(INDEX)
