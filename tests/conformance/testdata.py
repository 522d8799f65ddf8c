"""Reads and grades the programs in StableHLO's `testdata`.

Each holds its inputs as constants. They become arguments here, so that the generated code is what gets
tested and not the constant folder. The literals are read without tensorweld's parser, which is on trial.
"""

import math
import re
from dataclasses import dataclass
from enum import IntEnum

import ml_dtypes
import numpy as np

DTYPES = {
    "i1": np.bool_,
    "bf16": ml_dtypes.bfloat16,
    "complex<f32>": np.complex64,
    "complex<f64>": np.complex128,
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
NEAR = {"bfloat16": 4e-2, "float16": 5e-3, "float32": 1e-4, "float64": 1e-9}
CONSTANT = re.compile(r"(%\w+) = stablehlo\.constant dense<(.*)> : (tensor<.*>)")
CHECK = re.compile(r" *stablehlo\.custom_call @check\.(\w+)\((\S+), (\S+)\).* : \((tensor<\S*>),.*\n")
MAIN = re.compile(r"(.*?)  func\.func public @main\(\)[^\n]*\n(.*?\n)    return [^\n]*(.*)", re.S)


class Grade(IntEnum):
    STRICT = 0  # It meets the suite's own check: equal, within 3 ULP, or within 1e-3.
    NEAR = 1  # Only rounding separates it.
    WRONG = 2


@dataclass(frozen=True)
class Case:
    program: str
    inputs: list[np.ndarray]
    checks: list[tuple[str, np.ndarray]]  # For each result, the name of its check and its expected value.


def read_case(text: str) -> Case:
    text, inputs = _lift(text, "inputs")
    text, expected = _lift(text, "expected")
    before, main, after = MAIN.fullmatch(text).groups()
    for index, name in enumerate(inputs):
        main = re.sub(re.escape(name) + r"(?![\w#])", f"%input{index}", main)
    checks, results, wanted, types = zip(*CHECK.findall(main), strict=True)
    parameters = ", ".join(f"%input{index}: {type}" for index, (type, _) in enumerate(inputs.values()))
    head = f"  func.func public @main({parameters}) -> ({', '.join(types)}) {{\n"
    tail = f"    return {', '.join(results)} : {', '.join(types)}"
    return Case(
        before + head + CHECK.sub("", main) + tail + after,
        [array for _, array in inputs.values()],
        [(check, expected[name][1]) for check, name in zip(checks, wanted, strict=True)],
    )


def read_quantized_case(text: str) -> Case:
    """One of the programs in `quantized`, whose @main makes the constants and compares one result."""
    constants = {name: (type, _tensor(literal, type)) for name, literal, type in CONSTANT.findall(text)}
    first, second, type = re.search(r"@check\.eq\((\S+), (\S+)\) : \((tensor<\S*>),", text).groups()
    wanted, result = (first, second) if first in constants else (second, first)
    _, expected = constants.pop(wanted)
    parameters = ", ".join(f"{name}: {type}" for name, (type, _) in constants.items())
    body = re.search(r"@main.*?\n(.*?)\n[^\n]*@check\.eq", text, re.S)[1]
    program = (
        f"func.func @main({parameters}) -> {type} {{\n{CONSTANT.sub('', body)}\nreturn {result} : {type}\n}}"
    )
    return Case(program, [array for _, array in constants.values()], [("expect_eq", expected)])


def _lift(text: str, function: str) -> tuple[str, dict[str, tuple[str, np.ndarray]]]:
    """Removes a function of constants and its call. Gives its values by the names that @main uses."""
    call = re.search(rf" *(%\w+)(:\d+)? = call @{function}\(\).*\n", text)
    if call is None:
        return text, {}
    body = re.search(rf"  func\.func private @{function}\(\).*?\n  }}\n", text, re.S)[0]
    constants = {name: (type, _tensor(literal, type)) for name, literal, type in CONSTANT.findall(body)}
    returned = re.search(r"return (.*?) :", body)[1].split(", ")
    names = [f"{call[1]}#{index}" for index in range(len(returned))] if call[2] else [call[1]]
    values = {name: constants[source] for name, source in zip(names, returned, strict=True)}
    return text.replace(body, "").replace(call[0], "", 1), values


def _tensor(literal: str, type: str) -> np.ndarray:
    sizes, element = re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", type).groups()
    shape, dtype = tuple(map(int, sizes.split("x")[:-1])), np.dtype(DTYPES[element])
    if literal.startswith('"'):
        raw = np.frombuffer(bytes.fromhex(literal[3:-1]), np.uint8)
        if dtype.kind == "b" and raw.size != math.prod(shape):
            raw = np.unpackbits(raw, bitorder="little")[: math.prod(shape)]
        flat = raw.view(dtype)
    else:
        part = np.zeros(0, dtype).real.dtype
        words = re.findall(r"[^\[\](),\s]+", literal)
        flat = np.array([_number(word, part) for word in words], part).view(dtype)
    return np.full(shape, flat[0], dtype) if flat.size == 1 else flat.reshape(shape).copy()


def _number(word: str, dtype: np.dtype) -> object:
    if dtype.kind == "b":
        return word == "true"
    if dtype.kind in "iu":
        return int(word)
    if word.startswith("0x"):
        return np.array(int(word, 16), f"u{dtype.itemsize}").view(dtype)[()]
    return float(word)


@np.errstate(all="ignore")
def grade(check: str, actual: np.ndarray, expected: np.ndarray) -> Grade:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Grade.WRONG
    if expected.dtype.kind in "biu" or expected.size == 0:
        return Grade.STRICT if np.array_equal(actual, expected) else Grade.WRONG
    part = expected.real.dtype
    got, want = (np.ravel(array).view(part).astype(float) for array in (actual, expected))
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    finite = np.isfinite(got) & np.isfinite(want)
    distance = np.where(finite, np.abs(got - want), np.inf)
    ulp = np.maximum(2.0 ** (np.frexp(want)[1] - 1) * float(ml_dtypes.finfo(part).eps), 5e-324)
    allowed = {"expect_eq": 0, "expect_close": 3 * ulp * (want != 0), "expect_almost_eq": 1e-3}[check]
    if np.all(same | (distance <= allowed)):
        return Grade.STRICT
    size = np.abs(np.where(finite, want, 0))
    near = distance <= NEAR[part.name] * (size + np.median(size) + 1e-3)
    return Grade.NEAR if np.all(same | near) else Grade.WRONG
