import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
from runtime.entries import COPY, assemble, run_alone

from tensorweld.errors import InternalError
from tensorweld.runtime.loader import load_object
from tensorweld.runtime.native.linking import emit_object
from tensorweld.runtime.native.pool import parallel_for
from tensorweld.runtime.native.trampoline import call_program
from tensorweld.runtime.symbols import undefined_symbols
from tensorweld.target import AVX512, NEON, SSE4, Target

REMAINDER = """
define float @f(float %x, float %y) {
  %r = frem float %x, %y
  ret float %r
}"""

SHUFFLE = """
define void @shuffle(ptr %text, i64 %n) {
  %second = getelementptr i8, ptr %text, i64 1
  %fifth = getelementptr i8, ptr %text, i64 4
  call void @llvm.memcpy.p0.p0.i64(ptr %fifth, ptr %text, i64 %n, i1 false)
  call void @llvm.memmove.p0.p0.i64(ptr %second, ptr %text, i64 %n, i1 false)
  call void @llvm.memset.p0.i64(ptr %text, i8 46, i64 %n, i1 false)
  ret void
}"""

LOOKUP = """
@table = constant [2 x i64] [i64 7, i64 {value}]
define i64 @lookup(i64 %index) {{
  %address = getelementptr i64, ptr @table, i64 %index
  %value = load i64, ptr %address
  ret i64 %value
}}"""


def compile_and_look_up(value: int) -> int:
    code = load_object(assemble(LOOKUP.format(value=value)))
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address("lookup"))(1)


def test_threads_can_compile_objects_with_the_same_symbols_at_once() -> None:
    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(compile_and_look_up, range(40))) == list(range(40))


@pytest.mark.parametrize("target", [SSE4, AVX512, NEON], ids=["sse4", "avx512", "neon"])
def test_undefined_symbols_are_found_for_any_architecture(target: Target) -> None:
    assert undefined_symbols(assemble(REMAINDER + COPY, target)) == ["fmodf", "memcpy"]
    assert undefined_symbols(assemble(LOOKUP.format(value=1), target)) == []


@pytest.mark.parametrize("target", [SSE4, NEON], ids=["x86-64", "aarch64"])
def test_the_runtime_itself_compiles_for_every_host(target: Target) -> None:
    needed = undefined_symbols(emit_object(target.triple, call_program, parallel_for))
    assert {name.partition(".")[0] for name in needed} == {"python", "system", "pool", "cpus"}


def test_every_allowed_library_call_links() -> None:
    code = load_object(assemble(SHUFFLE))
    text = ctypes.create_string_buffer(b"abcdefgh")
    ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(code.address("shuffle"))(text, 3)
    assert text.value == b"...cabch"


def test_a_hidden_library_call_is_named() -> None:
    with pytest.raises(InternalError, match=r"calls library functions: fmodf$"):
        load_object(assemble(REMAINDER + COPY))


def test_a_symbol_from_outside_is_found_by_name() -> None:
    remainder = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float, ctypes.c_float)
    stand_in = remainder(lambda x, y: x - 10 * y)
    code = load_object(assemble(REMAINDER), find={"fmodf": ctypes.cast(stand_in, ctypes.c_void_p).value}.get)
    assert remainder(code.address("f"))(7, 2) == -13


def test_objects_that_define_the_same_symbol_are_refused() -> None:
    with pytest.raises(InternalError, match=r"cannot be linked: .*copy"):
        load_object(assemble(COPY), assemble(COPY))


def test_a_missing_symbol_is_named() -> None:
    with pytest.raises(InternalError, match="does not define 'absent'"):
        load_object(assemble(COPY)).address("absent")


def test_what_is_not_an_object_is_refused() -> None:
    with pytest.raises(InternalError, match="not an ELF"):
        load_object(b"text")
    with pytest.raises(InternalError, match="damaged"):
        load_object(assemble(COPY)[:-100])


def test_dropped_code_is_freed_without_the_cycle_collector() -> None:
    growth = run_alone("""
        import gc
        gc.disable()
        code = assemble(COPY + '@padding = constant [65536 x i8] c"' + "x" * 65536 + '"')
        for count in (100, 1000):
            before = resident_bytes()
            for _ in range(count):
                bind(load_object(code), "copy", weights=[np.array([0])])()
        print(resident_bytes() - before)
    """)
    assert int(growth) < 2 << 20  # Keeping the code would take over 64 MiB.


def test_a_child_forked_while_another_thread_compiles_can_compile() -> None:
    statuses = run_alone("""
        def compile_forever():
            while True:
                assemble(COPY)
        threading.Thread(target=compile_forever, daemon=True).start()
        for _ in range(5):
            time.sleep(0.01)
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(int(identity(I64)(7)[0]))
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        os._exit(0)
    """)
    assert statuses.split() == ["7"] * 5
