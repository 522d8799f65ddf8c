"""Small networks with constant weights, laid out as ONNX and PyTorch give them."""

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.library import layers
from tensorweld.library import tensor as t
from tensorweld.library.arrays import constant, matmul


class Net:
    def __init__(self, shape, dtype=DType.F32, seed=0):
        self.b, self.dtype, self.random = Builder(), dtype, np.random.default_rng(seed)
        self.input = t.Tensor(self.b, self.b.parameter(TensorType(dtype, shape)))

    def draw(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(self.dtype.numpy)

    def weights(self, *shape, scale=1.0):
        return constant(self.b, self.draw(*shape, scale=scale))

    def conv(self, x, outputs, size=3, stride=1, low=None, high=None):
        kernel = self.weights(outputs, x.shape[1], size, size, scale=(x.shape[1] * size * size) ** -0.5)
        same = [size // 2] * 2
        return layers.convolution(x, kernel, layers.sliding([stride] * 2, low or same, high or same, [1, 1]))

    def dense(self, x, outputs):
        return matmul(x, self.weights(x.shape[-1], outputs, scale=x.shape[-1] ** -0.5))

    def norm(self, x):
        scale, bias, centre, spread = (self.weights(x.shape[1]) for _ in range(4))
        return layers.batch_norm(x, scale, bias, centre, abs(spread) + 0.5, 1e-5)

    def pool(self, x):
        return layers.pool(ops.Fn.MAXIMUM, x, [3, 3], layers.sliding([2, 2], [1, 1], [1, 1], [1, 1]))

    def graph(self, *results):
        return self.b.finish([x.value for x in results])

    def example(self):
        return self.draw(*self.input.shape)
