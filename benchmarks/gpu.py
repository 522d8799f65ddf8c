"""Times the scoreboard on a GPU beside XLA and torch.compile, and sets each kernel against the device's roof.

Inputs are on the device, and TF32 is off. A call is timed until its results are ready. The engines take
turns, and the figure is the median. Results are checked against XLA's on the CPU. Programs compile side by
side, each in a process of its own, and are then timed one at a time. The peers need their CUDA builds:
`pip install "jax[cuda13]" torch`. One that cannot run is said to have failed.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from statistics import geometric_mean, median
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

OURS = "tensorweld"
ROUNDS, ROUND_SECONDS = 3, 0.05
SHOWN_SHARE = 0.05  # A kernel that takes less of its program's time is left out.
Ready = Callable[[], Sequence[Any]]  # Runs a call to its end. NumPy can read its results.


class Case(NamedTuple):
    name: str
    text: str
    inputs: list[np.ndarray]
    expected: list[np.ndarray]


def make_case(name: str, scale: int) -> Case:
    import jax
    from workloads import WORKLOADS

    jax.config.update("jax_enable_x64", True)
    family, make = WORKLOADS[name]
    with jax.default_device(jax.devices("cpu")[0]):
        function, arguments = make(lambda size: size * (scale if family == "fusion" else 1))
        compiled = jax.jit(function, keep_unused=True)
        text, expected = compiled.lower(*arguments).as_text(), jax.tree.leaves(compiled(*arguments))
    return Case(name, text, jax.tree.leaves(arguments), list(map(np.asarray, expected)))


class Ours:
    def __init__(self, case: Case, backend: str) -> None:
        import tensorweld as tw

        self._executable, self._inputs = tw.compile(tw.parse(case.text), backend), case.inputs
        self._placed = [tw.to_device(x, backend) for x in case.inputs]

    def __call__(self) -> Sequence[Any]:
        results: Sequence[Any] = self._executable(*self._placed)
        results[0].wait()
        return results

    def kernels(self) -> list[str]:
        from tensorweld.explain.findings import roof_of, time_of

        findings = self._executable.explain(*self._inputs)._findings
        return [
            f"{step.name} {time_of(step)}, {roof_of(step)}: {step.title}"
            for step in findings.steps
            if (step.seconds or 0) >= SHOWN_SHARE * findings.total_seconds
        ]


def start_xla(case: Case, platform: str) -> Ready:
    import jax
    from jax.extend.backend import get_backend, get_compile_options

    # Its own kernels use TF32 unless the program says otherwise.
    text, client = case.text.replace("DEFAULT", "HIGHEST"), get_backend(platform)
    loaded = client.compile_and_load(text, client.devices()[:1], get_compile_options(1, 1))
    placed = jax.device_put(case.inputs, client.devices()[0])

    def call() -> Sequence[Any]:
        results: Sequence[Any] = loaded.execute(placed)
        for result in results:
            result.block_until_ready()
        return results

    return call


def start_torch(case: Case, platform: str) -> Ready:
    import torch
    from torch_workloads import TWINS

    if case.name not in TWINS:
        raise LookupError("it has no PyTorch version")
    torch.backends.cudnn.allow_tf32 = False
    function, wait = torch.compile(TWINS[case.name]), torch.get_device_module(platform).synchronize
    placed = [torch.from_numpy(x).to(platform) for x in case.inputs]

    def call() -> Sequence[Any]:
        results = function(*placed)
        wait()
        return results if isinstance(results, tuple) else (results,)

    return call


ENGINES: dict[str, Callable[[Case, str], Ready]] = {OURS: Ours, "xla": start_xla, "torch": start_torch}


def checked(engine: str, case: Case, where: str) -> Ready:
    from scoreboard import agrees

    call = ENGINES[engine](case, where)
    for _ in range(3):  # Later calls may be replayed from a graph.
        results = call()
    arrays = [np.asarray(x.cpu() if engine == "torch" else x) for x in results]
    if not all(agrees(*pair) for pair in zip(arrays, case.expected, strict=True)):
        raise ValueError("its results are wrong")
    return call


def time_calls(calls: dict[str, Ready]) -> dict[str, float]:
    times: dict[str, list[float]] = {engine: [] for engine in calls}
    for engine in [*calls] * ROUNDS:
        deadline = perf_counter() + ROUND_SECONDS
        while (start := perf_counter()) < deadline:
            calls[engine]()
            times[engine].append(perf_counter() - start)
    return {engine: median(each) for engine, each in times.items()}


def serve(options: argparse.Namespace) -> None:
    """Prints a line when it is ready, and its figures once it has read one."""
    case, calls, notes = make_case(options.serve, options.scale), {}, []
    for engine in OURS, *filter(None, options.peers.split(",")):
        try:
            calls[engine] = checked(engine, case, options.backend if engine == OURS else options.peers_on)
        except Exception as error:
            notes.append(f"{engine} fails: {error}".splitlines()[0][:160])
    print(flush=True)
    input()
    seconds, ours = time_calls(calls), calls.get(OURS)
    notes += ours.kernels() if options.kernels and isinstance(ours, Ours) else []
    print(json.dumps([seconds, notes]), flush=True)
    input()  # Leaving would disturb the next program's timing.


def compete(names: Sequence[str], platform: str) -> list[dict[str, float]]:
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu" if platform == "cpu" else "cuda,cpu",
        "NVIDIA_TF32_OVERRIDE": "0",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": environment}
    children: list[Any] = [
        subprocess.Popen([sys.executable, *sys.argv, "--serve", x], **pipes) for x in names
    ]
    are_ready, figures = [bool(child.stdout.readline()) for child in children], []
    for name, child, is_ready in zip(names, children, are_ready, strict=True):
        if is_ready:
            print(file=child.stdin, flush=True)
        seconds, notes = json.loads(child.stdout.readline() or '[{}, ["its process died"]]')
        ours = seconds.get(OURS)
        cells = [f"{time / ours:6.2f}x {peer}" for peer, time in seconds.items() if ours and peer != OURS]
        print(f"{name:24}", f"{ours * 1e3:10.4f} ms" if ours else "failed", *cells)
        print(*(f"    {note}\n" for note in notes), sep="", end="", flush=True)
        figures.append(seconds)
    for child in children:
        child.communicate("\n")
    return figures


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", choices=("cuda", "opencl"), default="cuda")
    parser.add_argument("--peers", default="xla,torch")
    parser.add_argument("--peers-on", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--only", default="", help="names or families, with commas between them")
    parser.add_argument(
        "--scale", type=int, default=8, help="multiplies the fusion family's sizes, to fill a card"
    )
    parser.add_argument("--jobs", type=int, default=4, help="programs that hold memory on the GPU at once")
    parser.add_argument("--kernels", action="store_true", help="also time each of our kernels")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    return parser.parse_args()


def main() -> int:
    options = parse_arguments()
    if options.serve:
        serve(options)
        return 0
    from workloads import WORKLOADS

    only = set(filter(None, options.only.split(",")))
    names = [name for name, (family, _) in WORKLOADS.items() if not only or only & {name, family}]
    batches = (names[at : at + options.jobs] for at in range(0, len(names), options.jobs))
    right = [x for batch in batches for x in compete(batch, options.peers_on) if OURS in x]
    speedups = {peer: [x[peer] / x[OURS] for x in right if peer in x] for peer in options.peers.split(",")}
    means = [f"{geometric_mean(x):.2f}x {peer} on {len(x)}" for peer, x in speedups.items() if x]
    print("; ".join([f"{len(right)}/{len(names)} right", *means]))
    return int(not names or len(right) < len(names))


if __name__ == "__main__":
    sys.exit(main())
