"""From LLVM IR to machine code."""

import ctypes
import os
import re
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Final, Generic, TypeVar

import llvmlite.binding as llvm

from tensorweld.backends.cpu.llvm.render import NEST
from tensorweld.errors import InternalError
from tensorweld.runtime.loader import target_machine
from tensorweld.runtime.os.forks import hold_while_forking
from tensorweld.runtime.os.machine import usable_cpus
from tensorweld.target import Target

_PART_CHARACTERS: Final = 100_000  # Less takes LLVM too little time to be worth a thread.
_LEAST_MOVED: Final = 3000  # Characters.
_FUNCTION: Final = re.compile(r"^(define .*?^}$)", re.MULTILINE | re.DOTALL)
_KERNEL: Final = re.compile(r"define internal (void @\w+\([^)]*\)) noinline")
_EXPORTED: Final = re.compile(r"^define (?!internal )")
_NEST: Final = re.compile(rf"define internal (i32 @({NEST}\d+)\(.*\)) noinline")
_NEST_CALL: Final = re.compile(rf"call i32 @({NEST}\d+)")
_EXTREME: Final = re.compile(
    r"%([\w.]+) = (?:tail )?call .*@llvm\.([su])(min|max)\.(i\d+)\(.* ([-%\w.]+), .* ([-%\w.]+)\)$",
    re.MULTILINE,
)

T = TypeVar("T")

# A fork waits until no thread is inside LLVM. It takes this lock before llvmlite's, as compiling does.
_EMITTING = threading.Lock()


def object_code(text: str, target: Target) -> bytes:
    machine = target_machine(target)
    return bytes(machine.emit_object(_optimized(text, machine)))


def object_parts(text: str, target: Target, threads: int) -> tuple[bytes, ...]:
    """Objects that make the program when they are loaded together."""
    parts = split_module(text, threads) if target.architecture == "x86_64" else [text]
    if len(parts) == 1:
        return (object_code(text, target),)
    with _EMITTING, ExitStack() as running:
        emitting = []
        for part in parts:
            machine = target_machine(target)
            emit = partial(_emit_unlocked, machine, _optimized(part, machine))
            emitting.append(running.enter_context(Background(emit)))
        return tuple(each.result() for each in emitting)


def assembly(text: str, target: Target) -> str:
    machine = target_machine(target)
    return str(machine.emit_assembly(_optimized(text, machine)))


hold_while_forking(_EMITTING)


def _emit_unlocked(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """`emit_object` without llvmlite's one lock, which a module with a context of its own does not need."""
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as problem:
        if not (buffer := library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, problem)):
            raise InternalError(f"LLVM cannot compile the generated code: {problem}")
    code = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _optimized(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Kernels arrive vectorised, with invariants hoisted, so a short list of passes is enough.

    Scalar nests get all of LLVM's passes, in a module of their own that is then linked back in.
    """
    context, nests = llvm.create_context(), set(_NEST_CALL.findall(text))
    if not nests:
        return _tidied(text, machine, context)
    alone, rest = [], []
    for piece in _FUNCTION.split(text):
        if (nest := _NEST.match(piece)) and nest[2] in nests:
            alone.append(piece.replace("internal ", "", 1))
            rest.append(f"declare {nest[1]} #0")
        else:  # What the nests do not call is then dropped.
            alone.append(_EXPORTED.sub("define internal ", piece, 1))
            rest.append(piece)
    loops, module = (_tidied("".join(pieces), machine, context) for pieces in (alone, rest))
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    builder.getModulePassManager().run(loops, builder)
    module.link_in(_with_conditional_moves(loops, context))
    for name in nests:
        module.get_function(name).linkage = "internal"
    return module


def _with_conditional_moves(module: llvm.ModuleRef, context: llvm.ContextRef) -> llvm.ModuleRef:
    """For x86, LLVM makes branches of an integer `min` that a loop carries, and the data then defeats them.

    Only a select can be marked as unpredictable, and the passes turn each that they can into a `min`.
    """

    def as_select(call: re.Match[str]) -> str:
        name, sign, end, type, x, y = call.groups()
        test = f"%chosen.{name} = icmp {sign}{'lt' if end == 'min' else 'gt'} {type} {x}, {y}"
        return f"{test}\n%{name} = select i1 %chosen.{name}, {type} {x}, {type} {y}, !unpredictable !{{}}"

    text, count = _EXTREME.subn(as_select, str(module))
    return llvm.parse_assembly(text, context) if count else module


def _tidied(text: str, machine: llvm.TargetMachine, context: llvm.ContextRef) -> llvm.ModuleRef:
    try:
        module = llvm.parse_assembly(text, context)
        module.data_layout = str(machine.target_data)
        module.verify()
    except RuntimeError as error:
        raise InternalError(f"the generated code is not valid: {error}") from None
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def split_module(text: str, most: int) -> list[str]:
    """Parts that can be compiled side by side, and linked when loaded. The first has the entry.

    Each large kernel is defined in one part, and declared in the rest.
    Small functions and tables stay private, and are copied to every part, which drops unused ones.
    """
    pieces = _FUNCTION.split(text)
    large = [at for at, piece in enumerate(pieces) if len(piece) >= _LEAST_MOVED and _KERNEL.match(piece)]
    large.sort(key=lambda at: -len(pieces[at]))
    moved = sum(len(pieces[at]) for at in large)
    count = min(most, len(large), moved // _PART_CHARACTERS)
    if count < 2:
        return [text]
    sizes, homes = [len(text) - moved] + [0] * (count - 1), {}
    for at in large:
        homes[at] = home = sizes.index(min(sizes))
        sizes[home] += len(pieces[at])

    def written(at: int, piece: str, part: int) -> str:
        if at in homes and (kernel := _KERNEL.match(piece)):
            return piece.replace("internal ", "", 1) if homes[at] == part else f"declare {kernel[1]} #0"
        return "" if part and _EXPORTED.match(piece) else piece

    return ["".join(written(at, piece, part) for at, piece in enumerate(pieces)) for part in range(count)]


class Background(Generic[T]):
    """Runs a part of a compilation on another thread. Leaving the `with` block waits for the work.

    `concurrent.futures` would do, but its hooks go wrong if it is first imported while another thread forks.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self._thread = threading.Thread(target=self._run, args=(work, usable_cpus()))
        self._outcome: tuple[T] | BaseException

    def __enter__(self) -> "Background[T]":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.join()

    def _run(self, work: Callable[[], T], cpus: set[int]) -> None:
        try:
            if cpus != os.sched_getaffinity(0):
                os.sched_setaffinity(0, cpus)
            self._outcome = (work(),)
        except BaseException as error:
            self._outcome = error

    def result(self) -> T:
        self._thread.join()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome[0]
