"""The QR factorisation, and the reductions to tridiagonal and bidiagonal form, by blocks of reflectors.

The vectors of the reflectors are rows. Within a panel all have one length, with zeros before their heads.
"""

from typing import Final

from tensorweld.backends.cpu.linalg.products import (
    DIAGONAL_BLOCK,
    assign,
    ceiling,
    clear,
    copy,
    cycles_of,
    dots,
    less_combination,
    multiply,
    sweep,
    tile_width,
)
from tensorweld.backends.cpu.linalg.triangular import solve_lower
from tensorweld.codegen.expr import Expr, Prim, apply, constant, maximum, minimum, select
from tensorweld.codegen.math.arithmetic import bits_of, float_of, powers_of_two, with_sign_of
from tensorweld.codegen.procedures import (
    Cell,
    Code,
    Matrix,
    Number,
    Numbers,
    Workspace,
    across_lanes,
    known,
    procedure,
    shared,
)

_BLOCK: Final = 32  # Reflectors that are applied together.
_PANEL: Final = DIAGONAL_BLOCK  # Steps of a reduction between two updates of the rest of the matrix.
_SLAB_TILES: Final = 2
_SUMMED_ROWS: Final = 1 << 14  # A longer product is taken in blocks, so that its error grows slowly.
_MOST_TASKS: Final = 16
_TASK_CYCLES: Final = 5000  # The least that a task of a sweep should take.


@procedure
def reflector(p: Code, v: Numbers, x: Numbers, head: Expr, tau: Numbers, beta: Numbers) -> None:
    """As the library's. It sets `v`, which may be `x`, `tau[0]`, and the real `beta[0]`."""
    zero, lanes = x.zero(), p.target.lanes(x.dtype)
    alpha = x[minimum(head, x.length - 1)].where(head < x.length, zero)
    largest = Cell(p, bits_of(zero.real).splat(lanes))  # As integers, a NaN is the largest.
    for at in p.lanes(x):
        largest.value = maximum(largest.value, _size_bits(zero.where(at.below(head + 1), x[at])))
    tail_size = across_lanes(maximum, largest.value)
    unit, inverse = powers_of_two(float_of(maximum(tail_size, _size_bits(alpha))))
    squares = Cell(p, zero.real.splat(lanes))
    for at in p.summing(x, [squares]):
        squares.value += zero.where(at.below(head + 1), x[at] * inverse).squared()
    first = alpha * inverse
    length = apply(Prim.SQRT, first.squared() + across_lanes(Expr.__add__, squares.value))
    image = with_sign_of(-first.real, length)
    gap = first - first.like(image)
    is_done = (
        maximum(tail_size, _size_bits(alpha - alpha.like(alpha.real))).eq(0)
        if alpha.parts[1:]
        else tail_size.eq(0)
    )
    factor = zero.where(is_done, gap.conj() * (1.0 / gap.squared()) if gap.parts[1:] else gap.like(1.0) / gap)
    for at in p.lanes(x):
        rest = zero.where(at.below(head), x[at] * inverse * factor)
        v[at] = zero.like(1.0).where(at.holds(head), rest)
    tau[0] = zero.where(is_done, gap.map(lambda part: -part / image))
    beta.reals()[0] = select(is_done, alpha.real, image * unit)


def _size_bits(x: Number) -> Expr:
    first, *others = (bits_of(abs(part)) for part in x.parts)
    return maximum(first, *others) if others else first


def qr_blocked(p: Code, w: Workspace, a: Matrix, taus: Numbers) -> None:
    columns, vectors = (w.matrix(min(_BLOCK, known(taus.length)), a.rows, like=a) for _ in range(2))
    room = _room(w, a, taus)
    for start in p.range(0, taus.length, _BLOCK):
        end = minimum(start + _BLOCK, taus.length)
        tall = a[start:, start:end]
        panel, own = (x[: tall.columns, : tall.rows] for x in (columns, vectors))
        copy(p, panel.transposed(), tall)
        _qr_panel(p, panel, own, taus[start:], room[1])
        copy(p, tall, panel.transposed())
        with p.when(end < a.columns):
            _apply_block(p, a[start:, end:], own, taus[start:].conj().strided(), *room)


@procedure
def _qr_panel(p: Code, columns: Matrix, vectors: Matrix, taus: Numbers, room: Matrix) -> None:
    for j in p.range(columns.rows):
        x, v, beta, later = columns[j], vectors[j], room[1], columns[j + 1 :]
        reflector(p, v, x, j, taus[j:], beta)
        for at in p.lanes(x):
            below = x.zero().like(beta[0].real).where(at.holds(j), v[at])
            x[at] = x[at].where(at.below(j), below)
        products = dots(p, room, later, v.conj())
        for k in p.range(later.rows):
            weight = -(products[k] * taus[j].conj())
            for at in p.lanes(v):
                later[k][at] = p.multiply_add(weight, v[at], later[k][at])


def reflect(
    p: Code, w: Workspace, c: Matrix, vectors: Matrix, taus: Numbers, inverse: bool, from_identity: bool
) -> None:
    room, last = _room(w, c, taus), (taus.length - 1) & -_BLOCK
    for step in p.range(0, taus.length, _BLOCK):
        start = step if inverse else last - step
        block = slice(start, minimum(start + _BLOCK, taus.length))
        part = c[start:, minimum(start, c.columns) if from_identity else 0 :]
        if inverse:
            _apply_block(p, part, vectors[block, start:], taus[block].conj().strided(), *room)
        else:
            _apply_block(p, part, vectors[block, start:].upside_down(), taus[block].reversed(), *room)


def _room(w: Workspace, c: Matrix, taus: Numbers) -> tuple[Matrix, ...]:
    block = min(_BLOCK, known(taus.length))
    shapes = (block, c.rows), (block + 1, _BLOCK), (2 * block, c.columns)
    return tuple(w.matrix(rows, columns, like=c) for rows, columns in shapes)


@procedure
def _apply_block(
    p: Code, c: Matrix, vectors: Matrix, taus: Numbers, scaled: Matrix, couplings: Matrix, weights: Matrix
) -> None:
    """Applies the reflectors from first to last, by the triangular system of the library's `apply_block`."""
    scaled = scaled[: vectors.rows, : vectors.columns]
    for i in p.range(vectors.rows):
        for at in p.lanes(scaled[i]):
            scaled[i][at] = taus[i] * vectors[i][at].conj()
        dots(p, couplings[i:], vectors[:i], scaled[i])
    tasks = ceiling(c.columns, _SLAB_TILES * tile_width(p, c.dtype))
    cycles = cycles_of(p, c.rows * c.columns * vectors.rows * 2, c)
    _apply_to_slab(p, tasks, cycles, c, vectors, scaled, couplings, weights)


@shared
def _apply_to_slab(
    p: Code, task: Expr, c: Matrix, vectors: Matrix, scaled: Matrix, couplings: Matrix, room: Matrix
) -> None:
    width = _SLAB_TILES * tile_width(p, c.dtype)
    c, room = (x[:, task * width : minimum((task + 1) * width, c.columns)] for x in (c, room))
    weights, earlier = room[: vectors.rows], room[vectors.rows :]
    for start in p.range(0, c.rows, _SUMMED_ROWS):
        rows = slice(start, minimum(start + _SUMMED_ROWS, c.rows))
        clear(p, weights)
        multiply(p, weights, scaled[:, rows], c[rows], sign=1.0)
        for i in p.range(select(c.rows > _SUMMED_ROWS, weights.rows, 0)):
            for at in p.lanes(weights[i]):
                total = weights[i][at] + earlier[i][at].where(start > 0, c[0].zero())
                earlier[i][at] = weights[i][at] = total
    solve_lower(p, couplings, weights, unit=True)
    multiply(p, c, vectors.transposed(), weights)


# Within a panel of a reduction, the matrix is left as it is. Its true value is `a - left^T @ conj(right)`,
# where `left` and `right` gain two rows at each step.


def tridiagonal_form(
    p: Code, w: Workspace, a: Matrix, d: Numbers, e: Numbers, vectors: Matrix, taus: Numbers
) -> None:
    lefts, rights = (w.matrix(2 * _PANEL, a.rows, like=a) for _ in range(2))
    sums = _room_for_sums(w, a)
    clear(p, vectors)
    for start in p.range(0, a.rows, _PANEL):
        rest = a[start:, start:]
        left, right, steps = lefts[:, : rest.rows], rights[:, : rest.rows], minimum(rest.rows, _PANEL)
        for i in p.range(steps):
            j, known = start + i, slice(2 * i)
            v, y = vectors[j][start:], left[2 * i + 1]
            _true_column(p, v, rest[i].conj(), right[known], left[known].column(i))
            d.reals()[j] = v[i].real
            reflector(p, v, v, i + 1, taus[j:], e[j:])
            _true_product(p, y, rest, v, taus[j:], left[known], right[known], sums, across=True, down=True)
            _symmetrise(p, left[2 * i :], right[2 * i :], v, taus[j:])
        _update(p, rest, left, right, steps, upper=True)


@procedure
def _symmetrise(p: Code, left: Matrix, right: Matrix, v: Numbers, tau: Numbers) -> None:
    """Given `y = tau a v` in `left[1]`, finds the `w` for which the step subtracts `v w^H + w v^H`."""
    y, total = left[1], Cell(p, v.zero(p.target.lanes(v.dtype)))
    for at in p.lanes(v):
        total.value = p.multiply_add(y[at].conj(), v[at], total.value)
    weight = total.value.map(lambda x: across_lanes(Expr.__add__, x)) * tau[0] * -0.5
    for at in p.lanes(v):
        left[0][at] = right[1][at] = element = v[at]
        left[1][at] = right[0][at] = p.multiply_add(weight, element, y[at])


def bidiagonal_form(p: Code, w: Workspace, a: Matrix, *results: Matrix | Numbers) -> None:
    d, e, left_taus, right_taus = (x for x in results if not isinstance(x, Matrix))
    left_vectors, right_vectors = (x for x in results if isinstance(x, Matrix))
    lefts, rights = (w.matrix(2 * _PANEL, length, like=a) for length in (a.rows, a.columns))
    sums = _room_for_sums(w, a)
    clear(p, left_vectors)
    clear(p, right_vectors)
    for start in p.range(0, a.columns, _PANEL):
        rest = a[start:, start:]
        left, right, steps = lefts[:, : rest.rows], rights[:, : rest.columns], minimum(rest.columns, _PANEL)
        for i in p.range(steps):
            j, k = start + i, 2 * i
            u, v = left[k], right[k + 1]
            copy(p, left[k : k + 1], rest.transposed()[i:])
            _true_column(p, u, u, left[:k], right[:k].column(i))
            reflector(p, u, u, i, left_taus[j:], d[j:])
            _true_product(
                p, right[k], rest, u, left_taus[j:], right[:k], left[:k], sums, across=False, down=True
            )
            k += 1
            _true_column(p, v, rest[i].conj(), right[:k], left[:k].column(i))
            reflector(p, v, v, i + 1, right_taus[j:], e[j:])
            _true_product(
                p, left[k], rest, v, right_taus[j:], left[:k], right[:k], sums, across=True, down=False
            )
            assign(p, left_vectors[j][start:], u)
            assign(p, right_vectors[j][start:], v)
        _update(p, rest, left, right, steps, upper=False)


def _room_for_sums(w: Workspace, a: Matrix) -> Matrix:
    return w.matrix(1 + _MOST_TASKS, max(known(a.rows), 2 * _PANEL), like=a)


@procedure
def _true_column(p: Code, out: Numbers, stored: Numbers, own: Matrix, others: Numbers) -> None:
    for at in p.lanes(out, width=2 * p.target.lanes(out.dtype)):
        out[at] = less_combination(p, stored[at], others.conj(), own, at)


@procedure
def _true_product(
    p: Code,
    out: Numbers,
    a: Matrix,
    x: Numbers,
    tau: Numbers,
    own: Matrix,
    others: Matrix,
    sums: Matrix,
    across: bool,
    down: bool,
) -> None:
    """`tau` times what `sweep` would give for the true matrix."""
    cycles = cycles_of(p, a.rows * a.columns, a) * (1 if across and down else 2)
    tasks = constant(1)
    for count in 2, 4, 8, _MOST_TASKS:
        tasks = select(cycles > _TASK_CYCLES * count * count // 2, count, tasks)
    sweep(p, tasks, cycles, tasks, sums[1:, : out.length], a, x, across=across, down=down)
    weights = dots(p, sums, others, x.conj()).conj()
    for at in p.lanes(out, width=2 * p.target.lanes(out.dtype)):
        total = Cell(p, sums[1][at])
        for task in p.range(1, tasks):
            total.value += sums[1 + task][at]
        out[at] = less_combination(p, total.value, weights, own, at) * tau[0]


def _update(p: Code, a: Matrix, left: Matrix, right: Matrix, steps: Expr, upper: bool) -> None:
    multiply(p, a[steps:, steps:], left[:, steps:].transposed(), right[:, steps:].conj(), upper=upper)
