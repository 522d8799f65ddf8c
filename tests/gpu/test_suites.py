"""A sample of the suites that the cpu back end passes, on OpenCL."""

import os
from pathlib import Path

import pytest
from conformance.testdata import Grade, grade, read_case
from edge_cases.test_cases import CASES, arrays, assert_right
from fuzz.campaign import Campaign
from gpu.running import device_for

import tensorweld as tw

ROOT = os.environ.get("TENSORWELD_STABLEHLO_TESTS")


@pytest.fixture(autouse=True)
def _needs_opencl():
    device_for("opencl")


@pytest.mark.skipif(not ROOT, reason="TENSORWELD_STABLEHLO_TESTS is not set")
def test_stablehlos_programs():
    paths = sorted(Path(ROOT, "testdata").glob("*.mlir"))[::23]
    assert paths
    for path in paths:
        case = read_case(path.read_text())
        results = tw.compile(tw.parse(case.program), "opencl")(*case.inputs)
        for got, (check, want) in zip(results, case.checks, strict=True):
            assert grade(check, got, want) is not Grade.WRONG, path.name


@pytest.mark.parametrize("case", CASES[::2], ids=lambda path: path.stem)
def test_edge_cases(case):
    assert_right(case, tw.compile(tw.load(case), "opencl")(*arrays(case, "in")))


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(("backend", "programs"), [("opencl", 25), ("cuda", 60)])
def test_fuzzed_programs(backend, programs, tmp_path):
    campaign = Campaign(tmp_path, backend=backend).run(seed=0, programs=programs, keep_going=True)
    assert not campaign.faults, campaign.summary()
    assert campaign.counts["tiled"] > 2
    assert campaign.counts["staged"] > 2
