"""The machines that a program can be built for ahead of time, by name."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Final

import llvmlite.binding as llvm

from tensorweld.errors import ArgumentError
from tensorweld.target import (
    AVX2,
    AVX512,
    CORTEX_M4,
    CORTEX_M7,
    NEON,
    RV64GC,
    SSE4,
    WASM,
    Target,
    host_target,
)


@dataclass(frozen=True, slots=True)
class Processor:
    """An instruction set. `others` are more names for it: mostly those of the chips that have it."""

    name: str
    description: str
    target: Target
    others: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Platform:
    """An architecture and a system. Its first processor is the default, whose code runs on them all."""

    name: str
    triple: str
    description: str
    processors: tuple[Processor, ...]
    pattern: str  # Matches the triple's usual spellings.


def _with(target: Target, feature: str) -> Target:
    return replace(target, features=f"{target.features},+{feature}")


def _processor(names: str, description: str, target: Target) -> Processor:
    name, *others = names.split()
    return Processor(name, description, target, tuple(others))


_X86 = (
    _processor("x86-64-v2 v2 sse4.2 nehalem westmere sandybridge ivybridge", "SSE4.2", SSE4),
    _processor("x86-64-v3 v3 avx2 haswell broadwell skylake znver1 znver2 znver3", "AVX2 and FMA", AVX2),
    _processor("avx-vnni alderlake raptorlake meteorlake", "AVX2 and AVX-VNNI", _with(AVX2, "avxvnni")),
    _processor("x86-64-v4 v4 avx512 skylake-avx512", "AVX-512", AVX512),
    _processor(
        "avx512-vnni cascadelake icelake-client icelake-server tigerlake sapphirerapids emeraldrapids "
        "graniterapids znver4 znver5",
        "AVX-512 and VNNI",
        _with(AVX512, "avx512vnni"),
    ),
)
_ARM = (
    _processor("armv8-a neon generic cortex-a35 cortex-a53 cortex-a57 cortex-a72 cortex-a73", "NEON", NEON),
    _processor(
        "armv8.2-a+dotprod dotprod cortex-a55 cortex-a75 cortex-a76 cortex-a77 cortex-a78 cortex-a510 "
        "cortex-a710 cortex-x1 cortex-x2 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 apple-a13 apple-a14 "
        "apple-a15 apple-a16 apple-a17 apple-m1 apple-m2 apple-m3 apple-m4",
        "NEON and integer dot products",
        _with(NEON, "dotprod"),
    ),
)
_RISCV = (_processor("rv64gc generic-rv64 sifive-u74", "no vectors", RV64GC),)
_WASM = (_processor("simd128 generic", "128-bit SIMD", WASM),)
_CORTEX_M = (
    _processor("cortex-m4 cortex-m4f", "single-precision FPU; also for an M7 that has one", CORTEX_M4),
    _processor("cortex-m7", "double-precision FPU", CORTEX_M7),
)

_AMD64, _ARM64 = "(x86[_-]64|amd64)", "(aarch64|arm64)"
_LINUX = "(-(unknown|pc|none|alpine|redhat|suse))?(-linux(-gnu|-musl)?)?"
_ANDROID = r"(-unknown|-none)?(-linux)?-android\d*"
_MACOS = r"(-apple)?-(darwin|macosx?)[\d.]*"
_IOS = r"(-apple)?-ios[\d.]*"

PLATFORMS: Final = (
    Platform("x86_64-linux-gnu", SSE4.triple, "Linux on x86-64", _X86, _AMD64 + _LINUX),
    Platform("x86_64-apple-macos", "x86_64-apple-macosx10.15.0", "macOS on Intel", _X86, _AMD64 + _MACOS),
    Platform(
        "x86_64-linux-android", "x86_64-unknown-linux-android", "Android's emulator", _X86, _AMD64 + _ANDROID
    ),
    Platform("aarch64-linux-gnu", NEON.triple, "Linux on 64-bit Arm", _ARM, _ARM64 + _LINUX),
    Platform("aarch64-linux-android", "aarch64-unknown-linux-android", "Android", _ARM, _ARM64 + _ANDROID),
    Platform(
        "arm64-apple-macos", "arm64-apple-macosx11.0.0", "macOS on Apple silicon", _ARM, _ARM64 + _MACOS
    ),
    Platform("arm64-apple-ios", "arm64-apple-ios12.0.0", "iOS", _ARM, _ARM64 + _IOS),
    Platform(
        "arm64-apple-ios-simulator",
        "arm64-apple-ios14.0.0-simulator",
        "The iOS simulator",
        _ARM,
        _ARM64 + _IOS + "-sim(ulator)?",
    ),
    Platform("riscv64-linux-gnu", RV64GC.triple, "Linux on RISC-V (lp64d)", _RISCV, "riscv64(gc)?" + _LINUX),
    Platform(
        "wasm32",
        WASM.triple,
        "WebAssembly",
        _WASM,
        "wasm(32)?(-unknown)?(-(unknown|wasi|wasip1|emscripten))?",
    ),
    Platform(
        "thumbv7em-none-eabihf",
        CORTEX_M4.triple,
        "Cortex-M with hard floats",
        _CORTEX_M,
        "(thumbv7em|armv7e-?m)(-none|-unknown){0,2}-(gnu)?eabihf|arm-none-eabi(hf)?|cortex-m(4f?|7)?",
    ),
)


def find_platform(triple: str | None = None) -> Platform:
    """None is this machine's."""
    name = (llvm.get_process_triple() if triple in (None, "native") else str(triple)).lower()
    for platform in PLATFORMS:
        if re.fullmatch(platform.pattern, name):
            return platform
    raise ArgumentError(
        f"there is no target {name!r}", fix=_choices(name, [platform.name for platform in PLATFORMS])
    )


def find_target(triple: str | None = None, cpu: str | None = None, small_code: bool = False) -> Target:
    """By default, the code runs on every machine with this one's architecture and system.

    With `cpu="native"` it is what the just-in-time compiler makes for this very processor.
    """
    platform = find_platform(triple)
    if cpu is None and str(triple).lower() == "cortex-m7":
        cpu = "cortex-m7"
    if cpu == "native" or (cpu is None and triple == "native"):
        target = _native(platform)
    else:
        target = platform.processors[0].target if cpu is None else _find_processor(platform, cpu).target
    return replace(target, triple=platform.triple, small_code=small_code)


def _native(platform: Platform) -> Target:
    if platform.processors is not find_platform().processors:
        raise ArgumentError(
            f"the cpu 'native' is this machine's, which cannot run code for {platform.name}",
            fix=_choices("", [processor.name for processor in platform.processors]),
        )
    return host_target()


def _find_processor(platform: Platform, cpu: str) -> Processor:
    known = {name: each for each in platform.processors for name in (each.name, *each.others)}
    if (name := str(cpu).lower()) not in known:
        raise ArgumentError(
            f"there is no cpu {cpu!r} for {platform.name}",
            fix=_choices(name, [processor.name for processor in platform.processors], known),
        )
    return known[name]


def _choices(given: str, names: list[str], more: Iterable[str] = ()) -> str:
    close = difflib.get_close_matches(given, [*names, *more], n=1, cutoff=0.8)
    return (f"did you mean {close[0]!r}? Or " if close else "") + f"use one of {', '.join(names)}"


def listing() -> str:
    """What `tensorweld targets` prints."""
    lines = []
    for processors in dict.fromkeys(platform.processors for platform in PLATFORMS):
        lines += [f"--target {p.name:<28}{p.description}" for p in PLATFORMS if p.processors is processors]
        for processor in processors:
            default = " (the default)" if processor is processors[0] else ""
            lines.append(f"    --cpu {processor.name:<27}{processor.description}{default}")
        lines.append("")
    lines.append(
        "--cpu also takes the names of chips, such as znver3 or cortex-a76, and 'native' for this one."
    )
    return "\n".join(lines)
