"""Turns FX nodes into IR, one at a time."""

import functools
import operator
import re
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Final, NamedTuple, TypeAlias

import torch
from torch.fx.node import map_arg

from tensorweld.errors import Location, ShapeError, UnsupportedError
from tensorweld.ir.guards import Guards
from tensorweld.ir.ops import Failure, Fault
from tensorweld.ir.sizes import Size, least, most, same
from tensorweld.ir.types import DType, Shape, TensorType
from tensorweld.library.tensor import Tensor
from tensorweld.torch import private

# Each adds its handlers to the table.
from tensorweld.torch.aten import elementwise, layers, movement, reductions, resampling, selecting, windows  # noqa: F401
from tensorweld.torch.aten.context import HANDLERS, ImportContext, Number, Program, Sizes, convert
from tensorweld.torch.aten.formulas import SYMBOLIC, Formula, atoms_in, formulas_in, is_size

FxNode: TypeAlias = Any

ASSERT: Final = torch.ops.aten._assert_scalar.default

_SCALAR_TYPES: Final = frozenset({"number", "Optional[number]", "Tensor"})  # As schemas name them.
_COMPILED_IN: Final = frozenset({"exponent", "ord", "correction", "beta"})  # Their values choose the code.
_NUMBER_TYPES: Final = {torch.SymInt: DType.I64, torch.SymFloat: DType.F64, torch.SymBool: DType.BOOL}
_RELATIONS: Final = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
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


class Needs(NamedTuple):
    """The symbolic numbers that importing a node takes."""

    atoms: list[Formula]  # Of its sizes, and of the arguments whose values are compiled in.
    scalars: list[FxNode]  # The arguments that compiled code takes as tensors with no axes.


def needs_of(node: FxNode) -> Needs:
    formulas, scalars = formulas_in(node.meta.get("val")), []
    if node.target is ASSERT:
        formulas += node.args[0].meta["val"].node.expr.args
    elif isinstance(node.target, private.OpOverload) and any(map(is_number, node.all_input_nodes)):
        for declared, x in _declared(node):
            if _is_scalar(declared, x):
                scalars.append(x)
            else:
                map_arg(x, lambda each: formulas.extend(formulas_in(each.meta["val"])))
    return Needs(list(atoms_in(formulas)), scalars)


def _declared(node: FxNode) -> Iterator[tuple[Any, Any]]:
    """Each argument in the op's schema, with what the node passes for it."""
    for at, declared in enumerate(private.declared_arguments(node.target)):
        is_given = at < len(node.args)
        yield declared, node.args[at] if is_given else node.kwargs.get(declared.name, declared.default_value)


def _is_scalar(declared: Any, x: Any) -> bool:
    number = x.meta.get("val") if isinstance(x, torch.fx.Node) else x
    return (
        isinstance(number, SYMBOLIC)
        and str(declared.type) in _SCALAR_TYPES
        and declared.name not in _COMPILED_IN
        and not is_size(number)
    )


def compares_sizes(assertion: FxNode) -> bool:
    """Whether it is one that can be imported."""
    condition = assertion.args[0]
    if not isinstance(condition, torch.fx.Node) or not isinstance(holds := condition.meta["val"], SYMBOLIC):
        return False
    return holds.node.expr.is_Relational and all(x.is_integer for x in holds.node.expr.args)


class Importer(Program):
    """`values` holds a tensor for each node so far, or a list for one with several results."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        self.values: dict[FxNode, Any] = {}

    def parameter(self, type: TensorType) -> Tensor:
        return Tensor(self.b, self.b.parameter(type))

    def add_scalar(self, node: FxNode) -> None:
        self.values[node] = Number(self.b, self.b.parameter(TensorType(scalar_type(node))))

    def add(self, node: FxNode) -> None:
        if node.target is operator.getitem:
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        self.b.where = location(node)
        if node.target is ASSERT:
            self._assert(node.args[0].meta["val"].node.expr, node.args[1])
            return
        name, example = op_name(node), node.meta.get("val")
        several = isinstance(example, list | tuple)
        examples = example if several else [example]
        types = [self.sizes.type(x) if x is not None and self.sizes.knows(x) else None for x in examples]
        used = frozenset(user.args[1] for user in node.users) if several else frozenset({0})
        arguments, options = self._arguments(node)
        is_on_cpu = all(x.is_cpu for x in examples if x is not None)
        made = HANDLERS[name](
            ImportContext(self, name, options, types, used, is_on_cpu, *self._memory(node)), *arguments
        )
        if isinstance(made, Tensor):
            self.values[node] = self._fitted(name, made, example)
        else:
            wanted = [at for at in sorted(used) if several and examples[at] is not None]
            self.values[node] = {at: self._fitted(name, made[at], examples[at]) for at in wanted}

    def _assert(self, relation: Formula, message: str) -> None:
        """Most of these only repeat the range of a size, and need no code."""
        holds, left, right = _RELATIONS[relation.rel_op], *map(self.sizes.value, relation.args)
        low, high = least(left - right), most(left - right)
        if not all(holds(x, 0) for x in (low, high, min(max(low, 0), high))):
            x, y = (Tensor(self.b, self.b.full(side, DType.I64)) for side in (left, right))
            self.b.require(holds(x, y).value, Failure(Fault.VALUE, message, self.b.where, ""))

    def _arguments(self, node: FxNode) -> tuple[list[Any], Mapping[str, Any]]:
        arguments, options = [], {}
        for declared, x in _declared(node):
            value = self.values[x] if _is_scalar(declared, x) else map_arg(x, self._value)
            if declared.name in _COMPILED_IN and isinstance(value, Size):
                value = int(value)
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

    def _fitted(self, name: str, x: Tensor | None, example: Any) -> Tensor:
        assert x is not None, name
        self.sizes.learn(example, x.shape)
        type = self.sizes.type(example)
        if not _differ_only_in_ones(x.shape, type.shape):
            raise ShapeError(f"{name} gives {x.value.type} where PyTorch traced {type}")
        return convert(x.reshape(type.shape), type.dtype)


def _differ_only_in_ones(first: Shape, second: Shape) -> bool:
    """It asks whether a symbolic size is 1 only if it must."""
    x, y = ([size for size in shape if not same(size, 1)] for shape in (first, second))
    return x == y or [size for size in x if size != 1] == [size for size in y if size != 1]


def scalar_type(node: FxNode) -> DType:
    return _NUMBER_TYPES[type(node.meta["val"])]


def refusal(node: FxNode, sizes: Sizes, is_open: bool) -> str | None:
    """Why the node cannot be imported, if it cannot. It finds out by trying.

    Only if the program `is_open` may the data decide a size.
    """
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
        for x in needs_of(node).scalars:
            trial.add_scalar(x)
        with Guards() if is_open else nullcontext():
            trial.add(node)
    except UnsupportedError as error:
        return error.problem
    except ShapeError:  # The sizes that the data decides were guesses. The real ones are tried in their turn.
        pass
    return None
