"""Makes a function of a module and its script.

The host follows the script's loops and branches, and gives the device the straight runs between them.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Final, TypeAlias

import numpy as np

from tensorweld.backends.gpu.runtime.arrays import DeviceArray, already_on, parts_of
from tensorweld.backends.gpu.runtime.device import (
    Command,
    Device,
    Handle,
    Memory,
    Place,
    Run,
    download,
    duplicate,
    resident_weight,
    upload,
)
from tensorweld.backends.gpu.runtime.script import Case, Copy, Launch, Repeat, Script, Step, While
from tensorweld.errors import ArgumentError, InternalError
from tensorweld.ir.graph import Aliases, Types
from tensorweld.ir.types import DType, TensorType
from tensorweld.runtime.arguments import check_argument, check_count
from tensorweld.runtime.weights import Weight
from tensorweld.schedule.buffer import Buffer, Space

if TYPE_CHECKING:
    from tensorweld.ir import ops


Action: TypeAlias = Callable[[Sequence[Handle]], None]


_STATUS: Final = TensorType(DType.I32)


class Control:
    """Makes closures of steps, so that a call decides nothing that could have been decided before."""

    def __init__(
        self,
        device: Device,
        place: Callable[[Buffer], Place],
        straight: Callable[[Sequence[Command]], Action],
    ) -> None:
        self._device = device
        self._place = place
        self._straight = straight

    def action(self, steps: Sequence[Step]) -> Action:
        actions: list[Action] = []
        commands: list[Command] = []
        for step in _unrolled(steps, self._device.run_length):
            if isinstance(step, Launch | Copy):
                commands.append(command_of(step, self._place))
                continue
            if commands:
                actions.append(self._straight(commands))
                commands = []
            actions.append(self._decision(step))
        if commands:
            actions.append(self._straight(commands))

        def each(handles: Sequence[Handle]) -> None:
            for action in actions:
                action(handles)

        return actions[0] if len(actions) == 1 else each

    def _decision(self, step: Repeat | While | Case) -> Action:
        if isinstance(step, Case):
            index, branches = self._reader(step.index), [self.action(x) for x in step.branches]
            return lambda handles: branches[min(index(handles), len(branches) - 1)](handles)
        if isinstance(step, Repeat):
            return _repeat(step.count, self.action(step.body))
        condition, body = self.action(step.condition), self.action(step.body)
        flag = self._reader(Buffer(step.flag.space, step.flag.at, 1))

        def loop(handles: Sequence[Handle]) -> None:
            condition(handles)
            while flag(handles):
                body(handles)
                condition(handles)

        return loop

    def _reader(self, buffer: Buffer) -> Callable[[Sequence[Handle]], int]:
        device, (slot, offset), data = self._device, self._place(buffer), np.empty(buffer.nbytes, np.uint8)

        def read(handles: Sequence[Handle]) -> int:
            device.read(handles[slot], offset, data)
            return int.from_bytes(data.data, "little")

        return read


def command_of(step: Launch | Copy, place: Callable[[Buffer], Place]) -> Command:
    if isinstance(step, Launch):
        return Command(step.function, tuple(map(place, step.buffers)))
    return Command(None, (place(step.source), place(step.destination)), step.source.nbytes)


def _repeat(count: int, body: Action) -> Action:
    def repeat(handles: Sequence[Handle]) -> None:
        for _ in range(count):
            body(handles)

    return repeat


def _unrolled(steps: Sequence[Step], length: int) -> list[Step]:
    """Counted loops with straight bodies take several turns at once, and short ones are no longer loops."""
    unrolled: list[Step] = []
    for step in steps:
        if isinstance(step, Launch) and not step.function.blocks:
            continue
        if not isinstance(step, Repeat):
            unrolled.append(step)
        elif step.count > 0 and (body := _unrolled(step.body, length)):
            is_straight = all(isinstance(x, Launch | Copy) for x in body)
            turns = max(1, length // len(body)) if is_straight else 1
            count, rest = divmod(step.count, turns)
            unrolled += [Repeat(count, tuple(body * turns))] if count > 1 else body * turns * count
            unrolled += body * rest
    return unrolled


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

    def __call__(self, *arguments: object) -> tuple[Any, ...]:
        """The results stay on the device if any argument is there."""
        return self._call(self._action, arguments)

    def profile(self, *arguments: object) -> dict[Command, list[float]]:
        """Makes one call, and gives the seconds of each time that a command ran."""
        times: dict[Command, list[float]] = defaultdict(list)

        def timing(commands: Sequence[Command]) -> Action:
            run = self._prepare(commands)

            def timed(handles: Sequence[Handle]) -> None:
                for command, seconds in zip(commands, run.timed(handles), strict=True):
                    times[command].append(seconds)

            return timed

        with self.device.active():
            self._call(Control(self.device, self._place, timing).action(self.script.steps), arguments)
        return times

    def command(self, step: Launch | Copy) -> Command:
        return command_of(step, self._place)

    def _place(self, buffer: Buffer) -> Place:
        if buffer.space is Space.ARENA:
            return Place(self._arena_slot, buffer.at)
        if buffer.space not in self._first_slots:
            raise InternalError(f"a script cannot name {buffer}")
        return Place(self._first_slots[buffer.space] + buffer.at, 0)

    def _prepare(self, commands: Sequence[Command]) -> Run:
        return self.device.prepare(self._kernels, commands, self._fixed)

    def _call(self, action: Action, arguments: Sequence[object]) -> tuple[Any, ...]:
        device = self.device
        check_count(self._inputs, arguments)
        with device.active():
            there = [already_on(device, x) for x in arguments]
            given = [self._memory(at, x, there[at]) for at, x in enumerate(arguments)]
            lent = [x for x in given if x.is_shared]
            if lent:  # DLPack orders streams only at the moment of sharing, and the lender may have gone on.
                device.wait_for_others()
            try:
                results = self._run(action, self._safe_to_write(given))
            finally:
                if lent:
                    device.wait()
            pairs = zip(results, self._outputs, strict=True)
            if there.count(None) == len(there):
                return tuple([download(device, *pair) for pair in pairs])
        donated = {id(given[at]): there[at] for at in self._aliases.values() if there[at] is not None}
        return tuple(
            [donated[id(x)] if id(x) in donated else DeviceArray(device, x, type) for x, type in pairs]
        )

    def _memory(self, at: int, argument: object, there: DeviceArray | None) -> Memory:
        wanted = self._inputs[at]
        if there is None:
            return upload(self.device, check_argument(at, wanted, argument), "an argument")
        memory, type = parts_of(there)
        if type != wanted:
            raise ArgumentError(f"argument {at + 1} must be {wanted}, but got {type}")
        return memory

    def _safe_to_write(self, given: list[Memory]) -> list[Memory]:
        """A donated argument is copied if another may share its memory."""
        if not self._aliases:
            return given
        safe, counts = list(given), Counter(map(id, given))
        shared = [x for x in given if x.is_shared]
        for at in self._aliases.values():
            x = given[at]
            others = (y for y in shared if x.is_shared and y is not x)
            if counts[id(x)] > 1 or any(-y.nbytes < y.handle - x.handle < x.nbytes for y in others):
                safe[at] = duplicate(self.device, x, self._inputs[at].nbytes)
        return safe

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
