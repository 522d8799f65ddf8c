"""Cases with symbolic sizes that a test writes itself."""

import numpy as np
from fuzz.case import Case
from fuzz.grow.dice import random_array
from fuzz.worker import Worker

from tensorweld.ir.builder import Builder
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import MOST
from tensorweld.passes.sizes import close
from tensorweld.target import host_target


def sized_case(types, body, calls, target=None, high=MOST):
    """`types` takes the symbols, and `body` a builder and the parameters. Plans are for the first call."""
    with Guards() as guards:
        symbols = [guards.symbol(name, size, high=high) for name, size in zip("nmp", calls[0], strict=False)]
        graph = Builder().region(types(*symbols), body)
    others = tuple(x.typical for x in guards.symbols[len(symbols) :])  # Rooms, and what the program defines.
    calls = [call + others for call in calls]
    closed, rng = close(graph, guards), np.random.default_rng(0)
    assert all(x.least <= size for call in calls for x, size in zip(closed.symbols, call, strict=True))
    inputs = tuple(random_array(rng, type.typical, "whole") for type in graph.parameter_types)
    return Case(
        closed.graph, inputs, target or host_target(), False, symbols=closed.symbols, calls=tuple(calls)
    )


def assert_passes(*cases):
    with Worker() as worker:
        for case in cases:
            verdict = worker.check(case)
            assert not verdict.fault, f"{verdict.fault}: {verdict.detail}"
