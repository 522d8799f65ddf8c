"""The Hypothesis strategy for whole cases."""

import functools
from dataclasses import replace

from fuzz.case import Case
from fuzz.grow import control, elementwise, indexing, movement, products, reductions
from fuzz.grow.dice import Dice
from fuzz.grow.scope import Scope
from fuzz.schedule import draw_schedule
from hypothesis import strategies as st

from tensorweld.target import AVX2, SSE4, can_run, host_target

_FAMILIES = [module.STEPS for module in (elementwise, movement, indexing, reductions, products, control)]
# Elements in a tensor. Kernels are tiled and shared between threads from some thousands on.
_ROOMS = (24,) * 3 + (200,) * 4 + (2000,) * 4 + (12_000,) * 4 + (50_000,) * 4 + (400_000,)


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
    dice = Dice(draw)
    target, guard_start, schedule = _target(dice), dice.one_in(3), draw_schedule(dice)
    # Leaving families out makes the others meet each other more often.
    steps = [step for family in dice.some(_FAMILIES) or _FAMILIES for step in family]
    numbers = dice.pick(("whole", "whole", "real", "wild"))
    scope = Scope(dice, dice.pick(_ROOMS), numbers, [elementwise.arithmetic, *steps])
    scope.fresh(dice.dtype(), dice.shape(scope.room))
    scope.grow(dice.pick((1, 2, 3, 3, 4, 4, 5, 6, 8, 12)))
    results = scope.unused() or scope.pool[-1:]
    results += [dice.pick(scope.pool + results) for _ in range(dice.pick((0, 0, 0, 1, 2)))]
    return Case(scope.b.finish(results), tuple(scope.inputs), target, guard_start, schedule)
