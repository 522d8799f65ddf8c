"""Describes the processor that this process runs on."""

import functools
from dataclasses import replace
from pathlib import Path

import llvmlite.binding as llvm

from tensorweld.errors import UnsupportedError
from tensorweld.target.cpu import AVX2, AVX512, NEON, SSE4, Target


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
