"""Householder reflectors `I - tau v v^H`, chosen as LAPACK chooses them."""

from typing import NamedTuple

from tensorweld.ir.ops import Fn
from tensorweld.library.linalg.loops import block_size, loop, read, read_span, whole_blocks
from tensorweld.library.linalg.matrices import (
    COLUMN,
    ROW,
    adjoint,
    along,
    combine_rows,
    index,
    matmul,
    outer,
    real_part,
    resize,
    spread,
)
from tensorweld.library.linalg.scaling import magnitude, powers_of_two, scaled, squared
from tensorweld.library.linalg.triangular import solve_lower, solve_upper
from tensorweld.library.tensor import Tensor, conj, copysign, imag, maximum, sqrt, where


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
