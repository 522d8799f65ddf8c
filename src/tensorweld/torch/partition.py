"""Cuts a graph into runs of ops that are compiled, and ops that stay in PyTorch. Their order is kept.

A view belongs to no run. Each run that needs it imports it, and if PyTorch or the caller needs it, PyTorch
makes it from its base. So views cost no copy, and share memory just as they do in eager mode.
"""

import operator
from dataclasses import dataclass, field
from typing import Any, Final

import torch

from tensorweld.errors import UnsupportedError
from tensorweld.torch import private
from tensorweld.torch.aten import FxNode, is_number, is_view, refusal
from tensorweld.torch.aten.context import Sizes

aten: Final = torch.ops.aten
WRITE: Final = aten.copy_.default
_SAME_TYPE: Final = aten._assert_tensor_metadata.default
_ASSERT: Final = aten._assert_scalar.default


@dataclass(eq=False, slots=True)
class Run:
    nodes: list[FxNode] = field(default_factory=list)


class Partition:
    def __init__(self, graph: Any, sizes: Sizes) -> None:
        self.steps: list[Run | FxNode] = []
        self.views: set[FxNode] = set()
        self.numbers: dict[FxNode, Any] = {}  # Those that are known before the graph runs.
        self.dropped: set[FxNode] = set()  # Those numbers, and assertions that tracing has settled.
        self.runs: dict[FxNode, Run] = {}
        self.refused: dict[FxNode, str] = {}
        self._sizes = sizes
        for node in graph.nodes:
            if node.op.startswith("call"):
                self._place(node)

    def _place(self, node: FxNode) -> None:
        if is_number(node) and self._is_known(node):
            self.numbers[node] = self._sizes.number(node.meta["val"])
            self.dropped.add(node)
        elif node.target is _SAME_TYPE or (node.target is _ASSERT and self.numbers.get(node.args[0])):
            self.dropped.add(node)
        elif node.target is operator.getitem:
            self._place_part(node, node.args[0])
        elif problem := None if self._is_last_write(node) else refusal(node, self._sizes):
            self.steps.append(node)
            if isinstance(node.target, private.OperatorBase) or not is_number(node):
                self.refused[node] = problem
        elif is_view(node):
            self.views.add(node)
        else:
            if not self.steps or not isinstance(self.steps[-1], Run):
                self.steps.append(Run())
            self._join(node, self.steps[-1])

    def _place_part(self, node: FxNode, whole: FxNode) -> None:
        if whole in self.views:
            self.views.add(node)
        elif whole in self.runs and whole.meta["val"][node.args[1]] is None:
            self.numbers[node] = None  # A gradient that was not asked for.
            self.dropped.add(node)
        elif whole in self.runs:
            self._join(node, self.runs[whole])
        else:
            self.steps.append(node)

    def _join(self, node: FxNode, run: Run) -> None:
        run.nodes.append(node)
        self.runs[node] = run

    def _is_known(self, node: FxNode) -> bool:
        try:
            self._sizes.number(node.meta["val"])
        except UnsupportedError:
            return False
        return node.target is not aten._local_scalar_dense.default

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
