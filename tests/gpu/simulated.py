"""A CUDA device for any description of a GPU, whose kernels run on the processor with every access checked."""

import contextlib
import ctypes

import numpy as np
from gpu import cuda_on_cpu

from tensorweld.backends.gpu.runtime.device import Device


class SimulatedDevice(Device):
    def __init__(self, gpu):
        super().__init__("simulated", gpu, repr(gpu), 8 << 30)

    def active(self):
        return contextlib.nullcontext()

    def build(self, source):
        return source.encode()

    def load(self, module, functions):
        for function in functions:
            self.check_shared(function, function.shared_bytes, self.gpu.shared_bytes)
        return cuda_on_cpu.build(module.decode())

    def prepare(self, kernels, commands, fixed):
        def run(handles):
            for command in commands:
                parts = [handles[slot][offset:] for slot, offset in command.places]
                if function := command.function:
                    pointers, sizes = [x.ctypes.data for x in parts], [x.size for x in parts]
                    shape = function.blocks, function.threads, function.shared_bytes
                    kernels.launch(function.name, *shape, pointers, sizes)
                else:
                    self.copy(*parts, command.nbytes)

        return run

    def reserve(self, nbytes):
        """Full of NaNs, and aligned no better than it must be."""
        memory = np.full(nbytes + 32, 0xFF, np.uint8)
        return memory[(16 - memory.ctypes.data) % 32 :][:nbytes]

    def release(self, handle):
        pass

    def write(self, handle, data):
        handle[: data.size] = data

    def read(self, handle, offset, data):
        data[:] = handle[offset : offset + data.size]

    def copy(self, source, destination, nbytes):
        assert nbytes <= min(source.size, destination.size)
        ctypes.memmove(destination.ctypes.data, source.ctypes.data, nbytes)

    def wait(self):
        pass
