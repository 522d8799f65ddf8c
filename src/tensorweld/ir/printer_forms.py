"""How StableHLO spells each op, type and constant."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.ir.types import Array, DType

_LONGEST_LIST = 100  # Elements. A larger constant is printed in hexadecimal, as MLIR does.
_GATHER_FIELDS = (
    "offset_dims",
    "collapsed_slice_dims",
    "start_index_map",
    "operand_batching_dims",
    "start_indices_batching_dims",
)
_SCATTER_FIELDS = (
    "update_window_dims",
    "inserted_window_dims",
    "scatter_dims_to_operand_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
)


def print_types(values: Iterable[Value]) -> str:
    return ", ".join(f"tensor<{''.join(f'{size}x' for size in x.shape)}{x.dtype}>" for x in values)


def print_signature(operands: Sequence[Value], results: Sequence[Value]) -> str:
    listed = print_types(results)
    return f"({print_types(operands)}) -> {listed if len(results) == 1 else f'({listed})'}"


def pretty_form(node: Node, operands: str, full_precision: bool = False) -> str:
    """The op's text after the `=`, or nothing if it is printed in the generic form."""
    result = print_types(node.results)
    match node.op:
        case ops.Constant(array=array):
            return f"stablehlo.constant dense<{_literal(array)}> : {result}"
        case ops.Iota(axis=axis):
            return f"stablehlo.iota dim = {axis} : {result}"
        case ops.Apply(ops.Fn.ERF):
            return f"chlo.erf {operands} : {result} -> {result}"
        case ops.Apply(fn) if node.operands[0].type == node.results[0].type:
            return f"stablehlo.{fn.spelling} {operands} : {result}"
        case ops.TopK(k):
            return f"chlo.top_k({operands}, k = {k}) : {print_types(node.operands)} -> ({result})"
    text = (
        _elementwise(node, operands) or _movement(node, operands) or _product(node, operands, full_precision)
    )
    products = ops.Matmul, ops.SparseMatmul, ops.Product
    lowered = ops.Pin, ops.Windows, ops.Cumulative, ops.Least, ops.Partition, ops.Exchange, *products
    if not text and isinstance(node.op, lowered):
        text = _custom_call(node, operands)
    return text and f"stablehlo.{text} : {print_signature(node.operands, node.results)}"


def _elementwise(node: Node, operands: str) -> str:
    match node.op:
        case ops.Apply(fn):
            return f"{fn.spelling} {operands}"
        case ops.Compare(direction, total):
            return f"compare {direction.value}, {operands}{', TOTALORDER' if total else ''}"
        case ops.Select():
            return f"select {operands}"
        case ops.Convert():
            return f"convert {operands}"
        case ops.Bitcast():
            return f"bitcast_convert {operands}"
    return ""


def _movement(node: Node, operands: str) -> str:
    match node.op:
        case ops.Broadcast(axes=axes):
            return f"broadcast_in_dim {operands}, dims = {list(axes)}"
        case ops.Reshape():
            return f"reshape {operands}"
        case ops.Transpose(axes):
            return f"transpose {operands}, dims = {list(axes)}"
        case ops.Reverse(axes):
            return f"reverse {operands}, dims = {list(axes)}"
        case ops.Slice(starts, limits, strides):
            ranges = map("{}:{}:{}".format, starts, limits, strides)
            return f"slice {operands} [{', '.join(bounds.removesuffix(':1') for bounds in ranges)}]"
        case ops.Pad(low, high, interior):
            return f"pad {operands}, low = {list(low)}, high = {list(high)}, interior = {list(interior)}"
        case ops.Concatenate(axis):
            return f"concatenate {operands}, dim = {axis}"
        case ops.DynamicSlice(sizes):
            return f"dynamic_slice {operands}, sizes = {list(sizes)}"
        case ops.DynamicUpdateSlice():
            return f"dynamic_update_slice {operands}"
    return ""


def _product(node: Node, operands: str, full_precision: bool) -> str:
    match node.op:
        case ops.Dot(lhs_contract, rhs_contract, lhs_batch, rhs_batch):
            batch = f"batching_dims = {list(lhs_batch)} x {list(rhs_batch)}, " if lhs_batch else ""
            contract = f"contracting_dims = {list(lhs_contract)} x {list(rhs_contract)}"
            precision = ", precision = [HIGHEST, HIGHEST]" * full_precision
            return f"dot_general {operands}, {batch}{contract}{precision}"
        case ops.Convolution(sliding, feature_groups, batch_groups):
            space = "".join(f"{axis}, " for axis in range(len(sliding.strides)))
            layouts = f"[b, {space}f]x[{space}i, o]->[b, {space}f]"
            window = (
                f"stride = {list(sliding.strides)}, pad = {_padding(sliding)}, "
                f"lhs_dilate = {list(sliding.input_dilation)}, rhs_dilate = {list(sliding.window_dilation)}"
            )
            groups = f"batch_group_count = {batch_groups} : i64, feature_group_count = {feature_groups} : i64"
            if full_precision:
                groups += f", precision_config = [{', '.join(['#stablehlo<precision HIGHEST>'] * 2)}]"
            window = window if space else ""
            return f"convolution({operands}) dim_numbers = {layouts}, window = {{{window}}} {{{groups}}}"
    return ""


def _custom_call(node: Node, operands: str) -> str:
    values = {field.name: getattr(node.op, field.name) for field in dataclasses.fields(node.op)}
    attributes = ", ".join(f"{name} = {_attribute(value)}" for name, value in values.items())
    return f"custom_call @tensorweld.{type(node.op).__name__.lower()}({operands}) {{{attributes}}}"


def _attribute(value: object) -> str:
    if isinstance(value, tuple):
        return str(list(value))
    return str(value).lower() if isinstance(value, int) else f'"{value!r}"'


def generic_form(node: Node) -> tuple[str, dict[str, str]]:
    """The name and attributes of an op that has no pretty form here."""
    match node.op:
        case ops.While():
            return "while", {}
        case ops.Case():
            return "case", {}
        case ops.Reduce(axes):
            return "reduce", {"dimensions": _array(axes)}
        case ops.ReduceWindow(window, sliding):
            return "reduce_window", {
                "window_dimensions": _array(window),
                "window_strides": _array(sliding.strides),
                "base_dilations": _array(sliding.input_dilation),
                "window_dilations": _array(sliding.window_dilation),
                "padding": f"dense<{_padding(sliding) or ''}> : tensor<{len(window)}x2xi64>",
            }
        case ops.Sort(axis):
            return "sort", {"dimension": f"{axis} : i64", "is_stable": "true"}
        case ops.Gather(axes, sizes):
            numbers = f"#stablehlo.gather<{_index_axes(axes, _GATHER_FIELDS)}>"
            return "gather", {"dimension_numbers": numbers, "slice_sizes": _array(sizes)}
        case ops.Scatter(axes):
            numbers = f"#stablehlo.scatter<{_index_axes(axes, _SCATTER_FIELDS)}>"
            return "scatter", {"scatter_dimension_numbers": numbers}
    return _collective(node)


def _collective(node: Node) -> tuple[str, dict[str, str]]:
    """Every rank is printed as a replica."""
    match node.op:
        case ops.RankId():
            return "replica_id", {}
        case ops.AllReduce(_, groups):
            return "all_reduce", {"replica_groups": _table(groups)}
        case ops.ReduceScatter(_, groups, axis):
            return "reduce_scatter", {"replica_groups": _table(groups), "scatter_dimension": f"{axis} : i64"}
        case ops.AllGather(_, groups, axis):
            return "all_gather", {"replica_groups": _table(groups), "all_gather_dim": f"{axis} : i64"}
        case ops.AllToAll(_, groups, split, concat):
            numbers = {"split_dimension": split, "concat_dimension": concat, "split_count": len(groups[0])}
            return "all_to_all", {"replica_groups": _table(groups)} | {
                k: f"{n} : i64" for k, n in numbers.items()
            }
        case ops.CollectiveBroadcast(_, groups):
            return "collective_broadcast", {"replica_groups": _table(groups)}
        case ops.CollectivePermute(_, pairs):
            return "collective_permute", {"source_target_pairs": _table(pairs)}
    raise InternalError(f"the printer has no form for {node.op}")


def _table(rows: Sequence[Sequence[int]]) -> str:
    width = max(map(len, rows), default=2)
    padded = [[*row, *[-1] * (width - len(row))] for row in rows]
    return f"dense<{padded or ''}> : tensor<{len(rows)}x{width}xi64>"


def _array(entries: Sequence[int]) -> str:
    return f"array<i64: {', '.join(map(str, entries))}>" if entries else "array<i64>"


def _padding(sliding: ops.Sliding) -> list[list[int]]:
    return [list(pair) for pair in zip(sliding.low, sliding.high, strict=True)]


def _index_axes(axes: ops.IndexAxes, names: Sequence[str]) -> str:
    lists = axes.window, axes.collapsed, axes.indexed, axes.operand_batch, axes.indices_batch
    fields = [f"{name} = {list(entries)}" for name, entries in zip(names, lists, strict=True) if entries]
    return ", ".join([*fields, f"index_vector_dim = {axes.vector}"])


def _literal(array: Array) -> str:
    """Types narrower than a byte are always listed, since MLIR's versions differ on their bytes."""
    dtype = DType.of(array.dtype)
    if array.size == 0:
        return ""
    if array.size > _LONGEST_LIST and dtype.bits >= 8:
        return f'"0x{array.tobytes().hex().upper()}"'
    words = _words(array.reshape(-1), dtype)
    for size in reversed(array.shape):
        words = [f"[{', '.join(words[start : start + size])}]" for start in range(0, len(words), size)]
    return words[0]


def _words(flat: Array, dtype: DType) -> list[str]:
    if dtype.is_complex:
        parts = _words(flat.view(dtype.real.numpy), dtype.real)
        return [f"({real}, {imaginary})" for real, imaginary in zip(parts[::2], parts[1::2], strict=True)]
    if dtype.is_float:
        return [_float(flat[index : index + 1], dtype) for index in range(flat.size)]
    if dtype is DType.BOOL:
        return ["true" if element else "false" for element in flat.tolist()]
    return [str(int(element)) for element in flat.tolist()]


def _float(element: Array, dtype: DType) -> str:
    """A short decimal if it reads back to the same bits by way of a double, and otherwise the bits."""
    with np.errstate(all="ignore"):
        number = element.astype(np.float64 if dtype is DType.F64 else np.float32)[0]
        text = np.format_float_scientific(number, trim="0")
        if np.isfinite(number) and np.array(float(text)).astype(dtype.numpy).tobytes() == element.tobytes():
            return text
    return f"0x{element.view(f'u{dtype.itemsize}')[0]:0{2 * dtype.itemsize}X}"
