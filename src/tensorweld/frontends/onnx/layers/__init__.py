"""The handlers of the layers of neural networks, and of other ops that do more than one simple thing."""

from typing import Final

from tensorweld.frontends.onnx.layers import (
    activations,
    attention,
    classical,
    convolution,
    losses,
    normalization,
    packed,
    pooling,
    products,
    quantization,
    recurrent,
    resize,
    runtime_quantization,
    sampling,
    signals,
)
from tensorweld.frontends.onnx.site import Table

OPS: Final[Table] = {
    **activations.OPS,
    **attention.OPS,
    **classical.OPS,
    **convolution.OPS,
    **losses.OPS,
    **normalization.OPS,
    **packed.OPS,
    **pooling.OPS,
    **products.OPS,
    **quantization.OPS,
    **recurrent.OPS,
    **resize.OPS,
    **runtime_quantization.OPS,
    **sampling.OPS,
    **signals.OPS,
}
