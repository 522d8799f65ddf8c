"""What `explain` finds and shows. The machine's limits are made up, and no test depends on a time."""

import itertools
import re
from collections import Counter
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from samples import cube, identity
from tuning.scheduled import LOOP, inputs, softmax

import tensorweld as tw
from tensorweld.cli.main import exit_status
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.explain import profile, roofline
from tensorweld.explain.findings import Findings, time_of
from tensorweld.explain.page import live_bytes, page
from tensorweld.explain.report import summary_text

UNCOUNTED = LOOP.replace("LT", "NE")
ONES = np.ones((64, 64), np.float32)
BRANCH = """func.func @main(%i: tensor<i32>, %x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %0 = "stablehlo.case"(%i) ({
    %1 = stablehlo.sine %x : tensor<64x64xf32>
    stablehlo.return %1 : tensor<64x64xf32>
  }, {
    %2 = stablehlo.tanh %x : tensor<64x64xf32>
    stablehlo.return %2 : tensor<64x64xf32>
  }) : (tensor<i32>) -> tensor<64x64xf32>
  %3 = stablehlo.add %0, %x : tensor<64x64xf32>
  return %3 : tensor<64x64xf32>
}"""


@pytest.fixture(autouse=True)
def quick(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(profile, "_SECONDS", 0.001)
    monkeypatch.setattr(roofline, "peak_flops", lambda threads: 1e11 * threads)
    monkeypatch.setattr(roofline, "bandwidth", lambda nbytes, threads: 1e11)


def findings(text: str, *arrays: object, **options: object) -> Findings:
    return tw.compile(tw.parse(text), **options).explain(*arrays)._findings


class Page(HTMLParser):
    def __init__(self, text: str) -> None:
        super().__init__()
        self.tags, self.attributes, self.text = Counter(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes) -> None:
        self.tags[tag] += 1
        self.attributes += attributes

    def handle_data(self, data) -> None:
        self.text += data

    def values(self, name: str) -> set[str]:
        return {value for key, value in self.attributes if key == name}


def test_a_kernel_has_its_stages_lines_and_reasons() -> None:
    executable = tw.compile(tw.parse(softmax()), pins={"%0": "materialise"})
    text = " ".join(executable.explain(x=inputs()).details(0).split())
    assert 'materialise %0 exponential f32[512,256] "weights/exp"' in text
    assert "source <string>:3 " in text
    assert "why stored: it is pinned why cut: it is pinned" in text


def test_only_the_users_pins_are_called_pins() -> None:
    text = " ".join(tw.jit(lambda x: np.sort(x)).explain(np.ones(1 << 20, np.int32)).details().split())
    assert "why cut: the compiler wants it whole in memory" in text
    assert "pinned" not in text


def test_every_name_shown_can_be_pinned() -> None:
    stages = [stage for step in findings(UNCOUNTED, ONES, np.int32(1)).steps for stage in step.stages]
    names = {name for stage in stages for name in (stage.name, *stage.inlined)}
    assert names == {"%1:5", "%1:8", "@double/%0", "@double/%1"}
    pinned = findings(UNCOUNTED, ONES, np.int32(1), pins=dict.fromkeys(names, "materialise"))
    assert {stage.name for step in pinned.steps for stage in step.stages} == names


@pytest.mark.parametrize("trips", [0, 7])
def test_calls_in_a_loop_are_counted(trips: int) -> None:
    steps = {step.stages[-1].name: step for step in findings(UNCOUNTED, ONES, np.int32(trips)).kernels}
    condition, body = steps["%1:5"], steps["@double/%1"]
    assert (condition.calls, condition.seconds, time_of(condition)) == (trips + 1, None, "tiny")
    assert (body.calls, body.inside) == (trips, ("loop 1",))
    assert body.seconds is not None


@pytest.mark.parametrize("trips", [0, 7])
def test_a_counted_loop_has_no_kernel_for_its_counter(trips: int) -> None:
    (body,) = findings(LOOP, ONES, np.int32(trips)).kernels
    assert (body.calls, body.inside) == (trips, ("loop 1",))


@pytest.mark.parametrize("donate", [(), (0,)])
def test_every_call_starts_from_the_arguments_given(donate: tuple[int, ...]) -> None:
    def halve(x):
        return tw.while_loop(lambda y: y[0] > 1, lambda y: y / 2, x)

    given = np.full(4096, 128, np.float32)
    kernels = tw.jit(halve, donate=donate).explain(given)._findings.kernels
    assert [step.calls for step in kernels if step.inside and "[4096]" in step.title] == [7]
    assert (given == 128).all()


def test_only_the_branch_taken_runs() -> None:
    sine, tanh, add = findings(BRANCH, np.int32(1), ONES).kernels
    assert [time_of(sine), tanh.calls, tanh.inside] == ["not run", 1, ("case 1 of branch 1",)]
    assert add.sources == (0, 1)


def test_the_work_of_a_product() -> None:
    found = findings(cube(192), np.ones((192, 192), np.float32))
    assert sum(step.roof.operations for step in found.kernels) == 2 * 2 * 192**3
    assert max(found.kernels, key=lambda step: step.roof.operations).roof.bound == "compute"


def test_the_traffic_of_a_map() -> None:
    roof = findings(BRANCH, np.int32(1), ONES).kernels[-1].roof
    assert (roof.operations, roof.traffic, roof.bound) == (ONES.size, 3 * ONES.nbytes, "memory")


def test_live_buffers_fit_in_scratch_and_never_overlap() -> None:
    found = findings(softmax(), inputs(), pins=dict.fromkeys(["%0", "%2", "%3"], "materialise"))
    assert 2 * inputs().nbytes <= max(live_bytes(found)) <= found.scratch_bytes
    for at in range(len(found.steps)):
        live = sorted((x.offset, x.offset + x.nbytes) for x in found.lifetimes if x.first <= at <= x.last)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(live))


def test_open_dimensions_and_a_memory_limit() -> None:
    report = tw.compile(tw.parse(softmax("?")), memory_limit=1 << 16, recompute=2).explain(inputs(33))
    assert "f32[33]" in str(report)
    assert "schedule: recompute=2, memory_limit=65536" in str(report)


@pytest.mark.parametrize("width", [80, 120])
def test_three_hundred_kernels(width: int) -> None:
    few = findings(softmax(), inputs())
    kernel = replace(few.kernels[0], title="a long name " * 20)
    steps = [replace(kernel, name=f"k{n}", seconds=n * 1e-6, sources=(n - 1,) * (n > 0)) for n in range(300)]
    many = replace(few, steps=tuple(steps))
    text = summary_text(many, width)
    assert re.findall(r"^(k\d+) ", text, re.MULTILINE) == [f"k{n}" for n in range(299, 279, -1)]
    assert "280 faster steps" in text
    everything = summary_text(many, width, everything=True)
    assert len(re.findall(r"^k\d+:", everything, re.MULTILINE)) == 300
    assert max(map(len, everything.splitlines())) <= width
    parsed = Page(page(many, {}))
    assert parsed.values("href") == {f"#{name}" for name in parsed.values("id")}
    assert len(parsed.values("id")) == 300


def test_users_text_stays_text(tmp_path: Path) -> None:
    label = "</pre><script>alert(1)</script>'\\22\\1B[2J"
    report = tw.compile(tw.parse(softmax().replace("total/", label))).explain(inputs())
    report.save(tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert "<script>alert(1)</script>" in Page(text).text
    assert "script" not in Page(text).tags
    assert "\x1b" not in text + report.details()


def test_the_page_is_self_contained(tmp_path: Path) -> None:
    report = tw.compile(tw.parse(softmax()), pins={"%0": "materialise"}).explain(inputs())
    report.save(tmp_path / "page.html", assembly=True)
    text = (tmp_path / "page.html").read_text()
    parsed = Page(text)
    assert {"graph", "plot"} <= parsed.values("class")
    assert all(link.startswith("#") for link in parsed.values("href"))
    assert not re.search(r"src=|url\(|@import", text)
    assert report.assembly(0) in parsed.text
    assert [path.name for path in tmp_path.iterdir()] == ["page.html"]


def test_assembly() -> None:
    report = tw.compile(tw.parse(LOOP)).explain(ONES, np.int32(1))
    listings = [report.assembly(number) for number in range(len(report._findings.kernels))]
    assert all("ret" in listing and "run:" not in listing for listing in listings)
    assert sum(bool(re.search("addps|fadd", listing)) for listing in listings) == 1
    assert "run:" in report.assembly()


@pytest.mark.parametrize("size", [0, 1000])
def test_a_program_with_no_kernels(size: int, tmp_path: Path) -> None:
    report = tw.compile(tw.parse(identity(f"{size}xf32"))).explain(np.zeros(size, np.float32))
    report.save(tmp_path / "page.html")
    assert "0 kernels" in str(report)
    assert ("copy of input 0" in (tmp_path / "page.html").read_text()) == (size > 0)


def test_mistakes(tmp_path: Path) -> None:
    program = tw.parse(softmax(4, 8))
    with pytest.raises(UnsupportedError, match="reference back end has no kernels"):
        tw.compile(program, "reference").explain(inputs(4, 8))
    with pytest.raises(ArgumentError, match="takes 1 argument"):
        tw.compile(program).explain()
    report = tw.compile(program).explain(inputs(4, 8))
    with pytest.raises(ArgumentError, match="there is no kernel 99"):
        report.assembly(99)
    for path in tmp_path, tmp_path / "missing" / "page.html":
        with pytest.raises(ArgumentError, match="cannot write"):
            report.save(path)


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ("explain m.mlir", 0, "of roof"),
        ("explain m.mlir --all -o page.html", 0, "wrote page.html"),
        ("explain m.mlir --kernel k0 --assembly", 0, "ret"),
        ("explain m.mlir --pin %2=inline --recompute 4", 0, "schedule: recompute=4, %2=inline"),
        ("explain m.mlir --autotune-seconds 0.01", 0, "schedule: autotuned"),
        ("verify m.mlir --pin %1=inline --dump ir", 0, "warning: cannot inline '%1': it has loops"),
        ("explain m.mlir --kernel 99", 2, "there is no kernel 99"),
        ("explain m.mlir --kernel c0", 2, "such as k3"),
        ("explain m.mlir -o m.mlir", 2, "would overwrite the program"),
        ("run m.mlir --pin %2", 2, "--pin takes NAME=PLACE"),
        ("run m.mlir --pin %2=stage --pin %2=inline", 2, "given twice"),
        ("bench m.mlir --recompute 0", 2, "recompute must be a positive number"),
    ],
)
def test_the_command(arguments, status, expected, tmp_path, monkeypatch, capsys) -> None:
    monkeypatch.chdir(tmp_path)
    Path("m.mlir").write_text(softmax(16, 32))
    assert exit_status(arguments.split()) == status
    assert expected in "".join(capsys.readouterr())
