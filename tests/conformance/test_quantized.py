"""StableHLO's published quantized programs. TENSORWELD_STABLEHLO_TESTS is the folder that holds them."""

import os
from pathlib import Path

import numpy as np
import pytest
from conformance.testdata import read_quantized_case

import tensorweld as tw

ROOT = os.environ.get("TENSORWELD_STABLEHLO_TESTS")


@pytest.mark.skipif(not ROOT, reason="TENSORWELD_STABLEHLO_TESTS is not set")
def test_every_result_is_equal() -> None:
    paths = sorted(Path(ROOT, "quantized").glob("*.mlir"))
    assert paths, f"there are no programs in {ROOT}/quantized"
    wrong = []
    for path in paths:
        # A few files also hold unquantized copies of cases in `interpret`.
        parts = [part for part in path.read_text().split("// -----") if "!quant" in part]
        assert parts
        for case in map(read_quantized_case, parts):
            (got,), ((_, expected),) = tw.compile(tw.parse(case.program))(*case.inputs), case.checks
            if not np.array_equal(got, expected):
                wrong.append(path.name)
    assert wrong == []
