"""The handlers of the layers of neural networks, and of other ops that do more than one simple thing."""

from typing import Final

from tensorweld.frontends.onnx.layers import activations, convolution, normalization, pooling, products
from tensorweld.frontends.onnx.site import Table

OPS: Final[Table] = {
    **activations.OPS,
    **convolution.OPS,
    **normalization.OPS,
    **pooling.OPS,
    **products.OPS,
}
