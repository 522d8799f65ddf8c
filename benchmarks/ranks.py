"""Times a data-parallel training step on one single-threaded rank and on several, in alternating rounds.

The figure is the median step of the best round. Needs mpi4py and mpiexec.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "data_parallel.py"


def milliseconds(ranks: int) -> float:
    command = "mpiexec", "-n", str(ranks), sys.executable, str(EXAMPLE)
    environment = os.environ | {"TENSORWELD_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    return float(done.stdout.splitlines()[-1].split()[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rounds = [(milliseconds(1), milliseconds(options.ranks)) for _ in range(options.rounds)]
    alone, together = map(min, zip(*rounds, strict=True))
    print(f"1 rank {alone:.1f} ms, {options.ranks} ranks {together:.1f} ms: {alone / together:.2f}x")


if __name__ == "__main__":
    main()
