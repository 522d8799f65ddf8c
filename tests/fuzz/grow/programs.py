"""Whole cases: a Hypothesis strategy for those with fixed sizes, and a function of a seed for the others."""

import contextlib
import functools
import random
from dataclasses import replace

from fuzz.case import Case
from fuzz.grow import control, elementwise, indexing, movement, products, reductions
from fuzz.grow.dice import Dice
from fuzz.grow.scope import Scope
from fuzz.schedule import draw_schedule
from hypothesis import strategies as st

from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import MOST, Role, UndecidedError, substitute
from tensorweld.passes.sizes import close
from tensorweld.target import AVX2, SSE4, can_run, host_target

_FAMILIES = [module.STEPS for module in (elementwise, movement, indexing, reductions, products, control)]
# Elements in a tensor. Kernels are tiled and shared between threads from some thousands on.
_ROOMS = (24,) * 3 + (200,) * 4 + (2000,) * 4 + (12_000,) * 4 + (50_000,) * 4 + (400_000,)
_CALLS = 6


@functools.cache
def _targets():
    return [host_target(), *filter(can_run, (AVX2, SSE4))]


def _target(dice):
    target = dice.pick(_targets())
    if dice.one_in(2):
        l1_bytes = dice.pick((64, 256, 2048))
        return replace(target, l1_bytes=l1_bytes, l2_bytes=l1_bytes * dice.pick((4, 16)))
    return target


@st.composite
def cases(draw):
    dice = Dice(lambda most: draw(st.integers(0, most)))
    return _case(dice, _ROOMS, [], dice.shape)


def _case(dice, rooms, more_steps, first_shape):
    target, guard_start, schedule = _target(dice), dice.one_in(3), draw_schedule(dice)
    # Leaving families out makes the others meet each other more often.
    steps = [step for family in dice.some(_FAMILIES) or _FAMILIES for step in family]
    numbers = dice.pick(("whole", "whole", "real", "wild"))
    scope = Scope(dice, dice.pick(rooms), numbers, [elementwise.arithmetic, *steps, *more_steps])
    scope.fresh(dice.dtype(), first_shape(scope.room))
    scope.grow(dice.pick((1, 2, 3, 3, 4, 4, 5, 6, 8, 12)))
    results = scope.unused() or scope.pool[-1:]
    results += [dice.pick(scope.pool + results) for _ in range(dice.pick((0, 0, 0, 1, 2)))]
    return Case(scope.b.finish(results), tuple(scope.inputs), target, guard_start, schedule)


def symbolic_case(seed):
    """A closed graph, with the sizes of several calls."""
    for attempt in range(100):
        chance = random.Random(f"{seed}/{attempt}")
        # No guard can be about a local size, so a step that needs one spoils the attempt.
        with contextlib.suppress(UndecidedError):
            return replace(_symbolic_case(Dice(functools.partial(chance.randint, 0))), seed=seed)
    raise AssertionError(f"no program could be drawn from {seed}")


def _symbolic_case(dice):
    """Each symbol is drawn at the greatest value that a call will give it."""

    def first_shape(room):
        shape = list(dice.shape(room, dice.pick((1, 2, 2, 3, 3, 4))))
        for name, axis in zip("nmp"[: dice.between(1, 3)], dice.shuffled(range(len(shape))), strict=False):
            top = max(shape[axis], 3)
            shape[axis] = guards.symbol(name, top, dice.pick((0, 0, 0, 1, 2)), dice.pick((MOST, MOST, top)))
            dice.symbols.append(shape[axis])
        return tuple(shape)

    with Guards() as guards:
        steps = [elementwise.size_value, *[control.sized_by_data] * dice.pick((0, 0, 2, 8))]
        case = _case(dice, _ROOMS[:-3], steps, first_shape)
    planned = {x.number: dice.pick((x.typical, 1, 17, 200)) for x in guards.symbols}
    closed = close(case.graph, guards, planned=planned)
    calls = _calls(dice, closed, guards.symbols)
    return replace(case, graph=closed.graph, symbols=closed.symbols, calls=calls)


def _calls(dice, closed, examples):
    """Sizes that meet the guards: the ends of the ranges, and those around vectors and tiles."""
    # A room gets what its DATA symbol, which follows it, was drawn at. That is sometimes too little.
    tops = [examples[x.number + (x.role is Role.ROOM)].typical for x in closed.symbols]
    lows = [x.least if x.role is Role.ARGUMENT else tops[x.number] for x in closed.symbols]

    def some_size(low, top):
        size = dice.pick((low, low + 1, top, top - 1, dice.between(low, top), *[dice.fixed_size(top)] * 3))
        return min(max(size, low), top)

    def is_allowed(call):
        values = dict(zip(closed.symbols, call, strict=True))
        is_in_range = all(x.is_computed or x.least <= size <= x.most for x, size in values.items())
        return is_in_range and all(x.relation.holds(substitute(x.size, values)) for x in closed.guards)

    drawn = [tuple(tops), tuple(lows), *(tuple(map(some_size, lows, tops)) for _ in range(4 * _CALLS))]
    return tuple(filter(is_allowed, dict.fromkeys(drawn)))[:_CALLS]
