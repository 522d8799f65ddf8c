"""What a plug-in is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

# It is given a read-only, row-major NumPy array for each input, and gives a tuple or list of the outputs.
# Calls never overlap, and the outputs are copied before the next, so it may use the same memory again.
Function: TypeAlias = Callable[..., Sequence[ArrayLike]]


@dataclass(frozen=True, slots=True)
class Type:
    """That of a tensor. The element types that NumPy lacks are those of ml_dtypes."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Module:
    """An optimised program, with every shape known.

    Attributes:
        text: StableHLO, whose one function, @main, takes the inputs and then the weights.
        inputs: The types of a call's arguments.
        outputs: The types of the results of @main.
        weights: The large constants, read-only and row-major. They are the same in every call, and are not
            passed again: put them on the device once.
    """

    text: str = field(repr=False)
    inputs: tuple[Type, ...]
    outputs: tuple[Type, ...]
    weights: tuple[NDArray[Any], ...] = field(repr=False)
