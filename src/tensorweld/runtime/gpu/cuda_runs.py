"""Queues a straight run of kernels: one by one at first, and as a CUDA graph once its addresses recur."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from tensorweld.runtime.gpu.cuda_calls import call, driver
from tensorweld.runtime.gpu.device import Command
from tensorweld.runtime.gpu.memory import Handle

if TYPE_CHECKING:
    from tensorweld.runtime.gpu.cuda import CudaDevice

_REMEMBERED: Final = 8  # Sets of addresses. The allocator reuses memory, so a program sees only a few.


class _Graph:
    def __init__(self, device: "CudaDevice", executable: Any) -> None:
        self.executable = executable
        weakref.finalize(self, device.destroy, "cuGraphExecDestroy", executable).atexit = False


class CudaRun:
    def __init__(
        self, device: "CudaDevice", kernels: Any, commands: Sequence[Command], fixed: Mapping[int, Handle]
    ) -> None:
        self._device, self._kernels, self._commands = device, kernels, commands
        self._places = [place for command in commands for place in command.places]
        self._varying = sorted({slot for slot, _ in self._places} - fixed.keys())
        self._firsts = list(itertools.accumulate((len(command.places) for command in commands), initial=0))
        # A launch takes the address of an array, which holds the address of each argument.
        self._arguments = np.zeros(len(self._places), np.uint64)
        self._pointers = self._arguments.ctypes.data + 8 * np.arange(len(self._places), dtype=np.uint64)
        self._seen: dict[tuple[int, ...], _Graph | None] = {}  # The least recently used first.

    def __call__(self, handles: Sequence[Handle]) -> None:
        key = tuple([handles[slot] for slot in self._varying])
        if len(self._commands) > 1 and key in self._seen:
            graph = self._seen[key] = self._seen.pop(key) or self._graph(handles)
            call("cuGraphLaunch", graph.executable, self._device.queue)
            return
        self._seen[key] = None
        if len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        self._bind(handles)
        for command, first in zip(self._commands, self._firsts, strict=False):
            self._queue(command, first)

    def timed(self, handles: Sequence[Handle]) -> list[float]:
        events: list[Any] = []
        try:
            events.extend(call("cuEventCreate", 0) for _ in self._firsts)
            self._bind(handles)
            call("cuEventRecord", events[0], self._device.queue)
            for command, first, event in zip(self._commands, self._firsts, events[1:], strict=False):
                self._queue(command, first)
                call("cuEventRecord", event, self._device.queue)
            self._device.wait()
            return [call("cuEventElapsedTime", *pair) * 1e-3 for pair in itertools.pairwise(events)]
        finally:
            for event in events:
                call("cuEventDestroy", event)

    def _bind(self, handles: Sequence[Handle]) -> None:
        self._arguments[:] = [handles[slot] + offset for slot, offset in self._places]

    def _queue(self, command: Command, first: int) -> None:
        if (function := command.function) is None:
            self._device.copy(int(self._arguments[first]), int(self._arguments[first + 1]), command.nbytes)
            return
        shape = function.blocks, 1, 1, function.threads, 1, 1, function.shared_bytes
        arguments = self._pointers.ctypes.data + 8 * first
        call("cuLaunchKernel", self._kernels[function], *shape, self._device.queue, arguments, 0)

    def _graph(self, handles: Sequence[Handle]) -> _Graph:
        """Built node by node. Capturing the stream would take in what other threads queue meanwhile."""
        self._bind(handles)
        graph = call("cuGraphCreate", 0)
        try:
            before: list[Any] = []
            for command, first in zip(self._commands, self._firsts, strict=False):
                if command.function is None:
                    copy = self._copy_node(command, first), self._device.context
                    before = [call("cuGraphAddMemcpyNode", graph, before, len(before), *copy)]
                else:
                    launch = self._kernel_node(command, first)
                    before = [call("cuGraphAddKernelNode", graph, before, len(before), launch)]
            return _Graph(self._device, call("cuGraphInstantiate", graph, 0))
        finally:
            call("cuGraphDestroy", graph)

    def _kernel_node(self, command: Command, first: int) -> Any:
        node, function = driver.CUDA_KERNEL_NODE_PARAMS(), command.function
        assert function is not None
        node.func, node.sharedMemBytes = self._kernels[function], function.shared_bytes
        node.gridDimX, node.gridDimY, node.gridDimZ = function.blocks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = function.threads, 1, 1
        node.kernelParams = self._pointers.ctypes.data + 8 * first
        return node

    def _copy_node(self, command: Command, first: int) -> Any:
        node = driver.CUDA_MEMCPY3D()
        node.srcMemoryType = node.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        node.srcDevice, node.dstDevice = map(int, self._arguments[first : first + 2])
        node.WidthInBytes, node.Height, node.Depth = command.nbytes, 1, 1
        return node
