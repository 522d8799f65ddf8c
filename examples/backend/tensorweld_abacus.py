"""A back end for an imaginary device that knows a few float32 ops. NumPy plays the device.

    pip install examples/backend
    tensorweld test-backend abacus

A real one would hand the text to a compiler that reads StableHLO. This one matches it a line at a time.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorweld import plugin

ARITHMETIC = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "negate": np.negative,
    "exponential": np.exp,
    "tanh": np.tanh,
}
LINE = re.compile(r"(%\d+) = \"?([\w.]+)(.*) : .*tensor<((?:\d+x)*)f32>")


def translate(name: str, rest: str, shape: tuple[int, ...]) -> Callable[..., Any]:
    op = name.removeprefix("stablehlo.")
    lists = [[int(x) for x in re.findall(r"\d+", each)] for each in re.findall(r"\[(.*?)\]", rest)]
    if op in ARITHMETIC:
        return ARITHMETIC[op]
    if op == "reshape":
        return lambda x: x.reshape(shape)
    if op == "transpose":
        return lambda x: x.transpose(lists[0])
    if op == "broadcast_in_dim" and lists[0] == sorted(lists[0]):
        new_axes = [axis for axis in range(len(shape)) if axis not in lists[0]]
        return lambda x: np.broadcast_to(np.expand_dims(x, new_axes), shape)
    if op == "dot_general" and "batching_dims" not in rest:
        return lambda x, y: np.tensordot(x, y, (lists[0], lists[1]))
    if op == "constant" and (number := re.fullmatch(r" dense<([-+.\de]+)>", rest)):
        return lambda: np.full(shape, float(number[1]), np.float32)
    raise plugin.UnsupportedError(f"the abacus cannot do this {name}")


def compile(module: plugin.Module) -> plugin.Function:
    *body, last = (line.strip() for line in module.text.splitlines()[2:-2])
    steps = []
    for line in body:
        if not (match := LINE.fullmatch(line)):
            raise plugin.UnsupportedError(f"the abacus has only simple float32 ops, not: {line[:80]}")
        result, name, rest, sizes = match.groups()
        shape = tuple(map(int, sizes.split("x")[:-1]))
        steps.append((result, translate(name, rest, shape), re.findall(r"%\w+", rest)))

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        values = {f"%arg{at}": x for at, x in enumerate((*arrays, *module.weights))}
        with np.errstate(all="ignore"):
            for result, function, operands in steps:
                values[result] = function(*(values[x] for x in operands))
        return [values[x] for x in re.findall(r"%\w+", last)]

    return run


BACKEND = plugin.backend(compile)
