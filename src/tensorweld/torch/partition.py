"""Cuts a graph into runs of ops that are compiled, and ops that stay in PyTorch. Their order is kept.

A view belongs to no run. Each run that needs it imports it, and if PyTorch or the caller needs it, PyTorch
makes it from its base. So views cost no copy, and share memory just as they do in eager mode. Arithmetic on
numbers belongs to no run either.

A run ends where Python must know a number that the run computes, as for `item`. The next run is then given
that number, as it is given the sizes of the graph's arguments.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import torch

from tensorweld.errors import UnsupportedError
from tensorweld.torch import private
from tensorweld.torch.aten import ASSERT, FxNode, compares_sizes, is_number, is_view, needs_of, refusal
from tensorweld.torch.aten.context import Sizes
from tensorweld.torch.aten.formulas import SYMBOLIC, Formula, formula_of, formulas_in, solution, symbols_in
from tensorweld.torch.options import TorchOptions

aten: Final = torch.ops.aten
WRITE: Final = aten.copy_.default
MEASURES: Final = (
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
)
_ITEM: Final = aten._local_scalar_dense.default
_SAME_TYPE: Final = aten._assert_tensor_metadata.default
_GUESS: Final = 60  # Of a number that the data decides, for trying the ops. Many numbers divide it.


@dataclass(eq=False, slots=True)
class Run:
    nodes: list[FxNode] = field(default_factory=list)
    symbols: set[Formula] = field(default_factory=set)  # Those whose values it computes.


class Source(NamedTuple):
    """Where a symbol's value is found: `(node.method(axis) - offset) // scale`. A number needs no method."""

    node: FxNode
    method: str
    axis: int
    scale: int
    offset: int

    def read(self, x: Any) -> Any:
        number = getattr(x, self.method)(self.axis) if self.method else x
        return number if (self.scale, self.offset) == (1, 0) else (number - self.offset) // self.scale


class Partition:
    """`arguments` are those of the first call. Each op is tried at their sizes."""

    def __init__(self, graph: Any, arguments: Mapping[FxNode, Any], options: TorchOptions) -> None:
        self.steps: list[Run | FxNode] = []
        self.views: set[FxNode] = set()
        self.constants: dict[FxNode, Any] = {}
        self.sources: dict[Formula, Source] = {}
        self.refused: dict[FxNode, str] = {}
        self._runs: dict[FxNode, Run] = {}
        for node in arguments:
            self._note_sources(node)
        known = {symbol: source.read(arguments[source.node]) for symbol, source in self.sources.items()}
        self._sizes, self._seen = Sizes(known, options.shared.backend), set(known)
        self._is_open = options.is_open
        for node in graph.nodes:
            if node.op.startswith("call"):
                self._place(node, self._new_symbols(node))
                self._note_sources(node)

    @property
    def _run(self) -> Run | None:
        return self.steps[-1] if self.steps and isinstance(self.steps[-1], Run) else None

    def _note_sources(self, node: FxNode) -> None:
        example, places = node.meta.get("val"), []
        if isinstance(example, torch.Tensor) and formulas_in(example):
            places = [(x, "size", axis) for axis, x in enumerate(example.shape)]
            places += [
                (x, "stride", axis) for axis, x in enumerate(example.stride()) if node.op == "placeholder"
            ]
        for number, method, axis in places or [(example, "", 0)]:
            if isinstance(number, SYMBOLIC) and (solved := solution(number.node.expr)):
                self.sources.setdefault(solved[0], Source(node, method, axis, *solved[1:]))

    def _new_symbols(self, node: FxNode) -> set[Formula]:
        """Those that the node takes from the data."""
        example = node.meta.get("val")
        formulas = formulas_in(example)
        if isinstance(example, torch.Tensor) and is_view(node):
            formulas += formulas_in(example.storage_offset())
        new = {x for x in symbols_in(formulas) - self._seen if private.free_unbacked_symbols(x)}
        self._seen |= new
        if self._is_open:  # Other code would be compiled again for each value.
            self._sizes.guess(dict.fromkeys(new, _GUESS))
        return new

    def _place(self, node: FxNode, new: set[Formula]) -> None:
        if node.target is _SAME_TYPE:
            return
        if node.target is ASSERT:
            self._place_assertion(node)
        elif is_number(node):
            self._place_number(node)
        elif node.target is operator.getitem:
            self._place_part(node, node.args[0])
        elif problem := None if self._is_last_write(node) else refusal(node, self._sizes, self._is_open):
            self.steps.append(node)
            self.refused[node] = problem
        elif not is_view(node):
            self._join(node, new)
        elif new or self._awaits_run(node):
            self._place_early(node)
        else:
            self.views.add(node)

    def _place_assertion(self, node: FxNode) -> None:
        holds = node.args[0].meta["val"] if isinstance(node.args[0], torch.fx.Node) else node.args[0]
        if self._run and compares_sizes(node) and self._is_open and not self._awaits_run(node):
            self._join(node, set())
        elif _depends_on_data(holds) or formula_of(holds) != True:  # noqa: E712 (a formula has no truth value)
            self.steps.append(node)

    def _place_number(self, node: FxNode) -> None:
        example = node.meta["val"]
        if node.target is _ITEM:
            self._place_early(node)
        elif not formulas_in(example) and not _depends_on_data(example):
            self.constants[node] = self._sizes.number(example)
        elif isinstance(node.target, private.OperatorBase) and node.target not in MEASURES:
            self.steps.append(node)
            self.refused[node] = "tensorweld does not have it"

    def _place_part(self, node: FxNode, whole: FxNode) -> None:
        if whole in self.views:
            self.views.add(node)
        elif whole in self._runs and whole.meta["val"][node.args[1]] is None:
            self.constants[node] = None  # A gradient that was not asked for.
        elif whole in self._runs:
            self._runs[node] = self._runs[whole]
            self._runs[node].nodes.append(node)
        else:
            self.steps.append(node)

    def _place_early(self, node: FxNode) -> None:
        """For a view or a number that PyTorch makes. It ends the current run only if it needs that."""
        run, needed = self._run, list(node.all_input_nodes)
        for x in needed:
            needed += x.all_input_nodes if x in self.views or (is_number(x) and x.target is not _ITEM) else []
        is_independent = run and all(self._runs.get(x) is not run for x in needed)
        self.steps.insert(len(self.steps) - bool(is_independent), node)

    def _join(self, node: FxNode, new: set[Formula]) -> None:
        if not (run := self._run) or self._awaits_run(node):
            self.steps.append(run := Run())
        run.nodes.append(node)
        run.symbols |= new
        self._runs[node] = run

    def _awaits_run(self, node: FxNode) -> bool:
        """Whether Python must work out a number for it from a size that the current run decides."""
        if not self._run or not self._run.symbols:
            return False
        atoms, scalars = needs_of(node)
        formulas = [*(x for x in atoms if not x.is_Symbol), *(formula_of(x.meta["val"]) for x in scalars)]
        return not self._run.symbols.isdisjoint(symbols_in(formulas))

    def _is_last_write(self, node: FxNode) -> bool:
        """Whether it overwrites an input that no later op reads."""
        if node.target is not WRITE or node.args[0].op != "placeholder":
            return False
        try:
            for x in node.args[:2]:
                self._sizes.type(x.meta.get("val") if isinstance(x, torch.fx.Node) else x)
        except UnsupportedError:
            return False
        aliases = [node.args[0]]
        for alias in aliases:
            for user in alias.users:
                if user is node or is_view(user):
                    aliases.append(user)
                elif user.op != "output" and user > node:
                    return False
        return True


def _depends_on_data(number: Any) -> bool:
    return isinstance(number, SYMBOLIC) and bool(private.free_unbacked_symbols(private.unsimplified(number)))
