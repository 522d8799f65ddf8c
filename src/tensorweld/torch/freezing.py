"""With `freeze=True`, decides which weights are compiled in, and notices the changes that PyTorch counts."""

import ctypes
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, Final

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tensorweld.errors import warn
from tensorweld.torch.private import version_of
from tensorweld.torch.tensors import TorchTensor, layout_of

CHANGES_OF_ONE: Final = 3  # At this many changes, a weight becomes an ordinary input.
CHANGES_IN_ALL: Final = 6  # At this many, they all do.

_ADDRESS: Final = torch.Tensor.data_ptr


class Snapshot:
    """One state of the weights at some positions of a graph's arguments, and the code compiled for it.

    It does not keep the weights alive. It expires when one is freed, since another may get its address.
    """

    def __init__(self, arguments: Sequence[Any], positions: Sequence[int]) -> None:
        self.positions = positions
        self.function: Callable[..., Any] | None = None
        self.expired = False
        tensors = [arguments[at] for at in positions]
        self._addresses = list(map(_ADDRESS, tensors))
        self._versions = list(map(version_of, tensors))
        self._storages = [weakref.ref(x.untyped_storage(), self._expire) for x in tensors]
        # Batch norm updates its running statistics without counting, so their bytes are compared.
        self._statistics = {
            _ADDRESS(x): ctypes.string_at(_ADDRESS(x), x.nbytes)
            for x in tensors
            if x.dim() == 1 and not isinstance(x, torch.nn.Parameter)
        }
        self._written: set[int] = set()  # The addresses of weights that changed with no new version.
        if positions:
            _watched().add(self)

    def _expire(self, _: object = None) -> None:
        self.expired = True
        self.function = None

    def note_writes(self, addresses: Collection[int]) -> None:
        if addresses and (own := set(addresses).intersection(self._addresses)):
            self._written |= own
            self._expire()

    def matches(self, arguments: Sequence[Any]) -> bool:
        if not self.positions:
            return True
        tensors = [arguments[at] for at in self.positions]
        if self.expired or list(map(_ADDRESS, tensors)) != self._addresses:
            return False  # They may be the weights of another instance of the module.
        self.note_writes(
            [at for at, old in self._statistics.items() if ctypes.string_at(at, len(old)) != old]
        )
        if list(map(version_of, tensors)) != self._versions:
            self._expire()
        return not self.expired

    def changed(self, arguments: Sequence[Any]) -> list[int]:
        """The positions whose weights differ."""
        return [
            at
            for at, address, version in zip(self.positions, self._addresses, self._versions, strict=True)
            if not _can_freeze(x := arguments[at])
            or (_ADDRESS(x), version_of(x)) != (address, version)
            or address in self._written
        ]


@functools.cache
def _watched() -> weakref.WeakSet[Snapshot]:
    """The snapshots that hear of each step of a fused optimizer, whose writes PyTorch does not count."""
    snapshots: weakref.WeakSet[Snapshot] = weakref.WeakSet()

    def after_step(optimizer: Any, *_: object) -> None:
        if not torch.compiler.is_compiling():  # A compiled step is counted.
            fused = (group["params"] for group in optimizer.param_groups if group.get("fused"))
            addresses = {_ADDRESS(x) for parameters in fused for x in parameters if x.grad is not None}
            for snapshot in list(snapshots):
                snapshot.note_writes(addresses)

    register_optimizer_step_post_hook(after_step)
    return snapshots


def _can_freeze(x: TorchTensor) -> bool:
    """A tensor made in inference mode has no version, so most writes to it would go unnoticed."""
    return not x.is_inference() and x.numel() > 0 and layout_of(x).is_dense


class Freezer:
    """The snapshots of one graph's weights. Several instances of a module may share the graph."""

    def __init__(self, positions: Sequence[int]) -> None:
        self._positions = positions
        self._snapshots: list[Snapshot] = []
        self._changes: Counter[int] = Counter()
        self._changes_in_all = 0

    def find(self, arguments: Sequence[Any]) -> Snapshot | None:
        for snapshot in self._snapshots:
            if snapshot.matches(arguments):
                return snapshot
        return None

    def take(self, arguments: Sequence[Any]) -> Snapshot:
        if self._snapshots:
            self._count(self._snapshots[-1].changed(arguments))
        snapshot = Snapshot(arguments, [at for at in self._positions if _can_freeze(arguments[at])])
        self._snapshots = [*(each for each in self._snapshots if not each.expired), snapshot]
        return snapshot

    def _count(self, changed: Sequence[int]) -> None:
        self._changes.update(changed)
        self._changes_in_all += 1
        steady = [at for at in self._positions if self._changes[at] < CHANGES_OF_ONE]
        steady = steady if self._changes_in_all < CHANGES_IN_ALL else []
        if thawed := len(self._positions) - len(steady):
            warn(
                f"tensorweld no longer compiles in {thawed} of this graph's weights, because they keep "
                'changing; leaving out the option "freeze" would save the compilations so far'
            )
        self._positions = steady
