"""PyTorch's element types and symbolic sizes, as ours."""

from collections.abc import Mapping
from typing import Any, Final

import sympy  # type: ignore[import-untyped]
import torch

from tensorweld.errors import UnsupportedError
from tensorweld.ir.types import DType, Shape, TensorType
from tensorweld.library.tensor import Tensor

DTYPES: Final[Mapping[Any, DType]] = {
    torch.bool: DType.BOOL,
    torch.uint8: DType.U8,
    torch.int8: DType.I8,
    torch.int16: DType.I16,
    torch.int32: DType.I32,
    torch.int64: DType.I64,
    torch.bfloat16: DType.BF16,
    torch.float16: DType.F16,
    torch.float32: DType.F32,
    torch.float64: DType.F64,
}
TORCH_DTYPES: Final[Mapping[DType, Any]] = {ours: theirs for theirs, ours in DTYPES.items()}
SYMBOLIC: Final = (torch.SymInt, torch.SymFloat, torch.SymBool)


def promoted(x: Tensor | float, y: Tensor | float) -> DType:
    """By PyTorch's rules, in which scalars yield to tensors of their own kind."""

    def stand_in(each: Tensor | float) -> Any:
        if not isinstance(each, Tensor):
            return each
        return torch.empty((0,) * min(each.rank, 1), dtype=TORCH_DTYPES[each.dtype], device="cpu")

    return DTYPES[torch.result_type(stand_in(x), stand_in(y))]


class Sizes:
    """What a graph's symbols stand for in one call."""

    def __init__(self, known: Mapping[Any, float], backend: str = "cpu") -> None:
        self._devices = ("cpu", "cuda") if backend == "cuda" else ("cpu",)
        self._numbers = {symbol: sympy.sympify(number) for symbol, number in known.items()}
        self._known = dict(known)

    def number(self, x: Any) -> Any:
        """Raises UnsupportedError if it is not known until the graph runs."""
        if not isinstance(x, SYMBOLIC):
            return x
        formula = x.node.expr
        if formula not in self._known:
            self._known[formula] = formula.xreplace(self._numbers)
        if getattr(self._known[formula], "free_symbols", None):
            raise UnsupportedError("a size or a number in it depends on the data")
        return x.node.pytype(self._known[formula])

    def shape(self, sizes: Any) -> Shape:
        return tuple(map(self.number, sizes))

    def type(self, example: Any) -> TensorType:
        """That of a fake tensor. Raises UnsupportedError if compiled code cannot hold it."""
        if not isinstance(example, torch.Tensor):
            raise UnsupportedError("it takes or gives something other than tensors")
        if (device := example.device.type) not in self._devices:
            hint = ', which needs options={"backend": "cuda"}' if device == "cuda" else ""
            raise UnsupportedError(f"it has a tensor on the device {device}{hint}")
        if example.dtype not in DTYPES:
            raise UnsupportedError(f"it has a tensor of {example.dtype}")
        if example.layout != torch.strided or example.is_nested or example.is_neg():
            raise UnsupportedError("it has a tensor that is not a plain strided one")
        return TensorType(DTYPES[example.dtype], self.shape(example.shape))
