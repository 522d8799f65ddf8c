"""The math functions are within 3 ULP everywhere, and a lane's result depends only on its arguments."""

from itertools import product

import mpmath
import numpy as np
import pytest
from kernel_code.lanewise import RUNNABLE, TARGETS, Lanewise, differences, function_loop
from kernel_code.math_sweeps import TRUTH, special_values, sweep, true_values, ulp_errors

from tensorweld.ir import ops
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType
from tensorweld.runtime.symbols import undefined_symbols
from tensorweld.target import Target

each_dtype = pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
each_function = pytest.mark.parametrize("fn", TRUTH, ids=repr)
each_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)
BOUNDED = Fn.TANH, Fn.ERF, Fn.LOGISTIC, Fn.SIN, Fn.COS


@each_dtype
@each_function
def test_within_three_ulp(fn: Fn, dtype: DType) -> None:
    arguments = sweep(fn, dtype, 20_000)
    truth = true_values(fn, arguments)
    for name, target in RUNNABLE.items():
        (found,) = function_loop(fn, dtype, target)(*arguments)
        errors = ulp_errors(found, truth)
        worst = errors.argmax()
        assert errors[worst] <= 3, f"{name}: {[x[worst] for x in arguments]} gives {found[worst]}"
        assert fn not in BOUNDED or not (np.abs(found) > 1).any()


@each_dtype
@each_function
def test_a_lane_depends_on_no_other(fn: Fn, dtype: DType) -> None:
    """Shuffling puts arguments for the slow paths next to ordinary ones."""
    arguments = sweep(fn, dtype, 500)
    order = np.random.default_rng(0).permutation(len(arguments[0]))
    arguments = [x[order] for x in arguments]
    for name, target in RUNNABLE.items():
        (alone,) = function_loop(fn, dtype, target, 1)(*arguments)
        for lanes in 3, 2 * target.lanes(dtype):
            (together,) = function_loop(fn, dtype, target, lanes)(*arguments)
            assert not len(differences(together, alone)), f"{lanes} lanes of {name}"


@each_dtype
@pytest.mark.parametrize("name", sorted(TARGETS.keys() - RUNNABLE.keys()))
def test_other_targets_call_no_library(name: str, dtype: DType) -> None:
    """On a target that runs here, loading the code checks this."""
    calls = [(ops.Apply(fn), range(fn.arity)) for fn in TRUTH]
    for lanes in 1, TARGETS[name].lanes(dtype):
        assert not undefined_symbols(Lanewise(calls, [dtype] * 2, TARGETS[name], lanes).object_code())


@each_dtype
@each_target
def test_results_that_users_expect_exactly(target: Target, dtype: DType) -> None:
    whole = np.arange(1, 200)
    powers = [(x, y, float(x**y)) for x, y in product(range(-20, 21), range(54)) if abs(x**y) < 2**24]
    for fn, *arguments, wanted in [
        (Fn.EXP, [0, -1e9], [1, 0]),
        (Fn.EXPM1, [-50, -np.inf], [-1, -1]),
        (Fn.COS, [0], [1]),
        (Fn.TANH, [20, -np.inf], [1, -1]),
        (Fn.ERF, [6, -np.inf], [1, -1]),
        (Fn.LOGISTIC, [0, 40, np.inf], [0.5, 1, 1]),
        (Fn.RSQRT, [0.25, 1, 4], [2, 1, 0.5]),
        (Fn.CBRT, whole**3, whole),
        (Fn.POWER, *zip(*powers, strict=True)),
        (Fn.ATAN2, [0, 1, -1], [-1, 0, 0], [np.pi, np.pi / 2, -np.pi / 2]),
    ]:
        (found,) = function_loop(fn, dtype, target)(*(np.array(x, dtype.numpy) for x in arguments))
        np.testing.assert_array_equal(found, np.array(wanted, dtype.numpy), err_msg=fn.spelling)


@each_dtype
@each_target
def test_constant_exponents(target: Target, dtype: DType) -> None:
    x = np.concatenate([special_values(dtype), *sweep(Fn.CBRT, dtype, 1000)])
    exponents = [np.array(y, dtype.numpy) for y in (1, 2, 3, -1, 0.5, 2.5)]
    loop = Lanewise([(ops.Apply(Fn.POWER), [0, y]) for y in exponents], [dtype], target, 4)
    for y, found in zip(exponents, loop(x), strict=True):
        assert ulp_errors(found, true_values(Fn.POWER, [x, np.full_like(x, y)])).max() <= 3, y


@pytest.mark.parametrize("fn", [Fn.ERF, Fn.TAN], ids=repr)
def test_the_true_values_agree_with_mpmath(fn: Fn) -> None:
    exact = getattr(mpmath, fn.spelling)
    (x,) = sweep(fn, DType.F64, 20)
    x = x[np.isfinite(x) & (x != 0)]
    with mpmath.workprec(100):
        for argument, truth in zip(x, true_values(fn, [x]), strict=True):
            numerator, denominator = truth.as_integer_ratio()
            assert abs(mpmath.mpf(numerator) / denominator / exact(argument) - 1) < 2**-57
