"""Programs that reach what small cases do not: register tiles, sorting networks, tasks and polls.

Each function gives a graph and its inputs.
"""

import numpy as np
from passes.networks import Net

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.ops import Fn
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import arrays
from tensorweld.library.tensor import Tensor, apply


def _parameters(*inputs):
    b = Builder()
    return b, *(Tensor(b, b.parameter(TensorType.of(x))) for x in inputs)


def network():
    net = Net((1, 3, 29, 31))
    x = net.pool(apply(Fn.MAXIMUM, net.conv(net.input, 13), 0))
    x = apply(Fn.TANH, net.conv(x, 10, stride=2))
    rows = net.dense(x.reshape((10, 64)), 37)
    return net.graph(rows, net.dense(apply(Fn.LOGISTIC, rows).reshape((1, 370)), 9)), [net.example()]


def long_sums():
    """Equal terms make the errors of a plain running sum pile up."""
    inputs = [np.full((2, 30_001), 0.1, np.float32), np.full((3000, 3), 0.1, np.float32)]
    b, rows, columns = _parameters(*inputs)
    results = rows.sum((1,)), columns.sum((0,)), arrays.cumulative(Fn.ADD, columns, 0)
    return b.finish([x.value for x in results]), inputs


def long_sorts():
    random = np.random.default_rng(0)
    inputs = [random.normal(size=40_000).astype(np.float32), random.integers(-9, 9, (5, 300), np.int16)]
    b, long, several = _parameters(*inputs)
    results = (
        *arrays.sort(long, 0),
        arrays.sort(long.slice(0, 0, 5000), 0, descending=True)[0].slice(0, 0, 20),
        *arrays.sort_with_positions(several, 1),
    )
    return b.finish([x.value for x in results]), inputs


def long_loop():
    """It does enough work to ask the context whether it has been interrupted."""
    inputs = [np.arange(20_000, dtype=np.int32), np.array(400, np.int32)]
    b, x, steps = _parameters(*inputs)
    types = x.value.type, steps.value.type
    condition = b.region(types, lambda inner, _, left: [(Tensor(inner, left) > 0).value])
    body = b.region(
        types, lambda inner, x, left: [(Tensor(inner, x) * 3 + 1).value, (Tensor(inner, left) - 1).value]
    )
    return b.finish(b.node(ops.While(2), [x.value, steps.value], [condition, body])), inputs


def failing_check():
    inputs = [np.array([1, -1], np.int32)]
    b, x = _parameters(*inputs)
    b.require((x >= 0).value, ops.Failure(ops.Fault.INDEX, "negative"))
    return b.finish([(x * 2).value]), inputs


def every_function():
    """Whatever LLVM might turn into a call to libm, in each float type, and 64-bit division."""
    dtypes = DType.F16, DType.BF16, DType.F32, DType.F64, DType.I64
    inputs = [np.ones(4, dtype.numpy) for dtype in dtypes]
    b, *parameters = _parameters(*inputs)
    results = []
    for x in parameters:
        functions = [fn for fn in Fn if x.dtype.kind in fn.kinds and fn is not Fn.COMPLEX]
        if x.dtype.is_narrow_float:  # The functions are those of f32.
            functions = [Fn.ADD, Fn.MAXIMUM, Fn.FLOOR, Fn.SQRT]
        results += [apply(fn, *[x, x.reverse(0), x][: fn.arity]) for fn in functions]
        results += [x.astype(dtype) for dtype in dtypes]
    return b.finish([x.value for x in results]), inputs
