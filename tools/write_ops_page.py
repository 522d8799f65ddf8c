"""Writes docs/ops.md from the importer's tables. Run it after adding an op or a type."""

import sys
from collections.abc import Iterable
from pathlib import Path

from tensorweld.formats.stablehlo import collectives
from tensorweld.formats.stablehlo.importer import CUSTOM_CALLS, OPS
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, Kind
from tensorweld.library.special import SPECIAL

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))  # The tests know which of StableHLO's own they leave out.
from frontends import interpret  # noqa: E402

COLUMNS = Kind.BOOL, Kind.SIGNED, Kind.UNSIGNED, Kind.FLOAT, Kind.COMPLEX
REAL = Kind.BITS | Kind.FLOAT
# The kinds that each op takes, by its name without a dialect. An op that is not here takes them all.
KINDS = {
    **{fn.spelling: fn.kinds for fn in Fn},
    **{name: special.kinds for name, special in SPECIAL.items()},
    **dict.fromkeys(("batch_norm_grad", "batch_norm_inference", "batch_norm_training"), Kind.FLOAT),
    **dict.fromkeys(("cholesky", "exp2", "fft", "log2", "triangular_solve"), Kind.INEXACT),
    **dict.fromkeys(("cpu_digamma_ffi", "cpu_lgamma_ffi"), Kind.FLOAT),
    **dict.fromkeys(
        ("Eigh", "LuDecomposition", "ProductOfElementaryHouseholderReflectors", "Qr"), Kind.INEXACT
    ),
    "tridiagonal_solve_perturbed_ffi": Kind.INEXACT,
    **dict.fromkeys(("iota", "dynamic_iota", "cpu_csr_sparse_dense_ffi"), Kind.NUMBER),
    **dict.fromkeys(("rng_bit_generator", "dynamic_rng_bit_generator"), Kind.INTEGER | Kind.FLOAT),
    **dict.fromkeys(("rng", "top_k", "topk", "TopK", "dynamic_top_k"), REAL),
    **dict.fromkeys(("reduce_precision", "uniform_dequantize", "uniform_quantize"), Kind.FLOAT),
}

PAGE = """\
# StableHLO ops and types

<!-- Written by tools/write_ops_page.py. Edit that, and run it. -->

This page lists what a [StableHLO](stablehlo.md) program may contain. A program that uses any other op or type
is refused, with one error that lists every such use.

## Types

| Kind | Element types |
| --- | --- |
{types}

In Python, `bf16` and the types of 8 bits or fewer that NumPy lacks are the dtypes of `ml_dtypes`. An
element takes at least a byte. Scalars and zero-sized tensors are allowed. To pass a tuple, pass its tensors
in order. A token is not passed at all.

### Quantized types

A `!quant.uniform` type may be per-tensor or per-axis, and may have a storage range. Its storage type must be
an integer of 4 to 32 bits, and its expressed type a float of 16 bits or more. A quantized argument or result
is passed as its storage integers.

Any op that takes floats also takes quantized tensors. It dequantizes its operands, computes in floats, and
quantizes the result. There is one exception. If both operands of a `dot_general` or `convolution` are
quantized and express `f32` or `f64`, and its sums are sure to fit in 32 bits, it is computed as an exact
integer product. That can change a quantized result by one, and `exact=True` turns it off. If only the weights
are quantized, they stay narrow in memory.

## Ops

The columns say which kinds of element an op takes.

| Dialect | Ops | {heads} |
| --- | --- |{rules}
{ops}

- An `mhlo` op with the name of a `stablehlo` op is read as that op.
- `fma` rounds only once. On a processor that has no FMA instruction, that takes several instructions, or
  dozens for `f64`.
- `complex` and `fft` take no floats narrower than `f32`.
- The shape operands of the `dynamic_*` ops may come from the arguments' shapes, or
  [from the data](stablehlo.md#sizes-that-the-data-decides).
- The body of a reduction, scatter or sort must be elementwise ops on scalars, except on the reference
  back end.
- A program for several devices runs on that many [MPI ranks](ranks.md) if it has any of these ops:
  {per_device}.

## Where XLA departs from the specification

In a few cases, XLA does not give the answer that StableHLO's specification requires. Which answer you get
depends on where the program came from:

- StableHLO text and bytecode get the specification's answer, even on the `pjrt` back end.
- A program that comes through `tensorweld.jax`, even from `lower`, and a serialized `jax.export`
  artifact get the answer of the installed XLA. They still do after they are printed, saved or pickled.

| Case | The specification | XLA |
| --- | --- | --- |
| A scattered window that is partly outside | Drops the elements that are outside | Drops the whole window |
| The padding and holes of a `reduce_window` | Hold the initial value | Are skipped |
| `x * mask`, for booleans of the shape of `x` | NaN where `x` is not finite | 0 where the mask is off |
| `x + 0.0` for an `x` of -0 | +0 | -0 |
| `abs(x) >= 0`, `x * x >= 0` or `exp(x) >= 0` for NaN | False | True |
| `log(exp(x))`, `sqrt(x * x)` | May overflow on the way | Before jaxlib 0.11, `x` and `abs(x)` |
| `exp(x) * exp(y)`, `exp(x) / exp(y)` | May overflow on the way | Before jaxlib 0.11, one `exp` |
| `reduce_precision` of NaN to no mantissa | Infinity | NaN |

## Random numbers

`stablehlo.rng` draws new numbers in every call, call site and step of a loop, from a seed that the system
gives to each call. The op is refused in an [ahead-of-time build](ahead-of-time.md), which has no such seed.
It is also refused in the body of a reduction, scatter or sort. For numbers that can be repeated, use
`rng_bit_generator` or `jax.random`.

## Not supported

- Ops that talk to a host or to a different program: `infeed`, `outfeed`, `send` and `recv`. JAX's callbacks
  work only when [JAX calls the program](jax.md).
- The `f6` and `tf32` types, and quantized types with scales for blocks.
- Every custom call that is not listed above.
- Recursive functions, and constants that the printer elided.

## StableHLO's own tests

If you [supply StableHLO's tests](contributing.md#running-the-tests), tensorweld's suite runs the programs in
`testdata`, `quantized` and `interpret` on the CPU back end. It passes their inputs at run time, so that the
compiler cannot fold them, and runs the collectives on real MPI ranks. It leaves these out of `interpret`:

| Left out | Files or cases |
| --- | --- |
| Talking to the host, and features of StableHLO's interpreter | {interpreter_only} |
| Other types | Cases that use `f6` or `tf32` |
"""


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def kinds_of(name: str) -> Kind:
    if name.startswith("lapack_"):
        return Kind.FLOAT if name.removeprefix("lapack_")[0] in "sd" else Kind.COMPLEX
    return KINDS.get(name.rpartition(".")[2].removeprefix("broadcast_"), Kind.ANY)


def op_rows() -> list[str]:
    """One row for the ops of a dialect that take the same kinds."""
    groups: dict[tuple[str, tuple[bool, ...]], list[str]] = {}
    entries = [(*name.split(".", 1), kinds_of(name)) for name in OPS]
    entries += [("custom_call", name, kinds_of(name)) for name in CUSTOM_CALLS]
    for dialect, name, kinds in entries:
        groups.setdefault((dialect, tuple(kind in kinds for kind in COLUMNS)), []).append(name)
    dialects = dict.fromkeys(["stablehlo", *sorted({name.partition(".")[0] for name in OPS}), "custom_call"])
    return [
        f"| `{dialect}` | {listed(sorted(names))} | {' | '.join('yes' if taken else '' for taken in takes)} |"
        for dialect in dialects
        for (group, takes), names in sorted(groups.items(), reverse=True)
        if group == dialect
    ]


def page() -> str:
    types = (
        f"| {kind.name.lower()} | {listed(str(dtype) for dtype in DType if dtype.kind is kind)} |"
        for kind in COLUMNS
    )
    return PAGE.format(
        types="\n".join(types),
        heads=" | ".join(kind.name.lower() for kind in COLUMNS),
        rules=" --- |" * len(COLUMNS),
        ops="\n".join(op_rows()),
        per_device=listed(name.removeprefix("stablehlo.") for name in collectives.OPS),
        interpreter_only=listed(interpret.INTERPRETER_ONLY.split()),
    )


if __name__ == "__main__":
    (ROOT / "docs" / "ops.md").write_text(page())
