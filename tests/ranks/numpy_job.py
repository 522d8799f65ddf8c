"""Checks the NumPy collectives on four ranks. Each rank can compute what every other holds."""

import functools
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensorweld as tw

RANK, RANKS, FOLDER = tw.rank(), tw.ranks(), Path(sys.argv[1])
assert RANKS == 4


def everyones(shape, dtype=np.float32):
    return [(np.random.default_rng(k).standard_normal(shape) * 9).astype(dtype) for k in range(RANKS)]


def check_sums_are_in_the_order_of_the_ranks():
    for shape, dtype in (
        ((), "f8"),
        ((7, 3), "f4"),
        ((10007,), "f4"),
        ((0, 2), "i4"),
        ((5,), "c8"),
        ((9,), "?"),
    ):
        xs = everyones(shape, dtype)
        assert_array_equal(tw.all_reduce(xs[RANK]), functools.reduce(np.add, xs), strict=True)
    xs = everyones(6, ml_dtypes.bfloat16)
    assert_array_equal(tw.all_reduce(xs[RANK], "max"), functools.reduce(np.maximum, xs))


def check_each_collective():
    xs, pair = everyones((4, 8), np.int32), [[2, 0], [1, 3]]

    @tw.jit
    def each(x):
        return (
            tw.all_gather(x, axis=-1, groups=pair),
            tw.reduce_scatter(x, "min", axis=1),
            tw.all_to_all(x, split_axis=1, concat_axis=0),
            tw.collective_permute(x, [(0, 1), (1, 2), (3, 3)]),
            tw.collective_broadcast(x, 1, groups=[[0, 1, 2]]),
            tw.all_reduce(x, "prod", groups=[[0, 1, 3], [2]]),
            x[tw.rank()],
        )

    expected = (
        np.concatenate([xs[k] for k in pair[RANK % 2]], axis=1),
        np.split(np.min(xs, axis=0), 4, axis=1)[RANK],
        np.concatenate([np.split(x, 4, axis=1)[RANK] for x in xs]),
        [0 * xs[0], xs[0], xs[1], xs[3]][RANK],
        xs[1] * (RANK < 3),
        xs[2] if RANK == 2 else xs[0] * xs[1] * xs[3],
        xs[RANK][RANK],
    )
    for got, want in zip(each(xs[RANK]), expected, strict=True):
        assert_array_equal(got, want, strict=True)


def check_loops_and_branches():
    ring = [(k, (k + 1) % RANKS) for k in range(RANKS)]

    def circulate(x, flag):
        x = tw.fori_loop(0, 21, lambda i, y: tw.collective_permute(y, ring) + 1, x)
        x = tw.while_loop(lambda y: tw.all_reduce(y.max(), "max") < 1000, lambda y: y * 2, x)
        return tw.cond(flag, tw.all_reduce, lambda y: -y, x)

    xs = [np.full(5000, k, np.int32) for k in range(RANKS)]
    for function in tw.jit(circulate), tw.jit(circulate, memory_limit=1 << 20):
        assert_array_equal(function(xs[RANK], np.False_), -64 * (xs[RANK - 1] + 21))
        assert_array_equal(function(xs[RANK], np.True_), 64 * (sum(xs) + 84))


def check_a_condition_that_communicates():
    text = """func.func @main(%x: tensor<i32>) -> tensor<i32> {
      %r = stablehlo.while(%y = %x) : tensor<i32> cond {
        %all = "stablehlo.all_reduce"(%y) ({ ^bb0(%a: tensor<i32>, %b: tensor<i32>):
          %c = stablehlo.add %a, %b : tensor<i32>
          stablehlo.return %c : tensor<i32>
        }) {replica_groups = dense<[[0, 1, 2, 3]]> : tensor<1x4xi64>} : (tensor<i32>) -> tensor<i32>
        %most = stablehlo.constant dense<100> : tensor<i32>
        %less = stablehlo.compare LT, %all, %most : (tensor<i32>, tensor<i32>) -> tensor<i1>
        stablehlo.return %less : tensor<i1>
      } do {
        %z = stablehlo.add %y, %y : tensor<i32>
        stablehlo.return %z : tensor<i32>
      }
      return %r : tensor<i32>
    }"""
    tw.parse(text).save(FOLDER / f"{RANK}.tw")
    assert tw.compile(tw.load(FOLDER / f"{RANK}.tw"))(RANK)[0] == 32 * RANK


def check_small_all_reduces_are_combined():
    xs, folder = [everyones((k + 1, 3), np.int32) for k in range(10)], FOLDER / f"dump{RANK}"
    sums = tw.jit(lambda xs: [tw.all_reduce(x) for x in xs], dump=folder)([x[RANK] for x in xs])
    for got, x in zip(sums, xs, strict=True):
        assert_array_equal(got, sum(x))
    assert next(folder.glob("*buffers.txt")).read_text().count("exchange") == 2  # The first joins the call.


def check_a_bad_index_on_one_rank_leaves_the_job_running():
    pick = tw.jit(lambda x, at: tw.all_reduce(x[at]))
    if RANK == 1:
        with pytest.raises(IndexError):
            pick(np.ones(3), np.int64(7))
    else:
        pick(np.ones(3), np.int64(0))
    assert pick(np.ones(3), np.int64(0)) == 4


def check_what_cannot_communicate_says_so():
    x, total = np.ones(3), lambda x: tw.all_reduce(x)
    refused = [tw.jit(total, backend="reference"), tw.jit(total, autotune=True), tw.jit(total).explain]
    for function in *refused, lambda x: tw.build(tw.jit(total).lower(x), FOLDER / f"built{RANK}"):
        with pytest.raises(tw.TensorweldError, match="runs on 4 ranks"):
            function(x)
    with pytest.raises(tw.TensorweldError, match="each rank from 0 to 3 once"):
        tw.all_reduce(x, groups=[[0, 1]])
    with pytest.raises(tw.TensorweldError, match="4 equal parts"):
        tw.reduce_scatter(x)


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
print("checked")
