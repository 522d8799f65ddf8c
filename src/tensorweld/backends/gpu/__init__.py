"""The cuda and opencl back ends as the driver sees them. The compiler is imported only to build a module.

A compiled module's two objects are the device's module, and the script as JSON.
"""

import json
from functools import partial
from typing import TYPE_CHECKING

from tensorweld.backends.gpu.runtime.arrays import open_device
from tensorweld.backends.gpu.runtime.program import LoadedProgram
from tensorweld.backends.gpu.runtime.script import from_json, to_json
from tensorweld.ir.graph import Aliases, Graph, Types
from tensorweld.runtime.backend import Backend, Compiled, CompiledModule, ModuleCompiler, Options
from tensorweld.runtime.weights import all_resident

if TYPE_CHECKING:
    from tensorweld.ir import ops

_HONOURS = frozenset({"exact", "donate", "recompute", "pins", "dump"})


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
    image: CompiledModule,
    inputs: Types,
    outputs: Types,
    aliases: Aliases,
    check: "ops.Check | None",
) -> Compiled:
    module, text = image.objects
    script = from_json(json.loads(text))
    program = LoadedProgram(open_device(name), module, script, inputs, outputs, image.weights, aliases, check)
    return Compiled(program, image.scratch_bytes)


def _declare(name: str, *more: str) -> Backend:
    images = ModuleCompiler(lambda: open_device(name).identity, partial(_build, name), partial(_load, name))
    return Backend(images.compile, honours=_HONOURS.union(more), images=images, kernels="gpu")


CUDA = _declare("cuda", "tf32")
OPENCL = _declare("opencl")
