"""Runs the stages from a graph to machine code, and loads it."""

import gc
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from tensorweld.backends.cpu.costs import CYCLE_SCALE
from tensorweld.backends.cpu.kernels.program import Code, build_program
from tensorweld.backends.cpu.llvm.parts import Parts
from tensorweld.backends.cpu.llvm.render import ENTRY, write_early, write_program
from tensorweld.backends.cpu.llvm.writer import ModuleWriter
from tensorweld.backends.cpu.lowering import lower
from tensorweld.backends.cpu.lowering.fft import StockhamTransforms
from tensorweld.backends.cpu.memory_limit import fit
from tensorweld.backends.cpu.planner import assign_layouts, finish_plan, vectorised
from tensorweld.errors import LimitError
from tensorweld.ir import ops
from tensorweld.ir.graph import Aliases, Graph
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.ir.sizes import Size, estimate, most
from tensorweld.ir.types import Array, DType
from tensorweld.passes.pipeline import prepare_with, tidy
from tensorweld.passes.prove import prove_indices
from tensorweld.passes.raising import raise_loops
from tensorweld.passes.rewrite import has_composites
from tensorweld.passes.sizes import has_symbols, largest_tensors
from tensorweld.passes.status import final_check, should_branch_out
from tensorweld.runtime.backend import CompiledModule
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.pool import POOL_CODE
from tensorweld.runtime.options import Observer, Options
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.sizing import Needs
from tensorweld.runtime.weights import all_resident
from tensorweld.schedule.arena import Layout, assign_memory
from tensorweld.schedule.buffer import ALIGNMENT, Buffer, Space
from tensorweld.schedule.order import reorder
from tensorweld.schedule.plan import Plan
from tensorweld.target import Target

_SLOW_TO_PACK = 4 << 20  # Bytes of weights.
_SHORT_CYCLES = 200_000
_FEW_BYTES = 1 << 20  # Of constants.
_BRIEF_CYCLES = 20_000  # A call this short keeps the GIL: getting it back can take far longer.

_is_paused = False  # Whether `collector_paused` has turned the collector off.


@dataclass(frozen=True, slots=True)
class Generated:
    """What each stage made of a graph."""

    plan: Plan
    layout: Layout
    code: Code
    llvm: str
    threads: int  # No more than were asked for.


def build_module(
    graph: Graph,
    target: Target,
    options: Options,
    runtime: Callable[[CompiledModule], Iterable[Permanent]] = lambda module: (),
) -> CompiledModule:
    """`runtime` says what native code a module needs around it. That is compiled at the same time."""
    constants = (node.op for node in graph.all_nodes() if isinstance(node.op, ops.Constant))
    packed: list[Array] = []
    with ExitStack() as paused, Parts(target, options.threads) as parts:
        if sum(op.type.nbytes for op in constants) < _FEW_BYTES:
            paused.enter_context(collector_paused())
        started: set[Permanent] = set()

        def start(code: Permanent) -> None:
            if code.object_code is None and code not in started:
                started.add(code)
                parts.also(partial(options.emit_runtime, code))

        def observe(stage: str, made: object) -> None:
            options.observe(stage, made)
            if isinstance(made, Plan) and options.threads > 1 and any(x.parallel for x in made.fusions()):
                start(POOL_CODE)

        module = _without_code(
            graph, generate(graph, target, replace(options, observe=observe), module=parts)
        )
        options.progress("generating machine code")
        for code in runtime(module):
            start(code)
        if sum(weight.type.nbytes for weight in module.weights if weight.is_deferred) < _SLOW_TO_PACK:
            parts.also(paused.close, is_long=False)
            objects = parts.objects()
        else:
            paused.close()
            objects = parts.objects(lambda: packed.extend(all_resident(module.weights)))
    return replace(module, objects=objects, packed=tuple(packed))


def _without_code(graph: Graph, generated: Generated) -> CompiledModule:
    code, layout, threads = generated.code, generated.layout, generated.threads
    is_alike = all(type.is_static for type in graph.parameter_types)  # Or its calls' times say little.
    return CompiledModule(
        (),
        ENTRY,
        tuple(layout.weights),
        scratch_bytes=estimate(layout.arena_bytes + threads * code.local_bytes),
        threads=threads,
        is_brief=code.cycles <= _BRIEF_CYCLES,
        ranks=ranks_of(graph),
        calls=code.calls,
        needs=needs_of(generated) if has_symbols(graph) else None,
        has_trials=threads > 1 and is_alike and _has_short_kernels(generated),
    )


def _has_short_kernels(generated: Generated) -> bool:
    """Whether those that threads share are short on the whole, or some are short and may be in a loop."""
    cycles = [fusion.cycles for fusion in generated.plan.fusions() if fusion.parallel] or [0]
    return (min(cycles) if math.isinf(generated.code.cycles) else sum(cycles) / len(cycles)) < _SHORT_CYCLES


def needs_of(generated: Generated) -> Needs:
    code = generated.code
    cycles = None if math.isinf(code.cycles) else code.scaled_cycles // CYCLE_SCALE
    return Needs(
        generated.layout.arena_bytes, code.local_bytes, largest_tensors(generated.plan.graph), cycles
    )


@ieee_mode()
def generate(
    graph: Graph,
    target: Target,
    options: Options | None = None,
    polls: bool = True,
    module: ModuleWriter | None = None,
) -> Generated:
    """Without `polls`, the code never looks for Ctrl-C. `module` is given each kernel once that is built."""
    options = options or Options(threads=1)
    has_status = final_check(graph) or ranks_of(graph) > 1
    status = Buffer(Space.OUTPUT, len(graph.results), DType.I32.itemsize) if has_status else None
    options.progress("optimising")

    def attempt(may_copy: bool) -> Generated:
        prepared = prepare(graph, target, options.observe, options.exact, may_copy, options.aliases)
        with collector_paused():  # The passes' garbage may hold large constants.
            return _from_prepared(prepared, module or ModuleWriter(target), options, status, polls)

    if options.memory_limit is not None and any(isinstance(x.op, ops.Scatter) for x in graph.all_nodes()):
        with suppress(LimitError):
            return attempt(may_copy=True)
        return attempt(may_copy=False)
    return attempt(may_copy=True)


def prepare(
    graph: Graph,
    target: Target,
    observe: Observer = lambda stage, made: None,
    exact: bool = False,
    may_copy: bool = True,
    aliases: Aliases = (),
) -> Graph:
    """The graph that the planner takes. It does not depend on the tuning."""

    def lowered(graph: Graph) -> Graph:
        if (proved := prove_indices(graph)) is not graph:
            observe("prove_indices", proved)
            graph = tidy(proved, observe)
        if (raised := raise_loops(graph, exact)) is not graph:
            observe("raise_loops", raised)
            graph = tidy(raised, observe)
        return lower(graph, target, exact, may_copy, aliases)

    # Procedures are long, and divide 64-bit indices, so a small processor is better off without them.
    if target.pointer_bytes == 8 and target.vector_bytes and has_composites(graph):
        from tensorweld.backends.cpu.linalg import use_procedures

        graph = use_procedures(graph, target)
    return prepare_with(graph, lowered, observe, exact, should_branch_out(graph), StockhamTransforms(target))


def _from_prepared(
    graph: Graph, module: ModuleWriter, options: Options, status: Buffer | None, polls: bool
) -> Generated:
    target, progress, observe = module.target, options.progress, options.observe
    progress("planning kernels")
    untiled = vectorised(graph, target, options.tuning, options.aliases)
    if (arranged := assign_layouts(untiled, target)) is not graph:
        observe("assign_layouts", arranged)
        untiled = vectorised(tidy(arranged, observe), target, options.tuning, options.aliases)
    plan, threads = reorder(finish_plan(untiled, target, options.tuning)), options.threads
    if options.memory_limit is not None:
        plan, threads = fit(plan, options.memory_limit, threads, target, options.tuning)
    observe("plan", plan)
    layout = assign_memory(plan)
    observe("buffers", layout)
    progress("generating loops")
    # A limit was fitted to as many threads as the plan's own kernels use.
    may_add_threads = options.memory_limit is None or any(fusion.parallel for fusion in plan.fusions())
    shares = options.bundles and options.memory_limit is None and target.pointer_bytes == 8
    bundles = options.bundles and may_add_threads
    code = build_program(
        layout.actions, target, bundles, polls, shares, partial(write_early, module), may_add_threads
    )
    observe("loops", code)
    if has_symbols(graph) or isinstance(code.local_bytes, Size):  # `write_program` says why.
        layout = replace(layout, arena_bytes=layout.arena_bytes + ALIGNMENT)
    check_addressable(graph, layout, code.local_bytes * (threads if code.parallel else 1), target)
    llvm = write_program(module, code.body, layout.arena_bytes, code.local_bytes, status)
    observe("llvm", llvm)
    return Generated(plan, layout, code, llvm, threads if code.parallel else 1)


def check_addressable(graph: Graph, layout: Layout, local_bytes: int, target: Target) -> None:
    """Refuses a program that a 32-bit target's pointers could not span.

    C and LLVM allow no one object to take half of the address space. `local_bytes` are all threads'.
    """
    if target.pointer_bytes == 8:
        return
    types = *graph.parameter_types, *graph.result_types, *(weight.type for weight in layout.weights)
    sizes = list(map(most, [layout.arena_bytes + local_bytes, *(type.nbytes for type in types)]))
    if max(sizes) >= 1 << 31 or sum(sizes) >= 1 << 32:
        raise LimitError(
            f"the program's arrays, weights and scratch take {sum(sizes):,} bytes, {max(sizes):,} of them in "
            f"one piece, and {target.architecture} has room for 4 GiB, in pieces of less than 2 GiB",
            fix="use smaller shapes or a memory limit, or build for a 64-bit target",
        )


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses Python's cycle collector, which would scan a compilation's objects over and over.

    Of threads that overlap here, the one that paused it resumes it, so it is never left off.
    """
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


os.register_at_fork(after_in_child=_resume)  # The thread that paused it may have been left behind.
