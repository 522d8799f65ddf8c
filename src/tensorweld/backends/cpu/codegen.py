"""From LLVM IR to machine code."""

import ctypes
import threading
from contextlib import ExitStack
from functools import partial

import llvmlite.binding as llvm

from tensorweld.backends.cpu.background import Background
from tensorweld.backends.cpu.parts import split_module
from tensorweld.errors import InternalError
from tensorweld.runtime.forks import hold_while_forking
from tensorweld.runtime.llvm import target_machine
from tensorweld.target.cpu import Target

# A fork waits until no thread is inside LLVM. It takes this lock before llvmlite's, as compiling does.
_EMITTING = threading.Lock()
hold_while_forking(_EMITTING)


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


def _emit_unlocked(machine: llvm.TargetMachine, module: llvm.ModuleRef) -> bytes:
    """`emit_object` without llvmlite's one lock, which a module with a context of its own does not need."""
    library = llvm.ffi.lib
    with llvm.ffi.OutputString() as problem:
        if not (buffer := library.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, problem)):
            raise InternalError(f"LLVM cannot compile the generated code: {problem}")
    code = ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer))
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def assembly(text: str, target: Target) -> str:
    machine = target_machine(target)
    return str(machine.emit_assembly(_optimized(text, machine)))


def _optimized(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    """Kernels arrive vectorised, with invariants hoisted, so a short list of passes is enough."""
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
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
