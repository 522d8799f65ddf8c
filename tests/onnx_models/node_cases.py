"""ONNX's own node tests, and a script that runs some of them.

    python tests/onnx_models/node_cases.py [--backend reference] [--keep FOLDER] [PATTERN ...]

A pattern is a regular expression, searched for in each name. `onnx` builds its cases afresh in each process,
which is slow, so `--keep` (or ONNX_CASES) names a folder that holds them between runs.
"""

import argparse
import os
import re
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tensorweld as tw


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    inputs: list
    outputs: list
    rtol: float
    atol: float


def _is_plain(value):
    return value.type.HasField("tensor_type") and value.type.tensor_type.elem_type != onnx.TensorProto.STRING


def _in_scope(model):
    """Leaves out strings, sequences and optionals as inputs or outputs, and the training ops."""
    graph = model.graph
    is_training = any("training" in node.domain for node in graph.node)
    return not is_training and all(map(_is_plain, [*graph.input, *graph.output]))


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def build_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    cases = [
        Case(x.name, x.model, *([*map(_array, side)] for side in x.data_sets[0]), x.rtol, x.atol)
        for x in tests
        if _in_scope(x.model)
    ]
    return sorted(cases, key=lambda case: case.name)


def _save(case, folder):
    """As a model whose training information holds the data."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    data = model.training_info.add()
    data.initialization.initializer.extend(map(numpy_helper.from_array, case.inputs))
    data.algorithm.initializer.extend(map(numpy_helper.from_array, case.outputs))
    data.algorithm.doc_string = f"{case.rtol} {case.atol}"
    (folder / f"{case.name}.onnx").write_bytes(model.SerializeToString())


def _restore(path):
    model = onnx.load(path)
    data = model.training_info.pop()
    sides = ([*map(_array, side.initializer)] for side in (data.initialization, data.algorithm))
    return Case(path.stem, model, *sides, *map(float, data.algorithm.doc_string.split()))


def load_cases(pattern="", folder=None):
    folder = folder or os.environ.get("ONNX_CASES")
    if not folder:
        return [case for case in build_cases() if re.search(pattern, case.name)]
    folder = Path(folder)
    if not any(folder.glob("test_*.onnx")):
        folder.mkdir(parents=True, exist_ok=True)
        for case in build_cases():
            _save(case, folder)
    return [_restore(path) for path in sorted(folder.glob("test_*.onnx")) if re.search(pattern, path.stem)]


def load_model(model):
    """A model in memory as a Program."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model.SerializeToString())
        return tw.load(path)


def runtime_results(model, feeds):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    runtime.set_default_logger_severity(4)
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(
        None, feeds
    )


def check(case, backend="cpu"):
    """Raises AssertionError for a wrong answer, and TensorweldError for a refusal."""
    results = tw.compile(load_model(case.model), backend, threads=1)(*case.inputs)
    assert len(results) == len(case.outputs)
    for got, want in zip(results, case.outputs, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (
            f"{got.dtype}{got.shape}, not {want.dtype}{want.shape}"
        )
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            # ONNX's own runner allows bfloat16 this much.
            rtol = max(case.rtol, 2**-6) if want.dtype.name == "bfloat16" else case.rtol
            wide = complex if want.dtype.kind == "c" else float
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol, case.atol)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("-v", "--verbose", action="store_true", help="show whole messages and tracebacks")
    options = parser.parse_args()
    counts = Counter()
    for case in load_cases("|".join(options.patterns), options.keep):
        try:
            check(case, options.backend)
            counts["passed"] += 1
        except Exception as error:
            is_refusal = isinstance(error, tw.TensorweldError)
            verdict = "refused" if is_refusal else "WRONG" if isinstance(error, AssertionError) else "CRASHED"
            counts[verdict] += 1
            brief = " ".join((error.problem if is_refusal else str(error)).split())[:200]
            print(verdict, case.name, traceback.format_exc() if options.verbose else brief, flush=True)
    print(dict(counts))
    return int(bool(counts["WRONG"] or counts["CRASHED"]))


if __name__ == "__main__":
    sys.exit(main())
