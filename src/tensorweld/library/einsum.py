"""Einstein summation, as dots of two operands at a time."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.sizes import estimate, same
from tensorweld.ir.types import DType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_size, dot, gather
from tensorweld.library.tensor import Tensor

Label: TypeAlias = str | int  # A letter, or an axis of the ellipsis counted back from its end.


class _Factor(NamedTuple):
    x: Tensor
    labels: tuple[Label, ...]


def einsum(equation: str, operands: Sequence[Tensor]) -> Tensor:
    """The operands have one element type. An axis of size 1 is broadcast."""
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(operands):
        raise ShapeError(f"{equation!r} is for {len(terms)} operands, but there are {len(operands)}")
    factors = [_Factor(x, _labels(term, x.rank)) for term, x in zip(terms, operands, strict=True)]
    sizes = _sizes(factors)
    output = _output(right if arrow else None, factors)
    factors = [_diagonal(_squeezed(factor, sizes), sizes) for factor in factors]
    factors = [_summed(factor, _needed(factors, output, at)) for at, factor in enumerate(factors)]
    while len(factors) > 1:
        pair = _smallest_product(factors, output, sizes)
        product = _product(factors[pair[0]], factors[pair[1]], _needed(factors, output, *pair))
        factors = [factor for at, factor in enumerate(factors) if at not in pair] + [product]
    x, labels = factors[0]
    return x.transpose(tuple(map(labels.index, output)))


def _labels(term: str, rank: int) -> tuple[Label, ...]:
    before, dots, after = term.partition("...")
    letters = before + after
    if letters and not (letters.isascii() and letters.isalpha()):
        raise ShapeError(f"the subscripts {term!r} must be letters, with at most one ellipsis")
    if len(letters) > rank or (len(letters) < rank and not dots):
        raise ShapeError(f"the subscripts {term!r} do not fit a rank of {rank}")
    return (*before, *range(len(letters) - rank, 0), *after)


def _sizes(factors: Sequence[_Factor]) -> dict[Label, int]:
    sizes: dict[Label, int] = {}
    for x, labels in factors:
        own: dict[Label, int] = {}
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.get(label, 1)
            if own.setdefault(label, size) != size or (common := broadcast_size(known, size)) is None:
                name = repr(label) if isinstance(label, str) else "the ellipsis"
                raise ShapeError(f"{name} stands for an axis of {known} and for one of {size}")
            sizes[label] = common
    return sizes


def _output(term: str | None, factors: Sequence[_Factor]) -> tuple[Label, ...]:
    counts = Counter(label for factor in factors for label in factor.labels)
    spread = sum(isinstance(label, int) for label in counts)
    if term is None:
        term = "..." + "".join(sorted(x for x, count in counts.items() if isinstance(x, str) and count == 1))
    labels = _labels(term, len(term.replace("...", "")) + spread)
    if len(set(labels)) < len(labels) or not counts.keys() >= set(labels):
        raise ShapeError(f"the result's subscripts {term!r} must each appear once, and in an operand")
    return labels


def _squeezed(factor: _Factor, sizes: Mapping[Label, int]) -> _Factor:
    pairs = zip(factor.labels, factor.x.shape, strict=True)
    labels = tuple(x for x, size in pairs if same(size, sizes[x]) or not (same(size, 1) or size != sizes[x]))
    return _Factor(factor.x.reshape(tuple(sizes[label] for label in labels)), labels)


def _diagonal(factor: _Factor, sizes: Mapping[Label, int]) -> _Factor:
    x, labels = factor
    for label in [label for label, count in Counter(labels).items() if count > 1]:
        axes = tuple(axis for axis, each in enumerate(labels) if each == label)
        x = gather(x, [t.iota(x.b, DType.I64, (sizes[label],))] * len(axes), axes)
        labels = (label, *(each for each in labels if each != label))
    return _Factor(x, labels)


def _needed(factors: Sequence[_Factor], output: Sequence[Label], *without: int) -> set[Label]:
    return {*output, *(x for at, factor in enumerate(factors) if at not in without for x in factor.labels)}


def _summed(factor: _Factor, needed: set[Label]) -> _Factor:
    axes = tuple(axis for axis, label in enumerate(factor.labels) if label not in needed)
    return _Factor(factor.x.sum(axes), tuple(x for x in factor.labels if x in needed)) if axes else factor


def _smallest_product(
    factors: Sequence[_Factor], output: Sequence[Label], sizes: Mapping[Label, int]
) -> tuple[int, int]:
    def size(pair: tuple[int, int]) -> int:
        labels = {*factors[pair[0]].labels, *factors[pair[1]].labels} & _needed(factors, output, *pair)
        return estimate(math.prod(sizes[label] for label in labels))

    return min(itertools.combinations(range(len(factors)), 2), key=size)


def _product(left: _Factor, right: _Factor, needed: set[Label]) -> _Factor:
    shared = [label for label in left.labels if label in right.labels]
    batch, summed = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    axes = (tuple(map(side.labels.index, group)) for group in (summed, batch) for side in (left, right))
    free = (label for label in left.labels + right.labels if label not in shared)
    return _Factor(dot(left.x, right.x, ops.Dot(*axes)), (*batch, *free))
