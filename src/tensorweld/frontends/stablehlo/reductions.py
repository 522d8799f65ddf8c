"""Handlers of the ops that combine or order elements with a region."""

from collections.abc import Sequence

from tensorweld.errors import ShapeError
from tensorweld.frontends.stablehlo.site import Handlers, Site
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Graph, Value


def read_sliding(site: Site, rank: int, input_dilation: str, window_dilation: str) -> ops.Sliding:
    """Windowed ops share these attributes, but for what they call the dilations."""
    ones = (1,) * rank
    padding = site.integers("padding", (0, 0) * rank)
    return ops.Sliding(
        strides=site.integers("window_strides", ones),
        low=padding[0::2],
        high=padding[1::2],
        input_dilation=site.integers(input_dilation, ones),
        window_dilation=site.integers(window_dilation, ones),
    )


def _body(site: Site) -> Graph:
    return site.scalar_region(site.take_regions(1)[0])


def promoted(b: Builder, operands: Sequence[Value], body: Graph) -> list[Value]:
    """The spec lets a region work in wider types than the operands have."""
    if not operands or len(operands) != len(body.parameters):
        raise ShapeError(f"the region takes {len(body.parameters)} values, for {len(operands)} operands")
    pairs = list(zip(operands, body.parameter_types, strict=True))
    for x, element in pairs:
        same_kind = x.dtype.kind is element.dtype.kind or (x.dtype.is_integer and element.dtype.is_integer)
        if not same_kind or x.dtype.bits > element.dtype.bits:
            raise ShapeError(f"the region takes {element.dtype}, which {x.dtype} cannot be widened to")
    return [b.convert(x, element.dtype) for x, element in pairs]


def _reduce(site: Site) -> Sequence[Value]:
    body = _body(site)
    op = ops.Reduce(tuple(sorted(site.integers("dimensions"))))
    return site.b.node(op, promoted(site.b, site.operands, body), [body])


def _reduce_window(site: Site) -> Sequence[Value]:
    body, window = _body(site), site.integers("window_dimensions")
    op = ops.ReduceWindow(window, read_sliding(site, len(window), "base_dilations", "window_dilations"))
    return site.b.node(op, promoted(site.b, site.operands, body), [body])


def _scatter(site: Site) -> Sequence[Value]:
    body, operands = _body(site), site.operands
    numbers = site.fields("scatter_dimension_numbers")
    axes = ops.IndexAxes(
        window=numbers.integers("update_window_dims", ()),
        collapsed=numbers.integers("inserted_window_dims", ()),
        indexed=numbers.integers("scatter_dims_to_operand_dims", ()),
        vector=numbers.integer("index_vector_dim", 0),
        operand_batch=numbers.integers("input_batching_dims", ()),
        indices_batch=numbers.integers("scatter_indices_batching_dims", ()),
    )
    count = len(operands) // 2
    data = promoted(site.b, operands[:count] + operands[count + 1 :], body)
    return site.b.node(ops.Scatter(axes), [*data[:count], operands[count], *data[count:]], [body])


def _sort(site: Site) -> Sequence[Value]:
    operands, axis = site.operands, site.integer("dimension", -1)
    if axis < 0 and operands:
        axis += operands[0].rank
    return site.b.node(ops.Sort(axis), operands, [_body(site)])


OPS: Handlers = {
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_window": _reduce_window,
    "stablehlo.scatter": _scatter,
    "stablehlo.sort": _sort,
}
