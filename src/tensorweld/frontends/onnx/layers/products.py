"""Matrix products."""

from typing import Final

from tensorweld.frontends.onnx.layers.operands import ranked, wide
from tensorweld.frontends.onnx.site import Site, Table
from tensorweld.ir.types import DType
from tensorweld.library.arrays import broadcast_to, matmul, move_axis
from tensorweld.library.einsum import einsum
from tensorweld.library.tensor import Tensor


def _gemm(site: Site) -> Tensor:
    x, y, bias = site.input(0), ranked(site.input(1), (2,), "B"), site.optional(2)
    if site.opset < 29:
        ranked(x, (2,), "A")
    if site.flag("transA") and x.rank > 1:
        x = move_axis(x, x.rank - 1, x.rank - 2)
    result = matmul(wide(x), wide(y.transpose((1, 0)) if site.flag("transB") else y))
    alpha, beta = site.number("alpha", 1.0), 0.0 if bias is None else site.number("beta", 1.0)
    if x.dtype.is_integer and not all(f.is_integer() and 0 <= f < 1 << 31 for f in (alpha, beta)):
        result = result.astype(DType.F64)
    if alpha != 1:
        result *= alpha
    if bias is not None:
        bias = bias.astype(result.dtype)
        bias = broadcast_to(bias if beta == 1 else bias * beta, result.shape)
        result = result + bias if beta else result
    return result.astype(x.dtype)


def _einsum(site: Site) -> Tensor:
    return einsum(site.text("equation"), [wide(x) for x in site.inputs]).astype(site.input(0).dtype)


OPS: Final[Table] = {
    "MatMul": lambda site: matmul(site.input(0), site.input(1)),
    "Gemm": _gemm,
    "Einsum": _einsum,
}
