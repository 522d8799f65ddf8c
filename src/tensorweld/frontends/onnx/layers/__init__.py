"""The handlers of the heavier ops."""

from typing import Final

from tensorweld.frontends.onnx.site import Table

OPS: Final[Table] = {}
