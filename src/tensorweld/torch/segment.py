"""Calls a run of ops on PyTorch's tensors with no copies, and has it compiled when no code serves a call."""

import functools
import operator
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_arg

from tensorweld.driver.dispatch import SpecialisationCache
from tensorweld.driver.variants import Variants
from tensorweld.errors import BadIndexError, BadValueError, warn
from tensorweld.ir.ops.constant import ChangedWeightError
from tensorweld.torch import private
from tensorweld.torch.aten import FxNode, is_number, op_name
from tensorweld.torch.aten.context import Layout, Sizes
from tensorweld.torch.aten.formulas import Formula, dense_order, evaluator, formula_of
from tensorweld.torch.options import Reporter, TorchOptions
from tensorweld.torch.program import Delivery, RefusedError, Signature, import_program
from tensorweld.torch.tensors import TorchTensor, copied, layout_of, materialized, reader, to_array

_Numbers = tuple[Any, ...]  # The values of a signature's atoms, and then those of its scalars.


class TorchIndexError(BadIndexError, RuntimeError):
    """Eager mode raises an IndexError for some ops, and a RuntimeError for others."""


class TorchValueError(BadValueError, RuntimeError):
    """Eager mode raises a RuntimeError."""


class _Form:
    """One set of strides for the tensors whose sizes are fixed. It is part of a variant's key."""

    def __init__(self, read: Callable[[Sequence[TorchTensor]], list[Any]]) -> None:
        self.read = read
        self.exact: tuple[Callable[..., Any], Delivery] | None = None  # Code that needs no look-up.


class _Last(NamedTuple):
    matches: Callable[..., bool]
    form: _Form


class Segment:
    """`outputs` are added to its signature before its first call."""

    def __init__(
        self,
        nodes: Sequence[FxNode],
        inputs: Sequence[FxNode],
        frozen: Collection[FxNode],
        own: Collection[Formula],
        options: TorchOptions,
    ) -> None:
        self.signature = signature = Signature.of(nodes, inputs, frozen, own, options)
        self._options, self._reporter = options, Reporter(options)
        self._variants = Variants[Delivery](options.shared, "compiled this graph")
        self._forms = SpecialisationCache[_Form]()
        self._refused = SpecialisationCache[bool]()  # By the numbers of the call.
        self._last: _Last | None = None
        layouts = tuple(_formulas(inputs[at].meta["val"]) for at in signature.varying)
        self._traced_layouts = evaluator([*signature.atoms, *[None] * len(signature.scalars)], layouts)

    def run(self, numbers: _Numbers, *tensors: TorchTensor) -> list[TorchTensor]:
        # A model passes hundreds of weights, and PyTorch's guards compare them far sooner than Python could.
        if (
            (last := self._last)
            and last.matches(*tensors)
            and (not numbers or self._are_as_traced(numbers, tensors))
        ):
            return self._call(last.form, numbers, tensors)
        tensors = tuple(map(materialized, tensors))
        if problem := self._surprise(numbers, tensors):
            self._reporter.tell(problem)
            return self._interpret(numbers, tensors)
        tensors, varying = self._with_traced_strides(numbers, tensors), self.signature.varying
        key = tuple([(x.shape, x.stride()) for at, x in enumerate(tensors) if at not in varying])
        form = self._forms.find(key) or self._forms.make(key, lambda: _Form(self._reader(tensors)))
        self._last = _Last(private.tensor_guards(tensors, varying), form)
        return self._call(form, numbers, tensors)

    def _are_as_traced(self, numbers: _Numbers, tensors: Sequence[TorchTensor]) -> bool:
        found = tuple([((x := tensors[at]).shape, x.stride()) for at in self.signature.varying])
        return bool(found == self._traced_layouts(*numbers))

    def _surprise(self, numbers: _Numbers, tensors: Sequence[TorchTensor]) -> dict[str, str]:
        """How an op in PyTorch gave something else than tracing predicted, if one did."""
        sizes = self._sizes(numbers)
        for at, (node, x) in enumerate(zip(self.signature.inputs, tensors, strict=True)):
            dtype, shape = node.meta["val"].dtype, sizes.shape(node.meta["val"].shape)
            problem = ""
            if (x.dtype, x.shape) != (dtype, shape):
                problem = f"it gives {x.dtype}{list(x.shape)} where PyTorch traced {dtype}{list(shape)}"
            elif at in self.signature.varying:
                traced = Layout(shape, sizes.shape(node.meta["val"].stride()))
                if traced.has_overlaps and not traced.is_like(layout_of(x)):
                    problem = "it gives other strides than PyTorch traced"
            if problem:
                source = op_name(node.args[0] if node.target is operator.getitem else node)
                return {f"those after {source}": problem}
        return {}

    def _with_traced_strides(
        self, numbers: _Numbers, tensors: Sequence[TorchTensor]
    ) -> tuple[TorchTensor, ...]:
        """Dynamo sees to those of the graph's arguments, so only an op in PyTorch can cause a copy."""
        fitted = list(tensors)
        for at, traced in zip(self.signature.varying, self._traced_layouts(*numbers), strict=True):
            if not Layout(*traced).is_like(layout_of(tensors[at])):
                fitted[at] = copied(Layout(*traced), to_array(tensors[at]))
        return tuple(fitted)

    def _reader(self, tensors: Sequence[TorchTensor]) -> Callable[[Sequence[TorchTensor]], list[Any]]:
        signature = self.signature
        orders = {at: dense_order(signature.inputs[at].meta["val"]) for at in signature.varying}
        return reader(tensors, signature.passed, orders, signature.is_on_gpu)

    def _call(self, form: _Form, numbers: _Numbers, tensors: Sequence[TorchTensor]) -> list[TorchTensor]:
        arrays = form.read(tensors)
        try:
            if form.exact:
                native, delivery = form.exact
                return delivery.deliver(native(*arrays), arrays, numbers, tensors)
            extra, mode = self.signature.arguments_for(numbers)
            arrays += extra
            if not (found := self._variants.run(arrays, (form, mode))):
                return self._compile_and_call(form, numbers, tensors, arrays, (form, mode))
            return found[0].data.deliver(found[1], arrays, numbers, tensors)
        except (BadIndexError, BadValueError) as error:
            kind = TorchIndexError if isinstance(error, IndexError) else TorchValueError
            raise kind(error.problem, where=error.where, fix=error.fix) from None

    def _compile_and_call(
        self, form: _Form, numbers: _Numbers, tensors: Sequence[TorchTensor], arrays: list[Any], key: Hashable
    ) -> list[TorchTensor]:
        if self._refused.find(numbers):
            return self._interpret(numbers, tensors)
        signature, is_first = self.signature, not self._variants.compilations
        importer = functools.partial(import_program, signature, numbers, tensors, arrays, key, is_first)
        try:
            variant, results = self._variants.call(
                arrays, importer, signature.names(numbers), lambda: key, signature.ranges(numbers)
            )
        except RefusedError as error:
            outputs = self._interpret(numbers, tensors)  # Mostly, this raises eager mode's own error.
            self._reporter.report({error.op: error.problem}, error.where)
            self._refused.add(numbers, True)
            return outputs
        except ChangedWeightError:
            warn("a weight changed while tensorweld compiled it in, so for now it is read at each call")
            signature.passed, self._last = list(range(len(tensors))), None
            self._forms.clear()
            return self.run(numbers, *tensors)
        if not numbers and variant.code.is_static:
            form.exact = variant.code.call, variant.data
        return variant.data.deliver(results, arrays, numbers, tensors)

    def _sizes(self, numbers: _Numbers) -> Sizes:
        scalars = (formula_of(x.meta["val"]) for x in self.signature.scalars)
        return Sizes(dict(zip([*self.signature.atoms, *scalars], numbers, strict=True)))

    def _interpret(self, numbers: _Numbers, tensors: Sequence[TorchTensor]) -> list[TorchTensor]:
        values, sizes = dict(zip(self.signature.inputs, tensors, strict=True)), self._sizes(numbers)

        def value(x: FxNode) -> Any:
            return sizes.number(x.meta["val"]) if is_number(x) else values[x]

        for node in self.signature.nodes:
            arguments, options = map_arg((node.args, node.kwargs), value)
            values[node] = node.target(*arguments, **options)
            if torch.is_tensor(values[node]):
                sizes.learn(node.meta["val"], values[node].shape)
        return [values[node] for node in self.signature.outputs]


def _formulas(example: Any) -> tuple[tuple[Formula, ...], ...]:
    return tuple(map(formula_of, example.shape)), tuple(map(formula_of, example.stride()))
