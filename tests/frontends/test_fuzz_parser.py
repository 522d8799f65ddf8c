"""Damaged programs give a TensorweldError or a valid graph, and nothing else.

TENSORWELD_FUZZ_EXAMPLES sets how many are tried.
"""

import functools
import os
import re

import pytest
from frontends.exports import FUNCTIONS, X, exported, lowered
from frontends.programs import graph_of, main
from frontends.test_importer import ONE_OP_PROGRAMS, V2, M
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensorweld.errors import ParseError, TensorweldError
from tensorweld.formats.stablehlo import parse_module
from tensorweld.formats.stablehlo.importer import CUSTOM_CALLS, OPS
from tensorweld.ir.types import DType, TensorType

TOKEN = re.compile(r"\s+|[0-9]+|x(?=[0-9?a-z])|[%@#!]?[\w.]+|.")
NUMBERS = ["-1", "0", "1", "2", "3", "7", "4294967296", "9" * 25]
ODDITIES = [
    *'()[]{}<>,:="?*\\\0é',
    "->",
    "//",
    "true",
    "1.5",
    "[]",
    "tuple<>",
    "!stablehlo.token",
    "loc(",
    "{-#",
]
FUZZ = settings(
    max_examples=int(os.environ.get("TENSORWELD_FUZZ_EXAMPLES", "500")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@functools.cache
def seeds() -> list[tuple[list[str], list[TensorType] | None]]:
    written = [main(f"%m: {M}, %v: {V2}", body, type) for body, type, _ in ONE_OP_PROGRAMS]
    static = [(TOKEN.findall(text), None) for text in written + [lowered(function) for function in FUNCTIONS]]
    opened = [re.sub(r"(?m)^#loc.*\n", "", exported(function).mlir_module()) for function in FUNCTIONS]
    return static + [(TOKEN.findall(text), [TensorType.of(X)]) for text in opened]


def lookalikes(token: str, tokens: list[str]) -> list[str]:
    """What could stand in the token's place and still parse, so that the importer is reached too."""
    if token.isdigit():
        return NUMBERS
    if token in OPS:
        return sorted(OPS)
    if token.startswith("@"):
        return [f"@{target}" for target in CUSTOM_CALLS] + [other for other in tokens if other[0] == "@"]
    if token in ("f32", "i32", "i1"):
        return [dtype.spelling for dtype in DType]
    return [other for other in tokens if other[0] == token[0]]


def damaged(tokens: list[str], random) -> str:
    tokens = list(tokens)
    for _ in range(random.randint(1, 3)):
        at = random.choice([index for index, token in enumerate(tokens) if token.strip()])
        old, new = tokens[at], random.choice(lookalikes(tokens[at], tokens))
        match random.randrange(5):
            case 0:
                tokens[at] = random.choice([" ", *ODDITIES])
            case 1:
                tokens = [new if token == old else token for token in tokens]
            case 2:
                del tokens[at : at + random.randint(1, 4)]
            case _:
                tokens[at] = new
    return "".join(tokens)


def check_survives(text: str, types: list[TensorType] | None = None) -> None:
    try:
        graph_of(text, types)
    except TensorweldError as error:
        assert str(error)
        assert error.where or types or "open dimensions" in error.problem


@FUZZ
@given(st.randoms(use_true_random=True))
def test_damaged_programs(random) -> None:
    tokens, types = random.choice(seeds())
    check_survives(damaged(tokens, random), types)


@settings(FUZZ, max_examples=100)
@given(
    st.text() | st.lists(st.sampled_from([*ODDITIES, "module", "func.func", "@f", "%x", "#a"])).map(" ".join)
)
def test_arbitrary_text(text: str) -> None:
    check_survives(text)


def test_text_cut_anywhere_is_a_parse_error() -> None:
    text = lowered(FUNCTIONS[3]).rstrip()
    for end in range(0, len(text), 11):
        with pytest.raises(ParseError) as caught:
            parse_module(text[:end])
        assert caught.value.where.column
