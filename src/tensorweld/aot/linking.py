"""Links an object with the system's own tools, into a shared library or a WebAssembly module."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from tensorweld.aot.interface import Interface
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.target.catalog import Platform, find_platform
from tensorweld.target.cpu import Target

_WASM_STACK_BYTES = 1 << 20
_LLVM_VERSIONS = range(30, 12, -1)  # Debian puts one at the end of a tool's name.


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
