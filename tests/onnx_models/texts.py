"""Models that are written in ONNX's text syntax."""

import numpy as np
import onnx.parser
import pytest
from onnx_models.node_cases import load_model

import tensorweld as tw


def needs_opset(opset):
    return pytest.mark.skipif(
        onnx.defs.onnx_opset_version() < opset, reason=f"this onnx has no opset {opset}"
    )


def needs_onnx(major, minor):
    """For ONNX's own tests, evaluator and helpers, which its releases correct and extend."""
    is_older = tuple(map(int, onnx.__version__.split(".")[:2])) < (major, minor)
    return pytest.mark.skipif(is_older, reason=f"it is written for onnx {major}.{minor}")


def model(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> {text}')


def compiled(text, backend="cpu", opset=21, **options):
    return tw.compile(load_model(model(text, opset)), backend, threads=1, **options)


def floats(*values):
    return np.array(values, np.float32)


def integers(*values):
    return np.array(values, np.int64)


def lists(results):
    return [x.tolist() for x in results]
