"""The cpu back end as the driver sees it. The compiler is imported only if the cache lacks a program."""

from tensorweld.ir.graph import Graph
from tensorweld.runtime.backend import Backend, CompiledModule
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.pool import POOL_CODE
from tensorweld.runtime.native.trampoline import TRAMPOLINE_CODE
from tensorweld.runtime.native.trials import TRIALS_CODE
from tensorweld.runtime.options import Options
from tensorweld.target import host_target


def _build(graph: Graph, options: Options) -> CompiledModule:
    from tensorweld.backends.cpu.compiler import build_module

    return build_module(graph, host_target(), options, _runtime)


def _runtime(module: CompiledModule) -> tuple[Permanent, ...]:
    parts: tuple[Permanent, ...] = (TRAMPOLINE_CODE, POOL_CODE) if module.threads > 1 else (TRAMPOLINE_CODE,)
    if module.has_trials:
        parts += (TRIALS_CODE,)
    if module.needs is None:
        return parts
    from tensorweld.runtime.native.sized import SIZED_CODE

    return *parts, SIZED_CODE


CPU = Backend(_build, "cpu", host_target, runtime=_runtime)
