"""From LLVM IR to machine code."""

import re
from collections import defaultdict
from typing import Final

import llvmlite.binding as llvm

from tensorweld.backends.cpu.llvm.render import NEST
from tensorweld.runtime.loader import emitted, parsed, target_machine, unlocked
from tensorweld.target import Target

_FUNCTION: Final = re.compile(r"^(define .*?^}$)", re.MULTILINE | re.DOTALL)
_EXPORTED: Final = re.compile(r"^define (?!internal )")
_NEST: Final = re.compile(rf"define internal (i32 @({NEST}\d+)\(.*\)) noinline")
_NEST_CALL: Final = re.compile(rf"call i32 @({NEST}\d+)")
_EXTREME: Final = re.compile(
    r"%([\w.]+) = (?:tail )?call .*@llvm\.([su])(min|max)\.(i\d+)\(.* ([-%\w.]+), .* ([-%\w.]+)\)$",
    re.MULTILINE,
)

_idle_machines: defaultdict[Target, list[llvm.TargetMachine]] = defaultdict(list)


def object_code(text: str, target: Target) -> bytes:
    """Several threads can do this at once."""
    idle = _idle_machines[target]  # A new one would take a millisecond to describe the processor.
    try:
        machine = idle.pop()
    except IndexError:
        machine = target_machine(target)
    code = emitted(_optimized(text, machine), machine)
    idle.append(machine)
    return code


def assembly(text: str, target: Target) -> str:
    machine = target_machine(target)
    return str(machine.emit_assembly(_optimized(text, machine)))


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
    unlocked("RunNewModulePassManager", builder.getModulePassManager(), loops, builder)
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
    module = parsed(text, context)
    module.data_layout = str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    unlocked("RunNewModulePassManager", passes, module, builder)
    return module
