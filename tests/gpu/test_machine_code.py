"""What NVIDIA's compiler makes of the scoreboard's kernels. It needs no GPU."""

import functools
import importlib.metadata
import re
import runpy
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from gpu.kinds import KINDS

import tensorweld as tw
from tensorweld.backends.gpu.compiler import compile_graph
from tensorweld.backends.gpu.runtime import nvrtc
from tensorweld.backends.gpu.target import A100
from tensorweld.explain import roofline
from tensorweld.explain.survey import Timeline
from tensorweld.runtime.options import Options
from tensorweld.schedule.actions import Run

pytest.importorskip("cuda.bindings")
jax = pytest.importorskip("jax")
WORKLOADS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "workloads.py"))["WORKLOADS"]
LEAST_BYTES = 4 << 20  # A kernel that moves less takes about as long as its launch.
H100 = replace(A100, processors=132, shared_bytes=227 << 10, bytes_per_cycle=1700, capability=90)
OPERATIONS_PER_BYTE = 10  # Below this, memory bounds an A100 or an H100.


@functools.cache
def graph_of(name):
    with jax.enable_x64(True):
        function, arguments = WORKLOADS[name][1](lambda size: size)
        return tw.parse(jax.jit(function).lower(*arguments).as_text())._source.graph()


def disassembled(cubin, tmp_path):
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("could not import nvdisasm")
    (tmp_path / "cubin").write_bytes(cubin)
    program = next(x.locate() for x in files if x.name == "nvdisasm")
    text = subprocess.run([program, tmp_path / "cubin"], capture_output=True, text=True, check=True).stdout
    return dict(re.findall(r"\n\.text\.(\w+):(.*?)(?=\n\.text\.|\Z)", text, re.S))


def with_spills(source, capability):
    """The cubin, and the bytes of each kernel's spill stores and loads."""
    # From 12.9 NVRTC has a cache, and what it finds there comes with no report.
    uncached = ["--no-cache"] if nvrtc.version() >= (12, 9) else []
    cubin, log = nvrtc.compile_with_log(source, capability, "--ptxas-options=-v", *uncached)
    report = r"Function properties for (\S+)\s+[^\n]* (\d+) bytes spill stores, (\d+) bytes spill loads"
    return cubin, {name: (int(stores), int(loads)) for name, stores, loads in re.findall(report, log)}


def memory_bound(code):
    """The kernels that stream a large operand."""
    for entry in Timeline(code.layout.actions, str).entries:
        if isinstance(run := entry.action, Run) and id(run) in code.written:
            traffic, read = roofline.traffic(run.fusion), sum(x.type.nbytes for x in run.fusion.reads)
            if (
                min(traffic, 2 * read) >= LEAST_BYTES
                and roofline.operations(run.fusion) < OPERATIONS_PER_BYTE * traffic
            ):
                yield code.written[id(run)][-1].function.name


@pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_nothing_spills_and_streams_move_16_bytes(name, gpu, tmp_path):
    code = compile_graph(graph_of(name), gpu)
    cubin, spills = with_spills(code.source, gpu.capability)
    for function in code.script.functions:
        assert spills[function.name] == (0, 0)
    streaming = set(memory_bound(code))
    assert streaming or name not in ("bias_gelu", "softmax", "residual_layer_norm", "standardize_columns")
    listings = disassembled(cubin, tmp_path) if streaming else {}
    assert [kernel for kernel in streaming if not re.search(r"LDG[.A-Z]*\.128", listings[kernel])] == []


@pytest.mark.parametrize("gpu", [A100, H100], ids=["sm_80", "sm_90"])
def test_attention_keeps_its_scores_in_shared_memory(gpu):
    assert compile_graph(graph_of("causal_attention"), gpu).script.arena_bytes < 4 << 20


@pytest.mark.parametrize("name", ["f16 product", "bf16 product", "tf32 product"])
def test_products_reach_the_tensor_cores(name, tmp_path):
    code = compile_graph(KINDS[name].graph(), A100, Options(1, tf32=KINDS[name].tf32))
    assert "HMMA" in "".join(disassembled(nvrtc.compile_cubin(code.source, 80), tmp_path).values())
