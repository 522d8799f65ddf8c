"""Starts LLVM, in a way that is safe across threads and `fork`, and loads object code into this process."""

import ctypes
import functools
import threading
import time
from collections.abc import Callable
from typing import Any, Final, TypeVar

import llvmlite.binding as llvm

from tensorweld.errors import InternalError
from tensorweld.runtime.os.forks import hold_while_forking
from tensorweld.runtime.symbols import defined_symbols, undefined_symbols
from tensorweld.target import Target

ALLOWED_SYMBOLS: Final = frozenset({"memcpy", "memmove", "memset"})

T = TypeVar("T")

# llvmlite takes this re-entrant lock around every call into LLVM. A child forked while another thread
# held it could never compile or free code, so forking waits for it.
_LOCK = llvm.ffi.lib._lock
_unlocked_threads: set[int] = set()


class _AllOutside:
    """Waits, while a fork holds the lock, for the threads that are in LLVM without it."""

    def __enter__(self) -> None:
        while _unlocked_threads - {threading.get_ident()}:
            time.sleep(0.001)

    def __exit__(self, *exception: object) -> None:
        pass


hold_while_forking(_AllOutside())
hold_while_forking(_LOCK)


def unlocked(name: str, *arguments: object) -> Any:
    """Calls LLVM without llvmlite's one lock, which a module with a context of its own does not need."""
    function = getattr(llvm.ffi.lib, f"LLVMPY_{name}")._cfn
    try:
        with _LOCK:
            _unlocked_threads.add(threading.get_ident())
        return function(*arguments)
    finally:
        _unlocked_threads.discard(threading.get_ident())


def parsed(text: str, context: llvm.ContextRef) -> llvm.ModuleRef:
    with llvm.ffi.OutputString() as problem:
        pointer = unlocked("ParseAssembly", context, text.encode(), problem)
        if problem or unlocked("VerifyModule", module := llvm.ModuleRef(pointer, context), problem):
            raise InternalError(f"the generated code is not valid: {problem}")
    return module


def emitted(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> bytes:
    with llvm.ffi.OutputString() as problem:
        if not (buffer := unlocked("TargetMachineEmitToMemory", machine, module, 1, problem)):
            raise InternalError(f"LLVM cannot compile the generated code: {problem}")
    code = ctypes.string_at(unlocked("GetBufferStart", buffer), unlocked("GetBufferSize", buffer))
    unlocked("DisposeMemoryBuffer", buffer)
    return code


class LoadedCode:
    """Executable code. It has a JIT to itself, so its memory is freed when this is dropped."""

    def __init__(self, library: llvm.ResourceTracker) -> None:
        self._library = library

    def address(self, symbol: str) -> int:
        try:
            return int(self._library[symbol])
        except KeyError:
            raise InternalError(f"the compiled code does not define {symbol!r}") from None


def load_object(*objects: bytes, find: Callable[[str], int | None] = lambda symbol: None) -> LoadedCode:
    """Link objects that a `target_machine` for this processor emitted.

    `find` gives the address of each symbol that they need from outside, but for ALLOWED_SYMBOLS. One that it
    does not know is refused, even if the process has it.
    """
    needed = {name for code in objects for name in undefined_symbols(code)}
    defined = {name for code in objects for name in defined_symbols(code)}
    imports = {name: find(name) for name in sorted(needed - defined - ALLOWED_SYMBOLS)}
    if calls := [name for name, address in imports.items() if not address]:
        raise InternalError(f"the compiled code calls library functions: {', '.join(calls)}")
    library = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        library.add_object_img(code)
    for name, address in imports.items():
        library.import_symbol(name, address)
    for name in defined:
        library.export_symbol(name)
    # JITLink maps all of an object's sections together, which the small code model relies on.
    machine = baseline_machine(llvm.get_process_triple(), opt=0)
    try:
        with llvm.create_lljit_compiler(machine, use_jit_link=True, suppress_errors=True) as jit:
            return LoadedCode(library.link(jit, "program"))  # The library keeps the JIT alive.
    except RuntimeError as error:
        raise InternalError(f"the compiled code cannot be linked: {error}") from None


def once(make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, but threads that race for the first call do not each run `make`."""
    made: list[T] = []

    @functools.wraps(make)
    def get() -> T:
        if not made:
            with _LOCK:
                if not made:
                    made.append(make())
        return made[0]

    return get


@once
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


def target_machine(target: Target, opt: int = 2) -> llvm.TargetMachine:
    """A new machine that emits objects for `target`. Those for this processor suit `load_object`."""
    relocation = "pic" if target.has_system else "static"
    return _machine(target.triple, target.cpu, target.features, opt, relocation, target.abi)


def baseline_machine(triple: str, opt: int) -> llvm.TargetMachine:
    """A new machine that emits objects which run on every processor of an architecture."""
    return _machine(triple, "", "", opt)


def _machine(
    triple: str, cpu: str, features: str, opt: int, relocation: str = "pic", abi: str = ""
) -> llvm.TargetMachine:
    _initialize()
    # The JIT's default is the large code model, which spends a register on every constant's address.
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu, features=features, opt=opt, reloc=relocation, codemodel="small", abiname=abi
    )
