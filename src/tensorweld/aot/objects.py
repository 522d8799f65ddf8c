"""Writes the object file.

LLVM would take minutes to read large weights as text. So it is given an array of the right size, which is
a marker and then zeros, and the weights are written over that array's bytes in the object.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import llvmlite.binding as llvm

from tensorweld.aot.checker import byte_string, embedded_checker, file_checker
from tensorweld.aot.entries import SERVICES, attributes, entry_functions, inner_name
from tensorweld.aot.interface import Interface
from tensorweld.aot.symbols import check_undefined
from tensorweld.aot.weights import WeightImage
from tensorweld.backends.cpu.backend import Generated
from tensorweld.backends.cpu.codegen import object_code
from tensorweld.backends.cpu.render import ENTRY
from tensorweld.errors import InternalError, LimitError
from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.runtime.float_mode import mode_functions
from tensorweld.runtime.llvm import target_machine

_MOST_EMBEDDED = 3 << 29  # Code reaches its data by 32-bit offsets, and the host's program needs room too.


def write_object(
    folder: Path, interface: Interface, programs: Sequence[Generated], image: WeightImage
) -> None:
    """Also writes the weights file, if there is one."""
    path = folder / f"{interface.name}.o"
    if interface.has_weights_file:
        with (folder / interface.weights_file).open("wb") as file:
            header = image.write(file)
        path.write_bytes(_compile(interface, programs, image, file_checker(interface, header)))
        return
    if image.nbytes > _MOST_EMBEDDED:
        raise LimitError(
            f"the weights take {image.nbytes:,} bytes, and an object can hold {_MOST_EMBEDDED:,}",
            fix="keep them in a file, with --weights file",
        )
    before, after = _around_weights(interface, programs, image)
    with path.open("wb") as file:
        file.write(before)
        image.write(file)
        file.write(after)


def _around_weights(
    interface: Interface, programs: Sequence[Generated], image: WeightImage
) -> tuple[bytes, bytes]:
    # No program can hold its own hash, so this occurs nowhere else.
    marker = hashlib.sha256("".join(program.llvm for program in programs).encode()).digest()
    rest = f"[{image.nbytes - len(marker)} x i8]"
    # Being initialised externally, the zeros are not folded into the code that reads them.
    array = (
        f"@aot.weights = internal externally_initialized constant <{{[{len(marker)} x i8], {rest}}}> "
        f"<{{{byte_string(marker)}, {rest} zeroinitializer}}>, align {ALIGNMENT}"
    )
    code = _compile(interface, programs, image, array + embedded_checker(interface))
    start = code.find(marker)
    end = start + image.nbytes
    if start < 0 or code.count(0, start + len(marker), end) != image.nbytes - len(marker):
        raise InternalError("the object has no place for the weights")
    return code[:start], code[end:]


def _compile(interface: Interface, programs: Sequence[Generated], image: WeightImage, checker: str) -> bytes:
    target, pairs = interface.target, list(zip(interface.entries, programs, strict=True))
    layout = f'target datalayout = "{target_machine(target).target_data}"\n'
    functions = [
        entry_functions(interface, entry, [image.offsets[x] for x in program.layout.weights])
        for entry, program in pairs
    ]
    context = llvm.create_context()
    mode = mode_functions(target.architecture, "internal")
    text = "\n".join(
        [f'target triple = "{target.triple}"', mode, SERVICES, checker, *functions, attributes(target)]
    )
    module = llvm.parse_assembly(layout + text, context)
    for entry, program in pairs:
        part = llvm.parse_assembly(layout + program.llvm, context)
        part.get_function(ENTRY).name = inner_name(entry)
        module.link_in(part)
        module.get_function(inner_name(entry)).linkage = "internal"
    code = object_code(str(module), target)
    check_undefined(code, target)
    return code
