"""One program with all that is needed to run it again, and its form on disk."""

import json
from dataclasses import asdict, dataclass, field

import numpy as np
from fuzz.schedule import Schedule

from tensorweld.formats.stablehlo import import_module, read_module
from tensorweld.ir.graph import Graph
from tensorweld.ir.printer import print_graph
from tensorweld.ir.types import Array
from tensorweld.target import Target


@dataclass(frozen=True, repr=False)
class Case:
    graph: Graph
    inputs: tuple[Array, ...]
    target: Target
    guard_start: bool  # Buffers begin right after a guard page, instead of ending right before one.
    schedule: Schedule = field(default_factory=Schedule)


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
    (folder / "settings.json").write_text(json.dumps(settings, indent=1))


def load(folder):
    graph = import_module(read_module(folder / "program.mlir"))
    with np.load(folder / "inputs.npz") as stored:
        inputs = tuple(
            stored[f"arr_{index}"].view(x.dtype.numpy).reshape(x.shape)
            for index, x in enumerate(graph.parameters)
        )
    settings = json.loads((folder / "settings.json").read_text())
    return Case(
        graph, inputs, Target(**settings["target"]), settings["guard_start"], Schedule(**settings["schedule"])
    )
