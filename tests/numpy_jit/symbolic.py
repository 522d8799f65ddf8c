"""Runs tw.jit's symbolic graphs on the reference evaluator, which is far quicker than compiling them."""

import contextlib
from unittest import mock

import numpy as np

from tensorweld.driver import symbolic, variants
from tensorweld.driver.compile import Specialisation
from tensorweld.ir.graph import substituted
from tensorweld.ir.sizes import MOST
from tensorweld.reference.evaluate import OtherSizesError, evaluate


def evaluated(source, options, arguments):
    """In place of `compile_source`."""
    graph, binding = source.graph(), options.binding
    if binding is None:
        return Specialisation(lambda *arrays: evaluate(graph, arrays), 0, source, options, False)

    def accepts(shapes):
        if list(map(len, shapes)) != [x.rank for x in graph.parameters]:
            return False
        values = binding.values(shapes)
        return list(shapes) == [substituted(x.shape, values) for x in graph.parameters] and all(
            x.relation.holds(substituted(x.size, values)) for x in binding.requirements()
        )

    def call(*arrays):
        if accepts(shapes := list(map(np.shape, arrays))):
            with contextlib.suppress(OtherSizesError):
                return evaluate(graph, arrays, binding.values(shapes) | dict.fromkeys(binding.rooms, MOST))
        return None

    return Specialisation(call, 0, source, options, False, accepts=accepts)


@contextlib.contextmanager
def on_the_evaluator():
    with (
        mock.patch.object(symbolic, "compile_source", evaluated),
        mock.patch.object(variants, "compile_source", evaluated),
    ):
        yield
