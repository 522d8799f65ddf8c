"""Chooses a tuning by timing the cost model's best few schedules, and remembers the choice.

Each winner has a file of its own, replaced whole, so processes need no lock and cannot lose each other's.
"""

import functools
import hashlib
import importlib.metadata
import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Final, TypeAlias

import numpy as np

from tensorweld.driver.store import cache_folder
from tensorweld.errors import LimitError, warn
from tensorweld.ir import ops
from tensorweld.ir.graph import Aliases, Graph
from tensorweld.ir.ops.effects import refuse_custom_calls
from tensorweld.runtime.arguments import check_arguments
from tensorweld.runtime.backend import Compiled
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.files import write_atomically
from tensorweld.runtime.os.machine import memory_bytes
from tensorweld.schedule.tuning import Tuning
from tensorweld.target import host_target

MOST_RIVALS: Final = 7
_PLANNING_SHARE = 0.3  # Of the budget.
_LARGEST_HASHED = 64  # Elements. Larger constants are weights, whose values seldom change the schedule.
_SPARSITY_STEPS = 16
MOST_ROUNDS: Final = 31
LEAST_ROUNDS: Final = 5  # With fewer, nothing has clearly won.
_SAMPLE_SECONDS = 2e-3  # Briefer calls are timed in batches.
_CLEAR_RATIO = 0.97
_CLEAR_SHARE = 0.75  # Of the rounds.

FORMAT: Final = "tensorweld-autotune"
VERSION: Final = 1
_LARGEST_FILE = 1 << 20

_Compile: TypeAlias = Callable[[Graph, Options], Compiled]


@dataclass(frozen=True, slots=True)
class Winner:
    tuning: Tuning
    seconds: float  # A call, with this tuning.
    default_seconds: float
    budget: float
    finished: bool  # False if the budget ran out before every candidate was timed.


def autotune(
    graph: Graph, options: Options, arguments: Sequence[object] | None, compile: _Compile
) -> Tuning | None:
    """The stored winner, or else that of a new race. None if a race is needed but there are no arguments."""
    refuse_custom_calls(graph, "autotuning")
    file = WinnerFile(winner_key(graph, options))
    winner = file.read()
    if winner is None or (not winner.finished and winner.budget < options.autotune):
        if arguments is None:
            return None
        arrays = check_arguments(graph.parameter_types, arguments)
        winner = _search(graph, options, arrays, compile)
        file.write(winner)
    return winner.tuning


def winner_key(graph: Graph, options: Options) -> dict[str, object]:
    """What a winner is stored under. The knobs' effects change with the compiler, so that is in too."""
    target = host_target()
    optional = {"exact": options.exact, "donated": [list(pair) for pair in options.aliases]}
    return {
        **{name: value for name, value in optional.items() if value},  # Older records have neither.
        "program": _digest(graph),
        "inputs": [str(type) for type in graph.parameter_types],
        "processor": f"{target.cpu} {hashlib.sha256(repr(target).encode()).hexdigest()[:16]}",
        "threads": options.threads,
        "memory_limit": options.memory_limit,
        "start": asdict(options.tuning),
        "tensorweld": importlib.metadata.version("tensorweld"),
    }


def _digest(graph: Graph) -> str:
    """Of the ops and how they connect, pins included. Names and locations are left out."""
    digest = hashlib.sha256()
    parts = {part: number for number, part in enumerate(graph.walk())}
    for part in parts:
        made = (value for node in part.nodes for value in node.results)
        numbers = {value: number for number, value in enumerate((*part.parameters, *made))}
        for node in part.nodes:
            op: object = node.op
            if isinstance(op, ops.Constant):
                op = op.type, op.array.tobytes() if op.type.size <= _LARGEST_HASHED else _sparsity(op)
            links = [numbers[x] for x in node.operands], [parts[region] for region in node.regions]
            digest.update(repr((op, links)).encode())
        digest.update(repr((part.parameter_types, [numbers[x] for x in part.results])).encode())
    return digest.hexdigest()


def _sparsity(weight: ops.Constant) -> int | None:
    """About what share of it is zeros, which decides whether a product skips them. None if few are."""
    zeros = weight.type.size - int(np.count_nonzero(weight.array))
    return zeros * _SPARSITY_STEPS // weight.type.size or None


def _binder(arrays: Sequence[Any], aliases: Aliases) -> Callable[[Compiled], Callable[[], object]]:
    """Every call of every entrant must see the same arguments, and leave the user's as they were."""
    copies = {at: np.array(arrays[at]) for _, at in aliases}
    arguments = [copies.get(at, array) for at, array in enumerate(arrays)]

    def run(compiled: Compiled) -> object:
        for at, copy in copies.items():
            np.copyto(copy, arrays[at])
        return compiled.call(*arguments)

    return lambda compiled: functools.partial(run, compiled)


def _search(graph: Graph, options: Options, arrays: Sequence[object], compile: _Compile) -> Winner:
    # A stored winner whose code is cached needs no compiler.
    from tensorweld.backends.cpu.compiler import prepare
    from tensorweld.driver.candidates import rank_candidates

    start, target, base = time.perf_counter(), host_target(), options.tuning
    budget, entrants = options.autotune, {base: compile(graph, options)}

    def rival(tuning: Tuning) -> Compiled:
        return compile(graph, replace(options, tuning=tuning, progress=lambda stage: None))

    options.progress("autotuning: ranking schedules")
    deadline = time.perf_counter() + _PLANNING_SHARE * budget
    prepared = prepare(graph, target, exact=options.exact, aliases=options.aliases)
    ranked, tried_all = rank_candidates(prepared, target, base, deadline, options.aliases)
    bound = _binder(arrays, options.aliases)
    call_seconds = seconds_a_call(bound(entrants[base]))
    built_all = _add_rivals(entrants, ranked, graph, rival, call_seconds, start + budget)
    options.progress(f"autotuning: timing {len(entrants)} schedules")
    calls = list(map(bound, entrants.values()))
    samples = race(calls, start + budget if len(calls) > 1 else 0)
    best = clear_winner(samples)
    finished = tried_all and built_all and (len(calls) == 1 or len(samples[0]) >= LEAST_ROUNDS)
    seconds, default_seconds = statistics.median(samples[best]), statistics.median(samples[0])
    return Winner(list(entrants)[best], seconds, default_seconds, budget, finished)


def _add_rivals(
    entrants: dict[Tuning, Compiled],
    ranked: Sequence[Tuning],
    graph: Graph,
    compile: Callable[[Tuning], Compiled],
    call_seconds: float,
    deadline: float,
) -> bool:
    """Compiles as many as there is time to race, and memory to hold. False if time ran out."""
    result_bytes = sum(type.nbytes for type in graph.result_types)
    for tuning in ranked:
        if len(entrants) > MOST_RIVALS:
            break
        if time.perf_counter() + (LEAST_ROUNDS + 1) * (len(entrants) + 1) * call_seconds > deadline:
            return False
        try:
            rival = compile(tuning)
        except LimitError:
            continue  # This schedule does not fit in the memory limit.
        if (
            sum(each.scratch_bytes + result_bytes for each in (*entrants.values(), rival))
            < memory_bytes() / 2
        ):
            entrants[tuning] = rival
    return True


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


class _NewerVersionError(Exception):
    pass


class WinnerFile:
    """The place for one key. No fault in it stops a compilation."""

    def __init__(self, key: Mapping[str, object]) -> None:
        self._key = dict(key)
        digest = hashlib.sha256(json.dumps(self._key, sort_keys=True).encode()).hexdigest()
        folder = cache_folder()
        self.path = folder and folder / "autotune" / f"{digest[:32]}.json"

    def read(self) -> Winner | None:
        try:
            return self._load()
        except _NewerVersionError:
            warn(f"{self.path} is from a newer tensorweld, so it is neither used nor replaced")
        except ValueError as error:
            warn(f"{self.path} is damaged ({error}), so the program is tuned again")
        except OSError as error:
            warn(f"cannot read {self.path}: {error.strerror}")
        return None

    def write(self, winner: Winner) -> None:
        if self.path is None or self._is_newer():
            return
        record = {"format": FORMAT, "version": VERSION, "key": self._key, **asdict(winner)}
        try:
            for folder in self.path.parent.parent, self.path.parent:
                folder.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(self.path, json.dumps(record, indent=2) + "\n")
        except OSError as error:
            warn(
                f"cannot store the autotuner's result in {self.path.parent}: {error.strerror}; "
                "set TENSORWELD_CACHE to a writable folder, or to `off`"
            )

    def _is_newer(self) -> bool:
        """Looks again, since another process may have written while this one was timing."""
        try:
            self._load()
        except (_NewerVersionError, ValueError, OSError) as error:
            return isinstance(error, _NewerVersionError)
        return False

    def _load(self) -> Winner | None:
        if self.path is None or not self.path.is_file():
            return None
        with self.path.open("rb") as file:
            try:
                record = json.loads(file.read(_LARGEST_FILE))
            except (ValueError, RecursionError):
                raise ValueError("it is not JSON") from None
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise ValueError(f'"format" is not "{FORMAT}"')
        if _positive(record, "version") > VERSION:
            raise _NewerVersionError
        if record.get("key") != self._key:
            raise ValueError("it is for another program")
        return _winner(record)


def _winner(record: dict[str, Any]) -> Winner:
    knobs, known = record.get("tuning"), {field.name for field in fields(Tuning)}
    if not isinstance(knobs, dict) or not knobs.keys() <= known:
        raise ValueError('"tuning" is not a set of known knobs')
    tuning = Tuning(**{name: _positive(knobs, name) for name in knobs})
    times = (_positive(record, name) for name in ("seconds", "default_seconds", "budget"))
    seconds, default_seconds, budget = times
    return Winner(tuning, seconds, default_seconds, budget, record.get("finished") is True)


def _positive(record: dict[str, Any], name: str) -> Any:
    number = record.get(name)
    if type(number) not in (int, float) or not 0 < record[name] < 1e200:
        raise ValueError(f'"{name}" is not a positive number')
    return number
