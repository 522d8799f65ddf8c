"""Compiles a program again for sizes that are far from those it was planned for, once that is sure to pay."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Final

from tensorweld.driver.compile import Specialisation
from tensorweld.driver.symbolic import OpenProgram, compile_closed, is_forbidden_fault
from tensorweld.ir.sizes import Role, forget_proofs
from tensorweld.runtime.arguments import shape_of
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.forks import ProcessLock
from tensorweld.runtime.sizing import Values

# Far calls must have taken this many cycles, which is about ten times what a compilation does.
PATIENCE_CYCLES: Final = 10**10
PATIENCE_CYCLES_PER_NODE: Final = 3 * 10**7
MOST_PLANS: Final = 2
_SAMPLES: Final = 12  # Of far calls, from which it judges what they have in common.
_FAR: Final = 16  # Times the work that was planned for.


class Replanner:
    """Calls are sampled in proportion to their work. `allow` is asked before each compilation."""

    def __init__(self, program: OpenProgram, allow: Callable[[], bool]) -> None:
        nodes = sum(1 for _ in program.source.graph().all_nodes())
        self.interval = (PATIENCE_CYCLES + nodes * PATIENCE_CYCLES_PER_NODE) // _SAMPLES
        self.calls: list[Callable[..., object]] = []
        self.made: list[Specialisation] = []
        self._program, self._allow = replace(program), allow
        self._samples: dict[Hashable, list[dict[int, int]]] = {}
        self._turns = iter(range(MOST_PLANS))
        self._lock = ProcessLock()

    def sample(self, values: Values, work: int, planned_work: int) -> None:
        free = {
            x.number: value for x, value in values.items() if x.role is Role.ARGUMENT and x.least < x.most
        }
        is_larger, ones = work > _FAR * planned_work, tuple(x for x, value in free.items() if value == 1)
        if not free or not (is_larger or ones):
            return
        samples = self._samples.setdefault((is_larger, ones), [])
        samples += [free] if len(samples) <= _SAMPLES else []
        if len(samples) == _SAMPLES and next(self._turns, None) is not None and self._allow():
            self._replan(samples[:], planned_work * _FAR // 4 if is_larger else 0)

    @ieee_mode()
    def _replan(self, samples: list[dict[int, int]], least_work: int) -> None:
        """The last sample becomes the call at hand."""
        last, program = samples[-1], self._program
        steady = [number for number, value in last.items() if all(x[number] == value for x in samples)]
        program = replace(
            program,
            options=replace(program.options, dump=None),
            planned={number: sorted(x[number] for x in samples)[len(samples) // 2] for number in last},
            fixed=program.fixed | dict.fromkeys(steady, "it has stayed the same in many calls"),
            least_work=least_work,
        )
        with self._lock.own():
            for number, value in last.items():
                program.guards.symbols[number].typical = value
            forget_proofs()
            try:
                made = compile_closed(program, None)
            except Exception as error:  # The code that there is still serves.
                if is_forbidden_fault(error):
                    raise
                return
        if made:
            self.made.append(made)
            self.calls.append(_unless_other_shapes(made))


def _unless_other_shapes(made: Specialisation) -> Callable[..., object]:
    """It stands in for a native function, which is passed any seed."""
    code = made.pure or made
    if not code.is_static:
        return code.call
    call, shapes = code.call, [x.shape for x in code.graph.parameters]
    return lambda *arrays: call(*arrays) if list(map(shape_of, arrays)) == shapes else None
