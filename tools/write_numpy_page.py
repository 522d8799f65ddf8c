"""Writes docs/numpy-functions.md from the tables of the NumPy front end. A test checks that it is current."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tensorweld.numpy import dispatch  # noqa: F401 (it imports all that fills HANDLERS)
from tensorweld.numpy.conversion import HANDLERS
from tensorweld.numpy.functions import DATA_DEPENDENT
from tensorweld.numpy.functions.operands import TABLE
from tensorweld.numpy.functions.ufuncs import FORMULAS

ROOT = Path(__file__).parent.parent

PAGE = """\
# NumPy functions

<!-- Written by tools/write_numpy_page.py. Change that, not this. -->

`@tw.jit` compiles these functions. Results have the shapes and types that NumPy 2 gives, and an argument
that cannot be compiled is an error. Aliases, such as `np.abs`, `np.mod` and `np.concat`, work too.
So do `x.__array_namespace__()`, `sliding_window_view`, `as_strided`, `np.polynomial.polynomial.polyval`, most
of `math`, and `cdf`, `sf` and `pdf` of `scipy.stats.norm`.

{sections}

## What cannot be compiled

The shapes of these results depend on the data, so they are errors for a traced array:

{refused}

| Function | Limit |
| --- | --- |
| `nonzero`, `flatnonzero`, `where(mask)` | They give [selections](numpy.md), which cannot be returned |
| `apply_along_axis` | It is unrolled, as a Python loop is |
| `bincount` | Needs a `minlength` that is greater than every value, or the call raises `ValueError` |
| `histogram` | `bins` is a count or the edges, not the name of a rule |
| `repeat`, `tile`, `pad`, `insert`, `delete` | Counts, widths and positions cannot come from the data |
| `pad` | No function as the mode, and no `reflect_type="odd"` |
| `quantile`, `percentile` | Only `linear`, `lower`, `higher`, `nearest` and `midpoint`; no `weights` |
| `ufunc.at` | For `add`, `subtract`, `multiply`, `maximum`, `minimum` and the bitwise ufuncs |
| `linalg.lstsq` | A tall matrix must have independent columns, or the call raises `LinAlgError` |
| `cov` | No `fweights` or `aweights` |
| `linalg.qr`, `linalg.cond` | No `mode="raw"`; the 2-norm only |
| `sort`, `max`, `argmax`, `median` and the like, and `scipy.special` | No complex numbers |

## Where results differ from NumPy's

- Sums and products may combine their terms in another order, and math functions may differ in the last
  bits. [Numerics](numerics.md) has the bounds. There are no floating-point warnings.
- Small whole and half powers, such as `x**3` and `x**-1.5`, are products and roots, within 4 ULP.
- Where NumPy leaves an order open, the result is one of those allowed: every sort is stable, and
  `partition` sorts the whole axis. The signs of eigenvectors and singular vectors may differ.
- Where NumPy's answer depends on the processor or the C library, it may differ: the sign of
  `maximum(0.0, -0.0)`, complex infinities and NaN, and a cast to `uint32` of a float that it cannot hold.

An index out of range raises `IndexError`, and a matrix that is singular or not positive definite raises
`LinAlgError`, when the compiled function is called.
"""


def listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(set(names))), 110)


def under(prefix: str) -> list[str]:
    return [name.removeprefix(prefix) for name in TABLE if name.startswith(prefix)]


def with_method(method: str) -> list[str]:
    ufuncs = (name.removesuffix(f".{method}") for name in TABLE if name.endswith(f".{method}"))
    return [name for name in ufuncs if name in FORMULAS]


def sections() -> dict[str, Iterable[str]]:
    handled = [name for name in dir(np) if any(vars(np).get(name) is each for each in HANDLERS)]
    handled = [name for name in handled if name not in TABLE]
    return {
        "Ufuncs, with `outer` for those of two operands": FORMULAS,
        "Ufuncs with `reduce` and `accumulate`": with_method("reduce"),
        "Making, viewing, indexing and writing arrays": handled,
        "Other functions": [name for name in TABLE if "." not in name and name not in FORMULAS],
        "`np.linalg`": under("linalg."),
        "`np.fft`": under("fft."),
        "`scipy.special`": under("scipy.special."),
    }


def page() -> str:
    body = "\n\n".join(f"## {title}\n\n{listed(names)}" for title, names in sections().items())
    return PAGE.format(sections=body, refused=listed(DATA_DEPENDENT))


if __name__ == "__main__":
    (ROOT / "docs" / "numpy-functions.md").write_text(page())
