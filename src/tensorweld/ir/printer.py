"""Prints a graph as StableHLO text that XLA accepts. The ops that only lowering makes become custom calls."""

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence

import numpy as np

from tensorweld.errors import InternalError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder, expand
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops.collective import ranks_of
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


def print_graph(graph: Graph, names: Sequence[str] = (), *, full_precision: bool = False) -> str:
    """A module whose @main is `graph`. `names`, if given, are recorded as those of its parameters.

    `full_precision` forbids another compiler to round the factors of products, as it may by default.
    """
    functions, ranks = _Functions(graph), ranks_of(graph)
    lines = [f"module attributes {{mhlo.num_replicas = {ranks} : i32}} {{" if ranks > 1 else "module {"]
    for function in functions.order:  # Printing one function appends those that it calls.
        lines += _Printer(functions, full_precision).function(function, names if function is graph else ())
    return "\n".join([*lines, "}", ""])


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
        case ops.CustomCall(target, _, attributes):
            facts = f"has_side_effect = true, tensorweld.attributes = {list(attributes)}"
            types = print_signature(node.operands, node.results)
            return f"stablehlo.custom_call @{_quoted(target)}({operands}) {{{facts}}} : {types}"
        case ops.Fft(kind, lengths):
            types = print_signature(node.operands, node.results)
            return f"stablehlo.fft {operands}, type = {kind}, length = {list(lengths)} : {types}"
        case ops.TopK(k):
            return f"chlo.top_k({operands}, k = {k}) : {print_types(node.operands)} -> ({result})"
    text = (
        _elementwise(node, operands) or _movement(node, operands) or _product(node, operands, full_precision)
    )
    kernels = ops.Matmul, ops.SparseMatmul, ops.GpuMatmul, ops.Stockham
    sizes = ops.SizeValue, ops.DefineSize
    lowered = ops.Pin, ops.Windows, ops.Cumulative, ops.LowestK, ops.Merge, *kernels, *sizes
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
        case ops.WithSize(symbol):
            return "case", {"tensorweld.defines": _quoted(symbol.name)}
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


class _Functions:
    """Gives each graph that is called a distinct name."""

    def __init__(self, main: Graph) -> None:
        self.order = [main]
        self.names = {main: "main"}
        self._taken = {"main"}

    def name(self, graph: Graph, wanted: str) -> str:
        if graph not in self.names:
            name = re.sub(r"^(?![A-Za-z_])|[^\w.]", "_", wanted, flags=re.ASCII)
            while name in self._taken:
                name += f"_{len(self.order)}"
            self._taken.add(name)
            self.names[graph] = name
            self.order.append(graph)
        return self.names[graph]


class _Printer:
    """Prints one function. A region's graph may be shared, so its values are named anew at each use."""

    def __init__(self, functions: _Functions, full_precision: bool) -> None:
        self._full_precision = full_precision
        self._functions = functions
        self._lines: list[str] = []
        self._names: dict[Value, str] = {}
        self._arguments = (f"%arg{index}" for index in itertools.count())
        self._results = (f"%{index}" for index in itertools.count())

    def function(self, graph: Graph, names: Sequence[str]) -> list[str]:
        name = self._functions.names[graph]
        parameters = self._declare(graph.parameters)
        for index, given in enumerate(names):
            parameters[index] += f" loc({_quoted(given)})"
        head = f"func.func {'public' if name == 'main' else 'private'} @{name}({', '.join(parameters)})"
        self._lines.append(f"  {head} -> ({print_types(graph.results)}) {{")
        self._block(graph, "    ", "return")
        return [*self._lines, "  }"]

    def _declare(self, parameters: Sequence[Value]) -> list[str]:
        self._names.update(zip(parameters, self._arguments, strict=False))
        return [f"{self._names[value]}: {print_types([value])}" for value in parameters]

    def _list(self, values: Iterable[Value]) -> str:
        return ", ".join(self._names[value] for value in values)

    def _block(self, graph: Graph, indent: str, terminator: str = "stablehlo.return") -> None:
        for node in graph.nodes:
            self._node(node, indent)
        results = f" {self._list(graph.results)} : {print_types(graph.results)}" if graph.results else ""
        self._lines.append(indent + terminator + results)

    def _node(self, node: Node, indent: str) -> None:
        if isinstance(node.op, ops.Composite):
            operands = self._list(node.operands)
            self._lines.append(indent + self._define(node.results) + self._composite(node, node.op, operands))
            return
        if (expanded := expand(b := Builder(), node.op, node.operands, node.regions)) is not None:
            for part in b.nodes:
                self._node(part, indent)
            self._names.update(zip(node.results, map(self._names.__getitem__, expanded), strict=True))
            return
        head = indent + self._define(node.results)
        operands = self._list(node.operands)
        if isinstance(node.op, ops.Call):
            callee = self._functions.name(node.regions[0], node.op.name)
            types = print_signature(node.operands, node.results)
            self._lines.append(f"{head}func.call @{callee}({operands}) : {types}")
        elif isinstance(node.op, ops.Check):
            self._lines.append(head + self._check(node, node.op, operands))
        elif isinstance(node.op, ops.Seed):
            self._seed(head, indent)
        elif text := pretty_form(node, operands, self._full_precision):
            self._lines.append(head + text)
        else:
            self._generic(node, head, indent)

    def _composite(self, node: Node, op: ops.Composite, operands: str) -> str:
        types = print_signature(node.operands, node.results)
        if isinstance(op, ops.Procedural):
            return f"stablehlo.custom_call @tensorweld.{op.name}({operands}) : {types}"
        body = Builder().region([x.type for x in node.operands], lambda b, *xs: op.define(b, xs, op.flags))
        flags = f"composite_attributes = {{flags = {_array(list(map(int, op.flags)))}}}"
        attributes = f"{flags}, decomposition = @{self._functions.name(body, op.name)}"
        return f'stablehlo.composite "tensorweld.{op.name}" {operands} {{{attributes}}} : {types}'

    def _check(self, node: Node, op: ops.Check, operands: str) -> str:
        """A composite, which other compilers replace with a function that ignores the status."""
        parameters = tuple(Value(x.type) for x in node.operands)
        unchecked = self._functions.name(Graph(parameters, (), parameters[1:]), "unchecked")
        fields = ((x.fault.name, x.problem, str(x.where or ""), x.fix) for x in op.failures)
        failures = ", ".join(f"[{', '.join(map(_quoted, each))}]" for each in fields)
        attributes = f"composite_attributes = {{failures = [{failures}]}}, decomposition = @{unchecked}"
        types = print_signature(node.operands, node.results)
        return f'stablehlo.composite "tensorweld.check" {operands} {{{attributes}}} : {types}'

    def _seed(self, head: str, indent: str) -> None:
        word = "tensor<ui64>"
        operands = ("0", word), (str(2**64 - 1), word), ("", "tensor<0xi64>")
        names = [next(self._results) for _ in operands]
        for name, (literal, type) in zip(names, operands, strict=True):
            self._lines.append(f"{indent}{name} = stablehlo.constant dense<{literal}> : {type}")
        types = f"({', '.join(type for _, type in operands)}) -> {word}"
        self._lines.append(f"{head}stablehlo.rng {', '.join(names)}, distribution = UNIFORM : {types}")

    def _define(self, results: Sequence[Value]) -> str:
        if not results:
            return ""
        name = next(self._results)
        if len(results) == 1:
            self._names[results[0]] = name
            return f"{name} = "
        self._names.update((value, f"{name}#{value.index}") for value in results)
        return f"{name}:{len(results)} = "

    def _generic(self, node: Node, head: str, indent: str) -> None:
        name, attributes = generic_form(node)
        operands, captured = _split_captured(node)
        line = f'{head}"stablehlo.{name}"({self._list(operands)})'
        for index, region in enumerate(node.regions):
            self._lines.append(line + (", {" if index else " ({"))
            self._region(region, [self._names[value] for value in captured], indent)
            line = indent + "}"
        if node.regions:
            line += ")"
        if attributes:
            line += f" {{{', '.join(f'{key} = {value}' for key, value in attributes.items())}}}"
        self._lines.append(f"{line} : {print_signature(operands, node.results)}")

    def _region(self, graph: Graph, captured: Sequence[str], indent: str) -> None:
        """The last parameters are not declared: they take the names of values outside."""
        own = len(graph.parameters) - len(captured)
        if own:
            self._lines.append(f"{indent}^bb0({', '.join(self._declare(graph.parameters[:own]))}):")
        self._names.update(zip(graph.parameters[own:], captured, strict=True))
        self._block(graph, indent + "  ")


def _split_captured(node: Node) -> tuple[Sequence[Value], Sequence[Value]]:
    """The operands that StableHLO's op has too, and those that its regions use from outside."""
    match node.op:
        case ops.While(carried):
            return node.operands[:carried], node.operands[carried:]
        case ops.Case():
            return node.operands[:1], node.operands[1:]
    return node.operands, ()


def _quoted(text: str) -> str:
    codes = text.encode(errors="replace")
    escaped = (
        chr(code) if 32 <= code < 127 and chr(code) not in '"\\' else f"\\{code:02X}" for code in codes
    )
    return f'"{"".join(escaped)}"'
