"""Runs the stages from a graph to a GPU's source and script."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tensorweld.backends.gpu.render import render
from tensorweld.backends.gpu.steps import ScriptWriter
from tensorweld.ir.graph import Graph
from tensorweld.ir.ops.collective import refuse_collectives
from tensorweld.kernels.gpu.grid import Grid
from tensorweld.memory.arena import Layout, assign_memory
from tensorweld.passes.lower.gpu.graph import lower
from tensorweld.passes.preparing import prepare_with
from tensorweld.plan.gpu.planner import make_plan
from tensorweld.plan.steps import Plan
from tensorweld.remat.order import reorder
from tensorweld.runtime.backend import Options
from tensorweld.runtime.gpu.script import Copy, Launch, Script
from tensorweld.target.gpu import Gpu


@dataclass(frozen=True, slots=True)
class GpuCode:
    """What each stage made of a graph."""

    plan: Plan
    layout: Layout
    written: Mapping[int, Sequence[Launch | Copy]]  # What each action of the layout became, by its `id`.
    grids: Mapping[str, Grid]
    script: Script
    source: str


def compile_graph(graph: Graph, gpu: Gpu, options: Options | None = None) -> GpuCode:
    options = options or Options(threads=1)
    progress, observe = options.progress, options.observe
    refuse_collectives(graph, f"the {gpu.dialect} back end")
    progress("optimising")
    graph = prepare_with(graph, partial(lower, gpu=gpu, tf32=options.tf32), observe, options.exact)
    progress("planning kernels")
    plan = reorder(make_plan(graph, gpu, options.tuning, options.aliases))
    observe("plan", plan)
    layout = assign_memory(plan)
    observe("buffers", layout)
    progress("generating loops")
    writer = ScriptWriter(layout, gpu)
    source = render(writer.grids, gpu)
    observe(gpu.dialect, source)
    return GpuCode(plan, layout, writer.written, writer.grids, writer.script, source)
