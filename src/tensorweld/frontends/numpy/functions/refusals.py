"""Why a function cannot be compiled, and what to write instead."""

from typing import Any, Final

from tensorweld.errors import UnsupportedError
from tensorweld.frontends.numpy.context import CURRENT

_MASK: Final = "keep the shape, and choose with a mask: `np.where(mask, x, 0)` or `x.sum(where=mask)`"
_OUTSIDE: Final = "call it outside the compiled function"

# The shapes of these results depend on the values in an array.
DATA_DEPENDENT: Final = {
    **dict.fromkeys(("argwhere", "extract", "compress"), _MASK),
    **dict.fromkeys(
        ("unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"),
        f"use `np.sort` or `np.bincount(x, minlength=n)`, or {_OUTSIDE}",
    ),
    **dict.fromkeys(
        ("intersect1d", "union1d", "setdiff1d", "setxor1d"), f"use `np.isin` for a mask, or {_OUTSIDE}"
    ),
    **dict.fromkeys(("trim_zeros", "roots", "real_if_close"), _OUTSIDE),
}

_INSTEAD: Final = {
    "eig": f"for a symmetric matrix use `np.linalg.eigh`; otherwise {_OUTSIDE}",
    "eigvals": f"for a symmetric matrix use `np.linalg.eigvalsh`; otherwise {_OUTSIDE}",
    "polyfit": "use `np.linalg.lstsq(np.vander(x, degree + 1), y)`",
    "piecewise": "use `np.select` or `np.where`",
}


def refusal(function: Any) -> UnsupportedError:
    """The error for a function, or `(ufunc, method)`, that `lookup` does not know."""
    parts = function if isinstance(function, tuple) else (function,)
    name = ".".join(str(getattr(part, "__name__", part)) for part in parts)
    module = getattr(parts[0], "__module__", None)
    title = f"{module}.{name}" if module else name
    trace = CURRENT.get()
    where = trace.builder.where if trace else None
    if name in DATA_DEPENDENT:
        problem = f"what {title} gives has a shape that depends on the data, so it cannot be compiled"
        return UnsupportedError(problem, where=where, fix=DATA_DEPENDENT[name])
    fix = _INSTEAD.get(name, f"write it with the functions in docs/numpy-functions.md, or {_OUTSIDE}")
    return UnsupportedError(f"{title} cannot be compiled", where=where, fix=fix)
