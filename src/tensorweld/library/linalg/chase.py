"""The implicit QR iteration on a real band matrix, which eigh and the SVD share.

The matrix is its diagonal `d` and the off-diagonal `e`, which ends in a zero to be as long. A sweep
starts with a shifted rotation at the top of the last block that zeros in `e` have not split up. That
makes a bulge outside the band, which further rotations chase off the bottom of the block.

A batch goes in lockstep, so that indices are scalars and the batch can be vectorised. Outside its own
block a matrix has no bulge, so its rotations are exactly the identity.
"""

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple, TypeAlias

from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.library.linalg.loops import counter, loop_while, read, read_span, write, write_span
from tensorweld.library.linalg.matrices import ROW, index, last_true, spread
from tensorweld.library.linalg.scaling import powers_of_two, roundoff
from tensorweld.library.tensor import Tensor, copysign, maximum, sqrt, where

SWEEPS_PER_VALUE: Final = 30  # LAPACK's limit. Two or three are usual.


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return self.cos * x + self.sin * y, self.cos * y - self.sin * x


class Window(NamedTuple):
    """What step i reads and writes: d[i], d[i + 1], e[i] and e[i + 1]."""

    top: Tensor
    bottom: Tensor
    between: Tensor
    after: Tensor


# (d, e, a block's first row, its last row) -> the rotation that starts a sweep.
Start: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Rotation]
# (window, rotation) -> the new window, the next rotation, and the rotation for each basis.
Step: TypeAlias = Callable[[Window, Rotation], tuple[Window, Rotation, Sequence[Rotation]]]


def givens(x: Tensor, y: Tensor) -> tuple[Rotation, Tensor]:
    """The rotation that takes (x, y) to (r, 0), and r. It is exactly the identity if y is zero."""
    unit, inverse = powers_of_two(maximum(abs(x), abs(y)))
    near, far = x * inverse, y * inverse
    length = copysign(sqrt(near * near + far * far), x)
    idle = y == 0
    rotation = Rotation(where(idle, 1, near / length), where(idle, 0, far / length))
    return rotation, where(idle, x, length * unit)


def hypot(x: Tensor, y: Tensor) -> Tensor:
    return abs(givens(x, y)[1])


def diagonalise(
    d: Tensor, e: Tensor, bases: Sequence[Tensor], start: Start, step: Step
) -> tuple[Tensor, list[Tensor], Tensor]:
    """The final diagonal, the bases with their rows rotated, and how much of `e` failed to vanish.

    The matrix must have been scaled to a norm near 1.
    """
    n = d.shape[1]
    if n == 1:
        return d, list(bases), _remaining(e)

    def unfinished(sweeps: Tensor, d: Tensor, e: Tensor, *bases: Tensor) -> Tensor:
        return (sweeps < SWEEPS_PER_VALUE * n) & (e != 0).reduce(Fn.OR, (0, 1))

    def sweep(sweeps: Tensor, d: Tensor, e: Tensor, *bases: Tensor) -> list[Tensor]:
        last = last_true(e != 0) + 1
        first = last_true((e == 0) & (index(e) < spread(last, e))) + 1
        opening = start(d, e, first, last)
        d, e, *rotated = _chase([d, e, *bases], opening, where(last > 0, first, n), last, step)
        return [sweeps + 1, d, _deflate(d, e), *rotated]

    _, d, e, *rotated = loop_while(unfinished, sweep, [counter(d, 0), d, _deflate(d, e), *bases])
    return d, rotated, _remaining(e)


def _remaining(e: Tensor) -> Tensor:
    return (e != 0).astype(DType.I32).sum((1,))


def _deflate(d: Tensor, e: Tensor) -> Tensor:
    """Zeroes what is negligible beside its neighbours, or so small that a bulge could underflow."""
    epsilon = roundoff(d.dtype)
    neighbours = abs(d) + abs(d).slice(1, 1, d.shape[1]).pad(1, 0, 1)
    return where(abs(e) <= epsilon * (neighbours + epsilon), 0, e)


def _chase(state: list[Tensor], opening: Rotation, first: Tensor, last: Tensor, step: Step) -> list[Tensor]:
    """One sweep over `state`, which is d, e and the bases."""

    def body(i: Tensor, cos: Tensor, sin: Tensor, d: Tensor, e: Tensor, *rest: Tensor) -> list[Tensor]:
        *bases, opening_cos, opening_sin, first, _ = rest
        opens, j = first == i, i + 1
        rotation = Rotation(where(opens, opening_cos, cos), where(opens, opening_sin, sin))
        window = Window(read(d, 1, i), read(d, 1, j), read(e, 1, i), read(e, 1, j))
        window, following, turns = step(window, rotation)
        d = write(write(d, 1, i, window.top), 1, j, window.bottom)
        e = write(write(e, 1, i, window.between), 1, j, window.after)
        rotated = [_rotate_rows(basis, i, turn) for basis, turn in zip(bases, turns, strict=False)]
        return [j, *following, d, e, *rotated]

    carried = [first.reduce(Fn.MINIMUM, (0,)), opening.cos.like(1), opening.sin.like(0), *state]
    fixed = [*opening, first, last.reduce(Fn.MAXIMUM, (0,))]
    return loop_while(lambda i, *rest: i < rest[-1], body, carried, fixed)[3:]


def _rotate_rows(basis: Tensor, i: Tensor, rotation: Rotation) -> Tensor:
    pair = read_span(basis, ROW, i, 2)
    sin = spread(rotation.sin, pair)
    mixed = spread(rotation.cos, pair) * pair + where(index(pair, ROW) == 0, sin, -sin) * pair.reverse(ROW)
    return write_span(basis, ROW, i, mixed)
