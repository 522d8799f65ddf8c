"""What is in the objects for each platform, those that cannot run here included."""

import re
import runpy
import subprocess
from dataclasses import replace

import pytest
from samples import ROOT
from targets import programs
from targets.batch import foreign_symbols
from targets.toolchains import TOOLCHAINS, inspect, require

from tensorweld.aot.targets import PLATFORMS, find_target
from tensorweld.backends.cpu.compiler import generate
from tensorweld.backends.cpu.llvm.objects import assembly, object_code
from tensorweld.backends.cpu.llvm.render import ENTRY
from tensorweld.errors import LimitError
from tensorweld.formats.stablehlo import import_module, parse_module
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.target import CORTEX_M4, NEON, SSE4, WASM

FORMATS = {
    "x86_64-linux-gnu": "elf64-x86-64",
    "x86_64-apple-macos": "mach-o 64-bit x86-64",
    "x86_64-linux-android": "elf64-x86-64",
    "aarch64-linux-gnu": "elf64-littleaarch64",
    "aarch64-linux-android": "elf64-littleaarch64",
    "arm64-apple-macos": "mach-o arm64",
    "arm64-apple-ios": "mach-o arm64",
    "arm64-apple-ios-simulator": "mach-o arm64",
    "riscv64-linux-gnu": "elf64-littleriscv",
    "wasm32": "wasm",
    "thumbv7em-none-eabihf": "elf32-littlearm",
}


def written(graph, target, path):
    path.write_bytes(object_code(generate(graph, target).llvm, target))
    return path


@pytest.mark.parametrize("platform", PLATFORMS, ids=lambda platform: platform.name)
def test_format_and_symbols(platform, tmp_path):
    target = find_target(platform.name)
    is_run = platform.name in {toolchain.triple for toolchain in TOOLCHAINS.values()}  # With every function.
    for build in [programs.long_loop] if is_run else [programs.long_loop, programs.every_function]:
        path = written(build()[0], target, tmp_path / f"{build.__name__}.o")
        contents = inspect(path)
        assert contents.format == FORMATS[platform.name]
        assert (contents.defined, contents.writable_bytes) == ([ENTRY], 0)
        assert foreign_symbols([path], target) == []
        if target.has_system and target.object_format == "elf":
            require("ld.lld")  # It refuses code that is not position-independent.
            subprocess.run(["ld.lld", "-shared", "-z", "text", path, "-o", tmp_path / "lib.so"], check=True)


@pytest.mark.parametrize("triple", ["arm64-apple-ios", "aarch64-linux-android"])
def test_the_register_that_phones_reserve_is_left_alone(triple):
    graph, target = programs.network()[0], find_target(triple)
    assert not re.search(r"\b[xw]18\b", assembly(generate(graph, target).llvm, target))


def test_the_benchmarks_lstm_is_under_20_kb(tmp_path):
    jax = pytest.importorskip("jax")
    function, arguments = runpy.run_path(str(ROOT / "benchmarks" / "workloads.py"))["lstm"]()
    graph = import_module(parse_module(jax.jit(function).lower(*arguments).as_text()))
    for cpu in "x86-64-v2", "x86-64-v3", "x86-64-v4":
        usual, small = (
            written(graph, find_target("x86_64-linux-gnu", cpu, small), tmp_path / "lstm.o").stat().st_size
            for small in (False, True)
        )
        assert small < usual < 20_000


@pytest.mark.parametrize("target", [SSE4, NEON, WASM, CORTEX_M4], ids=lambda target: target.architecture)
def test_small_code_is_smaller(target, tmp_path):
    graph = programs.network()[0]
    usual, small = (
        inspect(written(graph, replace(target, small_code=small), tmp_path / "net.o")).code_bytes
        for small in (False, True)
    )
    assert small < 0.85 * usual


def test_a_microcontroller_keeps_little_on_its_stack():
    """Each of these small tensors is stored, and together they take 7 KiB."""
    b = Builder()
    rows = [b.parameter(TensorType(DType.F32, (30,))) for _ in range(60)]
    stored = [b.add(ops.Pin(ops.Placement.STORE), b.apply(Fn.NEGATE, row)) for row in rows]
    graph = b.finish([b.add(ops.Concatenate(0), *stored)])
    code = assembly(generate(graph, CORTEX_M4).llvm, CORTEX_M4)
    assert 0 < int(re.search(r"\.pad\s+#(\d+)", code.partition(f"\n{ENTRY}:")[2])[1]) <= 1024


def test_indices_are_32_bits_wide_on_a_microcontroller(tmp_path):
    """Dividing a 64-bit index would be a call."""
    assert set(inspect(written(programs.network()[0], CORTEX_M4, tmp_path / "net.o")).undefined) <= {"memcpy"}


@pytest.mark.parametrize("sizes", [[1 << 29], [3 << 27] * 2])
def test_a_program_too_large_for_32_bits_is_refused(sizes):
    b = Builder()
    graph = b.finish([b.apply(Fn.NEGATE, b.parameter(TensorType(DType.F32, (size,)))) for size in sizes])
    generate(graph, NEON)
    with pytest.raises(LimitError, match="wasm32 has room for 4 GiB"):
        generate(graph, WASM)
