"""The header, the statuses, threads and the weights file, as a C program sees them."""

import ctypes
import re
import struct
import zlib

import numpy as np
import pytest
from aot.networks import (
    HOST,
    QUICK,
    STRICT,
    checked,
    normal,
    program_of,
    reference,
    run_c,
    scaling,
    self_test,
    shell,
)
from targets.toolchains import require

import tensorweld as tw
from tensorweld.aot.interface import stems, support_file
from tensorweld.ir import ops
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor

AWKWARD = [
    "int", "errno", "linux", "class", "scratch", "weights", "COUNT", "a.b", "a/b", "A_B", "a_b", "a_b_2", "__x__",
    "0", "", "größe", "名前", "*/ x /* y", "??/", 'say "\\', "two\nlines", "%s%n", "${x};`", "__proto__",
    "x" * 5000, "x" * 5001, "\udc80", "/* TABLES */",
]  # fmt: skip


def assert_valid_everywhere(folder, source):
    require("gcc", "g++", "clang")
    (folder / "check.c").write_text(source)
    for compiler in ("gcc", "-std=c99"), ("g++", "-std=c++11", "-xc++"), ("clang", "-std=gnu17"):
        shell(folder, *compiler, *STRICT, "-fsyntax-only", "check.c")


def macros(folder, name="net"):
    text = (folder / f"{name}.h").read_text()
    return {macro: int(value) for macro, value in re.findall(r"#define (\w+) \(?(-?\d+)\b", text)}


def test_any_names_make_a_valid_header(tmp_path):
    types = [TensorType(DType.F32, (2,))] * len(AWKWARD)
    program = program_of(lambda b, *xs: [-x for x in xs], *types, names=AWKWARD, result_names=AWKWARD[::-1])
    tw.build(program, tmp_path)
    tw.build(checked('*/ ??/ "é"\\'), tmp_path, name="f", self_test=False)
    headers = "errno.h", "complex.h", "unistd.h", "net.h", "f.h", "net.h", "tensorweld_pool.c"
    includes = "".join(f'#include "{name}"\n' for name in headers)
    assert_valid_everywhere(tmp_path, "#define _POSIX_C_SOURCE 200809L\n" + includes)
    indices = [value for macro, value in macros(tmp_path).items() if re.match("NET_IN_.*_INDEX", macro)]
    assert indices == list(range(len(AWKWARD)))
    assert self_test(tmp_path).stdout == "net: passed\n"


def test_a_plain_name_keeps_its_spelling():
    assert stems(["a.b", "A/B", "a_b", "a_b_2", "größe", "名前"]) == [
        "a_b_3",
        "a_b_4",
        "a_b",
        "a_b_2",
        "gro_e",
        "5",
    ]


def test_every_type_crosses_the_interface(tmp_path):
    types = [TensorType(dtype, (5,)) for dtype in DType]
    types += [TensorType(DType.F32), TensorType(DType.I8, (0, 3))]

    def function(b, *xs):
        special = b.constant(np.array([np.nan, np.inf, -np.inf, -0.0, 1e-320, 1e308]))
        return [*(x if x.dtype is DType.BOOL else x + x for x in xs), Tensor(b, special)]

    tw.build(program_of(function, *types), tmp_path)
    assert_valid_everywhere(tmp_path, '#include "net_test.c"\n')
    assert self_test(tmp_path).stdout == "net: passed\n"
    at = list(DType).index
    header = (tmp_path / "net.h").read_text()
    for dtype, element in (DType.BF16, "uint16_t"), (DType.C128, "double"), (DType.BOOL, "uint8_t"):
        assert f"const {element} *in_x{at(dtype)}," in header
    assert macros(tmp_path)[f"NET_IN_X{at(DType.C64)}_LENGTH"] == 10


@pytest.mark.parametrize("outputs", [0, 1])
def test_a_program_may_have_no_inputs(outputs, tmp_path):
    tw.build(program_of(lambda b: [Tensor(b, b.full(7, DType.I64))] * outputs), tmp_path)
    assert self_test(tmp_path).stdout == "net: passed\n"


def test_a_failed_check_gives_its_status_and_message(tmp_path):
    tw.build(checked('"é" ??/ */'), tmp_path)
    printed = run_c(
        tmp_path,
        """#include "net.h"
        int main(void) {
            static _Alignas(64) char scratch[NET_SCRATCH_BYTES];
            int32_t x[][3] = {{0, 1, 2}, {5, -1, 0}, {0, 5, 0}}, y[3];
            for (int i = 0; i < 3; i++) {
                int status = net_call(x[i], y, scratch);
                printf("%d %s\\n", status, net_status_message(status));
            }
            return 0;
        }\n""",
        "net.o",
    )
    assert printed.splitlines() == ["0 success", "1 model.py:3: a negative index", '2 "é" ??/ */']
    assert self_test(tmp_path).stdout == "net: passed\n"  # Its first inputs were too large.
    assert "1, 1, 1, 0}" in (tmp_path / "net_test.c").read_text()


THREADED = """
#include <pthread.h>
#include "net.h"
#include "tensorweld_pool.h"

enum { THREADS = 4, FENCE = 4096 };
static float x[NET_IN_X_LENGTH], expected[NET_OUT_Y_LENGTH];
static tensorweld_pool *pool;
static int shared_kernels;

/* A host's own: backwards, one task at a time, always as the last worker. */
static void backwards(void *counter, tensorweld_task task, void *closure, int64_t count, int threads) {
    if (threads > NET_MAX_THREADS) abort();
    while (count--) task(closure, count, count + 1, threads - 1);
    ++*(int *)counter;
}

static void call(int threads, tensorweld_parallel_for parallel_for, void *with) {
    size_t bytes = NET_PARALLEL_SCRATCH_BYTES(threads);
    char *scratch = memset(aligned_alloc(64, bytes + FENCE), 0x7F, bytes + FENCE);
    float y[NET_OUT_Y_LENGTH];
    if (net_call_parallel(x, y, scratch, threads, parallel_for, with) || memcmp(y, expected, sizeof y)) abort();
    for (size_t i = bytes; i < bytes + FENCE; i++) if (scratch[i] != 0x7F) abort();
    free(scratch);
}

static void *call_often(void *unused) {
    for (int i = 0; i < 20; i++) call(1 + i % (THREADS + 1), tensorweld_pool_for, pool);
    return unused;
}

int main(void) {
    static _Alignas(64) char scratch[NET_SCRATCH_BYTES + 1];
    pthread_t callers[3];
    for (int i = 0; i < NET_IN_X_LENGTH; i++) x[i] = (float)(i % 37) / 37;
    if (net_call(x, expected, scratch)) return 1;
    call(THREADS, backwards, &shared_kernels);
    pool = tensorweld_pool_create(THREADS);
    for (int i = 0; i < 3; i++) pthread_create(&callers[i], NULL, call_often, NULL);
    for (int i = 0; i < 3; i++) pthread_join(callers[i], NULL);
    tensorweld_pool_destroy(pool);
    printf("%d %d %d ", shared_kernels > 0, net_call(x, expected, scratch + 1), net_call(x, expected, NULL));
    printf("%d ", net_call_parallel(x, expected, scratch, 0, backwards, NULL));
    printf("%d %d", net_call_parallel(x, expected, scratch, 2, NULL, NULL), (int)NET_PARALLEL_SCRATCH_BYTES(99));
    return 0;
}
"""


@pytest.mark.parametrize("options", [{}, {"threads": 3, "memory_limit": 60_000}], ids=["free", "limited"])
def test_threads_and_concurrent_calls_give_the_same_bits(options, models, tmp_path):
    tw.build(tw.load(models["open"]), tmp_path, shapes={"x": (256, 96)}, self_test=False, **options)
    printed = run_c(tmp_path, THREADED, "net.o", "tensorweld_pool.c", flags=["-pthread"])
    *statuses, scratch = map(int, printed.split())
    assert statuses == [1, -1, -1, -2, -2]
    assert (scratch <= 60_000) == bool(options)


def test_threads_share_the_steps_of_a_loop(tmp_path):
    def net(x):
        y = np.zeros(len(x), np.float32)
        for i in range(len(x)):
            for j in range(i):
                y[i] += np.sort(x[j])[i % 96]
        return y

    tw.build(tw.jit(net).lower(np.zeros((40, 96), np.float32)), tmp_path, name="net", self_test=False)
    source = THREADED.replace("NET_OUT_Y_LENGTH", "40")
    assert run_c(tmp_path, source, "net.o", "tensorweld_pool.c", flags=["-pthread"]).startswith("1 -1")


def test_a_memory_limit_alone_is_for_one_thread(models, tmp_path):
    tw.build(tw.load(models["open"]), tmp_path, shapes={"x": (256, 96)}, memory_limit=30_000)
    assert macros(tmp_path)["NET_MAX_THREADS"] == 1
    assert macros(tmp_path)["NET_SCRATCH_BYTES"] <= 30_000
    assert self_test(tmp_path).status == 0


def test_the_pool_runs_each_index_once(tmp_path):
    for name in "tensorweld_pool.c", "tensorweld_pool.h":
        (tmp_path / name).write_text(support_file(name))
    source = """
        #include <time.h>
        #include "tensorweld_pool.h"
        static int runs[200], in_use[7], allowed;
        static int64_t total;
        static void mark(void *closure, int64_t begin, int64_t end, int64_t worker) {
            if (worker >= allowed || begin >= end || __atomic_exchange_n(&in_use[worker], 1, __ATOMIC_SEQ_CST)) abort();
            __atomic_add_fetch(&total, end - begin, __ATOMIC_SEQ_CST);
            if (closure) while (begin < end) runs[begin++]++;
            if (closure && end % 50 == 0) nanosleep(&(struct timespec){0, 500000}, NULL);
            __atomic_store_n(&in_use[worker], 0, __ATOMIC_SEQ_CST);
        }
        int main(void) {
            tensorweld_pool *pool = tensorweld_pool_create(7);
            for (int round = 0; round < 2000; round++) {
                int count = round % 200;
                tensorweld_pool_for(pool, mark, runs, count, allowed = 1 + round % 9);
                for (int i = 0; i < 200; i++) if (runs[i] != (i < count)) return 1;
                memset(runs, 0, sizeof runs);
            }
            total = 0;
            tensorweld_pool_for(pool, mark, NULL, 123456789012, allowed = 7);
            tensorweld_pool_destroy(pool);
            printf("%lld %d", (long long)total, !tensorweld_pool_create(0) && !tensorweld_pool_create(257));
            return 0;
        }\n"""
    flags = "-pthread", "-D_POSIX_C_SOURCE=200809L"
    assert run_c(tmp_path, source, "tensorweld_pool.c", flags=flags) == "123456789012 1"


def aligned(data, offset=0):
    block = np.zeros(len(data) + 128, np.uint8)
    start = -block.ctypes.data % 64 + offset
    block[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return block[start:]


def call(function, *inputs, output, scratch_bytes):
    def table(*arrays):
        return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))

    scratch = aligned(bytes(scratch_bytes))
    return function(table(*inputs), table(output), ctypes.c_void_p(scratch.ctypes.data))


@pytest.mark.parametrize("size", [100, 300_000])  # A large file is checked a word at a time.
def test_a_weights_file_is_checked(size, tmp_path):
    require("cc")
    tw.build(scaling(size), tmp_path, weights="file", shared=True, self_test=False)
    tw.build(scaling(size, seed=1), tmp_path, name="other", weights="file", self_test=False)
    library, data = ctypes.CDLL(str(tmp_path / "libnet.so")), (tmp_path / "net_weights.bin").read_bytes()
    assert struct.unpack_from("<8sIIQ", data) == (b"TWWEIGHT", 1, zlib.crc32(data[64:]), len(data))
    assert macros(tmp_path)["NET_WEIGHTS_BYTES"] == len(data)
    assert (tmp_path / "net.o").stat().st_size < 10_000
    x, y = normal(5, size), np.zeros(size, np.float32)

    def check(data, offset=0):
        placed = aligned(data, offset)
        return library.net_check_weights_file(ctypes.c_void_p(placed.ctypes.data), ctypes.c_size_t(len(data)))

    def flipped(at):
        return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]

    other = (tmp_path / "other_weights.bin").read_bytes()
    assert [check(data), check(data, offset=8), check(data, offset=4)] == [0, 0, -3]
    assert [check(flipped(at)) for at in (0, 8, 30, 64, len(data) - 1)] == [-3, -4, -5, -7, -7]
    assert [check(each) for each in (b"", data[:40], data[:-1], data + b"\0", other)] == [-6, -6, -6, -6, -5]
    assert call(library.net_run, x, aligned(other), output=y, scratch_bytes=64) == -5
    assert not y.any()
    assert call(library.net_run, x, aligned(data), output=y, scratch_bytes=64) == 0
    np.testing.assert_array_equal(y, x * normal(0, size))


def test_sets_of_shapes_share_their_weights(models, tmp_path):
    require("cc")
    shapes = {"Small": {"x": (8, 96)}, "16": {"x": (16, 96)}}
    tw.build(tw.load(models["open"]), tmp_path, shapes=shapes, shared=True)
    assert self_test(tmp_path).stdout == "net_Small: passed\nnet_16: passed\n"
    tw.build(tw.load(models["open"]), tmp_path, name="big", shapes=shapes, weights="file", self_test=False)
    assert macros(tmp_path, "big")["BIG_WEIGHTS_BYTES"] < 1.2 * 4 * (96 + 10) * 256
    x, expected = reference(models["open"], 16, 96)
    y, run = np.zeros_like(expected), ctypes.CDLL(str(tmp_path / "libnet.so")).net_16_run
    assert call(run, x, output=y, scratch_bytes=macros(tmp_path)["NET_16_SCRATCH_BYTES"]) == 0
    np.testing.assert_allclose(y, expected, rtol=1e-4, atol=1e-6)


def test_the_self_test_notices_damaged_weights(tmp_path):
    tw.build(scaling(), tmp_path)
    code = bytearray((tmp_path / "net.o").read_bytes())
    code[code.index(normal(0, 100).tobytes())] ^= 1
    (tmp_path / "net.o").write_bytes(code)
    ran = self_test(tmp_path)
    assert (ran.status, ran.stdout) == (1, "FAILED: the weights are damaged\n")


@pytest.mark.parametrize(
    ("dtype", "wrong"),
    [(DType.F32, 3.01), (DType.F32, np.nan), (DType.BF16, 4), (DType.I64, 3 + 2**40), (DType.F4E2M1FN, -3)],
)
def test_the_self_test_notices_wrong_results(dtype, wrong, tmp_path):
    def times(factor):
        return program_of(lambda b, x: [x * factor], TensorType(dtype, (1000,)))

    tw.build(times(3), tmp_path, inputs=[np.full(1000, 2, dtype.numpy)])
    with pytest.warns(RuntimeWarning, match=r"also holds net_test\.c"):
        tw.build(times(wrong), tmp_path, self_test=False)
    ran = self_test(tmp_path)
    assert ran.status == 1
    assert re.fullmatch(r"FAILED: result0\[0\] is \S+, not (6|0x0+6)\nnet: FAILED\n", ran.stdout)


def test_a_self_test_that_proves_little_is_warned_of(tmp_path):
    def function(b, x):
        return [Tensor(b, b.apply(ops.Fn.SQRT, (x - 100).value))]

    with pytest.warns(RuntimeWarning, match="proves little"):
        tw.build(program_of(function, TensorType(DType.F32, (4,))), tmp_path)


def test_a_self_test_of_a_chaotic_program_is_warned_of(tmp_path):
    def function(b, x):
        return [Tensor(b, b.apply(ops.Fn.SIN, (x * 1e6).value))]

    with pytest.warns(RuntimeWarning, match="magnifies rounding errors"):
        tw.build(program_of(function, TensorType(DType.F32, (40,))), tmp_path)


def test_cmake_builds_two_models_and_a_threaded_self_test(tmp_path):
    require("cmake", "make")
    HOST.require()
    folder = tmp_path / "my modèles"
    tw.build(scaling(), folder, name="all")
    tw.build(checked(), folder, name="test", self_test=False)
    (tmp_path / "main.cpp").write_text(
        '#include "all.h"\n#include "test.h"\nint main() { return all_check_weights() | test_check_weights(); }\n'
    )
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.13)
        project(app CXX)
        include("{folder.name}/all.cmake")
        include("{folder.name}/test.cmake")
        add_executable(app main.cpp)
        target_link_libraries(app PRIVATE tensorweld::all tensorweld::test)
    """)
    shell(tmp_path, "cmake", "-B", "made", f"-DCMAKE_C_FLAGS={QUICK}")
    shell(tmp_path, "cmake", "--build", "made", "--target", "app", "all_test")
    shell(tmp_path, "made/app")
    printed = shell(tmp_path, "made/all_test", "--threads", "2", "--seconds", "0.01")
    assert re.fullmatch(r"all: passed\nall: [\d.]+ us a call on 2 threads\n", printed)
