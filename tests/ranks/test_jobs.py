"""Programs with collectives, on real ranks."""

import os
import re
import threading

import numpy as np
import pytest
from frontends.interpret import suite_folder
from ranks.jobs import HERE, mpiexec, succeeds
from samples import ROOT

import tensorweld as tw
from tensorweld.runtime.mpi import job
from tensorweld.runtime.os.machine import default_threads


@pytest.mark.skipif(suite_folder("interpret") is None, reason="TENSORWELD_STABLEHLO_TESTS is not set")
def test_stablehlos_interpreter_tests():
    from ranks.interpret_job import modules

    tests = {name: len(inputs) for name, _, inputs, _ in modules()}
    passed = [
        name for ranks in set(tests.values()) for name in succeeds(ranks, HERE / "interpret_job.py").split()
    ]
    assert sorted(passed) == sorted(tests)
    assert len(passed) > 30


def test_numpy_collectives(tmp_path):
    assert succeeds(4, HERE / "numpy_job.py", tmp_path).count("checked") == 4


def test_shard_map_and_pmap():
    pytest.importorskip("jax")
    assert succeeds(4, HERE / "jax_job.py").count("checked") == 4


def test_training_matches_one_process(tmp_path):
    def losses(ranks):
        arguments = ROOT / "examples" / "data_parallel.py", "--batch=256", "--width=96"
        return [
            float(x)
            for x in re.findall(r"loss (\S+)", succeeds(ranks, *arguments, TENSORWELD_CACHE=str(tmp_path)))
        ]

    alone = losses(1)
    assert alone[-1] < 0.8 * alone[0]
    for ranks in 2, 4, 2:  # The last comes from the cache.
        assert losses(ranks) == pytest.approx(alone, rel=1e-5)


START = (
    "import os, sys, time, numpy as np, tensorweld as tw; rank, x = tw.rank(), np.ones(3); tw.all_reduce(x)\n"
)
LOOP = "tw.jit(lambda n: tw.fori_loop(0, n, lambda i, y: tw.all_reduce(y), x))(np.int64(20 + rank))\n"
ONE_RANK_PROGRAM = "func.func @main() -> tensor<ui32> { %r = stablehlo.replica_id : tensor<ui32>\n return %r : tensor<ui32> }"
FOR_THREE = f"module attributes {{mhlo.num_replicas = 3}} {{ {ONE_RANK_PROGRAM} }}"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (START + "tw.all_reduce(np.ones(3 + rank))", "is calling a different program"),
        (START + "tw.all_reduce(x, ['sum', 'max'][rank])", "is calling a different program"),
        (START + "rank or tw.all_reduce(x)", "has ended"),
        (START + "1 / rank; time.sleep(999)", "ZeroDivisionError"),
        (START + "rank or os.kill(os.getpid(), 9)\ntw.all_reduce(x)", "BAD TERMINATION"),
        (START + LOOP + "tw.all_reduce(x)", "same steps through loops"),
        (f"import tensorweld as tw; tw.compile(tw.parse({FOR_THREE!r}))", "start it with mpiexec -n 3"),
        ("from mpi4py import MPI; import tensorweld as tw; MPI.COMM_WORLD.rank or tw.rank()", "has not used"),
        ("import os, tensorweld as tw; 1 / int(os.environ['PMI_RANK']); tw.rank()", "ZeroDivisionError"),
        ("import os, tensorweld as tw; int(os.environ['PMI_RANK']) and tw.rank()", "has not used"),
    ],
    ids=[
        "shapes",
        "ops",
        "ends",
        "raises",
        "is killed",
        "loops",
        "too few",
        "never joins",
        "raises early",
        "never starts",
    ],
)
def test_a_broken_job_ends_with_a_message(script, message):
    done = mpiexec(2, "-c", script, TENSORWELD_JOIN_SECONDS="3" if message == "has not used" else "")
    assert done.returncode
    assert message in done.stdout + done.stderr


def test_an_endless_wait_to_join_is_one_that_a_timer_takes(monkeypatch):
    monkeypatch.setenv(job.JOIN_VARIABLE, "inf")
    assert job._join_seconds() == threading.TIMEOUT_MAX


def test_one_process_is_a_job_of_one_rank():
    x = np.arange(4.0)
    assert (tw.rank(), tw.ranks()) == (0, 1)
    for function in tw.all_reduce, tw.all_gather, tw.reduce_scatter, tw.all_to_all, tw.collective_broadcast:
        np.testing.assert_array_equal(
            tw.jit(lambda y, f=function: f(y) + tw.rank(), backend="reference")(x), x
        )
    assert not tw.collective_permute(x, []).any()
    with pytest.raises(tw.TensorweldError, match="runs on 3 ranks, but this job has 1"):
        tw.compile(tw.parse(FOR_THREE))


def test_ranks_on_one_host_share_its_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(12)))
    monkeypatch.setattr("tensorweld.runtime.os.machine.quota_cpus", lambda: None)
    for ranks, threads in ("1", 12), ("5", 2), ("40", 1):
        monkeypatch.setenv("MPI_LOCALNRANKS", ranks)
        assert default_threads() == threads
