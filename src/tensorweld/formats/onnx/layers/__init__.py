"""The handlers of the layers of neural networks, and of other ops that do more than one simple thing."""

from typing import Final

from tensorweld.formats.onnx.context import Table
from tensorweld.formats.onnx.layers import (
    activations,
    classical,
    packed,
    pooling,
    products,
    quantization,
    recurrent,
    resampling,
    runtime_quantization,
)

OPS: Final[Table] = {
    **activations.OPS,
    **products.OPS,
    **classical.OPS,
    **packed.OPS,
    **pooling.OPS,
    **quantization.OPS,
    **recurrent.OPS,
    **resampling.OPS,
    **runtime_quantization.OPS,
}
