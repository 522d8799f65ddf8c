"""Device memory. Drivers are slow to allocate and wait to free, so what a call used is kept for the next."""

import contextlib
import gc
import os
import sys
import threading
from collections import deque
from typing import TYPE_CHECKING, Any, Final, TypeAlias

from tensorweld.errors import TensorweldError
from tensorweld.target.gpu import VECTOR_BYTES

if TYPE_CHECKING:
    from tensorweld.runtime.gpu.device import Device

Handle: TypeAlias = Any  # An address in CUDA, and a memory object in OpenCL.

KEPT_SHARE: Final = 8  # Of the device's memory, at most one part in this many is kept unused.
KEPT_SIZES: Final = 256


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
                # Nobody could catch an error here. A device that has failed says so again at its next use.
                with contextlib.suppress(TensorweldError):
                    self._settle(self._device.memory_bytes // KEPT_SHARE)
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
