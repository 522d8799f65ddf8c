"""From LLVM IR to machine code."""

import llvmlite.binding as llvm

from tensorweld.errors import InternalError
from tensorweld.runtime.loader import target_machine
from tensorweld.target.cpu import Target


def object_code(text: str, target: Target) -> bytes:
    machine = target_machine(target)
    return bytes(machine.emit_object(_optimized(text, machine)))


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
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module
