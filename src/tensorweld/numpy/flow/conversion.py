"""Gives the code that a user's function is traced with."""

import dis
import functools
import inspect
import sys
import types
from typing import Any, Final

from tensorweld.numpy.flow import hooks
from tensorweld.numpy.handlers import ORIGINALS

_TESTS: Final = frozenset(dis.opmap[name] for name in ("CONTAINS_OP", "IS_OP"))
_FLOW: Final = _TESTS | {dis.opmap["UNARY_NOT"], *dis.hasjrel}
_SUSPENDING: Final = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_REFLECTING: Final = frozenset({"eval", "exec", "locals"})  # They would see variables that are ours.


def converted(code: types.CodeType) -> types.CodeType:
    return _converted(code, code.co_filename)  # Code objects from two files may be equal.


@functools.lru_cache(maxsize=4096)
def _converted(code: types.CodeType, file: str) -> types.CodeType:
    inner = tuple(converted(x) if isinstance(x, types.CodeType) else x for x in code.co_consts)
    if any(new is not old for new, old in zip(inner, code.co_consts, strict=True)):
        code = code.replace(co_consts=inner)
    used = set(code.co_code[::2])
    if used.isdisjoint(_FLOW):
        return code
    is_plain = code.co_flags & inspect.CO_OPTIMIZED and not code.co_flags & _SUSPENDING
    if (
        is_plain
        and _REFLECTING.isdisjoint(code.co_names)
        and set(code.co_freevars).isdisjoint(code.co_varnames)
    ):
        return _with_frames(code)
    made = code if used.isdisjoint(_TESTS) else _with_tests(code)
    is_expression = code.co_name == "<genexpr>" and code.co_flags & inspect.CO_GENERATOR
    if is_expression and not _assigns_outside(code):
        return made.replace(co_consts=(*made.co_consts, _Folding(code)))
    return made


def _assigns_outside(code: types.CodeType) -> bool:
    stores = (x for x in dis.get_instructions(code) if x.opname == "STORE_DEREF")
    return any(x.argval in code.co_freevars for x in stores)


class _Folding:
    def __init__(self, generator: types.CodeType) -> None:
        self._generator = generator

    @functools.cached_property
    def code(self) -> types.CodeType:
        return _with_frames(self._generator)


def folding(code: types.CodeType) -> types.CodeType | None:
    """For a converted generator expression, the function that `blocks.Reader` describes."""
    return last.code if code.co_consts and isinstance(last := code.co_consts[-1], _Folding) else None


def _with_frames(code: types.CodeType) -> types.CodeType:
    from tensorweld.numpy.flow import assembly, frames, structure  # Only these need `bytecode`.

    found = structure.Structure(code)
    resumable = functools.cache(lambda: _standing_for(code, assembly.resumable_code(found)))

    def take_over(stopped: tuple[int, list[Any], tuple[types.CellType, ...]]) -> Any:
        place, values, closure = stopped
        resume = types.FunctionType(resumable(), sys._getframe(1).f_globals, None, None, closure)
        return frames.Frame(found, resume, closure).finish(place, values)

    return _standing_for(code, assembly.entry_code(found, hooks.Hook(take_over)))


def _standing_for(original: types.CodeType, made: types.CodeType) -> types.CodeType:
    if original.co_exceptiontable:
        ORIGINALS[made] = original
    return made


class _Test:
    """`(a, b) in test` takes the place of `a is b` or `a in b`."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __contains__(self, pair: tuple[Any, Any]) -> bool:
        return bool(self._function(*pair))


def _with_tests(code: types.CodeType) -> types.CodeType:
    """For code that cannot be resumed, such as a generator's. Its tests need their values."""
    from bytecode import Bytecode, Instr

    listing, tests = Bytecode.from_code(code), {"IS_OP": hooks.identical, "CONTAINS_OP": hooks.contains}
    for at, test in reversed(list(enumerate(listing))):
        if isinstance(test, Instr) and test.name in tests:
            hook = _Test(tests[test.name])
            steps: list[Any] = [("BUILD_TUPLE", 2), ("LOAD_CONST", hook), ("CONTAINS_OP", test.arg)]
            listing[at : at + 1] = [Instr(*step, location=test.location) for step in steps]
    return listing.to_code()
