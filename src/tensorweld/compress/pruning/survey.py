"""Finds a program's layers when there may be no data to run it on, and checks that they can be pruned."""

from typing import Final

import numpy as np

from tensorweld.compress.layers import Layer, find_layers, name_of, prepare
from tensorweld.compress.pruning.edits import find_biases
from tensorweld.compress.pruning.matrices import matrix_of
from tensorweld.errors import ArgumentError, BadValueError, TensorweldError, UnsupportedError
from tensorweld.frontends.origins import Origins
from tensorweld.frontends.source import Source
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Value
from tensorweld.ir.types import Array, TensorType
from tensorweld.passes.compressed import is_compressed

_OPEN_BATCH: Final = 2  # Stand-ins for open dimensions, when no data gives their sizes.
_OPEN_SIZE: Final = 32


def weights_and_biases(source: Source) -> list[tuple[Array, Array]]:
    graph = prepare(typical_graph(source))
    layers = find_layers(graph)
    biases = dict(pair for part in graph.walk() for pair in find_biases(part, layers).values())
    pairs = []
    for layer in layers:
        window = layer.weights.type.shape[:-2] if layer.convolution else ()
        weights = matrix_of(layer).reshape(*window, layer.channels, layer.outputs).copy()
        pairs.append((weights, biases.get(layer, np.zeros(layer.outputs)).astype(weights.dtype)))
    return pairs


def typical_graph(source: Source) -> Graph:
    if source.is_static or source.usual_types:
        return source.graph(None if source.is_static else source.usual_types[0])
    types = []
    for parameter in source.parameters:
        stand_ins = (_OPEN_SIZE if axis else _OPEN_BATCH for axis in range(len(parameter.shape)))
        shape = tuple(y if x is None else x for x, y in zip(parameter.shape, stand_ins, strict=True))
        types.append(TensorType(parameter.dtype, shape))
    try:
        return source.graph(types)
    except TensorweldError as error:
        raise ArgumentError(
            f"the open inputs ({source.signature}) cannot be guessed. With {types}, {error.problem}",
            fix="give calibration data",
        ) from None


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
