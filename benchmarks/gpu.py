"""Times the scoreboard on a GPU beside XLA and torch.compile, and sets each kernel against the device's roof.

Each engine has a process of its own, with its inputs on the device and TF32 off. A call is timed until its
results are ready, and the figure is the median. Results are checked against XLA's on the CPU. The peers need
their CUDA builds: `pip install "jax[cuda13]" torch`. One that cannot run is said to have failed.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any

import numpy as np
from scoreboard import agrees

OURS, PEERS = "tensorweld", ("xla", "torch")
ROUND_SECONDS, TIMEOUT_SECONDS = 0.5, 600
SHOWN_SHARE = 0.05  # A kernel that takes less of its program's time is left out.
Ready = Callable[[], Sequence[Any]]  # Runs a call to its end. NumPy can read its results.


def write_case(make: Callable[..., Any], scale: int, case: Path) -> None:
    import jax

    jax.config.update("jax_enable_x64", True)
    function, arguments = make(lambda size: size * scale)
    compiled = jax.jit(function, keep_unused=True)
    case.mkdir()
    (case / "program.mlir").write_text(compiled.lower(*arguments).as_text())
    np.savez(case / "inputs", *jax.tree.leaves(arguments))
    np.savez(case / "expected", *jax.tree.leaves(compiled(*arguments)))


def start_ours(case: Path, inputs: list[np.ndarray], backend: str, kernels: list[str]) -> Ready:
    import tensorweld as tw
    from tensorweld.explain import wording

    executable = tw.compile(tw.load(case / "program.mlir"), backend)
    findings = executable.explain(*inputs)._findings
    for step in findings.steps:
        if (step.seconds or 0) >= SHOWN_SHARE * findings.total_seconds:
            kernels.append(f"{step.name} {wording.time_of(step)}, {wording.roof_of(step)}: {step.title}")
    placed = [tw.to_device(x, backend) for x in inputs]

    def call() -> Sequence[Any]:
        results: Sequence[Any] = executable(*placed)
        results[0].wait()
        return results

    return call


def start_xla(case: Path, inputs: list[np.ndarray], platform: str) -> Ready:
    os.environ |= {"JAX_PLATFORMS": platform, "NVIDIA_TF32_OVERRIDE": "0"}
    import jax
    from jax.extend.backend import get_backend, get_compile_options

    jax.config.update("jax_enable_x64", True)
    # Its own kernels use TF32 unless the program says otherwise.
    text = (case / "program.mlir").read_text().replace("DEFAULT", "HIGHEST")
    client, placed = get_backend(), jax.device_put(inputs)
    loaded = client.compile_and_load(text, client.devices()[:1], get_compile_options(1, 1))
    return lambda: jax.block_until_ready(loaded.execute(placed))  # type: ignore[no-any-return, no-untyped-call]


def start_torch(case: Path, inputs: list[np.ndarray], platform: str) -> Ready:
    import torch
    from torch_workloads import TWINS

    if case.name not in TWINS:
        sys.exit("it has no PyTorch version")
    torch.backends.cudnn.allow_tf32 = False
    function, placed = torch.compile(TWINS[case.name]), [torch.from_numpy(x).to(platform) for x in inputs]

    def call() -> Sequence[Any]:
        results = function(*placed)
        torch.get_device_module(platform).synchronize()
        return results if isinstance(results, tuple) else (results,)

    return call


def measure(engine: str, case: Path, backend: str, platform: str) -> dict[str, Any]:
    inputs = list(np.load(case / "inputs.npz").values())
    kernels: list[str] = []
    starts = {
        OURS: partial(start_ours, backend=backend, kernels=kernels),
        "xla": partial(start_xla, platform=platform),
        "torch": partial(start_torch, platform=platform),
    }
    call = starts[engine](case, inputs)
    results = [np.asarray(x.cpu() if engine == "torch" else x) for x in call()]
    if not all(agrees(*pair) for pair in zip(results, np.load(case / "expected.npz").values(), strict=True)):
        sys.exit("its results are wrong")
    times: list[float] = []
    while len(times) < 5 or sum(times) < ROUND_SECONDS:
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    return {"seconds": median(times), "kernels": kernels}


def measure_apart(engine: str, case: Path) -> dict[str, Any] | None:
    command = [sys.executable, *sys.argv, "--measure", engine, str(case)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(command, 1, "", f"no result in {TIMEOUT_SECONDS} s")
    if done.returncode:
        print(f"  {engine} fails {case.name}: {(done.stderr.strip().splitlines() or ['killed'])[-1]}"[:160])
        return None
    return dict(json.loads(done.stdout.splitlines()[-1]))


def compete(name: str, case: Path, speedups: dict[str, list[float]]) -> bool:
    ours, *peers = (measure_apart(engine, case) for engine in (OURS, *PEERS))
    cells = [f"{ours['seconds'] * 1e3:10.4f} ms" if ours else "failed"]
    for engine, peer in zip(PEERS, peers, strict=True):
        if ours and peer:
            speedups[engine].append(peer["seconds"] / ours["seconds"])
            cells.append(f"{speedups[engine][-1]:6.2f}x {engine}")
    print(f"{name:24}", *cells, *(f"\n    {line}" for line in (ours["kernels"] if ours else ())), flush=True)
    return ours is not None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", choices=("cuda", "opencl"), default="cuda")
    parser.add_argument("--peers-on", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", default="", help="names or families, with commas between them")
    parser.add_argument(
        "--scale", type=int, default=8, help="multiplies the fusion family's sizes, to fill a card"
    )
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(
            json.dumps(
                measure(options.measure[0], Path(options.measure[1]), options.backend, options.peers_on)
            )
        )
        return 0
    workloads = runpy.run_path(str(Path(__file__).with_name("workloads.py")))["WORKLOADS"]
    only, right = set(filter(None, options.only.split(","))), []
    speedups: dict[str, list[float]] = {engine: [] for engine in PEERS}
    for name, (family, make) in workloads.items():
        if not only or only & {name, family}:
            with tempfile.TemporaryDirectory() as folder:
                write_case(make, options.scale if family == "fusion" else 1, Path(folder, name))
                right.append(compete(name, Path(folder, name), speedups))
    means = [f"{geometric_mean(x):.2f}x {engine} on {len(x)}" for engine, x in speedups.items() if x]
    print("; ".join([f"{sum(right)}/{len(right)} right", *means]))
    return int(not right or not all(right))


if __name__ == "__main__":
    sys.exit(main())
