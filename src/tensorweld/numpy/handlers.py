"""Finds whether the traced code is inside a `try` that would catch an error.

Python cannot be sent to a handler by a check that fails in the compiled program, so such a check is refused.
"""

import dis
import functools
import itertools
import types
import weakref
from collections.abc import Iterator
from typing import Any, Final

from tensorweld.errors import UnsupportedError
from tensorweld.numpy.errors import refuse, traced_frames

# The user's own code for each that was converted. It has the same lines, and its handlers are easier to read.
ORIGINALS: Final = weakref.WeakKeyDictionary[types.CodeType, types.CodeType]()
_HANDLING: Final = ("PUSH_EXC_INFO", "POP_EXCEPT", "RERAISE")


def would_be_caught(kind: type[BaseException]) -> bool:
    for frame in traced_frames():
        if (code := frame.f_code).co_exceptiontable and _handler(code, frame.f_lasti) is not None:
            clauses = _clauses(ORIGINALS.get(code, code), frame.f_lineno)
            if any(issubclass(kind, _classes(clause, frame)) for clause in clauses):
                return True
    return False


def uncaught(kind: type[BaseException]) -> UnsupportedError:
    name = next(x.__name__ for x in kind.__mro__ if not x.__module__.startswith("tensorweld."))
    problem = f"the data decides whether {name} is raised, so the code around it cannot catch it"
    return refuse(problem, "test the condition with `if`, or handle the error outside the function")


@functools.lru_cache(maxsize=64)
def _entries(code: types.CodeType) -> Any:
    return vars(dis.Bytecode(code))["exception_entries"]


def _handler(code: types.CodeType, offset: int) -> int | None:
    return next((x.target for x in _entries(code) if x.start <= offset < x.end), None)


@functools.lru_cache(maxsize=64)
def _clauses(code: types.CodeType, line: int) -> list[list[dis.Instruction]]:
    """What follows each `except` that guards this line."""
    listing = [x for x in dis.get_instructions(code) if x.opname not in ("EXTENDED_ARG", "NOP", "NOT_TAKEN")]
    pending = [_handler(code, x.offset) for x in listing if _line(x) == line]
    found: dict[int, list[list[dis.Instruction]]] = {}
    while pending:
        if (target := pending.pop()) is not None and target not in found:
            start = next(x for x in listing if x.offset >= target and x.opname in _HANDLING)
            found[target] = list(_tests(listing, start.offset + 1)) if start.opname == _HANDLING[0] else []
            pending.append(_handler(code, start.offset))
    return [clause for each in found.values() for clause in each]


def _tests(listing: list[dis.Instruction], offset: int) -> Iterator[list[dis.Instruction]]:
    while True:
        rest = [x for x in listing if x.offset >= offset]
        test = list(itertools.takewhile(lambda x: x.opcode not in dis.hasjrel, rest))
        if rest[0].opname == "WITH_EXCEPT_START":
            yield from _suppressed([x for x in listing if _line(x) == _line(rest[0])])
        if rest[0].opname == "POP_TOP":  # It names no class.
            yield []
        if rest[0].opname in ("POP_TOP", "RERAISE") or not test or test[-1].opname != "CHECK_EXC_MATCH":
            return
        yield test[:-1]
        offset = rest[len(test)].argval


def _suppressed(line: list[dis.Instruction]) -> Iterator[list[dis.Instruction]]:
    """The arguments of a `contextlib.suppress`."""
    for at in (at for at, x in enumerate(line) if x.argval == "suppress"):
        arguments = itertools.takewhile(lambda x: "CALL" not in x.opname, line[at + 1 :])
        yield [x for x in arguments if x.opname != "PUSH_NULL"]


def _line(x: dis.Instruction) -> int | None:
    return x.positions.lineno if x.positions else None


def _classes(clause: list[dis.Instruction], frame: types.FrameType) -> tuple[type, ...]:
    """Any error is taken to match a clause that is more than global names and their attributes."""
    found: list[Any] = []
    for x in clause:
        if x.opname == "LOAD_GLOBAL":
            found.append(eval(x.argval, frame.f_globals))
        elif x.opname == "LOAD_ATTR":
            found[-1] = getattr(found[-1], x.argval)
        elif x.opname != "BUILD_TUPLE":
            return (BaseException,)
    return tuple(found) or (BaseException,)
