"""Writes docs/numpy-functions.md from the tables of the NumPy front end. A test checks that it is current."""

import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tensorweld.numpy import dispatch  # noqa: F401 (it imports all that fills HANDLERS)
from tensorweld.numpy.conversion import HANDLERS
from tensorweld.numpy.functions.operands import TABLE
from tensorweld.numpy.functions.ufuncs import FORMULAS

ROOT = Path(__file__).parent.parent

PAGE = """\
# NumPy functions

<!-- Written by tools/write_numpy_page.py. Change that, not this. -->

[`@tw.jit`](numpy.md) compiles the functions on this page. Their results have the shapes and types that
NumPy 2 gives. Any other function, and any option that cannot be compiled, is
[called back](numpy.md#scipy-and-functions-that-are-called-back).

Aliases such as `np.abs`, `np.mod` and `np.concat` work too. So do `x.__array_namespace__()`,
`sliding_window_view`, `as_strided`, `np.polynomial.polynomial.polyval`, most of the `math` module, and the
`cdf`, `sf` and `pdf` of `scipy.stats.norm`.

{sections}

## Limits

Beyond these limits a function is called back, unless the table says otherwise.

| Function | Limit |
| --- | --- |
| `unique`, `nonzero` and the like | Their [sizes come from the data]({selections}), so they need the CPU. |
| `apply_along_axis` | It is unrolled, as a Python loop is. |
| `bincount` | A `minlength` must be greater than every value, or the call raises `ValueError`. |
| `histogram` | `bins` must be a count or the edges, and not the name of a rule. |
| `tile`, `pad`, `insert` | Counts, widths and positions cannot come from the data. |
| `repeat`, `bincount` | In a compiled loop or branch, the result's size cannot come from the data. |
| `intersect1d`, `trim_zeros` | The first does not take `return_indices`, and the second takes only vectors. |
| `pad` | The mode cannot be a function, and `reflect_type` cannot be `"odd"`. |
| `quantile`, `percentile` | The method must be `linear`, `lower`, `higher`, `nearest` or `midpoint`. |
| `quantile`, `percentile`, `cov` | They do not take `weights`, `fweights` or `aweights`. |
| `ufunc.at` | It works only for `add`, `subtract`, `multiply`, `maximum`, `minimum` and the bitwise ufuncs. |
| `linalg.lstsq` | A tall matrix must have independent columns, or the call raises `LinAlgError`. |
| `linalg.qr` | It does not take `mode="raw"`. |
| `polyfit` | It does not take `full` or `cov`, and gives no `RankWarning`. |
| `eig`, `eigvals`, `schur`, `hessenberg`, pivoted `qr` | They take up to 512 rows and columns. |
| `eig`, `np.linalg.eigvals` | They take only complex matrices. For real ones, the data decides the type. |
| `scipy.linalg` | It takes single matrices. `solve` assumes a general or a positive definite one. |
| `scipy.signal.lfilter` | It takes a real, recursive filter of up to 24 coefficients, and no `zi`. |
| `linalg.cond` | It supports only the 2-norm. |
| `sort`, `unique`, `max`, `median` and the like, and `scipy.special` | They do not take complex numbers. |

## Where results differ from NumPy's

- Sums and products may combine their terms in another order, and math functions may differ in the last
  bits. [Numerics](numerics.md) has the bounds. There are no floating-point warnings.
- The error of `j0` and `j1` is under 1e-15, but is not relative to the result near their zeros.
- Small whole and half powers, such as `x**3` and `x**-1.5`, are computed with products and square
  roots, and are within 4 ULP.
- Where NumPy leaves an order open, the result is one of those allowed: every sort is stable, and
  `partition` sorts the whole axis. The signs of eigenvectors, Schur vectors and singular vectors may differ,
  and so may the order of a general matrix's eigenvalues.
- Where NumPy's own answer depends on the processor or the C library, tensorweld's may differ from it. Those
  cases are the sign of `maximum(0.0, -0.0)`, complex infinities and NaNs, and casting to `uint32` a float
  that does not fit in it.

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
        "`scipy.linalg`": under("scipy.linalg."),
        "`scipy.fft`": under("scipy.fft."),
        "`scipy.signal`": under("scipy.signal."),
        "`scipy.special`": under("scipy.special."),
    }


def page() -> str:
    body = "\n\n".join(f"## {title}\n\n{listed(names)}" for title, names in sections().items())
    return PAGE.format(sections=body, selections="numpy.md#sizes-that-depend-on-the-data")


if __name__ == "__main__":
    (ROOT / "docs" / "numpy-functions.md").write_text(page())
