"""Times `import tensorweld`, and how soon each scoreboard program is ready when it is in the disk cache.

Every figure is from a fresh process that has already imported NumPy, and is the best of several. Ready is
from after the import until `compile(parse(text))` returns. Exporting the programs needs jax.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

START = """
import json, pathlib, sys, time, numpy
clock, text = getattr(time, sys.argv[1]), pathlib.Path(sys.argv[2]).read_text()
start = clock()
import tensorweld as tw
imported = clock()
executable = tw.compile(tw.parse(text))
print(json.dumps([imported - start, clock() - imported]))
"""


def export(folder: Path) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_enable_x64", True)
    folder.mkdir(parents=True, exist_ok=True)
    for name, (_, make) in runpy.run_path(str(Path(__file__).with_name("workloads.py")))["WORKLOADS"].items():
        function, arguments = make()
        (folder / f"{name}.mlir").write_text(jax.jit(function, keep_unused=True).lower(*arguments).as_text())


def start(program: Path, cache: Path, clock: str) -> list[float]:
    """The seconds to import, and then to be ready."""
    environment = {**os.environ, "TENSORWELD_CACHE": str(cache)}
    command = [sys.executable, "-c", START, clock, str(program)]
    return json.loads(subprocess.check_output(command, env=environment))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="names of workloads")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--programs", type=Path, help="a folder that keeps the exported programs")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    clock = "thread_time" if options.cpu_time else "perf_counter"
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.programs or Path(scratch, "programs")
        if not any(folder.glob("*.mlir")):
            export(folder)
        programs = [folder / f"{name}.mlir" for name in options.only] or sorted(folder.glob("*.mlir"))
        if missing := [program.stem for program in programs if not program.exists()]:
            sys.exit(f"there is no workload called {', '.join(missing)}")
        print(f"{'ms':24}{'import':>8}{'cold':>8}{'cached':>8}")
        rows = []
        for program in programs:
            cache = Path(scratch, "caches", program.stem)
            (_, cold), *warm = (start(program, cache, clock) for _ in range(1 + options.rounds))
            rows.append((min(each[0] for each in warm), cold, min(each[1] for each in warm)))
            print(f"{program.stem:24}", *(f"{seconds * 1e3:8.1f}" for seconds in rows[-1]), sep="")
        print(f"{'worst':24}", *(f"{max(column) * 1e3:8.1f}" for column in zip(*rows, strict=True)), sep="")


if __name__ == "__main__":
    main()
