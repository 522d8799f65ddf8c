"""Runs the files in StableHLO's `tests/interpret` on any back end.

Each test there is a function that computes on constants and checks the results. The constants become
arguments here, so that the back end is what gets tested and not the constant folder.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from tensorweld.formats.stablehlo import import_module
from tensorweld.formats.stablehlo.importer import check_supported
from tensorweld.formats.stablehlo.module import build_module
from tensorweld.formats.stablehlo.pretty import parse_source
from tensorweld.formats.stablehlo.syntax import Argument, Dense, Operation, ParsedFile, Signature
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import DType

Backend = Callable[[Graph], Callable[..., Sequence[np.ndarray]]]

# These need several ranks: tests/ranks runs them.
COLLECTIVES = "all_gather all_reduce all_to_all collective_broadcast collective_permute collective_reduce partition_id reduce_scatter replica_id"
INTERPRETER_ONLY = "api_input_arguments infeed outfeed printing probe send_recv"
SKIPPED_FILES = frozenset(f"{COLLECTIVES} {INTERPRETER_ONLY}".split())
SKIPPED_TYPES = re.compile(r"tensor<(\d+x)*(f6\w+|tf32)>")
# Operands that give a result its shape have to stay constants: where they start among the operands.
FIRST_SHAPE_OPERAND = {
    "stablehlo.dynamic_broadcast_in_dim": 1,
    "stablehlo.dynamic_conv": 2,
    "stablehlo.dynamic_gather": 2,
    "stablehlo.dynamic_iota": 0,
    "stablehlo.dynamic_pad": 2,
    "stablehlo.dynamic_reshape": 1,
}


@dataclass(frozen=True)
class Case:
    file: str
    function: str
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.function}"


def suite_folder(name: str) -> Path | None:
    """A folder of StableHLO's own tests, if TENSORWELD_STABLEHLO_TESTS says where they are."""
    root = os.environ.get("TENSORWELD_STABLEHLO_TESTS")
    return Path(root, name) if root else None


def cases() -> Iterator[Case]:
    folder = suite_folder("interpret")
    for path in sorted(folder.glob("*.mlir")) if folder else []:
        if path.stem in SKIPPED_FILES:
            continue
        for part in re.split(r"(?m)^// -----$", path.read_text()):
            for function in re.split(r"(?m)^(?=func\.func)", part)[1:]:
                if "check." in function and not SKIPPED_TYPES.search(function):
                    yield Case(path.name, re.search(r"@([\w.]+)", function)[1], part)


def run(case: Case, backend: Backend) -> None:
    graph, inputs, checks = _prepare(case)
    results = iter(backend(graph)(*inputs))
    for check in checks:
        actual = np.asarray(next(results))
        expected = np.asarray(next(results)) if len(check.operands) == 2 else _array(check.attributes["0"])
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert _agree(check, actual, expected).all(), f"{check.where}: got {actual}, not {expected}"


def _prepare(case: Case) -> tuple[Graph, list[np.ndarray], list[Operation]]:
    """A graph from the function's constants to the values that it checks."""
    functions = {op.attributes["sym_name"]: op for op in parse_source(case.text, case.file).operations}
    function = functions[case.function]
    function.attributes["sym_name"] = "main"
    body = function.regions[0]
    operations = body.operations[:-1]
    shapes = {name for op in operations for name in op.operands[FIRST_SHAPE_OPERAND.get(op.name, 99) :]}
    lifted = [op for op in operations if op.name == "stablehlo.constant" and op.results[0] not in shapes]
    checks = [op for op in operations if op.name.startswith("check.")]
    types = {name: type for op in operations for name, type in zip(op.results, op.result_types, strict=False)}
    checked = [name for check in checks for name in check.operands]
    body.arguments = [Argument(op.results[0], op.result_types[0]) for op in lifted]
    body.operations = [op for op in operations if op not in lifted and op not in checks]
    body.operations.append(Operation("func.return", function.where, operands=checked))
    function.attributes["function_type"] = Signature((), tuple(types[name] for name in checked))
    module = build_module(ParsedFile(list(functions.values()), {}), case.text, case.file)
    check_supported(module)
    return import_module(module), [_array(op.attributes["value"]) for op in lifted], checks


def _array(dense: Dense) -> np.ndarray:
    return np.broadcast_to(dense.array, dense.type.shape).copy()


def _agree(check: Operation, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    dtype = DType.of(expected.dtype).real
    if not dtype.is_float:
        return actual == expected
    with np.errstate(invalid="ignore", over="ignore"):
        got, want = (array.reshape(-1).view(dtype.numpy).astype(float) for array in (actual, expected))
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        return same | (np.abs(got - want) <= _tolerance(check, want, dtype))


def _tolerance(check: Operation, want: np.ndarray, dtype: DType) -> np.ndarray | float:
    if check.name == "check.expect_close":
        ulp = np.ldexp(float(ml_dtypes.finfo(dtype.numpy).eps), np.frexp(want)[1] - 1)
        return check.attributes.get("max_ulp_difference", 1) * ulp
    if "almost" not in check.name:
        return 0.0
    tolerance = check.attributes.get("tolerance", 1e-4)
    return float(tolerance.array) if isinstance(tolerance, Dense) else tolerance
