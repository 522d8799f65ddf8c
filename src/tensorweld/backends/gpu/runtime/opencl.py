"""The OpenCL driver, on pyopencl."""

import contextlib
import struct
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

import pyopencl

from tensorweld.backends.gpu.runtime.device import Command, Device, Handle, Run
from tensorweld.backends.gpu.runtime.script import Function
from tensorweld.backends.gpu.target import Gpu
from tensorweld.errors import DeviceError, InternalError, TensorweldError
from tensorweld.ir.types import Array

cl: Any = pyopencl

_MOST_QUEUED: Final = 4096  # A queue has no limit of its own, so a long loop would fill the host's memory.
_MOST_SHARED_BYTES: Final = 64 << 10  # A processor that poses as a GPU reports the size of its cache.
_BYTES_PER_CYCLE: Final = 8  # For each compute unit. OpenCL does not say, and this is typical.
_NO_MEMORY: Final = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


def device_names() -> list[str]:
    return [f"{device.name.strip()} ({device.platform.name.strip()})" for device in _devices()]


def open_device(at: int) -> Device:
    try:
        return OpenClDevice(_devices()[at])
    except cl.Error as error:
        raise DeviceError(f"cannot open the opencl device {device_names()[at]!r}: {error}") from error


def _devices() -> list[Any]:
    """GPUs come first, and among them those with memory of their own."""
    fix = "install your GPU's OpenCL driver, or PoCL to run on the processor"
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise DeviceError(f"there is no OpenCL driver: {error}", fix=fix) from error
    found = []
    for platform in platforms:
        with contextlib.suppress(cl.Error):  # A driver whose hardware is absent must not hide the others.
            found += [x for x in platform.get_devices() if x.available and x.compiler_available]
    if not (found := [x for x in found if x.endian_little]):
        raise DeviceError("no OpenCL driver has a device that can compile and run programs", fix=fix)
    return sorted(found, key=lambda x: (not x.type & cl.device_type.GPU, _shares_memory(x)))


def _shares_memory(device: Any) -> bool:
    try:
        return bool(device.host_unified_memory)
    except cl.Error:  # OpenCL 2.0 deprecated the question.
        return False


def _describe(device: Any) -> Gpu:
    threads = min(256, device.max_work_group_size, device.max_work_item_sizes[0])
    singles = device.single_fp_config
    return Gpu(
        "opencl",
        processors=device.max_compute_units,
        shared_bytes=min(device.local_mem_size, _MOST_SHARED_BYTES),
        bytes_per_cycle=_BYTES_PER_CYCLE * device.max_compute_units,
        max_threads=1 << threads.bit_length() - 1,
        max_parameters=min(device.max_parameter_size // 16 - 4, 250),  # A pointer and an offset for each.
        has_doubles="cl_khr_fp64" in device.extensions.split(),
        has_fma=bool(singles & cl.device_fp_config.FMA),
        has_exact_division=bool(singles & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT),
    )


class OpenClDevice(Device):
    def __init__(self, device: Any) -> None:
        gpu = _describe(device)
        identity = repr((device.platform.version, device.name, device.version, device.driver_version, gpu))
        super().__init__(device.name.strip(), gpu, identity, device.global_mem_size)
        self._device = device
        self._largest: int = device.max_mem_alloc_size
        self._context = cl.Context([device])
        self.queue = cl.CommandQueue(self._context, device, cl.command_queue_properties.PROFILING_ENABLE)
        self.queued = 0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        self.check_process()
        try:
            yield
        except cl.Error as error:
            raise self._failure(error) from error

    def _failure(self, error: Any) -> TensorweldError:
        # Most drivers find memory only when a command first uses it.
        if error.code in _NO_MEMORY:
            return self.out_of_memory("what this call needs")
        return DeviceError(f"{self} failed: {error}")

    def build(self, source: str) -> bytes:
        """The source itself. Drivers cache what they build, and PoCL compiles twice if asked for a binary."""
        return source.encode()

    def load(self, module: bytes, functions: Sequence[Function]) -> Any:
        # The plain program: pyopencl's wrapper adds options from the environment and a cache of pickles.
        program = cl._cl._Program(self._context, module.decode())
        options = b"-w -cl-fp32-correctly-rounded-divide-sqrt" if self.gpu.has_exact_division else b"-w"
        try:
            with warnings.catch_warnings(action="ignore"):
                program._build(options, [self._device])
        except cl.Error as error:
            if error.code != cl.status_code.BUILD_PROGRAM_FAILURE:
                raise
            log = program.get_build_info(self._device, cl.program_build_info.LOG)
            raise InternalError(f"{self} cannot compile the generated code:\n{log[:4000]}") from error
        info = cl.kernel_work_group_info
        for function in functions:
            kernel = cl.Kernel(program, function.name)
            self.check_block(function, kernel.get_work_group_info(info.WORK_GROUP_SIZE, self._device))
            shared_bytes = kernel.get_work_group_info(info.LOCAL_MEM_SIZE, self._device)
            self.check_shared(function, shared_bytes, self._device.local_mem_size)
        return program

    def prepare(self, kernels: Any, commands: Sequence[Command], fixed: Mapping[int, Handle]) -> Run:
        return _Run(self, kernels, commands, fixed)

    def reserve(self, nbytes: int) -> Handle | None:
        if nbytes > self._largest:
            raise self.out_of_memory(f"{nbytes:,} bytes in one piece, since its limit is {self._largest:,}")
        try:
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
        except cl.Error as error:
            if error.code in (*_NO_MEMORY, cl.status_code.OUT_OF_RESOURCES):
                return None
            raise

    def release(self, handle: Handle) -> None:
        handle.release()  # OpenCL keeps it until the commands that use it are done.

    def write(self, handle: Handle, data: Array) -> None:
        cl.enqueue_copy(self.queue, handle, data, is_blocking=True)

    def read(self, handle: Handle, offset: int, data: Array) -> None:
        cl.enqueue_copy(self.queue, data, handle, src_offset=offset, is_blocking=True)
        self.queued = 0

    def copy(self, source: Handle, destination: Handle, nbytes: int) -> None:
        cl.enqueue_copy(self.queue, destination, source, byte_count=nbytes)

    def wait(self) -> None:
        self.queue.finish()
        self.queued = 0


class _Run:
    """Each launch has a kernel object of its own, so a call sets only the arguments that can change."""

    def __init__(
        self, device: OpenClDevice, program: Any, commands: Sequence[Command], fixed: Mapping[int, Handle]
    ) -> None:
        self._device = device
        self._varying: list[tuple[Any, int, int]] = []
        self._steps: list[tuple[Any, Any, Any]] = []
        self._bound: Sequence[Handle] | None = None
        for command in commands:
            if (function := command.function) is None:
                self._steps.append((None, command.places, command.nbytes))
                continue
            kernel = cl.Kernel(program, function.name)
            for at, (slot, offset) in enumerate(command.places):
                kernel.set_arg(2 * at + 1, struct.pack("<q", offset))
                if slot in fixed:
                    kernel.set_arg(2 * at, fixed[slot])
                else:
                    self._varying.append((kernel.set_arg, 2 * at, slot))
            self._steps.append((kernel, (function.blocks * function.threads,), (function.threads,)))

    def __call__(self, handles: Sequence[Handle]) -> None:
        self._enqueue(handles)

    def timed(self, handles: Sequence[Handle]) -> list[float]:
        events = self._enqueue(handles)
        self._device.wait()
        return [(event.profile.end - event.profile.start) * 1e-9 for event in events]

    def _enqueue(self, handles: Sequence[Handle]) -> list[Any]:
        if handles is not self._bound:
            self._bound = None
            for set_argument, at, slot in self._varying:
                set_argument(at, handles[slot])
            self._bound = handles
        device, launch = self._device, cl.enqueue_nd_range_kernel
        if device.queued > _MOST_QUEUED:
            device.wait()
        device.queued += len(self._steps)
        queue = device.queue
        events = [
            self._copy(handles, first, second) if kernel is None else launch(queue, kernel, first, second)
            for kernel, first, second in self._steps
        ]
        queue.flush()
        return events

    def _copy(self, handles: Sequence[Handle], places: Sequence[tuple[int, int]], nbytes: int) -> Any:
        (source, start), (destination, at) = places
        return cl.enqueue_copy(
            self._device.queue,
            handles[destination],
            handles[source],
            byte_count=nbytes,
            src_offset=start,
            dst_offset=at,
        )
