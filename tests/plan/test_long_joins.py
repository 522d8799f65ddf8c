"""Concatenations of many pieces give NumPy's values, and no function of their code grows with the count."""

import re

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.backends.cpu.compiler import generate
from tensorweld.target import host_target

COUNT = 70
JOINS = {
    "rows": ((37,), lambda x: np.stack([x * k for k in range(COUNT)]).sum(1)),
    "columns": ((37,), lambda x: np.stack([x * k for k in range(COUNT)], -1)),
    "middle axis": ((5, 9), lambda x: -np.stack([x + k for k in range(COUNT)], 1)),
    "uneven": ((50,), lambda x: np.concatenate([x[: 1 + 7 * k % 50] + k for k in range(COUNT)]) * 2),
    "transposed": ((20, 20), lambda x: np.hstack([x.T[:, : 1 + k % 19] + k for k in range(COUNT)])),
    "staged in tiles": ((20_000,), lambda x: np.stack([x[k : k + 19_000] for k in range(COUNT)]).max(0)),
    "tiled along the join": ((5000,), lambda x: np.concatenate([x[k:] + k for k in range(COUNT)])),
}


@pytest.mark.parametrize("name", JOINS)
def test_the_values_are_numpy_s(name: str) -> None:
    shape, join = JOINS[name]
    x = np.random.default_rng(0).integers(-99, 99, shape).astype(np.float32)
    np.testing.assert_array_equal(tw.jit(join, threads=2)(x), join(x), strict=True)


@pytest.mark.parametrize("size", [3, 500], ids=["serial", "parallel"])
def test_a_kernel_may_take_hundreds_of_tensors(size: int) -> None:
    arrays = list(np.arange(300 * size).reshape(300, size))
    np.testing.assert_array_equal(tw.jit(lambda xs: np.stack(xs), threads=2)(arrays), arrays)


def test_more_pieces_make_more_functions_and_not_longer_ones_or_more_kernels() -> None:
    def measured(count: int) -> tuple[int, int]:
        program = tw.jit(lambda x: np.stack([x * k for k in range(count)]).sum(1)).lower(np.ones(100))
        made = generate(program._source.graph(), host_target())
        functions = re.findall(r"^define .*?^}$", made.llvm, re.M | re.S)
        return max(text.count("fmul") for text in functions), len(made.plan.fusions())

    assert measured(400) == measured(80)
