"""Draws small Python functions, and compares each under `tw.jit` with plain Python.

    python tests/fuzz/python/run.py --functions 10000 --jobs 2

It prints each function that fails, and counts the refusals by their reasons.
"""

import argparse
import gc
import multiprocessing
import signal
import sys
import warnings
from collections import defaultdict
from multiprocessing.connection import wait
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])

from fuzz.python.comparison import Verdict, compare, is_fit
from fuzz.python.shrinking import shrink
from fuzz.python.sources import Source

_MOST_SECONDS = 60  # Of processor time, for one function.


def _shrunk(text, seed, backend, verdict):
    def holds(shorter):
        return is_fit(shorter, seed, backend) and compare(shorter, seed, backend)[:2] == verdict[:2]

    with warnings.catch_warnings(action="ignore"):
        text = shrink(text, holds)
    return text, compare(text, seed, backend)


def _work(seeds, options, pipe):
    """Shrinks only the first function for each reason, since that takes a hundred times as long as a check."""
    seen = set()
    gc.freeze()
    gc.set_threshold(50_000)
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, _MOST_SECONDS)  # The signal ends the process.
        text, backend = Source(seed).text, "reference" if seed % options.native_every else "cpu"
        verdict = compare(text, seed, backend)
        if verdict.kind in options.shrink and verdict.reason not in seen:
            seen.add(verdict.reason)
            signal.setitimer(signal.ITIMER_PROF, 10 * _MOST_SECONDS)
            text, verdict = _shrunk(text, seed, backend, verdict)
        pipe.send((text, verdict))


def campaign(options):
    """Gives each seed, its text and its verdict. The work is done in other processes, which may crash."""
    left = {}

    def start(seeds):
        ours, theirs = multiprocessing.Pipe(duplex=False)
        multiprocessing.Process(target=_work, args=(seeds, options, theirs), daemon=True).start()
        theirs.close()
        left[ours] = seeds

    for job in range(min(options.jobs, options.functions)):
        start(range(options.seed + job, options.seed + options.functions, options.jobs))
    while left:
        pipe = wait(list(left))[0]
        seed, *rest = left.pop(pipe)
        try:
            yield seed, *pipe.recv()
            left |= {pipe: rest} if rest else {}
        except EOFError:
            yield seed, Source(seed).text, Verdict("failed", "the process crashed, or ran out of time")
            if rest:
                start(rest)


def _options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--functions", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first function")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument(
        "--native-every", type=int, default=5, help="the other functions go to the reference evaluator"
    )
    parser.add_argument("--shrink", nargs="*", choices=["failed", "refused"], default=["failed"])
    return parser.parse_args()


def main():
    options, found = _options(), defaultdict(list)
    for seed, text, verdict in campaign(options):
        found[verdict[:2]].append(seed)
        if verdict.kind == "failed" or (verdict.kind in options.shrink and len(found[verdict[:2]]) == 1):
            print(f"--- seed {seed} {verdict.kind}: {verdict.reason}\n{text}{verdict.detail}\n", flush=True)
    for (kind, reason), seeds in sorted(found.items(), key=lambda x: (x[0][0], -len(x[1]))):
        print(f"{len(seeds):6} {kind}" + (f": {reason} (seeds {str(seeds[:4])[1:-1]})" if reason else ""))
    return any(kind == "failed" for kind, _ in found)


if __name__ == "__main__":
    sys.exit(main())
