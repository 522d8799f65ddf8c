"""A program of short kernels runs on threads only while that is quicker. The times here are made up."""

from unittest import mock

import numpy as np
from runtime.entries import function, words

import tensorweld as tw
from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.native.trials import ROUND_WINDOWS, SHORT_NS, Trials, take_score, with_trials

CALLS = 600


def play(b: Builder, inputs: Word, outputs: Word, weights: Word, trials: Word, context: Word) -> None:
    """Input 0 has each call's time on threads, and input 1 its time alone. Give whether each ran alone."""
    for field in Trials:
        trials[field] = 0
    with b.loop(CALLS) as call:
        outputs[0][call * WORD] = is_alone = trials[Trials.IS_ALONE]
        b.call(take_score, trials, inputs[is_alone * WORD][call * WORD])


def ran_alone(shared, alone):
    f = function(play, [words(CALLS)] * 2, [words(CALLS)], scratch_bytes=len(Trials) * WORD)
    return f(np.full(CALLS, shared), np.full(CALLS, alone))[0]


def test_threads_that_gain_are_kept():
    assert ran_alone(5000, 8000).sum() == ROUND_WINDOWS


def test_threads_that_lose_are_soon_left():
    assert ran_alone(9000, 8000)[6:].mean() > 0.95


def test_long_kernels_are_never_tried_alone():
    assert not ran_alone(SHORT_NS, 1).any()


def test_one_slow_call_changes_nothing():
    assert ran_alone(np.where(np.arange(CALLS) % 7, 5000, 40_000), 8000).sum() == ROUND_WINDOWS


def test_the_choice_follows_cores_that_move():
    calls = np.arange(CALLS)
    alone = ran_alone(np.where((calls >= 100) & (calls < 300), 12_000, 5000), 8000)
    assert alone[106:300].mean() > 0.9
    assert alone[400:].mean() < 0.02


def test_a_loop_that_rotates_its_carries_gives_the_same_bits_in_every_call():
    def wave(u, steps):
        def step(_, state):
            now, before = state
            return np.tanh(now + np.roll(now, 1, 0)) - before * 0.5, now

        return tw.fori_loop(0, steps, step, (u, u))

    u = np.random.default_rng(0).standard_normal((150, 171), np.float32)
    alone, shared = (tw.jit(wave, threads=threads) for threads in (1, 2))
    for steps in map(np.int64, [7] * 12 + [2500]):  # The last call is several windows long.
        np.testing.assert_array_equal(shared(u, steps), alone(u, steps))


def test_sizes_from_a_counter_keep_the_trials_and_sizes_of_the_inputs_end_them():
    def triangular(a, b):
        for i in range(b.shape[0]):
            for j in range(b.shape[1]):
                b[i, j] += np.dot(a[i + 1 :, i], b[i + 1 :, j])

    shared, random = tw.jit(triangular, threads=2), np.random.default_rng(0)
    with mock.patch("tensorweld.runtime.call.with_trials", wraps=with_trials) as timed:
        for rows in [150] * 15 + [151, 152]:  # Those of one size are several rounds.
            a, b = random.integers(-2, 3, (2, rows, rows)).astype(np.float64)
            expected = b + np.tril(a, -1).T @ b
            shared(a, b)
            np.testing.assert_array_equal(b, expected)
            assert timed.call_count == 1
