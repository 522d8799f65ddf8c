"""Results are IEEE 754's, whatever floating-point mode the compiling or calling thread is in."""

import platform

import pytest
from runtime.entries import run_alone

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "aarch64"), reason="needs its fenv_t")

PRELUDE = """
        import contextlib, ctypes, platform
        import tensorweld as tw
        libc, f32 = ctypes.CDLL(None), np.float32

        @contextlib.contextmanager
        def flushing_and_rounding_up():
            saved, changed = ((ctypes.c_uint32 * 16)() for _ in range(2))
            libc.fegetenv(saved), libc.fegetenv(changed)
            at, bits = (7, 0xC040) if platform.machine() == "x86_64" else (0, 0x140_0000)
            changed[at] |= bits
            libc.fesetenv(changed)
            yield
            assert TINY[0] * f32(3) == 0, "the mode was not put back"
            libc.fesetenv(saved)

        TINY = np.full(1 << 20, 1e-39, f32)
"""


def test_neither_the_caller_nor_the_workers_that_it_starts_keep_its_mode() -> None:
    script = """
        x = np.where(np.arange(TINY.size) % 2, TINY, f32(1))
        program = tw.jit(lambda x: x / f32(3)).lower(x)
        executables = [tw.compile(program, threads=2), tw.compile(program, "reference")]
        with flushing_and_rounding_up():
            results = [each(y)[0] for each in executables for y in (x, x.astype(">f4"))]
        results += [executables[0](x)[0] for _ in range(5)]
        print({y.tobytes() for y in results} == {(x / f32(3)).tobytes()})
    """
    assert run_alone(PRELUDE + script) == "True"


def test_constants_are_folded_and_cached_with_their_subnormals(tmp_path, monkeypatch) -> None:
    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path))
    script = """
        program = tw.parse('''func.func @main(%x: tensor<f32>) -> tensor<f32> {
            %c = stablehlo.constant dense<1.0e-20> : tensor<f32>
            %tiny = stablehlo.multiply %c, %c : tensor<f32>
            %y = stablehlo.add %x, %tiny : tensor<f32>
            return %y : tensor<f32> }''')
        with flushing_and_rounding_up():
            fresh = tw.compile(program)
        print([each(f32(0))[0] == f32(1e-20) * f32(1e-20) > 0 for each in (fresh, tw.compile(program))])
    """
    assert run_alone(PRELUDE + script) == "[np.True_, np.True_]"


def test_front_ends_read_and_fold_constants_with_their_subnormals(tmp_path, monkeypatch) -> None:
    monkeypatch.setenv("TENSORWELD_CACHE", str(tmp_path))
    script = """
        text = '''func.func @main(%x: tensor<f32>) -> tensor<f32> {
            %c = stablehlo.constant dense<1.0e-39> : tensor<f32>
            %y = stablehlo.add %x, %c : tensor<f32>
            return %y : tensor<f32> }'''
        traced, zero = tw.jit(lambda x: x + 1e-39), np.zeros(1, f32)
        with flushing_and_rounding_up():
            results = [tw.compile(tw.parse(text))(zero[0])[0], traced(zero)]
        results += [tw.compile(tw.parse(text))(zero[0])[0], traced(zero)]
        print([x.tobytes() == TINY[0].tobytes() for x in results])
    """
    assert run_alone(PRELUDE + script) == "[True, True, True, True]"
