"""Loads kernels and scripts that were built by hand."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pytest
from gpu import fake_cuda
from gpu.warps_in_opencl import imitated_warps

from tensorweld.backends.gpu.compiler import compile_graph
from tensorweld.backends.gpu.kernels.context import Grid
from tensorweld.backends.gpu.render import render
from tensorweld.backends.gpu.runtime.device import Device, open_device
from tensorweld.backends.gpu.runtime.program import LoadedProgram
from tensorweld.backends.gpu.runtime.script import Function, Launch, Script
from tensorweld.codegen.builder import LoopBuilder
from tensorweld.errors import DeviceError
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.passes.status import final_check
from tensorweld.runtime.options import Options
from tensorweld.schedule.buffer import Buffer, Space


def device_for(backend: str) -> Device:
    """Skips the test if there is none. Without NVIDIA's driver, cuda runs on a stand-in for it."""
    pytest.importorskip("pyopencl" if backend == "opencl" else "cuda.bindings")
    if backend == "cuda":
        fake_cuda.install()
    try:
        return open_device(backend)
    except DeviceError as error:
        pytest.skip(f"could not import a driver: {error}")


def real_gpu() -> Device:
    """Skips the test unless NVIDIA's own driver is there."""
    if not fake_cuda.has_real_driver():
        pytest.skip("there is no NVIDIA GPU")
    return device_for("cuda")


def make_grid(write: Callable[..., None], parameters: int, blocks=1, threads=1, shared_bytes=0) -> Grid:
    """Calls `write(builder, block, thread, *buffers)`."""
    b = LoopBuilder()
    block, thread = b.symbol(DType.I32), b.symbol(DType.I32)
    write(b, block, thread, *(Buffer(Space.PARAMETER, at, 0) for at in range(parameters)))
    return Grid(block, thread, blocks, threads, parameters, shared_bytes, b.body)


def function_of(name: str, grid: Grid) -> Function:
    return Function(name, grid.blocks, grid.threads, grid.shared_bytes)


def build(device: Device, grids: dict[str, Grid], **changes) -> bytes:
    """Every device is given warps, which OpenCL imitates."""
    with imitated_warps():
        return device.build(render(grids, replace(device.gpu, warp=32, **changes)))


def run_grid(device, grid: Grid, arrays: Sequence[Array], results: Sequence[TensorType], **changes):
    """The kernel's buffers are the arrays and then the results."""
    function = function_of("only", grid)
    buffers = [Buffer(Space.INPUT, at, x.nbytes) for at, x in enumerate(arrays)]
    buffers += [Buffer(Space.OUTPUT, at, x.nbytes) for at, x in enumerate(results)]
    script = Script((function,), (Launch(function, tuple(buffers)),), 0)
    inputs = tuple(TensorType.of(np.asarray(x)) for x in arrays)
    module = build(device, {"only": grid}, **changes)
    return LoadedProgram(device, module, script, inputs, tuple(results), (), (), None)(*arrays)


def load_graph(graph, device, gpu=None, options=None):
    """The generated code and its function. `gpu` may describe a smaller device than this one."""
    options = options or Options(threads=1)
    code = compile_graph(graph, gpu or device.gpu, options)
    module = device.build(code.source) if code.script.functions else b""
    types = graph.parameter_types, graph.result_types
    rest = code.layout.weights, options.aliases, final_check(graph)
    return code, LoadedProgram(device, module, code.script, *types, *rest)
