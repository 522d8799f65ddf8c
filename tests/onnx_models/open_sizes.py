"""Imports a model with every dimension of its inputs symbolic, and compares it with imports for exact sizes.

    python tests/onnx_models/open_sizes.py [PATTERN ...]

The script does so for ONNX's node tests, and lists the functions that fixed a size.
"""

import random
import sys
from collections import Counter

import numpy as np
from onnx_models.node_cases import load_cases, load_model

from tensorweld.driver.observing import Observer
from tensorweld.errors import BadIndexError, BadValueError, UnsupportedError
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import Relation, Role, substitute, symbols_in
from tensorweld.ir.types import TensorType
from tensorweld.passes.sizes import close
from tensorweld.reference.evaluate import OtherSizesError, evaluate


def open_source(model):
    """With no dimension declared."""
    model = type(model).FromString(model.SerializeToString())
    for x in model.graph.input:
        for dimension in x.type.tensor_type.shape.dim:
            dimension.Clear()
    return load_model(model)._source


def imported(source, arrays, is_symbolic):
    with Guards(Observer(arrays)) as guards:
        shapes = [[guards.symbol("n", size) if is_symbolic else size for size in x.shape] for x in arrays]
        types = [
            TensorType(x.dtype, tuple(shape)) for x, shape in zip(source.parameters, shapes, strict=True)
        ]
        graph, fixed = source.specialise(arrays, types, values_change=is_symbolic)
    return close(graph, guards), guards, fixed


def other_sizes(closed, examples, draw):
    """Values for the symbols that meet the guards, or else the examples."""
    shapes = [size for x in closed.graph.parameters for size in x.shape]
    symbols = [x for x in closed.symbols if x.role is Role.ARGUMENT]
    values = dict(zip(symbols, examples, strict=True))
    rooms = {x: x.most for x in closed.symbols if x.role is Role.ROOM}
    for symbol in draw.sample(symbols, len(symbols)):
        tried = values | {symbol: draw.choice([0, 1, 2, values[symbol] + 1, 2 * values[symbol], 7])}
        tried = dict(zip(symbols, (substitute(size, tried) for size in shapes), strict=True))
        if all(x.least <= size <= x.most for x, size in tried.items()) and all(
            x.relation.holds(substitute(x.size, tried | rooms)) for x in closed.guards
        ):
            values = tried
    return values


def outcome(graph, arrays, sizes=None):
    try:
        return evaluate(graph, arrays, sizes)
    except (BadIndexError, BadValueError):
        return ()


def check_open(model, arrays, tries=3):
    """Returns the functions that fixed a size. Raises TensorweldError if the model is refused."""
    source, draw = open_source(model), random.Random(0)
    closed, guards, _ = imported(source, arrays, is_symbolic=True)
    examples = [size for x in arrays for size in x.shape]
    for attempt in range(tries):
        values = (
            other_sizes(closed, examples, draw)
            if attempt
            else dict(zip(closed.symbols, examples, strict=False))
        )
        shapes = [[substitute(size, values) for size in x.shape] for x in closed.graph.parameters]
        resized = [np.resize(x, shape) for x, shape in zip(arrays, shapes, strict=True)]
        try:
            results = outcome(closed.graph, resized, values)
        except OtherSizesError:
            assert attempt, "the graph is not for the call that it was imported for"
            continue
        for got, want in zip(
            results, outcome(imported(source, resized, False)[0].graph, resized), strict=True
        ):
            assert (got.dtype, got.shape) == (want.dtype, want.shape), shapes
            if want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, err_msg=str(shapes))
            else:
                assert got.tobytes() == want.tobytes(), shapes
    pins = (x for x in guards.recorded if x.relation is Relation.ZERO and len(symbols_in(x.size)) == 1)
    return {x.asker for x in pins}


def main():
    askers, failed = Counter(), False
    for case in load_cases("|".join(sys.argv[1:])):
        try:
            askers.update(check_open(case.model, case.inputs))
        except Exception as error:
            failed |= not isinstance(error, UnsupportedError)
            print(case.name, type(error).__name__, " ".join(str(error).split())[:200])
    print(*(f"{count} {asker}" for asker, count in askers.most_common()), sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
