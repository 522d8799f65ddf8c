"""Writes the object file, and links it into a shared library or a WebAssembly module.

LLVM would take minutes to read large weights as text. So it is given an array of the right size, which is
a marker and then zeros, and the weights are written over that array's bytes in the object.
"""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

import llvmlite.binding as llvm

from tensorweld.aot.entries import entry_functions
from tensorweld.aot.interface import Interface, WeightImage
from tensorweld.aot.targets import Platform, find_platform
from tensorweld.backends.cpu.compiler import Generated
from tensorweld.backends.cpu.llvm.objects import object_code
from tensorweld.backends.cpu.llvm.render import ENTRY
from tensorweld.errors import ArgumentError, InternalError, LimitError, UnsupportedError
from tensorweld.runtime.abi import ALIGNMENT
from tensorweld.runtime.loader import target_machine
from tensorweld.runtime.symbols import undefined_symbols
from tensorweld.target import Target

# What an object may need from outside.
_ALLOWED = re.compile(
    r"mem(cpy|move|set)"
    r"|__aeabi_\w+|__[a-z]+[sdt][if]\d?"  # The C compiler's helpers, such as __divdi3.
    r"|(__)?bzero"  # What memset becomes on Apple's systems.
    r"|_GLOBAL_OFFSET_TABLE_|__stack_pointer|__indirect_function_table|__linear_memory"  # The linker's own.
)

_MOST_EMBEDDED = 3 << 29  # Code reaches its data by 32-bit offsets, and the host's program needs room too.

_WASM_STACK_BYTES = 1 << 20
_LLVM_VERSIONS = range(30, 12, -1)  # Debian puts one at the end of a tool's name.


def write_object(
    folder: Path, interface: Interface, programs: Sequence[Generated], image: WeightImage
) -> None:
    """Also writes the weights file, if there is one."""
    path = folder / f"{interface.name}.o"
    if interface.has_weights_file:
        with (folder / interface.weights_file).open("wb") as file:
            header = image.write(file)
        path.write_bytes(_compile(interface, programs, image, header=header))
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
    first, rest = f"[{len(marker)} x i8]", f"[{image.nbytes - len(marker)} x i8]"
    elements = ", ".join(f"i8 {byte}" for byte in marker)
    # Being initialised externally, the zeros are not folded into the code that reads them.
    array = (
        f"@aot.weights = externally_initialized constant <{{{first}, {rest}}}> "
        f"<{{{first} [{elements}], {rest} zeroinitializer}}>, align {ALIGNMENT}"
    )
    code = _compile(interface, programs, image, array=array)
    start = code.find(marker)
    end = start + image.nbytes
    if start < 0 or code.count(0, start + len(marker), end) != image.nbytes - len(marker):
        raise InternalError("the object has no place for the weights")
    return code[:start], code[end:]


def _compile(
    interface: Interface,
    programs: Sequence[Generated],
    image: WeightImage,
    header: bytes = b"",
    array: str = "",
) -> bytes:
    """Takes the header of the weights file, or else the LLVM text of the array that holds the weights."""
    target, context = interface.target, llvm.create_context()
    layout = str(target_machine(target).target_data)

    def parsed(text: str) -> llvm.ModuleRef:
        return llvm.parse_assembly(f'target datalayout = "{layout}"\n{text}', context)

    offsets = [[image.offsets[x] for x in program.layout.weights] for program in programs]
    # The array is the most aligned, so it needs no padding if it comes first.
    module = parsed(f'target triple = "{target.triple}"\n{array}')
    module.link_in(parsed(entry_functions(interface, offsets, header)))
    for body, program in zip(interface.bodies, programs, strict=True):
        part = parsed(program.llvm)
        part.get_function(ENTRY).name = body.symbol
        module.link_in(part)
    for x in *module.functions, *module.global_variables:
        if x.linkage is llvm.Linkage.external and not x.is_declaration and x.name not in interface.symbols:
            x.linkage = "internal"
    code = object_code(str(module), target)
    check_undefined(code)
    return code


def check_undefined(code: bytes) -> None:
    if calls := [name for name in undefined_symbols(code) if not _ALLOWED.fullmatch(name)]:
        raise InternalError(f"the compiled code calls library functions: {', '.join(calls)}")


def find_compiler(platform: Platform, target: Target) -> list[str]:
    """The command that links shared libraries for the platform."""
    if not target.has_system:
        raise ArgumentError(f"{platform.name} has no shared libraries", fix="link the object file itself")
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise ArgumentError(f"CC is not a command: {error}") from None
    usual = ["cc", "gcc", "clang"] if platform is find_platform() else [f"{platform.name}-gcc"]
    candidates = chosen[:1] or usual
    if (found := next(filter(None, map(shutil.which, candidates)), None)) is None:
        raise UnsupportedError(
            f"a shared library needs a C compiler for {platform.name}, but {candidates[0]} was not found",
            fix="install one, or name it in the environment variable CC",
        )
    return [os.path.abspath(found), *chosen[1:]]


def library_name(name: str, target: Target) -> str:
    return f"lib{name}.{'dylib' if target.object_format == 'macho' else 'so'}"


def link_shared(folder: Path, interface: Interface, compiler: list[str]) -> None:
    library = library_name(interface.name, interface.target)
    is_apple = interface.target.object_format == "macho"
    own_name = f"-Wl,-install_name,@rpath/{library}" if is_apple else f"-Wl,-soname,{library}"
    _link([*compiler, "-shared", own_name, f"{interface.name}.o", "-o", library], folder)


def find_wasm_linker() -> str | None:
    names = ["wasm-ld", *(f"wasm-ld-{version}" for version in _LLVM_VERSIONS)]
    found = next(filter(None, map(shutil.which, names)), None)
    return found and os.path.abspath(found)


def wasm_arguments(interface: Interface) -> list[str]:
    exports = [f"--export={symbol}" for symbol in (*interface.symbols, "__heap_base")]
    # With the stack first, running off its end traps, rather than overwriting the weights.
    options = ["--no-entry", "--strip-all", "--stack-first", "-z", f"stack-size={_WASM_STACK_BYTES}"]
    return [*options, *exports, f"{interface.name}.o", "-o", f"{interface.name}.wasm"]


def link_wasm(folder: Path, interface: Interface, linker: str) -> None:
    _link([linker, *wasm_arguments(interface)], folder)


def _link(command: list[str], folder: Path) -> None:
    """The paths are relative, so none finds its way into the result."""
    try:
        done = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
        )
    except OSError as error:
        raise UnsupportedError(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode != 0 or not (folder / command[-1]).is_file():
        raise UnsupportedError(
            f"linking failed: {shlex.join(command)}\n{done.stderr.strip()[-2000:]}".strip(),
            fix="check that this tool is for the chosen target",
        )
