import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.entries import I64, Function, function, meeting_of, parallel_for, run_alone, words

from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.os.machine import MAX_THREADS

SIZE = 200
THREADS, VISITS, FAULTS, OCCUPIED = (field * WORD for field in range(4))


def _visit(b: Builder, state: Word, begin: Word, end: Word, worker: Word) -> None:
    occupied = worker * WORD + OCCUPIED
    with b.when((worker >= state[THREADS]) | (begin >= end) | state.exchange(occupied, 1).differs(0)):
        state[FAULTS][0] = 1
    with b.loop(end, start=begin) as index:
        state[VISITS][index * WORD] = state[VISITS][index * WORD] + 1
    state.publish(occupied, 0)


def visit(b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word) -> None:
    """Visit [0, input 0) in each of input 1 rounds. Give each index's visits, and whether a rule broke."""
    count, visits, faults = inputs[0][0], outputs[0], outputs[WORD]
    scratch[THREADS], scratch[VISITS], scratch[FAULTS], faults[0] = weights[0][0], visits, faults, 0
    with b.loop(SIZE) as index:
        visits[index * WORD] = 0
    with b.loop(MAX_THREADS) as worker:
        scratch[worker * WORD + OCCUPIED] = 0
    with b.loop(inputs[WORD][0]) as finished:
        parallel_for(b, context, _visit, scratch, count)
        with b.loop(count) as index, b.when(visits[index * WORD].differs(finished + 1)):
            faults[0] = 1


def visitor(threads: int) -> Function:
    options = {"weights": [np.array(threads)], "scratch_bytes": OCCUPIED + MAX_THREADS * WORD}
    return function(visit, [I64, I64], [words(SIZE), I64], threads=threads, **options)


def check_visits(f: Function, count: int, rounds: int) -> None:
    visits, faults = f(count, rounds)
    assert not faults
    np.testing.assert_array_equal(visits, rounds * (np.arange(SIZE) < count))


def _measure(b: Builder, totals: Word, begin: Word, end: Word, worker: Word) -> None:
    totals.fetch_subtract(0, begin - end)
    totals.fetch_subtract(WORD, begin * begin - end * end)


def measure(b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word) -> None:
    """Two sums over the ranges that telescope only if the ranges tile [0, input 0)."""
    outputs[0][0] = outputs[0][WORD] = 0
    parallel_for(b, context, _measure, outputs[0], inputs[0][0])


def _stall(b: Builder, counts: Word, begin: Word, end: Word, worker: Word) -> None:
    counts.fetch_subtract(worker * WORD, begin - end)
    with b.forever():
        helped = counts.load_atomic(WORD)
        b.break_if(b.select(worker, (counts.load_atomic(0) + helped).equals(SIZE), helped > 0))


def stall(b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word) -> None:
    """Worker 1 is stuck in its first chunk until all else is done. Give the indices that each ran."""
    outputs[0][0] = outputs[0][WORD] = 0
    parallel_for(b, context, _stall, outputs[0], SIZE)


@pytest.mark.parametrize("threads", [1, 2, 3, 9])
def test_each_index_runs_once_on_a_worker_of_its_own(threads: int) -> None:
    f = visitor(threads)
    for count in (-1, 0, 1, 2, 3, 8, 9, 10, 37, SIZE):
        check_visits(f, count, rounds=200)


@pytest.mark.parametrize("count", [2**24 - 1, 2**24, 2**32 + 5, 2**63 - 1])
def test_huge_counts_are_covered_exactly(count: int) -> None:
    [totals] = function(measure, [I64], [words(2)], threads=3)(count)
    assert totals.view(np.uint64).tolist() == [count, count**2 % 2**64]


@pytest.mark.parametrize("threads", [2, 7])
@pytest.mark.parametrize("pause", [0, 0.01], ids=["awake", "asleep"])
def test_every_worker_takes_part_and_starts_on_its_own_share(threads: int, pause: float) -> None:
    f, in_order, outcomes = meeting_of(threads), list(range(threads)), []
    # A worker that is still looking for work from the call before may take another's share first.
    while outcomes.count(in_order) < 3 and len(outcomes) < 200:
        time.sleep(pause)
        outcomes.append(f(threads, threads)[0].tolist())
        assert sorted(outcomes[-1]) == in_order
    assert outcomes.count(in_order) == 3


def test_a_stalled_worker_loses_the_rest_of_its_share() -> None:
    [counts] = function(stall, [], [words(2)], threads=2)()
    assert counts.sum() == SIZE and 0 < counts[1] <= SIZE // 4


def test_a_call_runs_alone_while_another_has_the_pool() -> None:
    f, absent = meeting_of(2), np.array(3)
    with ThreadPoolExecutor(1) as executor:
        holder = executor.submit(f, 2, absent)
        while absent != 1:
            time.sleep(0.001)
        try:
            check_visits(visitor(2), SIZE, rounds=3)
        finally:
            absent[...] = 0
        assert sorted(holder.result()[0]) == [0, 1]


def test_callers_with_different_thread_counts_share_the_pool() -> None:
    functions = [visitor(threads) for threads in (2, 3, 8)]

    def hammer(seed: int) -> None:
        random = np.random.default_rng(seed)
        for _ in range(300):
            check_visits(functions[random.integers(3)], int(random.integers(SIZE)), rounds=20)

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(hammer, range(3)))


def test_the_pool_grows_on_demand_up_to_the_limit() -> None:
    output = run_alone(f"""
        for threads in (1, 3, 2, {MAX_THREADS}):
            meeting_of(threads)(threads, threads)
            print(len(workers()))
    """)
    assert output.split() == ["0", "2", "2", str(MAX_THREADS - 1)]


def test_idle_workers_sleep_and_block_signals() -> None:
    output = run_alone("""
        meeting_of(3)(3, 3)
        def statuses():
            time.sleep(0.05)
            return [dict(line.split(":", 1) for line in (task / "status").open()) for task in workers()]
        def activity():
            return [(status["State"].split()[0], status["voluntary_ctxt_switches"]) for status in statuses()]
        while (seen := activity()) != activity() or any(state != "S" for state, _ in seen):
            pass
        print([int(status["SigBlk"], 16) >> signal.SIGINT - 1 & 1 for status in statuses()])
        print(signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """)
    assert output.splitlines() == ["[1, 1]", "False"]


def test_a_call_finishes_alone_when_no_thread_can_start() -> None:
    output = run_alone("""
        import resource
        f = meeting_of(4)
        size = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 20),) * 2)
        print(f(4, 0)[0][0], len(workers()))
    """)
    assert output == "0 0"


def test_a_child_forked_during_a_call_gets_fresh_workers() -> None:
    output = run_alone("""
        f, absent = meeting_of(3), np.array(4)
        threading.Thread(target=f, args=(3, absent)).start()
        while absent != 1:
            time.sleep(0.001)
        if not (child := os.fork()):
            signal.alarm(60)
            print(f(3, 3)[0], len(workers()))
        else:
            absent[...] = 0
            print(os.waitpid(child, 0)[1])
    """)
    assert output.splitlines() == ["[0 1 2] 2", "0"]


def test_the_interpreter_exits_while_daemon_threads_are_in_calls() -> None:
    output = run_alone("""
        absent, flags = np.array(3), np.zeros(2, np.int64)
        threading.Thread(target=meeting_of(2), args=(2, absent), daemon=True).start()
        threading.Thread(target=function(wait_for_flag, [words(2)]), args=(flags,), daemon=True).start()
        while absent != 1 or not flags[0]:
            time.sleep(0.001)
        class SlowToGo:
            def __del__(self, sleep=time.sleep):
                sleep(0.12)  # Long enough for the loop to ask for the GIL during shutdown.
        import sys
        sys.slow = SlowToGo()
        print("leaving")
    """)
    assert output == "leaving"
