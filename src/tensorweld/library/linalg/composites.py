"""Makes an `ops.Composite` of each step of a factorisation that a back end may want to do in its own way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Final

from tensorweld.errors import ShapeError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor


@dataclass(frozen=True, slots=True)
class Composed:
    """`signature` is as "mn -> mn i:k", with a letter for each size after the batch's.

    Unless an operand has it, k is the lesser of m and n. "r:" marks real numbers, and "i:" i32s.
    """

    function: Callable[..., Sequence[Tensor]]
    signature: str
    flags: tuple[str, ...]

    @property
    def name(self) -> str:
        """Saved programs have it, so a function whose meaning changes must get another."""
        return self.function.__name__.strip("_")

    @property
    def arity(self) -> int:
        return self.signature.split().index("->")

    def __call__(self, *operands: Tensor, **flags: bool) -> list[Tensor]:
        values = self.add(
            operands[0].b, [x.value for x in operands], [flags.get(x, False) for x in self.flags]
        )
        return list(map(operands[0].wrap, values))

    def add(self, b: Builder, operands: Sequence[Value], flags: Sequence[int]) -> Sequence[Value]:
        takes, gives = (side.split() for side in self.signature.split("->"))
        pairs = (zip(letters, x.shape[1:], strict=False) for letters, x in zip(takes, operands, strict=False))
        sizes = {letter: int(size) for each in pairs for letter, size in each}
        sizes.setdefault("k", min(sizes.values(), default=0))

        def type(spelt: str) -> TensorType:
            (kind, _, letters), first = spelt.rpartition(":"), operands[0]
            dtype = {"r": first.dtype.real, "i": DType.I32}.get(kind, first.dtype)
            return TensorType(dtype, (*first.shape[:1], *(sizes.get(x, 0) for x in letters)))

        is_usable = all(sizes.values()) and len(flags) == len(self.flags) and operands[0].dtype in _TYPES
        if not is_usable or [x.type for x in operands] != list(map(type, takes)):
            raise ShapeError(f"{self.name} cannot take {[x.type for x in operands]}")
        types, define = tuple(map(type, gives)), partial(_define, self.name)
        return b.node(ops.Composite(self.name, tuple(map(bool, flags)), types, define), operands)


_TYPES: Final = DType.F32, DType.F64, DType.C64, DType.C128
COMPOSED: Final[dict[str, Composed]] = {}


def composite(signature: str, *flags: str) -> Callable[[Callable[..., Sequence[Tensor]]], Composed]:
    def register(function: Callable[..., Sequence[Tensor]]) -> Composed:
        composed = Composed(function, signature, flags)
        return COMPOSED.setdefault(composed.name, composed)

    return register


def _define(name: str, b: Builder, operands: Sequence[Value], flags: Sequence[bool]) -> list[Value]:
    composed = COMPOSED[name]
    results = composed.function(
        *(Tensor(b, x) for x in operands), **dict(zip(composed.flags, flags, strict=True))
    )
    return [x.value for x in results]
