"""Finds out, by timing a program's own calls, whether its short kernels are quicker with threads or without.

The planner cannot know. Data takes several times as long to pass between two cores that share no cache, and a
virtual machine's cores may move at any moment. Results have the same bits either way.

A *window* is one call, or a stretch of a long one, and its score is its time for each parallel kernel. A
*round* is a few windows that all run in one way, and its score is their least. The way with the better
latest score is used, and the other is tried now and then. Calls at the same time may spoil a score, but
nothing else.
"""

from enum import auto
from typing import Final

from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.loader import once
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.records import Context, Program, Record, Tables
from tensorweld.runtime.os import calls

SHORT_NS: Final = 50_000  # Kernels that take longer than this on threads are always left there.
ROUND_WINDOWS: Final = 3
_WINDOW_LAUNCHES: Final = 4096
_FIRST_TRIAL: Final = 2  # In rounds, as are the next two.
_RETRY_SHARED: Final = 32
_RETRY_ALONE: Final = 512  # One thread's time hardly changes.


class Trials(Record):
    """It takes the place of the program's weights, as `timed_entry` takes that of its entry."""

    ENTRY = auto()
    WEIGHTS = auto()
    PARALLEL_FOR = auto()
    IS_ALONE = auto()  # How this round runs.
    WINDOWS = auto()
    LEAST = auto()
    SHARED_SCORE = auto()  # In nanoseconds, as is the next. Zero until it is known.
    ALONE_SCORE = auto()
    PREFERS_ALONE = auto()
    AGE = auto()  # Rounds since that changed.


def with_trials(tables: Tables, fields: dict[Program, int]) -> dict[Program, int]:
    entry, parallel_for = _addresses()
    own = {Trials[x.name]: fields[x] for x in (Program.ENTRY, Program.WEIGHTS, Program.PARALLEL_FOR)}
    record = tables.record(Trials, dict.fromkeys(Trials, 0) | own)
    return fields | {Program.ENTRY: entry, Program.WEIGHTS: record, Program.PARALLEL_FOR: parallel_for}


@once
def _addresses() -> list[int]:
    return TRIALS_CODE.load()


def timed_entry(b: Builder, inputs: Word, outputs: Word, trials: Word, scratch: Word, context: Word) -> Word:
    context[Context.TRIALS], context[Context.LAUNCHES], context[Context.TIMED_FROM] = trials, 0, _now(b)
    status = b.call(trials[Trials.ENTRY], inputs, outputs, trials[Trials.WEIGHTS], scratch, context)
    launches = context[Context.LAUNCHES]
    with b.when((launches > 0) & (launches < _WINDOW_LAUNCHES)):
        b.call(_end_window, context, launches)
    return status


def counted_for(b: Builder, context: Word, task: Word, closure: Word, count: Word) -> None:
    trials, launches = context[Context.TRIALS], context[Context.LAUNCHES] + 1
    context[Context.LAUNCHES] = launches
    with b.when((launches & _WINDOW_LAUNCHES - 1).equals(0)):
        b.call(_end_window, context, _WINDOW_LAUNCHES)
    with b.when(trials[Trials.IS_ALONE].differs(0) & (count > 0)):
        b.call(task, closure, 0, count, 0)
        b.give()
    b.call(trials[Trials.PARALLEL_FOR], context, task, closure, count)


TRIALS_CODE: Final = Permanent(timed_entry, counted_for)


def _now(b: Builder) -> Word:
    return b.call(calls.now)


def _end_window(b: Builder, context: Word, launches: Word) -> None:
    now = _now(b)
    b.call(take_score, context[Context.TRIALS], (now - context[Context.TIMED_FROM]) // launches + 1)
    context[Context.TIMED_FROM] = now


def take_score(b: Builder, trials: Word, score: Word) -> None:
    """Takes that of a window, and decides how the next one runs."""
    windows = trials[Trials.WINDOWS] + 1
    least = b.select(windows > 1, b.minimum(trials[Trials.LEAST], score), score)
    trials[Trials.LEAST], trials[Trials.WINDOWS] = least, b.select(windows < ROUND_WINDOWS, windows, 0)
    with b.when(windows >= ROUND_WINDOWS):
        trials[trials[Trials.IS_ALONE] * WORD + Trials.SHARED_SCORE] = least
        shared, alone = trials[Trials.SHARED_SCORE], trials[Trials.ALONE_SCORE]
        is_short = shared < SHORT_NS
        prefers_alone = b.select(is_short & (alone > 0) & (alone < shared), 1, 0)
        age = b.select(prefers_alone.equals(trials[Trials.PREFERS_ALONE]), trials[Trials.AGE] + 1, 0)
        period = b.select(prefers_alone, _RETRY_SHARED, _RETRY_ALONE)
        is_trial = is_short & (age & period - 1).equals(_FIRST_TRIAL)
        trials[Trials.PREFERS_ALONE], trials[Trials.AGE] = prefers_alone, age
        trials[Trials.IS_ALONE] = b.select(is_trial, b.word(1) - prefers_alone, prefers_alone)
