"""Reads a code object into basic blocks, in a form that is the same for every version of Python.

Each test becomes a store to one variable, and so does the result. A cell is an object in an ordinary
variable, and one with no value holds UNBOUND. So all the state of a frame can be read and set.
"""

import dis
import inspect
import sys
import types
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Final, Literal, NamedTuple, TypeAlias

from bytecode import Bytecode
from bytecode.instr import CellVar, Compare, FreeVar, Instr, Label, TryBegin, TryEnd

from tensorweld.numpy.flow import hooks
from tensorweld.numpy.flow.forms import UNBOUND

TEST: Final = ".test"
RESULT: Final = ".result"
_TOTAL: Final = ".total"
_STEP: Final = ".step"
_NULL_IS_LAST: Final = sys.version_info >= (3, 13)  # Whether a call's NULL goes above its function.
_CLEANUP: Final = (
    0 if sys.version_info < (3, 12) else 1 if sys.version_info < (3, 13) else 2
)  # After a `for`.
_TO_BOOL: Final = 16  # Marks a comparison whose result is made a bool.
_NOTHING: Final = frozenset({"COPY_FREE_VARS", "NOP", "NOT_TAKEN", "RESUME"})
_LEAVING: Final = frozenset({"RAISE_VARARGS", "RERAISE"})

# What the stack holds at one place: any object, a call's NULL, or the `__exit__` of a `with`.
Item: TypeAlias = Literal["object", "null", "exit"]
Step: TypeAlias = tuple[Any, ...]  # The name of an instruction, and any argument.


class Handler(NamedTuple):
    block: "Block"
    depth: int
    has_offset: bool


@dataclass(eq=False, slots=True)
class Block:
    """With two `exits`, it goes to the first if TEST is true. With none, it raises or is the end."""

    code: list[Instr] = field(default_factory=list)
    exits: list["Block"] = field(default_factory=list)
    handler: Handler | None = None
    stack: tuple[Item, ...] = ()  # At its start.
    location: Any = None  # Of its last instruction.
    is_for: bool = False  # It only takes the next item from the iterator on the stack.
    number: int = 0

    @property
    def successors(self) -> list["Block"]:
        return [*self.exits, self.handler.block] if self.handler else self.exits

    @property
    def withs(self) -> int:
        """How many `with` statements it starts in."""
        return self.stack.count("exit")

    @property
    def final_stack(self) -> tuple[Item, ...]:
        stack = list(self.stack)
        for instr in self.code:
            _simulate(instr, stack)
        return tuple(stack)


def calling(hook: hooks.Hook) -> list[Step]:
    """Applies it to the top of the stack. Unlike a call, a subscript is written alike in most versions."""
    subscript = ("BINARY_SUBSCR",) if "BINARY_SUBSCR" in dis.opmap else ("BINARY_OP", 26)
    return [("LOAD_CONST", hook), ("SWAP", 2), subscript]


def instructions(steps: list[Step], location: Any) -> list[Instr]:
    return [Instr(*step, location=location) for step in steps]


class Reader:
    """`first` is where the function starts, and `end` is where it goes to return RESULT.

    A generator expression becomes a function that also takes a total and a step. For each item it sets
    `total, is_done = step(total, item)`, and it returns the last total.
    """

    def __init__(self, code: types.CodeType) -> None:
        self.listing = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
        self.first = self._block = Block()
        self.end = Block()
        self.hidden: set[str] = set()  # The variables of comprehensions, which are put back afterwards.
        self._labelled: dict[Label, Block] = {}
        self._open: dict[Label, int] = {}  # The end of each `for` around here, and what to skip after it.
        self._skipping = 0
        self._is_folding = bool(code.co_flags & inspect.CO_GENERATOR)
        if self._is_folding:
            self.listing.argnames += [_TOTAL, _STEP]
            self.listing.argcount += 2
            self.listing.flags = type(self.listing.flags)(self.listing.flags & ~inspect.CO_GENERATOR)
        for item in self.listing:
            self._read(item)
        self._find_stacks()

    def _at(self, label: Label) -> Block:
        return self._labelled.setdefault(label, Block())

    def _go_on(self, following: Block, *exits: Block) -> None:
        self._block.exits, following.handler = list(exits), self._block.handler
        self._block = following

    def _add(self, steps: list[Step], instr: Instr) -> None:
        self._block.code += instructions(steps, instr.location)

    def _read(self, item: Any) -> None:
        if isinstance(item, Label):
            self._go_on(self._at(item), self._at(item))
            self._skipping = self._open.pop(item, 0)
        elif isinstance(item, TryBegin | TryEnd):
            self._go_on(following := Block(), following)
            following.handler = (
                self._handler(item) if isinstance(item, TryBegin) and not self._is_folding else None
            )
        elif self._skipping:
            self._skipping -= 1
        elif item.name not in _NOTHING:
            self._block.location = item.location
            self._jump(item) if item.has_jump() else self._plain(item)

    def _handler(self, start: Any) -> Handler:
        return Handler(self._at(start.target), start.stack_depth, start.push_lasti)

    def _plain(self, instr: Instr) -> None:
        if instr.name in ("RETURN_GENERATOR", "YIELD_VALUE"):
            self._fold(instr)
            return
        if instr.name.startswith("RETURN_"):
            given: list[Step] = [("LOAD_CONST", instr.arg)] if instr.name == "RETURN_CONST" else []
            given += [("POP_TOP",), ("LOAD_FAST", _TOTAL)] * self._is_folding
            self._add([*given, ("STORE_FAST", RESULT)], instr)
            self._go_on(Block(), self.end)
            return
        if instr.name == "LOAD_FAST_AND_CLEAR":
            self.hidden.add(_name(instr.arg))
        steps = _rewritten(instr.name, instr.arg)
        self._block.code += [instr] if steps is None else instructions(steps, instr.location)
        if instr.name in _LEAVING:
            self._go_on(Block())

    def _fold(self, instr: Instr) -> None:
        """Each of these instructions leaves what was sent to the generator."""
        if instr.name == "YIELD_VALUE":
            state = [("LOAD_FAST", _TOTAL), ("LOAD_FAST", _STEP), ("BUILD_TUPLE", 3)]
            stores = [("UNPACK_SEQUENCE", 2), ("STORE_FAST", _TOTAL), ("STORE_FAST", TEST)]
            self._add([*state, *calling(hooks.FOLD), *stores], instr)
            leave = [*[("POP_TOP",)] * len(self._open), ("LOAD_FAST", _TOTAL), ("STORE_FAST", RESULT)]
            self._go_on(
                following := Block(), Block(instructions(leave, instr.location), [self.end]), following
            )
        self._add([("LOAD_CONST", None)], instr)

    def _jump(self, instr: Any) -> None:
        name, target, following = instr.name, self._at(instr.arg), Block()
        if instr.is_uncond_jump():
            self._go_on(following, target)
        elif name == "FOR_ITER":
            self._open[instr.arg] = _CLEANUP
            self._go_on(header := Block(location=instr.location, is_for=True), header)
            is_more = [("COPY", 1), ("LOAD_CONST", hooks.DONE), ("IS_OP", 1), ("STORE_FAST", TEST)]
            self._add([("COPY", 1), *calling(hooks.NEXT), *is_more], instr)
            done = Block(instructions([("POP_TOP",)] * 2, instr.location), [target], self._block.handler)
            self._go_on(following, following, done)
        else:
            keeps, is_none = name.endswith("_OR_POP"), name.endswith("NONE")
            test = calling(hooks.IS_NONE if is_none else hooks.BOOL)
            self._add([*[("COPY", 1)] * keeps, *test, ("STORE_FAST", TEST)], instr)
            jumps_if = "NOT_NONE" not in name if is_none else "TRUE" in name
            self._go_on(following, *((target, following) if jumps_if else (following, target)))
            self._add([("POP_TOP",)] * keeps, instr)

    def _find_stacks(self) -> None:
        seen, pending = {self.first}, [self.first]
        while pending:
            block = pending.pop()
            stacks = dict.fromkeys(block.exits, block.final_stack)
            if handler := block.handler:
                pushed: tuple[Item, ...] = ("object", "object") if handler.has_offset else ("object",)
                stacks[handler.block] = block.stack[: handler.depth] + pushed
            for following in stacks.keys() - seen:
                following.stack = stacks[following]
                seen.add(following)
                pending.append(following)


def _simulate(instr: Instr, stack: list[Item]) -> None:
    name, depth = instr.name, len(stack) + instr.stack_effect(False)
    stack[depth:] = []
    stack += ["object"] * (depth - len(stack))
    if name == "SWAP":
        at = -int(instr.arg)  # type: ignore[arg-type]
        stack[at], stack[-1] = stack[-1], stack[at]
    elif name == "PUSH_NULL":
        stack[-1] = "null"
    elif name == "BEFORE_WITH":
        stack[-2] = "exit"
    elif instr.arg is hooks.EXIT:
        stack[-1] = "exit"
    elif name.startswith("CALL"):
        stack[-1] = "object"


def _name(variable: Any) -> str:
    return variable.name if isinstance(variable, CellVar) else str(variable)


def _with_null(step: Step) -> list[Step]:
    return [step, ("PUSH_NULL",), *([] if _NULL_IS_LAST else [("SWAP", 2)])]


def _rewritten(name: str, argument: Any) -> list[Step] | None:
    """None for an instruction that stays as it is."""
    if isinstance(argument, FreeVar):
        return [(name, argument), *calling(hooks.BOUND)] if name == "LOAD_DEREF" else None
    if "FAST" in name or isinstance(argument, CellVar):
        return list(_on_variables(name, argument))
    match name, argument:
        case "LOAD_METHOD", _:  # Whether it leaves a NULL would depend on the object.
            return _with_null(("LOAD_ATTR", argument))
        case (("LOAD_ATTR" | "LOAD_GLOBAL" | "LOAD_SUPER_ATTR"), (True, *rest)):
            return _with_null((name, (False, *rest)))
        case "LOAD_SPECIAL", _:
            return [*calling(hooks.EXIT if "EXIT" in argument.name else hooks.ENTER), ("PUSH_NULL",)]
        case "COMPARE_OP", _ if argument & _TO_BOOL:
            return [(name, Compare(argument - _TO_BOOL)), *calling(hooks.BOOL)]
        case (("IS_OP" | "CONTAINS_OP"), _):
            test = calling(hooks.IS if name == "IS_OP" else hooks.IN)
            return [("BUILD_TUPLE", 2), *test, *(calling(hooks.NOT) if argument else [])]
        case (("UNARY_NOT" | "TO_BOOL" | "GET_ITER"), _):
            return calling({"UNARY_NOT": hooks.NOT, "TO_BOOL": hooks.BOOL, "GET_ITER": hooks.ITER}[name])
        case "RERAISE", _:  # The offset that it would restore is not kept.
            return [(name, 0)]
    return None


def _on_variables(name: str, argument: Any) -> Iterator[Step]:
    if isinstance(argument, tuple):  # Two instructions in one.
        verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
        for verb, each in zip(verbs, argument, strict=True):
            yield f"{verb}_FAST", each if isinstance(each, FreeVar) else _name(each)
        return
    load, store = ("LOAD_FAST", _name(argument)), ("STORE_FAST", _name(argument))
    clear = ("LOAD_CONST", UNBOUND), store
    steps: dict[str, list[Step]] = {
        "STORE_FAST": [store],
        "DELETE_FAST": [load, ("POP_TOP",), *clear],
        "LOAD_FAST_AND_CLEAR": [("LOAD_CONST", hooks.Unchecked(_name(argument))), *clear],
        "MAKE_CELL": [("LOAD_CONST", hooks.Unchecked(_name(argument))), *calling(hooks.CELL), store],
        "LOAD_DEREF": [load, *calling(hooks.CONTENTS)],
        "STORE_DEREF": [load, ("STORE_ATTR", "cell_contents")],
        "DELETE_DEREF": [load, ("DELETE_ATTR", "cell_contents")],
    }
    yield from steps.get(name, [load])
