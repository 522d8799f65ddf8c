"""All that is needed from PyTorch beyond its public interface.

ATen ops whose names start with an underscore are not listed: they are part of the graphs that we are given.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Final
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch._C._dynamo.guards import TensorGuards
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._dynamo.exc import TorchDynamoException
from torch._functorch.aot_autograd import aot_module_simplified
from torch._functorch.partitioners import default_partition
from torch._ops import OperatorBase, OpOverload, OpOverloadPacket
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_tensor, functional_tensor
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "OpOverload",
    "OpOverloadPacket",
    "OperatorBase",
    "TorchDynamoException",
    "aot_module_simplified",
    "default_partition",
    "free_unbacked_symbols",
    "guard_or_false",
    "suggest_memory_format",
    "tree_leaves",
    "upsample_compute_output_size",
]

# The modules that PyTorch's tensor functions say they are from.
FUNCTION_MODULES: Final = frozenset(
    {"_operator", "torch", "torch._tensor", "torch.functional", "torch.nn.functional"}
    | {f"torch._C.{name}" for name in ("_nn", "_fft", "_linalg", "_special")}
)

DispatchKey: Any = torch._C.DispatchKey
# What Dynamo puts in a graph for the two ends of a `with torch.autocast(...)`.
enter_autocast, exit_autocast = torch.amp._enter_autocast, torch.amp._exit_autocast
force_recompile: Callable[[Any], None] = _LazyGraphModule.force_recompile
declared_arguments: Callable[[Any], Sequence[Any]] = operator.attrgetter("_schema.arguments")

base_of: Callable[[Any], Any] = operator.attrgetter("_base")  # What a tensor is a view of, or None.
version_of: Callable[[Any], int] = operator.attrgetter("_version")  # It counts the writes to a tensor.
is_zero_tensor: Callable[[Any], bool] = operator.methodcaller("_is_zerotensor")
is_alias_of: Callable[[Any, Any], bool] = torch._C._is_alias_of
to_dlpack: Callable[[Any], Any] = torch._C._to_dlpack_versioned


def storage_id(x: Any) -> int:
    """The same for tensors that share their memory, even if it is not allocated."""
    return int(x.untyped_storage()._cdata)


def is_tracer(x: Any) -> bool:
    """Whether it stands for a tensor during tracing, outside any of `torch.func`'s transforms."""
    kinds = fake_tensor.FakeTensor, functional_tensor.FunctionalTensor
    return type(x) in kinds and not torch._C._functorch.is_functorch_wrapped_tensor(x)


def tensor_guards(tensors: Sequence[Any], varying: Collection[int]) -> Callable[..., bool]:
    """A test of whether other tensors have the same types and, unless they are varying, sizes and strides."""
    sizes: Any
    strides: Any
    sizes, strides = (
        [[None] * x.dim() if at in varying else list(get(x)) for at, x in enumerate(tensors)]
        for get in (torch.Tensor.size, torch.Tensor.stride)
    )
    guards = TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    check: Callable[..., bool] = guards.check
    return check


def range_of(example: Any, symbol: Any) -> tuple[Any, Any]:
    """The least and greatest value of a symbol, in the graph of a fake tensor or a symbolic number."""
    shapes = example.fake_mode.shape_env if torch.is_tensor(example) else example.node.shape_env
    found = shapes.var_to_range.get(symbol)
    return (found.lower, found.upper) if found else (-math.inf, math.inf)


def unsimplified(number: Any) -> Any:
    """A symbolic number's formula, before what the graph asserts about its symbols is applied to it."""
    return number.node._expr


def forward_metadata() -> Any:
    """What AOTAutograd knows of the inputs of the graph that it is compiling."""
    return torch._guards.TracingContext.get().fw_metadata


def mark_boxed(function: Any) -> None:
    """Tells AOTAutograd that the function takes its arguments as one list."""
    function._boxed_call = True


def core_decompositions(extra: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's rules that lead to Core ATen, and those for the extra ops."""
    return dict(_core_aten_decompositions_post_autograd() | get_decompositions(extra))


@contextmanager
def outside_tracing() -> Iterator[None]:
    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch._C.DisableTorchFunction(),
        torch._guards.tracing(None),
        mock.patch.object(fake_tensor.log, "disabled", True),
    ):
        yield


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Ops in here compute only types and sizes, as they do when PyTorch traces."""
    with fake_tensor.FakeTensorMode(), enable_python_dispatcher():
        yield


@contextmanager
def python_kernels(kernels: Mapping[Any, Mapping[Any, Any]], without: Sequence[Any]) -> Iterator[None]:
    """Gives each op these kernels, by dispatch key, and takes away its own for the keys in `without`."""
    with ExitStack() as stack:
        for op, own in kernels.items():
            others = {key: kernel for key, kernel in op.py_kernels.items() if key not in without}
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, {**others, **own}, clear=True))
            op._dispatch_cache.clear()
        yield


class _Printer(PythonPrinter):  # type: ignore[misc]
    def __init__(self, names: Mapping[Any, str]) -> None:
        super().__init__()
        self._names = names

    def _print(self, formula: Any, **options: Any) -> str:
        if isinstance(formula, tuple):
            return f"({''.join(f'{self._print(x)},' for x in formula)})"
        if isinstance(formula, sympy.logic.boolalg.BooleanAtom):
            return str(formula)
        return self._names.get(formula) or str(super()._print(formula, **options))


def python_text(formula: Any, names: Mapping[Any, str]) -> str:
    """A formula of sizes, or nested tuples of them, with these names in place of some of their parts."""
    return _Printer(names)._print(formula)
