"""Results take the memory of donated arguments, when that is safe."""

import numpy as np
import pytest

import tensorweld as tw

T = "tensor<1000xf32>"
PROGRAM = f"""
func.func @main(%x: {T}, %y: {T}) -> ({T}, {T}) {{
  %back = stablehlo.reverse %x, dims = [0] : {T}
  %sum = stablehlo.add %back, %y : {T}
  return %sum, %x : {T}, {T}
}}"""


def arguments():
    return np.arange(1000, dtype=np.float32), np.arange(1000, dtype=np.float32) * 3


@pytest.mark.parametrize("options", [{}, {"memory_limit": 8192}, {"autotune": 0.01}])
@pytest.mark.parametrize("donate", [(0,), (1,), (0, 1)])
def test_results_are_written_over_donated_arguments(donate, options):
    given, (x, y) = arguments(), arguments()
    results = tw.compile(tw.parse(PROGRAM), donate=donate, **options)(*given)
    np.testing.assert_array_equal(results, [x[::-1] + y, x])
    assert all(result is given[position] for result, position in zip(results, donate, strict=False))
    assert all(np.array_equal(given[kept], (x, y)[kept]) for kept in {0, 1} - {*donate})


def test_an_argument_that_overlaps_another_is_not_written():
    both = np.arange(1500, dtype=np.float32)
    total, _ = tw.compile(tw.parse(PROGRAM), donate=[0])(both[:1000], both[500:])
    np.testing.assert_array_equal(both, np.arange(1500))
    np.testing.assert_array_equal(total, both[999::-1] + both[500:])


def test_a_read_only_argument_is_not_written():
    x, y = arguments()
    x.flags.writeable = False
    total, _ = tw.compile(tw.parse(PROGRAM), donate=[0])(x, y)
    np.testing.assert_array_equal([x, total], [np.arange(1000), x[::-1] + y])


def test_explaining_leaves_the_arguments_alone():
    given = arguments()
    tw.compile(tw.parse(PROGRAM), donate=[0, 1]).explain(*given)
    np.testing.assert_array_equal(given, arguments())
