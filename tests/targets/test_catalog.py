"""Targets are found by their usual names, and a wrong name gets a helpful error."""

import pytest

from tensorweld.aot.targets import PLATFORMS, find_platform, find_target, listing
from tensorweld.errors import ArgumentError
from tensorweld.target import AVX2, CORTEX_M4, CORTEX_M7, SSE4, can_run, has_vnni, host_target

SPELLINGS = {
    "x86_64-linux-gnu": "x86_64 x86-64 amd64 x86_64-pc-linux-gnu x86_64-unknown-linux-musl",
    "x86_64-apple-macos": "x86_64-apple-darwin23.1.0",
    "aarch64-linux-gnu": "aarch64 ARM64 aarch64-none-linux-gnu",
    "aarch64-linux-android": "aarch64-linux-android24 aarch64-none-linux-android",
    "arm64-apple-macos": "aarch64-apple-darwin arm64-apple-macosx14.0",
    "arm64-apple-ios": "aarch64-apple-ios arm64-apple-ios17.0",
    "arm64-apple-ios-simulator": "aarch64-apple-ios-sim",
    "riscv64-linux-gnu": "riscv64 riscv64gc-unknown-linux-gnu",
    "wasm32": "wasm wasm32-wasi wasm32-unknown-emscripten",
    "thumbv7em-none-eabihf": "arm-none-eabi cortex-m4 armv7em-none-eabihf",
}


def test_spellings():
    for platform in PLATFORMS:
        for spelling in platform.name, platform.triple, *SPELLINGS.get(platform.name, "").split():
            assert find_platform(spelling) is platform, spelling


def test_processors():
    assert find_target("x86_64") == SSE4
    assert find_target("x86_64", "znver3") == find_target("amd64", "AVX2") == AVX2
    assert has_vnni(find_target("x86_64", "sapphirerapids")) and not has_vnni(find_target("x86_64", "v4"))
    assert find_target("aarch64", "cortex-a76").has("dotprod")
    assert not find_target("aarch64", "cortex-a72").has("dotprod")
    assert find_target("cortex-m4f") == find_target("thumbv7em-none-eabihf") == CORTEX_M4
    assert find_target("cortex-m7") == find_target("thumbv7em-none-eabihf", "cortex-m7") == CORTEX_M7
    assert find_target("wasm32", small_code=True).small_code


def test_the_default_is_portable_and_native_is_this_processor():
    assert can_run(find_target()) and find_target().vector_bytes == 16
    assert find_target(cpu="native").features == find_target("native").features == host_target().features


@pytest.mark.parametrize(
    ("triple", "cpu", "message"),
    [
        ("aarch64-linux-gnuu", None, "did you mean 'aarch64-linux-gnu'"),
        ("x86_64-pc-windows-msvc", None, "there is no target 'x86_64-pc-windows-msvc'\nfix: use one of"),
        (
            "thumbv7em-none-eabi",
            None,
            "did you mean 'thumbv7em-none-eabihf'",
        ),  # Its floats are passed otherwise.
        ("", None, "there is no target"),
        ("wasm32", "native", "cannot run code for wasm32"),
        ("aarch64", "haswell", "there is no cpu 'haswell' for aarch64-linux-gnu\nfix: use one of armv8-a"),
        ("x86_64", "haswel", "did you mean 'haswell'"),
    ],
)
def test_wrong_names(triple, cpu, message):
    with pytest.raises(ArgumentError, match=message):
        find_target(triple, cpu)


def test_the_listing_names_everything():
    for platform in PLATFORMS:
        assert f"--target {platform.name} " in listing()
        assert all(f"--cpu {processor.name} " in listing() for processor in platform.processors)
