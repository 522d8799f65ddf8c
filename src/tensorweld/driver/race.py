"""Times rival versions of one program against each other."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Final

MOST_ROUNDS: Final = 31
LEAST_ROUNDS: Final = 5  # With fewer, nothing has clearly won.
_SAMPLE_SECONDS = 2e-3  # Briefer calls are timed in batches.
_CLEAR_RATIO = 0.97
_CLEAR_SHARE = 0.75  # Of the rounds.


def seconds_a_call(call: Callable[[], object], count: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return max(time.perf_counter() - start, 1e-9) / count


def race(calls: Sequence[Callable[[], object]], deadline: float) -> list[list[float]]:
    """Each call's time in each round. They take turns, so that a busy machine slows all alike."""
    slowest = max(map(seconds_a_call, calls))  # This also maps their memory.
    warm = seconds_a_call(calls[0]) if slowest < 50 * _SAMPLE_SECONDS else slowest
    batch = max(1, int(_SAMPLE_SECONDS / warm))
    samples: list[list[float]] = [[] for _ in calls]
    for round in range(MOST_ROUNDS):
        start = time.perf_counter()
        for turn in range(len(calls)):
            index = (turn + round) % len(calls)  # Each in turn follows the others, and inherits their caches.
            samples[index].append(seconds_a_call(calls[index], batch))
        now = time.perf_counter()
        if now + (now - start) > deadline:
            break
    return samples


def clear_winner(samples: Sequence[Sequence[float]]) -> int:
    """The first, unless another is faster by a margin and in most rounds."""
    best, best_ratio = 0, _CLEAR_RATIO
    for index, times in enumerate(samples):
        ratios = [mine / first for mine, first in zip(times, samples[0], strict=True)]
        wins = sum(ratio < 1 for ratio in ratios)
        steady = len(ratios) >= LEAST_ROUNDS and wins >= _CLEAR_SHARE * len(ratios)
        if steady and (ratio := statistics.median(ratios)) < best_ratio:
            best, best_ratio = index, ratio
    return best
