"""What the runtime asks of a driver.

A device does its work in the order that it is given, from whichever thread. So memory can go to its next
owner as soon as the last one has queued its work, and the host waits only to read.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Protocol, TypeAlias
from weakref import WeakValueDictionary

from tensorweld.errors import DeviceError, LimitError
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.gpu.memory import Allocator, Handle, Memory
from tensorweld.runtime.gpu.script import Function
from tensorweld.target.gpu import Gpu

DEVICE_VARIABLE: Final = "TENSORWELD_DEVICE"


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
            raise forked(self.gpu.dialect)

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


def forked(backend: str) -> DeviceError:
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
