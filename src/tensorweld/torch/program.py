"""Imports a run of ops as one program, and turns that program's results into PyTorch's tensors.

The program takes the run's tensors, then an empty array of shape (n, 0) for each atom n of its sizes, and
then its scalars. A tensor whose sizes vary is passed with its axes in the order of its memory or, if it has
gaps, as that memory.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, NamedTuple, Self

import numpy as np
import torch

from tensorweld.driver.history import Ranges
from tensorweld.driver.variants import Imported
from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.sizes import MOST, UndecidedError, estimate
from tensorweld.ir.types import Array, Axes, DType, Shape, TensorType, pick
from tensorweld.library.arrays import broadcast_to
from tensorweld.library.tensor import Tensor, where
from tensorweld.torch import private
from tensorweld.torch.aten import FxNode, Importer, needs_of, op_name, scalar_type
from tensorweld.torch.aten.context import Layout, Sizes, convert
from tensorweld.torch.aten.formulas import Formula, atoms_in, dense_order, evaluator, formula_of, formulas_in
from tensorweld.torch.aten.movement import strided
from tensorweld.torch.options import TorchOptions
from tensorweld.torch.partition import WRITE
from tensorweld.torch.tensors import (
    TorchTensor,
    copied,
    from_device,
    is_passed_flat,
    layout_of,
    to_argument,
    to_array,
    to_permuted_tensor,
    to_tensor,
)

_COPIED_BYTES: Final = 4096  # Smaller weights are copied at once. Larger ones are read when they are packed.
_MOST_BY_CHANCE: Final = 4  # Sizes that may be equal at the first call, and yet be expected to differ later.


class RefusedError(UnsupportedError):
    """An op cannot be imported at the sizes of this call."""

    op = ""


@dataclass(slots=True)
class Signature:
    """What a run takes and gives. Tensors go by their positions among the inputs."""

    nodes: Sequence[FxNode]
    inputs: Sequence[FxNode]
    passed: Sequence[int]  # The others are compiled in.
    varying: Collection[int]
    atoms: Sequence[Formula]
    scalars: Sequence[FxNode]
    options: TorchOptions
    outputs: list[FxNode] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        nodes: Sequence[FxNode],
        inputs: Sequence[FxNode],
        frozen: Collection[FxNode],
        own: Collection[Formula],
        options: TorchOptions,
    ) -> Self:
        """`own` are the symbols whose values the run itself computes."""
        layouts, needs = [formulas_in(x.meta["val"]) for x in inputs], list(map(needs_of, nodes))
        atoms = [*(x for each in layouts for x in atoms_in(each)), *(x for each in needs for x in each.atoms)]
        return cls(
            nodes,
            inputs,
            [at for at, node in enumerate(inputs) if node not in frozen],
            dict.fromkeys(at for at, each in enumerate(layouts) if each and options.is_open),
            [x for x in dict.fromkeys(atoms) if x not in own],
            list(dict.fromkeys(x for each in needs for x in each.scalars)),
            options,
        )

    @property
    def is_on_gpu(self) -> bool:
        return any(node.meta["val"].is_cuda for node in (*self.inputs, *self.outputs))

    def sized(self, numbers: Sequence[Any]) -> list[int]:
        """The atoms that are passed as dimensions. The values of the others are compiled in."""
        return [at for at in range(len(self.atoms)) if type(numbers[at]) is int and self.options.is_open]

    def arguments_for(self, numbers: Sequence[Any]) -> tuple[list[Array], Hashable]:
        """The arrays that follow the tensors, and what code must have been made for: signs, or values."""
        arrays, mode, is_open = [], [], self.options.is_open
        for x in numbers[: len(self.atoms)]:
            if is_dimension := is_open and type(x) is int:
                arrays.append(_with_dimension(abs(x)))
            mode.append(x < 0 if is_dimension else repr(x))
        for node, x in zip(self.scalars, numbers[len(self.atoms) :], strict=True):
            arrays.append(np.array(x, scalar_type(node).numpy))
        return arrays, tuple(mode)

    def names(self, numbers: Sequence[Any]) -> list[str]:
        atoms = (str(self.atoms[at]) for at in self.sized(numbers))
        return [*(self.inputs[at].name for at in self.passed), *atoms, *(x.name for x in self.scalars)]

    def ranges(self, numbers: Sequence[Any]) -> Ranges:
        """Dynamo's own, as far as they apply to the dimensions that stand for the atoms."""
        ranges = {}
        for place, at in enumerate(self.sized(numbers), len(self.passed)):
            low, high = private.range_of(self._example(), self.atoms[at])
            low, high = (low, high) if numbers[at] >= 0 else (max(-high, 1), -low)
            ranges[place, 0] = int(max(low, 0)), int(min(high, MOST))
        return ranges

    def _example(self) -> Any:
        values = private.tree_leaves([node.meta.get("val") for node in self.nodes])
        return next(filter(torch.is_tensor, values))


@functools.lru_cache(maxsize=256)
def _with_dimension(size: int) -> Array:
    return np.empty((size, 0), np.bool_)


class _Write(NamedTuple):
    input: int
    parameter: int
    is_alias: bool  # Whether the new value has the form of the parameter, and so may be computed in place.


@dataclass(frozen=True, slots=True)
class Delivery:
    """What to do with a program's results. It holds neither the graph nor the weights."""

    wrappers: Sequence[Callable[[Array], TorchTensor]]
    strides: Mapping[int, Callable[..., Shape]]  # For outputs with gaps, from the numbers and the shape.
    writes: Sequence[_Write]
    is_on_gpu: bool

    def deliver(
        self,
        results: Sequence[Array],
        arrays: Sequence[Any],
        numbers: Sequence[Any],
        tensors: Sequence[TorchTensor],
    ) -> list[TorchTensor]:
        for (at, parameter, is_alias), result in zip(self.writes, results[len(self.wrappers) :], strict=True):
            if self.is_on_gpu:
                _write_back(tensors[at], result)
            elif result is not arrays[parameter]:
                np.copyto(arrays[parameter] if is_alias else to_array(tensors[at]), result)
        outputs = [wrap(result) for wrap, result in zip(self.wrappers, results, strict=False)]
        for at, strides in self.strides.items():
            shape = results[at].shape
            outputs[at] = copied(Layout(shape, strides(*numbers, *shape)), results[at])
        return outputs


def _write_back(tensor: TorchTensor, result: Any) -> None:
    new = from_device(tensor.device, layout_of(tensor), result)
    if new.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(new)


def import_program(
    signature: Signature,
    numbers: Sequence[Any],
    tensors: Sequence[TorchTensor],
    arrays: Sequence[Any],
    key: Hashable,
    is_first: bool,
    shapes: Sequence[Shape],
) -> Imported[Delivery]:
    """`shapes` are those of `arrays`, with the driver's symbols."""
    known = dict(zip(signature.atoms, numbers, strict=False))
    facts = {f"the number {atom}": x for atom, x in known.items()}
    sized = signature.sized(numbers)
    dimensions = [shape[0] for shape in shapes[len(signature.passed) :][: len(sized)]]
    for at, size in zip(sized, _merged(dimensions) if is_first else dimensions, strict=True):
        known[signature.atoms[at]] = size if numbers[at] >= 0 else -size
    program = _Program(signature, tensors, Sizes(known, signature.options.shared.backend), dimensions)
    delivery = program.deliver()
    source = GraphSource(program.b.finish([x.value for x in program.results]), signature.names(numbers))
    options = replace(signature.options.for_next_program(), aliases=tuple(program.aliases))
    return Imported(source, options, delivery, key, arrays, facts or None)


def _merged(sizes: Sequence[int]) -> list[int]:
    """Dynamo gives each layer's cache a symbol of its own. With just one, the layers share kernels."""
    groups: dict[int, list[int]] = {}
    for size in sizes:
        groups.setdefault(estimate(size), []).append(size)
    firsts = (groups[estimate(size)] for size in sizes)
    # The comparison records the guard that lets one stand for the other.
    return [
        group[0] if len(group) > _MOST_BY_CHANCE and size == group[0] else size
        for size, group in zip(sizes, firsts, strict=True)
    ]


class _Program(Importer):
    def __init__(
        self, signature: Signature, tensors: Sequence[TorchTensor], sizes: Sizes, dimensions: Sequence[int]
    ) -> None:
        super().__init__(sizes)
        self._signature, self._tensors, self._is_on_gpu = signature, tensors, signature.is_on_gpu
        self.results: list[Tensor] = []
        self.aliases: list[tuple[int, int]] = []
        passed = set(signature.passed)
        for at, node in enumerate(signature.inputs):
            example = node.meta["val"]
            if at in signature.varying:
                self.values[node] = self._varying_input(example)
            else:
                self.values[node] = self._input(tensors[at], sizes.type(example), at in passed)
        for size in dimensions:
            self.parameter(TensorType(DType.BOOL, (size, 0)))
        for node in signature.scalars:
            self.add_scalar(node)
        for node in signature.nodes:
            self._add(node)

    def _add(self, node: FxNode) -> None:
        try:
            if node.target is not WRITE:
                self.add(node)
        except UndecidedError:
            raise
        except (ShapeError, UnsupportedError) as error:
            refused = RefusedError(error.problem, where=self.b.where)
            refused.op = op_name(node)
            raise refused from error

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

    def _varying_input(self, example: Any) -> Tensor:
        type = self.sizes.type(example)
        if (order := dense_order(example)) is not None:
            return self.parameter(TensorType(type.dtype, pick(type.shape, order))).transpose(_inverse(order))
        layout = Layout(type.shape, self.sizes.shape(example.stride()))
        return strided(
            self.parameter(TensorType(type.dtype, (layout.span,))), layout.shape, layout.strides, 0
        )

    def deliver(self) -> Delivery:
        """Adds the results."""
        signature = self._signature
        wrappers = list(map(self._output, signature.outputs))
        examples = enumerate(node.meta["val"] for node in signature.outputs)
        strides = {at: self._strides(x) for at, x in examples if self._varies(x) and dense_order(x) is None}
        writes = [self._write(node) for node in signature.nodes if node.target is WRITE]
        return Delivery(wrappers, strides, writes, self._is_on_gpu)

    def _varies(self, example: Any) -> bool:
        return self._signature.options.is_open and bool(formulas_in(example))

    def _strides(self, example: Any) -> Callable[..., Shape]:
        given = [
            *self._signature.atoms,
            *[None] * len(self._signature.scalars),
            *map(formula_of, example.shape),
        ]
        return evaluator(given, tuple(map(formula_of, example.stride())))

    def _output(self, node: FxNode) -> Callable[[Array], TorchTensor]:
        """Adds a result, and returns what gives it the strides that it has in eager mode."""
        x, example = self.values[node], node.meta["val"]
        if self._varies(example):
            order = dense_order(example) or tuple(range(x.rank))
            self.results.append(x.transpose(order))
            return functools.partial(to_permuted_tensor, _inverse(order))
        layout = Layout(x.shape, self.sizes.shape(example.stride()))
        self.results.append(_in_memory(x, layout))
        if self._is_on_gpu:
            return functools.partial(from_device, example.device, layout)
        if not layout.is_dense or not layout.span:
            return functools.partial(copied, layout)
        is_plain = layout.strides == torch.empty(x.shape, device="meta").stride()
        return to_tensor if is_plain else functools.partial(to_tensor, layout=layout)

    def _write(self, node: FxNode) -> _Write:
        """Adds a result for an input's new value."""
        target, signature = node.args[0], self._signature
        at, old = signature.inputs.index(target), self.values[target]
        new = self._unless_failed(broadcast_to(convert(self.values[node.args[1]], old.dtype), old.shape), old)
        if at in signature.varying:
            order = dense_order(target.meta["val"])
            is_alias, new = order is not None, new if order is None else new.transpose(order)
        else:
            layout = layout_of(self._tensors[at])
            is_alias, new = layout.is_dense, _in_memory(new, layout)
        write = _Write(at, signature.passed.index(at), is_alias)
        self.aliases += [(len(self.results), write.parameter)] if is_alias else []
        self.results.append(new)
        return write

    def _unless_failed(self, new: Tensor, old: Tensor) -> Tensor:
        """A call that fails a check leaves its inputs as they were."""
        if self.b.token is None:
            return new
        fine, node = Tensor(self.b, self.b.token) == 0, new.value.node
        if node is None or not isinstance(node.op, ops.Scatter) or node.operands[0] is not old.value:
            return where(fine, new, old)
        dropped = where(fine, new.wrap(node.operands[1]), -1)  # So that a large cache is not written whole.
        return new.wrap(self.b.node(node.op, [old.value, dropped.value, node.operands[2]], node.regions)[0])


def _in_memory(x: Tensor, layout: Layout) -> Tensor:
    return layout.memory(x) if layout.is_dense and not layout.is_row_major else x


def _inverse(order: Axes) -> Axes:
    return tuple(map(order.index, range(len(order))))
