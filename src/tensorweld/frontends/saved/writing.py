"""Writes a program. Each large constant becomes a call of a function that stands for it."""

import zlib
from collections.abc import Sequence
from typing import IO

import numpy as np

from tensorweld.errors import ArgumentError
from tensorweld.frontends.saved.arrays import encode
from tensorweld.frontends.saved.container import Writer
from tensorweld.frontends.source import Source
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Node, Types, Value
from tensorweld.ir.printer import print_graph
from tensorweld.passes.rewrite import rewrite

_LARGE = 64  # Elements.


def write_program(file: IO[bytes], source: Source, signatures: Sequence[Types]) -> None:
    """An open program is saved for each of `signatures`. Without any, it is saved as its text."""
    writer = Writer(file)
    constants: dict[ops.Constant, str] = {}
    programs = []

    def add(text: str, types: Types | None) -> None:
        shapes = None if types is None else [[int(size) for size in type.shape] for type in types]
        programs.append({"shapes": shapes, "text": writer.add(zlib.compress(text.encode(errors="replace")))})

    if source.is_static or signatures:
        for graph in [source.graph()] if source.is_static else map(source.graph, signatures):
            add(print_graph(_by_reference(graph, constants), source.names), graph.parameter_types)
    elif source.has_open_text:
        add(source.text(), None)
    else:
        example = ", ".join(f"{x.name!r}: {tuple(size or 8 for size in x.shape)}" for x in source.parameters)
        raise ArgumentError(
            f"this program is saved for given shapes, but its inputs are open: {source.signature}",
            fix=f"name the shapes that you will use, as in shapes=[{{{example}}}]",
        )
    weights = {}
    for constant, name in constants.items():
        is_sparse, data = encode(constant.array)
        weights[name] = {"sparse": is_sparse, "data": writer.add(data)}
    inputs = [[name, x.dtype.spelling] for name, x in zip(source.names, source.parameters, strict=True)]
    writer.finish(
        {"inputs": inputs, "results": source.result_names, "programs": programs, "weights": weights}
    )


def _by_reference(graph: Graph, constants: dict[ops.Constant, str]) -> Graph:
    stand_ins: dict[ops.Constant, Graph] = {}

    def rule(b: Builder, node: Node, operands: list[Value], regions: list[Graph]) -> Sequence[Value] | None:
        op = node.op
        if isinstance(op, ops.Call):  # So that none of the program's own functions has a stand-in's name.
            return b.node(ops.Call(f"f_{op.name.removeprefix('f_')}"), operands, regions)
        if not isinstance(op, ops.Constant) or op.type.size < _LARGE:
            return None
        if op not in stand_ins:
            one = np.ones((), op.type.dtype.numpy)
            stand_ins[op] = b.region([], lambda inner: [inner.full(one, op.type.dtype, op.type.shape)])
        return b.node(ops.Call(constants.setdefault(op, f"weights_{len(constants)}")), [], [stand_ins[op]])

    return rewrite(graph, rule)
