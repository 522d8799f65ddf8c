"""Views, indexing, creation and writes mean what they do in NumPy."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy_jit.twins import check, floats

import tensorweld as tw

TABLE = np.arange(10.0) ** 2

EXPRESSIONS = """
x[1], x[1, 2], x[-1, ::-2], x[..., None, 1:3], x[1, 2, ...], x[5:2], x[()], x[1:3][::-1].T
x[k], x[:, k], x[k, k], x[k[:, None], k], x[[0, 2]], x[1, k], x[None, k, ..., 1], x[[]], x[k[0]], x[k[0], k[1]]
x.reshape(2, 2, 3, 2)[k % 2, :, k % 3], x.reshape(2, 2, 3, 2)[:, k % 2, 1], x.reshape(2, 2, 3, 2)[1, :, k % 3]
x[np.array([True, False, True, False])], x[np.eye(4, 6, dtype=bool)], x[True], x[np.ix_([0, 1], [2, 3])]
x[k[1] : k[1] + 2], x[:, k[1] + 1 : k[1] + 5 : 2], x[k[2] - 2 : k[2]], x[np.array(1)], x[np.argmax(x[:, 0])]
TABLE[k], TABLE[k[0]], TABLE[2] * x, np.asarray([3, 4, 5, 6])[k], TABLE[:6] @ x.T
x.T.reshape(-1), x.ravel("F"), x.T.ravel("K"), x.flatten(), x.reshape(3, 8, order="F"), x.T.reshape(24, order="A")
np.flip(x), np.fliplr(x), np.rot90(x), np.moveaxis(x, 0, 1), x.mT, np.diagonal(x, 1), np.split(x, 2), np.unstack(x[0])
np.broadcast_to(x[0], (2, 6)), np.broadcast_arrays(x, x[0], 1), np.atleast_3d(x), np.expand_dims(x, 1).squeeze()
sliding_window_view(x, (2, 3)), as_strided(x, (3, 4), (16, 8)), x.view(np.int64), x.real, x.imag, np.einsum("ij->ji", x)
np.array([x[0, 0], 1]), np.array([x[0], x[1]], np.float32), np.asarray(x, int), np.array(x[0, 0]), np.array(x, ndmin=3)
np.zeros_like(x, bool), np.full((2, 6), x[0]), np.full_like(k, 2.5), np.ones((300, 300)).sum() + x, np.copy(x.T)
np.linspace(x[0, 0], 2, 5), np.linspace(x[0], x[1], 3, False, axis=1), np.meshgrid(x[0], k), np.r_[x[0], 1, 2:4], np.c_[k, k]
np.arange(70000)[k], np.arange(0.5, 9000, 0.125)[k], np.eye(300, k=1)[k], np.tri(300)[k], np.mgrid[:300, :300][:, k, k]
np.linspace(0, 1, 70000)[k - 3], np.fromfunction(lambda i, j: i - j, (300, 300))[k], int(np.arange(70000).sum())
x.sum(), x.mean(0), x.max(axis=1, keepdims=True), x.argmin(), x.clip(0), x.clip(max=1), x.round(1), x.dot(x.T), x.conj()
x.astype(np.float32) * 2.5, np.float32(x[0, 0]), np.int32(k), x.astype(int), k / 2, k // 2, -k, 2**k, divmod(k, 2), abs(x) ** 0.5
float(x[0, 0]), int(x[0, 0] * 9), x[0, 0].item(), k.tolist(), bool(k[0]), round(x[0, 1] * 9), complex(x[0, 0], 1), x.item(3)
math.sqrt(abs(x[0, 0])), math.floor(x[0, 1]), math.erf(x[0, 0]), math.log(k[0], 2), max(x[0]), min(x[0, 0], x[1, 1]), sum(x)
len(x), x.shape, x.ndim, x.size, x.dtype, x.nbytes, x.strides, x.T.flags.c_contiguous, np.shape(x), np.result_type(x, 1j)
isinstance(x, np.ndarray), isinstance(x[0, 0], float), np.isscalar(x.sum()), type(x) is np.ndarray, type(3) is int, x is None
x[x > 0].sum(), x[x > 0].mean(), x[x > 0].max(), x[x > 0].std(), x[x[:, 0] > 0].mean(axis=0), x[:, x[0] > 0].sum(1)
(x[x > 0] ** 2 + x[x > 0]).min(), len(x[x > 0]), x[x > 0].size, x[x[:, 0] > 0, 1].sum(), np.exp(x[x[:, 0] > 0][:, 2]).prod()
np.where(x[0, 0] > 0, 1, 2), np.add.reduce(x), np.multiply.outer(k, k), x.flat[3], x.flat[k], list(x[0]), [1, 2, 3] + k
np.allclose(x, x), bool(k[0]) + bool(k[1]), np.logspace(0, x[0, 0], 3), np.zeros(2, like=x)
np.zeros(3, dtype=float), np.finfo(np.float32).eps, np.issubdtype(x.dtype, np.floating), x.dtype == np.float64, np.pi
np.c_[x.reshape(2, 3, 4), x.reshape(2, 3, 4)], np.c_[x[None], x[None, :, :1]], np.c_[x, x[:, 0]]
np.asarray(x, order="f").ravel("K"), x.astype(float, "f", copy=False).strides, np.ones_like(x, order="f").strides
(x * 9)[x > 0].mean(dtype=int), (abs(x) * 99)[x[:, 0] > 0].mean(0, dtype=np.int8), np.argmax(a=x), np.argsort(a=x, axis=0)
""".strip().splitlines()

STATEMENTS = """
x[1:-1, 1:-1] = x[:-2, 1:-1] + x[2:, 1:-1]
x[1:] += x[:-1]; x[::2, ::-3] *= 2; x.T[1] = 5; x[0, 0] = 1; x[...] -= 1
x[k] = 0; x[:, k] += 1; x[k, k] = k; x[[0, 0], [1, 1]] = [1, 2]
y = x[k[0]]; y[1:] = 7; x[k[1]][k[2]] = 3; x[k[1] : k[1] + 2] *= 2; x[k[0], k[1]] += 1
x[x > 0] = 0; x[x < -1] += 1
m = x > 0; x[m] = (x * 3)[m] * 2; x[~m] **= 2; m[m] = x[m] > 3; r = m
x[x[:, 0] > 0] = x[0]; x[:, x[1] > 0] -= 1; x[x[:, 1] > 0, 2] = 9; x[x > 0] = -x[x > 0]
x[np.eye(4, 6, dtype=bool)] = 0; x[np.eye(4, 6, 1, dtype=bool)] = x[:, 0]
np.add(x, 1, out=x); np.multiply(x[0], 2, x[1]); np.sqrt(abs(x), out=x, where=x > 1); np.sum(x[1:], axis=0, out=x[0])
r = np.zeros((6, 6)); v = r[1:5]; v[:] = x; r[0] = 1; r.flat[::7] = 4
r = np.empty(4, np.int32); r[:] = x[:, 0] * 10; r[0] = 2.7
r = np.zeros(4); r[1] = 2; w = r[::-1]; r += x[:, 0]; w[0] = 5
r = np.ones((4, 6), order="F"); r += x; r.T.reshape(-1)[:5] = 0; r.reshape(-1)[:] = 9
x.reshape(-1)[3:15].reshape(3, 4)[1:, ::2] = 0; x.T.reshape(-1)[:] = 1; x.ravel()[::5] = 2
np.copyto(x, 1, where=x > 1); x[0].fill(x[1, 1]); np.put(x, k, [8, 9]); np.fill_diagonal(x, 3); np.putmask(x, x < -1, [1, 2])
np.fill_diagonal(x[:, 1:], k); np.place(x, x < 0, [5, 6, 7]); x.sort(0)
np.put_along_axis(x, x.argmax(1)[:, None], 0, 1); np.einsum("ii->i", x[:, :4])[:] = 1; np.nan_to_num(x, copy=False)
np.add.at(x, [0, 0, 1], 1); np.maximum.at(x[0], k, x[1, :3]); r = np.zeros(5, int); np.subtract.at(r, k // 2, 1)
r = x + 0j; r.imag = x; r.real[0] = 1; x.view(np.int64)[0] = 0
a = x[0, 0]; b = a; a += 1; x[0, 0] = 5; r = a, b
r = x.copy(); r.shape = (3, 8); r @= np.eye(8) * 2; np.asarray(x)[0] = 1; np.array(x)[1] = 2
r = np.random.default_rng(0).normal(size=4); r[k] += x[0, :3]
r = (x.T * 2).reshape(-1); r += 1
d = np.diag(x); np.diff(x, 0)[0] = 1; x.conj()[1] = 2; r = d + 1
x[[0, 1]] = x[[1, 0]]; x[2], x[3] = x[3], x[2]
r = np.full(4, 5, np.uint8); np.maximum.at(r, k, k * 4 - 6); np.minimum.at(r, [0, 3, 0], k + 254)
""".strip().splitlines()


def function_of(body):
    scope = {
        "np": np,
        "math": math,
        "TABLE": TABLE,
        "as_strided": as_strided,
        "sliding_window_view": sliding_window_view,
    }
    exec(f"def f(x, k):\n    r = None\n    {body}\n    return r", scope)
    return scope["f"]


def arguments():
    return floats(4, 6), np.array([3, 1, 2])


@pytest.mark.parametrize("line", EXPRESSIONS)
def test_expressions(line):
    check(function_of(f"r = {line}"), *arguments())


@pytest.mark.parametrize("line", STATEMENTS)
def test_statements(line):
    check(function_of(line), *arguments())


@pytest.mark.parametrize("line", STATEMENTS[:7])
def test_statements_in_machine_code(line):
    check(function_of(line), *arguments(), backend="cpu")


@pytest.mark.parametrize(
    ("line", "kind", "message"),
    [
        ("x[4]", IndexError, "out of bounds"),
        ("r = x[k + 1]", IndexError, "out of bounds"),
        ("x[k[0] - 8] = 1", IndexError, "out of bounds"),
        ("r = TABLE[k * 4]", IndexError, "out of bounds"),
        ("r = x[k[0] : k[0] + 2]", IndexError, "leaves an axis"),
        ("x[0, 0, 0]", IndexError, "too many"),
        ("x[x]", IndexError, "valid indices"),
        ("x.reshape(5, 5)", ValueError, "reshape"),
        ("x[0] = x", ValueError, "broadcast"),
        ("k += 0.5", TypeError, "cast"),
        ("np.broadcast_to(x, (2, 4, 6))[0] = 1", ValueError, "read-only"),
        ("r = x[x > 9].max()", ValueError, "picks nothing"),
        ("as_strided(x, (99,), (8,))", ValueError, "outside"),
        ("r = sorted(x[0])", Exception, "np.any"),
        ("list(range(k[0]))", Exception, "not a list"),
        ("x[x > 0] = x[x < 0]", ValueError, r"from shape \(\d+,\) into shape \(\d+,\)"),
        ("x.copy().resize((3, 8))", Exception, "np.resize"),
        ("np.zeros(4).resize((2, 2))", Exception, "np.resize"),
        ("np.put(x, k, 1, 'fold')", ValueError, "mode"),
        ("np.add(x, 1, order='f').strides", Exception, "depends on the order"),
        ("y = x.T * 2; y.reshape(-1)[0] = 1; r = y + 1", Exception, "may or may not share"),
    ],
)
def test_errors(line, kind, message):
    with pytest.raises(kind, match=message) as caught:
        tw.jit(function_of(line), backend="reference")(*arguments())
    assert isinstance(caught.value, tw.TensorweldError)
    assert caught.value.where.file == "<string>"
    assert caught.value.where.line == (1 if line == "r = x[x > 0]" else 3)
    np.testing.assert_array_equal(TABLE, np.arange(10.0) ** 2)


def test_large_arrays_are_not_stored():
    def f(x):
        a, b = np.meshgrid(np.linspace(0, 1, 500), np.arange(500))
        u = np.zeros((500, 500))
        u[0] = 1
        return u + a * b + np.eye(500) * x

    assert len(str(tw.jit(f).lower(1.0))) < 30_000


def test_an_index_that_is_in_range_is_not_checked():
    def f(x):
        return tw.fori_loop(
            1, 3, lambda i, s: s + x[i - 1 : i + 2].sum() + x[-i], x[x.argmax()] + x[x.argsort()][0]
        )

    text = str(tw.jit(f).lower(floats(4)))
    assert "out of bounds" not in text
    assert "leaves" not in text
    assert "leaves" in str(tw.jit(f).lower(floats(3)))
