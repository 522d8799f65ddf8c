"""Adds checks and calls to Python to a case, and says what they must do."""

import random
from dataclasses import replace

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.callbacks import callback, register
from tensorweld.ir.ops import Direction
from tensorweld.passes.inline import inline_calls
from tensorweld.passes.rewrite import copy_adding_effects

HEARD = []  # The number of each call to Python, in order.


def _echo(number, x):
    HEARD.append(int(number))
    return [x]


register("fuzz.echo", _echo)


def with_effects(case, may_call_python=True):
    """Some values pass through Python unchanged, and some integers are checked against a number."""
    if not case.schedule.effect_seed:
        return case
    chance = random.Random(case.schedule.effect_seed)
    calls = chance.choice((0, 0.1)) * may_call_python

    def rule(b, node, operands):
        if node.regions or not operands:
            return None
        (result, *others), number = b.node(node.op, operands), chance.randrange(1000)
        if result.dtype.is_integer and result.dtype.bits >= 8 and chance.random() < 0.15:
            unlucky = b.full(chance.choice((2, 8, 64, 99, 123)), result.dtype, result.shape)
            holds = b.add(ops.Compare(Direction.NE), result, unlucky)
            b.require(holds, ops.Failure(ops.Fault.VALUE, f"check {number}"))
        if chance.random() < calls:
            operands = b.constant(np.array(number)), result
            (result,) = b.effect(callback("fuzz.echo", [x.type for x in operands], [result.type]), *operands)
        return [result, *others]

    b = Builder()
    parameters = [b.parameter(type) for type in case.graph.parameter_types]
    return replace(case, graph=b.finish(copy_adding_effects(b, inline_calls(case.graph), parameters, rule)))
