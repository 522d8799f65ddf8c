"""Where XLA departs from the specification, JAX functions get XLA's answer and StableHLO text does not."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tensorweld as tw
from tensorweld.jax import jit

NAN, INF = np.nan, np.inf
X = np.float32([NAN, -INF, -0.0, 2, 200])
MASK = np.array([False, False, True, True, False])
RAMP = np.arange(5, dtype=np.float32)


def add_windows(x, starts):
    numbers = lax.ScatterDimensionNumbers((1,), (), (0,))
    return lax.scatter_add(x, starts[:, None], jnp.ones((len(starts), 3)), numbers)


def add_blocks(x, starts):
    """Of the two axes, only the second has a window that can be partly outside."""
    numbers = lax.ScatterDimensionNumbers((1,), (0,), (0, 1))
    return lax.scatter_add(x, starts, jnp.ones((len(starts), 2)), numbers)


def pool(function, initial, **options):
    return lambda x: lax.reduce_window(x, np.float32(initial), function, (2,), (1,), [(2, 1)], **options)


# A function, its arguments, and the specification's answer.
CASES = {
    "scatter": (add_windows, (RAMP * 0, np.int32([3, -2, 1, 2**31 - 1, -(2**31)])), [1, 1, 1, 2, 1]),
    "scatter, unsigned": (add_windows, (RAMP * 0, np.uint8([4, 0, 255])), [1, 1, 1, 0, 1]),
    "scatter, two axes": (
        add_blocks,
        (np.zeros((2, 3), np.float32), np.int32([[0, 2], [1, 1], [1, -1], [2, 0]])),
        [[0, 0, 1], [1, 1, 1]],
    ),
    "padded window": (pool(lax.add, 10), (RAMP,), [30, 20, 11, 13, 15, 17, 24]),
    "padded window, any body": (pool(lambda a, b: a + b + 1, 0), (RAMP[:2],), [2, 2, 3, 3]),
    "dilated window": (pool(lax.mul, 2, base_dilation=(2,)), (RAMP[2:4],), [8, 8, 8, 12, 12]),
    "mask": (lambda x, mask: x * mask, (X, MASK), [NAN, NAN, -0.0, 2, 0]),
    "one hot": (lambda x, at: (jax.nn.one_hot(at, 5) * x).sum(), (X, np.int32(3)), NAN),
    "masked gradient": (
        jax.grad(lambda x, mask: (jnp.sqrt(x) * mask).sum()),
        (np.float32([0, 4]), np.array([False, True])),
        [NAN, 0.25],
    ),
    "added zero": (lambda x: 1 / (x[2] + 0), (X,), INF),
    "never negative": (lambda x: jnp.abs(x) >= 0, (X,), [False, True, True, True, True]),
}
CASES_ON_PJRT = list(CASES)
CASES["no mantissa"] = (lambda x: lax.reduce_precision(x[:1], 8, 0), (X,), [INF])


def by_xla(function, *arguments):
    return np.asarray(jax.jit(function)(*arguments))


@pytest.mark.parametrize("name", CASES)
def test_a_function_gets_xlas_answer_and_its_text_the_specifications(name):
    function, arguments, specified = CASES[name]
    wanted = by_xla(function, *arguments)
    assert not np.array_equal(wanted, specified, equal_nan=True)
    np.testing.assert_array_equal(jit(function)(*arguments), wanted)
    printed = tw.parse(str(jit(function).lower(*arguments)))
    np.testing.assert_array_equal(tw.compile(printed, "reference")(*arguments)[0], wanted)
    text = tw.parse(jax.jit(function).lower(*arguments).as_text())
    for backend in ["reference", "pjrt"][: 1 + (name in CASES_ON_PJRT)]:
        np.testing.assert_array_equal(tw.compile(text, backend)(*arguments)[0], specified)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: jnp.log(jnp.exp(x)),
        lambda x, mask: jnp.exp(x) * jnp.exp(-x),
        lambda x, mask: jnp.exp(x) / jnp.exp(x + 1),
        lambda x, mask: jnp.sqrt((x * 1e30) ** 2),
        lambda x, mask: jnp.log(lax.optimization_barrier(jnp.exp(x))),
        lambda x, mask: x @ mask.astype(x.dtype),
        lambda x, mask: x * mask[0],
        lambda x, mask: x * mask.astype(x.dtype)[::-1],
        lambda x, mask: x * (jnp.asarray(RAMP) > 2),
        lambda x, mask: (x.astype(jnp.bfloat16) * mask).astype(x.dtype),
    ],
)
def test_rules_apply_only_where_this_xla_applies_them(function):
    np.testing.assert_allclose(jit(function, backend="reference")(X, MASK), by_xla(function, X, MASK), 1e-6)


def test_rules_leave_our_own_formulas_alone():
    assert not np.signbit(jit(lax.lgamma, backend="reference")(1.0))  # It adds 0 to be rid of a -0.


def test_an_open_artifact_keeps_xlas_answer_and_its_platform_wherever_it_goes(tmp_path):
    def function(x, starts):
        return add_windows(x, starts) + lax.platform_dependent(cpu=lambda: 10.0, default=lambda: 20.0)

    shape = jax.export.symbolic_shape("n", constraints=["n >= 3"])
    arguments = RAMP, np.int32([3, 0])
    export = jax.export.export(jax.jit(function), platforms=("cuda", "cpu"))
    (tmp_path / "f.bin").write_bytes(export(jax.ShapeDtypeStruct(shape, "f4"), arguments[1]).serialize())
    program = tw.load(tmp_path / "f.bin")
    program.save(tmp_path / "f.tw")
    for each in (
        program,
        tw.load(tmp_path / "f.tw"),
        tw.parse(str(program)),
        pickle.loads(pickle.dumps(program)),
    ):
        assert tw.compile(each, "reference")(*arguments)[0].tolist() == [11, 12, 13, 13, 14]
