"""The cpu back end as the driver sees it. The compiler is imported only if the cache lacks a program."""

from tensorweld.ir.graph import Graph
from tensorweld.runtime.backend import OPTIONS, Backend, CompiledModule, ModuleCompiler, Options, load_module
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.pool import POOL_CODE
from tensorweld.runtime.native.trampoline import TRAMPOLINE_CODE
from tensorweld.target import host_target


def _build(graph: Graph, options: Options) -> CompiledModule:
    from tensorweld.backends.cpu.compiler import build_module

    return build_module(graph, host_target(), options)


def _runtime(image: CompiledModule) -> tuple[Permanent, ...]:
    return (TRAMPOLINE_CODE, POOL_CODE) if image.threads > 1 else (TRAMPOLINE_CODE,)


_IMAGES = ModuleCompiler(host_target, _build, load_module, _runtime)
CPU = Backend(_IMAGES.compile, honours=OPTIONS - {"tf32"}, images=_IMAGES, kernels="cpu")
