"""What a report holds, as plain data that the terminal table and the page both show."""

from dataclasses import dataclass

from tensorweld.errors import Location
from tensorweld.frontends.origins import Origin

_RESOLUTION = 50e-9  # Seconds. The processor overlaps briefer work with what is around it.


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

    @property
    def kernels(self) -> list[Step]:
        return [step for step in self.steps if step.stages]

    @property
    def total_seconds(self) -> float:
        """What shares are of. It is from the instrumented build, so differs a little from `seconds`."""
        return self.rest_seconds + sum(step.seconds or 0 for step in self.steps) or self.seconds
