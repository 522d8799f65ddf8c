"""Writes docs/onnx-ops.md from the importer's tables and the tests'. Run it after adding an op."""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx

from tensorweld.formats.onnx.control import CONTROL
from tensorweld.formats.onnx.importer import HANDLERS, NEWEST_OPSETS, obstacle
from tensorweld.formats.onnx.model import DTYPES, qualified
from tensorweld.formats.onnx.schemas import DOMAIN

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))  # The tests know which of ONNX's own do not pass.
from onnx_models import node_cases, node_outcomes  # noqa: E402

PAGE = """\
# ONNX ops and types

<!-- Written by tools/write_onnx_ops_page.py. Edit that, and run it. -->

This page lists what an ONNX model may contain, out of the ops and types that onnx {version} defines.
The [ONNX guide](onnx.md) says how to run a model.

## Types

| Support | Element types |
| --- | --- |
| Supported | {types} |
| Refused | {other_types} |

## Ops

| Support | Ops |
| --- | --- |
{ops}

`Dropout` is supported only for inference. `Compress`, `NonMaxSuppression`, `NonZero` and `Unique` give
[sizes that the data decides](onnx.md#sizes-that-the-data-decides).

## ONNX's own tests

Of ONNX's node tests, {total:,} have only numeric tensors as inputs and outputs and use no training op.
tensorweld's tests run all of those on the CPU back end, and {passed:,} ({share:.1%}) pass.

These tests are refused:

| Tests | Count | The error says |
| --- | --- | --- |
{refused}

These tests get [ONNX Runtime's answer](onnx.md#onnx-runtimes-answers), which is not the one that they expect:

| Tests | Count | How it differs |
| --- | --- | --- |
{as_runtime}

These tests run, and their errors are within two roundings of the largest expected value, but they miss their
own tolerances:

| Tests | Count | Why |
| --- | --- | --- |
{rounded}
"""


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def op_rows() -> str:
    groups: dict[str, list[str]] = defaultdict(list, {"Supported": [], "Supported as its function body": []})
    for domain, op in sorted({(x.domain, x.name) for x in onnx.defs.get_all_schemas()}):
        key = qualified(domain, op)
        opset = NEWEST_OPSETS.get(domain, 1) if domain else onnx.defs.onnx_opset_version()
        if reason := obstacle(key, domain, op, opset):
            groups[f"Refused: {reason}"].append(key)
        else:
            is_direct = key in HANDLERS or key in CONTROL
            groups["Supported" if is_direct else "Supported as its function body"].append(key)
    ours = [key.removeprefix(f"{DOMAIN}.") for key in sorted(HANDLERS) if key.startswith(DOMAIN)]
    groups[f"Supported in `{DOMAIN}`, for ONNX Runtime's quantizer"] = ours
    return "\n".join(f"| {title} | {listed(keys)} |" for title, keys in groups.items())


def shared_start(names: Sequence[str]) -> str:
    columns = zip(*(name.split("_") for name in names), strict=False)
    words = [column[0] for column in itertools.takewhile(lambda column: len(set(column)) == 1, columns)]
    return "_".join(words) + "*" * (len(names) > 1)


def outcome_rows(table: Mapping[str, str], names: Sequence[str]) -> str:
    """The tests of one op are shown as the start that their names share."""
    rows = []
    for pattern, text in table.items():
        families = defaultdict(list)
        for name in names:
            if node_outcomes.matching(table, name) == pattern:
                families[name.split("_")[1]].append(name.removeprefix("test_"))
        starts = [shared_start(each) for each in families.values()]
        rows.append(f"| {listed(starts)} | {sum(map(len, families.values()))} | {text} |")
    return "\n".join(rows)


def page(names: Sequence[str]) -> str:
    refused, as_runtime, rounded = node_outcomes.REFUSED, node_outcomes.AS_RUNTIME, node_outcomes.ROUNDED
    passed = sum(not node_outcomes.matching({**refused, **as_runtime, **rounded}, name) for name in names)
    types = {code: name.lower() for name, code in onnx.TensorProto.DataType.items() if code}
    return PAGE.format(
        version=onnx.__version__,
        types=listed(name for code, name in types.items() if code in DTYPES),
        other_types=listed(name for code, name in types.items() if code not in DTYPES),
        ops=op_rows(),
        total=len(names),
        passed=passed,
        share=passed / len(names),
        refused=outcome_rows(refused, names),
        as_runtime=outcome_rows(as_runtime, names),
        rounded=outcome_rows(rounded, names),
    )


if __name__ == "__main__":
    (ROOT / "docs" / "onnx-ops.md").write_text(page([case.name for case in node_cases.load_cases()]))
