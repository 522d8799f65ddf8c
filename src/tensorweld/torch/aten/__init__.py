"""Turns FX nodes into IR, one at a time."""

import functools
import operator
import re
from collections.abc import Mapping
from typing import Any, Final, TypeAlias

import torch
from torch.fx.node import map_arg

from tensorweld.errors import InternalError, Location, UnsupportedError
from tensorweld.ir.types import Shape, TensorType
from tensorweld.library.tensor import Tensor
from tensorweld.torch import private

# Each adds its handlers to the table.
from tensorweld.torch.aten import elementwise, layers, movement, reductions, resampling, windows  # noqa: F401
from tensorweld.torch.aten.context import HANDLERS, SYMBOLIC, ImportContext, Program, Sizes, convert

FxNode: TypeAlias = Any

_FRAME: Final = re.compile(r'File "(.*)", line (\d+), in .*\n(?:    (.*))?')


def op_name(node: FxNode) -> str:
    """Such as `aten::add.Tensor`."""
    target = node.target
    return str(
        target.name() if isinstance(target, private.OperatorBase) else getattr(target, "__name__", target)
    )


def is_number(node: FxNode) -> bool:
    return isinstance(node.meta.get("val"), (*SYMBOLIC, int, float))


def is_view(node: FxNode) -> bool:
    """Whether its result shares the memory of its first operand."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, private.OpOverload) and (
        node.target.is_view or node.target is torch.ops.aten._unsafe_view.default
    )


def location(node: FxNode) -> Location | None:
    return _innermost_own_line(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=1024)
def _innermost_own_line(trace: str) -> Location | None:
    frames = _FRAME.findall(trace)
    own = [frame for frame in frames if not frame[0].startswith(f"{torch.__path__[0]}/")] or frames
    return Location(own[-1][0], int(own[-1][1]), text=own[-1][2]) if own else None


class Importer(Program):
    """`values` holds a tensor for each node so far, or a list for one with several results."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.values: dict[FxNode, Any] = {}

    def parameter(self, type: TensorType) -> Tensor:
        return Tensor(self.b, self.b.parameter(type))

    def add(self, node: FxNode) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        self.b.where = location(node)
        name, example = op_name(node), node.meta.get("val")
        several = isinstance(example, list | tuple)
        types = [None if x is None else self.sizes.type(x) for x in (example if several else [example])]
        used = frozenset(user.args[1] for user in node.users) if several else frozenset({0})
        arguments, options = self._arguments(node)
        is_on_cpu = all(x.is_cpu for x in private.tree_leaves(example) if x is not None)
        made = HANDLERS[name](
            ImportContext(self, name, options, types, used, is_on_cpu, *self._memory(node)), *arguments
        )
        if isinstance(made, Tensor):
            self.values[node] = _fitted(name, made, types[0])
        else:
            self.values[node] = {
                at: _fitted(name, made[at], types[at]) for at in used if several and types[at]
            }

    def _arguments(self, node: FxNode) -> tuple[list[Any], Mapping[str, Any]]:
        given, named = map_arg((node.args, node.kwargs), self._value)
        arguments, options = list(given), {}
        for declared in private.declared_arguments(node.target)[len(given) :]:
            value = named.get(declared.name, declared.default_value)
            if declared.kwarg_only:
                options[declared.name] = value
            else:
                arguments.append(value)
        return arguments, options

    def _value(self, node: FxNode) -> Any:
        return self.sizes.number(node.meta["val"]) if is_number(node) else self.values[node]

    def _memory(self, node: FxNode) -> tuple[Shape, bool]:
        x = node.args[0] if node.args else None
        if not isinstance(x, torch.fx.Node) or is_number(x):
            return (), False
        # An input may start anywhere in its memory, and an offset counts from the start of that.
        has_offset = x.op != "call_function" and (len(node.args) > 3 or bool(node.kwargs))
        return self.sizes.shape(x.meta["val"].stride()), not is_view(x) and not has_offset


def _fitted(name: str, x: Tensor | None, type: TensorType | None) -> Tensor:
    if x is None or type is None or [n for n in x.shape if n != 1] != [n for n in type.shape if n != 1]:
        raise InternalError(f"{name} should give {type}, but gave {x if x is None else x.value.type}")
    return convert(x.reshape(type.shape), type.dtype)


def refusal(node: FxNode, sizes: Sizes) -> str | None:
    """Why the node cannot be imported, if it cannot. It finds out by trying."""
    if (
        torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        and op_name(node) not in HANDLERS
    ):
        return "it draws from PyTorch's random numbers"
    if op_name(node) not in HANDLERS:
        return "tensorweld does not have it"
    trial = Importer(sizes)
    try:
        for x in node.all_input_nodes:
            if not is_number(x):
                trial.values[x] = trial.parameter(sizes.type(x.meta.get("val")))
        trial.add(node)
    except UnsupportedError as error:
        return error.problem
    return None
