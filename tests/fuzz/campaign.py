"""Draws cases, checks them and keeps those that fail."""

import itertools
from collections import Counter, defaultdict

import hypothesis
from fuzz.check import UNDECIDED
from fuzz.grow.programs import cases, symbolic_case
from fuzz.saved import save
from fuzz.shrink import shrink
from fuzz.worker import Worker

_BATCH = 100  # Hypothesis remembers every example of a run, so a long campaign is many short runs.
_SHRUNK = 3  # Cases of one kind of failure.


def draw_cases(seed):
    """An endless stream of cases, the same for the same seed."""
    for batch in itertools.count():
        seen = set()
        for case in _draw_batch(f"{seed}/{batch}"):
            # Hypothesis follows each example with small variations, which would only inflate the count.
            outline = _outline(case.graph)
            if 2 * len(outline - seen) > len(outline):
                seen |= outline
                yield case


def draw_symbolic_cases(seed):
    return (symbolic_case(f"{seed}-{number}") for number in itertools.count())


def _outline(graph):
    nodes = [node for part in graph.walk() for node in part.nodes]
    return {(node.op, node.results[0].shape) for node in nodes if any(x.shape for x in node.operands)} or {
        (node.op, node.results[0].type) for node in nodes
    }


def _draw_batch(seed):
    drawn = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=_BATCH,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(cases())
    def collect(case):
        drawn.append(case)

    collect()
    return drawn


class Campaign:
    """`faults` maps each kind of failure to the folders of its cases.

    A program that the compiler would specialise is only counted, unless `must_decide`.
    """

    def __init__(self, folder, shrinks=False, backend="cpu", must_decide=False):
        self.folder, self.shrinks, self.backend, self.must_decide = folder, shrinks, backend, must_decide
        self.counts = Counter()
        self.faults = defaultdict(list)

    def run(self, seed, programs, keep_going=False, progress=lambda: None, draw=draw_cases):
        with Worker(self.backend) as worker:
            for number, case in zip(range(programs), draw(seed), strict=False):
                verdict = worker.check(case)
                self.counts.update(verdict.counts, programs=1)
                if verdict.fault.startswith(UNDECIDED) and not self.must_decide:
                    self.counts[verdict.fault] += 1
                elif verdict.fault:
                    self._keep(case, verdict, worker, f"{seed}-{number}")
                progress()
                if self.faults and not keep_going:
                    break
        return self

    def _keep(self, case, verdict, worker, name):
        folder = self.folder / verdict.fault.replace(" ", "-") / name
        self.faults[verdict.fault].append(folder)
        record(case, verdict, folder)
        if self.shrinks and verdict.fault != "timeout" and len(self.faults[verdict.fault]) <= _SHRUNK:
            case = shrink(case, verdict.fault, worker)
            record(case, worker.check(case), folder)

    def summary(self):
        lines = [", ".join(f"{count} {name}" for name, count in sorted(self.counts.items()))]
        lines += [f"{len(found)} x {fault}, first in {found[0]}" for fault, found in self.faults.items()]
        return "\n".join(lines)


def record(case, verdict, folder):
    save(case, folder)
    (folder / "fault.txt").write_text(f"{verdict.fault}\n{verdict.detail}\n")
