"""The Householder QR factorisation, blocked, and the product of its reflectors."""

from typing import NamedTuple

from tensorweld.errors import ShapeError
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.library.linalg.matrices import (
    COLUMN,
    ROW,
    Batch,
    adjoint,
    along,
    combine_rows,
    eye,
    index,
    magnitude,
    matmul,
    outer,
    powers_of_two,
    real_part,
    resize,
    scaled,
    spread,
    squared,
    zeros,
)
from tensorweld.library.linalg.solves import solve_lower, solve_upper
from tensorweld.library.loops import (
    block_size,
    counter,
    loop,
    read,
    read_span,
    whole_blocks,
    write,
    write_span,
)
from tensorweld.library.tensor import Tensor, conj, copysign, imag, maximum, sqrt, where

# Householder reflectors `I - tau v v^H`, chosen as LAPACK chooses them.


class Reflector(NamedTuple):
    vector: Tensor  # Zeros, then 1 at the head, then the rest.
    tau: Tensor
    beta: Tensor  # What the head becomes. It is real.


def reflector(x: Tensor, head: Tensor) -> Reflector:
    """The reflector whose adjoint zeroes `x` after index `head`, and leaves it alone before."""
    alpha, tail = read(x, 1, head), where(index(x) > head, x, 0)
    tail_size = magnitude(tail).reduce(Fn.MAXIMUM, (1,))
    done = (tail_size == 0) & (imag(alpha) == 0) if x.dtype.is_complex else tail_size == 0
    unit, inverse = powers_of_two(maximum(tail_size, magnitude(alpha)))
    first, tail = scaled(alpha, inverse), scaled(tail, spread(inverse, tail))
    # With the sign opposite to the head's, `gap` suffers no cancellation.
    beta = -copysign(sqrt(squared(first) + squared(tail).sum((1,))), real_part(first))
    gap = first - beta.astype(x.dtype)
    rest = where(index(x) > head, tail * spread(where(done, 0, 1 / gap), tail), 0)
    tau = where(done, 0, -gap / beta.astype(x.dtype))
    return Reflector(where(index(x) == head, 1, rest), tau, where(done, real_part(alpha), beta * unit))


def reflect_columns(a: Tensor, h: Reflector) -> Tensor:
    """`H^H @ a`."""
    weights = conj(h.vector * spread(h.tau, h.vector))
    return a - outer(h.vector, combine_rows(weights, a))


def unpack(packed: Tensor, start: Tensor) -> Tensor:
    """The vectors that are stored below a diagonal that begins in row `start`."""
    depth = index(packed, ROW) - index(packed, COLUMN)
    return where(depth > start, packed, (depth == start).astype(packed.dtype))


def apply_block(vectors: Tensor, taus: Tensor, c: Tensor, *, inverse: bool = False) -> Tensor:
    """`Q @ c`, or `Q^H @ c`, where Q is the product of the reflectors in the columns of `vectors`.

    Applied one by one, reflector i subtracts `v[i] y[i]`, where `y[i]` is `tau[i] v[i]^H` times what
    those before it left. That is a triangular system for `y`, and the rest is matrix products.
    """
    rows = adjoint(vectors)
    rows = rows * along(conj(taus) if inverse else taus, ROW, rows)
    solve = solve_lower if inverse else solve_upper
    return c - matmul(vectors, solve(matmul(rows, vectors), matmul(rows, c), unit_diagonal=True))


def apply_all(vectors: Tensor, taus: Tensor, c: Tensor) -> Tensor:
    """`Q @ c`, for any number of reflectors."""
    _, m, count = vectors.shape
    block, padded = block_size(count), whole_blocks(count)

    def step(start: Tensor, c: Tensor, vectors: Tensor, taus: Tensor) -> list[Tensor]:
        return [apply_block(read_span(vectors, COLUMN, start, block), read_span(taus, 1, start, block), c)]

    fixed = [resize(vectors, m, padded), resize(taus, padded)]
    return loop(range(padded - block, -1, -block), step, [c], fixed)[0]


def qr(b: Builder, a: Value) -> tuple[Value, Value]:
    """R with the reflectors' vectors below its diagonal, and their taus, as from LAPACK's geqrf."""
    batch = Batch.of(b, a, "a QR factorisation")
    if not a.type.size:
        return a, batch.zeros(a.dtype, min(a.shape[-2:]))
    packed, taus = _factor(batch.flatten(a))
    return batch.restore(packed), batch.restore(taus)


def householder_product(b: Builder, packed: Value, taus: Value) -> Value:
    """The leading columns of Q, as many as `packed` has, as from LAPACK's orgqr."""
    batch = Batch.of(b, packed, "a product of reflectors")
    m, n = packed.shape[-2:]
    count = taus.shape[-1] if taus.shape else 0
    if not batch.holds(taus, count) or not m >= n >= count:
        raise ShapeError(
            f"the reflectors {packed.type} do not fit the taus {taus.type}",
            fix="give at least as many rows as columns, and at least as many columns as taus",
        )
    a = batch.flatten(packed)
    if not taus.type.size:
        return batch.restore(eye(a))
    vectors = unpack(resize(a, m, count), counter(a, 0))
    return batch.restore(apply_all(vectors, batch.flatten(taus), eye(a)))


def _factor(a: Tensor) -> list[Tensor]:
    count, m, n = a.shape
    steps = min(m, n)
    block, padded = block_size(steps), whole_blocks(steps)
    if block == steps:
        return _factor_panel(a, counter(a, 0))

    def step(start: Tensor, a: Tensor, taus: Tensor) -> list[Tensor]:
        panel, new_taus = _factor_panel(read_span(a, COLUMN, start, block), start)
        reflected = apply_block(unpack(panel, start), new_taus, a, inverse=True)
        a = where((index(a, ROW) >= start) & (index(a, COLUMN) >= start), reflected, a)
        return [write_span(a, COLUMN, start, panel), write_span(taus, 1, start, new_taus)]

    a = resize(a, max(m, padded), max(n, padded))
    a, taus = loop(range(0, padded, block), step, [a, zeros(a, (count, padded))])
    return [resize(a, m, n), resize(taus, steps)]


def _factor_panel(panel: Tensor, start: Tensor) -> list[Tensor]:
    """Factors columns whose diagonal begins in row `start`. Returns them and their taus."""

    def step(j: Tensor, a: Tensor, taus: Tensor, start: Tensor) -> list[Tensor]:
        i = start + j
        h = reflector(read(a, COLUMN, j), i)
        column = where(index(h.vector) == i, spread(h.beta.astype(a.dtype), h.vector), h.vector)
        changed = where(index(a, COLUMN) == j, along(column, ROW, a), reflect_columns(a, h))
        return [where((index(a, ROW) >= i) & (index(a, COLUMN) >= j), changed, a), write(taus, 1, j, h.tau)]

    count, m, n = panel.shape
    return loop(range(min(m, n)), step, [panel, zeros(panel, (count, min(m, n)))], [start])
