"""Writes a function's blocks out as code again, in two ways.

The *entry* has the function's own parameters, and runs until it comes to a loop or to a test that is traced.
It then gives its variables to a hook, and returns what that does. The *resumable* code takes all the
variables, a block to start at and the blocks to stop at, and returns the place where it stopped and the
variables. A place is the number of a block that is yet to run, or `~number` if only its test is left.
"""

import dis
import inspect
import types
from collections.abc import Iterator
from typing import Any, Final

from bytecode import Bytecode
from bytecode.instr import FreeVar, Instr, Label, TryBegin, TryEnd

from tensorweld.numpy.flow import hooks
from tensorweld.numpy.flow.blocks import RESULT, TEST, Block, Step, calling, instructions
from tensorweld.numpy.flow.forms import UNBOUND
from tensorweld.numpy.flow.structure import Structure, stack_variable

_START: Final = ".start"
_STOPS: Final = ".stops"
_JUMP_IF: Final = "POP_JUMP_IF_TRUE" if "POP_JUMP_IF_TRUE" in dis.opmap else "POP_JUMP_FORWARD_IF_TRUE"
_LOAD_CELL: Final = "LOAD_CLOSURE" if dis.opmap["LOAD_CLOSURE"] < 256 else "LOAD_FAST"
_SPARE_STACK: Final = 8


def entry_code(structure: Structure, take_over: hooks.Hook) -> types.CodeType:
    """The hook is given the place, the variables and the closure."""
    writer, free = _Writer(structure, is_resumable=False), structure.code.co_freevars
    for name in structure.variables[len(structure.listing.argnames) :]:
        writer.add(("LOAD_CONST", UNBOUND), ("STORE_FAST", name))
    writer.add_blocks()
    writer.add(*((_LOAD_CELL, FreeVar(name)) for name in free), ("BUILD_TUPLE", len(free)))
    writer.add(("BUILD_TUPLE", 3), *calling(take_over), ("RETURN_VALUE",))
    return writer.finish()


def resumable_code(structure: Structure) -> types.CodeType:
    writer = _Writer(structure, is_resumable=True)
    writer.add_dispatch()
    writer.add_blocks()
    writer.add(("BUILD_TUPLE", 2), ("RETURN_VALUE",))
    listing = writer.listing
    listing.argnames = [*structure.variables, _START, _STOPS]
    listing.argcount, listing.posonlyargcount, listing.kwonlyargcount = len(listing.argnames), 0, 0
    listing.flags = type(listing.flags)(listing.flags & ~(inspect.CO_VARARGS | inspect.CO_VARKEYWORDS))
    return writer.finish()


class _Writer:
    def __init__(self, structure: Structure, is_resumable: bool) -> None:
        self._structure, self._is_resumable = structure, is_resumable
        self.listing = Bytecode()
        self.listing._copy_attr_from(structure.listing)
        self.listing.cellvars = []
        self._items: list[Any] = []
        self._location: Any = None
        self._tops = {block: Label() for block in structure.blocks}
        self._insides = {block: Label() for block in structure.blocks}  # Past the test of whether to stop.
        self._landings = {x.handler.block: Label() for x in structure.blocks if x.handler}
        self._stopped = Label()
        self._stops: list[tuple[Label, int, tuple[str, ...], Any]] = []
        free = len(structure.code.co_freevars)
        self.add(*[("COPY_FREE_VARS", free)] * bool(free), ("RESUME", 0))

    def add(self, *steps: Step) -> None:
        self._items += instructions(list(steps), self._location)

    def add_dispatch(self) -> None:
        starts = {block: Label() if block.stack else self._insides[block] for block in self._structure.blocks}
        for block, label in starts.items():
            self.add(("LOAD_FAST", _START), ("LOAD_CONST", block), ("IS_OP", 0), (_JUMP_IF, label))
        for block in filter(lambda x: x.stack, starts):
            self._items.append(starts[block])
            for depth, item in enumerate(block.stack):
                self.add(("PUSH_NULL",) if item == "null" else ("LOAD_FAST", stack_variable(depth)))
            self.add(("JUMP_FORWARD", self._insides[block]))

    def add_blocks(self) -> None:
        """It goes on with the place and a list of the variables on the stack."""
        structure, assigned = self._structure, self._structure.assigned()
        with_offset = {x.handler.block for x in structure.blocks if x.handler and x.handler.has_offset}
        for block in structure.blocks:
            self._location = block.location or self._location
            self._items += [self._landings[block]] if block in self._landings else []
            if block in with_offset:  # What Python would push is no object, so no variable could hold it.
                self.add(("LOAD_CONST", 0), ("SWAP", 2))
            self._items.append(self._tops[block])
            if self._is_resumable:
                self.add(("LOAD_CONST", block), ("LOAD_FAST", _STOPS), ("CONTAINS_OP", 0))
                self.add((_JUMP_IF, self._stop(block.number, block.stack)))
            self._items.append(self._insides[block])
            self._add_code(block, set(assigned.get(block, ())))
            self._add_exits(block)
        for label, place, stack, location in self._stops:
            self._location = location
            self._items.append(label)
            for depth, item in reversed(list(enumerate(stack))):  # A NULL can be stored, but not popped.
                self.add(("STORE_FAST", ".null" if item == "null" else stack_variable(depth)))
            self.add(("LOAD_CONST", place), ("JUMP_FORWARD", self._stopped))
        self._items.append(self._stopped)
        self.add(*(("LOAD_FAST", name) for name in structure.variables))
        self.add(("BUILD_LIST", len(structure.variables)))

    def _stop(self, place: int, stack: tuple[str, ...]) -> Label:
        self._stops.append((Label(), place, stack, self._location))
        return self._stops[-1][0]

    def _add_code(self, block: Block, assigned: set[str]) -> None:
        code = list(self._checked(block, assigned))
        if code and (handler := block.handler):
            start = TryBegin(self._landings[handler.block], False, handler.depth)
            self._items += [start, *code, TryEnd(start)]
        else:
            self._items += code

    def _checked(self, block: Block, assigned: set[str]) -> Iterator[Instr]:
        """With a test after each read of a variable that may have no value."""
        is_clearing = False
        for instr in block.code:
            name = instr.arg
            if isinstance(name, hooks.Unchecked):
                yield Instr("LOAD_FAST", name.name, location=instr.location)
                continue
            yield instr
            if instr.name == "STORE_FAST" and isinstance(name, str):
                assigned.discard(name) if is_clearing or name in self._structure.hidden else assigned.add(
                    name
                )
            elif instr.name == "LOAD_FAST" and isinstance(name, str) and name not in assigned:
                yield from instructions(calling(hooks.checking(name)), instr.location)
            is_clearing = name is UNBOUND

    def _add_exits(self, block: Block) -> None:
        structure = self._structure
        if block is structure.end:
            self.add(("LOAD_FAST", RESULT), ("RETURN_VALUE",))
        elif block in structure.entries and not self._is_resumable:
            self.add(("JUMP_FORWARD", self._stop(block.number, block.stack)))
        elif len(block.exits) == 2:
            for answer, target in zip((True, False), block.exits, strict=True):
                self.add(("LOAD_FAST", TEST), ("LOAD_CONST", answer), ("IS_OP", 0))
                self.add((_JUMP_IF, self._tops[target]))
            self.add(("JUMP_FORWARD", self._stop(~block.number, block.exits[0].stack)))
        elif block.exits and block.exits[0].number != block.number + 1:
            way = "JUMP_BACKWARD" if block in structure.latches else "JUMP_FORWARD"
            self.add((way, self._tops[block.exits[0]]))

    def finish(self) -> types.CodeType:
        code = self._structure.code
        self.listing.extend(self._items)
        depth = code.co_stacksize + len(self._structure.variables) + len(code.co_freevars) + _SPARE_STACK
        return self.listing.to_code(stacksize=depth, compute_exception_stack_depths=False)
