"""Prints a graph as StableHLO text that XLA accepts. The ops that only lowering makes become custom calls."""

import itertools
import re
from collections.abc import Iterable, Sequence

from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, Value
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.ir.printer_forms import generic_form, pretty_form, print_signature, print_types


def print_graph(graph: Graph, names: Sequence[str] = (), *, full_precision: bool = False) -> str:
    """A module whose @main is `graph`. `names`, if given, are recorded as those of its parameters.

    `full_precision` forbids another compiler to round the factors of products, as it may by default.
    """
    functions, ranks = _Functions(graph), ranks_of(graph)
    lines = [f"module attributes {{mhlo.num_replicas = {ranks} : i32}} {{" if ranks > 1 else "module {"]
    for function in functions.order:  # Printing one function appends those that it calls.
        lines += _Printer(functions, full_precision).function(function, names if function is graph else ())
    return "\n".join([*lines, "}", ""])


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
