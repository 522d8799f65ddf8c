"""Autotuning, with the timings made up, so that nothing here depends on the machine's speed."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from samples import ENDLESS_ON_NAN
from tuning.scheduled import check_softmax, inputs, softmax

import tensorweld as tw
from tensorweld.backends.cpu.compiler import prepare
from tensorweld.backends.cpu.planner import make_plan
from tensorweld.driver import autotune
from tensorweld.driver.autotune import LEAST_ROUNDS, MOST_ROUNDS, clear_winner, race
from tensorweld.driver.cache import text_source
from tensorweld.driver.candidates import rank_candidates
from tensorweld.errors import ArgumentError
from tensorweld.ir.builder import Builder
from tensorweld.runtime.options import Options
from tensorweld.schedule.printer import print_plan
from tensorweld.schedule.tuning import Tuning
from tensorweld.target import AVX2

pytestmark = pytest.mark.filterwarnings("error")

AMPLE = 3600  # Seconds.


@pytest.fixture
def races(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> list[int]:
    """The number of entrants in each race. The last entrant always wins."""
    sizes = []

    def rigged(calls, deadline):
        sizes.append(len(calls))
        first, *others = (call()[0] for call in calls)
        for other in others:
            np.testing.assert_allclose(other, first, rtol=1e-5)
        return [[2.0] * LEAST_ROUNDS] * (len(calls) - 1) + [[1.0] * LEAST_ROUNDS]

    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(autotune, "race", rigged)
    monkeypatch.setattr(autotune, "MOST_RIVALS", 2)
    return sizes


def records(tmp_path: Path) -> list[dict]:
    return [json.loads(path.read_text()) for path in tmp_path.glob("cache/autotune/*")]


def plan_in(folder: Path) -> str:
    return next(folder.glob("*-plan.txt")).read_text()


def test_the_winner_is_used_and_remembered(races: list[int], tmp_path: Path) -> None:
    executable = tw.compile(tw.parse(softmax()), autotune=AMPLE, dump=tmp_path / "first")
    default = plan_in(tmp_path / "first")
    assert races == []
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check_softmax, [executable] * 3, [inputs()] * 3))
    (record,) = records(tmp_path)
    assert races == [3]
    assert Tuning(**record["tuning"]) != Tuning()
    assert (record["seconds"], record["default_seconds"], record["finished"]) == (1, 2, True)

    again = tw.compile(tw.parse(softmax()), autotune=True, dump=tmp_path / "again")
    assert default != plan_in(tmp_path / "first") == plan_in(tmp_path / "again")
    assert again.scratch_bytes == executable.scratch_bytes
    check_softmax(again, inputs())
    assert races == [3]


def test_what_the_key_holds(races: list[int], tmp_path: Path) -> None:
    text, x = softmax(4, 8), inputs(4, 8)
    options = [{}, {"threads": 2}, {"memory_limit": 1 << 20}, {"recompute": 2}, {"pins": {"%2": "inline"}}]
    for each in options:
        tw.compile(tw.parse(text), autotune=AMPLE, **{"threads": 1, **each})(x)
    tw.compile(tw.parse(text.replace("negate", "abs")), autotune=AMPLE, threads=1)(x)
    assert len(records(tmp_path)) == len(races) == 6
    tw.compile(tw.parse("\n" + text.replace("%0", "%renamed")), autotune=AMPLE, threads=1)(x)
    assert len(races) == 6


def test_exactness_and_donation_are_in_the_key(races: list[int], tmp_path: Path) -> None:
    program = tw.parse("""func.func @main(%x: tensor<8xf32>) -> tensor<8xf32> {
      %0 = stablehlo.add %x, %x : tensor<8xf32>
      return %0 : tensor<8xf32>
    }""")
    for options in {}, {"exact": True}, {"donate": (0,)}:
        (result,) = tw.compile(program, autotune=AMPLE, **options)(np.ones(8, np.float32))
        assert result.tolist() == [2] * 8
    keys = [record["key"] for record in records(tmp_path)]
    assert sorted(str((key.get("exact"), key.get("donated"))) for key in keys) == [
        "(None, None)",
        "(None, [[0, 0]])",
        "(True, None)",
    ]


def test_of_weights_only_their_sparsity_is_in_the_key() -> None:
    def digest(seed: int, kept: float) -> object:
        weights, b = np.random.default_rng(seed).uniform(1, 2, (40, 40)), Builder()
        weights[round(40 * kept) :] = 0
        return autotune.winner_key(b.finish([b.constant(weights)]), Options())["program"]

    assert digest(0, 1) == digest(1, 1) != digest(0, 0.1) == digest(1, 0.1)


def test_each_shape_is_tuned(races: list[int], tmp_path: Path) -> None:
    executable = tw.compile(tw.parse(softmax("?")), autotune=AMPLE)
    for rows in 3, 200, 3:
        check_softmax(executable, inputs(rows))
    assert sorted(record["key"]["inputs"] for record in records(tmp_path)) == [
        ["f32[200,256]"],
        ["f32[3,256]"],
    ]
    assert len(races) == 2


def test_the_winner_keeps_to_the_memory_limit(races: list[int]) -> None:
    program = tw.parse(softmax())
    limit = tw.compile(program).scratch_bytes
    executable = tw.compile(program, autotune=AMPLE, memory_limit=limit)
    check_softmax(executable, inputs())
    assert races
    assert executable.scratch_bytes <= limit


def test_a_search_that_was_cut_short_is_redone_with_more_time(races: list[int], tmp_path: Path) -> None:
    for budget in 1e-9, 1e-9, AMPLE, 2 * AMPLE:
        check_softmax(tw.compile(tw.parse(softmax()), autotune=budget), inputs())
    assert races == [1, 3]
    assert records(tmp_path)[0]["budget"] == AMPLE


def test_wrong_arguments_leave_the_tuning_for_later(races: list[int]) -> None:
    executable = tw.compile(tw.parse(softmax(4, 8)), autotune=AMPLE)
    with pytest.raises(ArgumentError):
        executable(inputs(5, 8))
    assert races == []
    check_softmax(executable, inputs(4, 8))
    assert len(races) == 1


def test_an_unwritable_folder_only_warns(races: list[int], tmp_path: Path) -> None:
    (tmp_path / "cache").write_text("a file is in the way")
    executable = tw.compile(tw.parse(softmax(4, 8)), autotune=AMPLE)
    with pytest.warns(RuntimeWarning, match="cannot store the autotuner's result"):
        check_softmax(executable, inputs(4, 8))


def test_a_real_race_on_a_loop() -> None:
    assert tw.compile(tw.parse(ENDLESS_ON_NAN), autotune=True)(np.float32(1))[0] == 0


@pytest.mark.parametrize("budget", [0, -1, math.nan, math.inf, "10", None])
def test_a_bad_budget(budget: object) -> None:
    with pytest.raises(ArgumentError, match="autotune must be True, False or a positive number of seconds"):
        tw.compile(tw.parse(softmax()), autotune=budget)


def test_candidates_have_distinct_plans() -> None:
    graph = prepare(text_source(softmax()).graph(), AVX2)
    ranked, finished = rank_candidates(graph, AVX2, Tuning(), math.inf)
    plans = {print_plan(make_plan(graph, AVX2, tuning), notes=False) for tuning in [Tuning(), *ranked]}
    assert finished
    assert len(plans) == len(ranked) + 1 > 2


def test_entrants_take_turns() -> None:
    order = []
    samples = race([lambda name=name: order.append(name) for name in "abc"], math.inf)
    turns = "".join(name for name, before in zip(order, ["", *order], strict=False) if name != before)
    assert [len(times) for times in samples] == [MOST_ROUNDS] * 3
    assert "abcbcacab" in turns


@pytest.mark.parametrize(
    ("rivals", "winner"),
    [
        ([[0.9] * 8, [0.8] * 8], 2),
        ([[0.99] * 8], 0),
        ([[0.5] * 5 + [1.1] * 3], 0),
        ([[0.9] * 7 + [9.0]], 1),
        ([[0.5] * 4], 0),
    ],
    ids=["fastest", "too close", "unsteady", "one outlier", "too few rounds"],
)
def test_the_default_stays_unless_clearly_beaten(rivals: list[list[float]], winner: int) -> None:
    assert clear_winner([[1.0] * len(rivals[0]), *rivals]) == winner
