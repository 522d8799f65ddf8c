"""Runs an expression, such as `np.sum(m, axis=0)`, with NumPy and as a program, and compares the two.

The names in an expression are its arguments, which `operands` makes.
"""

import warnings
from dataclasses import dataclass, field

import numpy as np
import scipy.fft
import scipy.linalg
import scipy.signal
import scipy.special

import tensorweld as tw
from tensorweld.driver.observing import Observer
from tensorweld.errors import Location
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.guards import Guards
from tensorweld.ir.sizes import Role
from tensorweld.ir.types import TensorType
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import Weak, tracing
from tensorweld.numpy.functions import lookup, refusal
from tensorweld.passes.sizes import close
from tensorweld.reference.evaluate import evaluate

MODULES = {"np": np, "sp": scipy.special, "sl": scipy.linalg, "sf": scipy.fft, "ss": scipy.signal}


@dataclass
class Case:
    text: str
    arguments: dict = field(default_factory=dict)
    ulps: float = 0  # The error allowed in each element. With none, the signs of zeros must agree too.
    normwise: bool = False  # Whether `ulps` are those of the result's greatest element, or of 1.

    def __str__(self):
        shown = (f"{name}: {getattr(x, 'dtype', x)}" for name, x in self.arguments.items())
        return f"{self.text} with {', '.join(shown)}"

    def expected(self):
        """NumPy's result, or the exception that it raises."""
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                return eval(self.text, {**MODULES, **self.arguments})
            except (TypeError, ValueError, IndexError, OverflowError, ZeroDivisionError) as error:
                return error

    def check(self, got, expected):
        if not isinstance(expected, tuple | list):
            got, expected = [got], [expected]
        for ours, theirs in zip(got, expected, strict=True):
            self._check_array(np.asarray(ours), np.asarray(theirs))

    def _check_array(self, got, expected):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (
            f"{got.dtype}{got.shape} is not {expected.dtype}{expected.shape}"
        )
        same = (got == expected) | ((got != got) & (expected != expected))
        if got.dtype.kind in "fc" and self.ulps:
            with np.errstate(all="ignore"):
                info, finite = np.finfo(got.dtype), np.isfinite(expected)
                size = np.abs(expected.astype(complex))
                scale = size.max(initial=1, where=finite) if self.normwise else np.maximum(size, info.tiny)
                same |= finite & (
                    np.abs(got.astype(complex) - expected) <= self.ulps * float(info.eps) * scale
                )
        elif got.dtype.kind == "f":
            same &= (np.signbit(got) == np.signbit(expected)) | (got != got)
        given = [x[~same][:3] for x in self.arguments.values() if np.shape(x) == same.shape != ()]
        assert same.all(), f"{got[~same][:3]!r} is not {expected[~same][:3]!r}, at {given}"


class Trace:
    """The least that the functions need of a tracer."""

    is_nested = False

    def __init__(self):
        self.builder = Builder(Location("user.py", 7))

    def require(self, holds, fault, problem, fix=""):
        failure = ops.Failure(fault, problem, self.builder.where, fix)
        self.builder.require(holds.value, failure)


class Routed:
    """Stands for a module or a function, and sends each call to its implementation."""

    def __init__(self, real):
        self.real = real

    def __getattr__(self, name):
        if isinstance(self.real, np.ufunc):
            return Routed((self.real, name))
        found = getattr(self.real, name)
        return found if isinstance(found, type | float) else Routed(found)

    def __call__(self, *arguments, **named):
        implementation = lookup(self.real)
        if implementation is None:
            raise refusal(self.real)
        return implementation(*arguments, **named)


def traced(case):
    """The graph, and whether its results are a tuple."""
    trace = Trace()
    b, names = trace.builder, {name: Routed(module) for name, module in MODULES.items()}
    for name, x in case.arguments.items():
        kind = Weak if type(x) in (int, float, complex) else Tensor
        names[name] = kind(b, b.parameter(TensorType.of(np.asarray(x))))
    arrays = [np.asarray(x) for x in case.arguments.values()]
    with tracing(trace), Guards(Observer(arrays)) as guards:
        result = eval(case.text, names)
    many = isinstance(result, tuple)
    graph = b.finish([x.value for x in (result if many else [result])])
    rooms = [x.number for x in guards.symbols if x.role is Role.ROOM]
    return close(graph, guards, fixed=rooms).graph if guards.symbols else graph, many


def run_directly(case):
    graph, many = traced(case)
    results = evaluate(graph, [np.asarray(x) for x in case.arguments.values()])
    return results if many else results[0]


def run_jitted(cases, **options):
    """All the cases, as one function for `tw.jit`."""
    names = [[f"{name}_{at}" for name in case.arguments] for at, case in enumerate(cases)]
    calls = [
        f"(lambda {', '.join(case.arguments)}: {case.text})({', '.join(own)})"
        for case, own in zip(cases, names, strict=True)
    ]
    function = eval(
        f"lambda {', '.join(name for own in names for name in own)}: [{', '.join(calls)}]",
        dict(MODULES),
    )
    return tw.jit(function, **options)(*(x for case in cases for x in case.arguments.values()))


def check_all(cases, run=run_directly):
    """What NumPy rejects must be a TensorweldError. Reports every case that fails."""
    failures, valid = [], 0
    for case in cases:
        expected = case.expected()
        valid += not isinstance(expected, Exception)
        try:
            got = run(case)
            assert not isinstance(expected, Exception), f"NumPy raises {expected!r}"
            case.check(got, expected)
        except (AssertionError, tw.TensorweldError) as error:
            if isinstance(error, AssertionError) or not isinstance(expected, Exception):
                failures.append(f"{case}: {error}")
    assert not failures, "\n".join([f"{len(failures)} cases fail", *failures])
    assert valid, "NumPy rejects every case"
