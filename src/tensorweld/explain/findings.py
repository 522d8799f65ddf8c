"""What a report holds, as plain data, and the numbers and sentences that the terminal and the page share."""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tensorweld.errors import Location
from tensorweld.formats.source import Origin

_RESOLUTION = 50e-9  # Seconds. The processor overlaps briefer work with what is around it.

REST = "tiny kernels and loop control"


@dataclass(frozen=True, slots=True)
class Line:
    where: Location
    origin: Origin


@dataclass(frozen=True, slots=True)
class StageFacts:
    staged: bool
    name: str  # The one that a pin takes.
    what: str  # The op, or the part of it that this is.
    type: str
    label: str
    tile: str
    lanes: int
    inlined: tuple[str, ...]  # Names.
    why_stored: str
    why_cut: str


@dataclass(frozen=True, slots=True)
class Roof:
    """The work of one call of a kernel, and the rates that this machine reaches."""

    operations: float
    traffic: int
    peak: float
    bandwidth: float

    @property
    def seconds(self) -> float:
        return max(self.operations / self.peak, self.traffic / self.bandwidth)

    @property
    def bound(self) -> str:
        return "compute" if self.operations / self.peak > self.traffic / self.bandwidth else "memory"


@dataclass(frozen=True, slots=True)
class Step:
    """A kernel, or a copy of a whole buffer."""

    name: str  # Such as `k3`, as the dump counts kernels, or `c0`.
    title: str
    inside: tuple[str, ...]  # The loops and branches around it, from the outermost.
    stages: tuple[StageFacts, ...]
    lines: tuple[Line, ...]
    sources: tuple[int, ...]  # The positions of the earlier steps whose results it reads.
    tiles: int
    threads: int = 1
    local_bytes: int = 0  # For all its threads.
    calls: int = 0
    seconds: float | None = None  # For all its calls. None if it is too small to time.
    roof: Roof | None = None

    @property
    def efficiency(self) -> float | None:
        if not (self.roof and self.seconds) or self.seconds < _RESOLUTION * self.calls:
            return None
        return self.roof.seconds * self.calls / self.seconds


@dataclass(frozen=True, slots=True)
class Lifetime:
    """A buffer in the arena, live from the step at `first` to that at `last`."""

    offset: int
    nbytes: int
    first: int
    last: int
    holds: str


@dataclass(frozen=True, slots=True)
class Findings:
    title: str
    signature: str
    processor: str
    threads: int  # 0 for a GPU.
    schedule: str  # How it was tuned, if it was.
    peak: float
    serial_peak: float
    seconds: float
    rest_seconds: float  # In tiny kernels and loop control.
    rounds: int
    scratch_bytes: int
    arena_bytes: int
    steps: tuple[Step, ...]
    lifetimes: tuple[Lifetime, ...]
    notes: tuple[str, ...] = ()  # Which dimensions are symbolic, and what fixed others.
    called_back: tuple[str, ...] = ()  # The functions that are not compiled, and where each is called.
    loops: tuple[str, ...] = ()  # Which of them threads share, and why not the others.

    @property
    def kernels(self) -> list[Step]:
        return [step for step in self.steps if step.stages]

    @property
    def total_seconds(self) -> float:
        """What shares are of. It is from the instrumented build, so differs a little from `seconds`."""
        return self.rest_seconds + sum(step.seconds or 0 for step in self.steps) or self.seconds


def scaled(number: float, base: int, units: Iterable[str]) -> str:
    """To three digits."""
    *smaller, largest = units
    for unit in smaller:
        if number < 999.5:
            return f"{_digits(number)} {unit}"
        number /= base
    return f"{_digits(number)} {largest}"


def _digits(number: float) -> str:
    return f"{number:.3g}" if 0.01 <= number < 999.5 else f"{number:,.0f}"


def duration(seconds: float) -> str:
    return scaled(seconds * 1e9, 1000, ("ns", "us", "ms", "s"))


def size(nbytes: float) -> str:
    return scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB"))


def flops(count: float) -> str:
    return scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def rate(bytes_a_second: float) -> str:
    return scaled(bytes_a_second, 1000, ("B/s", "kB/s", "MB/s", "GB/s"))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def printable(text: str) -> str:
    """Names come from a file, and must not be able to send commands to a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> Iterator[str]:
    """The lines of a table. The columns in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (x.rjust(widths[at]) if at in right else x.ljust(widths[at]) for at, x in enumerate(row))
        yield "  ".join(cells).rstrip()


def time_of(step: Step) -> str:
    if not step.calls:
        return "not run"
    return "tiny" if step.seconds is None else "<10 ns" if step.seconds < 1e-8 else duration(step.seconds)


def share_of(step: Step, findings: Findings) -> str:
    return f"{step.seconds / findings.total_seconds:.1%}" if step.seconds else ""


def roof_of(step: Step) -> str:
    return f"{step.efficiency:.0%} {step.roof.bound}" if step.roof and step.efficiency is not None else ""


def headline(findings: Findings) -> str:
    return (
        f"{duration(findings.seconds)} a call, {counted(len(findings.kernels), 'kernel')}, "
        f"{size(findings.scratch_bytes)} of scratch"
    )


def machine(findings: Findings) -> str:
    threads = f", {counted(findings.threads, 'thread')}" if findings.threads else ""
    return f"{findings.processor}{threads}, measured float32 peak {flops(findings.peak)}/s"


def caution(findings: Findings) -> str:
    gain = findings.peak / findings.serial_peak
    if gain >= 0.75 * findings.threads:
        return ""
    return (
        f"{findings.threads} threads reach only {gain:.1f} times the peak of one. They share cores, "
        "or the machine is busy and these figures are rough."
    )


def running(step: Step) -> str:
    parts = [counted(step.tiles, "tile") + (f" on {step.threads} threads" if step.threads > 1 else "")]
    parts += [f"{size(step.local_bytes)} of tile buffers"] if step.local_bytes else []
    parts += [f"in {place}" for place in reversed(step.inside)]
    if step.calls > 1:
        each = f" of {duration(step.seconds / step.calls)}" if step.seconds else ""
        parts.append(counted(step.calls, "call") + each)
    return ", ".join(parts)


def against_roof(step: Step) -> str:
    if not step.calls:
        return "it did not run with these inputs"
    if step.seconds is None:
        return "not timed: it is so small that it is inlined into the program"
    if step.roof is None or step.efficiency is None:
        return "too brief to compare"
    roof, each = step.roof, step.seconds / step.calls
    arithmetic = f"{flops(roof.operations)} at {flops(roof.operations / each)}/s (peak {flops(roof.peak)}/s)"
    memory = f"{size(roof.traffic)} at {rate(roof.traffic / each)} (peak {rate(roof.bandwidth)})"
    return f"{arithmetic}; {memory}" if roof.operations else memory


def placement(stage: StageFacts) -> str:
    return "stage" if stage.staged else "materialise"


def loops(stage: StageFacts) -> str:
    return stage.tile + (f", {stage.lanes} lanes" if stage.lanes > 1 else "")


def ranges(numbers: Iterable[int]) -> str:
    """Such as `4-7, 9`."""
    ordered = sorted(set(numbers))
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(ordered), lambda x: x[1] - x[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
