"""Random schedules: the cost model's knobs, pinned values, a memory limit and effects.

None may change a result, unless a check fails.
"""

import random
from dataclasses import dataclass, field, replace

from tensorweld.backends.cpu.compiler import generate
from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.passes.rewrite import rewrite
from tensorweld.runtime.options import Options
from tensorweld.schedule.tuning import Tuning

THREADS = 3


@dataclass(frozen=True)
class Schedule:
    knobs: dict = field(default_factory=dict)
    pin_seed: int = 0  # 0 pins nothing.
    memory_share: float = 1.0  # Of what the program takes with no limit.
    effect_seed: int = 0  # 0 adds no effect.


def draw_schedule(dice):
    if dice.one_in(4):
        return Schedule()
    knobs = {
        "recompute": dice.pick((1, 0.01, 100)),
        "cache": dice.pick((1, 0.02)),
        "staging": dice.pick((1, 10, 10, 0.1)),
        "hand_off": dice.pick((1, 0.01, 0.001)),
    }
    pin_seed, share = dice.pick((0, dice.between(1, 1000))), dice.pick((1, 1, 1, 1, 0.95, 0.7))
    return Schedule(knobs, pin_seed, share, dice.pick((0, dice.between(1, 1000))))


def pinned(graph, seed):
    chance = random.Random(seed)

    def rule(b, node, operands, regions):
        if (
            isinstance(node.op, ops.Check)
            or not all(x.shape and not x.dtype.is_complex for x in node.results)
            or chance.random() < 0.6
        ):
            return None
        results = b.node(node.op, operands, regions)
        return [b.add(ops.Pin(chance.choice(list(ops.Placement))), x) for x in results]

    return rewrite(graph, rule) if seed else graph


def scratch_bytes(generated, threads):
    return (
        generated.layout.arena_bytes
        + (threads if generated.code.parallel else 1) * generated.code.local_bytes
    )


def generate_scheduled(case):
    """The graph and options to compile, and what they generate. A limit that is refused is dropped."""
    schedule = case.schedule
    graph, options = pinned(case.graph, schedule.pin_seed), Options(1, tuning=Tuning(**schedule.knobs))
    generated = generate(graph, case.target, options)
    options, unlimited = replace(options, threads=THREADS), scratch_bytes(generated, THREADS)
    if schedule.memory_share < 1 and unlimited:
        limited = replace(options, memory_limit=int(schedule.memory_share * unlimited))
        try:
            return graph, limited, generate(graph, case.target, limited)
        except LimitError:
            pass
    return graph, options, generated
