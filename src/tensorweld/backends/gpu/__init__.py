"""The cuda and opencl back ends as the driver sees them. The compiler is imported only to build a module.

A compiled module's two objects are the device's module, and the script as JSON.
"""

import json
from functools import partial
from typing import TYPE_CHECKING, Literal

from tensorweld.backends.gpu.runtime.device import open_device
from tensorweld.backends.gpu.runtime.program import LoadedProgram
from tensorweld.backends.gpu.runtime.script import from_json, to_json
from tensorweld.ir.graph import Aliases, Graph, Types
from tensorweld.runtime.backend import Backend, Compiled, CompiledModule
from tensorweld.runtime.options import Options
from tensorweld.runtime.weights import all_resident

if TYPE_CHECKING:
    from tensorweld.ir import ops


def _build(name: str, graph: Graph, options: Options) -> CompiledModule:
    device = open_device(name)  # First, so that a missing one is reported at once.
    from tensorweld.backends.gpu.compiler import compile_graph

    code = compile_graph(graph, device.gpu, options)
    options.progress("generating machine code")
    module = device.build(code.source) if code.script.functions else b""
    # Both the device and the disk cache will read the new weights, which should be derived only once.
    packed = all_resident([x for x in code.layout.weights if (x.type, x.digest) not in device.weights])
    return CompiledModule(
        (module, json.dumps(to_json(code.script)).encode()),
        entry="",
        weights=tuple(code.layout.weights),
        scratch_bytes=code.script.arena_bytes,
        threads=1,
        is_brief=False,
        packed=tuple(packed),
    )


def _load(
    name: str,
    module: CompiledModule,
    inputs: Types,
    outputs: Types,
    aliases: Aliases,
    check: "ops.Check | None",
) -> Compiled:
    code, text = module.objects
    script = from_json(json.loads(text))
    program = LoadedProgram(open_device(name), code, script, inputs, outputs, module.weights, aliases, check)
    return Compiled(program, module.scratch_bytes)


def _declare(name: Literal["cuda", "opencl"]) -> Backend:
    return Backend(partial(_build, name), name, lambda: open_device(name).identity, partial(_load, name))


CUDA = _declare("cuda")
OPENCL = _declare("opencl")
