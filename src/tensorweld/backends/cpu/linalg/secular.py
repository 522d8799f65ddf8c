"""The eigenproblem of `diag(poles) + z z^T`, which is the heart of divide and conquer.

The eigenvalues are the roots of the secular equation `1 + sum(z^2 / (poles - x)) = 0`, one beyond each pole.
Each is found as an offset from the nearer pole, its *origin*, so that its distance from any pole is accurate.
Following Gu and Eisenstat, `z` is then replaced by that for which the roots are exact. So the vectors are
orthogonal however close the roots are. For singular values, the poles and the roots are squared.

All of it is in f64, on a problem with a norm near 1, with a root or a pole in each lane.
"""

from dataclasses import dataclass
from typing import Final

from tensorweld.backends.cpu.linalg.products import ceiling
from tensorweld.codegen.expr import Expr, Prim, any_lane, apply, constant, select
from tensorweld.codegen.math.arithmetic import with_sign_of
from tensorweld.codegen.procedures import Cell, Code, Lanes, Matrix, Reals, shared
from tensorweld.ir.types import DType

_ROUNDOFF: Final = 2.0**-53
_LEAST_OFFSET: Final = 1e-100  # Deflation keeps every root much further from its origin.
_INTERPOLATIONS: Final = 30  # Five are usual. After these, bisection is sure to finish.
_BISECTIONS: Final = 64
_POLE_CYCLES: Final = 8


@dataclass(frozen=True, slots=True)
class Problem:
    is_squared: bool
    poles: Reals  # Ascending, and well apart. For singular values, the first is 0.
    z: Reals
    origins: Reals
    offsets: Reals
    exact_z: Reals

    def part(self, span: slice) -> "Problem":
        vectors = self.poles, self.z, self.origins, self.offsets, self.exact_z
        return Problem(self.is_squared, *(x[span] for x in vectors))

    def distance(self, pole: Expr, origin: Expr) -> Expr:
        return (pole - origin) * (pole + origin) if self.is_squared else pole - origin

    def root(self, at: Expr) -> Expr:
        origin, offset = self.origins[at], self.offsets[at]
        return _sqrt(origin * origin + offset) if self.is_squared else origin + offset


def solve(p: Code, problem: Problem, slots: Reals, vectors: tuple[Matrix, ...]) -> None:
    """Element `i` of each vector goes in row `slots[i]`. Any left singular vectors come second."""
    tasks = ceiling(problem.poles.length, _width(p))
    cycles = tasks * problem.poles.length * _POLE_CYCLES
    _find_roots(p, tasks, 6 * cycles, problem)
    _find_exact_z(p, tasks, cycles, problem)
    _find_vectors(p, tasks, 2 * cycles, problem, slots, vectors)


def _width(p: Code) -> int:
    return max(p.target.lanes(DType.F64), 4)


def _own(p: Code, task: Expr, problem: Problem) -> Lanes:
    return Lanes(task * _width(p), _width(p)).within(problem.poles.length)


def _sqrt(x: Expr) -> Expr:
    return apply(Prim.SQRT, x)


def _cell(p: Code, number: float) -> Cell[Expr]:
    return Cell(p, constant(number, DType.F64).splat(_width(p)))


@shared
def _find_roots(p: Code, task: Expr, problem: Problem) -> None:
    poles, z, at = problem.poles, problem.z, _own(p, task, problem)
    inner = at.within(poles.length - 1)
    left, right = poles[at], poles[1:][inner]
    total = Cell(p, constant(0, DType.F64))
    for i in p.range(poles.length):
        total.value += z[i] * z[i]
    # The last root is given a pole of no weight on its right, so far off that the left one is nearer.
    gap = select(at.below(poles.length - 1), problem.distance(right, left), 4.0 * total.value)
    half, middle = 0.5 * gap, _cell(p, 1)
    for i in p.range(poles.length):
        middle.value += z[i] * z[i] / (problem.distance(poles[i], left) - half)
    is_left = middle.value >= 0.0
    weights = [x * x for x in (z[at], z[1:][inner])]
    near, far = select(is_left, *weights), select(is_left, *weights[::-1])
    origin, gap = select(is_left, left, right), select(is_left, gap, -gap)
    guess = _model_root(middle.value + (weights[0] - weights[1]) / half, near, far, gap)
    problem.origins[at] = origin
    problem.offsets[at] = _refined(p, problem, origin, near, gap, guess, ~at.below(poles.length))


def _model_root(rest: Expr, near: Expr, far: Expr, gap: Expr) -> Expr:
    """The `x` between 0 and `gap` for which `rest - near / x + far / (gap - x)` is 0."""
    a, b = rest * gap + near + far, near * gap
    root = _sqrt(abs(a * a - 4.0 * b * rest))
    return select(a > 0.0, 2.0 * b, a - root) / select(a > 0.0, a + root, 2.0 * rest)


def _refined(
    p: Code, problem: Problem, origin: Expr, weight: Expr, gap: Expr, guess: Expr, idle: Expr
) -> Expr:
    """Each step fits the function and its slope with two poles, and takes the root of that.

    The slope from the poles behind the origin is given to the origin or to the far pole. Either choice can
    be slow, so a lane that gains too little changes to the other, as in Li's method.
    """
    sign = with_sign_of(gap, constant(1, DType.F64))
    low, high, previous = _cell(p, _LEAST_OFFSET), Cell(p, 0.5 * abs(gap)), _cell(p, float("inf"))
    size = Cell(p, select((guess * sign > low.value) & (guess * sign < high.value), guess * sign, high.value))
    is_done, is_shared, steps = Cell(p, idle), Cell(p, idle), Cell(p, constant(0))
    with p.repeat():
        x = size.value * sign
        rest, error, below, above = _evaluate(p, problem, origin, x)
        value = rest - weight / x
        is_root = abs(value) <= 4.0 * _ROUNDOFF * (error + weight / size.value)
        low.value = select(value * sign < 0.0, size.value, low.value)
        high.value = select(value * sign < 0.0, high.value, size.value)
        is_shared.value ^= abs(value) > 0.1 * previous.value
        previous.value = abs(value)
        behind, beyond = select(gap > 0.0, below, above), select(gap > 0.0, above, below)
        own, other = select(is_shared.value, behind, 0.0), select(is_shared.value, beyond, beyond + behind)
        away = gap - x
        new = sign * _model_root(
            rest + x * own - away * other, weight + x * x * own, away * away * other, gap
        )
        is_inside = (new > low.value) & (new < high.value) & (steps.value < _INTERPOLATIONS)
        otherwise = select(is_root, size.value, _sqrt(low.value * high.value))
        size.value = select(is_done.value, size.value, select(is_inside, new, otherwise))
        is_done.value |= is_root
        steps.value += 1
        p.break_if(~any_lane(~is_done.value) | (steps.value > _INTERPOLATIONS + _BISECTIONS))
    return size.value * sign


def _evaluate(p: Code, problem: Problem, origin: Expr, x: Expr) -> list[Expr]:
    """Without the origin's term: the function, a measure of its rounding, and its slope from each side."""
    total, error, below, above = (_cell(p, start) for start in (1, 1, 0, 0))
    for i in p.range(problem.poles.length):
        distance, z = problem.distance(problem.poles[i], origin), problem.z[i]
        ratio = select(distance.ne(0.0), z / (distance - x), 0.0)
        total.value = p.fused(ratio, z, total.value)
        error.value += abs(total.value)
        below.value = select(distance < 0.0, p.fused(ratio, ratio, below.value), below.value)
        above.value = select(distance < 0.0, above.value, p.fused(ratio, ratio, above.value))
    return [cell.value for cell in (total, error, below, above)]


@shared
def _find_exact_z(p: Code, task: Expr, problem: Problem) -> None:
    """Löwner's formula."""
    at, product = _own(p, task, problem), _cell(p, 1)
    poles = problem.poles[at]
    for j in p.range(problem.poles.length):
        to_root = problem.offsets[j] - problem.distance(poles, problem.origins[j])
        product.value *= to_root / select(at.holds(j), 1.0, problem.distance(problem.poles[j], poles))
    problem.exact_z[at] = with_sign_of(problem.z[at], _sqrt(abs(product.value)))


@shared
def _find_vectors(p: Code, task: Expr, problem: Problem, slots: Reals, vectors: tuple[Matrix, ...]) -> None:
    at = _own(p, task, problem)
    origin, offset = problem.origins[at], problem.offsets[at]

    def elements(i: Expr) -> list[Expr]:
        right = problem.exact_z[i] / (problem.distance(problem.poles[i], origin) - offset)
        return [right, select(i.eq(0), -1.0, problem.poles[i] * right)] if problem.is_squared else [right]

    squares = [_cell(p, 0) for _ in vectors]
    for i in p.range(problem.poles.length):
        for total, x in zip(squares, elements(i), strict=True):
            total.value = p.fused(x, x, total.value)
    scales = [1.0 / _sqrt(total.value) for total in squares]
    for i in p.range(problem.poles.length):
        for matrix, x, scale in zip(vectors, elements(i), scales, strict=True):
            matrix[slots[i]].reals()[at] = x * scale
