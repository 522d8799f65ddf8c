"""Chooses a tuning by timing the cost model's best few schedules, and remembers the choice."""

import functools
import hashlib
import importlib.metadata
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Final

from tensorweld.driver.build import build
from tensorweld.driver.machine import memory_bytes
from tensorweld.driver.race import LEAST_ROUNDS, clear_winner, race, seconds_a_call
from tensorweld.driver.settings import Settings
from tensorweld.driver.winners import Winner, WinnerFile
from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph
from tensorweld.plan.tuning import Tuning
from tensorweld.runtime.arguments import check_arguments
from tensorweld.runtime.backend import Compiled
from tensorweld.target.host import host_target

MOST_RIVALS: Final = 7
_PLANNING_SHARE = 0.3  # Of the budget.
_LARGEST_HASHED = 64  # Elements. Larger constants are weights, whose values seldom change the schedule.


def autotune(graph: Graph, settings: Settings, arguments: Sequence[object] | None) -> Tuning | None:
    """The stored winner, or else that of a new race. None if a race is needed but there are no arguments."""
    assert settings.autotune is not None
    file = WinnerFile(winner_key(graph, settings))
    winner = file.read()
    if winner is None or (not winner.finished and winner.budget < settings.autotune):
        if arguments is None:
            return None
        arrays = check_arguments(graph.parameter_types, arguments)
        # The rivals must all see the same arguments, and leave them as they were.
        winner = _search(graph, settings.with_options(aliases=()), settings.autotune, arrays)
        file.write(winner)
    return winner.tuning


def winner_key(graph: Graph, settings: Settings) -> dict[str, object]:
    """What a winner is stored under. The knobs' effects change with the compiler, so that is in too."""
    target = host_target()
    return {
        "program": _digest(graph),
        "inputs": [str(type) for type in graph.parameter_types],
        "processor": f"{target.cpu} {hashlib.sha256(repr(target).encode()).hexdigest()[:16]}",
        "threads": settings.options.threads,
        "memory_limit": settings.options.memory_limit,
        "start": asdict(settings.options.tuning),
        "tensorweld": importlib.metadata.version("tensorweld"),
    }


def _digest(graph: Graph) -> str:
    """Of the ops and how they connect, pins included. Names, locations and weights are left out."""
    digest = hashlib.sha256()
    parts = {part: number for number, part in enumerate(graph.walk())}
    for part in parts:
        made = (value for node in part.nodes for value in node.results)
        numbers = {value: number for number, value in enumerate((*part.parameters, *made))}
        for node in part.nodes:
            op: object = node.op
            if isinstance(op, ops.Constant):
                op = op.type, op.array.tobytes() if op.type.size <= _LARGEST_HASHED else None
            links = [numbers[x] for x in node.operands], [parts[region] for region in node.regions]
            digest.update(repr((op, links)).encode())
        digest.update(repr((part.parameter_types, [numbers[x] for x in part.results])).encode())
    return digest.hexdigest()


def _search(graph: Graph, settings: Settings, budget: float, arrays: Sequence[object]) -> Winner:
    # A stored winner whose code is cached needs no compiler.
    from tensorweld.backends.cpu.backend import prepare
    from tensorweld.driver.candidates import rank_candidates

    start, target, base = time.perf_counter(), host_target(), settings.options.tuning
    entrants = {base: build(graph, settings)}
    settings.options.progress("autotuning: ranking schedules")
    deadline = time.perf_counter() + _PLANNING_SHARE * budget
    prepared = prepare(graph, target, exact=settings.options.exact)
    ranked, tried_all = rank_candidates(prepared, target, base, deadline)
    built_all = _add_rivals(entrants, ranked, graph, settings, arrays, start + budget)
    settings.options.progress(f"autotuning: timing {len(entrants)} schedules")
    calls = [functools.partial(compiled.call, *arrays) for compiled in entrants.values()]
    samples = race(calls, start + budget if len(calls) > 1 else 0)
    best = clear_winner(samples)
    finished = tried_all and built_all and (len(calls) == 1 or len(samples[0]) >= LEAST_ROUNDS)
    seconds, default_seconds = statistics.median(samples[best]), statistics.median(samples[0])
    return Winner(list(entrants)[best], seconds, default_seconds, budget, finished)


def _add_rivals(
    entrants: dict[Tuning, Compiled],
    ranked: Sequence[Tuning],
    graph: Graph,
    settings: Settings,
    arrays: Sequence[object],
    deadline: float,
) -> bool:
    """Compiles as many as there is time to race, and memory to hold. False if time ran out."""
    (default,) = entrants.values()
    call_seconds = seconds_a_call(functools.partial(default.call, *arrays))
    result_bytes = sum(type.nbytes for type in graph.result_types)
    for tuning in ranked:
        if len(entrants) > MOST_RIVALS:
            break
        if time.perf_counter() + (LEAST_ROUNDS + 1) * (len(entrants) + 1) * call_seconds > deadline:
            return False
        try:
            rival = build(graph, settings.with_options(tuning=tuning, progress=lambda stage: None))
        except LimitError:
            continue  # This schedule does not fit in the memory limit.
        if (
            sum(each.scratch_bytes + result_bytes for each in (*entrants.values(), rival))
            < memory_bytes() / 2
        ):
            entrants[tuning] = rival
    return True
