"""A device: finding it, what the runtime asks of its driver, its memory, and copies to it and back.

A device does its work in the order that it is given, from whichever thread. So memory can go to its next
owner as soon as the last one has queued its work, and the host waits only to read.
"""

import gc
import importlib
import os
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Protocol, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tensorweld.backends.gpu.runtime.script import Function
from tensorweld.backends.gpu.target import VECTOR_BYTES, Gpu
from tensorweld.errors import ArgumentError, DeviceError, LimitError, TensorweldError
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.arguments import dense
from tensorweld.runtime.os.forks import ProcessLock
from tensorweld.runtime.weights import Weight, resident

Handle: TypeAlias = Any  # An address in CUDA, and a memory object in OpenCL.

KEPT_SHARE: Final = 8  # Of the device's memory, at most one part in this many is kept unused.
KEPT_SIZES: Final = 256

DEVICE_VARIABLE: Final = "TENSORWELD_DEVICE"
_PACKAGES: Final[Mapping[str, str]] = {"cuda": "cuda.bindings.driver", "opencl": "pyopencl"}
_DISTRIBUTIONS: Final[Mapping[str, str]] = {"cuda": "cuda-bindings nvidia-cuda-nvrtc", "opencl": "pyopencl"}

_chosen: dict[tuple[str, str], "Device"] = {}  # By back end and the value of the variable.
_opened: dict[tuple[str, int], "Device"] = {}
_first_users: dict[str, int] = {}  # The process that started each driver.
_lock = ProcessLock()


def open_device(backend: str) -> "Device":
    """The same object each time, for "cuda" or "opencl"."""
    if not isinstance(backend, str) or backend not in _PACKAGES:
        raise ArgumentError(f"the back end {backend!r} has no device", fix='name "cuda" or "opencl"')
    if _first_users.get(backend, os.getpid()) != os.getpid():
        raise _forked(backend)
    key = backend, os.environ.get(DEVICE_VARIABLE, "").strip()
    if key not in _chosen:
        with _lock.own():
            _chosen[key] = _open(*key)
    return _chosen[key]


def _open(backend: str, wanted: str) -> "Device":
    try:
        importlib.import_module(_PACKAGES[backend])
    except ImportError as error:
        raise DeviceError(
            f"the {backend} back end needs a package that cannot be imported: {error}",
            fix=f"pip install {_DISTRIBUTIONS[backend]}",
        ) from error
    driver = importlib.import_module(f"tensorweld.backends.gpu.runtime.{backend}")
    names = driver.device_names()
    _first_users[backend] = os.getpid()
    at = choose(backend, names, wanted)
    if (backend, at) not in _opened:
        _opened[backend, at] = driver.open_device(at)
    return _opened[backend, at]


class Memory:
    """Bytes on a device, for as long as this object lives. `owner` keeps those that are not ours alive."""

    __slots__ = ("__weakref__", "handle", "is_shared", "nbytes", "owner")

    def __init__(self, handle: Handle, nbytes: int, owner: object = None) -> None:
        self.handle = handle
        self.nbytes = nbytes
        self.owner = owner
        self.is_shared = owner is not None  # Whether another library's streams may be using it.


class Allocation(Memory):
    __slots__ = ("_allocator", "is_reusable")

    def __init__(self, allocator: "Allocator", handle: Handle, nbytes: int, is_reusable: bool) -> None:
        self._allocator = allocator
        self.is_reusable = is_reusable
        super().__init__(handle, nbytes)

    def __del__(self) -> None:
        self._allocator.give_back(self.handle, self.nbytes, self.is_reusable, self.is_shared)


class Allocator:
    """Drivers are slow to allocate and wait to free, so what a call used is kept for the next."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._kept: dict[int, list[Handle]] = {}  # By size, the least recently used first.
        self._kept_bytes = 0
        self._returned: deque[tuple[Handle, int, bool, bool]] = deque()
        self._lock = threading.Lock()

    def allocate(self, nbytes: int, purpose: str, *, is_reusable: bool = True) -> Allocation:
        """The size is rounded up to whole vectors."""
        padded = max(1, -(-nbytes // VECTOR_BYTES)) * VECTOR_BYTES
        handle = self._take(padded)
        if handle is None and padded <= self._device.memory_bytes:
            handle = self._device.reserve(padded)
            if handle is None:
                gc.collect()
                self.trim()
                handle = self._device.reserve(padded)
        if handle is None:
            raise self._device.out_of_memory(f"{nbytes:,} bytes of {purpose}")
        return Allocation(self, handle, padded, is_reusable)

    def trim(self) -> None:
        """Gives all the unused memory back to the driver."""
        with self._lock:
            self._settle(0)

    def give_back(self, handle: Handle, nbytes: int, is_reusable: bool, is_shared: bool) -> None:
        """The garbage collector can call this anywhere, even under the lock, so it never waits for that."""
        if sys.is_finalizing() or os.getpid() != self._device.process:
            return
        self._returned.append((handle, nbytes, is_reusable, is_shared))
        if self._lock.acquire(blocking=False):
            try:
                self._settle(self._device.memory_bytes // KEPT_SHARE)
            except TensorweldError:
                pass  # Nobody could catch it here. A device that has failed says so again at its next use.
            finally:
                self._lock.release()

    def _take(self, nbytes: int) -> Handle | None:
        with self._lock:
            if self._returned:
                self._settle(self._device.memory_bytes // KEPT_SHARE)
            return self._pop(nbytes) if nbytes in self._kept else None

    def _pop(self, nbytes: int) -> Handle:
        handle = self._kept[nbytes].pop()
        if not self._kept[nbytes]:
            del self._kept[nbytes]
        self._kept_bytes -= nbytes
        return handle

    def _settle(self, most_bytes: int) -> None:
        while self._returned:
            handle, nbytes, is_reusable, is_shared = self._returned.popleft()
            if is_shared:
                with self._device.active():
                    self._device.wait_for_others()
            if is_reusable and nbytes <= most_bytes:
                handles = self._kept[nbytes] = self._kept.pop(nbytes, [])
                handles.append(handle)
                self._kept_bytes += nbytes
            else:
                self._release(handle)
        while self._kept_bytes > most_bytes or len(self._kept) > KEPT_SIZES:
            self._release(self._pop(next(iter(self._kept))))

    def _release(self, handle: Handle) -> None:
        with self._device.active():
            self._device.release(handle)


class Place(NamedTuple):
    slot: int  # Which of a call's handles.
    offset: int


@dataclass(frozen=True, slots=True)
class Command:
    """A launch, or without a function a copy of `nbytes` from the first place to the second."""

    function: Function | None
    places: tuple[Place, ...]
    nbytes: int = 0


class Run(Protocol):
    """Commands that follow each other with no decision between them. One thread uses it at a time."""

    def __call__(self, handles: Sequence[Handle]) -> None:
        """Queues them. A list is never changed once given, so the same list means the same places."""

    def timed(self, handles: Sequence[Handle]) -> list[float]:
        """Runs them, and gives the seconds that each took by the device's clock."""


Kernels: TypeAlias = Any  # A driver's own record of a loaded module.


class Device(ABC):
    """Every method but `build` is called inside `with device.active()`."""

    run_length = 1  # A short loop is unrolled until its body has about this many commands.
    ordinal: int | None = None  # CUDA's number for the device, if memory can be shared through DLPack.
    stream = 0  # Then, the handle of the stream that the work is queued on.

    def __init__(self, name: str, gpu: Gpu, identity: str, memory_bytes: int) -> None:
        self.name = name
        self.gpu = gpu
        self.identity = identity  # Differs if the same source could give a different module.
        self.memory_bytes = memory_bytes
        self.process = os.getpid()
        self.allocator = Allocator(self)
        self.weights: WeakValueDictionary[tuple[TensorType, bytes], Memory] = WeakValueDictionary()

    def __str__(self) -> str:
        return f"the {self.gpu.dialect} device {self.name!r}"

    def check_process(self) -> None:
        if os.getpid() != self.process:
            raise _forked(self.gpu.dialect)

    def out_of_memory(self, wanted: str) -> LimitError:
        return LimitError(
            f"out of memory: {self} has {self.memory_bytes:,} bytes, and no room for {wanted}",
            fix="use smaller inputs, or drop the device arrays and programs that are no longer needed",
        )

    def check_block(self, function: Function, most_threads: int) -> None:
        if function.threads > most_threads:
            raise LimitError(
                f"the kernel {function.name} needs blocks of {function.threads} threads, "
                f"but {self} can give it only {most_threads}",
                fix=f'choose another device with {DEVICE_VARIABLE}, or use backend="cpu"',
            )

    def check_shared(self, function: Function, nbytes: int, most: int) -> None:
        if nbytes > most:
            raise LimitError(
                f"the kernel {function.name} needs {nbytes:,} bytes of shared memory, "
                f"but {self} has {most:,}",
                fix=f'choose another device with {DEVICE_VARIABLE}, or use backend="cpu"',
            )

    @abstractmethod
    def active(self) -> AbstractContextManager[None]:
        """Lets this thread use the device. Whatever the driver reports comes out as a TensorweldError."""

    @abstractmethod
    def build(self, source: str) -> bytes:
        """A module that any process can load on a device of this `identity`."""

    @abstractmethod
    def load(self, module: bytes, functions: Sequence[Function]) -> Kernels: ...

    @abstractmethod
    def prepare(self, kernels: Kernels, commands: Sequence[Command], fixed: Mapping[int, Handle]) -> Run:
        """The slots in `fixed` have those handles in every call."""

    @abstractmethod
    def reserve(self, nbytes: int) -> Handle | None:
        """New memory, or None if there is no room."""

    @abstractmethod
    def release(self, handle: Handle) -> None:
        """Work that is already queued may still use the memory."""

    @abstractmethod
    def write(self, handle: Handle, data: Array) -> None:
        """`data` is bytes, at least one, and may be changed as soon as this returns."""

    @abstractmethod
    def read(self, handle: Handle, offset: int, data: Array) -> None:
        """Fills `data`, which is bytes, at least one, once all earlier work is done."""

    @abstractmethod
    def copy(self, source: Handle, destination: Handle, nbytes: int) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """Returns when all the queued work is done."""

    def wait_for_others(self) -> None:
        """Returns when other libraries' work is done too. Needed only where memory can be shared."""
        raise NotImplementedError

    def hand_over(self, stream: int) -> None:
        """Makes another library's stream wait for the work so far. Needed only where memory can be shared."""
        raise NotImplementedError


def _forked(backend: str) -> DeviceError:
    return DeviceError(
        f"this process was forked from one that had used {backend}, and a GPU driver does not survive a fork",
        fix='start processes with multiprocessing.get_context("spawn"), or fork before the first use',
    )


def choose(backend: str, names: Sequence[str], wanted: str) -> int:
    """The position of the device that the user asks for, by its number or by part of its name."""
    if not wanted:
        return 0
    if wanted.isdecimal():
        found = [at for at in range(len(names)) if str(at) == wanted]
    else:
        found = [at for at, name in enumerate(names) if wanted.lower() in name.lower()]
    if not found:
        listed = "; ".join(f"{at} for {name}" for at, name in enumerate(names))
        raise DeviceError(
            f"{DEVICE_VARIABLE} is {wanted[:80]!r}, but there is no such {backend} device",
            fix=f"unset it, or set it to {listed}",
        )
    return found[0]


def upload(device: Device, array: Array, purpose: str, *, is_reusable: bool = True) -> Memory:
    memory = device.allocator.allocate(array.nbytes, purpose, is_reusable=is_reusable)
    if array.nbytes:
        device.write(memory.handle, _bytes(dense(array)))
    return memory


def download(device: Device, memory: Memory, type: TensorType) -> Array:
    try:
        array = np.empty(type.shape, type.dtype.numpy)
    except MemoryError:
        raise LimitError(f"out of memory: the host has no room for a copy of {type}") from None
    if array.nbytes:
        device.read(memory.handle, 0, _bytes(array))
    return array


def duplicate(device: Device, memory: Memory, nbytes: int) -> Memory:
    copy = device.allocator.allocate(nbytes, "a copy of an array")
    if nbytes:
        device.copy(memory.handle, copy.handle, nbytes)
    return copy


def resident_weight(device: Device, weight: Weight) -> Memory:
    """All the programs on a device share one copy of each, and the host keeps none for them."""
    key = weight.type, weight.digest
    if (memory := device.weights.get(key)) is None:
        memory = device.weights[key] = upload(device, resident(weight), "weights", is_reusable=False)
    return memory


def _bytes(array: Array) -> Array:
    """The types that NumPy lacks have no buffer protocol."""
    return array.reshape(-1).view(np.uint8)
