"""What the driver asks of a back end. This is internal: other packages use `tensorweld.plugin`.

A back end is a `Backend`, named by an entry point of the group `tensorweld.backends`. Ours are also listed
in `backends`. The module that holds one is imported whenever it is named, even for a program that is in the
cache. So it should import its compiler inside `build`, and leave its device alone until one of its functions
is called. A missing package or device is a `TensorweldError` from any of them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Final, Literal

from tensorweld.errors import InternalError
from tensorweld.ir.graph import Aliases, Graph, Types
from tensorweld.ir.types import Array, Shape
from tensorweld.runtime.abi import CallSite
from tensorweld.runtime.call import entry_fields, native_function
from tensorweld.runtime.loader import load_object
from tensorweld.runtime.native.records import Tables
from tensorweld.runtime.options import Options
from tensorweld.runtime.weights import Weight, all_resident

if TYPE_CHECKING:
    from tensorweld.ir import ops
    from tensorweld.runtime.native.linking import Permanent
    from tensorweld.runtime.sizing import Binding, Needs

BRIEF_CYCLES: Final = 20_000  # A call this short keeps the GIL: getting it back can take far longer.


@dataclass(frozen=True, slots=True)
class Compiled:
    """`call` checks its positional arguments, and returns fresh arrays.

    A result in `Options.aliases` may instead be the very array that it was written over. A back end is free
    to overlook the aliases, and may be given some even if it does not honour `donate`.
    """

    call: Callable[..., tuple[Array, ...]]
    scratch_bytes: int
    # For code with symbols, whether it is for arguments of some shapes. If it is not, `call` gives None.
    accepts: Callable[[Sequence[Shape]], bool] | None = field(default=None, kw_only=True)
    used_scratch: Callable[[], int] | None = field(default=None, kw_only=True)

    def most_scratch(self) -> int:
        """With symbols, it is the most bytes that a call has needed so far."""
        return self.used_scratch() if self.used_scratch else self.scratch_bytes


@dataclass(frozen=True, slots=True)
class CompiledModule:
    """Machine code as plain data. Nothing in it but `packed` depends on the process that made it."""

    objects: tuple[bytes, ...]
    entry: str  # The symbol of the function that `abi` describes.
    weights: tuple[Weight, ...]
    scratch_bytes: int
    threads: int
    is_brief: bool  # Whether a call is too short to be worth releasing the GIL.
    packed: tuple[Array, ...] = ()  # Keeps weights resident that were made ahead of loading. Never stored.
    ranks: int = 1  # How many the job must have.
    calls: Sequence[CallSite] = ()  # Its custom calls, whose targets are found when it is loaded.
    needs: "Needs | None" = None  # If it has symbolic sizes. `scratch_bytes` is then for the typical ones.
    has_trials: bool = False  # Whether its kernels may be so short that only timing shows if threads gain.


def load_module(
    module: CompiledModule, inputs: Types, outputs: Types, aliases: Aliases, check: "ops.Check | None"
) -> Compiled:
    """The rest are those of the program that the module was built from."""
    job = None
    if module.ranks > 1:
        from tensorweld.runtime.mpi.job import job_of

        job = job_of(module.ranks)
    call = native_function(
        load_object(*module.objects),
        module.entry,
        inputs=inputs,
        outputs=outputs,
        weights=all_resident(module.weights),
        aliases=aliases,
        check=check,
        scratch_bytes=module.scratch_bytes,
        threads=module.threads,
        release_gil=not module.is_brief,
        calls=module.calls,
        has_trials=module.has_trials,
    )
    return Compiled(job.in_turn(call) if job else call, module.scratch_bytes)


def load_sized(
    binding: "Binding",
    module: CompiledModule,
    inputs: Types,
    outputs: Types,
    aliases: Aliases,
    check: "ops.Check | None",
) -> Compiled:
    """The same, for a module with symbols."""
    from tensorweld.runtime.sized_call import accepts, most_scratch, sized_function

    if (needs := module.needs) is None:
        raise InternalError("the back end did not say how much memory the symbolic sizes need")
    tables, code, weights = Tables(), load_object(*module.objects), all_resident(module.weights)
    call = sized_function(
        tables,
        entry_fields(
            tables, code, module.entry, weights, module.threads, check, module.calls, module.has_trials
        ),
        binding=binding,
        needs=needs,
        inputs=inputs,
        outputs=outputs,
        aliases=aliases,
        brief_work=-1 if needs.cycles is None and not module.is_brief else BRIEF_CYCLES,
    )
    is_for, used = partial(accepts, call, inputs), partial(most_scratch, call)
    return Compiled(call, module.scratch_bytes, accepts=is_for, used_scratch=used)


@dataclass(frozen=True, slots=True)
class Backend:
    """Only a back end that generates code, and so wants the disk cache, needs the last three.

    Attributes:
        build: Compiles a graph that is as a front end made it. It gives a module if there is a `target`.
        kind: Decides which options it honours, and how its kernels are explained.
        target: Describes all that a module depends on but the graph, the options and our own source: for a
            device, its identity and the versions of its driver and compiler. It is made of numbers, strings,
            bytes, enums, tuples, frozensets and dataclasses.
        load: Makes a function of a module, perhaps in another process. It is also given the graph's parameter
            types, its result types, `Options.aliases` and its `passes.status.final_check`. It must read the
            weights before it returns, and let their errors through: the cache then builds again.
        runtime: The parts of the native runtime that loading a module will need. The cache keeps those too.
    """

    build: Callable[[Graph, Options], Compiled | CompiledModule]
    kind: Literal["cpu", "cuda", "opencl", "reference", "plugin"] = "plugin"
    target: Callable[[], object] | None = None
    load: Callable[[CompiledModule, Types, Types, Aliases, "ops.Check | None"], Compiled] = load_module
    runtime: Callable[[CompiledModule], Iterable["Permanent"]] = lambda module: ()

    def compile(self, graph: Graph, options: Options) -> Compiled:
        from tensorweld.passes.status import final_check

        if isinstance(built := self.build(graph, options), Compiled):
            return built
        return self.load(
            built, graph.parameter_types, graph.result_types, options.aliases, final_check(graph)
        )
