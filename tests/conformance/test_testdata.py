"""StableHLO's published programs. Set TENSORWELD_STABLEHLO_TESTS to the folder that holds `testdata`."""

import os
from pathlib import Path

import numpy as np
import pytest
from conformance.testdata import Grade, grade, read_case

import tensorweld as tw

ROOT = os.environ.get("TENSORWELD_STABLEHLO_TESTS")
SHARES = (
    4  # The bar is on the fraction that is strict, so a test takes many files; workers take a share each.
)
LEAST_STRICT = 0.98


def grade_file(path: Path) -> Grade:
    case = read_case(path.read_text())
    results = tw.compile(tw.parse(case.program))(*case.inputs)
    return max(grade(check, got, want) for got, (check, want) in zip(results, case.checks, strict=True))


@pytest.mark.skipif(not ROOT, reason="TENSORWELD_STABLEHLO_TESTS is not set")
@pytest.mark.parametrize("share", range(SHARES))
def test_none_is_wrong_and_nearly_all_are_strict(share: int) -> None:
    paths = sorted(Path(ROOT, "testdata").glob("*.mlir"))[share::SHARES]
    assert paths, f"there are no programs in {ROOT}/testdata"
    grades, errors = {}, {}
    for path in paths:
        try:
            grades[path.name] = grade_file(path)
        except Exception as error:  # One failure should not hide the others.
            errors[path.name] = repr(error)[:200]
    wrong, near = ([name for name in grades if grades[name] is kind] for kind in (Grade.WRONG, Grade.NEAR))
    assert (errors, wrong) == ({}, [])
    assert len(near) <= (1 - LEAST_STRICT) * len(paths), near


@pytest.mark.parametrize(
    ("check", "actual", "expected"),
    [
        ("expect_eq", 1.0, Grade.STRICT),
        ("expect_eq", 1 + 2**-23, Grade.NEAR),
        ("expect_close", 1 + 3 * 2**-23, Grade.STRICT),
        ("expect_close", 1 + 4 * 2**-23, Grade.NEAR),
        ("expect_close", 1.01, Grade.WRONG),
        ("expect_almost_eq", np.nan, Grade.WRONG),
    ],
)
def test_grading(check: str, actual: float, expected: Grade) -> None:
    assert grade(check, np.array([actual], np.float32), np.ones(1, np.float32)) is expected
