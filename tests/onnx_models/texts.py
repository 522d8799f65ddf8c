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
