"""Makes a function of a module and its script."""

import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final

from tensorweld.errors import InternalError
from tensorweld.ir.graph import Aliases, Types
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.memory.buffer import Buffer, Space
from tensorweld.runtime.arguments import check_arguments
from tensorweld.runtime.gpu.control import Action, Control
from tensorweld.runtime.gpu.device import Command, Device, Place, Run
from tensorweld.runtime.gpu.memory import Memory
from tensorweld.runtime.gpu.script import Script
from tensorweld.runtime.gpu.transfer import download, resident_weight, upload
from tensorweld.runtime.weights import Weight

if TYPE_CHECKING:
    from tensorweld.ir import ops

_STATUS: Final = TensorType(DType.I32)


class LoadedProgram:
    """A call's slots are its arguments, its results, any status, the weights and the arena."""

    def __init__(
        self,
        device: Device,
        module: bytes,
        script: Script,
        inputs: Types,
        outputs: Types,
        weights: Sequence[Weight],
        aliases: Aliases,
        check: "ops.Check | None",
    ) -> None:
        self.device = device
        self.script = script
        self._inputs = inputs
        self._outputs = outputs
        self._written = (*outputs, _STATUS) if check else tuple(outputs)
        self._aliases = dict(aliases)
        self._check = check
        self._lock = threading.Lock()  # There is one arena, so a call queues all its work before the next.
        first_weight = len(inputs) + len(self._written)
        self._first_slots = {Space.INPUT: 0, Space.OUTPUT: len(inputs), Space.WEIGHT: first_weight}
        self._arena_slot = first_weight + len(weights)
        with device.active():
            self._kernels = device.load(module, script.functions) if script.functions else None
            self._resident = [resident_weight(device, weight) for weight in weights]
            self._resident.append(device.allocator.allocate(script.arena_bytes, "scratch", is_reusable=False))
            self._fixed = {at: x.handle for at, x in enumerate(self._resident, start=first_weight)}
            self._action = Control(device, self._place, self._prepare).action(script.steps)

    def __call__(self, *arguments: object) -> tuple[Array, ...]:
        return self._call(self._action, arguments)

    def _place(self, buffer: Buffer) -> Place:
        if buffer.space is Space.ARENA:
            return Place(self._arena_slot, buffer.at)
        if buffer.space not in self._first_slots:
            raise InternalError(f"a script cannot name {buffer}")
        return Place(self._first_slots[buffer.space] + buffer.at, 0)

    def _prepare(self, commands: Sequence[Command]) -> Run:
        return self.device.prepare(self._kernels, commands, self._fixed)

    def _call(self, action: Action, arguments: Sequence[object]) -> tuple[Array, ...]:
        device = self.device
        with device.active():
            given = [upload(device, x, "an argument") for x in check_arguments(self._inputs, arguments)]
            results = self._run(action, given)
            return tuple([download(device, x, type) for x, type in zip(results, self._outputs, strict=True)])

    def _run(self, action: Action, given: Sequence[Memory]) -> list[Memory]:
        allocate, aliases = self.device.allocator.allocate, self._aliases
        results = [
            given[aliases[at]] if at in aliases else allocate(type.nbytes, "a result")
            for at, type in enumerate(self._written)
        ]
        handles = [x.handle for x in (*given, *results)]
        handles += self._fixed.values()
        with self._lock:
            action(handles)
        if self._check and (status := int(download(self.device, results.pop(), _STATUS))):
            raise self._check.failure(status).error()
        return results
