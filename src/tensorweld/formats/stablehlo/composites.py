"""Handlers of the ops that the library composes: batch norm, FFTs, random numbers and linear algebra."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeVar

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.stablehlo.context import Fields, Handlers, ImportContext
from tensorweld.ir.graph import Value
from tensorweld.ir.types import Axes, DType, TensorType, other_axes, pick
from tensorweld.library import layers, linalg, random
from tensorweld.library.arrays import csr_product, spread, wide
from tensorweld.library.fft import fft
from tensorweld.library.linalg import Transpose
from tensorweld.library.linalg.composites import COMPOSED, Composed
from tensorweld.library.tensor import Tensor, imag, real, sqrt

T = TypeVar("T")


def _batch(ctx: ImportContext, count: int, wholes: Sequence[int] = (0,)) -> tuple[list[Tensor], int, Axes]:
    """A batch norm's operands, the axis of its features, and its other axes.

    The operands at `wholes` have the shape of the batch. The others have an entry for each feature.
    """
    operands, axis = ctx.take(count), ctx.integer("feature_index")
    x = operands[0]
    if not x.dtype.is_float or not 0 <= axis < x.rank:
        raise ShapeError(f"cannot normalise {x.type} with dimension {axis} as its features")
    for at, each in enumerate(operands):
        expected = x.type if at in wholes else TensorType(x.dtype, (x.shape[axis],))
        if each.type != expected:
            raise ShapeError(f"normalising {x.type} needs an operand of {expected}, not {each.type}")
    return [Tensor(ctx.b, each) for each in operands], axis, other_axes(x.rank, (axis,))


def _batch_norm_inference(ctx: ImportContext) -> Value:
    (x, scale, offset, mean, variance), axis, _ = _batch(ctx, 5)
    return layers.batch_norm(x, scale, offset, mean, variance, ctx.number("epsilon"), axis).value


def _batch_norm_training(ctx: ImportContext) -> Sequence[Value]:
    (x, scale, offset), axis, others = _batch(ctx, 3)
    mean, _, variance = layers.moments(x, others)
    result = layers.batch_norm(x, scale, offset, mean, variance, ctx.number("epsilon"), axis)
    return [each.astype(x.dtype).value for each in (result, mean, variance)]


def _batch_norm_grad(ctx: ImportContext) -> Sequence[Value]:
    """The gradients of the batch, the scale and the offset."""
    operands, _, others = _batch(ctx, 5, wholes=(0, 4))
    x, scale, mean, variance, grad = map(wide, operands)
    centred, count = x - spread(mean, x, others), math.prod(pick(x.shape, others))
    variance += ctx.number("epsilon")
    deviation, total, moment = sqrt(variance), grad.sum(others), (grad * centred).sum(others)
    shift, tilt = (spread(each, x, others) for each in (total / count, moment / count / variance))
    of_x = (grad - shift - centred * tilt) * spread(scale / deviation, x, others)
    return [each.astype(operands[0].dtype).value for each in (of_x, moment / deviation, total)]


def _fft(ctx: ImportContext) -> Value:
    kind = ctx.choice("fft_type", ("FFT", "IFFT", "RFFT", "IRFFT"))
    return fft(ctx.b, ctx.operand, kind, ctx.integers("fft_length"))


def _rng(ctx: ImportContext) -> Value:
    first, second, shape = ctx.take(3)
    distribution = ctx.choice("rng_distribution", ("UNIFORM", "NORMAL"))
    return random.rng(ctx.b, distribution, first, second, ctx.known_shape(shape))


def _rng_bit_generator(ctx: ImportContext) -> Sequence[Value]:
    return random.rng_bit_generator(ctx.b, ctx.text("rng_algorithm"), ctx.operand, ctx.result_type(1))


# Linear algebra: two ops, jaxlib's LAPACK calls and XLA's own custom calls.
#
# The calls' layouts are ignored. They say how a library wants its buffers, not what the tensors hold.


def _triangular_solve(ctx: ImportContext) -> Value:
    return linalg.triangular_solve(
        ctx.b,
        *ctx.take(2),
        left_side=ctx.flag("left_side"),
        lower=ctx.flag("lower"),
        unit_diagonal=ctx.flag("unit_diagonal"),
        transpose=Transpose(ctx.choice("transpose_a", [member.value for member in Transpose])),
    )


def _config(ctx: ImportContext) -> Fields:
    return ctx.fields("mhlo.backend_config" if "mhlo.backend_config" in ctx.attributes else "backend_config")


def _option(ctx: ImportContext, name: str, meanings: Mapping[str, T]) -> T:
    """What one of LAPACK's one-letter options means. It is written as the letter's code."""
    code = _config(ctx).integer(name)
    for letter, meaning in meanings.items():
        if ord(letter) == code:
            return meaning
    choices = ", ".join(f"{ord(letter)} ({letter})" for letter in meanings)
    raise ShapeError(f"the option {name} must be one of {choices}, not {code}")


def _is_lower(ctx: ImportContext) -> bool:
    return _option(ctx, "uplo", {"L": True, "U": False})


def _trsm(ctx: ImportContext) -> Value:
    transposes = {"N": Transpose.NONE, "T": Transpose.TRANSPOSE, "C": Transpose.ADJOINT}
    return linalg.triangular_solve(
        ctx.b,
        *ctx.take(2),
        left_side=_option(ctx, "side", {"L": True, "R": False}),
        lower=_is_lower(ctx),
        unit_diagonal=_option(ctx, "diag", {"U": True, "N": False}),
        transpose=_option(ctx, "trans_x", transposes),
    )


def _getrf(ctx: ImportContext) -> tuple[Value, ...]:
    lu = linalg.lu(ctx.b, ctx.operand)
    return lu.factors, (Tensor(ctx.b, lu.pivots) + 1).value, lu.info  # Fortran counts from 1.


def _lu_decomposition(ctx: ImportContext) -> tuple[Value, ...]:
    lu = linalg.lu(ctx.b, ctx.operand)
    return lu.factors, lu.pivots, lu.permutation


def _qr(ctx: ImportContext) -> tuple[Value, ...]:
    return linalg.qr(ctx.b, ctx.operand)


def _householder_product(ctx: ImportContext) -> Value:
    return linalg.householder_product(ctx.b, *ctx.take(2))


def _ormqr(ctx: ImportContext) -> Value:
    left, inverse = map(_config(ctx).flag, ("left", "transpose"))
    return linalg.apply_reflectors(ctx.b, *ctx.take(3), left=left, inverse=inverse)


def _syevd(ctx: ImportContext) -> tuple[Value, ...]:
    return linalg.eigh(ctx.b, ctx.operand, lower=_is_lower(ctx))


def _eigh(ctx: ImportContext) -> tuple[Value, ...]:
    """The configuration is "lower,sort,iterations,tolerance". We always iterate to full precision."""
    config = ctx.text("backend_config")
    flags = config.split(",")[:2]
    if len(flags) != 2 or not set(flags) <= {"0", "1"}:
        raise ShapeError(f'the configuration of @Eigh must be like "1,1,100,1e-6", not "{config}"')
    return linalg.eigh(ctx.b, ctx.operand, lower=flags[0] == "1", sort=flags[1] == "1")[:2]


def _gesdd(ctx: ImportContext) -> tuple[Value, ...]:
    """The first result is the operand's buffer, which LAPACK leaves with no particular contents."""
    a = ctx.operand
    full_matrices = _option(ctx, "mode", {"A": True, "S": False, "N": None})
    if full_matrices is not None:
        u, s, vh, info = linalg.svd(ctx.b, a, full_matrices=full_matrices)
        return a, s, u, vh, info
    s, info = linalg.singular_values(ctx.b, a)
    u, vh = (ctx.b.full(0, a.dtype, ctx.result_type(index).shape) for index in (2, 3))
    return a, s, u, vh, info


def _gtsv(ctx: ImportContext) -> tuple[Value, ...]:
    """LAPACK leaves the factor U in the buffers of the three diagonals."""
    diagonal, above, far_above, x, info = linalg.tridiagonal_solve(ctx.b, *ctx.take(4))
    below = Tensor(ctx.b, far_above).pad(-1, 1, -1).value
    return below, diagonal, above, x, info


def _perturbed_solve(ctx: ImportContext) -> Value:
    return linalg.tridiagonal_solve(ctx.b, *ctx.take(4), perturb=True).x


def _split_if_real(ctx: ImportContext, eigenvalues: Value) -> list[Value]:
    """LAPACK gives a real matrix's eigenvalues in two arrays."""
    values = Tensor(ctx.b, eigenvalues)
    return [eigenvalues] if ctx.operand.dtype.is_complex else [real(values).value, imag(values).value]


def _geev(ctx: ImportContext) -> tuple[Value, ...]:
    left, right = (_option(ctx, f"compute_{side}", {"V": True, "N": False}) for side in ("left", "right"))
    values, *rest = linalg.eig(ctx.b, ctx.operand, left=left, right=right)
    return *_split_if_real(ctx, values), *rest


def _gees(ctx: ImportContext) -> tuple[Value, ...]:
    """The last result but one counts the eigenvalues that sorting selected."""
    _option(ctx, "sort", {"N": False})
    has_vectors = _option(ctx, "mode", {"V": True, "N": False})
    form, vectors, values, info = linalg.schur(ctx.b, ctx.operand)
    vectors = vectors if has_vectors else _zeros_like(ctx, vectors)
    return form, vectors, *_split_if_real(ctx, values), _zeros_like(ctx, info), info


def _zeros_like(ctx: ImportContext, x: Value) -> Value:
    return Tensor(ctx.b, x).like(0).value


def _success(ctx: ImportContext) -> Value:
    return ctx.b.full(0, DType.I32, ctx.operand.shape[:-2])


def _gehrd(ctx: ImportContext) -> tuple[Value, ...]:
    packed, taus = linalg.hessenberg(ctx.b, ctx.operand)
    if (_config(ctx).integer("low"), _config(ctx).integer("high")) != (1, packed.shape[-1]):
        raise UnsupportedError("a Hessenberg reduction of only some rows is not supported")
    return packed, taus, _success(ctx)


def _sytrd(ctx: ImportContext) -> tuple[Value, ...]:
    return *linalg.tridiagonal(ctx.b, ctx.operand, lower=_is_lower(ctx)), _success(ctx)


def _geqp3(ctx: ImportContext) -> tuple[Value, ...]:
    packed, order, taus = linalg.pivoted_qr(ctx.b, *ctx.take(2))
    return packed, (Tensor(ctx.b, order) + 1).value, taus


def _csr_product(ctx: ImportContext) -> Value:
    entries, starts, columns, dense = (Tensor(ctx.b, x) for x in ctx.take(4))
    return csr_product(entries, starts, columns, dense).value


def _own_composite(composed: Composed, ctx: ImportContext) -> Sequence[Value]:
    flags = ctx.fields("composite_attributes").integers("flags")
    return composed.add(ctx.b, ctx.take(composed.arity), flags)


OWN: Handlers = {f"tensorweld.{name}": partial(_own_composite, x) for name, x in COMPOSED.items()}


def _lapack(routines: Handlers, letters: str = "sdcz") -> Handlers:
    """Names each routine as jaxlib does, for each of LAPACK's letters for an element type."""
    return {f"lapack_{letter}{name}_ffi": entry for name, entry in routines.items() for letter in letters}


_FOR_EVERY_TYPE: Handlers = {
    "gees": _gees,
    "geev": _geev,
    "gehrd": _gehrd,
    "geqp3": _geqp3,
    "geqrf": _qr,
    "gesdd": _gesdd,
    "gesvd": _gesdd,
    "getrf": _getrf,
    "gtsv": _gtsv,
    "potrf": lambda ctx: linalg.cholesky(ctx.b, ctx.operand, lower=_is_lower(ctx)),
    "trsm": _trsm,
}


CUSTOM_CALLS: Handlers = {
    **_lapack(_FOR_EVERY_TYPE),
    **_lapack({"orgqr": _householder_product, "ormqr": _ormqr, "syevd": _syevd, "sytrd": _sytrd}, "sd"),
    **_lapack({"ungqr": _householder_product, "unmqr": _ormqr, "heevd": _syevd, "hetrd": _sytrd}, "cz"),
    "Eigh": _eigh,
    "LuDecomposition": _lu_decomposition,
    "ProductOfElementaryHouseholderReflectors": _householder_product,
    "Qr": _qr,
    "tridiagonal_solve_perturbed_ffi": _perturbed_solve,
    "cpu_csr_sparse_dense_ffi": _csr_product,
}


OPS: Handlers = {
    "stablehlo.batch_norm_grad": _batch_norm_grad,
    "stablehlo.batch_norm_inference": _batch_norm_inference,
    "stablehlo.batch_norm_training": _batch_norm_training,
    "stablehlo.cholesky": lambda ctx: linalg.cholesky(ctx.b, ctx.operand, lower=ctx.flag("lower", False))[0],
    "stablehlo.fft": _fft,
    "stablehlo.rng": _rng,
    "stablehlo.rng_bit_generator": _rng_bit_generator,
    "stablehlo.triangular_solve": _triangular_solve,
}
