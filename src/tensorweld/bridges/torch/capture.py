"""Has AOTAutograd turn a graph from Dynamo into forward and backward graphs of ATen ops."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._functorch.aot_autograd import aot_module_simplified

from tensorweld.bridges.torch.graph import CompiledGraph
from tensorweld.bridges.torch.options import Options
from tensorweld.bridges.torch.partition import WRITE
from tensorweld.frontends.aten.importer import FxNode
from tensorweld.frontends.aten.site import HANDLERS

# Beyond those that lead to Core ATen.
_ALSO_DECOMPOSED: Final = """
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    grid_sampler_2d permute_copy replication_pad1d_backward replication_pad2d_backward view_copy
    upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
"""


@functools.cache
def decompositions() -> Mapping[Any, Callable[..., Any]]:
    """PyTorch's, for the ops that we lack. Random ops stay whole, so that they draw what eager mode draws."""
    extra = [functools.reduce(getattr, name.split("."), torch.ops.aten) for name in _ALSO_DECOMPOSED.split()]
    table = _core_aten_decompositions_post_autograd() | get_decompositions(extra)
    return {
        op: decompose
        for op, decompose in table.items()
        if op.name() not in HANDLERS and torch.Tag.nondeterministic_seeded not in op.tags
    }


def capture(module: Any, examples: Sequence[Any], options: Options) -> Any:
    def for_training(graph: Any, _: object) -> Any:
        return CompiledGraph(graph, options)

    def for_backward(graph: Any, _: object) -> Any:
        # It runs outside the compiled function, where Dynamo might trace it.
        call = torch.compiler.disable(CompiledGraph(graph, options).__call__)
        call._boxed_call = True
        return call

    def for_inference(graph: Any, _: object) -> Any:
        return CompiledGraph(graph, options, _weights(graph) if options.freeze else ())

    compiled = aot_module_simplified(
        module,
        examples,
        fw_compiler=for_training,
        bw_compiler=torch.compiler.disable(for_backward),
        inference_compiler=for_inference,
        decompositions=dict(decompositions()),
        keep_inference_input_mutations=True,
    )
    return torch.compiler.disable(compiled)


def _weights(module: Any) -> list[int]:
    """The positions of the parameters and buffers that are worth freezing."""
    context = torch._guards.TracingContext.try_get()
    static = set(context.fw_metadata.static_input_indices) if context and context.fw_metadata else set()
    placeholders = module.graph.find_nodes(op="placeholder")
    return [at for at, node in enumerate(placeholders) if at in static and _is_worth_freezing(node)]


def _is_worth_freezing(node: FxNode) -> bool:
    """A table that is only looked up in is read as fast where it is."""
    example = node.meta.get("val")
    return (
        isinstance(example, torch.Tensor)
        and example.device.type == "cpu"
        and example.layout == torch.strided
        and all(isinstance(size, int) for size in (*example.shape, *example.stride()))
        and not any(user.target is WRITE and user.args[0] is node for user in node.users)
        and not all(user.target is torch.ops.aten.embedding.default for user in node.users)
    )
