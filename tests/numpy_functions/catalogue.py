"""The cases for every function, in groups. Each expression is tried with each of its group's types."""

import numpy as np
from numpy_functions.harness import Case
from numpy_functions.operands import ALL, REAL, case, pairs

FLOATS = ["float32", "float64"]
SOME_REAL = ["bool", "uint8", "int32", "float16", "float32", "float64"]
SOME = [*SOME_REAL, "complex64"]
NUMBERS = ["int32", "float32", "float64", "complex128"]

GROUPS = {}


def group(name, dtypes, text, names="", ulps=0, normwise=False):
    """Expressions are separated by semicolons or lines. `F` stands for each of `names`."""
    texts = [each.strip() for line in text.splitlines() for each in line.split(";") if each.strip()]
    texts = [each.replace(".F", f".{function}") for function in names.split() or ["F"] for each in texts]
    GROUPS.setdefault(name, []).extend(
        case(each, dtype, ulps, normwise) for each in texts for dtype in dtypes
    )


def summed(name, dtypes, text, names=""):
    group(name, dtypes, text, names, ulps=16, normwise=True)


EXACT = (
    "add subtract equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor"
)
REAL_EXACT = """multiply divide floor_divide remainder divmod fmod gcd lcm heaviside bitwise_and bitwise_or
    bitwise_xor left_shift right_shift copysign nextafter"""
EXTREMES = "maximum minimum fmax fmin"  # Which of two zeros NumPy picks depends on the processor.
ROUNDED = "power float_power logaddexp logaddexp2 arctan2 hypot"

group("unary", ALL, "np.F(z); np.F(e)", "negative positive conjugate rint isnan isinf isfinite logical_not")
group(
    "unary",
    REAL,
    "np.F(z)",
    """absolute fabs sign square invert bitwise_count floor ceil trunc signbit modf frexp
    sqrt degrees rad2deg radians deg2rad fix isposinf isneginf""",
)
group(
    "unary",
    ALL,
    "np.F(z)",
    """absolute sign square sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh
    cosh tanh arcsin arccos arctan arcsinh arccosh arctanh angle iscomplex isreal""",
    ulps=5,
)
group("unary", ALL[-5:], "np.reciprocal(z); np.angle(z, deg=True)", ulps=4)
group("unary", ["int8", "int64"], "np.reciprocal(np.bitwise_or(z, 1))")
group("unary", FLOATS, "np.F(np.add(v, 1)); np.F([0.0, 0.5])", "sinc i0", ulps=8, normwise=True)
group("binary", ALL, "np.F(x, y)", EXACT)
group("binary", REAL, "np.F(x, y)", REAL_EXACT)
group("binary", ALL, "np.F(x, y)", f"{EXTREMES} multiply divide", ulps=2)
group("binary", REAL, "np.F(x, y)", ROUNDED, ulps=4)
group("binary", ALL, "np.power(x, np.abs(np.minimum(y, 3)))", ulps=16)
group("binary", REAL, "np.ldexp(z, 3); np.ldexp(x, np.astype(np.clip(np.nan_to_num(y), 0, 100), np.int8))")
group(
    "binary", REAL, "np.F(z, 4); np.F(z, 1); np.F(z, -3); np.F(z, 1.0); np.F(7, z)", "floor_divide remainder"
)
for exponent in (0, 1, 2, 3, 4, 7, 12, -1, -2, -3, -6, 0.5, -0.5, 1.5, -1.5, 2.5, 0.3, 2.0):
    group("powers", ["int8", "uint64", *FLOATS], f"np.power(z, {exponent})", ulps=4)
    group("powers", ["complex128"], f"np.power(z, {exponent})", ulps=16)
for dtype in ("float16", *FLOATS):
    exponents = np.array([0, 1, -1, 24, -25, -149, -150, 277, -1074, -1075, 2098, -2098, 2**40, -(2**63)])
    GROUPS["powers"].append(Case("np.ldexp(z, n)", {**case("z", dtype).arguments, "n": exponents[:, None]}))
GROUPS["powers"] += [
    Case("np.log2(x)", {"x": 2.0 ** np.arange(-1074, 1024)}),
    Case("np.log2(x)", {"x": np.float32(2.0 ** np.arange(-149, 128))}),
    Case("np.exp2(x)", {"x": np.arange(-1074.0, 1024)}),
    Case("np.log10(x)", {"x": np.array([float(f"1e{n}") for n in range(-22, 23)])}),
]

GROUPS["promotion"] = [
    Case(f"np.{name}(x, y)", pairs(left, right), ulps=2)
    for name in ("add", "less", "equal")
    for left in ALL
    for right in ALL
    if left != right
]
group(
    "promotion",
    ALL,
    """np.F(v, 2); np.F(2.5, v); np.F(v, True); np.F(v, 1j); np.F(v, 300); np.F(v, -1); np.F(v, weak)
    np.F(weak_complex, v); np.F(v, np.float64(2)); np.F(v, np.int8(2)); np.F(u, [1, 2, 3]); np.F(weak, 2); np.F(s, 2.5)
    np.F(v, 2**70); np.F(col, row); np.F(u, [s, 1, weak])""",
    "multiply divide greater_equal not_equal",
    ulps=4,
)
group("promotion", SOME, "np.add(v, w, dtype=np.float32); np.add(v, w, dtype=np.complex128, casting='safe')")

group(
    "pointwise",
    SOME,
    """np.where(mask, m, row); np.where(col, 1, 2.5); np.where(mask, m, weak); np.where(mask, -1, m)
    np.select([mask, np.equal(col, 0)], [m, 2.5]); np.select([mask], [1], weak); np.round(z); np.around(m, 2); np.round(np.multiply(v, 5), -1)
    np.astype(v, bool); np.astype(v, np.int16); np.astype(v, np.uint8); np.astype(z, np.float16); np.astype(v, complex)
    np.nan_to_num(z); np.nan_to_num(h, nan=weak); np.nan_to_num(z, posinf=3, neginf=-4); np.isclose(x, y); np.isclose(z, 1)
    np.isclose(x, y, 0.3, weak, equal_nan=True); np.allclose(m, m); np.allclose(m, n); np.array_equal(h, h)
    np.array_equal(h, h, equal_nan=True); np.array_equal(v, u); np.array_equiv(v, u); np.array_equiv([v, v], v)""",
)
group(
    "pointwise",
    SOME_REAL,
    """np.clip(z, 1, 3); np.clip(m, row, None); np.clip(z, max=weak); np.clip(z, -1000, 1000)
    np.clip(z, 3, 1); np.clip(z, np.nan, 2)""",
    ulps=1,
)
summed("pointwise", SOME, "np.polyval(u, m); np.polyval([2, 0, 1], v); np.polyval(none, v)")

AXES = "np.F(c); np.F(c, 1); np.F(c, axis=-1, keepdims=True); np.F(h, axis=0); np.F(s); np.F(e, axis=1); np.F(e, axis=0)"
TUPLES = "np.F(c, (0, 2)); np.F(c, axis=(), keepdims=True); np.F(c, keepdims=True)"
summed(
    "reductions",
    SOME,
    f"{AXES};{TUPLES}",
    "sum prod nansum nanprod any all count_nonzero mean nanmean var std nanvar nanstd",
)
summed("reductions", SOME_REAL, f"{AXES};{TUPLES}", "max min amax amin nanmax nanmin ptp")
group(
    "reductions",
    SOME_REAL,
    f"{AXES}; np.F(h, 1); np.F(z); np.F(m, keepdims=True)",
    "argmax argmin nanargmax nanargmin",
)
summed(
    "reductions",
    SOME,
    "np.F(h, 1, where=mask); np.F(m, where=[True, False, True, True, False])",
    "sum nanprod any all mean nanmean var",
)
summed(
    "reductions",
    SOME_REAL,
    "np.F(h, 0, initial=1, where=mask); np.F(e, 0, initial=2); np.F(m, where=mask)",
    "sum prod max min nanmax",
)
summed(
    "reductions", SOME_REAL, "np.F(m, 0, np.float64); np.F(m, dtype=np.float32)", "sum prod mean var nansum"
)
summed("reductions", SOME_REAL, "np.F(m, 1, np.int8)", "sum mean")
summed(
    "reductions",
    NUMBERS,
    "np.F(h, 1, ddof=1); np.F(m, correction=1.5); np.F(u, ddof=3); np.F(m, 1, mean=np.mean(m, 1, keepdims=True))",
    "var std nanvar",
)
summed(
    "statistics",
    SOME,
    """np.average(m); np.average(m, 1, returned=True); np.average(m, 1, positive, True, keepdims=True)
    np.average(m, weights=mask); np.average(d, (2, 1), [[1, 2, 3, 4]] * 5); np.average(m, 0, [1, -1, 0, 0])""",
)
summed(
    "statistics",
    NUMBERS,
    "np.F(m); np.F(v); np.F(v, w); np.F(tall, rowvar=False); np.F(m, n, False); np.F(c)",
    "cov corrcoef",
)
summed("statistics", NUMBERS, "np.cov(m, bias=True); np.cov(m, ddof=2)")
summed(
    "statistics",
    SOME_REAL,
    f"{AXES}; np.F(c, (0, 2), keepdims=True); np.F(hv); np.F(h, 1)",
    "median nanmedian",
)
summed(
    "statistics",
    SOME_REAL[1:],
    """np.F(c, 0.3); np.F(c, qs, 1); np.F(h, weak, 0); np.F(c, [0.25, 1], (0, 2), keepdims=True); np.F(v, 1)
    np.F(h, qs, 1, method='lower'); np.F(m, 0.4, method='higher'); np.F(v, qs, method='nearest'); np.F(v, qs, method='midpoint')
    np.F(v, 101); np.F(s, 0.5)""",
    "quantile percentile nanquantile nanpercentile",
)

summed(
    "scans",
    SOME,
    "np.F(u); np.F(c, 1); np.F(h, -1); np.F(e, 0); np.F(s); np.F(col, dtype=np.complex128)",
    "cumsum cumprod nancumsum nancumprod",
)
summed(
    "scans", SOME, "np.F(v); np.F(m, axis=0, include_initial=True); np.F(m)", "cumulative_sum cumulative_prod"
)
group(
    "scans",
    SOME,
    "np.diff(v); np.diff(c, 2, 1); np.diff(u, 5); np.diff(m, prepend=0, append=col); np.diff(v, 0); np.diff(s)",
)
summed(
    "scans",
    SOME,
    """np.trapezoid(m); np.trapezoid(v, knots); np.trapezoid(m, n, axis=0); np.trapezoid(v, dx=weak); np.gradient(v)
    np.gradient(m, weak); np.gradient(m, 2, 0.5, edge_order=2); np.gradient(v, knots)
    np.gradient(c, axis=(2, 0)); np.gradient(one)""",
)

summed("scans", NUMBERS, "np.gradient(v, knots, edge_order=2)")

MONOIDS = "add multiply maximum minimum logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"
summed(
    "methods",
    SOME_REAL,
    "np.F.reduce(m); np.F.reduce(c, (0, 2), keepdims=True); np.F.reduce(e); np.F.accumulate(m, 1)",
    MONOIDS,
)
group(
    "methods",
    ["uint8", "float32"],
    "np.F.outer(m, u)",
    f"{EXACT} {REAL_EXACT} {EXTREMES} {ROUNDED} ldexp",
    ulps=8,
    normwise=True,
)

summed(
    "products",
    SOME,
    """np.F(v, w); np.F(m, tall); np.F(m, row); np.F(row, tall); np.F(c, d); np.F(c, m); np.F(e, u); np.F(u, c)
    np.F(m, n); np.F(m, 2); np.F(m, positive)""",
    "matmul linalg.matmul dot inner",
)
summed(
    "products",
    SOME,
    "np.F(v, w); np.F(m, n); np.F(m, row); np.F(none, none); np.F(s, u)",
    "vdot outer linalg.outer kron vecdot linalg.vecdot",
)
summed(
    "products",
    SOME,
    """np.tensordot(d, m); np.tensordot(c, m, 1); np.tensordot(u, v, 0); np.linalg.tensordot(c, d, axes=([0, -1], [0, 1]))
    np.vecdot(m, n, axis=0); np.matvec(d, row); np.matvec(m, n); np.vecmat(u, sqs); np.vecmat(m, tall); np.matvec(m, one)
    np.cross(tall, u); np.cross(c, c, 1, 1, 0); np.linalg.cross(u, tall); np.cross(d, c, axis=0); np.trace(m); np.trace(c, -1, 2, 1)
    np.trace(m, 9); np.linalg.trace(d, offset=1); np.linalg.multi_dot([m, tall, u]); np.linalg.multi_dot([sq, sq, m, tall])
    np.einsum('ij,jk->ik', m, tall); np.einsum('ii', sq); np.einsum('...ii->...i', sqs); np.einsum('bij,bjk,k', c, d, row, optimize=True)
    np.einsum('ij,ij->i', m, col); np.einsum(m, [0, 1], tall, [1, 2], [2, 0]); np.einsum(c, [..., 1]); np.einsum('ij,k', e, u)
    np.einsum('i,i', v, u); np.einsum('i,', v, 2); np.matmul(m, tall, dtype=complex)""",
)
summed(
    "products",
    SOME,
    """np.F(v, u); np.F(u, v, 'same'); np.F(v, w, 'full'); np.F(long, taps, 'same'); np.F(taps, long, 'same')
    np.F(long, taps, 'valid'); np.F(v, [1, 1], 'same'); np.F(v, none)""",
    "convolve correlate",
)

summed("products", FLOATS, "np.F(v, [np.inf, 1], 'full')", "convolve correlate")

group(
    "joining",
    ["bool", "int8", "float32", "complex128"],
    "np.F([v, w]); np.F((m, n)); np.F([c, c]); np.F([s, 1]); np.F(m); np.F([m, col]); np.F([e, tall]); np.F([])",
    "concatenate stack hstack vstack dstack column_stack",
)
group(
    "joining",
    ["bool", "int8", "float32"],
    """np.concatenate([m, mask], -1); np.concatenate([m, u], None); np.concat([v, w], dtype=np.int8); np.stack([m, n], -1)
    np.block([[m, col], [row, 1]]); np.block([v, 2]); np.block([[v], w]); np.append(m, 1); np.append(m, col, 1); np.tile(v, 2); np.tile(m, (2, 1, 3))
    np.tile(c, 0); np.tile(s, 3); np.repeat(m, 2); np.repeat(c, 3, 1); np.repeat(u, [2, 0, 1]); np.repeat(m, [3] * 5, -1); np.repeat(u, [0, 0, 0])
    np.repeat(u, -1); np.roll(m, 7); np.roll(m, -1, 0); np.roll(c, (1, -6), (1, 2)); np.roll(m, 1, (0, 1)); np.roll(e, 1, 0); np.roll(m, k, 1)
    np.roll(m, (k, -1), (0, 1)); np.delete(v, 2); np.delete(m, [0, -1], 1); np.delete(long, slice(None, None, 3)); np.delete(v, 9)
    np.insert(v, 2, 1); np.insert(m, 1, row, 0); np.insert(m, [1], col, 1); np.insert(v, [5, 0, 5], u); np.insert(v, -1, u); np.insert(m, 0, 1, 1)
    np.insert(v, slice(0, 6, 2), 0); np.insert(v, 9, 0)""",
)
for mode in (
    "constant",
    "empty",
    "edge",
    "reflect",
    "symmetric",
    "wrap",
    "maximum",
    "minimum",
    "mean",
    "median",
    "linear_ramp",
):
    widths = ("0",) if mode == "empty" else ("1", "(2, 0)", "((0, 9), (11, 3))")
    summed("padding", ["int32", "float32"], ";".join(f"np.pad(m, {width}, {mode!r})" for width in widths))
summed(
    "padding",
    ["int32", "float32"],
    """np.pad(m, 1, constant_values=weak); np.pad(m, 2, constant_values=((1, 2), (3, 4))); np.pad(e, 1); np.pad(m, -1)
    np.pad(v, 3, 'mean', stat_length=(2, 4)); np.pad(v, 4, 'linear_ramp', end_values=(5, -3)); np.pad(e, 1, 'edge'); np.pad(col, 2, 'reflect')
    np.pad(v, 1, 'edge', constant_values=1); np.pad(m, {-1: (1, 2)})""",
)
group(
    "selection",
    ["bool", "int8", "float32", "complex128"],
    """np.take(m, ix); np.take(m, ix2, 1); np.take(c, -1, 1); np.take(u, ix); np.take(u, ix, mode='wrap'); np.take(u, ix, mode='clip')
    np.take(v, []); np.take(v, [7]); np.take(none, ix); np.take_along_axis(m, ix2, 1); np.take_along_axis(col, ix2, 0); np.take_along_axis(m, ix, None)
    np.take_along_axis(m, ix, 0); np.choose(mask, [m, row]); np.choose(ix, [row, 1, 2], mode='wrap'); np.choose(ix, m, mode='clip'); np.choose(ix, m)
    np.tril(m); np.triu(d, 1); np.tril(u, -1); np.triu(e); np.diag(u); np.diag(u, -2); np.diag(u, 1); np.diag(m, 2); np.diag(m, -7); np.diagflat(col, 1)
    np.unravel_index(labels, (2, 3)); np.unravel_index(labels, (2, 2))""",
)
summed("selection", SOME, "np.vander(u); np.vander(v, 3, True)")

group(
    "ordering",
    SOME_REAL,
    """np.sort(hv); np.sort(c, 1); np.sort(m, None); np.sort(e); np.sort(z, stable=True); np.argsort(hv, kind='stable')
    np.argsort(c, 0, stable=True); np.argsort(z, stable=True); np.take(np.partition(long, 9), 9); np.partition(v, 7)
    np.take(long, np.take(np.argpartition(long, (3, -2)), [3, -2])); np.lexsort((v, labels)); np.lexsort((m, h, mask), 0); np.lexsort(m)
    np.searchsorted(np.sort(z), z); np.searchsorted(np.sort(z), z, 'right'); np.searchsorted(np.sort(hv), hv); np.searchsorted(np.sort(hv), z, side='right')
    np.searchsorted(v, m, sorter=np.argsort(v)); np.searchsorted(none, m); np.searchsorted(knots, s); np.digitize(h, knots); np.digitize(m, [3, 1, 0], True)
    np.digitize(m, [0, 2, 1]); np.isin(m, u); np.isin(z, [0, 1], invert=True); np.isin(x, hv); np.isin(hv, hv); np.isin(m, none)""",
)
summed(
    "ordering",
    SOME,
    """np.interp(long, np.sort(np.astype(np.abs(taps), float)), taps); np.interp(np.astype(h, float), knots, v); np.interp(knots, knots, v)
    np.interp([-9, 9, 0.1], knots, v, weak, 3); np.interp(knots, [1], one); np.interp(knots, positive, row, period=2.6)
    np.interp([0.5, 1.5, 2], [0, 1, 2], [1, np.inf, np.inf])""",
)
summed(
    "counting",
    SOME_REAL,
    """np.bincount(labels, minlength=6); np.bincount(labels, v, 5); np.bincount([0, 3, 3], u); np.bincount(ix, minlength=4)
    np.histogram(long); np.histogram(hv, 4, (-1, 3)); np.histogram(m, knots, density=True); np.histogram(m, 3, weights=positive)
    np.histogram(knots, 3, weights=v); np.histogram(one, 2); np.histogram(hv); np.histogram(none); np.histogram(z, [0, 1, 2.5])
    np.histogram(long, 5, (weak, 2)); np.histogram_bin_edges(v, 4)""",
)

summed("fourier", ["float16"], "np.fft.fft(v); np.fft.irfft(row)")  # NumPy rounds any other scale to f16.
summed(
    "fourier",
    ["bool", "complex64", *NUMBERS],
    "np.fft.F(v); np.fft.F(m, 6, 0); np.fft.F(c, 3, norm='ortho'); np.fft.F(m, norm='forward'); np.fft.F(e); np.fft.F(v, 0)",
    "fft ifft rfft irfft hfft ihfft",
)
summed(
    "fourier",
    NUMBERS,
    "np.fft.F(c); np.fft.F(c, (3, 6), (2, 0), 'ortho'); np.fft.F(m, (-1, 4), (0, 1))",
    "fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn",
)
group(
    "fourier",
    ["float32"],
    """np.fft.fftshift(m); np.fft.ifftshift(m); np.fft.fftshift(c, 1); np.fft.ifftshift(c, (1, 2)); np.fft.fftfreq(6, weak)
    np.fft.fftfreq(5); np.fft.rfftfreq(7, weak); np.fft.rfftfreq(4, s)""",
)

# The signs of eigenvectors and singular vectors are free.
group(
    "linalg",
    NUMBERS,
    """np.linalg.solve(sq, m); np.linalg.solve(sqs, u); np.linalg.solve(sq, d); np.linalg.solve(sq, u); np.linalg.inv(sqs); np.linalg.inv(m)
    np.linalg.inv(np.tril(sq, -1)); np.linalg.det(sqs); np.linalg.det(np.tril(sq, -1)); np.linalg.slogdet(sq); np.linalg.slogdet(np.triu(sq, 1))
    np.linalg.det(np.diag(none)); np.linalg.cholesky(np.inner(m, np.conj(m))); np.linalg.cholesky(np.inner(m, np.conj(m)), upper=True)
    np.linalg.cholesky(np.diag([1, -1])); np.linalg.qr(m); np.linalg.qr(tall); np.linalg.qr(tall, 'complete'); np.linalg.qr(c, 'r')
    np.linalg.eigvalsh(sqs, 'U'); np.linalg.eigh(sq).eigenvalues; np.abs(np.linalg.eigh(sq)[1]); np.linalg.svdvals(c); np.linalg.svd(m).S
    np.abs(np.linalg.svd(m).U); np.abs(np.linalg.svd(m, False).Vh); np.linalg.svd(sq, compute_uv=False, hermitian=True); np.linalg.pinv(tall)
    np.linalg.pinv(c, 0.5); np.linalg.pinv(np.multiply(e, 1.0)); np.linalg.matrix_rank(np.outer(u, u)); np.linalg.matrix_rank(c, 1.5); np.linalg.matrix_rank(v)
    np.linalg.matrix_power(sq, 5); np.linalg.matrix_power(sqs, 0); np.linalg.matrix_power(sq, -2); np.linalg.cond(m)""",
    ulps=200,
    normwise=True,
)
for order in ("None", "1", "-1", "2", "-2", "3", "0", "np.inf", "-np.inf", "'fro'", "'nuc'"):
    summed(
        "norms",
        NUMBERS,
        f"""np.linalg.norm(v, {order}); np.linalg.norm(c, {order}, 1, True); np.linalg.norm(c, {order}, (2, 0))
        np.linalg.vector_norm(c, axis=(0, 2), ord={order}); np.linalg.matrix_norm(m, ord={order}, keepdims=True)""",
    )
summed(
    "norms",
    SOME,
    "np.linalg.norm(c); np.linalg.norm(e, axis=0); np.linalg.norm(v, weak); np.linalg.vector_norm(s)",
)

group(
    "special",
    ["int8", "int64", *FLOATS],
    "sp.F(z)",
    """erf erfc erfcx erfinv erfcinv ndtri expit logit log_expit gamma
    digamma entr i0e i1e i0 i1 expm1 log1p cbrt""",
    ulps=32,
)
# SciPy itself loses digits far into the normal distribution's tails, and overflows for gammaln of a subnormal.
group(
    "special",
    FLOATS,
    "sp.F(np.where(np.less(np.abs(z), 100), np.clip(z, -6, 6), z))",
    "ndtr log_ndtr",
    ulps=32,
)
group("special", FLOATS, "sp.gammaln(np.abs(np.round(z, 3))); sp.gammaln(np.floor(z))", ulps=8)
summed("special", FLOATS, "sp.gammaln(long)")  # Near its negative zeros, only the absolute error is small.
group("special", FLOATS, "sp.F(x, y)", "xlogy xlog1py rel_entr", ulps=8)
summed(
    "special",
    FLOATS,
    "sp.betaln(np.abs(v), np.abs(w)); sp.betaln(v, w); sp.betaln(1e9, positive); sp.betaln([-3, -3, 0], [2, 5, 1.5])",
)
summed(
    "special",
    ["int32", *FLOATS],
    "sp.F(c); sp.F(c, 1); sp.F(h, axis=(1,)); sp.F([[-np.inf, 0], [-np.inf, -np.inf], [np.inf, 1]], 1)",
    "softmax log_softmax logsumexp",
)
summed(
    "special",
    FLOATS,
    "sp.logsumexp(m, 1, positive, True); sp.logsumexp(m, 0, n, return_sign=True); sp.logsumexp(m, 0, n); sp.logsumexp(s)",
)
GROUPS["special"] += [
    Case("sp.logsumexp(x)", {"x": np.array([0, -40.0])}, ulps=4),
    Case("sp.gamma(x)", {"x": np.arange(1.0, 24)}),
    Case("sp.gamma(x)", {"x": np.linspace(-32.9, 171.5, 999)}, ulps=16),
    Case("sp.ndtri(x)", {"x": np.geomspace(1e-320, 0.49, 999)}, ulps=16),
    Case("sp.ndtri(x)", {"x": np.linspace(0, 1, 999)}, ulps=16),
    Case("sp.log_ndtr(x)", {"x": np.linspace(-60, 4, 999)}, ulps=32),
    Case("sp.erfcx(x)", {"x": np.linspace(-3, 60, 999)}, ulps=16),
    Case("sp.i0e(x)", {"x": np.linspace(-3, 60, 999)}, ulps=16),
]

group(
    "joining",
    ["int8", "float32"],
    """np.resize(u, (2, 4)); np.resize(m, 3); np.resize(none, 2); np.concatenate([v, 1], None)
    np.ediff1d(m); np.ediff1d(v, u, one); np.ediff1d(none); np.ravel_multi_index((labels, 1), (5, 3))
    np.ravel_multi_index((ix, ix), (2, 3), 'wrap'); np.ravel_multi_index((ix, ix), (2, 3))""",
)
summed(
    "scans",
    ["int32", *FLOATS],
    "np.unwrap(np.multiply(m, 4)); np.unwrap(m, 2, 0, period=1.5); np.unwrap(none)",
)
group(
    "linalg",
    ["float32", "complex128"],
    "np.linalg.lstsq(tall, row); np.linalg.lstsq(m, sq, -1)",
    ulps=200,
    normwise=True,
)

group(
    "sets",
    ["bool", "int8", "float32"],
    """np.unique(hv); np.unique(z, True, True, True, equal_nan=False); np.unique(c, return_inverse=True); np.unique(none)
    np.unique(np.round(d), True, False, True, axis=1); np.unique(ix2, axis=0, return_counts=True); np.unique_all(h)
    np.unique_counts(labels); np.unique_inverse(m); np.sort(np.unique_values(v)); np.argwhere(np.greater(c, 0)); np.argwhere(s)
    np.compress(np.greater(u, 0), m, 1); np.compress(np.greater(long, 0), v); np.compress(mask, m); np.extract(mask, m)
    np.trim_zeros(labels); np.trim_zeros(np.round(v), 'f'); np.trim_zeros(np.multiply(v, 0)); np.union1d(m, labels)
    np.intersect1d(np.round(long), ix); np.intersect1d(knots, positive, True); np.setxor1d(labels, np.round(v))
    np.setdiff1d(long, labels); np.setdiff1d(knots, qs, True); np.repeat(v, labels); np.repeat(m, k, 0); np.bincount(labels, v)
    np.delete(v, k); np.delete(m, ix, 1); np.delete(v, np.greater(w, 0))""",
    ulps=1,
)

DEFINITE = "np.inner(m, np.conj(m))"
group(
    "scipy",
    ["int32", "complex64"],
    f"""sl.solve(sq, m); sl.solve(sq, np.diag(sq)); sl.solve(np.tril(sq, -1), m); sl.solve(np.triu({DEFINITE}), m, assume_a='pos')
    sl.solve_triangular({DEFINITE}, m); sl.solve_triangular(sq, m, 'C', True, True); sl.solve_triangular({DEFINITE}, m, 1)
    sl.cholesky({DEFINITE}); np.tril(sl.cho_factor({DEFINITE}, lower=True)[0])
    sl.cho_solve(sl.cho_factor({DEFINITE}), np.diag(sq))
    sl.cho_solve((sl.cholesky({DEFINITE}, True), True), m); sl.lu_factor(tall); sl.lu_solve(sl.lu_factor(sq), m); sl.inv(sq)
    sl.qr(tall); sl.qr(tall, mode='economic'); sl.eigh(sq, lower=False)[0]; sl.eigvalsh(sq); sl.svd(m)[1]; sl.svdvals(m); sl.pinv(tall)
    sl.qr(tall, pivoting=True); sl.qr(m, mode='economic', pivoting=True); sl.hessenberg(sq, True); sl.eigvals(sq); np.abs(sl.schur(sq)[0])
    np.linalg.eigvals(np.add(sqs, np.multiply(np.triu(sqs), 1j))); np.linalg.eig(np.add(sq, np.multiply(np.triu(sq), 1j))); sl.eig(np.add(sq, np.multiply(np.triu(sq), 1j)), left=True)
    np.abs(sl.schur(np.tril(sq), 'complex')[1])
    np.polyfit(v, w, 2); np.polyfit(row, tall, 1, w=positive); np.polyfit(long, np.roll(long, 1), 3); np.polyfit(v, u, 1)""",
    ulps=1000,
    normwise=True,
)
summed(
    "scipy",
    ["int8", "float32"],
    "sf.F(m); sf.F(m, 3, 0, 'ortho', workers=-1)",
    "fft ifft rfft irfft hfft ihfft",
)
summed(
    "scipy",
    ["float32"],
    "sf.F(c); sf.F(c, (3, 6), (0, 2))",
    "fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn",
)
summed(
    "scipy",
    ["float64"],
    "sl.det(sq); sf.fftshift(m); sf.ifftshift(m, 1); sf.fftfreq(5, s); sf.rfftfreq(6, s)",
)
summed(
    "scipy",
    FLOATS,
    "ss.lfilter(u, [2, 0.5], v); ss.lfilter(1, [1, -0.5, 0.1], m, 0); ss.lfilter(u, [0.0, 1], v)",
)
summed("special", FLOATS, "sp.F(np.multiply(long, 9)); sp.F([0, 1e-300, 8, -8, np.inf, np.nan, s])", "j0 j1")
