"""Time real ONNX models under tensorweld and ONNX Runtime, side by side.

    python benchmarks/onnx_models.py [--engines tensorweld,onnxruntime] [--only NAME,...] [--folder FOLDER]

The first run downloads the models from Hugging Face and exports them, which needs `torch`,
`transformers` and `onnxscript`. The method is that of scoreboard.py.
"""

import argparse
import json
import os
import runpy
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from time import perf_counter

import numpy as np

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "TENSORWELD_CACHE": "off"}
Feed = dict[str, np.ndarray]
Source = Callable[..., None]  # Takes a path, a feed and optionally an axis to leave open.
random = np.random.default_rng(0)


def published(file: str) -> Source:
    def download(path: Path, *_: object) -> None:
        from huggingface_hub import hf_hub_download

        shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", file), path)

    return download


def exported(kind: str, name: str, **settings: object) -> Source:
    def export(path: Path, feed: Feed, open_axis: int | None = None) -> None:
        import torch
        import transformers

        class FirstOutput(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = getattr(transformers, kind).from_pretrained(name, **settings)

            def forward(self, x: torch.Tensor) -> torch.Tensor:
                return self.model(x)[0]

        x, shapes = torch.from_numpy(feed["x"]), None
        if open_axis is not None:  # The exporter fixes a dimension whose example is 1.
            x, shapes = torch.cat([x, x], open_axis), [{open_axis: torch.export.Dim.DYNAMIC}]
        torch.onnx.export(
            FirstOutput().eval(), (x,), path, input_names=["x"], dynamic_shapes=shapes, verbose=False
        )

    return export


def sentence(length: int) -> Feed:
    ids = random.integers(1000, 20000, (1, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def image(batch: int) -> Feed:
    return {"x": random.standard_normal((batch, 3, 224, 224), np.float32)}


def tokens(batch: int, length: int) -> Feed:
    return {"x": random.integers(1000, 20000, (batch, length))}


MODELS: dict[str, tuple[Source, Feed]] = {
    "minilm_16": (published("onnx/model.onnx"), sentence(16)),
    "minilm_128": (published("onnx/model.onnx"), sentence(128)),
    "resnet50": (exported("AutoModelForImageClassification", "microsoft/resnet-50"), image(1)),
    "distilgpt2_64": (
        exported("AutoModelForCausalLM", "distilbert/distilgpt2", use_cache=False),
        tokens(1, 64),
    ),
    "minilm_128_int8": (published("onnx/model_quantized.onnx"), sentence(128)),
}


def measure(engine: str, folder: Path) -> dict[str, float]:
    feed, path = dict(np.load(folder / "inputs.npz")), str(folder / "model.onnx")
    if engine == "tensorweld":
        import tensorweld

        start = perf_counter()
        executable = tensorweld.compile(tensorweld.load(path))
        call = partial(executable, **feed)
    else:
        import onnxruntime

        start, settings = perf_counter(), onnxruntime.SessionOptions()
        settings.intra_op_num_threads = len(os.sched_getaffinity(0))
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        call = partial(session.run, None, feed)
    result = call()[0]
    first_result, times = perf_counter() - start, []
    np.save(folder / f"{engine}.npy", result)
    for _ in range(25):
        start = perf_counter()
        call()
        times.append(perf_counter() - start)
    # getrusage would count the peak of the parent too, which may have exported the models.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return {"run": median(times), "first": first_result, "peak": peak}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engines", default="tensorweld,onnxruntime")
    parser.add_argument("--only", default="")
    parser.add_argument("--models", type=Path, help="a file with another MODELS table")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/tensorweld-models")
    parser.add_argument("--mean", type=float, default=0, help="fail below this geometric mean speed-up")
    parser.add_argument("--floor", type=float, default=0, help="fail if any speed-up is below this")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure[0], Path(options.measure[1]))))
        return 0

    models = runpy.run_path(str(options.models))["MODELS"] if options.models else MODELS
    names, pair, speedups = (
        options.only.split(",") if options.only else list(models),
        options.engines.split(","),
        [],
    )
    for name in names:
        (source, feed), folder = models[name], options.folder / name
        if not (folder / "inputs.npz").exists():
            folder.mkdir(parents=True, exist_ok=True)
            source(folder / "model.onnx", feed)
            np.savez(folder / "inputs.npz", **feed)
        commands = [[sys.executable, __file__, "--measure", engine, str(folder)] for engine in pair * 3]
        try:
            rounds = [
                json.loads(subprocess.check_output(command, timeout=600).splitlines()[-1])
                for command in commands
            ]
        except subprocess.SubprocessError:
            print(f"{name:18} failed")
            continue
        ours, peer = (min(rounds[side::2], key=lambda figures: figures["run"]) for side in (0, 1))
        got, want = (np.load(folder / f"{engine}.npy") for engine in pair)
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        # Rounding to int8 after every layer amplifies differences in the last bit.
        if error <= (0.15 if name.endswith("int8") else 1e-4):
            speedups.append(peer["run"] / ours["run"])
        print(
            f"{name:18} {ours['run'] * 1e3:8.2f} ms against {peer['run'] * 1e3:8.2f} ms:",
            f"{peer['run'] / ours['run']:.2f}x;",
            f"first result {ours['first']:.1f} s; {ours['peak'] / 1e6:.0f} MB; relative error {error:.1e}",
        )
    mean, worst = geometric_mean(speedups) if speedups else 0, min(speedups, default=0)
    print(f"{len(speedups)}/{len(names)} right; speed-up {mean:.2f}x; worst {worst:.2f}x")
    return int(len(speedups) < len(names) or mean < options.mean or worst < options.floor)


if __name__ == "__main__":
    sys.exit(main())
