"""What the driver asks of a back end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from tensorweld.ir.graph import Aliases, Graph
from tensorweld.ir.types import Array
from tensorweld.plan.tuning import Tuning

# Given the name of a pass or stage, and what it made.
Observer: TypeAlias = Callable[[str, object], None]


@dataclass(frozen=True, slots=True)
class Options:
    threads: int
    progress: Callable[[str], None] = lambda stage: None  # Told each stage as it begins.
    tuning: Tuning = field(default_factory=Tuning)
    observe: Observer = lambda stage, made: None
    memory_limit: int | None = None  # The most that `scratch_bytes` may be.
    bundles: bool = True  # Whether small kernels may share a launch.
    exact: bool = False  # Forbids the inexact rewrites.
    aliases: Aliases = ()  # Results that may be written over arguments.


@dataclass(frozen=True, slots=True)
class Compiled:
    """`call` checks its positional arguments, and returns fresh arrays.

    A result in `Options.aliases` may instead be the very array that it was written over.
    """

    call: Callable[..., tuple[Array, ...]]
    scratch_bytes: int


# The graph is as a front end made it.
Backend: TypeAlias = Callable[[Graph, Options], Compiled]
