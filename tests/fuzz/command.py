"""The fuzzer's command line."""

import argparse
import tempfile
from pathlib import Path

from fuzz.campaign import Campaign, draw_cases, draw_symbolic_cases, record
from fuzz.saved import load
from fuzz.shrink import shrink
from fuzz.worker import Worker


def main():
    parser = argparse.ArgumentParser(description="Compare generated code with the reference evaluator.")
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--backend", choices=("cpu", "opencl", "cuda"), default="cpu", help="with no GPU, cuda is simulated"
    )
    parser.add_argument("--symbolic", action="store_true", help="draw sizes that are known only at run time")
    parser.add_argument("--must-decide", action="store_true", help="with those, specialising is a failure")
    parser.add_argument("--keep-going", action="store_true", help="do not stop at the first failure")
    parser.add_argument("--shrink", action="store_true", help="make each failing case smaller")
    parser.add_argument("--out", type=Path, default=Path(tempfile.gettempdir(), "tensorweld-faults"))
    parser.add_argument("--replay", type=Path, nargs="+", metavar="FOLDER", help="check saved cases instead")
    options = parser.parse_args()
    if options.replay:
        with Worker(options.backend) as worker:
            faults = [_replay(folder, worker, options.shrink) for folder in options.replay]
        return int(any(faults))
    return _fuzz(options)


def _fuzz(options):
    campaign = Campaign(options.out, options.shrink, options.backend, options.must_decide)

    def progress():
        if campaign.counts["programs"] % 100 == 0 and campaign.counts["programs"] < options.programs:
            failed = sum(map(len, campaign.faults.values()))
            print(f"{campaign.counts['programs']} programs, {failed} failed", flush=True)

    draw = draw_symbolic_cases if options.symbolic else draw_cases
    campaign.run(options.seed, options.programs, options.keep_going, progress, draw)
    print(campaign.summary())
    return int(bool(campaign.faults))


def _replay(folder, worker, shrinks):
    case = load(folder)
    verdict = worker.check(case)
    print(f"{folder}: {verdict.fault or 'passes'}\n{verdict.detail}".rstrip(), flush=True)
    if verdict.fault and shrinks:
        case = shrink(case, verdict.fault, worker)
        record(case, worker.check(case), folder / "shrunk")
    return verdict.fault
