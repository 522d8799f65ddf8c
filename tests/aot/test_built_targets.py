"""Built objects link with nothing but the C library, and give the right results on each target."""

import json
import runpy

import numpy as np
import pytest
from aot.networks import HOST, c_floats, checked, normal, reference, run_c, scaling, self_test, shell
from samples import ROOT
from targets.toolchains import TOOLCHAINS, inspect, require

import tensorweld as tw
from tensorweld.aot.objects import check_undefined
from tensorweld.aot.targets import PLATFORMS, find_target
from tensorweld.backends.cpu.llvm.objects import object_code
from tensorweld.errors import InternalError

RUNNABLE = ["x86-64", "aarch64", "riscv64", "cortex-m4", "wasm32"]
SHAPES = {"mlp": (3, 20), "conv": (1, 3, 12, 12), "lstm": (9, 2, 7)}


@pytest.mark.parametrize("machine", RUNNABLE)
def test_three_networks_run_in_one_program(machine, models, tmp_path):
    toolchain = TOOLCHAINS[machine]
    toolchain.require()
    source, calls, expected = "", "", []
    for name, shape in SHAPES.items():
        program, macro = tw.load(models[name]), name.upper()
        tw.build(
            program, tmp_path, name=name, target=toolchain.triple, cpu=toolchain.cpu, self_test=name == "lstm"
        )
        x, y = reference(models[name], *shape)
        expected += list(y.flat)
        source += f'#include "{name}.h"\n'
        calls += f"""{{
            static const float x[{macro}_IN_X_LENGTH] = {c_floats(x)};
            static float y[{macro}_OUT_Y_LENGTH];
            static _Alignas(64) char scratch[{macro}_SCRATCH_BYTES];
            if ({name}_check_weights() || {name}_call(x, y, scratch)) return 1;
            for (int i = 0; i < {macro}_OUT_Y_LENGTH; i++) printf("%.9g\\n", y[i]);
        }}"""
        found = inspect(tmp_path / f"{name}.o")
        assert found.defined == [f"{name}_check_weights", f"{name}_run", f"{name}_run_parallel"]
        assert found.writable_bytes == 0
    objects = [f"{name}.o" for name in SHAPES]
    printed = run_c(
        tmp_path, f"{source}int main(void) {{ {calls} return 0; }}\n", *objects, toolchain=toolchain
    )
    np.testing.assert_allclose(np.array(printed.split(), float), expected, rtol=1e-4, atol=1e-5)
    ran = self_test(tmp_path, "lstm", toolchain)
    assert (ran.status, ran.stdout) == (0, "lstm: passed\n")


@pytest.mark.parametrize("machine", ["riscv64", "cortex-m7"])
def test_a_weights_file_is_read_on_other_machines(machine, tmp_path):
    toolchain = TOOLCHAINS[machine]
    tw.build(scaling(), tmp_path, target=toolchain.triple, cpu=toolchain.cpu, weights="file", optimize="size")
    assert self_test(tmp_path, toolchain=toolchain).stdout == "net: passed\n"


@pytest.mark.parametrize("platform", PLATFORMS, ids=lambda platform: platform.name)
def test_every_object_holds_its_weights_and_needs_no_library(platform, tmp_path):
    tw.build(scaling(), tmp_path, target=platform.name, self_test=False)
    found = inspect(tmp_path / "net.o")
    assert found.format.replace("-", "").startswith(find_target(platform.name).object_format)
    assert found.defined == ["net_check_weights", "net_run", "net_run_parallel"]
    assert set(found.undefined) <= {"__stack_pointer", "__indirect_function_table"}
    assert found.writable_bytes == 0
    code = (tmp_path / "net.o").read_bytes()
    assert normal(0, 100).tobytes() in code
    assert b".data.rel.ro" not in code


@pytest.mark.parametrize("triple", ["x86_64-linux-gnu", "thumbv7em-none-eabihf", "arm64-apple-ios", "wasm32"])
def test_a_library_call_is_noticed_in_every_format(triple):
    target = find_target(triple)
    text = f"""target triple = "{target.triple}"
        define float @f(float %x, float %y) nounwind {{
          %rest = frem float %x, %y
          ret float %rest
        }}"""
    with pytest.raises(InternalError, match=r"library functions: fmodf$"):
        check_undefined(object_code(text, target))


@pytest.mark.parametrize("flags", [("-no-pie", "-fno-pie"), ("-pie", "-fpie"), ("-static",)], ids=" ".join)
def test_any_kind_of_executable_links_without_an_executable_stack(flags, tmp_path):
    tw.build(scaling(), tmp_path, self_test=False)
    source = '#include "net.h"\nint main(void) { return net_check_weights(); }\n'
    run_c(tmp_path, source, "net.o", flags=(*flags, "-Wl,--fatal-warnings,-z,text"))
    (stack,) = [
        line for line in shell(tmp_path, "readelf", "-lW", "program").splitlines() if "GNU_STACK" in line
    ]
    assert stack.split()[6] == "RW"


@pytest.mark.parametrize("weights", ["embed", "file"])
def test_javascript_runs_the_model(weights, models, tmp_path):
    require("node", "wasm-ld")
    folder, shapes = tmp_path / "café #1", {"one": {"x": (1, 96)}, "two": {"x": (2, 96)}}
    tw.build(
        tw.load(models["open"]), folder, target="wasm32", shapes=shapes, weights=weights, self_test=False
    )
    tw.build(checked(), folder, name="strict", target="wasm32", self_test=False)
    x, y = reference(models["open"], 2, 96)
    (folder / "main.mjs").write_text(f"""
        import {{ load }} from "./net.mjs";
        import {{ load as loadStrict }} from "./strict.mjs";
        const model = await load(), strict = await loadStrict(), x = new Float32Array({x.ravel().tolist()});
        const refusal = (call) => {{ try {{ call(); }} catch (error) {{ return error.message; }} }};
        const both = model.run({{ x }}, "two").y, last = model.run([x.subarray(96)], "one").y;
        const refusals = [
            () => model.run([x], "one"), () => model.run([x]), () => strict.run([Int32Array.of(0, 5, 1)]),
        ];
        console.log(JSON.stringify([[...both], [...last], refusals.map(refusal)]));
    """)
    both, last, refusals = json.loads(shell(tmp_path, "node", folder / "main.mjs"))
    np.testing.assert_allclose([*both, *last], [*y.flat, *y[1]], rtol=1e-4, atol=1e-6)
    assert refusals == [
        'the input "x" must be a Float32Array of 96',
        'the label must be one of ["one","two"]',
        "too large",
    ]


def test_the_scoreboards_lstm_is_small(tmp_path):
    jax = pytest.importorskip("jax")
    function, arguments = runpy.run_path(str(ROOT / "benchmarks" / "workloads.py"))["lstm"]()
    tw.build(tw.parse(jax.jit(function).lower(*arguments).as_text()), tmp_path)
    assert inspect(tmp_path / "net.o").code_bytes < 20_000
    program = HOST.link(["net_test.c", "net.o"], tmp_path, ["-s", "-DSECONDS=0"])
    assert HOST.execute(program).stdout == "net: passed\n"
    assert program.stat().st_size < 40_000


# C that reads the mode, and C that sets it to round upwards and, where it can, to flush subnormals.
MODES = {
    "x86-64": ("mode = __builtin_ia32_stmxcsr() & ~63u;", "__builtin_ia32_ldmxcsr(0xDFC0);"),
    "aarch64": ('__asm__ volatile("mrs %0, fpcr" : "=r"(mode));', '__asm__ volatile("msr fpcr, %0" :: "r"(0x1400000ul));'),
    "riscv64": ('__asm__ volatile("frrm %0" : "=r"(mode));', '__asm__ volatile("fsrmi 3");'),
    "cortex-m4": ('__asm__ volatile("vmrs %0, fpscr" : "=r"(mode)); mode &= 0x7C00000;', '__asm__ volatile("vmsr fpscr, %0" :: "r"(0x1400000ul));'),
}  # fmt: skip


@pytest.mark.parametrize("machine", MODES)
def test_the_floating_point_mode_of_the_hosts_threads_does_not_matter(machine, tmp_path):
    toolchain, (read, write) = TOOLCHAINS[machine], MODES[machine]
    toolchain.require()
    pair = np.array([1e-39, 5], np.float32)
    program = tw.jit(lambda x: x / np.float32(3)).lower(np.resize(pair, 100_000))
    tw.build(program, tmp_path, target=toolchain.triple, cpu=toolchain.cpu, self_test=False)
    source = f"""
        #include "net.h"
        static unsigned long current(void) {{ unsigned long mode; {read} return mode; }}
        static void unusual(void) {{ {write} }}
        static int shared;
        static void host_for(void *pool, tensorweld_task task, void *closure, int64_t count, int threads) {{
            (void)pool, (void)threads, shared = 1;
            unusual();
            task(closure, 0, count, 0);
        }}
        static union {{ float value; uint32_t bits; }} x[100000], y[100000];
        static _Alignas(64) char scratch[NET_PARALLEL_SCRATCH_BYTES(2)];
        int main(void) {{
            x[0].bits = {pair.view(np.uint32)[0]}u, x[1].bits = {pair.view(np.uint32)[1]}u;
            unusual();
            unsigned long before = current();
            for (int threads = 1; threads <= 2; threads++) {{
                if (net_call_parallel(&x->value, &y->value, scratch, threads, host_for, NULL)) return 1;
                printf("%lu %lu ", (unsigned long)y[0].bits, (unsigned long)y[1].bits);
            }}
            return current() != before || shared != (NET_MAX_THREADS > 1);
        }}
    """
    printed = run_c(tmp_path, source, "net.o", toolchain=toolchain)
    assert list(map(int, printed.split())) == 2 * (pair / np.float32(3)).view(np.uint32).tolist()


@pytest.mark.parametrize("machine", ["aarch64", "cortex-m4", "wasm32"])
def test_fourier_transforms_run_on_other_machines(machine, tmp_path):
    toolchain = TOOLCHAINS[machine]
    toolchain.require()
    program = tw.jit(lambda x: np.fft.irfft2(np.fft.rfft2(x) * 2)).lower(normal(0, 11, 12))
    tw.build(program, tmp_path, target=toolchain.triple, cpu=toolchain.cpu)
    assert self_test(tmp_path, toolchain=toolchain).stdout == "net: passed\n"
