"""ONNX's own node tests, on the CPU back end."""

import functools
import runpy

import numpy as np
import pytest
from samples import ROOT

import tensorweld as tw
from tensorweld.ir.types import DType

onnx = pytest.importorskip("onnx")

from onnx_models.node_cases import check, load_cases, runtime_results  # noqa: E402
from onnx_models.node_outcomes import AS_RUNTIME, REFUSED, ROUNDED, matching  # noqa: E402
from onnx_models.open_sizes import check_open  # noqa: E402
from onnx_models.texts import needs_onnx  # noqa: E402

pytestmark = needs_onnx(1, 24)
PARTS = 8
cases = functools.cache(load_cases)


def in_floats(case):
    """With its inputs as initializers and its outputs cast, since ONNX Runtime passes no narrow type."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph = model.graph
    graph.initializer.extend(map(onnx.numpy_helper.from_array, case.inputs, [x.name for x in graph.input]))
    del graph.input[:]
    for x in graph.output:
        graph.node.append(onnx.helper.make_node("Cast", [x.name], [f"{x.name} as float"], to=1))
        x.CopyFrom(onnx.helper.make_empty_tensor_value_info(graph.node[-1].output[0]))
    return model


def check_outcome(case):
    if refusal := matching(REFUSED, case.name):
        with pytest.raises(tw.TensorweldError, match=REFUSED[refusal]):
            check(case)
    elif matching(AS_RUNTIME, case.name):
        model = in_floats(case)
        check(case._replace(model=model, inputs=[], outputs=runtime_results(model, {})))
    elif matching(ROUNDED, case.name):
        (expected,) = case.outputs
        rounding = float(DType.of(expected.dtype).finfo.eps) * float(np.abs(expected).max())
        check(case._replace(rtol=0, atol=2 * rounding))
    else:
        check(case)


@pytest.mark.parametrize("part", range(PARTS))
def test_node_cases(part):
    failures = {}
    for case in cases()[part::PARTS]:
        try:
            check_outcome(case)
        except (Exception, pytest.fail.Exception) as error:
            failures[case.name] = str(error)[:300]
    assert failures == {}


def test_node_cases_with_every_dimension_symbolic():
    """open_sizes.py runs them all."""
    for case in cases()[::17]:
        if not matching(REFUSED, case.name) and "_expanded" not in case.name:
            check_open(case.model, case.inputs)


def test_nine_in_ten_pass():
    passing = [case for case in cases() if not matching({**REFUSED, **AS_RUNTIME, **ROUNDED}, case.name)]
    assert len(passing) >= 0.9 * len(cases()) > 1000


def test_the_ops_page_is_current():
    written = (ROOT / "docs" / "onnx-ops.md").read_text()
    if f"onnx {onnx.__version__}" not in written:
        pytest.skip("the page describes another version of onnx")
    page = runpy.run_path(str(ROOT / "tools" / "write_onnx_ops_page.py"))["page"]
    assert written == page([case.name for case in cases()]), "run tools/write_onnx_ops_page.py"
