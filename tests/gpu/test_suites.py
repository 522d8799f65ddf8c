"""The suites that the cpu back end passes: all of each on an NVIDIA GPU, and a sample on OpenCL."""

import os
from pathlib import Path

import pytest
from conformance.testdata import Grade, grade, read_case
from edge_cases.test_cases import CASES, arrays, assert_right
from fuzz.campaign import Campaign
from gpu.running import device_for, real_gpu

import tensorweld as tw

ROOT = os.environ.get("TENSORWELD_STABLEHLO_TESTS")
SHARES = 23  # So that workers can divide the programs.


@pytest.mark.skipif(not ROOT, reason="TENSORWELD_STABLEHLO_TESTS is not set")
@pytest.mark.parametrize(("name", "share"), [("opencl", 0), *(("cuda", k) for k in range(SHARES))])
def test_stablehlos_programs(name, share):
    _ = real_gpu() if name == "cuda" else device_for(name)
    paths, wrong = sorted(Path(ROOT, "testdata").glob("*.mlir"))[share::SHARES], []
    assert paths
    for path in paths:
        case = read_case(path.read_text())
        results = zip(tw.compile(tw.parse(case.program), name)(*case.inputs), case.checks, strict=True)
        if any(grade(check, got, want) is Grade.WRONG for got, (check, want) in results):
            wrong.append(path.name)
    assert not wrong


@pytest.mark.parametrize(
    ("name", "case"),
    [*(("opencl", case) for case in CASES[::2]), *(("cuda", case) for case in CASES)],
    ids=lambda x: getattr(x, "stem", x),
)
def test_edge_cases(name, case):
    _ = real_gpu() if name == "cuda" else device_for(name)
    executable = tw.compile(tw.load(case), name)
    for _ in range(3 if name == "cuda" else 1):  # The third is replayed as a graph.
        assert_right(case, executable(*arrays(case, "in")))


@pytest.mark.filterwarnings("ignore:.*fork.*")
@pytest.mark.parametrize(("name", "programs"), [("opencl", 25), ("cuda", 60)])
def test_fuzzed_programs(name, programs, tmp_path):
    device_for(name)
    campaign = Campaign(tmp_path, backend=name).run(seed=0, programs=programs, keep_going=True)
    assert not campaign.faults, campaign.summary()
    assert campaign.counts["tiled"] > 2
    assert campaign.counts["staged"] > 2
