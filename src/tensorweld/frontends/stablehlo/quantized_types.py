"""Reads `!quant.uniform` element types."""

import re

import numpy as np

from tensorweld.errors import ParseError
from tensorweld.frontends.stablehlo.syntax import DTYPES, OpenShape, Quantization, Tensor

_INTEGER = r"-?[0-9]{1,20}"
_TYPE = re.compile(
    rf"!quant\.uniform<(?P<storage>\w+)(?:<(?P<low>{_INTEGER}):(?P<high>{_INTEGER})>)?:(?P<expressed>\w+)"
    rf"(?::(?P<axis>{_INTEGER}))?,(?P<parameters>\{{[^{{}}]*\}}|[^{{}},]*)>"
)
_PARAMETER = re.compile(rf"(-?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?)(?::({_INTEGER}))?")


def quantized_tensor(element: str, shape: OpenShape) -> Tensor | None:
    """`element` has no spaces. None if it is some other type, or a form that is not supported."""
    match = _TYPE.fullmatch(element)
    if match is None:
        return None
    storage = DTYPES.get(re.sub(r"^u(?=[0-9])", "ui", match["storage"]))
    expressed = DTYPES.get(match["expressed"])
    entries = [_PARAMETER.fullmatch(entry) for entry in match["parameters"].strip("{}").split(",")]
    if not (storage and storage.is_integer and storage.bits <= 32 and expressed and all(entries)):
        return None
    if not expressed.is_float or expressed.bits < 16:
        return None
    quantization = Quantization(
        expressed,
        tuple(float(entry[1]) for entry in entries if entry),
        tuple(int(entry[2] or 0) for entry in entries if entry),
        None if match["axis"] is None else int(match["axis"]),
        (int(match["low"]), int(match["high"])) if match["low"] else storage.limits,
    )
    if problem := _problem(quantization, storage.limits, shape):
        raise ParseError(f"this quantized type {problem}")
    return Tensor(storage, shape, quantization)


def _problem(type: Quantization, room: tuple[int, int], shape: OpenShape) -> str:
    low, high = type.limits
    if not room[0] <= low < high <= room[1]:
        return f"has the range {low}:{high}, which is empty or beyond its storage type"
    if not all(low <= zero <= high for zero in type.zeros):
        return f"has a zero point outside its range {low}:{high}"
    with np.errstate(over="ignore"):
        scales = np.array(type.scales).astype(type.expressed.numpy)
    if not np.all((scales > 0) & np.isfinite(scales)):
        return f"needs scales that are positive and finite in {type.expressed}"
    if type.axis is not None and not 0 <= type.axis < len(shape):
        return f"names dimension {type.axis} of a tensor of rank {len(shape)}"
    wanted = 1 if type.axis is None else shape[type.axis]
    return "" if wanted in (None, len(scales)) else f"has {len(scales)} scales, but needs {wanted}"
