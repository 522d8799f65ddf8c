"""What the compiler needs to know about a processor: the named ones, and the one that it runs on."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import llvmlite.binding as llvm

from tensorweld.errors import UnsupportedError
from tensorweld.ir.types import DType


@dataclass(frozen=True, slots=True)
class Target:
    """`triple`, `cpu`, `features` and `abi` are LLVM's. Code does not depend on the thread count."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int  # 0 if there are no vectors.
    registers: int  # Vector registers, or else those for floats.
    fma: bool
    masks: bool = False  # Masked loads and stores cost no more than plain ones.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    stack_bytes: int = 8 << 10  # For a program's smallest tensors, which are kept out of scratch memory.
    pointer_bytes: int = 8
    abi: str = ""  # Only where the triple does not settle it.
    has_system: bool = True  # An operating system, and so threads and shared libraries.
    has_doubles: bool = True  # If not, each f64 operation calls one of the C compiler's helpers.
    small_code: bool = False  # Whether to give up some speed for less code.

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // dtype.itemsize)

    def registers_for(self, dtype: DType) -> int:
        """How many a kernel can fill. Without vectors, integers share theirs with addresses and counters."""
        if self.vector_bytes or dtype is DType.F32:
            return self.registers
        if dtype is DType.F64 and self.has_doubles:
            return self.registers * self.pointer_bytes // 8
        return 16 if self.pointer_bytes == 8 else 8

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def has_fma(self, dtype: DType) -> bool:
        return self.fma and (dtype is DType.F32 or (dtype is DType.F64 and self.has_doubles))

    @property
    def has_masked_moves(self) -> bool:
        """At any cost. If not, LLVM writes a branch for each lane."""
        return self.has("avx2")

    @property
    def architecture(self) -> str:
        """One of x86_64, aarch64, riscv64, wasm32 and thumbv7em."""
        return self.triple.partition("-")[0].replace("arm64", "aarch64")

    @property
    def object_format(self) -> Literal["elf", "macho", "wasm"]:
        return "wasm" if self.architecture == "wasm32" else "macho" if "-apple-" in self.triple else "elf"


_X86 = "x86_64-unknown-linux-gnu"
SSE4 = Target(_X86, "x86-64-v2", "+sse4.2", vector_bytes=16, registers=16, fma=False)
AVX2 = Target(_X86, "x86-64-v3", "+avx2,+fma,+f16c", vector_bytes=32, registers=16, fma=True)
AVX512 = replace(
    AVX2,
    cpu="x86-64-v4",
    features=AVX2.features + ",+avx512f,+avx512bw,+avx512dq,+avx512vl",
    vector_bytes=64,
    registers=32,
    masks=True,
)
NEON = Target("aarch64-unknown-linux-gnu", "generic", "+neon", vector_bytes=16, registers=32, fma=True)
RV64GC = Target(
    "riscv64-unknown-linux-gnu",
    "generic-rv64",
    "+m,+a,+f,+d,+c",
    vector_bytes=0,
    registers=32,
    fma=True,
    abi="lp64d",
)
# WebAssembly has any number of variables, but the engine must fit them into x86's sixteen registers.
WASM = Target(
    "wasm32-unknown-unknown",
    "mvp",
    "+simd128,+bulk-memory,+nontrapping-fptoint,+sign-ext",
    vector_bytes=16,
    registers=16,
    fma=False,
    pointer_bytes=4,
    has_system=False,
)
# Microcontrollers have little cache or none. These sizes keep tiles, and so scratch memory, small.
CORTEX_M4 = Target(
    "thumbv7em-unknown-none-gnueabihf",  # With "gnu", LLVM calls memcpy and not __aeabi_memcpy.
    "cortex-m4",
    "+dsp,+vfp4d16sp,+fp16",
    vector_bytes=0,
    registers=32,
    fma=True,
    l1_bytes=8 << 10,
    l2_bytes=32 << 10,
    stack_bytes=512,
    pointer_bytes=4,
    has_system=False,
    has_doubles=False,
)
CORTEX_M7 = replace(CORTEX_M4, cpu="cortex-m7", features="+dsp,+fp-armv8d16,+fp16", has_doubles=True)


@dataclass(frozen=True, slots=True)
class DotStep:
    """A way to multiply narrow integers, which adds `group` neighbouring products to each 32-bit sum."""

    group: int
    lhs: DType
    rhs: DType
    instructions: int
    saturates: bool = False  # Whether each two neighbouring products are first summed in 16 bits.


PORTABLE = DotStep(1, DType.I32, DType.I32, 2)


def has_vnni(target: Target) -> bool:
    return target.has("avx512vnni") or (target.has("avxvnni") and target.vector_bytes <= 32)


def dot_steps(target: Target) -> tuple[DotStep, ...]:
    """From the quickest. No two have the same group."""
    if has_vnni(target):
        return DotStep(4, DType.U8, DType.I8, 1), DotStep(2, DType.I16, DType.I16, 1), PORTABLE
    if target.triple.startswith("x86_64"):
        return (
            DotStep(4, DType.U8, DType.I8, 3, saturates=True),
            DotStep(2, DType.I16, DType.I16, 2),
            PORTABLE,
        )
    if target.has("dotprod"):
        return DotStep(4, DType.I8, DType.I8, 1), PORTABLE
    if target.has("simd128") or target.has("dsp"):
        return DotStep(2, DType.I16, DType.I16, 1 if target.has("dsp") else 2), PORTABLE
    return (PORTABLE,)


def dot_step(target: Target, group: int) -> DotStep:
    return next(step for step in dot_steps(target) if step.group == group)


def can_run(target: Target) -> bool:
    """Whether this processor has the architecture and every feature that `target` uses."""
    features = llvm.get_host_cpu_features()
    same_architecture = target.triple.split("-")[0] == llvm.get_process_triple().split("-")[0]
    return same_architecture and all(features.get(name[1:]) for name in target.features.split(","))


@functools.cache
def host_target() -> Target:
    family = next(filter(can_run, (AVX512, AVX2, SSE4, NEON)), None)
    if family is None:
        raise UnsupportedError(
            f"cannot generate code for this processor ({llvm.get_process_triple()})",
            fix='use an x86-64 processor with SSE4.2 or an AArch64 one, or pass backend="reference"',
        )
    return replace(
        family,
        triple=llvm.get_process_triple(),
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        l1_bytes=_cache_bytes(1) or family.l1_bytes,
        l2_bytes=_cache_bytes(2) or family.l2_bytes,
    )


def _cache_bytes(level: int) -> int | None:
    for folder in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        try:
            found, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return None
