"""The CUDA driver. It shares the device's primary context with other libraries, and has one stream."""

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

from tensorweld.errors import DeviceError, TensorweldError
from tensorweld.ir.types import Array
from tensorweld.runtime.gpu import nvrtc
from tensorweld.runtime.gpu.cuda_calls import DriverError, call, driver
from tensorweld.runtime.gpu.cuda_runs import CudaRun
from tensorweld.runtime.gpu.device import Command, Device, Run
from tensorweld.runtime.gpu.memory import Handle
from tensorweld.runtime.gpu.script import Function
from tensorweld.target.gpu import Gpu

_NO_MEMORY: Final = "CUDA_ERROR_OUT_OF_MEMORY"
_USUAL_SHARED_BYTES: Final = 48 << 10  # A kernel must ask for more.
_MOST_PARAMETERS: Final = 500  # Pointers, in the 4 KiB that every release allows.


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

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Leaves the thread's own context as it found it."""
        self.check_process()
        call("cuCtxPushCurrent", self.context)
        try:
            yield
        except DriverError as error:
            if error.status == _NO_MEMORY:
                raise self.out_of_memory("what this call needs") from error
            raise
        finally:
            call("cuCtxPopCurrent")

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
