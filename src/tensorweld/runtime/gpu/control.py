"""Follows a script's loops and branches on the host, and gives the device the straight runs between them."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tensorweld.memory.buffer import Buffer
from tensorweld.runtime.gpu.device import Command, Device, Place
from tensorweld.runtime.gpu.memory import Handle
from tensorweld.runtime.gpu.script import Case, Copy, Launch, Repeat, Step, While

Action: TypeAlias = Callable[[Sequence[Handle]], None]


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
