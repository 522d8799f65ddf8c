"""Gives a function's bytecode hooks at `%`, f-strings and the methods of `str`, for traced text."""

import dis
import functools
import types
from typing import Any, Final

from tensorweld.numpy import texts
from tensorweld.numpy.flow.hooks import Hook

_MARK: Final = Hook(texts.marked)
_REMAINDER: Final = Hook(texts.remainder)
_PERCENT: Final = 6  # Its number as an operand of BINARY_OP.


def with_text_hooks(code: types.CodeType) -> types.CodeType:
    return _rewritten(code, code.co_filename)  # Code objects from two files may be equal.


@functools.lru_cache(maxsize=4096)
def _rewritten(code: types.CodeType, file: str) -> types.CodeType:
    inner = tuple(with_text_hooks(x) if isinstance(x, types.CodeType) else x for x in code.co_consts)
    if any(new is not old for new, old in zip(inner, code.co_consts, strict=True)):
        code = code.replace(co_consts=inner)
    if not any(
        _is_hooked(x.opname, x.arg if x.opname == "BINARY_OP" else x.argval)
        for x in dis.get_instructions(code)
    ):
        return code
    from bytecode import Bytecode, Instr

    from tensorweld.numpy.flow.blocks import calling, instructions

    listing = Bytecode.from_code(code)
    for at, step in reversed(list(enumerate(listing))):
        if not isinstance(step, Instr) or not _is_hooked(step.name, step.arg):
            continue
        if step.name == "BINARY_OP":
            listing[at : at + 1] = instructions([("BUILD_TUPLE", 2), *calling(_REMAINDER)], step.location)
        else:
            place = at + (step.name == "BUILD_STRING")
            listing[place:place] = instructions(calling(_MARK), step.location)
    return listing.to_code()


def _is_hooked(operation: str, argument: Any) -> bool:
    if operation in ("LOAD_ATTR", "LOAD_METHOD"):
        return (argument[-1] if isinstance(argument, tuple) else argument) in texts.METHODS
    return operation == "BUILD_STRING" or (operation == "BINARY_OP" and argument == _PERCENT)
