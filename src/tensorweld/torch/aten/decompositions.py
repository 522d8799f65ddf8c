"""Rules for ops that have no handler. They are PyTorch's, except where those stray from eager mode."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Final

import torch

from tensorweld.torch import aten as importer  # noqa: F401 (its imports fill HANDLERS)
from tensorweld.torch import private
from tensorweld.torch.aten.context import HANDLERS
from tensorweld.torch.aten.resampling import NEAREST, SMOOTH

aten: Final = torch.ops.aten
_Rule = Callable[..., Any]

# Beyond those that lead to Core ATen.
_ALSO_DECOMPOSED: Final = "permute_copy replication_pad1d_backward replication_pad2d_backward view_copy"
_MEAN: Final = 1  # As a reduction of losses.
_OWN: Final[dict[Any, _Rule]] = {}


@functools.cache
def _pytorchs() -> Mapping[Any, _Rule]:
    return private.core_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED.split()])


@functools.cache
def decompositions() -> Mapping[Any, _Rule]:
    """Random ops stay whole, so that they draw what eager mode draws."""
    return {
        op: decompose
        for op, decompose in {**_pytorchs(), **_OWN}.items()
        if op.name() not in HANDLERS and torch.Tag.nondeterministic_seeded not in op.tags
    }


def early_rules() -> AbstractContextManager[None]:
    """PyTorch's tracer takes some ops apart before it looks in any table. This replaces those that err."""
    early = private.DispatchKey.Autograd, private.DispatchKey.CompositeImplicitAutograd
    margins = aten.multi_margin_loss.default, aten.multilabel_margin_loss_forward.default
    rules = {op: {early[0]: _OWN[op]} for op in margins}  # Their gradients then follow from our rules.
    for packet in (getattr(aten, name) for name in NEAREST + SMOOTH):
        rules[packet.default] = {}
        rules[packet.vec] = dict.fromkeys(early, functools.partial(_resampled, packet.default))
    for name in NEAREST + SMOOTH:
        rules[getattr(aten, f"{name}_backward").default] = {private.DispatchKey.Meta: _resampled_gradient}
    return private.python_kernels(rules, without=early)


def _resampled(op: Any, x: Any, sizes: Any, *rest: Any) -> Any:
    """The overload that takes lists. Unlike the one in C++, it leaves symbolic sizes open."""
    *corners, scales = rest
    sizes = private.upsample_compute_output_size(x.size(), sizes, scales)
    return op(x, sizes, *corners, *(scales or [None] * len(sizes)))


def _resampled_gradient(grad: Any, _: Any, sizes: Any, *__: Any) -> Any:
    """Its type and strides. PyTorch cannot work those out from symbolic sizes."""
    form = private.suggest_memory_format(grad)
    return torch.empty(sizes, dtype=grad.dtype, device=grad.device, memory_format=form)


def _replaces(*ops: Any) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        _OWN.update(dict.fromkeys(ops, rule))
        return rule

    return register


def _require(holds: Any, problem: str) -> None:
    aten._assert_async.msg(holds.all(), problem)


def _reduced(loss: Any, reduction: int) -> Any:
    return (loss, loss.mean(), loss.sum())[reduction]


@_replaces(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    """An index may count from the end, and the value must fit the type."""
    if torch.is_tensor(value) and value.dtype != x.dtype:
        value = x.new_zeros(()).masked_fill(x.new_ones((), dtype=torch.bool), value)
    index = torch.where(index < 0, index + (x.shape[dim] if x.dim() else 1), index)
    return _pytorchs()[aten.index_fill.int_Tensor](x, dim, index, value)


@_replaces(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _max_unpool(x: Any, index: Any, sizes: Any, *_: Any) -> Any:
    """An index may not reach into another channel."""
    rank = len(sizes)
    zeros = x.new_zeros((*x.shape[:-rank], math.prod(sizes)))
    return zeros.scatter(-1, index.flatten(-rank), x.flatten(-rank)).unflatten(-1, sizes)


@_replaces(aten.isin.Tensor_Tensor)
def _is_in(x: Any, among: Any, **options: bool) -> Any:
    """PyTorch's rule for many candidates searches them, and a NaN leads that astray."""
    if private.guard_or_false(among.numel() < 10 * x.numel() ** 0.145) or not among.is_floating_point():
        return _pytorchs()[aten.isin.Tensor_Tensor](x, among, **options)
    return NotImplemented


@_replaces(aten.binary_cross_entropy.default)
def _binary_cross_entropy(x: Any, target: Any, *rest: Any) -> Any:
    for name, each in ("input", x), ("target", target):
        _require((each >= 0) & (each <= 1), f"all elements of {name} should be between 0 and 1")
    return _pytorchs()[aten.binary_cross_entropy.default](x, target, *rest)


@_replaces(aten.smooth_l1_loss_backward.default)
def _smooth_l1_backward(grad: Any, x: Any, target: Any, *rest: Any) -> Any:
    result = _pytorchs()[aten.smooth_l1_loss_backward.default](grad, x, target, *rest)
    return result.masked_fill((x - target).isnan(), math.nan)


@_replaces(aten.soft_margin_loss.default)
def _soft_margin(x: Any, target: Any, reduction: int = _MEAN) -> Any:
    """Eager mode rounds each step to the input's type, where `exp` may overflow."""
    return _reduced((-x * target).to(x.dtype).exp().log1p(), reduction)


@_replaces(aten.soft_margin_loss_backward.default)
def _soft_margin_backward(grad: Any, x: Any, target: Any, reduction: int) -> Any:
    odds = (-target * x).exp()
    return (target * odds * (-1 / x.numel() if reduction == _MEAN else -1) / (1 + odds) * grad).to(x.dtype)


@_replaces(aten.multi_margin_loss.default)
def _multi_margin(
    x: Any, target: Any, p: float = 1, margin: float = 1, weight: Any = None, reduction: int = _MEAN
) -> Any:
    """A margin that is NaN counts as met."""
    rows, labels = torch.atleast_2d(x), target.reshape(-1, 1)
    short = margin - rows.gather(1, labels) + rows
    short = torch.where((short > 0) & (torch.arange(rows.shape[1], device=x.device) != labels), short, 0) ** p
    loss = (short if weight is None else short * weight.reshape(-1)[labels]).mean(1)
    return _reduced(loss.reshape(target.shape), reduction)


@_replaces(aten.multilabel_margin_loss_forward.default)
def _multilabel_margin(x: Any, target: Any, reduction: int) -> Any:
    """PyTorch's rule counts the labels after the first -1 as class 0."""
    rows, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    _require((labels >= -1) & (labels < rows.shape[1]), "a target is out of range")
    counts = (labels < 0).cumsum(1) == 0
    classes = torch.arange(rows.shape[1], device=x.device)
    is_target = (counts[..., None] & (labels[..., None] == classes)).any(1)
    short = 1 - rows.gather(1, labels.clamp(min=0))[..., None] + rows[:, None]
    loss = torch.where((short > 0) & counts[..., None] & ~is_target[:, None], short, 0).sum(1).mean(1)
    return _reduced(loss.reshape(x.shape[:-1]), reduction), is_target.to(x.dtype).reshape(target.shape)
