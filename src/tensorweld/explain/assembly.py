"""The assembly of one kernel, or of the whole program."""

import re
from dataclasses import replace

from tensorweld.backends.cpu.backend import Generated
from tensorweld.backends.cpu.codegen import assembly
from tensorweld.backends.cpu.render import ENTRY, SHARER, render
from tensorweld.kernels.loops import statements as s
from tensorweld.target.host import host_target

_ENTRY_CODE = re.compile(rf"^(?:{ENTRY}|{SHARER}\d+):.*?^\.Lfunc_end\d+:", re.MULTILINE | re.DOTALL)
_CONSTANT = re.compile(r"^\.LCPI\w+:\n(?: +\..*\n)*", re.MULTILINE)
_BOOKKEEPING = re.compile(
    r"^(?:\s+\.(?:file|text|section|globl|type|size|p2align|prefalign|cfi_\w+)\b|\.Lfunc_end).*\n",
    re.MULTILINE,
)


def program_assembly(generated: Generated) -> str:
    return _tidied(assembly(generated.llvm, host_target()))


def kernel_assembly(launch: s.Launch, generated: Generated) -> str:
    """With its routines, and then its constants. A tiny kernel is shown as it would be out of line."""
    target, alone = host_target(), replace(launch, kernel=replace(launch.kernel, inline=False))
    text = assembly(render([alone], target, generated.layout.arena_bytes, generated.code.local_bytes), target)
    text = _tidied(_ENTRY_CODE.sub("", text))
    return _CONSTANT.sub("", text) + "".join(_CONSTANT.findall(text))


def _tidied(text: str) -> str:
    lines = _BOOKKEEPING.sub("", text).expandtabs(8).splitlines()
    return "".join(f"{line}\n" for line in lines if line.strip())
