"""Between the traced code's objects, the tensors that functions compute on, and NumPy's own arrays."""

from collections.abc import Callable
from typing import Any, Final, TypeAlias, TypeVar

import numpy as np

from tensorweld.errors import BadValueError
from tensorweld.ir.sizes import same
from tensorweld.ir.types import Shape
from tensorweld.library.arrays import broadcast_to
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.array import Traced, adopted, fresh
from tensorweld.numpy.context import as_tensor
from tensorweld.numpy.errors import refuse
from tensorweld.numpy.trees import mapped, within

Arguments: TypeAlias = tuple[Any, ...]
Named: TypeAlias = dict[str, Any]
F = TypeVar("F", bound=Callable[..., Any])

# What is traced here and not by `functions`: all that makes, shares or changes memory.
HANDLERS: Final[dict[Any, Callable[..., Any]]] = {}
WRITERS: Final[set[Any]] = set()  # Those that write to their first argument.


def handles(*functions: Any, writes: bool = False) -> Callable[[F], F]:
    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(functions, handler))
        WRITERS.update(functions if writes else ())
        return handler

    return register


def is_symbolic(x: Any) -> bool:
    return any(isinstance(each, Traced) and not each.is_concrete for each in within(x))


def operands(x: Any) -> Any:
    """With a tensor or a concrete array for each traced array."""
    return mapped(lambda a: (a.concrete() if a.is_constant else a.read()) if isinstance(a, Traced) else a, x)


def known(x: Any, purpose: str, fix: str = "pass it as a Python int, or compute it from shapes") -> Any:
    return mapped(lambda each: each.known(purpose, fix) if isinstance(each, Traced) else each, x)


def tensor(x: Any, dtype: Any = None) -> Tensor:
    return as_tensor(operands(x), dtype)


def as_array(x: Any) -> Traced:
    """What `np.asarray` does."""
    if isinstance(x, Traced) and not x.is_scalar:
        return x
    if is_symbolic(x):
        return fresh(tensor(x))
    made = adopted(np.asarray(known(x, "")), is_outside=isinstance(x, np.ndarray))
    if not isinstance(made, Traced):
        raise refuse(f"arrays of {made.dtype} cannot be compiled")
    return made


def unchecked(x: Any) -> Any:
    """A Python float or complex as NumPy's own, which is cast to any type with no complaint."""
    if isinstance(x, Traced):
        return fresh(tensor(x)) if x.is_weak and x.dtype.kind in "fc" else x
    return np.asarray(x) if type(x) in (float, complex) else x


def broadcasts(shape: Shape, whole: Shape) -> bool:
    """Along the last axes, which both have."""
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return all(same(size, 1) or size in (wanted, 1) for size, wanted in pairs)


def fitted(value: Any, dtype: Any, shape: Shape) -> Tensor:
    """A value cast and broadcast as it is when it is assigned."""
    x = tensor(value, dtype)
    extra = max(0, x.rank - len(shape))
    if any(size != 1 for size in x.shape[:extra]) or not broadcasts(x.shape, shape):
        raise BadValueError(f"could not broadcast input array from shape {x.shape} into shape {shape}")
    return broadcast_to(x.reshape(x.shape[extra:]), shape)
