"""Keeps Python's meaning for arrays that a loop rebinds, although the program gives each its own memory.

An array that is only read may have any number of names. One that is written to must have one name in the
body. If the body only exchanges such arrays, as in `u, v = v, u`, each is followed by a number, and is
written back to where it came from when the loop ends.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from tensorweld.ir.types import DType, TensorType
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.array import Traced
from tensorweld.numpy.conversion import tensor
from tensorweld.numpy.errors import refuse
from tensorweld.numpy.flow.branches import may_share
from tensorweld.numpy.flow.forms import DEAD, are_same
from tensorweld.numpy.trace import Buffer, Scope, active

_FIX: Final = "start the loop from a copy, as in `u = u.copy()`"
_HANDED_ON: Final = ("a loop wrote to this array by a name that it then gave to another", _FIX)


class Carry(NamedTuple):
    """Any of the arrays may be DEAD."""

    start: Any
    given: Any
    parameter: Tensor
    end: Any

    @property
    def is_written(self) -> bool:
        buffer = None if self.given is DEAD else self.given.buffer
        return buffer is not None and (buffer.contents is not self.parameter or bool(buffer.doubt))


class Sharing:
    def __init__(self, scope: Scope, carries: Sequence[Carry], is_sure: bool) -> None:
        """It `is_sure` if the loop takes at least one step."""
        self._scope, self._carries, self._is_sure = scope, carries, is_sure
        self._all = range(len(carries))
        # The carries whose arrays each one may hold in the next step.
        self._from = [{at for at in self._all if may_share(x.end, carries[at].given)} for x in carries]
        self._written = self._spread({at for at in self._all if carries[at].is_written})
        self._pairs = self._find_pairs()
        self._outer = self._find_outer()
        self._exchanged = self._find_exchanged()
        self._check()

    def _spread(self, found: set[int]) -> set[int]:
        """With all the carries whose arrays may come to these."""
        for _ in self._all:
            found = found.union(*(self._from[at] for at in found))
        return found

    def _find_pairs(self) -> set[tuple[int, int]]:
        """The carries that may share memory at the start of a step."""
        pairs = list(itertools.permutations(enumerate(self._carries), 2))
        found = {(i, j) for (i, x), (j, y) in pairs if may_share(x.start, y.start) or may_share(x.end, y.end)}
        outer = self._find_outer()
        found |= {
            (i, j) for (i, _), (j, _) in pairs if self._returned(i) & outer[j] or self._returned(j) & outer[i]
        }
        for _ in pairs:
            found |= {
                (i, j)
                for (i, _), (j, _) in pairs
                if not found.isdisjoint(itertools.product(self._from[i], self._from[j]))
            }
        return found

    def _returned(self, at: int) -> set[Buffer]:
        """The arrays from outside that the body may put in a carry."""
        end, outside = self._carries[at].end, [None, *active().scope.outwards()]
        return set() if end is DEAD else {x for x in end.buffer.aliases if x.scope in outside}

    def _own(self, at: int) -> set[Buffer]:
        start = self._carries[at].start
        return self._returned(at) | (set() if start is DEAD else start.buffer.aliases)

    def _find_outer(self) -> list[set[Buffer]]:
        """The arrays from outside that each carry may hold in some step."""
        return [set[Buffer]().union(*map(self._own, self._spread({at}))) for at in self._all]

    def _find_exchanged(self) -> dict[int, int]:
        """For each written carry, the one whose array it gets, if they are all only exchanged."""
        found = {
            to: at
            for to, at in itertools.product(self._written, repeat=2)
            if are_same(self._carries[to].end, self._carries[at].given)
        }
        for _ in self._all:
            found = {to: at for to, at in found.items() if at in found and to in found.values()}
        return found

    def _check(self) -> None:
        scope = self._scope
        for at, carry in enumerate(self._carries):
            is_shared = carry.given is not DEAD and not self._outer[at].isdisjoint(scope.written)
            if at in self._written:
                is_shared |= any(
                    at in pair and self._carries[sum(pair) - at].given is not DEAD for pair in self._pairs
                )
                is_shared |= bool(self._returned(at)) or not self._outer[at].isdisjoint(scope.borrowed)
                for buffer in self._outer[at]:
                    if buffer.leaf is not None and at not in self._exchanged:
                        raise refuse(*_HANDED_ON)
            if is_shared:
                raise refuse(
                    "the loop writes to an array that it knows by two names, and rebinds one of them", _FIX
                )

    def unseen(self) -> list[Buffer]:
        """The written arrays that are still constants, so that a read by another name has left no trace."""
        found = {buffer for at in self._written for buffer in self._outer[at]}
        return [buffer for buffer in found if not isinstance(buffer.contents, Tensor)]

    def starts(self) -> list[Tensor]:
        return [tensor(at, np.int32) for at in self._exchanged]

    def carried(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters and the results that say where each exchanged array came from."""
        b = active().builder
        own = {at: Tensor(b, b.parameter(TensorType(DType.I32))) for at in self._exchanged}
        return list(own.values()), [own[at] for at in self._exchanged.values()]

    def finish(self, results: Sequence[Traced], origins: Sequence[Tensor]) -> None:
        trace, carries = active(), self._carries
        for at in self._written:
            start = carries[at].start
            if at not in self._exchanged:
                for buffer in start.buffer.aliases:
                    trace.distrust(buffer, _HANDED_ON)
                continue
            value = results[at].read()
            for other, origin in zip(self._exchanged, origins, strict=True):
                if other != at and at in self._spread({other}):
                    value = t.where((origin == at).broadcast(start.shape, ()), results[other].read(), value)
            start.write(value)
        for at, result in enumerate(results):
            held = self._outer[at]
            if self._is_sure:
                held = self._returned(at).union(*(self._outer[each] for each in self._from[at]))
            for buffer in held:
                result.buffer.may_be(buffer)
        for i, j in self._pairs:
            results[i].buffer.may_be(results[j].buffer)
