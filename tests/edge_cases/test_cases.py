"""Small programs, one for each kind of fault that has been reported against other tensor compilers.

A case is NAME.mlir, whose first lines say what it is about and how close its results must be, and
NAME.npz, which holds its inputs (in0, ...) and the results it must give (out0, ...).
"""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pytest
from compiling import compile_graph

import tensorweld as tw
from tensorweld.backends.cpu.compiler import generate
from tensorweld.backends.cpu.llvm.objects import object_code
from tensorweld.formats.stablehlo import import_module, read_module
from tensorweld.runtime.options import Options
from tensorweld.runtime.symbols import undefined_symbols
from tensorweld.target import AVX2, NEON, SSE4, Target, can_run

CASES = sorted(Path(__file__).with_name("cases").glob("*.mlir"))
RULES = re.compile(r"// rtol=(\S+) atol=(\S+) signed_zero=(true|false)")

each_case = pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)


def arrays(case: Path, side: str) -> list[np.ndarray]:
    with np.load(case.with_suffix(".npz")) as data:
        return [data[f"{side}{index}"] for index in range(sum(name.startswith(side) for name in data))]


def assert_right(case: Path, results: Sequence[np.ndarray]) -> None:
    rtol, atol, signed_zero = RULES.search(case.read_text()).groups()
    for index, (got, want) in enumerate(zip(results, arrays(case, "out"), strict=True)):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind in "biu":
            right = got == want
        else:
            right = np.isclose(got, want, rtol=float(rtol), atol=float(atol), equal_nan=True)
            if signed_zero == "true" and want.dtype.kind == "f":
                right &= (want != 0) | (np.signbit(got) == np.signbit(want))
        assert np.all(right), f"result {index} has {got[~right][:3]}, not {want[~right][:3]}"


def test_the_cases_are_found() -> None:
    assert len(CASES) >= 27


@each_case
def test_on_this_processor(case: Path) -> None:
    inputs = arrays(case, "in")
    results = tw.compile(tw.load(case))(*inputs)
    assert_right(case, results)
    assert [x.tobytes() for x in inputs] == [x.tobytes() for x in arrays(case, "in")]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations([*inputs, *results], 2))


@each_case
@pytest.mark.parametrize("target", [*filter(can_run, (SSE4, AVX2))], ids=lambda target: target.cpu)
def test_with_narrower_vectors(case: Path, target: Target) -> None:
    compiled = compile_graph(import_module(read_module(case)), Options(threads=2), target)
    assert_right(case, compiled.call(*arrays(case, "in")))


@each_case
def test_code_for_aarch64_calls_no_math_library(case: Path) -> None:
    code = object_code(generate(import_module(read_module(case)), NEON).llvm, NEON)
    assert set(undefined_symbols(code)) <= {"memcpy", "memmove", "memset"}


@each_case
def test_after_printing_and_parsing(case: Path) -> None:
    assert_right(case, tw.compile(tw.parse(str(tw.load(case))))(*arrays(case, "in")))
