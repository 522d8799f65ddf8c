"""The loops that measure the machine run, on any number of threads."""

import math

import pytest

from tensorweld.explain import roofline
from tensorweld.target.host import host_target


def test_the_peak_loop_counts_what_it_does() -> None:
    call, flops = roofline.fma_loop(threads=2, tasks_per_thread=3)
    sums, chains = call()[0].view("float32"), host_target().registers * 3 // 4
    assert 2 * (sums - chains).sum() == flops  # Each multiply-add adds 1 to a chain that starts at 1.


@pytest.mark.parametrize(("nbytes", "threads"), [(0, 1), (100_000, 3)])
def test_bandwidth_is_measured(nbytes: int, threads: int) -> None:
    assert 0 < roofline.bandwidth(nbytes, threads) < math.inf
