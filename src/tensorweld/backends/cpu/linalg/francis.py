"""Francis's QR iteration on a Hessenberg matrix, with the library's shifts and tests.

A sweep keeps the bulge in registers, and updates the rows to its right as it goes. The columns above it do
not affect it, so they wait until the end. They then take all the reflectors in one pass. The basis and
the finished columns wait longer, and take several sweeps while a strip of them is in cache.
"""

from collections.abc import Sequence
from typing import Final, NamedTuple

from tensorweld.backends.cpu.linalg.formula import Formula
from tensorweld.backends.cpu.linalg.products import assign, clear, copy
from tensorweld.codegen.context import transposed
from tensorweld.codegen.expr import Expr, Prim, apply, constant, maximum, minimum, select
from tensorweld.codegen.math.arithmetic import powers_of_two, with_sign_of
from tensorweld.codegen.procedures import (
    Cell,
    Code,
    Lanes,
    Matrix,
    Number,
    Numbers,
    Reals,
    Workspace,
    known,
    larger,
    procedure,
    shared,
)
from tensorweld.library.linalg import francis

_MARGIN: Final = 2  # Rows and columns of zeros around the matrix, as far as any formula looks.
_PENDING: Final = 16  # Sweeps.


class _Work(NamedTuple):
    h: Matrix
    basis: Matrix  # Transposed. It has no columns if only the eigenvalues are wanted.
    turns: Matrix  # For each pending sweep, a row of taus, and rows for the vectors' elements after the 1.
    strip: Matrix  # A few rows of `h`, transposed.
    spans: Reals  # The first and the last row of each pending sweep.


def schur_form(p: Code, w: Workspace, packed: Matrix, q: Matrix, vectors: Matrix, failed: Reals) -> None:
    n, work = packed.rows, _prepare(p, w, packed, known(packed.rows))
    copy(p, work.basis[:n, :n], q.transposed())
    _iterate(p, failed, *work)
    copy(p, packed, work.h)
    copy(p, vectors.transposed(), work.basis)


def hessenberg_eigenvalues(
    p: Code, w: Workspace, packed: Matrix, diagonal: Numbers, heights: Numbers, failed: Reals
) -> None:
    work = _prepare(p, w, packed, 0)
    _iterate(p, failed, *work)
    for k in p.range(packed.rows):
        f = Formula(p)
        diagonal[k] = work.h[k][k]
        heights[k] = (
            heights.zero() if _width(packed) == 2 else f.numbers(francis.height(_near(f, work.h, k)))[0]
        )


def _width(h: Matrix) -> int:
    """Of a reflector."""
    return 4 - len(h.planes)


def _strip_width(p: Code, h: Matrix) -> int:
    """Enough vectors to hide the latency from one reflector to the next, if registers allow."""
    return max(p.target.registers // 8 // len(h.planes), 1) * p.target.lanes(h.dtype)


def _prepare(p: Code, w: Workspace, packed: Matrix, basis_columns: int) -> _Work:
    """Everything is padded with zeros to whole vectors, so that no load needs a mask."""
    n, lanes, strip = known(packed.rows), p.target.lanes(packed.dtype), _strip_width(p, packed)
    rows, side = (n + _MARGIN + -(n + _MARGIN) % unit for unit in (lanes, strip))
    shapes = (_MARGIN + rows + lanes, side), (rows, basis_columns + -basis_columns % strip), (rows, strip)
    padded, basis, transposed_rows = (w.matrix(*shape, like=packed) for shape in shapes)
    for x in padded[:, : padded.row_stride], basis, transposed_rows:
        clear(p, x)
    h = padded[_MARGIN:][:n, :n]
    for i in p.range(n):
        assign(p, h[i][maximum(i - 1, 0) :], packed[i][maximum(i - 1, 0) :])
    return _Work(
        h, basis, w.matrix(_PENDING * _width(h), n, like=packed), transposed_rows, w.reals(2 * _PENDING)
    )


def _near(f: Formula, h: Matrix, k: Expr) -> francis.Near:
    return lambda i, j: f.given(h[k + i][k + j])


@procedure
def _iterate(
    p: Code, failed: Reals, h: Matrix, basis: Matrix, turns: Matrix, strip: Matrix, spans: Reals
) -> None:
    work, width = _Work(h, basis, turns, strip, spans), _strip_width(p, h)
    end, sweeps = Cell(p, h.rows - 1), Cell(p, constant(1))

    def is_over() -> Expr:
        f = Formula(p)
        return (end.value <= 0) | f.real(francis.has_failed(f.given(sweeps.value), f.given(h.rows)))

    with p.repeat():
        pending, finished = Cell(p, constant(0)), (end.value + 1 + width) & -width
        with p.repeat():
            p.break_if(is_over() | pending.value.eq(_PENDING))
            last, stalled = end.value, sweeps.value
            first = _deflate(p, h, last, stalled)
            is_solved = last - first < _width(h) - 1
            with p.when(~is_solved):
                _sweep(p, work, pending.value, first, last, stalled, finished)
                pending.value += 1
            end.value, sweeps.value = select(is_solved, first - 1, last), select(is_solved, 1, stalled + 1)
        with p.when(basis.columns > 0):
            tasks = (2 * basis.columns - minimum(finished, basis.columns)) / width
            cycles = tasks * pending.value * end.value
            _catch_up(p, tasks, cycles, basis, h[:, finished:], turns, spans[: 2 * pending.value])
        p.poll()
        p.break_if(is_over())
    failed[0] = end.value > 0
    if _width(h) == 3:
        for k in p.range(h.rows - 1):
            with p.when(h[k + 1][k].real.ne(0.0)):
                _standardise(p, h, basis, k)


@shared
def _catch_up(p: Code, task: Expr, basis: Matrix, finished: Matrix, turns: Matrix, spans: Reals) -> None:
    """Applies the pending sweeps to one strip."""
    left = task * _strip_width(p, basis)
    for k in p.range(spans.length / 2):
        own, span = turns[k * _width(basis) :], (spans[2 * k], spans[2 * k + 1], -basis.columns)
        with p.when(left < basis.columns):
            _reflect_strip(p, basis[:, left:], own, *span)
        with p.when(left >= basis.columns):
            _reflect_strip(p, finished[:, left - basis.columns :], own.conj(), *span)


def _deflate(p: Code, h: Matrix, last: Expr, stalled: Expr) -> Expr:
    """Splits off the block that ends at a row, and gives its first row."""
    row = Cell(p, last)
    with p.repeat():
        k, f = row.value, Formula(p)
        p.break_if((k <= 0) | f.real(francis.deflates(_near(f, h, k), f.given(h.rows), f.given(stalled))))
        row.value = k - 1
    h[row.value][row.value - 1] = h[0].zero()
    return row.value


def _sweep(
    p: Code, work: _Work, number: Expr, first: Expr, last: Expr, stalled: Expr, finished: Expr
) -> None:
    """It leaves the basis, and the columns from `finished` on, for later."""
    h, turns, f = work.h, work.turns[number * _width(work.h) :], Formula(p)
    shift = f.numbers(*francis.shift(_near(f, h, first), _near(f, h, last), f.given(stalled)))
    row = Cell(p, last - (_width(h) - 1))
    with p.repeat():
        k, f = row.value, Formula(p)
        p.break_if((k <= first) | f.real(francis.may_open(_near(f, h, k), list(map(f.given, shift)))))
        row.value = k - 1
    start, f, is_whole = row.value, Formula(p), work.basis.columns > 0
    opening = f.numbers(*francis.opening(_near(f, h, start), list(map(f.given, shift))))
    _chase(p, h, turns, opening, start, last, select(is_whole, minimum(finished, h.columns), last + 1))
    _reflect_above(p, h, turns, work.strip, select(is_whole, 0, first), start, last)
    work.spans[2 * number], work.spans[2 * number + 1] = start, last


class _Turn(NamedTuple):
    """A reflector of two or three elements, which multiplies rows from the right."""

    tau: Number
    tail: Sequence[Number]

    def conj(self) -> "_Turn":
        """That whose effect on a row is this one's adjoint's on a column."""
        return _Turn(self.tau.conj(), [x.conj() for x in self.tail])

    def apply(self, p: Code, row: Sequence[Number], is_spared: Expr | None = None) -> list[Number]:
        total = row[0]
        for x, v in zip(row[:0:-1], self.tail[::-1], strict=True):
            total = p.multiply_add(x, v, total)
        if is_spared is not None:
            total = total.like(0.0).where(is_spared, total)
        weights = self.tau, *(self.tau * v.conj() for v in self.tail)
        return [p.multiply_add(-weight, total, x) for weight, x in zip(weights, row, strict=True)]


def _reflector(p: Code, bulge: Sequence[Cell[Number]]) -> tuple[_Turn, Number]:
    """And what it makes of the first element. Each step waits for this, so it scales only if it must."""

    def squared_length() -> Expr:
        first, *others = (x.value.squared() for x in bulge)
        return first + sum(others[1:], others[0])

    squares = Cell(p, squared_length())
    unit, limits = Cell(p, constant(1.0, squares.value.dtype)), squares.value.dtype.finfo
    with p.when((squares.value < float(limits.tiny / limits.eps)) | (squares.value > float(limits.max) / 8)):
        size, *sizes = (abs(part) for x in bulge for part in x.value.parts)
        for other in sizes:
            size = larger(size, other)
        unit.value, inverse = powers_of_two(size)
        for x in bulge:
            x.value *= inverse
        squares.value = squared_length()
    head, *tail = (x.value for x in bulge)
    is_done, *others = (part.eq(0.0) for part in (*head.parts[1:], *(x for each in tail for x in each.parts)))
    for other in others:
        is_done &= other
    image = with_sign_of(-head.real, apply(Prim.SQRT, squares.value))
    gap, zero = head - head.like(image), head.like(0.0)
    quotients = [x * gap.conj() * (1.0 / gap.squared()) if gap.parts[1:] else x / gap for x in tail]
    turn = _Turn(
        zero.where(is_done, gap.map(lambda x: -x / image)), [zero.where(is_done, x) for x in quotients]
    )
    return turn, head.like(select(is_done, head.real, image) * unit.value)


def _chase(
    p: Code, h: Matrix, turns: Matrix, opening: Sequence[Number], start: Expr, last: Expr, end: Expr
) -> None:
    """`window` has the columns from `k - 1` that the last reflector changed, in the next one's rows."""
    width, lanes = _width(h), p.target.lanes(h.dtype)
    columns = [opening, *([h[start + i][start + j] for i in range(width)] for j in range(width - 1))]
    window = [[Cell(p, x) for x in column] for column in columns]
    for k in p.range(start, last):
        turn, image = _reflector(p, window[0])
        columns = [[x.value for x in column] for column in window[1:]]
        columns.append([h[k + i][k + width - 1] for i in range(width)])
        top, *rows = zip(*(turn.conj().apply(p, column) for column in columns), strict=True)
        rows.append((*[image.like(0.0)] * (width - 1), h[k + width][k + width - 1]))
        for i, row in enumerate(rows):
            for column, x in zip(window, turn.apply(p, row), strict=True):
                column[i].value = x
        for left in p.range((k + width) & -lanes, end, lanes):
            at = Lanes(left, lanes)
            for i, x in enumerate(
                turn.conj().apply(p, [h[k + i][at] for i in range(width)], at.below(k + width))
            ):
                h[k + i][at] = x
        before = h[k][k - 1]
        for j, x in enumerate((image.where(k > start, before - turn.tau.conj() * before), *top), -1):
            h[k][k + j] = x
        for i, x in enumerate((turn.tau, *turn.tail)):
            turns[i][k] = x
    for j, column in enumerate(window, -1):
        h[last][last + j] = column[0].value


def _reflect_above(
    p: Code, h: Matrix, turns: Matrix, strip: Matrix, first: Expr, start: Expr, last: Expr
) -> None:
    lanes, height = p.target.lanes(h.dtype), _strip_width(p, h)
    for top in p.range(first, last, height):
        earliest = maximum(start, top)
        left = earliest & -lanes
        rows, columns = h[top : minimum(top + height, last), left : last + _width(h) - 1], strip[left:]
        _transpose(p, columns, rows)
        _reflect_strip(p, strip, turns, earliest, last, top)
        _transpose(p, rows, columns[: rows.columns, : rows.rows])


def _transpose(p: Code, out: Matrix, a: Matrix) -> None:
    for x, y in zip(out.planes, a.planes, strict=True):
        _transpose_tiles(p, x, y)


@procedure
def _transpose_tiles(p: Code, out: Matrix, a: Matrix) -> None:
    """Both must have room for whole tiles."""
    lanes = p.target.lanes(a.dtype)
    for i in p.range(0, a.rows, lanes):
        for j in p.range(0, a.columns, lanes):
            tile = [a[i + k].reals()[Lanes(j, lanes)] for k in range(lanes)]
            for k, x in enumerate(transposed(tile)):
                out[j + k].reals()[Lanes(i, lanes)] = x


@procedure
def _reflect_strip(p: Code, strip: Matrix, turns: Matrix, start: Expr, last: Expr, top: Expr) -> None:
    """The strip's columns stand for rows from `top` on. Reflector `k` spares those after row `k`."""
    width, lanes = _width(strip), p.target.lanes(strip.dtype)
    places = [Lanes(constant(left), lanes) for left in range(0, _strip_width(p, strip), lanes)]
    carried = [[Cell(p, strip[start + i][at]) for i in range(width - 1)] for at in places]
    for k in p.range(start, last):
        turn = _Turn(turns[0][k], [turns[i][k] for i in range(1, width)])
        for at, cells in zip(places, carried, strict=True):
            row = [*(x.value for x in cells), strip[k + width - 1][at]]
            strip[k][at], *rest = turn.apply(p, row, ~at.below(k + 1 - top))
            for cell, x in zip(cells, rest, strict=True):
                cell.value = x
    for at, cells in zip(places, carried, strict=True):
        strip[last][at] = cells[0].value


def _standardise(p: Code, h: Matrix, basis: Matrix, k: Expr) -> None:
    f, places = Formula(p), [(k + i, k + j) for i in (0, 1) for j in (0, 1)]
    block, rotation = francis.standard_block(francis.Block(*(f.given(h[i][j]) for i, j in places)))
    *elements, cos, sin = f.numbers(*block, *rotation)
    with p.when(basis.columns > 0):
        for pair in h[k:, k:], h.transposed()[k:, :k], basis[k:, : h.columns]:
            _rotate(p, pair.strided(), cos, sin)
    for (i, j), x in zip(places, elements, strict=True):
        h[i][j] = x


@procedure
def _rotate(p: Code, pair: Matrix, cos: Number, sin: Number) -> None:
    for j in p.range(pair.columns):
        x, y = pair[0][j], pair[1][j]
        pair[0][j], pair[1][j] = cos * x + sin * y, cos * y - sin * x
