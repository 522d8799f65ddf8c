"""A case on disk. StableHLO cannot spell formulas, so one with symbolic sizes is drawn and shrunk again."""

import itertools
import json
from dataclasses import asdict

import numpy as np
from fuzz.case import Case
from fuzz.grow.programs import symbolic_case
from fuzz.schedule import Schedule
from fuzz.shrink import smaller_cases

from tensorweld.formats.stablehlo import import_module, read_module
from tensorweld.ir.printer import print_graph
from tensorweld.target import Target


def save(case, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "program.mlir").write_text(print_graph(case.graph))
    # As bytes, because NumPy's format does not know the narrow types.
    np.savez(folder / "inputs.npz", *(np.frombuffer(x.tobytes(), np.uint8) for x in case.inputs))
    settings = {
        "target": asdict(case.target),
        "guard_start": case.guard_start,
        "schedule": asdict(case.schedule),
    }
    if case.symbols:
        ranges = {
            x.name: f"{x.role.value} from {x.least} to {x.high}, planned {x.typical}" for x in case.symbols
        }
        settings |= {"seed": case.seed, "edits": case.edits, "symbols": ranges}
    (folder / "settings.json").write_text(json.dumps(settings, indent=1))


def load(folder):
    settings = json.loads((folder / "settings.json").read_text())
    if "seed" in settings:
        case = symbolic_case(settings["seed"])
        for edit in settings["edits"]:
            case = next(itertools.islice(smaller_cases(case), edit, None))
        return case
    graph = import_module(read_module(folder / "program.mlir"))
    with np.load(folder / "inputs.npz") as stored:
        inputs = tuple(
            stored[f"arr_{index}"].view(x.dtype.numpy).reshape(x.shape)
            for index, x in enumerate(graph.parameters)
        )
    return Case(
        graph, inputs, Target(**settings["target"]), settings["guard_start"], Schedule(**settings["schedule"])
    )
