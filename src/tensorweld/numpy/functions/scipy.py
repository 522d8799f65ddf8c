"""`scipy.linalg`, `scipy.fft` and `scipy.signal.lfilter`, for their usual operands and options.

Anything else is unsupported here, and so is called back. That leaves SciPy to convert unusual types, and to
word its own complaints about arguments.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Final

import numpy as np

from tensorweld.errors import UnsupportedError
from tensorweld.ir.ops import Fault, Fn
from tensorweld.ir.types import DType
from tensorweld.library import arrays
from tensorweld.library import linalg as library
from tensorweld.library import tensor as t
from tensorweld.library.linalg.schur_form import complex_type
from tensorweld.library.linalg.solves import Transpose
from tensorweld.library.loops import counter, loop, loop_while, read, write
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.context import as_tensor, current
from tensorweld.numpy.functions import linalg, operands, signals  # noqa: F401 (signals adds to TABLE)
from tensorweld.numpy.functions.operands import TABLE, F, only, positions
from tensorweld.numpy.functions.selection import diagonal, triu

_LAPACK: Final = (DType.F32, DType.F64, DType.C64, DType.C128)
_LONGEST_FILTER: Final = 24  # Its state should fit in registers.
_TRANSPOSES: Final = dict(zip((0, 1, 2, "N", "T", "C"), [*Transpose] * 2, strict=True))


def _usual(is_usual: object) -> None:
    if not is_usual:
        raise UnsupportedError("these arguments cannot be compiled")


def _maps(name: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        @functools.wraps(function)
        def mapped(*arguments: Any, **named: Any) -> Any:
            try:
                return function(*arguments, **named)
            except (ValueError, IndexError) as error:
                raise UnsupportedError(str(error)) from error

        TABLE[f"scipy.{name}"] = mapped
        return function

    return register


def _flag(x: Any) -> bool:
    only("an option", x, False, True)
    return bool(x)


def _checked(x: Any, check_finite: Any) -> Tensor:
    """In the type that LAPACK would be given."""
    made = as_tensor(x)
    _usual(made.dtype in (*_LAPACK, DType.I32, DType.I64) and 0 not in made.shape)
    made = operands.inexact(made)
    for part in (t.real(made), t.imag(made)) if made.dtype.is_complex else (made,):
        if _flag(check_finite):
            operands.require(t.is_finite(part), "array must not contain infs or NaNs")
    return made


def _matrix(a: Any, check_finite: Any, square: bool = True) -> Tensor:
    x = _checked(a, check_finite)
    _usual(x.rank == 2 and (not square or x.shape[0] == x.shape[1]))
    return x


def _system(a: Any, b: Any, check_finite: Any) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """Two matrices in double precision, and what gives a solution its shape and type."""
    _usual(as_tensor(a).dtype.is_integer <= (as_tensor(b).dtype not in (DType.F32, DType.C64)))
    _usual(as_tensor(b).dtype.is_integer <= (as_tensor(a).dtype not in (DType.F32, DType.C64)))
    given, known = operands.arrays(_matrix(a, check_finite), _checked(b, check_finite))
    _usual(known.rank in (1, 2) and known.shape[0] == given.shape[0])
    x, dtype = linalg.matrices(given)
    rhs = known.astype(x.dtype).reshape((*known.shape, 1)[:2])
    return x, rhs, lambda solution: solution.reshape(known.shape).astype(dtype)


def _substituted(a: Tensor, rhs: Tensor, **options: Any) -> Tensor:
    return a.wrap(library.triangular_solve(a.b, a.value, rhs.value, **options))


def _by_cholesky(factor: Tensor, rhs: Tensor, lower: bool) -> Tensor:
    for transpose in (Transpose.NONE, Transpose.ADJOINT)[:: 1 if lower else -1]:
        rhs = _substituted(factor, rhs, lower=lower, transpose=transpose)
    return rhs


def _triangle(x: Tensor, lower: bool) -> Tensor:
    rows, columns = positions(x.shape, 0), positions(x.shape, 1)
    return rows >= columns if lower else rows <= columns


@_maps("linalg.solve")
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Tensor:
    only("assume_a", assume_a, None, "gen", "general", "pos", "positive definite")
    _usual(not _flag(transposed))
    x, rhs, restore = _system(a, b, check_finite)
    if assume_a and assume_a.startswith("pos"):
        _usual(x.shape[0] > 1)  # SciPy just divides by a single element, whatever its sign.
        return restore(_by_cholesky(linalg.cholesky(x, upper=not _flag(lower)), rhs, bool(lower)))
    return restore(linalg.solve(x, rhs))


@_maps("linalg.solve_triangular")
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    only("trans", trans, *_TRANSPOSES)
    x, rhs, restore = _system(a, b, check_finite)
    if not (is_unit := _flag(unit_diagonal)):
        current().require(diagonal(x) != 0, Fault.MATRIX, "the matrix is singular")
    return restore(
        _substituted(x, rhs, lower=_flag(lower), unit_diagonal=is_unit, transpose=_TRANSPOSES[trans])
    )


@_maps("linalg.cholesky")
def cholesky(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    return linalg.cholesky(_matrix(a, check_finite), upper=not _flag(lower))


@_maps("linalg.cho_factor")
def cho_factor(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    """As in LAPACK, the other triangle keeps the matrix's own elements."""
    x = _matrix(a, check_finite)
    return t.where(_triangle(x, _flag(lower)), linalg.cholesky(x, upper=not lower), x), lower


@_maps("linalg.cho_solve")
def cho_solve(c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Tensor:
    factor, lower = c_and_lower
    x, rhs, restore = _system(factor, b, check_finite)
    return restore(_by_cholesky(x, rhs, _flag(lower)))


@_maps("linalg.lu_factor")
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Tensor, Tensor]:
    x, dtype = linalg.matrices(_matrix(a, check_finite, square=False), square=False)
    lu = library.lu(x.b, x.value)
    return x.wrap(lu.factors).astype(dtype), x.wrap(lu.pivots)


@_maps("linalg.lu_solve")
def lu_solve(
    lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Tensor:
    only("trans", trans, 0)
    factors, pivots = lu_and_piv
    x, rhs, restore = _system(factors, _checked(b, check_finite), False)
    swaps = as_tensor(pivots)
    _usual(swaps.dtype.is_integer and swaps.shape == x.shape[:1])

    def swap(i: Tensor, order: Tensor, swaps: Tensor) -> list[Tensor]:
        j = read(swaps, 0, i)
        return [write(write(order, 0, i, read(order, 0, j)), 0, j, read(order, 0, i))]

    (order,) = loop(range(x.shape[0]), swap, [positions(swaps.shape)], [swaps.astype(DType.I32)])
    halfway = _substituted(x, arrays.take(rhs, order, 0), unit_diagonal=True)
    return restore(_substituted(x, halfway, lower=False))


@_maps("linalg.inv")
def inv(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    return linalg.inv(_matrix(a, check_finite))


@_maps("linalg.det")
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    """It is always in double precision, and is a plain product, which is exact for small integers."""
    sign, sizes = linalg.signed_pivots(linalg.matrices(_matrix(a, check_finite))[0])
    return operands.scaled(sign, sizes.reduce(Fn.MULTIPLY, (0,)))


@_maps("linalg.qr")
def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Tensor, ...]:
    only("mode", mode, "full", "economic")
    _usual(lwork is None)
    x, kind = _matrix(a, check_finite, False), "complete" if mode == "full" else "reduced"
    if not _flag(pivoting):
        return tuple(linalg.qr(x, kind))
    unmarked = x.b.full(0, DType.I32, x.shape[1:])
    packed, order, taus = map(x.wrap, library.pivoted_qr(x.b, linalg.check_general(x).value, unmarked))
    return *linalg.unpack_qr(packed, taus, kind, x.dtype), order


@_maps("linalg.hessenberg")
def hessenberg(a: Any, calc_q: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    x = linalg.check_general(_matrix(a, check_finite))
    n = x.shape[0]
    _usual(n > 2)  # SciPy gives back a smaller one itself.
    packed, taus = map(x.wrap, library.hessenberg(x.b, x.value))
    if not _flag(calc_q):
        return triu(packed, -1)
    q = linalg.unpack_qr(packed.slice(0, 1, n).slice(1, 0, n - 1), taus, "complete", x.dtype).Q
    is_corner = positions(x.shape, 0) + positions(x.shape, 1) == 0
    return triu(packed, -1), t.where(is_corner, 1, q.pad(0, 1, 0).pad(1, 1, 0))


@_maps("linalg.schur")
def schur(
    a: Any, output: str = "real", *, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tensor, Tensor]:
    only("output", output, "real", "r", "complex", "c")
    x = linalg.check_general(_matrix(a, check_finite))
    found = library.schur(x.b, x.astype(complex_type(x.dtype) if output.startswith("c") else x.dtype).value)
    linalg.succeeds(found.info, "the Schur form was not found")
    return x.wrap(found.form), x.wrap(found.vectors)


@_maps("linalg.eigvals")
def eigvals(a: Any, *, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    return eig(a, right=False, check_finite=check_finite)  # type: ignore[no-any-return]


@_maps("linalg.eig")
def eig(
    a: Any, *, left: bool = False, right: bool = True, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    """A real matrix's vectors are real or complex, as its eigenvalues are."""
    x, wanted = linalg.check_general(_matrix(a, check_finite)), (_flag(left), _flag(right))
    _usual(_flag(check_finite) and (x.dtype.is_complex or not any(wanted)))
    values, *sides, info = library.eig(x.b, x.value, left=wanted[0], right=wanted[1])
    linalg.succeeds(info, "the eigenvalues did not converge")
    return tuple(map(x.wrap, (values, *itertools.compress(sides, wanted)))) if any(wanted) else x.wrap(values)


@_maps("linalg.eigh")
def eigh(
    a: Any,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
) -> Any:
    values, vectors = linalg.eigh(_matrix(a, check_finite), "L" if _flag(lower) else "U")
    return values if _flag(eigvals_only) else (values, vectors)


@_maps("linalg.eigvalsh")
def eigvalsh(a: Any, *, lower: bool = True, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return eigh(a, lower=lower, eigvals_only=True, check_finite=check_finite)


@_maps("linalg.svd")
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
) -> Any:
    found = linalg.svd(_matrix(a, check_finite, False), _flag(full_matrices), _flag(compute_uv))
    return tuple(found) if compute_uv else found


@_maps("linalg.svdvals")
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    return linalg.svdvals(_matrix(a, check_finite, False))


@_maps("linalg.pinv")
def pinv(a: Any, *, rtol: Any = None, check_finite: bool = True) -> Tensor:
    return linalg.pinv(_matrix(a, check_finite, False), rtol=rtol)


# `scipy.fft` has NumPy's transforms, but never computes in less than single precision.


def _signal(x: Any) -> Tensor:
    made = operands.inexact(x)
    _usual(made.dtype in _LAPACK and 0 not in made.shape)
    return made


def _along_axis(name: str) -> Callable[..., Any]:
    def transform(
        x: Any,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
    ) -> Any:
        _usual(workers is None or (type(workers) is int and workers))
        return TABLE[f"fft.{name}"](_signal(x), n, axis, norm)

    return transform


def _along_axes(name: str, default: Any) -> Callable[..., Any]:
    def transform(
        x: Any,
        s: Any = None,
        axes: Any = default,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
    ) -> Any:
        signal = _signal(x)
        _usual(workers is None or (type(workers) is int and workers))
        _usual(signal.rank and (axes is None or operands.all_axes(axes, signal.rank)))
        _usual(s is None or (len(s) and np.all(operands.integers(s, "s") > 0)))
        return TABLE[f"fft.{name}"](signal, s, axes, norm)

    return transform


for _name in "fft", "ifft", "rfft", "irfft":
    _maps(f"fft.{_name}2")(_along_axes(f"{_name}2", (-2, -1)))
    _maps(f"fft.{_name}n")(_along_axes(f"{_name}n", None))
for _name in "fft", "ifft", "rfft", "irfft", "hfft", "ihfft":
    _maps(f"fft.{_name}")(_along_axis(_name))
for _name in "fftshift", "ifftshift", "fftfreq", "rfftfreq":
    _maps(f"fft.{_name}")(TABLE[f"fft.{_name}"])


@_maps("signal.lfilter")
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: None = None) -> Tensor:
    """A recursive filter, in the transposed direct form II, as SciPy has it."""
    forward, backward, signal = operands.arrays(b, a, x)
    _usual(zi is None and signal.dtype in (DType.F32, DType.F64) and signal.rank and 0 not in signal.shape)
    _usual(forward.rank <= 1 and backward.rank == 1)
    forward = arrays.with_rank(forward, 1)
    taps = int(max(forward.shape[0], backward.shape[0]))
    _usual(forward.shape[0] > 0 and backward.shape[0] > 1 and taps <= _LONGEST_FILTER)
    at, lead = operands.one_axis(axis, signal.rank), backward.at(0, 0)
    operands.require(lead != 0, "the first coefficient of the denominator must not be zero")
    weights = [
        x.pad(0, 0, taps - x.shape[0]).at(0, k) / lead for x in (forward, backward) for k in range(taps)
    ]

    def step(i: Tensor, out: Tensor, *rest: Tensor) -> list[Tensor]:
        delays, (signal, *weights) = rest[: taps - 1], rest[taps - 1 :]
        sample = read(signal, at, i)
        sums = [weight * sample for weight in weights[:taps]]
        y, *sums = [total + delay for total, delay in zip(sums, delays, strict=False)] + sums[-1:]
        following = (total - weight * y for total, weight in zip(sums, weights[taps + 1 :], strict=True))
        return [i + 1, write(out, at, i, y), *following]

    length, silence = signal.shape[at], signal.at(at, 0).like(0)
    state = [counter(signal, 0), signal.like(0), *[silence] * (taps - 1)]
    return loop_while(lambda i, *_: i < length, step, state, [signal, *weights])[1]
