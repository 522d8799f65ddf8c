"""A convolution is a product with a view of the padded input's windows. No window is ever copied."""

from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import Shape
from tensorweld.passes.lower.matmul import panel_product, sum_of_products, working_dtype
from tensorweld.passes.lower.windows import padded, windows_view
from tensorweld.target.cpu import Target


def lower_convolution(
    b: Builder, op: ops.Convolution, x: Value, kernel: Value, shape: Shape, target: Target
) -> Value:
    dtype, wide = x.dtype, working_dtype(x.dtype)
    x, kernel = padded(b, b.convert(x, wide), b.full(0, wide), op.sliding, 1), b.convert(kernel, wide)
    *window, inputs, outputs = kernel.shape
    groups, features, sliding = op.feature_groups * op.batch_groups, x.rank - 1, op.sliding
    group = (groups, 0, shape[0]) if op.batch_groups > 1 else (groups, features, inputs)
    rows = [(shape[0], 0, 1), *((shape[k + 1], k + 1, step) for k, step in enumerate(sliding.strides))]
    depth = [(size, k + 1, sliding.window_dilation[k]) for k, size in enumerate(window)] + [
        (inputs, features, 1)
    ]
    depth = [part for part in depth if part[0] > 1] or depth[-1:]
    kernel = b.reshape(kernel, (*(size for size, _, _ in depth), groups, outputs // groups))
    if outputs == groups or (inputs == 1 and groups > 1):
        # Depthwise: too few outputs share an input to fill a panel, so the lanes run along the groups.
        view = windows_view([*rows, *depth, group, (outputs // groups, features, 0)])
        weights = b.broadcast(kernel, view.shape, tuple(range(len(rows), len(view.shape))))
        result = sum_of_products(b, b.add(view, x), weights, tuple(range(len(rows), len(rows) + len(depth))))
    else:
        weights = b.transpose(kernel, (len(depth), *range(len(depth)), len(depth) + 1))
        result = panel_product(b, b.add(windows_view([group, *rows, *depth]), x), weights, 1, True, target)
        result = b.transpose(result, (*range(1, len(rows) + 1), 0, len(rows) + 1))
    return b.convert(b.reshape(result, shape), dtype)
