"""Links and runs C programs on each target that can be run or emulated here. `.ci/packages` installs the tools.

    ran = TOOLCHAINS["cortex-m4"].run([folder / "main.c", folder / "net.o"], folder)

Every target has a C library with stdio and malloc, and files in the folder can be opened by relative paths.
"""

import os
import platform
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tensorweld.aot.targets import find_target
from tensorweld.target import can_run

SUPPORT = Path(__file__).parent / "support"
WASM_LINKER_NAMES = {
    "__stack_pointer",
    "__indirect_function_table",
}  # Not from any library: wasm-ld makes them.


def require(*tools):
    """Skips the test if a program is missing, except in CI, where a skip would hide a fault."""
    if missing := [tool for tool in tools if not shutil.which(tool) and not Path(tool).is_dir()]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{', '.join(missing)}: run .ci/packages")


@dataclass(frozen=True)
class Ran:
    status: int
    stdout: str
    stderr: str


@dataclass(frozen=True)
class Toolchain:
    triple: str  # This and `cpu` are as a user gives them.
    cpu: str | None
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()

    @property
    def target(self):
        return find_target(self.triple, self.cpu)

    def require(self):
        if not self.emulator and not (platform.system() == "Linux" and can_run(self.target)):
            pytest.skip(f"this machine cannot run code for {self.cpu or self.triple}")
        require(self.compiler[0], *self.emulator[:1], *self.needs)

    def link(self, files, folder, flags=()):
        """Compiles the C files, and links them with the objects. There is no libm unless `flags` asks."""
        self.require()
        program = Path(folder).absolute() / "program"
        command = [*self.compiler, "-O1", *map(str, files), *flags, "-o", str(program)]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, f"{' '.join(command)}\n{done.stderr}"
        return program

    def execute(self, program, timeout=300):
        done = subprocess.run(
            [*self.emulator, str(program)],
            cwd=program.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
            check=False,
        )
        return Ran(done.returncode, done.stdout, done.stderr)

    def run(self, files, folder, flags=(), timeout=300):
        return self.execute(self.link(files, folder, flags), timeout)


def _linux(architecture, cpu, emulated_cpu):
    triple = f"{architecture}-linux-gnu"
    return Toolchain(
        triple, cpu, (f"{triple}-gcc", "-static"), (f"qemu-{architecture}", "-cpu", emulated_cpu)
    )


def _cortex(cpu, fpu, board, ram):
    compiler = f"arm-none-eabi-gcc -mcpu={cpu} -mthumb -mfloat-abi=hard -mfpu={fpu} --specs=rdimon.specs"
    start = "-nostartfiles", f"-Wl,--defsym=RAM_START={ram}", f"-T{SUPPORT / 'memory.ld'}"
    emulator = f"qemu-system-arm -M {board} -display none -serial none -monitor none -semihosting -kernel"
    return Toolchain(
        "thumbv7em-none-eabihf",
        cpu,
        (*compiler.split(), *start, str(SUPPORT / "start.c")),
        tuple(emulator.split()),
    )


# Each emulated processor has no more than its target may use.
TOOLCHAINS = {
    "x86-64": Toolchain("x86_64-linux-gnu", None, ("gcc",)),
    "avx2": Toolchain("x86_64-linux-gnu", "x86-64-v3", ("gcc",)),
    "avx512": Toolchain("x86_64-linux-gnu", "x86-64-v4", ("gcc",)),
    "aarch64": _linux("aarch64", None, "cortex-a53"),
    "aarch64-dotprod": _linux("aarch64", "cortex-a76", "cortex-a76"),
    "riscv64": _linux("riscv64", None, "sifive-u54"),
    "wasm32": Toolchain(
        "wasm32",
        None,
        ("clang", "--target=wasm32-wasi"),
        ("node", "--no-warnings", str(SUPPORT / "wasi.mjs")),
        needs=("wasm-ld", "/usr/lib/wasm32-wasi"),
    ),
    "cortex-m4": _cortex("cortex-m4", "fpv4-sp-d16", "mps2-an386", "0x21000000"),
    "cortex-m7": _cortex("cortex-m7", "fpv5-d16", "mps2-an500", "0x60000000"),
}


@dataclass(frozen=True)
class Contents:
    format: str  # As LLVM names it: "elf64-littleaarch64", "mach-o arm64", "wasm"...
    undefined: list[str]  # Without the underscore that Mach-O puts before C's names.
    defined: list[str]  # Those that other objects can see.
    writable_bytes: int
    code_bytes: int


def inspect(path):
    """What is in an object file of any format."""
    require("llvm-objdump", "llvm-nm")
    headers = _output("llvm-objdump", "--section-headers", path)
    form = re.search(r"file format (.*)", headers)[1]
    sections = [(name, int(size, 16)) for name, size in re.findall(r"^ *\d+ (\S+) +(\w{8}) ", headers, re.M)]

    def names(*flags):
        found = _output("llvm-nm", "--just-symbol-name", *flags, path).split()
        return sorted(name.removeprefix("_") if form.startswith("mach-o") else name for name in found)

    def size(pattern):
        return sum(size for name, size in sections if re.match(pattern, name))

    return Contents(
        form,
        names("--undefined-only"),
        names("--defined-only", "--extern-only"),
        writable_bytes=size(r"\.s?(data(?!\.rel\.ro)|bss)|__(data|bss|common)"),
        code_bytes=size(r"\.text|__text|CODE"),
    )


def _output(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def undefined_in(paths):
    """The symbols that any of these objects needs, in one call. They all have the same format."""
    require("llvm-nm")
    names = _output("llvm-nm", "--undefined-only", "--just-symbol-name", *paths).split()
    prefix = "_" if Path(paths[0]).read_bytes().startswith(b"\xcf\xfa\xed\xfe") else ""
    return sorted({name.removeprefix(prefix) for name in names if not name.endswith(":")} - WASM_LINKER_NAMES)
