"""Tries each call in a graph from Dynamo in eager mode, on small stand-ins for its tensors.

PyTorch traces with kernels that compute only types and sizes. They accept much that the real ones reject,
such as a bound that does not fit the type, and some predict other types or strides.
"""

import bisect
import operator
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import torch
from torch.fx.node import map_aggregate, map_arg

from tensorweld.errors import UnsupportedError
from tensorweld.ir.types import Axes
from tensorweld.torch import private
from tensorweld.torch.aten import FxNode
from tensorweld.torch.aten.context import Layout, Sizes
from tensorweld.torch.aten.formulas import SYMBOLIC, Formula, evaluator, formulas_in
from tensorweld.torch.tensors import TorchTensor, layout_of

_SMALL: Final = 1 << 14  # Elements. A call with a larger tensor is tried with each size cut to `_CUT`,
_CUT: Final = 8
_LARGEST: Final = 1 << 22  # or, if its other arguments forbid that, at its own sizes, up to this many.
# Between two of these, the numbers all fit the same types and have the same sign.
_LIMITS: Final = sorted(
    {0, 1, 2}
    | {x for bits in (7, 8, 15, 31) for x in (-(1 << bits), 1 - (1 << bits), 1 << bits)}
    | {
        sign * torch.finfo(x).max + (sign > 0)
        for x in (torch.half, torch.bfloat16, torch.float)
        for sign in (1, -1)
    }
)
_WINDOWS: Final = ("unfold", "as_strided")  # Whether their elements overlap depends on their arguments.
_AUTOCAST: Final = (private.enter_autocast, private.exit_autocast)


@dataclass(slots=True)
class Findings:
    is_rejected: bool = False  # Eager mode raised an error, perhaps only for the stand-ins' values.
    untraceable: dict[str, str] = field(default_factory=dict)  # Calls that tracing gets wrong, and how.


@dataclass(frozen=True, slots=True)
class _StandIn:
    dtype: Any
    layout: Layout
    memory: int  # Tensors with the same number share theirs.
    offset: int


class _Result(NamedTuple):
    problem: str  # Empty if tracing predicts its type and shape.
    order: Axes | None  # Its axes, outermost in memory first. None unless it is new and dense.


class _Outcome(NamedTuple):
    is_rejected: bool = False
    results: Sequence[_Result] = ()
    written: Sequence[int] = ()  # Among the tensors that it takes.


class Rehearsal:
    """Calls that differ only in their large sizes are tried once.

    Dynamo's guards see to it that a call which eager mode accepts at some sizes is accepted at all, unless
    a symbolic number is one of its arguments, or it writes to memory that it also reads.
    """

    def __init__(self, module: Any) -> None:
        graphs = (each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule))
        nodes = [x for graph in graphs for x in graph.nodes if x.target in _AUTOCAST or _is_plain(x)]
        self._calls = {x: (_function(x), map_arg((x.args, x.kwargs), _example)) for x in nodes}
        self._outcomes: dict[str, _Outcome | None] = {}
        calls = {x: call for x, (_, call) in self._calls.items()}
        numbers = {x: _numbers_in(call) for x, call in calls.items()}
        has_windows = any(name_of(function) in _WINDOWS for function, _ in self._calls.values())
        shared = {x: _shared_layouts(call, has_windows) for x, call in calls.items() if _may_write(x)}
        self._numbers = list(dict.fromkeys(x for each in numbers.values() for x in each))
        self._layouts = list(dict.fromkeys(x for each in shared.values() for x in each))
        self.changeable = {x for x in calls if numbers.get(x) or shared.get(x)}

    def classifier(self, symbols: Sequence[Formula]) -> Callable[..., Hashable]:
        """A function of the symbols' values. Where it is equal, so is the outcome of the changeable calls."""
        known = set(symbols)
        lists = (tuple(x for x in each if x.free_symbols <= known) for each in (self._numbers, self._layouts))
        evaluate = evaluator(symbols, tuple(lists))

        def classify(*values: Any) -> Hashable:
            numbers, layouts = evaluate(*values)
            return layouts, *[bisect.bisect(_LIMITS, x) for x in numbers]

        return classify

    @property
    def functions(self) -> dict[FxNode, Callable[..., Any]]:
        """Those that can be tried, for the nodes that call them."""
        return {x: function for x, (function, _) in self._calls.items() if function not in _AUTOCAST}

    def run(self, sizes: Sizes, only: Collection[FxNode] | None = None) -> Findings:
        findings = Findings()
        with ExitStack() as stack:
            autocasts: list[ExitStack] = []
            for node, (function, call) in self._calls.items():
                if function is private.enter_autocast:
                    autocasts.append(stack.enter_context(ExitStack()))
                    autocasts[-1].enter_context(torch.autocast(*node.args))
                elif function is private.exit_autocast:
                    if autocasts:
                        autocasts.pop().close()
                elif only is None or node in only:
                    outcome = self._outcome(function, call, sizes.number)
                    findings.is_rejected |= outcome.is_rejected
                    if problem := _problem(node, outcome):
                        findings.untraceable[name_of(function)] = problem
        return findings

    def laid_out(self, function: Callable[..., Any], call: Any, result: Any) -> Any:
        """The result of a call that is being traced, copied if eager mode orders its axes otherwise."""
        is_one = torch.is_tensor(result)
        parts = [result] if is_one else result
        if not isinstance(parts, list | tuple) or all(not _is_traced(x) or x.dim() < 2 for x in parts):
            return result
        found = self._outcome(function, call, _hint).results
        if len(found) != len(parts):
            return result
        parts = [_in_order(x, each.order) for x, each in zip(parts, found, strict=True)]
        return parts[0] if is_one else type(result)(parts)

    def _outcome(self, function: Callable[..., Any], call: Any, number: Callable[[Any], Any]) -> _Outcome:
        try:
            call, stand_ins = _described(call, number)
        except UnsupportedError:
            return _Outcome()
        outcome, autocast = _Outcome(), torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        for version in _versions(call, stand_ins):
            if (key := repr((function, version, autocast))) not in self._outcomes:
                with _in_eager_mode():
                    self._outcomes[key] = _tried(function, version)
            outcome = self._outcomes[key] or outcome
            if outcome.results:
                break
        return outcome._replace(written=[at for at in outcome.written if stand_ins[at].layout.has_overlaps])


def _numbers_in(call: Any) -> list[Formula]:
    found: list[Any] = []
    map_aggregate(call, found.append)
    return formulas_in([x for x in found if isinstance(x, torch.SymInt | torch.SymFloat)])


def _may_write(node: FxNode) -> bool:
    return node.target is operator.setitem or is_alias(node)


def _shared_layouts(call: Any, has_windows: bool) -> list[Formula]:
    """All that is symbolic about the arguments, if they may reach one element in two ways."""
    tensors = {id(x): x for x in private.tree_leaves(call) if _is_traced(x)}.values()
    if not has_windows and len(set(map(private.storage_id, tensors))) == len(tensors):
        return []
    return formulas_in([*tensors, *(x.storage_offset() for x in tensors)]) + _numbers_in(call)


def name_of(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", function))


@contextmanager
def _in_eager_mode() -> Iterator[None]:
    """Steps out of the tracer. A call in here draws no random number and gives no warning."""
    with (
        private.outside_tracing(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _problem(node: FxNode, outcome: _Outcome) -> str:
    if outcome.written:
        return "it writes to a tensor whose elements overlap"
    return next((x.problem for at, x in enumerate(outcome.results) if x.problem and _is_used(node, at)), "")


def _is_traced(x: Any) -> bool:
    """Whether it stands for an ordinary tensor on the CPU."""
    return private.is_tracer(x) and x.is_cpu and x.layout == torch.strided and not x.is_nested


def _hint(x: Any) -> Any:
    """A symbol's value in the call that is being traced. Asking adds no guard."""
    if isinstance(x, SYMBOLIC) and x.node.hint is None:
        raise UnsupportedError("it depends on the data")
    return x.node.hint if isinstance(x, SYMBOLIC) else x


def _in_order(x: TorchTensor, order: Axes | None) -> TorchTensor:
    if order is None or len(order) != x.dim() or private.free_unbacked_symbols(x):
        return x
    strides = [_hint(x.stride(axis)) for axis in order if _hint(x.size(axis)) > 1]
    if strides == sorted(strides, reverse=True):
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _example(node: FxNode) -> Any:
    return node.meta.get("example_value", node)


def _is_plain(node: FxNode) -> bool:
    """Whether it calls one of PyTorch's tensor functions, which have no effect but on their arguments."""
    target = node.target
    if target is not operator.setitem and not any(map(torch.is_tensor, private.tree_leaves(_example(node)))):
        return False
    if not all(map(_is_traced, filter(torch.is_tensor, map(_example, node.all_input_nodes)))):
        return False
    if isinstance(target, private.OpOverload | private.OpOverloadPacket):
        return str(target).startswith("aten.")
    if node.op == "call_method":
        return torch.is_tensor(_example(node.args[0])) and hasattr(torch.Tensor, target)
    return node.op == "call_function" and getattr(target, "__module__", None) in private.FUNCTION_MODULES


def _function(node: FxNode) -> Callable[..., Any]:
    function: Callable[..., Any] = (
        getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
    )
    return function


def is_alias(node: FxNode) -> bool:
    """At its real sizes: a reshape may be a view at some, and a copy at others."""
    examples = _example(node), list(map(_example, node.all_input_nodes))
    results, operands = (list(filter(torch.is_tensor, private.tree_leaves(x))) for x in examples)
    return any(private.is_alias_of(x, y) for x in results for y in operands)


def _is_used(node: FxNode, result: int) -> bool:
    if torch.is_tensor(_example(node)):
        return True
    return any(x.target is not operator.getitem or (x.args[1] == result and x.users) for x in node.users)


def _described(call: Any, number: Callable[[Any], Any]) -> tuple[Any, list[_StandIn]]:
    """With numbers for its symbols and stand-ins for its tensors. It may raise UnsupportedError."""
    memories: dict[int, int] = {}
    stand_ins: list[_StandIn] = []

    def describe(x: Any) -> Any:
        if not isinstance(x, torch.Tensor | torch.fx.Node | torch.Generator):
            return number(x)
        if not _is_traced(x):
            raise UnsupportedError("it takes something other than plain tensors")
        memory = memories.setdefault(private.storage_id(x), len(memories))
        layout = Layout(tuple(map(number, x.shape)), tuple(map(number, x.stride())))
        stand_ins.append(_StandIn(x.dtype, layout, memory, number(x.storage_offset())))
        return stand_ins[-1]

    return map_aggregate(call, describe), stand_ins


def _versions(call: Any, stand_ins: Sequence[_StandIn]) -> Iterator[Any]:
    """The call at the sizes that are worth trying, in order."""
    extents = [max(x.offset + x.layout.span, torch.Size(x.layout.shape).numel()) for x in stand_ins]
    largest = max(extents, default=_LARGEST + 1)
    is_shared = len({x.memory for x in stand_ins}) < len(set(stand_ins))  # Cut ones would not overlap.
    if largest <= _SMALL or (is_shared and largest <= _LARGEST):
        yield call
        return
    yield _cut(call[0], call[1])
    if largest <= _LARGEST:
        yield call


def _cut(arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    memories: dict[_StandIn, int] = {}

    def cut(x: Any) -> Any:
        if isinstance(x, list | tuple):  # Sizes, most likely.
            return type(x)([min(each, _CUT) if type(each) is int else cut(each) for each in x])
        if not isinstance(x, _StandIn):
            return x
        return _StandIn(x.dtype, _cut_layout(x.layout), memories.setdefault(x, len(memories)), 0)

    return tuple(map(cut, arguments)), {name: cut(x) for name, x in options.items()}


def _cut_layout(layout: Layout) -> Layout:
    """It keeps the order of the axes, and which of them are broadcast or follow a gap."""
    shape, strides = tuple(min(size, _CUT) for size in layout.shape), [0] * len(layout.shape)
    step = old_step = 1
    for axis in sorted(range(len(shape)), key=lambda axis: (layout.strides[axis], shape[axis] > 1)):
        if layout.strides[axis]:
            strides[axis] = step + (layout.strides[axis] > old_step)
            step, old_step = strides[axis] * shape[axis], layout.strides[axis] * layout.shape[axis]
    return Layout(shape, tuple(strides))


def _made(call: Any, fill: int) -> tuple[Any, Any, list[TorchTensor]]:
    """The arguments, the options, and the tensors among them."""
    ends: dict[tuple[int, Any], int] = {}
    tensors: dict[_StandIn, TorchTensor] = {}
    listed: list[_StandIn] = []
    map_aggregate(call, lambda x: listed.append(x) if isinstance(x, _StandIn) else None)
    for x in listed:
        ends[x.memory, x.dtype] = max(ends.get((x.memory, x.dtype), 0), x.offset + x.layout.span)
    memories = {key: torch.full((end,), fill, dtype=key[1], device="cpu") for key, end in ends.items()}
    for x in listed:
        tensors[x] = memories[x.memory, x.dtype].as_strided(x.layout.shape, x.layout.strides, x.offset).data
    arguments, options = map_aggregate(call, lambda x: tensors[x] if isinstance(x, _StandIn) else x)
    return arguments, options, [tensors[x] for x in listed]


def _tried(function: Callable[..., Any], call: Any) -> _Outcome | None:
    """None if tracing rejects this version of the call, or it would make a large tensor."""
    try:
        with private.fake_tensors():
            arguments, options, _ = _made(call, 0)
            traced = private.tree_leaves(function(*arguments, **options))
    except Exception:
        return None
    if any(torch.is_tensor(x) and (x.numel() > _LARGEST or x.device.type != "cpu") for x in traced):
        return None
    for fill in (0, 1):  # Any index may be 0, and any divisor 1.
        arguments, options, tensors = _made(call, fill)
        try:
            real = private.tree_leaves(function(*arguments, **options))
        except torch.linalg.LinAlgError:
            return _Outcome()
        except Exception:
            continue
        results = [_compared(x, y, tensors) for x, y in zip(real, traced, strict=False)]
        return _Outcome(False, results, [at for at, x in enumerate(tensors) if private.version_of(x)])
    return _Outcome(is_rejected=True)


def _compared(real: Any, traced: Any, operands: Sequence[TorchTensor]) -> _Result:
    if type(real) is not torch.Tensor or not torch.is_tensor(traced) or real.layout != torch.strided:
        return _Result("", None)
    if real.dtype != traced.dtype:
        return _Result(f"it gives {real.dtype} where PyTorch traces {traced.dtype}", None)
    if real.shape != traced.shape:
        return _Result("it gives another shape than PyTorch traces", None)
    layout = layout_of(real)
    if any(private.is_alias_of(real, x) for x in operands) or not layout.is_dense or len(layout.order) < 2:
        return _Result("", None)
    return _Result(
        "", tuple(sorted(range(real.dim()), key=lambda axis: (-layout.strides[axis], -layout.shape[axis])))
    )
