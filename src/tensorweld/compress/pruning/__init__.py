"""What `tensorweld.prune` does: checks the options and the layers, and runs the steps in order."""

import numbers
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Final

import numpy as np

from tensorweld.compress.layers import Layer, find_layers, name_of, prepare
from tensorweld.compress.pruning.channels import shares_of_zeros, unread_rows
from tensorweld.compress.pruning.fitting import LayerwiseRun, fitted, without_rows, without_smallest
from tensorweld.compress.pruning.matrices import Edit, working_type
from tensorweld.compress.pruning.refit import Zeros
from tensorweld.compress.pruning.transform import find_biases, plain_layers, with_fewer_channels, with_zeros
from tensorweld.compress.source import Batch, CompressedSource, Trial, trials
from tensorweld.errors import ArgumentError, BadValueError, TensorweldError, UnsupportedError
from tensorweld.formats.source import Origins, Source
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.types import Array
from tensorweld.passes.compressed import is_compressed

STRUCTURES: Final = ("unstructured", "blocks", "channels")
_BLOCK: Final = 4


def prune(
    source: Source,
    sparsity: float,
    batches: Sequence[Batch] | None,
    structure: str,
    block: int | None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Source:
    """Takes options that `check_options` has passed."""
    for number, batch in enumerate(batches or ()):
        if not any(x.size for x in batch):
            raise ArgumentError(f"calibration batch {number} is empty", fix="give it at least one row")
    progress("finding the layers")
    found = trials(source, batches) if batches else []
    graph = found[0].graph if found else prepare(typical_graph(source))
    layers = checked_layers(graph, source.origins)
    progress("pruning")
    edits: dict[Hashable, Edit] = {}
    if sparsity and structure == "channels":
        edits = _channel_edits(graph, source.origins, layers, found, float(sparsity))
    elif sparsity:
        width = int(block or _BLOCK) if structure == "blocks" else 1
        edits = _zero_edits(source.origins, layers, found, float(sparsity), width)
    transform = with_fewer_channels if structure == "channels" else with_zeros
    return CompressedSource(source, partial(transform, edits), batches or ())


def check_options(sparsity: object, structure: object, block: object) -> None:
    if isinstance(sparsity, bool) or not isinstance(sparsity, numbers.Real) or not 0 <= float(sparsity) < 1:
        shown = sparsity if isinstance(sparsity, numbers.Real) else f"of type {type(sparsity).__name__}"
        raise ArgumentError(
            f"the sparsity must be a number from 0 to just under 1, but is {shown}",
            fix="give the share of the weights to remove, such as 0.9 for 90%",
        )
    if not isinstance(structure, str) or structure not in STRUCTURES:
        raise ArgumentError(f"there is no structure {structure!r}", fix=f"use one of {', '.join(STRUCTURES)}")
    if block is not None and structure != "blocks":
        raise ArgumentError(f"{structure} pruning takes no block size", fix='use the structure "blocks"')
    if block is not None and (not isinstance(block, numbers.Integral) or block not in (2, 4, 8, 16)):
        raise ArgumentError(f"a block is 2, 4, 8 or 16 outputs, not {block!r}")


def _channel_edits(
    graph: Graph, origins: Origins, layers: Sequence[Layer], found: Sequence[Trial], sparsity: float
) -> dict[Hashable, Edit]:
    plain = plain_layers(layers)
    run = LayerwiseRun(found, origins, {}) if found else None
    unread = unread_rows(graph, _distinct(layers), plain, sparsity, run)
    del run  # It holds activations.
    if not found:
        return without_rows(graph, origins, plain, unread)
    return fitted(found, origins, [x for x in plain if not x.is_grouped], {}, unread, {})


def _zero_edits(
    origins: Origins, layers: Sequence[Layer], found: Sequence[Trial], sparsity: float, block: int
) -> dict[Hashable, Edit]:
    distinct = _distinct(layers)
    shares = zip(distinct, shares_of_zeros(distinct, sparsity), strict=True)
    zeros = {layer.key: Zeros(share, block) for layer, share in shares}
    watched = [x for x in plain_layers(layers) if not x.is_grouped] if found else []
    others = {x.key: x for x in distinct if zeros[x.key].share}
    for layer in watched:
        others.pop(layer.key, None)
    edits = {key: without_smallest(layer, zeros[key]) for key, layer in others.items()}
    return fitted(found, origins, watched, zeros, {}, edits) if watched else edits


def _distinct(layers: Sequence[Layer]) -> list[Layer]:
    return list({layer.key: layer for layer in layers}.values())


def weights_and_biases(source: Source) -> list[tuple[Array, Array]]:
    graph = prepare(typical_graph(source))
    layers = find_layers(graph)
    biases = dict(pair for part in graph.walk() for pair in find_biases(part, layers).values())
    pairs = []
    for layer in layers:
        weights = layer.matrix(dtype=working_type(layer)).copy()
        pairs.append((weights, biases.get(layer, np.zeros(layer.outputs)).astype(weights.dtype)))
    return pairs


def typical_graph(source: Source) -> Graph:
    if source.is_static or source.usual_types:
        return source.graph(None if source.is_static else source.usual_types[0])
    problems = []
    for types in source.example_types():
        try:
            return source.graph(types)
        except TensorweldError as error:
            problems.append(f"With {list(types)}, {error.problem}")
    raise ArgumentError(
        f"the open inputs ({source.signature}) cannot be guessed. {problems[0]}", fix="give calibration data"
    )


def checked_layers(graph: Graph, origins: Origins) -> list[Layer]:
    for node in graph.all_nodes():
        if isinstance(node.op, ops.Dot | ops.Convolution) and any(map(_is_quantized, node.operands)):
            raise UnsupportedError(
                f"the layer {name_of(node, origins)} is already quantized, so it cannot be pruned",
                where=node.where,
                fix="prune the float program, and then quantize the result",
            )
    layers = find_layers(graph)
    if not layers:
        raise UnsupportedError(
            "there is nothing to prune: no matrix product or convolution has constant float weights",
            fix="close over the weights, or store them in the model, instead of passing them as inputs",
        )
    for layer in layers:
        if not np.isfinite(layer.weights.array).all():
            problem = f"the weights of the layer {name_of(layer.node, origins)} hold NaN or infinity"
            raise BadValueError(problem, where=layer.node.where)
    return layers


def _is_quantized(x: Value) -> bool:
    return is_compressed(x) or (isinstance(x.op, ops.Constant) and x.dtype.is_integer and x.rank > 1)
