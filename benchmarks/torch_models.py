"""Times two pretrained models in eager PyTorch, in TorchInductor and in tensorweld.

    python benchmarks/torch_models.py [--only minilm] [--engines eager,tensorweld]

Each compiler runs with its defaults, which read the weights at every call, and with freezing, which compiles
them in. Each timing has a fresh process and cold caches. The weights are downloaded from Hugging Face.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

MODELS = ("minilm", "resnet50")
RIVALS = {"tensorweld": "inductor", "tensorweld-frozen": "inductor-frozen"}
ENGINES = ("eager", "inductor", "tensorweld", "inductor-frozen", "tensorweld-frozen")
TOLERANCE = 1e-4  # Of the largest result.


def load(name):
    """The model, and its arguments by name."""
    import torch
    import transformers

    torch.manual_seed(0)
    if name == "resnet50":
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        return model.eval(), {"pixel_values": torch.randn(1, 3, 224, 224)}
    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.randint(1000, 30000, (1, 128))
    return model.eval(), {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def measure(name, engine, seconds):
    import torch

    model, inputs = load(name)
    with torch.no_grad():
        wanted = model(**inputs)[0]
        start = time.perf_counter()
        if engine != "eager":
            backend, _, frozen = engine.partition("-")
            options = {"fallback": False, "freeze": bool(frozen)} if backend == "tensorweld" else None
            model = torch.compile(model, backend=backend, fullgraph=True, options=options)
        got = model(**inputs)[0]
        first = time.perf_counter() - start
        times, end = [], time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(times) < 3:
            model(**inputs)
            times.append(time.perf_counter() - start)
    error = ((got - wanted).abs().max() / wanted.abs().max()).item()
    return {"ms": 1e3 * statistics.median(times), "first": first, "error": error}


def in_fresh_process(name, engine, seconds):
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps precompiled headers in the temporary folder, apart from its cache.
        cold = {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder, "TENSORWELD_CACHE": "off"}
        freezing = {"TORCHINDUCTOR_FREEZING": str(int(engine == "inductor-frozen"))}
        command = [
            sys.executable,
            __file__,
            "--worker",
            "--only",
            name,
            "--engines",
            engine,
            "--seconds",
            str(seconds),
        ]
        done = subprocess.run(command, env=os.environ | cold | freezing, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed in {engine}:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def some_of(choices):
    def parse(text):
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(f"{', '.join(unknown)}: choose from {', '.join(choices)}")
        return text.split(",")

    return parse


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", type=some_of(MODELS), default=MODELS, help="models, with commas between")
    parser.add_argument("--engines", type=some_of(ENGINES), default=ENGINES)
    parser.add_argument("--seconds", type=float, default=3, help="how long to time calls for")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(json.dumps(measure(arguments.only[0], arguments.engines[0], arguments.seconds)))
        return
    print(f"{'model':10}{'engine':18}{'ms a call':>10}{'s to first':>12}{'error':>10}")
    wrong = []
    for name in arguments.only:
        rows = {}
        for engine in arguments.engines:
            row = rows[engine] = in_fresh_process(name, engine, arguments.seconds)
            print(
                f"{name:10}{engine:18}{row['ms']:10.2f}{row['first']:12.2f}{row['error']:10.1e}", flush=True
            )
            if not row["error"] <= TOLERANCE:
                wrong.append(f"{name} in {engine}")
        for engine, rival in RIVALS.items():
            if {engine, rival} <= rows.keys():
                theirs, ours = rows[rival], rows[engine]
                speed, wait = theirs["ms"] / ours["ms"], ours["first"] / theirs["first"]
                print(f"{'':10}{engine} against {rival}: {speed:.2f} times as fast, ", end="")
                print(f"with a first result in {wait:.2f} of the time")
    if wrong:
        sys.exit(f"results differ from eager mode's: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
