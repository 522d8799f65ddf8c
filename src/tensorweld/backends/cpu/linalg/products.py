"""Products of matrices with matrices and with vectors, in place. A factorisation spends its time in these.

No operand is packed, so these need no memory of their own. Tasks depend only on the sizes, and no sum is
split between threads in any other way, so the bits do not depend on the number of threads.
"""

import itertools
from collections.abc import Sequence
from typing import Final

from tensorweld.codegen.expr import Expr, constant, maximum, minimum, select, shuffle
from tensorweld.codegen.procedures import Cell, Code, Int, Lanes, Matrix, Number, Numbers, procedure, shared
from tensorweld.ir.types import DType

DIAGONAL_BLOCK: Final = (
    16  # A Hermitian matrix keeps its upper triangle, and all of each block on the diagonal.
)

_TILE_VECTORS: Final = 3
_TASK_ROWS: Final = 32
_DEPTH: Final = 192  # Of one pass over a block of the result.


def ceiling(x: Expr, y: int) -> Expr:
    return (x + (y - 1)) / y


def tile_width(p: Code, dtype: DType) -> int:
    return _TILE_VECTORS * p.target.lanes(dtype)


def cycles_of(p: Code, multiply_adds: Expr, like: Matrix) -> Expr:
    return multiply_adds * len(like.planes) ** 2 / (2 * p.target.lanes(like.dtype))


def multiply(p: Code, c: Matrix, a: Matrix, b: Matrix, *, sign: float = -1.0, upper: bool = False) -> None:
    """`c += sign * a @ b`. With `upper`, some of what is below the blocks on the diagonal is left out."""
    signs = [sign, -sign if b.conjugated else sign, -sign if a.conjugated else sign]
    signs.append(sign if a.conjugated != b.conjugated else -sign)
    a, b = (x.conj() if x.conjugated else x for x in (a, b))
    factors = tuple(constant(x, c.dtype) for x in signs[: len(c.planes) ** 2])
    _multiply(p, c, a.strided(), b, factors, constant(upper, DType.BOOL))


def _task_columns(p: Code, like: Matrix) -> int:
    """So many that a block of the right operand stays in the second-level cache."""
    unit = 2 * tile_width(p, like.dtype)
    return max(p.target.l2_bytes // 3 // (_DEPTH * like.dtype.itemsize * unit), 2) * unit


@procedure
def _multiply(p: Code, c: Matrix, a: Matrix, b: Matrix, signs: tuple[Expr, ...], upper: Expr) -> None:
    across = ceiling(c.columns, _task_columns(p, c))
    cycles = cycles_of(p, c.rows * c.columns * a.columns, c)
    _block(p, ceiling(c.rows, _TASK_ROWS) * across, cycles, across, c, a, b, signs, upper)


@shared
def _block(
    p: Code, task: Expr, across: Expr, c: Matrix, a: Matrix, b: Matrix, signs: tuple[Expr, ...], upper: Expr
) -> None:
    with p.when(a.columns >= _DEPTH):
        p.poll()
    width = _task_columns(p, c)
    top, left = task / across * _TASK_ROWS, task % across * width
    rows, columns = (
        slice(top, minimum(top + _TASK_ROWS, c.rows)),
        slice(left, minimum(left + width, c.columns)),
    )
    diagonal = select(upper, top - left, -_TASK_ROWS)
    for start in p.range(0, a.columns, _DEPTH):
        depth = slice(start, minimum(start + _DEPTH, a.columns))
        pairs = itertools.product(enumerate(a[rows, depth].planes), enumerate(b[depth, columns].planes))
        for ((i, x), (j, y)), sign in zip(pairs, signs, strict=True):
            _real_block(p, c[rows, columns].planes[i ^ j], x, y, sign, diagonal)


@procedure
def _real_block(p: Code, c: Matrix, a: Matrix, b: Matrix, sign: Expr, diagonal: Expr) -> None:
    """Row `i` starts no later than column `diagonal + i`."""
    lanes, width = p.target.lanes(c.dtype), tile_width(p, c.dtype)
    for top in p.range(0, c.rows, _height(p)):
        first = minimum(maximum((diagonal + top) & -DIAGONAL_BLOCK, 0), c.columns)
        rest = c.columns - (c.columns - first) % width
        for left in p.range(first, rest, width):
            _tile(p, c, a, b, sign, top, [Lanes(left + k, lanes) for k in range(0, width, lanes)])
        for at in p.lanes(c[0], rest):
            _tile(p, c, a, b, sign, top, [at])


def _height(p: Code) -> int:
    return p.target.registers // (_TILE_VECTORS + 1)


def _tile(p: Code, c: Matrix, a: Matrix, b: Matrix, sign: Expr, top: Expr, columns: Sequence[Lanes]) -> None:
    rows = [a[minimum(top + r, c.rows - 1)].reals() for r in range(_height(p))]
    sums = [[Cell(p, constant(0, c.dtype).splat(at.width)) for at in columns] for _ in rows]
    for k in p.range(a.columns):
        right = [b[k].reals()[at] for at in columns]
        for row, totals in zip(rows, sums, strict=True):
            left = row[k]
            for x, total in zip(right, totals, strict=True):
                total.value = p.fused(left, x, total.value)
    with p.repeat():
        for r, totals in enumerate(sums):
            out = c[top + r].reals()
            for at, total in zip(columns, totals, strict=True):
                out[at] = p.fused(sign, total.value, out[at])
            p.break_if(top + r + 1 >= c.rows if r + 1 < len(sums) else constant(True, DType.BOOL))


def less_combination(p: Code, x: Number, weights: Numbers, rows: Matrix, at: Lanes) -> Number:
    """`x - (weights @ rows)[at]`, for a few rows."""
    total = Cell(p, x)
    for k in p.range(rows.rows):
        total.value = p.multiply_add(-weights[k], rows[k][at], total.value)
    return total.value


def sweep_height(p: Code, a: Matrix) -> int:
    return _height(p) // len(a.planes)


@shared
def sweep(
    p: Code, task: Expr, tasks: Expr, sums: Matrix, a: Matrix, x: Numbers, across: bool, down: bool
) -> None:
    """One pass over `a`, a few rows at a time. The caller adds up the rows of `sums`, one for each task.

    `across` gives `a @ x`, and `down` gives `a^H @ x`, for a finite `a`. Both together give the product
    with a Hermitian matrix, from its upper part. A task keeps its rows from one call to the next.
    """
    y, height = sums[task], sweep_height(p, a)
    for at in p.lanes(y):
        y[at] = y.zero()
    for turn in p.range((ceiling(a.rows, height) - task + tasks - 1) / tasks):
        top = (turn * tasks + task) * height
        rows = [a[minimum(top + r, a.rows - 1)] for r in range(height)]
        weights = [
            x[minimum(top + r, a.rows - 1)].where(top + r < a.rows, y.zero()) for r in range(height * down)
        ]
        dots = [Cell(p, y.zero(p.target.lanes(a.dtype))) for _ in range(height * across)]
        first: Int = top & -DIAGONAL_BLOCK if across and down else 0
        for at in p.summing(rows[0], () if down else dots, first):
            elements, factor = [row[at] for row in rows], x[at] if across else y.zero()
            for dot, element in zip(dots, elements, strict=False):
                dot.value = p.multiply_add(element, factor, dot.value)
            if down:
                total = before = y[at]
                for weight, element in zip(weights, elements, strict=True):
                    total = p.multiply_add(element.conj(), weight, total)
                y[at] = total.where(at.start >= first + DIAGONAL_BLOCK, before) if across else total
        if across:
            planes = zip(*(dot.value.parts for dot in dots), strict=True)
            y[Lanes(top, height).within(a.rows)] += Number(tuple(map(_sums, planes)))


def dots(p: Code, out: Matrix, a: Matrix, x: Numbers) -> Numbers:
    """`a @ x` for a few rows, in the first row of `out`."""
    sweep(p, 1, 0, constant(1), out[:, : a.rows], a, x, across=True, down=False)
    return out[0]


def _sums(vectors: Sequence[Expr]) -> Expr:
    """The sum of each vector's lanes, in one lane each."""
    count, each = len(vectors), vectors[0].lanes
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_folded(x, y) if each > 1 else shuffle(x, range(2 * x.lanes), y) for x, y in pairs]
        each //= 2
    (x,) = vectors
    while x.lanes > count:
        x = shuffle(x, range(0, x.lanes, 2)) + shuffle(x, range(1, x.lanes, 2))
    return x


def _folded(x: Expr, y: Expr) -> Expr:
    return shuffle(x, range(0, 2 * x.lanes, 2), y) + shuffle(x, range(1, 2 * x.lanes, 2), y)


@procedure
def clear(p: Code, a: Matrix) -> None:
    for i in p.range(a.rows):
        for at in p.lanes(a[i]):
            a[i][at] = a[i].zero()


@procedure
def assign(p: Code, out: Numbers, x: Numbers) -> None:
    for at in p.lanes(out):
        out[at] = x[at]


def copy(p: Code, out: Matrix, a: Matrix) -> None:
    """An element at a time, so either may be transposed."""
    for x, y in zip(out.planes, a.planes, strict=True):
        _copy(p, x.strided(), y.strided())


@procedure
def _copy(p: Code, out: Matrix, a: Matrix) -> None:
    for i in p.range(out.rows):
        for j in p.range(out.columns):
            out[i][j] = a[i][j]
