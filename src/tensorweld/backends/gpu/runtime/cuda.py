"""The CUDA driver. It shares the device's primary context with other libraries, and has one stream."""

import contextlib
import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Final

import numpy as np
from cuda.bindings import driver as _driver

from tensorweld.backends.gpu.runtime import nvrtc
from tensorweld.backends.gpu.runtime.device import Command, Device, Handle, Run
from tensorweld.backends.gpu.runtime.script import Function
from tensorweld.backends.gpu.target import Gpu
from tensorweld.errors import DeviceError, TensorweldError
from tensorweld.ir.types import Array

driver: Any = _driver

_SUCCESS: Final = driver.CUresult.CUDA_SUCCESS
_NO_MEMORY: Final = "CUDA_ERROR_OUT_OF_MEMORY"
_USUAL_SHARED_BYTES: Final = 48 << 10  # A kernel must ask for more.
_MOST_PARAMETERS: Final = 500  # Pointers, in the 4 KiB that every release allows.
_REMEMBERED: Final = 8  # Sets of addresses. The allocator reuses memory, so a program sees only a few.


class DriverError(DeviceError):
    def __init__(self, function: str, status: Any) -> None:
        self.status = str(getattr(status, "name", status))
        super().__init__(f"CUDA's {function} failed with {self.status}")


def call(function: str, *arguments: object) -> Any:
    """Gives the function's one output, if it has one."""
    try:
        status, *outputs = getattr(driver, function)(*arguments)
    except RuntimeError as error:  # The library and its functions are looked for at their first use.
        raise DeviceError(
            f"NVIDIA's driver is missing or too old: {error}",
            fix='install one for CUDA 13 or later, or use backend="opencl" or "cpu"',
        ) from error
    if status != _SUCCESS:
        raise DriverError(function, status)
    return outputs[0] if outputs else None


def device_names() -> list[str]:
    try:
        call("cuInit", 0)
        count = call("cuDeviceGetCount")
    except DriverError as error:
        if error.status != "CUDA_ERROR_NO_DEVICE":
            raise
        count = 0
    if not count:
        fix = 'check nvidia-smi and CUDA_VISIBLE_DEVICES, or use backend="cpu"'
        raise DeviceError("NVIDIA's driver finds no GPU", fix=fix)
    return [_name(call("cuDeviceGet", at)) for at in range(count)]


def open_device(at: int) -> Device:
    return CudaDevice(at)


def _name(device: Any) -> str:
    return str(call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace"))


def _describe(device: Any) -> Gpu:
    def ask(name: str) -> int:
        attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, device))

    # Memory moves data on both edges of its clock.
    bandwidth = 2 * ask("MEMORY_CLOCK_RATE") * ask("GLOBAL_MEMORY_BUS_WIDTH") / 8
    processors = ask("MULTIPROCESSOR_COUNT")
    return Gpu(
        "cuda",
        processors=processors,
        shared_bytes=max(_USUAL_SHARED_BYTES, ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")),
        bytes_per_cycle=max(processors, round(bandwidth / max(1, ask("CLOCK_RATE")))),
        capability=10 * ask("COMPUTE_CAPABILITY_MAJOR") + ask("COMPUTE_CAPABILITY_MINOR"),
        warp=ask("WARP_SIZE"),
        max_threads=ask("MAX_THREADS_PER_BLOCK"),
        max_parameters=_MOST_PARAMETERS,
    )


class _Module(dict[Function, Any]):
    """The kernels of a module, which is unloaded when this is dropped."""


class CudaDevice(Device):
    run_length = 64

    def __init__(self, ordinal: int) -> None:
        device = call("cuDeviceGet", ordinal)
        gpu = _describe(device)
        nvrtc.check_capability(gpu.capability)
        super().__init__(_name(device), gpu, repr((gpu, nvrtc.version())), call("cuDeviceTotalMem", device))
        self.ordinal = ordinal
        self.context = call("cuDevicePrimaryCtxRetain", device)
        with self.active():
            self.queue = call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self.stream = int(self.queue)

    def active(self) -> "CudaDevice":
        """It is its own context manager, since a generator would take as long as a launch."""
        return self

    def __enter__(self) -> None:
        self.check_process()
        call("cuCtxPushCurrent", self.context)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Leaves the thread's own context as it found it."""
        call("cuCtxPopCurrent")
        if isinstance(error, DriverError) and error.status == _NO_MEMORY:
            raise self.out_of_memory("what this call needs") from error

    def destroy(self, function: str, handle: object) -> None:
        """For finalizers, whose errors nobody could catch. A failed device says so at its next use."""
        if os.getpid() == self.process:
            with contextlib.suppress(TensorweldError), self.active():
                self.wait()
                call(function, handle)

    def build(self, source: str) -> bytes:
        return nvrtc.compile_cubin(source, self.gpu.capability)

    def load(self, module: bytes, functions: Sequence[Function]) -> _Module:
        loaded, kernels, attributes = call("cuModuleLoadData", module), _Module(), driver.CUfunction_attribute
        weakref.finalize(kernels, self.destroy, "cuModuleUnload", loaded).atexit = False
        for function in functions:
            kernel = kernels[function] = call("cuModuleGetFunction", loaded, function.name.encode())
            most_threads = call(
                "cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kernel
            )
            self.check_block(function, most_threads)
            self.check_shared(function, function.shared_bytes, self.gpu.shared_bytes)
            if function.shared_bytes > _USUAL_SHARED_BYTES:
                limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                call("cuFuncSetAttribute", kernel, limit, function.shared_bytes)
        return kernels

    def prepare(self, kernels: Any, commands: Sequence[Command], fixed: Mapping[int, Handle]) -> Run:
        return CudaRun(self, kernels, commands, fixed)

    def reserve(self, nbytes: int) -> Handle | None:
        try:
            return int(call("cuMemAlloc", nbytes))
        except DriverError as error:
            if error.status == _NO_MEMORY:
                return None
            raise

    def release(self, handle: Handle) -> None:
        self.wait()  # cuMemFree may wait, but does not promise to.
        call("cuMemFree", handle)

    def write(self, handle: Handle, data: Array) -> None:
        call("cuMemcpyHtoDAsync", handle, data.ctypes.data, data.nbytes, self.queue)
        self.wait()  # If another library has pinned the array, the copy has not yet read it.

    def read(self, handle: Handle, offset: int, data: Array) -> None:
        call("cuMemcpyDtoHAsync", data.ctypes.data, handle + offset, data.nbytes, self.queue)
        self.wait()

    def copy(self, source: Handle, destination: Handle, nbytes: int) -> None:
        call("cuMemcpyDtoDAsync", destination, source, nbytes, self.queue)

    def wait(self) -> None:
        call("cuStreamSynchronize", self.queue)

    def wait_for_others(self) -> None:
        call("cuCtxSynchronize")

    def hand_over(self, stream: int) -> None:
        event = call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)
        try:
            call("cuEventRecord", event, self.queue)
            call("cuStreamWaitEvent", driver.CUstream(stream), event, 0)
        finally:
            call("cuEventDestroy", event)  # The driver keeps it until it has happened.


class _Graph:
    def __init__(self, device: CudaDevice, executable: Any) -> None:
        self.executable = executable
        weakref.finalize(self, device.destroy, "cuGraphExecDestroy", executable).atexit = False


class CudaRun:
    """Queues a straight run of kernels: one by one at first, and as a CUDA graph once its addresses recur."""

    def __init__(
        self, device: CudaDevice, kernels: Any, commands: Sequence[Command], fixed: Mapping[int, Handle]
    ) -> None:
        self._device, self._kernels, self._commands = device, kernels, commands
        self._places = [place for command in commands for place in command.places]
        self._varying = sorted({slot for slot, _ in self._places} - fixed.keys())
        self._firsts = list(itertools.accumulate((len(command.places) for command in commands), initial=0))
        # A launch takes the address of an array, which holds the address of each argument.
        self._arguments = np.zeros(len(self._places), np.uint64)
        self._pointers = self._arguments.ctypes.data + 8 * np.arange(len(self._places), dtype=np.uint64)
        self._first_pointer = self._pointers.ctypes.data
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
        arguments = self._first_pointer + 8 * first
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
        node.kernelParams = self._first_pointer + 8 * first
        return node

    def _copy_node(self, command: Command, first: int) -> Any:
        node = driver.CUDA_MEMCPY3D()
        node.srcMemoryType = node.dstMemoryType = driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        node.srcDevice, node.dstDevice = map(int, self._arguments[first : first + 2])
        node.WidthInBytes, node.Height, node.Depth = command.nbytes, 1, 1
        return node
