"""Random bits against XLA's, and the distributions by their statistics."""

import ml_dtypes
import numpy as np
import pytest
import scipy.stats
from library.running import build, jax_with_64_bits, run

from tensorweld.errors import ShapeError
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.random import rng, rng_bit_generator
from tensorweld.passes.seeds import seed_as_parameter, share_seed
from tensorweld.reference.evaluate import evaluate

STATE = np.array([0x0123456789ABCDEF, 2**64 - 2, 77], np.uint64)  # The counter is about to carry.
OUTPUTS = [(DType.U32, shape) for shape in [(), (7,), (3, 4, 2), (3, 5, 5), (2, 0)]]
OUTPUTS += [(DType.U64, ()), (DType.U64, (3, 3)), (DType.U16, (5, 2)), (DType.U8, (9,))]


def by_xla(algorithm, state, type):
    words, bits = f"tensor<{state.size}xui64>", f"tensor<{'x'.join(map(str, (*type.shape, type.dtype)))}>"
    text = f"""func.func @main(%state: {words}) -> ({words}, {bits}) {{
      %next, %bits = stablehlo.rng_bit_generator %state, algorithm = {algorithm} : ({words}) -> ({words}, {bits})
      return %next, %bits : {words}, {bits}
    }}"""
    with jax_with_64_bits():
        from jax import device_put
        from jax.extend.backend import get_backend, get_compile_options

        client = get_backend("cpu")
        program = client.compile_and_load(text, client.devices()[:1], get_compile_options(1, 1))
        return [np.asarray(result) for result in program.execute([device_put(state, client.devices()[0])])]


def generate(algorithm, state, type):
    return run(lambda b, state: rng_bit_generator(b, algorithm, state, type), state)


@pytest.mark.parametrize(
    ("algorithm", "words"), [("THREE_FRY", 2), ("PHILOX", 2), ("PHILOX", 3), ("DEFAULT", 2)]
)
def test_bits_and_state_agree_with_xla(algorithm, words):
    state = STATE[:words]
    for dtype, shape in OUTPUTS:
        actual = generate(algorithm, state, TensorType(dtype, shape))
        for got, want in zip(actual, by_xla(algorithm, state, TensorType(dtype, shape)), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize(
    ("algorithm", "state", "expected"),
    [
        ("THREE_FRY", [0, 0], [0x6B200159, 0x99BA4EFE]),
        ("PHILOX", [0, 0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ],
)
def test_published_answers(algorithm, state, expected):
    _, bits = generate(algorithm, np.array(state, np.uint64), TensorType(DType.U32, (len(expected),)))
    assert bits.tolist() == expected


def test_a_bad_state_is_refused():
    with pytest.raises(ShapeError, match=r"THREE_FRY must be ui64\[2\], not ui64\[3\]"):
        build(lambda b, state: rng_bit_generator(b, "THREE_FRY", state, TensorType(DType.U32)), STATE)


def seeded(function, *arrays):
    return evaluate(seed_as_parameter(share_seed(build(function, *arrays))), [*arrays, np.uint64(0)])


def draw(distribution, first, second, dtype):
    arrays = np.array(first, dtype), np.array(second, dtype)
    return seeded(lambda b, x, y: rng(b, distribution, x, y, (50, 100)), *arrays)[0]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_float_distributions(dtype):
    uniform, normal = (draw(name, -1, 3, dtype).astype(float).ravel() for name in ("UNIFORM", "NORMAL"))
    assert -1 <= uniform.min() < uniform.max() < 3
    assert scipy.stats.kstest(uniform, scipy.stats.uniform(-1, 4).cdf).statistic < 0.03
    assert scipy.stats.kstest(normal, scipy.stats.norm(-1, 3).cdf).statistic < 0.03


def test_uniform_integers_cover_a_range_wider_than_their_type_can_count():
    assert set(draw("UNIFORM", -100, 100, np.int8).ravel().tolist()) == set(range(-100, 100))


def test_two_ops_draw_different_numbers():
    first, second = seeded(
        lambda b, x, y: [rng(b, "UNIFORM", x, y, (1000,)) for _ in range(2)], np.array(0.0), np.array(1.0)
    )
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
