"""Gives every slot of a plan its place: an argument, a result, a private buffer or part of the arena."""

from dataclasses import dataclass

from tensorweld.ir import ops
from tensorweld.memory.actions import Action, Slot
from tensorweld.memory.buffer import PRIVATE_BYTES, Buffer, Space
from tensorweld.memory.packing import height, pack
from tensorweld.memory.slots import Scope, SlotTable
from tensorweld.plan.steps import Plan


@dataclass(frozen=True, slots=True)
class Layout:
    actions: list[Action]
    arena_bytes: int
    weights: list[ops.Constant]


def assign_memory(plan: Plan) -> Layout:
    inputs, outputs = (
        [Slot(value.type.nbytes, 0, Buffer(space, at, value.type.nbytes)) for at, value in enumerate(values)]
        for space, values in ((Space.INPUT, plan.graph.parameters), (Space.OUTPUT, plan.graph.results))
    )
    for result, parameter in plan.aliases:
        outputs[result] = inputs[parameter]
    table = SlotTable()
    actions = Scope(table, plan, inputs, [parameter for _, parameter in plan.aliases]).deliver(outputs)
    shared, stack = [], 0
    for slot in table.slots:
        if slot.root is not slot:
            continue
        if slot.nbytes <= PRIVATE_BYTES and stack + slot.nbytes <= plan.stack_bytes:
            slot.place = Buffer(Space.PRIVATE, stack, slot.nbytes)
            stack += max(slot.nbytes, 8)
        else:
            shared.append(slot)
    offsets = pack(shared)
    for slot, offset in offsets.items():
        slot.place = Buffer(Space.ARENA, offset, slot.nbytes)
    return Layout(actions, height(offsets), list(table.weights))
