"""Measures the rates that a device reaches, with the simplest kernels that could."""

import functools

import numpy as np

from tensorweld.backends.gpu.render import render
from tensorweld.ir.types import DType
from tensorweld.kernels.formula import multiply_add
from tensorweld.kernels.gpu.frame import GridFrame
from tensorweld.memory.buffer import Buffer, Space
from tensorweld.runtime.gpu.device import Command, Device, Place
from tensorweld.runtime.gpu.script import Function

_COPIED_BYTES = 256 << 20  # Far more than a GPU's cache.
_BLOCKS_OF_A_PROCESSOR, _CHAINS, _STEPS = 16, 16, 2048
_PEAK_ROUNDS = 5


@functools.cache
def copy_bandwidth(device: Device) -> float:
    """Bytes a second, read and written together."""
    nbytes = min(_COPIED_BYTES, device.memory_bytes // 32)
    return 2 * nbytes / _best(device, None, Command(None, (Place(0, 0), Place(1, 0)), nbytes), nbytes)


@functools.cache
def peak_flops(device: Device) -> float:
    """In float32, without tensor cores."""
    gpu, blocks = device.gpu, _BLOCKS_OF_A_PROCESSOR * device.gpu.processors
    frame, count = GridFrame(gpu, gpu.usual_threads, blocks), blocks * gpu.usual_threads
    b, seed = frame.b, frame.thread.cast(DType.F32)
    totals = [b.variable(seed + float(k)) for k in range(_CHAINS)]
    for _ in frame.count(_STEPS):
        for total in totals:
            b.set(total, multiply_add(b.get(total), 1.0 / (seed + 2.0), seed, DType.F32, frame.target))
    b.store(
        Buffer(Space.PARAMETER, 0, 4 * count),
        frame.block * gpu.usual_threads + frame.thread,
        sum(map(b.get, totals), seed),
    )
    function = Function("peak", blocks, gpu.usual_threads, 0)
    module = device.build(render({"peak": frame.grid(1, 0)}, gpu))
    with device.active():
        kernels = device.load(module, [function])
    return 2 * count * _CHAINS * _STEPS / _best(device, kernels, Command(function, (Place(0, 0),)), 4 * count)


def _best(device: Device, kernels: object, command: Command, nbytes: int) -> float:
    with device.active():
        buffers = [
            device.allocator.allocate(nbytes, "a measurement", is_reusable=False) for _ in command.places
        ]
        handles, run = [x.handle for x in buffers], device.prepare(kernels, [command], {})
        if command.function is None:  # Pages that were never written may all be one page of zeros.
            device.write(handles[0], np.ones(nbytes, np.uint8))
        return max(1e-9, min(run.timed(handles)[0] for _ in range(_PEAK_ROUNDS)))
