"""What the driver asks of a back end. This is internal: other packages use `tensorweld.plugin`.

A back end is a `Backend`, named by an entry point of the group `tensorweld.backends`. Ours are also in the
table of `driver/backends.py`. One that generates code, and so wants the disk cache, is declared like this:

    images = ModuleCompiler(target=describe_device, build=build_module, load=load_module)
    DEVICE = Backend(images.compile, honours=frozenset({"exact", "dump"}), images=images)

The module that holds it is imported whenever it is named, even for a program that is in the cache. So it
should import its compiler inside `build`, and leave its device alone until one of its functions is called.
A missing package or device is a `TensorweldError` from any of them.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Final, Literal, TypeAlias

from tensorweld.ir.graph import Aliases, Graph, Types
from tensorweld.ir.types import Array
from tensorweld.runtime.call import native_function
from tensorweld.runtime.loader import load_object
from tensorweld.runtime.weights import Weight, all_resident
from tensorweld.schedule.tuning import Tuning

if TYPE_CHECKING:
    from tensorweld.ir import ops


if TYPE_CHECKING:
    from tensorweld.ir import ops
    from tensorweld.runtime.native.linking import Permanent


# Those of `tensorweld.compile`.
OPTIONS: Final = frozenset(
    {"threads", "memory_limit", "autotune", "exact", "donate", "recompute", "pins", "dump", "tf32"}
)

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
    tf32: bool = False  # Lets tensor cores take f32 factors, rounded to 11 bits.
    aliases: Aliases = ()  # Results that may be written over arguments.


@dataclass(frozen=True, slots=True)
class Compiled:
    """`call` checks its positional arguments, and returns fresh arrays.

    A result in `Options.aliases` may instead be the very array that it was written over. A back end is free
    to overlook the aliases, and may be given some even if it does not honour `donate`.
    """

    call: Callable[..., tuple[Array, ...]]
    scratch_bytes: int


@dataclass(frozen=True, slots=True)
class ModuleCompiler:
    """Compiling in two halves, so that the disk cache can keep what is between them.

    Attributes:
        target: Describes all that a module depends on but the graph, the options, the back end's name and
            our own source: for a device, its identity and the versions of its driver and compiler. It is
            made of numbers, strings, bytes, enums, tuples, frozensets and dataclasses.
        build: Makes the image of a graph that is as a front end made it.
        load: Makes a function of a module, perhaps in another process. It is also given the graph's parameter
            types, its result types, `Options.aliases` and its `passes.status.final_check`. It must read the
            weights before it returns, and let their errors through: the cache then builds again.
        runtime: The parts of the native runtime that loading a module will need. The cache keeps those too.
    """

    target: Callable[[], object]
    build: Callable[[Graph, Options], "CompiledModule"]
    load: Callable[["CompiledModule", Types, Types, Aliases, "ops.Check | None"], Compiled]
    runtime: Callable[["CompiledModule"], Iterable["Permanent"]] = lambda image: ()

    def compile(self, graph: Graph, options: Options) -> Compiled:
        from tensorweld.passes.status import final_check

        image = self.build(graph, options)
        return self.load(
            image, graph.parameter_types, graph.result_types, options.aliases, final_check(graph)
        )


@dataclass(frozen=True, slots=True)
class Backend:
    """The driver goes by what is declared here to check options, and to cache and explain a program.

    Attributes:
        compile: Makes a function of a graph that is as a front end made it.
        honours: Which of `OPTIONS` it keeps to. The driver refuses any other that the user gives.
        images: If it has them, they are used instead of `compile` while the disk cache is on.
        kernels: The kind of kernels that it plans, for `explain`.
    """

    compile: Callable[[Graph, Options], Compiled]
    honours: frozenset[str] = frozenset()
    images: ModuleCompiler | None = None
    kernels: Literal["cpu", "gpu"] | None = None


# A compiled program as plain data, and how to make a function of it.


@dataclass(frozen=True, slots=True)
class CompiledModule:
    """Nothing in it but `packed` depends on the process that made it."""

    objects: tuple[bytes, ...]
    entry: str  # The symbol of the function that `abi` describes.
    weights: tuple[Weight, ...]
    scratch_bytes: int
    threads: int
    is_brief: bool  # Whether a call is too short to be worth releasing the GIL.
    packed: tuple[Array, ...] = ()  # Keeps weights resident that were made ahead of loading. Never stored.
    ranks: int = 1  # How many the job must have.


def load_module(
    image: CompiledModule, inputs: Types, outputs: Types, aliases: Aliases, check: "ops.Check | None"
) -> Compiled:
    """The rest are those of the program that the image was built from."""
    job = None
    if image.ranks > 1:
        from tensorweld.runtime.mpi.job import job_of

        job = job_of(image.ranks)
    call = native_function(
        load_object(*image.objects),
        image.entry,
        inputs=inputs,
        outputs=outputs,
        weights=all_resident(image.weights),
        aliases=aliases,
        check=check,
        scratch_bytes=image.scratch_bytes,
        threads=image.threads,
        release_gil=not image.is_brief,
        job=job.address if job else 0,
    )
    return Compiled(job.in_turn(call) if job else call, image.scratch_bytes)
