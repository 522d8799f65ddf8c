"""Judges one case."""

import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from compiling import compile_graph
from fuzz.effects import HEARD, with_effects
from fuzz.guarded import Guarded
from fuzz.on_gpu import run_on_gpu
from fuzz.oracle.expect import UnsureOfEffects, expect
from fuzz.schedule import THREADS, generate_scheduled, pinned, scratch_bytes

from tensorweld.backends.cpu.compiler import build_module
from tensorweld.backends.cpu.kernels import program
from tensorweld.backends.cpu.llvm.objects import object_code
from tensorweld.backends.cpu.llvm.render import ENTRY
from tensorweld.codegen.statements import print_loops
from tensorweld.errors import BadValueError
from tensorweld.ir import sizes
from tensorweld.reference.evaluate import OtherSizesError, evaluate
from tensorweld.reference.numbers import wide
from tensorweld.runtime.backend import CompiledModule
from tensorweld.runtime.options import Options
from tensorweld.schedule.tuning import Tuning

UNDECIDED = "undecided in"  # Not wrong: the driver would compile for the exact sizes.
_OTHER_SIZES = "other sizes"


@dataclass(frozen=True)
class Verdict:
    """`fault` is empty if all is well, and otherwise names the kind of failure."""

    fault: str = ""
    detail: str = ""
    counts: Counter = field(default_factory=Counter)


def check(case, backend="cpu"):
    program._WORTH_LOOP_PASSES = 64  # The oracle would take too long over a nest that really is worth them.
    try:
        case = with_effects(case, may_call_python=backend == "cpu" and not case.symbols)
        if case.symbols:
            return _check_symbolic(case)
        return _check(case) if backend == "cpu" else _judge(case, lambda: run_on_gpu(case, backend))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        frame = next(x for x in reversed(frames) if x.filename != sizes.__file__ and x.name[0] != "<")
        kind = UNDECIDED if isinstance(error, sizes.UndecidedError) else f"{type(error).__name__} in"
        return Verdict(f"{kind} {Path(frame.filename).stem}.{frame.name}", traceback.format_exc())


def _outcome(run):
    """What it gives, or else the text of the check that fails; and the calls to Python that it makes."""
    HEARD.clear()
    try:
        return run(), "", list(HEARD)
    except BadValueError as error:
        return None, error.problem, list(HEARD)
    except OtherSizesError:
        return None, _OTHER_SIZES, list(HEARD)


def _expected(case):
    if any(symbol.is_computed for symbol in case.symbols):
        with suppress(BadValueError):
            evaluate(case.graph, case.inputs, case.sizes)  # It tests the guards about the data.
    return expect(case.graph, case.inputs, case.sizes)


def _judge(case, run):
    """`run` gives the results, and counts of what was tried."""
    given, *effects = _outcome(run)
    try:
        expected, *expected_effects = _outcome(lambda: _expected(case))
    except UnsureOfEffects:
        return Verdict(counts=Counter(["effects unchecked"]))
    if expected_effects[0] == _OTHER_SIZES and effects[0]:  # A check may have failed first.
        return Verdict(counts=Counter([_OTHER_SIZES]))
    if effects != expected_effects:
        return Verdict("wrong effects", f"got {effects}, expected {expected_effects}")
    if given is None:
        return Verdict(counts=Counter(["checks failed"]))
    (results, counts), references = given, evaluate(case.graph, case.inputs, case.sizes)
    counts["called Python"] += bool(effects[1])
    for index, (got, reference, bound) in enumerate(zip(results, references, expected, strict=True)):
        if got.shape != reference.shape:
            return Verdict("wrong shape", f"result {index}: got {got.shape}, expected {reference.shape}")
        wrong = disagreements(got, reference, bound.slack)
        if wrong.any():
            kind = "wrong bits" if (bound.slack[wrong] == 0).any() else "inaccurate"
            return Verdict(kind, f"result {index}: {_describe(wrong, got, reference, bound.slack)}")
        counts[_strength(bound.slack)] += 1
    return Verdict(counts=counts)


def _check(case):
    graph, options, generated = generate_scheduled(case)
    if (
        options.memory_limit is not None
        and scratch_bytes(generated, generated.threads) > options.memory_limit
    ):
        return Verdict("over the limit")
    counts = Counter(threaded=int(generated.code.parallel), limited=int(options.memory_limit is not None))
    counts["branched out"], results = int("fail with" in print_loops(generated.code.body)), []

    def run():
        results.extend(Guarded(_module_of(generated, case.target)).run(case))
        return results, counts

    if (verdict := _judge(case, run)).fault or not results:
        return verdict
    # Every case has run its tiles out of order. Compiling twice is slow, so only some also meet real threads.
    if (
        generated.code.parallel
        and case.guard_start
        and (fault := _check_threads(case, graph, options, results))
    ):
        return Verdict(fault)
    return Verdict(counts=counts)


def _module_of(generated, target):
    objects, weights = (object_code(generated.llvm, target),), tuple(generated.layout.weights)
    nbytes = scratch_bytes(generated, THREADS)
    return CompiledModule(objects, ENTRY, weights, nbytes, THREADS, False, calls=generated.code.calls)


def _check_symbolic(case):
    """Compiles once, for all the calls."""
    options = Options(THREADS, tuning=Tuning(**case.schedule.knobs))
    module = build_module(pinned(case.graph, case.schedule.pin_seed), case.target, options)
    code, counts = Guarded(module), Counter(compiled=1, threaded=int(module.threads > 1))
    for call in case.each_call():
        verdict = _judge(call, lambda call=call: (code.run(call), Counter(calls=1)))
        if verdict.fault:
            return replace(verdict, detail=f"at {call.sizes}: {verdict.detail}")
        counts += verdict.counts + Counter({"calls with a size of 0": int(0 in call.sizes.values())})
    return Verdict(counts=counts)


def _check_threads(case, graph, options, serial):
    """Compiles afresh, the way a user does, so that a plan which varies from run to run shows too."""
    inputs = [x.copy() for x in case.inputs]
    threaded = compile_graph(graph, options, case.target).call(*inputs)
    if any(x.tobytes() != y.tobytes() for x, y in zip(inputs, case.inputs, strict=True)):
        return "input changed"
    if any(disagreements(x, y, 0).any() for x, y in zip(threaded, serial, strict=True)):
        return "threads differ"
    return ""


def disagreements(got, reference, slack):
    with np.errstate(all="ignore"):
        if got.dtype.kind == "c":
            same = _same(got.real, reference.real) & _same(got.imag, reference.imag)
        else:
            same = _same(got, reference)
        close = np.abs(wide(got).astype(np.complex128) - wide(reference)) <= slack
    return ~np.where(slack == 0, same, close | np.isinf(slack))


def _same(x, y):
    bits = f"u{x.itemsize}"
    # NumPy leaves the spare bits of a narrow integer's byte open.
    is_padded = x.dtype.name.endswith(("int2", "int4"))
    same = wide(x) == wide(y) if is_padded else x.view(bits) == y.view(bits)
    return same | (np.isnan(wide(x)) & np.isnan(wide(y)))


def _strength(slack):
    if not slack.size:
        return "results empty"
    if np.isinf(slack).mean() > 0.5:
        return "results mostly unchecked"
    return "results bounded" if slack.any() else "results exact"


def _describe(wrong, got, reference, slack):
    lines = [f"{wrong.sum()} of {wrong.size} elements of {got.dtype}{list(got.shape)} differ"]
    for at in map(tuple, np.argwhere(wrong)[:5].tolist()):
        lines.append(f"  {list(at)}: got {got[at]}, expected {reference[at]} within {slack[at]:.3g}")
    return "\n".join(lines)
