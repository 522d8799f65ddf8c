"""What the compiler needs to know about a processor."""

from dataclasses import dataclass, replace

from tensorweld.ir.types import DType


@dataclass(frozen=True, slots=True)
class Target:
    """`triple`, `cpu` and `features` are LLVM's. The thread count is not here: code does not depend on it."""

    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int  # Vector registers.
    fma: bool
    masks: bool = False  # Masked loads and stores cost no more than plain ones.
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")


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
