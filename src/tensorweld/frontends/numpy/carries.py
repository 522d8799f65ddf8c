"""The values that go round a loop or come out of a branch."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorweld.errors import ShapeError
from tensorweld.frontends.numpy import trees
from tensorweld.frontends.numpy.array import Traced, scalar
from tensorweld.frontends.numpy.context import element_type
from tensorweld.frontends.numpy.conversion import as_array, tensor
from tensorweld.frontends.numpy.errors import users_line
from tensorweld.frontends.numpy.layout import Layout
from tensorweld.frontends.numpy.operators import Operators
from tensorweld.frontends.numpy.selection import Selection
from tensorweld.frontends.numpy.trace import Buffer, active
from tensorweld.ir.types import TensorType
from tensorweld.library.tensor import Tensor


def is_number(x: Any) -> bool:
    return isinstance(x, Operators | np.ndarray | np.number | np.bool_) or type(x) in (
        bool,
        int,
        float,
        complex,
    )


def flatten(x: Any) -> tuple[trees.Tree, list[Any]]:
    flattener = trees.Flattener(is_number, shares=False)
    return flattener.flatten(x), flattener.leaves


def leaves_like(tree: trees.Tree, x: Any, problem: str) -> list[Any]:
    """In the order of `tree`, whatever that of the keys of a dict."""
    if isinstance(tree, trees.Leaf) and is_number(x):
        return [x]
    if isinstance(tree, trees.Static) and not is_number(x) and tree.value == x:
        return []
    items = trees.items(x)
    if (
        isinstance(tree, trees.Branch)
        and trees.original(tree.kind) is trees.original(trees.kind_of(x))
        and set(tree.keys) == set(items)
    ):
        pairs = zip(tree.keys, tree.children, strict=True)
        return [leaf for key, child in pairs for leaf in leaves_like(child, items[key], problem)]
    raise ShapeError(problem, where=users_line(), fix="nest the same tuples, lists and dicts in both")


def traced(x: Any) -> Traced:
    if isinstance(x, Selection):
        return traced(x.compacted("a loop or branch"))
    if isinstance(x, Traced | np.ndarray):
        return x if isinstance(x, Traced) else as_array(x)
    return scalar(tensor(x), is_weak=type(x) in (bool, int, float, complex))


@dataclass(frozen=True, slots=True)
class Form:
    """All that the traced code can tell about a value, but its elements."""

    type: TensorType
    is_scalar: bool
    is_weak: bool
    is_dense: bool

    @staticmethod
    def of(x: Traced) -> "Form":
        is_dense = x.buffer.is_ordered and x.layout.strides == Layout.dense(x.shape).strides
        return Form(TensorType(element_type(x.dtype), x.shape), x.is_scalar, x.is_weak, is_dense)

    def holding(self, x: Tensor) -> Traced:
        return scalar(x, self.is_weak) if self.is_scalar else Traced(Buffer(x, active().scope, self.is_dense))

    def joined(self, other: "Form", problem: str) -> "Form":
        """A form that serves for both. Only a Python number changes its type."""
        samples = [each._sample() for each in (self, other)]
        type = replace(self.type, dtype=element_type(np.result_type(*samples)))
        if any(
            each.type.shape != type.shape or not (each.is_weak or each.type == type) for each in (self, other)
        ):
            fix = "give both one shape and dtype, as with `.astype(...)`"
            raise ShapeError(f"{problem}: {self.type} and {other.type}", where=users_line(), fix=fix)
        both = (
            self.is_scalar and other.is_scalar,
            self.is_weak and other.is_weak,
            self.is_dense and other.is_dense,
        )
        return Form(type, *both)

    def _sample(self) -> Any:
        zero = np.zeros((), self.type.dtype.numpy)
        return zero.item() if self.is_weak else zero
