"""Decides who compiles each of JAX's programs: tensorweld, or XLA.

A program is ours if the switch is on, or if it holds a function from `tensorweld.jax.jit`. Such a function
has a mark in its name, since the name is all that JAX's transformations keep. The mark gives its options.
"""

import linecache
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final

import jax
import xxhash
from jax.extend.mlir import ir

from tensorweld.errors import Location, TensorweldError, UnsupportedError, warn
from tensorweld.formats.source import Source
from tensorweld.jax import LEFT_TO_XLA
from tensorweld.jax.ffi import TARGET
from tensorweld.jax.private import Request, intercept
from tensorweld.jax.program import Interface, LoadedProgram, read
from tensorweld.runtime.loader import once
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.launcher import may_have_peers

_MARK: Final = re.compile(r"\.tensorweld_([0-9a-f]{8})")
_USER_LINE: Final = re.compile(r"\(from (.+?):([0-9]+)\)")


@dataclass(slots=True)
class _Settings:
    everywhere: Mapping[str, Any] | None = None  # The options of the switch, while it is on.
    is_chosen: bool = False  # Whether the user has called `enable` or `disable`.
    by_mark: dict[str, Mapping[str, Any]] = field(default_factory=dict)


_settings: Final = _Settings()


def turn(options: Mapping[str, Any] | None) -> None:
    """Turns the switch on with these options, or off."""
    _settings.is_chosen = True
    if options != _settings.everywhere and (options is None or _install()):
        _settings.everywhere = options
        jax.clear_caches()


def enable_at_start() -> None:
    """JAX starts when it is first used, which may be after a call of `enable` or `disable`."""
    if not _settings.is_chosen and _install():
        _settings.everywhere = {}


def marked(name: str, options: Mapping[str, Any]) -> str:
    """The name for a function that is to be compiled with these options."""
    _install()
    mark = xxhash.xxh32_hexdigest(repr(sorted(options.items())).encode())
    _settings.by_mark[mark] = options
    return f"{name}.tensorweld_{mark}"


@once
def _install() -> bool:
    try:
        intercept(_compile)
    except UnsupportedError as error:
        LEFT_TO_XLA["every program"] = error.problem
        warn(f"{error.problem}, so XLA runs every program; {error.fix}")
        return False
    return True


def _compile(request: Request) -> Any:
    module = request.module
    name, *functions = (_symbol(op) for op in (module.operation, *module.body))
    own, inner = _marked_options([name]), _marked_options(functions)
    everywhere = _settings.everywhere if request.platform == "cpu" else None
    options = next((x for x in (own, everywhere, inner) if x is not None), None)
    if options is None:
        return request.compile_with_xla(module, request.callbacks)
    if may_have_peers() and f"@{TARGET}(" in str(module):  # `jit` has compiled it already, for the ranks.
        return request.compile_with_xla(module, [*request.callbacks, _stay_on_this_thread])
    name = _MARK.sub("", name)
    if not (reason := _is_elsewhere(request)):
        try:
            return _compile_ours(request, name, options)
        except Exception as error:  # Whatever went wrong, XLA may still be able to run the program.
            if own is not None:
                raise
            reason = str(error) if isinstance(error, TensorweldError) else f"an internal error: {error!r}"
    executable = request.compile_with_xla(module, request.callbacks)
    _note_left(name, reason)
    return executable


def _stay_on_this_thread() -> None:
    """Never called. XLA runs an executable that has a callback on the caller's thread, as MPI needs."""


def _symbol(op: Any) -> str:
    return str(ir.StringAttr(op.attributes["sym_name"]).value) if "sym_name" in op.attributes else ""


def _marked_options(names: list[str]) -> Mapping[str, Any] | None:
    """Those of the first name that has a mark. One that was exported from another process has none."""
    found = _MARK.search(" ".join(names))
    return _settings.by_mark.get(found[1]) if found else None


def _is_elsewhere(request: Request) -> str:
    if request.platform != "cpu":
        return f"JAX has placed it on {request.platform}, not on the CPU"
    return f"it runs on {count} devices" if (count := device_count(request.module)) > 1 else ""


def device_count(module: Any) -> int:
    attributes, count = module.operation.attributes, 1
    for name in "mhlo.num_partitions", "mhlo.num_replicas":
        count *= ir.IntegerAttr(attributes[name]).value if name in attributes else 1
    return count


@ieee_mode()  # A callback of a program that XLA runs may be what compiles.
def _compile_ours(request: Request, name: str, options: Mapping[str, Any]) -> Any:
    interface = Interface(request.module)
    source = source_of(request.module, name, with_lines=bool(options.get("dump")))
    program = LoadedProgram(source, options, interface.aliases, request.callbacks)
    # As a callback of the executable, the program lives exactly as long, and Ctrl-C reaches its calls.
    return request.compile_with_xla(interface.stub(program.key), [program])


def source_of(module: Any, name: str, *, with_lines: bool) -> Source:
    """What cannot be compiled is reported at the user's line."""
    try:
        return read(module, name, with_lines=with_lines)
    except UnsupportedError as error:
        if not with_lines:
            return source_of(module, name, with_lines=True)
        where = error.where
        if found := _USER_LINE.search(error.problem):
            file, line = found[1], int(found[2])
            where = Location(file, line, text=linecache.getline(file, line).strip())
        raise UnsupportedError(error.problem, where=where, fix=error.fix) from None


def _note_left(name: str, reason: str) -> None:
    is_first, key, copies = not LEFT_TO_XLA, name, 1
    while LEFT_TO_XLA.setdefault(key, reason) != reason:  # Many functions are called `<lambda>`.
        copies += 1
        key = f"{name} ({copies})"
    if is_first:
        warn(
            f"XLA runs {name}, not tensorweld: {reason}\n"
            "This is the only warning. tensorweld.jax.left_to_xla() lists all such programs."
        )
