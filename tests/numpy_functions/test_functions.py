"""Every function gives NumPy's value, type and shape, and rejects what NumPy rejects."""

import re

import numpy as np
import pytest
from numpy_functions.catalogue import GROUPS
from numpy_functions.harness import MODULES, Case, check_all, run_directly, traced
from numpy_functions.operands import case

import tensorweld as tw
from tensorweld.ir import ops
from tensorweld.numpy.functions import resolve
from tensorweld.numpy.functions.operands import TABLE


@pytest.mark.parametrize("name", GROUPS)
def test_functions_agree_with_numpy(name):
    check_all(GROUPS[name])


def test_every_function_has_a_case_that_numpy_accepts():
    untested = {name for name in TABLE if resolve(name) is not None}
    for each in (each for cases in GROUPS.values() for each in cases):
        text = re.sub(r"\b(s[plfs])\.", lambda name: f"np.{MODULES[name[1]].__name__}.", each.text)
        names = set(re.findall(r"np\.([\w.]+)\(", text))
        if names & untested and not isinstance(each.expected(), Exception):
            untested -= names
    assert not untested


def test_logarithms_of_powers_of_ten_are_whole():
    powers = np.float32(10 ** np.arange(11))
    assert run_directly(Case("np.log10(x)", {"x": powers})).tolist() == list(range(11))


@pytest.mark.parametrize("exponent", [2, 3, 4, -1, -2, 0.5, -0.5, 1.5, -1.5, 2.5])
def test_common_powers_do_not_call_pow(exponent):
    graph, _ = traced(case(f"np.power(v, {exponent})", "float64"))
    assert all(node.op != ops.Apply(ops.Fn.POWER) for node in graph.nodes)


@pytest.mark.parametrize(
    "text",
    [
        "np.tril(np.outer(big, big))",
        "np.diag(big)",
        "np.tile(np.repeat(big, 9), 9)",
        "np.pad(np.roll(big, 5), 3, 'reflect')",
        "np.add(big, [1.5] * 1000)",
    ],
)
def test_nothing_large_becomes_a_constant(text):
    graph, _ = traced(Case(text, {"big": np.zeros(1000)}))
    assert (
        max(
            (node.results[0].type.size for node in graph.nodes if isinstance(node.op, ops.Constant)),
            default=0,
        )
        < 9
    )


@pytest.mark.parametrize(
    ("text", "kind", "words"),
    [
        ("np.take(u, ix)", IndexError, "out of bounds for an axis with size 3"),
        ("np.take(u, [3])", IndexError, "out of bounds for an axis with size 3"),
        ("np.take_along_axis(u, ix, 0)", IndexError, "out of bounds"),
        ("np.choose(ix, m)", ValueError, "invalid"),
        ("np.power(ix, ix)", ValueError, "negative integer powers"),
        ("np.add(ix2, 300)", ValueError, "300 out of bounds for uint8"),
        ("np.bincount(labels, minlength=4)", ValueError, "not below 4"),
        ("np.linalg.inv(np.tril(sq, -1))", np.linalg.LinAlgError, "singular"),
        ("np.linalg.cholesky(np.negative(np.inner(m, m)))", np.linalg.LinAlgError, "not positive definite"),
        ("sl.solve(np.divide(sq, 0), m)", ValueError, "infs or NaNs"),
        ("sl.solve_triangular(np.tril(sq, -1), m)", np.linalg.LinAlgError, "singular"),
        ("sl.cholesky(np.negative(np.inner(m, m)))", np.linalg.LinAlgError, "not positive definite"),
        ("np.linalg.det(m)", np.linalg.LinAlgError, "square"),
        ("np.bincount(ix)", ValueError, "negative"),
        ("np.roots(v)", Exception, "depends on the data"),
        ("np.linalg.eig(sq)", Exception, "eigh"),
        ("np.histogram(v, 'auto')", Exception, "fix: give a count"),
        ("np.repeat(row, ix)", ValueError, "must not be negative"),
        ("np.tile(row, k)", Exception, "`reps` decides the shape"),
        ("np.sum(m, axis=k)", Exception, "`axis` decides the shape"),
        ("np.sum(m, axis=2)", Exception, "axis 2 is out of bounds"),
        ("np.sum(m, 0, None, row)", Exception, "cannot write to `out`"),
        ("np.sum(m, colour=1)", Exception, "unexpected keyword argument 'colour'"),
        ("np.quantile(v, 0.5, method='weibull')", Exception, "fix: use method='linear'"),
        ("np.sort(np.multiply(v, 1j))", Exception, "complex"),
        ("np.add(m, u)", Exception, "cannot be broadcast"),
        ("np.astype(v, object)", Exception, "arrays of"),
    ],
)
def test_errors_say_where_and_what(text, kind, words):
    with pytest.raises(kind, match=f"(?s)^user.py:7: .*{words}") as caught:
        run_directly(case(text, "float32"))
    assert isinstance(caught.value, tw.TensorweldError)
