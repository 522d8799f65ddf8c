"""The order of the passes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, TypeAlias

from tensorweld.errors import UnsupportedError
from tensorweld.ir.graph import Graph
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.ir.ops.control import has_seed
from tensorweld.ir.verifier import verify
from tensorweld.library.fft import Transforms
from tensorweld.passes.axes import merge_axes
from tensorweld.passes.collectives import lower_collectives
from tensorweld.passes.complex import split_complex
from tensorweld.passes.dead_code import remove_dead_code
from tensorweld.passes.fft import lower_ffts
from tensorweld.passes.hoist import hoist_invariants
from tensorweld.passes.inline import inline_calls
from tensorweld.passes.layers import compare_rectified, fold_scales, keep_channels_last
from tensorweld.passes.loops import count_loops, unroll_loops
from tensorweld.passes.merge import merge_parallel
from tensorweld.passes.quantized import compute_with_integers
from tensorweld.passes.rewrite import expand_composites
from tensorweld.passes.simplify import simplify
from tensorweld.passes.sizes import scope_sizes
from tensorweld.passes.status import final_check, status_as_result

Transform: TypeAlias = Callable[[Graph], Graph]
Watcher: TypeAlias = Callable[[str, Graph], None]  # Shown each pass's name and output.


@dataclass(frozen=True, slots=True)
class Pass:
    """`after` names the passes that must come earlier, each with the reason."""

    run: Transform
    after: Mapping[Transform, str] = field(default_factory=dict)
    is_exact: bool = True


TIDY: Final = (
    Pass(simplify),
    Pass(hoist_invariants, after={simplify: "it finds the carries that are invariant"}),
    Pass(simplify, after={hoist_invariants: "hoisted nodes may fold, or repeat those outside"}),
    Pass(remove_dead_code, after={hoist_invariants: "it leaves invariant operands unused"}),
)

OPTIMIZE: Final = (
    Pass(expand_composites),
    Pass(inline_calls),
    Pass(compute_with_integers, after={inline_calls: "it does not look into calls"}, is_exact=False),
    Pass(count_loops, after={inline_calls: "it does not look into calls"}),  # Most are found here.
    Pass(simplify, after={inline_calls: "rules do not match across calls"}),
    Pass(count_loops, after={simplify: "it lays bare the counters of the other loops"}),
    Pass(unroll_loops, after={count_loops: "only a For is unrolled"}),
    Pass(compare_rectified, after={simplify: "it merges equal thresholds into one value"}),
    Pass(keep_channels_last, after={simplify: "it joins transposes that follow each other"}),
    Pass(merge_axes, after={simplify: "it joins transposes that follow each other"}),
    *TIDY,
)

# These two run on a tidy graph. It is tidied again only if they change it.
INEXACT: Final = (Pass(fold_scales),)
MERGE: Final = (Pass(merge_parallel),)


def optimize(graph: Graph, watch: Watcher | None = None, exact: bool = False) -> Graph:
    """Takes a graph from a front end."""
    verify(graph, blame="the front end")
    graph = _run([step for step in OPTIMIZE if step.is_exact or not exact], graph, watch)
    for passes in [MERGE] if exact else [INEXACT, MERGE]:
        if (changed := _run(passes, graph, watch)) is not graph:
            graph = _run(TIDY, changed, watch)
    return graph


def tidy(graph: Graph, watch: Watcher | None = None) -> Graph:
    """Takes a graph that was optimized and then lowered."""
    verify(graph, blame="lowering", types=False)
    return _run(TIDY, graph, watch)


def _run(passes: Sequence[Pass], graph: Graph, watch: Watcher | None) -> Graph:
    """Graphs are immutable, so each is verified once, and no pass is run on its own output."""
    outputs: dict[Transform, Graph] = {}
    for step in passes:
        if outputs.get(step.run) is graph:
            continue
        result = outputs[step.run] = step.run(graph)
        if watch:
            watch(step.run.__name__, result)  # Before verifying, so that broken IR is dumped too.
        if result is not graph:
            verify(result, blame=step.run.__name__, types=False)
        graph = result
    return graph


def prepare_with(
    graph: Graph,
    lower: Callable[[Graph], Graph],
    observe: Callable[[str, object], None],
    exact: bool,
    branches_out: bool = False,
    transforms: Transforms | None = None,
) -> Graph:
    """All the passes before planning. `lower` takes an optimised graph with no complex numbers in it."""
    if has_seed(graph):  # The driver has made it a parameter for every other purpose.
        raise UnsupportedError(
            "code built ahead of time has no state, so stablehlo.rng would repeat its numbers at each call",
            fix="pass a key as an input, as for jax.random or stablehlo.rng_bit_generator",
        )
    observe("input", graph)
    has_status, graph = final_check(graph) is not None, status_as_result(graph, branches_out)
    graph = scope_sizes(graph)
    if ranks_of(graph) > 1:
        observe("lower_collectives", graph := lower_collectives(graph, has_status))
    graph = optimize(graph, observe, exact)
    if (real := split_complex(lower_ffts(graph, transforms))) is not graph:
        observe("split_complex", real)
        graph = optimize(real, observe, exact)
    if (lowered := lower(graph)) is not graph:
        observe("lower", lowered)
        graph = tidy(lowered, observe)
    return graph
