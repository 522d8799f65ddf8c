"""Decides which weights are compiled in as constants, and notices when they change."""

import operator
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, Final

import torch

from tensorweld.bridges.torch.fingerprints import TURNS, Fingerprints
from tensorweld.bridges.torch.tensors import TorchTensor
from tensorweld.driver.notices import warn
from tensorweld.frontends.aten.layouts import Layout

CHANGES_OF_ONE: Final = 3  # At this many changes, a weight becomes an ordinary input.
CHANGES_IN_ALL: Final = 6  # At this many, they all do.

_ADDRESS: Final = torch.Tensor.data_ptr
_VERSION: Final = operator.attrgetter("_version")


class Snapshot:
    """One state of the weights at some positions of a graph's arguments, and the code compiled for it.

    It does not keep the weights alive. It expires when one is freed, since another may get its address.
    """

    def __init__(self, arguments: Sequence[Any], positions: Sequence[int]) -> None:
        self.positions = positions
        self.compiled: dict[Any, Any] = {}
        self.expired = False
        tensors = [arguments[at] for at in positions]
        self._addresses = list(map(_ADDRESS, tensors))
        self._versions = list(map(_VERSION, tensors))
        self._storages = [weakref.ref(x.untyped_storage(), self._expire) for x in tensors]
        self._fingerprints = Fingerprints(tensors)

    def _expire(self, _: object = None) -> None:
        self.expired = True
        self.compiled = {}

    def matches(self, arguments: Sequence[Any]) -> bool:
        tensors = [arguments[at] for at in self.positions]
        if self.expired or list(map(_ADDRESS, tensors)) != self._addresses:
            return False  # They may be the weights of another instance of the module.
        if list(map(_VERSION, tensors)) != self._versions or not self._fingerprints.still_hold():
            self._expire()
        elif not self._fingerprints.next_share_holds():
            self._expire()
            warn(
                "a frozen weight was written in a way that PyTorch does not count, as through `.data`, and "
                f"up to {TURNS - 1} calls may have used its old value; write to the parameter itself under "
                '`torch.no_grad()`, or pass options={"freeze": False}'
            )
        return not self.expired

    def changed(self, arguments: Sequence[Any]) -> list[int]:
        """The positions whose weights differ."""
        tensors = [arguments[at] for at in self.positions]
        kept = [
            _can_freeze(x) and _ADDRESS(x) == address and _VERSION(x) == version
            for x, address, version in zip(tensors, self._addresses, self._versions, strict=True)
        ]
        written = self._fingerprints.changed(kept)
        return [at for index, at in enumerate(self.positions) if index in written or not kept[index]]


def _can_freeze(x: TorchTensor) -> bool:
    """A tensor made in inference mode has no version, so most writes to it would go unnoticed."""
    return not x.is_inference() and x.numel() > 0 and Layout(tuple(x.shape), x.stride()).is_dense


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
                'changing; options={"freeze": False} would save the compilations so far'
            )
        self._positions = steady
