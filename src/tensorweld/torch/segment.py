"""Compiles a run of ops, and calls it on PyTorch's tensors with no copies."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, Final

import numpy as np
import torch
from torch.fx.node import map_arg

from tensorweld.driver.compile import compile_source
from tensorweld.driver.dispatch import SpecialisationCache
from tensorweld.errors import BadIndexError, BadValueError, warn
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.ops.constant import ChangedWeightError
from tensorweld.ir.types import Array, TensorType
from tensorweld.library.arrays import broadcast_to
from tensorweld.library.tensor import Tensor, where
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.torch.aten import FxNode, Importer, is_number, op_name
from tensorweld.torch.aten.context import Layout, Sizes, convert
from tensorweld.torch.options import Reporter, TorchOptions
from tensorweld.torch.partition import WRITE
from tensorweld.torch.private import tensor_guards
from tensorweld.torch.tensors import (
    TorchTensor,
    borrower,
    from_device,
    is_passed_flat,
    layout_of,
    materialized,
    to_argument,
    to_array,
    to_tensor,
)

_COPIED_BYTES: Final = 4096  # Smaller weights are copied at once. Larger ones are read when they are packed.

_Call = Callable[[Sequence[TorchTensor]], list[TorchTensor]]


class TorchIndexError(BadIndexError, RuntimeError):
    """Eager mode raises an IndexError for some ops, and a RuntimeError for others."""


class TorchValueError(BadValueError, RuntimeError):
    """Eager mode raises a RuntimeError."""


class Segment:
    """It is compiled at its first call with each set of strides."""

    def __init__(
        self,
        nodes: Sequence[FxNode],
        inputs: Sequence[FxNode],
        frozen: Collection[FxNode],
        outputs: Sequence[FxNode],
        sizes: Sizes,
        options: TorchOptions,
    ) -> None:
        self.nodes, self.inputs, self.outputs = nodes, inputs, outputs
        self.sizes, self.options = sizes, options
        self.passed = [at for at, node in enumerate(inputs) if node not in frozen]
        self._calls = SpecialisationCache[_Call]()
        self._last: tuple[Callable[..., bool], _Call] | None = None

    def run(self, *tensors: TorchTensor) -> list[TorchTensor]:
        # A model passes hundreds of weights, and PyTorch's guards compare them far sooner than Python could.
        if (last := self._last) and last[0](*tensors):
            return last[1](tensors)
        tensors = tuple(map(materialized, tensors))
        key = tuple([(x.dtype, x.shape, x.stride()) for x in tensors])
        call = self._calls.find(key) or self._calls.make(key, functools.partial(self._compile, tensors))
        self._last = tensor_guards(tensors), call
        return call(tensors)

    @ieee_mode()
    def _compile(self, tensors: Sequence[TorchTensor]) -> _Call:
        traced = [(x.meta["val"].dtype, self.sizes.shape(x.meta["val"].shape)) for x in self.inputs]
        for node, x, type in zip(self.inputs, tensors, traced, strict=True):
            if (x.dtype, x.shape) != type:
                source = op_name(node.args[0] if node.target is operator.getitem else node)
                problem = f"it gives {x.dtype}{list(x.shape)} where PyTorch traced {type[0]}{list(type[1])}"
                Reporter(self.options).tell({f"those after {source}": problem})
                return self._interpret
        try:
            return _Compilation(self, tensors).finish()
        except ChangedWeightError:
            warn("a weight changed while tensorweld compiled it in, so for now it is read at each call")
            self.passed = list(range(len(self.inputs)))
            return _Compilation(self, tensors).finish()

    def _interpret(self, tensors: Sequence[TorchTensor]) -> list[TorchTensor]:
        values = dict(zip(self.inputs, tensors, strict=True))

        def value(x: FxNode) -> Any:
            return self.sizes.number(x.meta["val"]) if is_number(x) else values[x]

        for node in self.nodes:
            arguments, options = map_arg((node.args, node.kwargs), value)
            values[node] = node.target(*arguments, **options)
        return [values[node] for node in self.outputs]


class _Compilation(Importer):
    def __init__(self, segment: Segment, tensors: Sequence[TorchTensor]) -> None:
        super().__init__(segment.sizes)
        self._segment, self._tensors = segment, tensors
        self._results: list[Tensor] = []
        self._aliases: list[tuple[int, int]] = []
        self._passed = segment.passed
        passed = set(self._passed)
        self._on_gpu = any(node.meta["val"].is_cuda for node in (*segment.inputs, *segment.outputs))
        for at, node in enumerate(segment.inputs):
            self.values[node] = self._input(tensors[at], self.sizes.type(node.meta["val"]), at in passed)
        for node in segment.nodes:
            if node.target is not WRITE:
                self.add(node)

    def _input(self, tensor: TorchTensor, type: TensorType, is_passed: bool) -> Tensor:
        layout = layout_of(tensor)
        is_flat = is_passed_flat(layout)
        if is_passed:
            x = self.parameter(TensorType(type.dtype, (layout.span,)) if is_flat else type)
        else:
            load = functools.partial(to_argument, tensor.detach())
            is_small = type.nbytes <= _COPIED_BYTES
            x = Tensor(
                self.b,
                self.b.add(ops.Constant.of(load().copy()) if is_small else ops.Constant.on_demand(load)),
            )
        return layout.read(x) if is_flat else x

    def _output(self, node: FxNode) -> Callable[[Array], TorchTensor]:
        """Adds a result, and returns what gives it the strides that it has in eager mode."""
        x = self.values[node]
        layout = Layout(x.shape, self.sizes.shape(node.meta["val"].stride()))
        self._results.append(layout.memory(x) if layout.is_dense and not layout.is_row_major else x)
        if self._on_gpu:
            return functools.partial(from_device, node.meta["val"].device, layout)
        if not layout.is_dense or not layout.span:
            return functools.partial(_copied, layout)
        is_plain = layout.strides == torch.empty(x.shape, device="meta").stride()
        return to_tensor if is_plain else functools.partial(to_tensor, layout=layout)

    def _write(self, node: FxNode) -> tuple[int, int, bool]:
        """Adds a result for an input's new value. Returns the input, its parameter, and if they alias."""
        at = self._segment.inputs.index(node.args[0])
        parameter, layout, old = (
            self._passed.index(at),
            layout_of(self._tensors[at]),
            self.values[node.args[0]],
        )
        new = self._unless_failed(broadcast_to(convert(self.values[node.args[1]], old.dtype), old.shape), old)
        if layout.is_dense:
            self._aliases.append((len(self._results), parameter))
        self._results.append(layout.memory(new) if layout.is_dense and not layout.is_row_major else new)
        return at, parameter, layout.is_dense

    def _unless_failed(self, new: Tensor, old: Tensor) -> Tensor:
        """A call that fails a check leaves its inputs as they were."""
        if self.b.token is None:
            return new
        fine, node = Tensor(self.b, self.b.token) == 0, new.value.node
        if node is None or not isinstance(node.op, ops.Scatter) or node.operands[0] is not old.value:
            return where(fine, new, old)
        dropped = where(fine, new.wrap(node.operands[1]), -1)  # So that a large cache is not written whole.
        return new.wrap(self.b.node(node.op, [old.value, dropped.value, node.operands[2]], node.regions)[0])

    def finish(self) -> _Call:
        """What it returns holds neither the graph nor the weights."""
        wrappers = [self._output(node) for node in self._segment.outputs]
        writes = [self._write(node) for node in self._segment.nodes if node.target is WRITE]
        graph = self.b.finish([x.value for x in self._results])
        options = replace(self._segment.options.for_next_program(), aliases=tuple(self._aliases))
        passed, on_gpu = self._passed, self._on_gpu
        examples = [self._tensors[at].detach() for at in passed]
        source = GraphSource(graph, [self._segment.inputs[at].name for at in passed])
        native = compile_source(source, options, _to_arguments(examples)).call
        read = _to_arguments if on_gpu else borrower(examples)

        def call(tensors: Sequence[TorchTensor]) -> list[TorchTensor]:
            arrays = read(tensors if len(passed) == len(tensors) else [tensors[at] for at in passed])
            try:
                results = native(*arrays)
            except (BadIndexError, BadValueError) as error:
                kind = TorchIndexError if isinstance(error, IndexError) else TorchValueError
                raise kind(error.problem, where=error.where, fix=error.fix) from None
            for (at, parameter, is_alias), result in zip(writes, results[len(wrappers) :], strict=True):
                if on_gpu:
                    _write_back(tensors[at], result)
                elif result is not arrays[parameter]:
                    np.copyto(arrays[parameter] if is_alias else to_array(tensors[at]), result)
            return [wrap(result) for wrap, result in zip(wrappers, results, strict=False)]

        return call


def _to_arguments(tensors: Sequence[TorchTensor]) -> list[Any]:
    return list(map(to_argument, tensors))


def _write_back(tensor: TorchTensor, result: Any) -> None:
    new = from_device(tensor.device, layout_of(tensor), result)
    if new.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(new)


def _copied(layout: Layout, array: Array) -> TorchTensor:
    """For the rare result that is empty, or has gaps without being a view."""
    values = to_tensor(array)
    result = torch.empty_strided(layout.shape, layout.strides, dtype=values.dtype, device="cpu")
    np.copyto(to_array(result), array)
    return result
