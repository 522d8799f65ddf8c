"""Writes the self-test: tables that describe the program, between the two halves of a fixed C file."""

from collections.abc import Sequence

import numpy as np

from tensorweld.aot.interface import Entry, Interface, Port, support_file
from tensorweld.aot.names import quoted
from tensorweld.aot.samples import Sample
from tensorweld.ir.types import Array, DType

_TABLES = "/* TABLES */\n"
_MOST_COMPARED = 509  # Values of each output. It is prime, so that they fall in every row and column.
_BYTES_PER_LINE = 26


def self_test(interface: Interface, samples: Sequence[Sample], tolerance: float) -> str:
    name = interface.name
    blobs: dict[bytes, str] = {}
    pairs = list(enumerate(zip(interface.entries, samples, strict=True)))
    tensors = [_tensors(index, entry, sample, blobs) for index, (entry, sample) in pairs]
    check = f"{interface.checker}({'data, bytes' * interface.has_weights_file})"
    lines = [
        f'#include "{name}.h"',
        "",
        "#ifndef TOLERANCE",
        f"#define TOLERANCE {tolerance:.3g}",
        "#endif",
        *([f'#define WEIGHTS_FILE "{interface.weights_file}"'] if interface.has_weights_file else []),
        f"#define CHECK_WEIGHTS(data, bytes) {check}",
        f"#define MESSAGE {name}_status_message",
        "",
        *(_blob(identifier, data) for data, identifier in blobs.items()),
        *tensors,
        "static const program programs[] = {",
        *(_program(index, entry, sample) for index, (entry, sample) in pairs),
        "};",
    ]
    return support_file("self_test.c").replace(_TABLES, "\n".join(lines) + "\n")


def _program(index: int, entry: Entry, sample: Sample) -> str:
    prefix = entry.prefix
    counts = f"{len(entry.inputs)}, {len(entry.outputs)}, {sample.is_picked:d}, {sample.results is None:d}"
    functions = f"{prefix}_run, {prefix}_run_parallel, scratch_bytes{index}"
    return f'    {{"{prefix}", {functions}, tensors{index}, {counts}}},'


def _tensors(index: int, entry: Entry, sample: Sample, blobs: dict[bytes, str]) -> str:
    def row(port: Port, length: int, values: Array, rest: str) -> str:
        blob = blobs.setdefault(values.tobytes(), f"values{len(blobs)}")
        return f"    {{{quoted(port.name)}, {length}, {values.itemsize}, {blob}, {values.size}, {rest}}},\n"

    rows = [
        row(x, x.type.size, values, "0, 0, 0, 0, 0")
        for x, values in zip(entry.inputs, sample.values, strict=True)
    ]
    for at, port in enumerate(entry.outputs):
        dtype = port.type.dtype.real
        result = (
            np.ravel(sample.results[at]).view(dtype.numpy) if sample.results else np.empty(0, dtype.numpy)
        )
        count = min(result.size, _MOST_COMPARED)
        compared = result[np.arange(count) * (result.size - 1) // max(1, count - 1)]
        rows.append(row(port, port.length, compared, _format(dtype, result)))
    size = f"{entry.prefix.upper()}_PARALLEL_SCRATCH_BYTES(threads)"
    rows.append("    {0, 0, 0, 0, 0, 0, 0, 0, 0, 0} /* C has no empty arrays. */\n")
    return (
        f"static const tensor tensors{index}[] = {{\n{''.join(rows)}}};\n"
        f"static size_t scratch_bytes{index}(int threads) {{ return {size}; }}\n"
    )


def _format(dtype: DType, result: Array) -> str:
    """The last fields of an output's `tensor`."""
    if not dtype.is_float or dtype is DType.F8E8M0FNU:
        return f"0, 0, {(1 << max(dtype.bits, 4)) - 1:#x}u, 0, 0"
    info = dtype.finfo
    with np.errstate(all="ignore"):
        limits = np.array([info.max, np.inf]).astype(dtype.numpy)
        sizes = np.abs(result.astype(float))
        has_infinity = np.isinf(limits[1])
    largest, infinity = map(int, limits.view(f"u{dtype.itemsize}"))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    typical = max(float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0, float(info.tiny))
    return f"{info.nmant}, {info.minexp}, {largest:#x}u, {infinity if has_infinity else 0:#x}u, {typical!r}"


def _blob(identifier: str, data: bytes) -> str:
    data = data or b"\0"
    lines = (
        ",".join(map(str, data[at : at + _BYTES_PER_LINE])) for at in range(0, len(data), _BYTES_PER_LINE)
    )
    return f"static const unsigned char {identifier}[] = {{\n    " + ",\n    ".join(lines) + "\n};"
