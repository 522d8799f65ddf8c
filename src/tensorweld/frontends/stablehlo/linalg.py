"""Handlers of linear algebra: two ops, jaxlib's LAPACK calls and XLA's own custom calls.

The calls' layouts are ignored. They say how a library wants its buffers, not what the tensors hold.
"""

from collections.abc import Mapping
from typing import TypeVar

from tensorweld.errors import ShapeError
from tensorweld.frontends.stablehlo.site import Handlers, Site
from tensorweld.ir.graph import Value
from tensorweld.library import linalg
from tensorweld.library.linalg import Transpose
from tensorweld.library.tensor import Tensor

T = TypeVar("T")


def _cholesky(site: Site) -> Value:
    return linalg.cholesky(site.b, site.operand, lower=site.flag("lower", False))[0]


def _triangular_solve(site: Site) -> Value:
    return linalg.triangular_solve(
        site.b,
        *site.take(2),
        left_side=site.flag("left_side"),
        lower=site.flag("lower"),
        unit_diagonal=site.flag("unit_diagonal"),
        transpose=Transpose(site.choice("transpose_a", [member.value for member in Transpose])),
    )


def _option(site: Site, name: str, meanings: Mapping[str, T]) -> T:
    """What one of LAPACK's one-letter options means. It is written as the letter's code."""
    config = site.fields(
        "mhlo.backend_config" if "mhlo.backend_config" in site.attributes else "backend_config"
    )
    code = config.integer(name)
    for letter, meaning in meanings.items():
        if ord(letter) == code:
            return meaning
    choices = ", ".join(f"{ord(letter)} ({letter})" for letter in meanings)
    raise ShapeError(f"the option {name} must be one of {choices}, not {code}")


def _is_lower(site: Site) -> bool:
    return _option(site, "uplo", {"L": True, "U": False})


def _potrf(site: Site) -> tuple[Value, ...]:
    return linalg.cholesky(site.b, site.operand, lower=_is_lower(site))


def _trsm(site: Site) -> Value:
    transposes = {"N": Transpose.NONE, "T": Transpose.TRANSPOSE, "C": Transpose.ADJOINT}
    return linalg.triangular_solve(
        site.b,
        *site.take(2),
        left_side=_option(site, "side", {"L": True, "R": False}),
        lower=_is_lower(site),
        unit_diagonal=_option(site, "diag", {"U": True, "N": False}),
        transpose=_option(site, "trans_x", transposes),
    )


def _getrf(site: Site) -> tuple[Value, ...]:
    lu = linalg.lu(site.b, site.operand)
    return lu.factors, (Tensor(site.b, lu.pivots) + 1).value, lu.info  # Fortran counts from 1.


def _lu_decomposition(site: Site) -> tuple[Value, ...]:
    lu = linalg.lu(site.b, site.operand)
    return lu.factors, lu.pivots, lu.permutation


def _qr(site: Site) -> tuple[Value, ...]:
    return linalg.qr(site.b, site.operand)


def _householder_product(site: Site) -> Value:
    return linalg.householder_product(site.b, *site.take(2))


def _syevd(site: Site) -> tuple[Value, ...]:
    return linalg.eigh(site.b, site.operand, lower=_is_lower(site))


def _eigh(site: Site) -> tuple[Value, ...]:
    """The configuration is "lower,sort,iterations,tolerance". We always iterate to full precision."""
    config = site.text("backend_config")
    flags = config.split(",")[:2]
    if len(flags) != 2 or not set(flags) <= {"0", "1"}:
        raise ShapeError(f'the configuration of @Eigh must be like "1,1,100,1e-6", not "{config}"')
    return linalg.eigh(site.b, site.operand, lower=flags[0] == "1", sort=flags[1] == "1")[:2]


def _gesdd(site: Site) -> tuple[Value, ...]:
    """The first result is the operand's buffer, which LAPACK leaves with no particular contents."""
    a = site.operand
    full_matrices = _option(site, "mode", {"A": True, "S": False, "N": None})
    if full_matrices is not None:
        u, s, vh, info = linalg.svd(site.b, a, full_matrices=full_matrices)
        return a, s, u, vh, info
    s, info = linalg.singular_values(site.b, a)
    u, vh = (site.b.full(0, a.dtype, site.result_type(index).shape) for index in (2, 3))
    return a, s, u, vh, info


def _gtsv(site: Site) -> tuple[Value, ...]:
    """LAPACK leaves the factor U in the buffers of the three diagonals."""
    diagonal, above, far_above, x, info = linalg.tridiagonal_solve(site.b, *site.take(4))
    below = Tensor(site.b, far_above).pad(-1, 1, -1).value
    return below, diagonal, above, x, info


def _lapack(routines: Handlers, letters: str = "sdcz") -> Handlers:
    """Names each routine as jaxlib does, for each of LAPACK's letters for an element type."""
    return {f"lapack_{letter}{name}_ffi": entry for name, entry in routines.items() for letter in letters}


_FOR_EVERY_TYPE: Handlers = {
    "geqrf": _qr,
    "gesdd": _gesdd,
    "gesvd": _gesdd,
    "getrf": _getrf,
    "gtsv": _gtsv,
    "potrf": _potrf,
    "trsm": _trsm,
}

OPS: Handlers = {"stablehlo.cholesky": _cholesky, "stablehlo.triangular_solve": _triangular_solve}

CUSTOM_CALLS: Handlers = {
    **_lapack(_FOR_EVERY_TYPE),
    **_lapack({"orgqr": _householder_product, "syevd": _syevd}, "sd"),
    **_lapack({"ungqr": _householder_product, "heevd": _syevd}, "cz"),
    "Eigh": _eigh,
    "LuDecomposition": _lu_decomposition,
    "ProductOfElementaryHouseholderReflectors": _householder_product,
    "Qr": _qr,
}
