"""The losses of classifiers, over scores [batch, classes, *places] and labels [batch, *places]."""

from typing import Final

from tensorweld.frontends.onnx.layers.operands import images, shaped, wide
from tensorweld.frontends.onnx.site import Site, Table
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.indexing import in_range, take, take_along
from tensorweld.library.layers import log_softmax
from tensorweld.library.tensor import Tensor

_REDUCTIONS: Final = {name: name for name in ("none", "sum", "mean")}


def _negative_likelihood(site: Site, logs: Tensor) -> Tensor:
    batch, classes, *places = logs.shape
    labels = shaped(site.input(1), (batch, *places), "the labels").astype(DType.I64)
    ignored = site.full(False, DType.BOOL, labels.shape)
    if site.has("ignore_index"):
        ignored = labels == site.integer("ignore_index")
    site.require(ignored | in_range(labels, classes), f"a label is not one of the {classes} classes")
    losses = -take_along(logs, labels.reshape((batch, 1, *places)), 1).reshape(labels.shape)
    weights = site.optional(2)
    if weights is None:
        weights = losses.like(1)
    else:
        weights = take(wide(shaped(weights, (classes,), "the weights")), labels, 0)
    losses, reduction = t.where(ignored, 0, losses * weights), site.choice("reduction", "mean", _REDUCTIONS)
    if reduction != "none":
        losses = losses.sum(tuple(range(labels.rank)))
    if reduction == "mean":
        losses /= t.where(ignored, 0, weights).sum(tuple(range(labels.rank)))
    return losses.astype(site.input(0).dtype)


def _cross_entropy(site: Site) -> list[Tensor]:
    logs = log_softmax(wide(images(site, 2)), (1,))
    return [_negative_likelihood(site, logs), logs.astype(site.input(0).dtype)]


OPS: Final[Table] = {
    "NegativeLogLikelihoodLoss": lambda site: _negative_likelihood(site, wide(images(site, 2))),
    "SoftmaxCrossEntropyLoss": _cross_entropy,
}
