"""The test kit for a back end: `tensorweld test-backend NAME`, or `check_backend` from a test of your own."""

import fnmatch
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Final, Literal

import numpy as np

from tensorweld import api
from tensorweld.backends import find_backend
from tensorweld.errors import ArgumentError, BadIndexError, DeviceError, UnsupportedError
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import Array, DType
from tensorweld.reference.compare import compare, default_tolerance
from tensorweld.reference.evaluate import evaluate
from tensorweld.testing.programs import Case, case_of, ordinary, programs

__all__ = ["Outcome", "check_backend"]

_F32: Final = DType.F32


@dataclass(frozen=True, slots=True)
class Outcome:
    """A back end may say that a program is "unsupported". A "wrong" result or an "error" is a fault."""

    name: str
    verdict: Literal["right", "unsupported", "wrong", "error"]
    detail: str = ""


def check_backend(backend: str, match: str = "*") -> Iterator[Outcome]:
    """Runs each case whose name fits the glob `match`, and compares it with the reference evaluator."""
    find_backend(backend)
    cases = {name: partial(agree, make) for name, make in programs()} | BEHAVIOURS
    if not (names := fnmatch.filter(cases, match)):
        raise ArgumentError(f"no case is named {match!r}", fix='names are such as "add/f32"; try "add/*"')
    return (_outcome(name, cases[name], backend) for name in names)


def _outcome(name: str, case: Callable[[str], None], backend: str) -> Outcome:
    try:
        case(backend)
    except DeviceError:
        raise
    except UnsupportedError as error:
        return Outcome(name, "unsupported", error.problem)
    except Mismatch as error:
        return Outcome(name, "wrong", str(error))
    except Exception as error:
        return Outcome(name, "error", f"{type(error).__name__}: {error}")
    return Outcome(name, "right")


class Mismatch(Exception):
    pass


def _compiled(case: Case, backend: str) -> api.Executable:
    names = [f"x{at}" for at in range(len(case.inputs))]
    return api.compile(api.Program(GraphSource(case.graph, names)), backend)


def _check(case: Case, inputs: Sequence[Array], results: Sequence[Array]) -> None:
    for at, pair in enumerate(zip(results, evaluate(case.graph, inputs), strict=True)):
        if not (verdict := compare(*pair, default_tolerance(case.graph))).agrees:
            raise Mismatch(f"result {at + 1} differs {verdict.detail}")


def agree(make: Callable[[], Case], backend: str) -> None:
    case = make()
    given = [x.copy() for x in case.inputs]
    _check(case, case.inputs, _compiled(case, backend)(*given))
    if [x.tobytes() for x in given] != [x.tobytes() for x in case.inputs]:
        raise Mismatch("an argument was overwritten")


def _with_weights() -> Case:
    def body(b: Builder, x: Value) -> Value:
        first, second = (b.constant(ordinary(_F32, x.shape, seed)) for seed in (1, 2))
        return b.apply(Fn.SUBTRACT, b.apply(Fn.MULTIPLY, x, first), second)

    return case_of(body, ordinary(_F32, (40, 50)))


def _passing(*inputs: Array) -> Case:
    return case_of(lambda b, *xs: [xs[-1], b.apply(Fn.ADD, xs[-1], xs[-1]), xs[-1]], *inputs)


def _many_calls(threads: int, backend: str) -> None:
    """Results are checked last, so that one which a later call overwrites is noticed."""
    case = _with_weights()
    executable, inputs = _compiled(case, backend), [ordinary(_F32, (40, 50), seed) for seed in range(12)]
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(executable, inputs))
    for x, result in zip(inputs, results, strict=True):
        _check(case, [x], result)


def _failed_check(backend: str) -> None:
    op = ops.Check((ops.Failure(ops.Fault.INDEX, "it is out of range"),))
    case = case_of(lambda b, status, x: b.node(op, [status, x]), np.array(0, np.int32), ordinary(_F32, (3,)))
    executable = _compiled(case, backend)
    _check(case, case.inputs, executable(*case.inputs))
    try:
        executable(np.array(1, np.int32), case.inputs[1])
    except BadIndexError:
        return
    raise Mismatch("the status of a failed check was lost")


# What every back end promises besides right results.
BEHAVIOURS: Final[dict[str, Callable[[str], None]]] = {
    "calls/weights": lambda backend: agree(_with_weights, backend),
    "calls/scalar": lambda backend: agree(lambda: _passing(ordinary(_F32, ())), backend),
    "calls/empty": lambda backend: agree(lambda: _passing(ordinary(_F32, (0, 3))), backend),
    "calls/unused_argument": lambda backend: agree(
        lambda: _passing(*[ordinary(_F32, (n,)) for n in (2, 3)]), backend
    ),
    "calls/no_arguments": lambda backend: agree(lambda: case_of(lambda b: b.full(2, _F32, (3,))), backend),
    "calls/repeated": lambda backend: _many_calls(1, backend),
    "calls/from_threads": lambda backend: _many_calls(4, backend),
    "calls/failed_check": _failed_check,
}
