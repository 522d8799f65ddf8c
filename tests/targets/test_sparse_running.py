"""Products with sparse weights give the right results on each target, under an emulator or Node."""

import functools

import numpy as np
import pytest
from kernel_code.test_sparse_products import PROGRAMS, Layers
from targets.batch import failures, graph_job
from targets.toolchains import TOOLCHAINS

from tensorweld.backends.cpu.lowering import sparse
from tensorweld.reference.evaluate import evaluate


def assert_equal(expected, results):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("name", ["aarch64", "wasm32", "cortex-m4"])
def test_sparse_products_are_right(name, tmp_path, monkeypatch):
    toolchain, jobs = TOOLCHAINS[name], []
    toolchain.require()
    monkeypatch.setattr(sparse, "_WORTHWHILE", 1e9)
    for title, build in PROGRAMS.items():
        p = Layers()
        graph = p.graph(*build(p))
        judge = functools.partial(assert_equal, evaluate(graph, p.inputs))
        jobs.append(graph_job(title, graph, p.inputs, toolchain.target, judge))
    assert failures(jobs, toolchain, tmp_path, toolchain.target) == {}
