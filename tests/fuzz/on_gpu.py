"""Runs a case on a device. With no NVIDIA GPU, CUDA is simulated, which also notices races and stray accesses."""

import random
from collections import Counter
from dataclasses import replace

from fuzz.schedule import pinned
from gpu.fake_cuda import has_real_driver
from gpu.running import load_graph
from gpu.simulated import SimulatedDevice

from tensorweld.backends.gpu.runtime.device import open_device
from tensorweld.backends.gpu.target import A100
from tensorweld.runtime.options import Options
from tensorweld.schedule.tuning import Tuning


def uses_a_driver(backend):
    return backend == "opencl" or (backend == "cuda" and has_real_driver())


def run_on_gpu(case, backend):
    """On a small GPU, small programs get lanes, tiles and several rounds too."""
    chance = random.Random(repr((case.schedule, case.graph.result_types)))
    gpu = open_device(backend).gpu if uses_a_driver(backend) else A100
    gpu = replace(
        gpu,
        processors=chance.choice((1, 1, 4, 108)),
        max_threads=min(gpu.max_threads, chance.choice((32, 32, 64, 256))),
        shared_bytes=chance.choice((32 << 10, gpu.shared_bytes)),
        bytes_per_cycle=chance.choice((0.1, 10, 1000)),
        max_parameters=chance.choice((20, gpu.max_parameters)),
        has_fma=gpu.has_fma and chance.random() < 0.8,
    )
    device = open_device(backend) if uses_a_driver(backend) else SimulatedDevice(gpu)
    graph, options = (
        pinned(case.graph, case.schedule.pin_seed),
        Options(1, tuning=Tuning(**case.schedule.knobs)),
    )
    code, program = load_graph(graph, device, gpu, options)
    fusions = code.plan.fusions()
    counts = Counter(tiled=any(x.tiles for x in fusions), staged=any(len(x.stages) > 1 for x in fusions))
    return program(*case.inputs), Counter({name: int(count) for name, count in counts.items()})
