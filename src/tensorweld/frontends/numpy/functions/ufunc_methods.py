"""The methods of ufuncs: reduce, accumulate and outer."""

from functools import partial
from typing import Any

import numpy as np

from tensorweld.frontends.numpy.context import as_tensor
from tensorweld.frontends.numpy.functions import reductions, scans
from tensorweld.frontends.numpy.functions.operands import one_axis
from tensorweld.frontends.numpy.functions.registry import TABLE
from tensorweld.frontends.numpy.functions.ufuncs import FORMULAS
from tensorweld.library.tensor import Tensor


def _reduce(
    name: str,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Tensor:
    return reductions.reduce(name, array, axis, dtype, keepdims, initial, where)


def _accumulate(name: str, array: Any, axis: Any = 0, dtype: Any = None, out: None = None) -> Tensor:
    x = as_tensor(array)
    return scans.accumulate(name, x, one_axis(axis, x.rank), dtype)


def _outer(name: str, A: Any, B: Any, /, dtype: Any = None) -> Any:
    x, y = as_tensor(A), as_tensor(B)
    return TABLE[name](x.reshape(x.shape + (1,) * y.rank), y, dtype=dtype)


TABLE.update({f"{name}.reduce": partial(_reduce, name) for name in reductions.MONOIDS})
TABLE.update({f"{name}.accumulate": partial(_accumulate, name) for name in reductions.MONOIDS})
TABLE.update(
    {f"{name}.outer": partial(_outer, name) for name in FORMULAS if getattr(np, name, np.sin).nin == 2}
)
