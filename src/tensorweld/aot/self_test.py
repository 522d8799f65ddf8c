"""Writes the self-test: tables that describe the program, between the two halves of a fixed C file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from tensorweld.aot.interface import Entry, Interface, Port, Status, quoted, support_file
from tensorweld.errors import LimitError, warn
from tensorweld.ir import ops
from tensorweld.ir.graph import Types
from tensorweld.ir.types import Array, DType, Kind, TensorType
from tensorweld.reference.compare import compare
from tensorweld.runtime.os.machine import memory_bytes

_CHOICES = 101
_PICKING_BYTES = 16  # Of temporary memory, for each element.
_REFUSALS = tuple(fault.value for fault in ops.Fault)
_ROOM = 8  # How many times the effect of one rounding must fit within the tolerance.

_TABLES = "/* TABLES */\n"
_MOST_COMPARED = 509  # Values of each output. It is prime, so that they fall in every row and column.
_BYTES_PER_LINE = 26


class _Range(NamedTuple):
    integers: int  # How many there are. They are often indices or masks.
    scale: float  # Of the floats.
    signed: bool


# These are tried in turn, until no check fails and the results are finite and stable.
_RANGES = _Range(8, 1, True), _Range(2, 1 / 16, True), _Range(2, 1 / 4, False), _Range(1, 1 / 4, False)


@dataclass(frozen=True, slots=True)
class Sample:
    types: Types  # Of the inputs.
    values: Sequence[Array]  # For each input, its elements or what they are picked from.
    is_picked: bool
    results: Sequence[Array] | None  # None if a check fails.


def self_test(interface: Interface, samples: Sequence[Sequence[Sample]], tolerance: float) -> str:
    name = interface.name
    blobs: dict[bytes, str] = {}
    pairs = list(
        enumerate((entry, x) for entry, own in zip(interface.entries, samples, strict=True) for x in own)
    )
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
        *(_sized_runs(index, entry, sample) for index, (entry, sample) in pairs if entry.sizes is not None),
        "static const program programs[] = {",
        *(_program(index, entry, sample) for index, (entry, sample) in pairs),
        "};",
    ]
    return support_file("self_test.c").replace(_TABLES, "\n".join(lines) + "\n")


def _program(index: int, entry: Entry, sample: Sample) -> str:
    title, run = entry.prefix, entry.run
    if entry.sizes is not None:
        given = (size for size, x in zip(_sizes(entry, sample), entry.sizes, strict=True) if x.is_input)
        title, run = f"{title} at {', '.join(map(str, given))}".removesuffix(" at "), f"run{index}"
    counts = f"{len(entry.inputs)}, {len(entry.outputs)}, {sample.is_picked:d}, {sample.results is None:d}"
    functions = f"{run}, {run}_parallel, scratch_bytes{index}"
    return f'    {{"{title}", {functions}, tensors{index}, {counts}}},'


def _sizes(entry: Entry, sample: Sample) -> list[int]:
    """The table, as a call leaves it. After a failed check, the outputs' entries are not set."""
    shapes = [*(x.shape for x in sample.types), *(x.shape for x in sample.results or ())]
    return [shapes[x.port][x.axis] if x.port < len(shapes) else -1 for x in entry.sizes or ()]


def _sized_runs(index: int, entry: Entry, sample: Sample) -> str:
    """Functions like those of fixed shapes, which pass the sample's sizes and check those of the outputs."""
    wanted = _sizes(entry, sample)
    given = [size if x.is_input else -1 for size, x in zip(wanted, entry.sizes or (), strict=True)]
    arrays = "const void *const *inputs, void *const *outputs, void *scratch"
    return f"""\
static int run{index}_parallel({arrays},
    int threads, parallel_for share, void *pool) {{
    static const int64_t wanted[] = {{{", ".join(map(str, [*wanted, 0]))}}};
    int64_t sizes[] = {{{", ".join(map(str, [*given, 0]))}}};
    int status = {entry.run}_parallel(inputs, outputs, scratch, sizes, threads, share, pool);
    return status == 0 && memcmp(sizes, wanted, sizeof sizes) != 0 ? {Status.BAD_SIZE} : status;
}}
static int run{index}({arrays}) {{
    return run{index}_parallel(inputs, outputs, scratch, 1, 0, 0);
}}
"""


def _tensors(index: int, entry: Entry, sample: Sample, blobs: dict[bytes, str]) -> str:
    def row(port: Port, length: int, values: Array, rest: str) -> str:
        blob = blobs.setdefault(values.tobytes(), f"values{len(blobs)}")
        return f"    {{{quoted(port.name)}, {length}, {values.itemsize}, {blob}, {values.size}, {rest}}},\n"

    rows = [
        row(x, type.size, values, "0, 0, 0, 0, 0, 0")
        for x, type, values in zip(entry.inputs, sample.types, sample.values, strict=True)
    ]
    for at, port in enumerate(entry.outputs):
        dtype = port.type.dtype.real
        result = (
            np.ravel(sample.results[at]).view(dtype.numpy) if sample.results else np.empty(0, dtype.numpy)
        )
        count = min(result.size, _MOST_COMPARED)
        compared = result[np.arange(count) * (result.size - 1) // max(1, count - 1)]
        rows.append(row(port, result.size, compared, f"{_format(dtype, result)}, {port.length}"))
    size = f"{entry.prefix.upper()}_PARALLEL_SCRATCH_BYTES(threads)"
    rows.append("    {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0} /* C has no empty arrays. */\n")
    return (
        f"static const tensor tensors{index}[] = {{\n{''.join(rows)}}};\n"
        f"static size_t scratch_bytes{index}(int threads) {{ return {size}; }}\n"
    )


def _format(dtype: DType, result: Array) -> str:
    """The fields of an output's `tensor` that say how to compare it."""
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


def make_sample(call: Callable[..., Sequence[Array]], types: Types, tolerance: float) -> Sample:
    """Chooses the inputs, and computes their results with this machine's JIT.

    Each element is picked from a short list by a hash of its index, which C repeats on the device. So the
    test stays small however large the inputs are.
    """
    if sum(x.nbytes + _PICKING_BYTES * x.size for x in types) > memory_bytes():
        raise LimitError("there is not enough memory for the self-test's inputs", fix="pass --no-self-test")

    def run(choices: Sequence[Array]) -> Sample:
        try:
            inputs = map(_picked, choices, types, range(len(choices)))
            return Sample(types, choices, True, call(*inputs))
        except _REFUSALS:
            return Sample(types, choices, True, None)

    tried = []
    for each in _RANGES:
        sample = run([_choices(type.dtype, each) for type in types])
        nudged = run(list(map(_nudged, sample.values)))
        tried.append(((_finite_share(sample), _agree(sample, nudged, tolerance / _ROOM)), sample))
        if tried[-1][0] == (1, True):
            break
    (finite_share, is_stable), best = max(tried, key=lambda pair: pair[0])
    if finite_share <= 0:
        warn("the self-test proves little, since its made-up inputs do not suit the program: give it some")
    elif not is_stable:
        warn("the self-test may fail wrongly, since the program magnifies rounding errors on made-up inputs")
    return best


def _finite_share(sample: Sample) -> float:
    if sample.results is None:
        return -1
    with np.errstate(all="ignore"):
        finite = sum(np.count_nonzero(np.isfinite(x)) for x in sample.results)
    total = sum(x.size for x in sample.results)
    return float(finite / total) if total else 1


def _nudged(choices: Array) -> Array:
    """Changed by about as much as another target's rounding would. Narrow floats are summed in f32."""
    dtype = DType.of(choices.dtype).real
    if dtype not in (DType.F32, DType.F64):
        return choices
    return np.asarray(choices * (1 + dtype.finfo.eps * (-1) ** np.arange(len(choices))), choices.dtype)


def _agree(a: Sample, b: Sample, tolerance: float) -> bool:
    if a.results is None or b.results is None:
        return a.results is b.results
    return all(compare(x, y, tolerance).agrees for x, y in zip(a.results, b.results, strict=True))


def _choices(dtype: DType, within: _Range) -> Array:
    if dtype.kind not in Kind.INEXACT:
        if dtype.bits == 8 and within is _RANGES[0]:  # These are pixels or quantized values, not indices.
            return np.linspace(*dtype.limits, _CHOICES).astype(dtype.numpy)
        return np.arange(min(within.integers, dtype.limits[1] + 1)).astype(dtype.numpy)
    # Rounded, so that they do not depend on this machine's math library.
    values = np.array([round(NormalDist().inv_cdf((at + 0.3) / _CHOICES), 4) for at in range(_CHOICES)])
    values = within.scale * (values if within.signed and dtype is not DType.F8E8M0FNU else np.abs(values))
    return np.asarray(values + 1j * np.roll(values, 37) if dtype.is_complex else values, dtype.numpy)


def _picked(choices: Array, type: TensorType, position: int) -> Array:
    """`pick` in support/self_test.c does the same."""
    hashes = np.arange(type.size, dtype=np.uint32) + np.uint32((position + 1) * 0x9E3779B9 % 2**32)
    for multiplier in 0x85EBCA6B, 0xC2B2AE35:
        hashes = (hashes ^ hashes >> 16) * np.uint32(multiplier)
    picked: Array = choices[(hashes >> 8) % len(choices)]
    return picked.reshape(type.shape)
