"""Calls of every ATen op that has a handler. Each group is a function of `Inputs`, and gives tensors."""

import functools
import itertools
import math
import operator
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch._inductor.inductor_prims import fma

aten = torch.ops.aten
GROUPS = {}
EDGES = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -3.5, 0.1, 8.0, 1000.0, 1e-6, math.inf, -math.inf, math.nan]


def group(function):
    GROUPS[function.__name__] = function
    return function


def inputs(dtype):
    """The floats have `dtype`."""
    torch.manual_seed(0)
    shapes = {
        "x": (3, 4),
        "y": (3, 4),
        "row": (4,),
        "scalar": (),
        "cube": (2, 3, 4),
        "image": (2, 4, 7, 6),
        "volume": (1, 2, 4, 5, 4),
        "kernel": (6, 4, 3, 2),
        "empty": (0, 4),
    }
    made = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    return made | {
        "edges": torch.tensor(EDGES, dtype=dtype),
        "whole": torch.tensor([[-7, 7, 0, 5], [3, -2, 100, -100], [1, 2, 3, 3]]),
        "divisors": torch.tensor([2, -2, 3, -7], dtype=torch.int32),
        "bytes": torch.tensor([0, 1, 200, 255], dtype=torch.uint8),
        "mask": torch.rand(3, 4) > 0.5,
        "index": torch.tensor([2, 0, 2]),
        "places": torch.tensor([[0, 2, 1], [2, 2, 0]]),
    }


def as_function(name):
    return lambda tensors: list(GROUPS[name](SimpleNamespace(**tensors)))


@group
def unary(a):
    names = """sqrt rsqrt exp expm1 log log1p erf sin cos tan tanh acos acosh asin asinh atan atanh cosh sinh erfc
    erfinv lgamma log2 log10 exp2 floor ceil round trunc abs neg sign reciprocal sigmoid relu isnan isinf signbit
    logical_not"""
    yield from (getattr(torch, name)(a.edges) for name in names.split())
    for name in [
        "sqrt",
        "sigmoid",
        "floor",
        "trunc",
        "abs",
        "neg",
        "sign",
        "relu",
        "isnan",
        "isinf",
        "signbit",
    ]:
        yield from (getattr(torch, name)(x) for x in (a.whole, a.bytes))
    yield from (torch.sign(a.mask), torch.log2(a.bytes), ~a.mask, ~a.whole, a.x.t().exp(), a.empty.exp())
    yield from (F.silu(a.x), F.gelu(a.x), F.gelu(a.x, approximate="tanh"), F.leaky_relu(a.edges, 0.2))
    yield from (F.elu(a.edges, 0.7), F.selu(a.x), F.hardtanh(a.edges, -1, 2), F.softplus(a.x), F.mish(a.x))
    yield from (a.edges**power for power in (0, 1, 2, 3, -1, -2, 1.7))
    yield from (a.x**0.5, a.x**-0.5, a.whole**2, a.whole**5, 2**a.x, a.whole**0.5)
    yield from (a.edges.round(decimals=1), (a.edges * 8).round(decimals=-1))
    yield aten.threshold_backward(a.edges.flip(0), a.edges, 0.5)


@group
def binary(a):
    column = a.edges[:, None]
    for name in [
        "add",
        "sub",
        "mul",
        "div",
        "maximum",
        "minimum",
        "fmax",
        "fmin",
        "atan2",
        "hypot",
        "pow",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
    ]:
        yield getattr(torch, name)(column, a.edges)
    for f in (torch.logical_and, torch.logical_or, torch.logical_xor):
        yield from (f(column, a.edges), f(a.mask, a.whole))
    yield from (torch.copysign(column, a.edges[:-1]), torch.copysign(a.x, -1))
    for f in (
        torch.fmod,
        torch.remainder,
        torch.floor_divide,
        lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    ):
        yield from (f(a.x, a.y), f(a.edges, 2), f(a.whole, a.divisors), f(a.whole, -3), f(a.bytes, 7))
    yield from (
        a.edges[:9, None] // a.edges,
        torch.div(a.whole, 2, rounding_mode=None),
        torch.remainder(5, a.divisors),
    )
    yield from (aten.div.Scalar_mode(a.whole, 2, rounding_mode="floor"), aten.floor_divide.Scalar(a.whole, 3))
    for op in (aten.add, aten.sub, aten.rsub):
        yield from (op.Tensor(a.x, a.row, alpha=3), op.Scalar(a.x, 2, 3))
    yield from (
        aten.mul.Scalar(a.x, 2),
        aten.div.Scalar(a.x, 3),
        a.x.addcmul(a.y, a.row, value=2),
        fma(a.x, a.y, a.x),
    )
    for name in ("and", "or", "xor"):
        yield from (
            getattr(aten, f"bitwise_{name}")(*pair)
            for pair in ((a.whole, a.divisors), (a.whole, 6), (a.mask, a.x > 0))
        )
    for f in (operator.lshift, operator.rshift, aten.bitwise_left_shift, aten.bitwise_right_shift):
        yield from (f(a.whole, 2), f(a.whole, a.divisors.abs()), f(a.bytes, 3))
    yield from (a.edges.clamp(-1, 2), a.edges.clamp(max=1), a.x.clamp(a.y, a.row), a.whole.clamp(0.5, 4))
    yield from (a.x.clamp_min(0), a.x.clamp_max(0), a.x.clamp_min(a.y), a.x.clamp_max(a.y))
    yield from (torch.where(a.mask, a.x, a.row), torch.where(a.mask, a.whole, 0.5))
    yield from (a.x.masked_fill(a.mask, -math.inf), a.x.masked_fill(a.mask, a.scalar))
    yield from (a.x.half().masked_fill(a.mask, x) for x in a.edges[-4:])
    yield a.bytes.masked_fill(a.mask[0], a.whole[0, 0])


@group
def promotion(a):
    others = (2, 0.3, True, a.scalar.double(), a.whole[0, 1], a.divisors, a.bytes, a.mask, a.row)
    for x in (a.x, a.bytes, a.mask, a.scalar):
        for f in (operator.add, operator.mul, operator.truediv, operator.lt):
            yield from (f(x, y) for y in others)
    yield from (getattr(operator, name)(a.edges, 0.1) for name in ("eq", "ne", "le", "gt", "ge"))
    yield from (a.bytes + -1, a.bytes == 456, a.bytes > -1, 1 - a.bytes, a.edges.bool(), a.mask.float())
    yield from (
        a.edges[:10].to(dtype) for dtype in (torch.uint8, torch.int8, torch.int16, torch.int64, torch.half)
    )
    yield from (a.edges.to(dtype) for dtype in (torch.uint8, torch.int16, torch.int32, torch.int64))
    yield from (1e5 - a.edges.half() * 60, 1e5 ** a.edges.half(), a.edges.half() * 1e5)
    yield torch.ops.prims.convert_element_type(a.x, torch.float64)


@group
def movement(a):
    x, cube = a.x + 1, a.cube + 1
    views = [
        cube.view(6, -1),
        cube.permute(2, 0, -2),
        cube.transpose(0, -1),
        x.t(),
        a.row.t(),
        x[None].squeeze(),
    ]
    views += [x[None].squeeze(0), x[None].squeeze((0, 1)), aten.alias(x), x.detach(), x.expand(2, -1, -1)]
    views += [
        cube[:, 1:, ::2],
        cube[:, -9:9],
        cube[:, 2:1],
        cube[-1, :, 2],
        *cube.split(3, 2),
        *cube.unbind(1),
    ]
    views += [*cube.split([1, 2], -2), cube.diagonal(1, 2, 0), cube.diagonal(-1, 1, 2), cube.diagonal(9)]
    views += [cube.unfold(2, 2, 1), cube.unfold(1, 1, 2), cube.as_strided((2, 3), (2, 5), 1), x.t()[1]]
    views += [(x.t() * 2).as_strided((3, 3), (1, 1)), aten._unsafe_view(x, (12,))]
    views += [x.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])]
    yield from views
    yield from (view.clone() for view in views)
    yield from (
        cube.flip(0, -1),
        torch.cat([x, a.empty, a.whole]),
        torch.cat([a.empty, a.empty], 1),
        x.repeat(2, 1, 3),
    )
    yield from (
        torch.stack([x, a.y], -1),
        x.tril(1),
        x.roll(1, 1),
        a.image.contiguous(memory_format=torch.channels_last),
    )
    yield from (
        F.pad(cube, (1, -1, 0, 2), value=3),
        aten.copy(x, a.divisors),
        aten.fill(x, 2),
        aten.fill(x, a.scalar),
    )
    for mode in ("reflect", "replicate"):
        yield from (
            F.pad(cube, (2, -1), mode),
            F.pad(a.image, (1, 2, 3, 0), mode),
            F.pad(a.volume, (1,) * 6, mode),
        )
    yield from (cube.slice_scatter(a.cube[:, :2], 1, 1), cube.slice_scatter(a.cube[..., :2], -1, 1, None, 2))
    yield from (
        cube.select_scatter(a.x, 0, -1),
        cube.diagonal_scatter(a.cube[..., 0], 1, 1, 2),
        x.diagonal_scatter(a.row[:2], -1),
    )
    yield from (
        torch.zeros(2, 3),
        torch.ones(2, dtype=torch.int8),
        torch.full((2,), 7),
        torch.scalar_tensor(2.5),
    )
    yield from (torch.zeros_like(x.t()), torch.ones_like(x), torch.full_like(x, 3), torch.tensor([1.0, 2.0]))
    yield from (x.new_zeros(2), x.new_ones(2), x.new_full((2,), 5), torch.linspace(0, 1, 5), torch.eye(3))
    for blank in (torch.empty(2), torch.empty_like(x), x.new_empty(2), torch.empty_strided((2, 2), (1, 5))):
        yield aten.fill(blank, 1)
    yield aten.fill(torch.empty_permuted((2, 3), (1, 0)), 1)
    yield aten.fill(x.new_empty_strided((2, 2), (1, 2)), 1)
    yield from (torch.arange(5), torch.arange(2, 6), torch.arange(1, 0, -0.1, dtype=x.dtype))
    yield torch.ops.prims.iota(4, start=1, step=2, dtype=torch.int32, device="cpu", requires_grad=False)


@group
def indexing(a):
    x, cube, index, places = a.x, a.cube, a.index, a.places
    yield from (
        F.embedding(places, x),
        cube.index_select(-1, index),
        x.index_select(0, index[0]),
        x.gather(1, places),
    )
    yield from (a.scalar.gather(0, index[1]), x.gather(0, places[:0]), x.index_add(0, index, a.y, alpha=2))
    yield from (
        x.index_copy(1, index[:2], a.y[:, :2]),
        x.scatter(1, places[:1], a.y),
        x.scatter(0, places, 2.0),
    )
    yield from (x.scatter_add(1, places, a.y), x.masked_scatter(a.mask, cube))
    for how in ("sum", "prod", "mean", "amax", "amin"):
        yield from (x.scatter_reduce(1, places, a.y, how, include_self=own) for own in (True, False))
    yield from (
        cube[:, index],
        cube[:, places, -index],
        a.image[index % 2, :, places],
        aten._unsafe_index(x, [index]),
    )
    yield from (
        x.index_put((index[:2],), a.row),
        x.index_put((index, index), a.scalar, True),
        x.index_put((a.mask,), a.scalar),
    )
    yield from (
        aten.index_put(cube, [None, a.mask], a.scalar, True),
        aten.index_put(cube, [None, index[:2]], a.row),
    )
    yield aten._unsafe_index_put(x, [index], a.y, True)
    yield from (
        aten.embedding_dense_backward(cube, places, 5, padding, scale)
        for padding, scale in ((-1, False), (0, True))
    )


@group
def selecting(a):
    x, cube, mask, index = a.x, a.cube, a.mask, a.index
    yield from (x[mask], cube[:, mask], cube[cube[..., 0] > 0], cube[index[:1] - 1, mask], x[x > 9])
    yield from (cube.masked_select(mask), (cube > 0).nonzero(), a.edges.nonzero(), a.empty.nonzero())
    yield from (x.index_put((mask,), a.y[mask]), x.index_put((mask[:, 0],), a.row, True))
    yield from (x.repeat_interleave(index, 0), x.repeat_interleave(index, 0, output_size=4))
    yield from (*a.whole.unique(True, True, True), a.edges[1:].repeat(2).unique(), mask.unique())
    yield from (*a.places.unique_consecutive(True, True), index.bincount(), a.bytes.bincount(minlength=300))


@group
def reductions(a):
    for x in (a.cube, a.whole, a.mask, a.scalar):
        yield from (
            x.sum(),
            x.sum(-1, keepdim=True),
            x.prod(),
            x.prod(0),
            x.max(),
            x.min(),
            x.amax(0),
            x.amin(()),
        )
        yield from (x.any(), x.any(0), x.all(), x.all(-1), x.any(()), x.all((0,)), x.cumsum(0), x.cumprod(-1))
        yield from (*x.max(0), *x.min(-1, keepdim=True), *x.sort(stable=True, descending=True, dim=0))
    yield from (
        a.bytes.any(),
        a.empty.sum(0),
        a.empty.mean(0),
        a.cube.mean(),
        a.cube.mean((0, 2)),
        a.x.sum(dtype=torch.int32),
    )
    yield from (
        a.cube.var(1),
        a.cube.var(correction=0),
        *torch.var_mean(a.cube, (0, -1), keepdim=True),
        a.x.std(),
        *torch.std_mean(a.cube, 1),
        (a.x * 1e25).std() / 1e25,
        (a.x * 1e-25).std() * 1e25,
    )
    yield from (torch.linalg.vector_norm(a.cube, order, -1) for order in (0, 1, 2, 3, math.inf, -math.inf))
    yield from (
        a.cube.argmax(),
        a.cube.argmin(1, keepdim=True),
        a.edges.argmax(),
        a.scalar.argmax(),
        a.edges.amax(),
    )
    yield from (torch.cdist(a.cube.float(), a.x.float(), 1), F.pdist(a.x.float()))
    yield from (*a.edges[1:].sort(), *a.x.topk(2), *a.x.topk(1, 0, largest=False), a.cube.logsumexp(1))
    yield from (
        a.x @ a.y.t(),
        a.cube @ a.cube.mT,
        a.x @ a.row,
        a.row @ a.row,
        a.whole @ a.whole.t(),
        a.empty.t() @ a.empty,
    )
    yield from (F.linear(a.cube, a.x, a.row[:3]), torch.addmm(a.edges[-3:], a.x, a.y.t(), beta=0, alpha=2))
    yield from (torch.baddbmm(a.scalar, a.cube, a.cube.mT, beta=0.5), torch.addmv(a.row[:3], a.x, a.row))


def with_gradients(f, *tensors):
    """The result, and the gradients of a sum of it in which each element has its own weight."""
    tensors = [x.detach().requires_grad_() for x in tensors]
    result = f(*tensors)
    weights = (torch.arange(result.numel()).view(result.shape) % 7 - 3).to(result.dtype) / 4
    return [x.detach() for x in (result, *torch.autograd.grad(result, tensors, weights))]


@group
def norms(a):
    masked = a.x.masked_fill(a.index[:, None] == 0, -math.inf)
    yield from (
        a.scalar.softmax(0),
        masked.softmax(1),
        aten._safe_softmax(masked, -1),
        F.layer_norm(a.cube, (3, 4)),
    )
    yield from with_gradients(lambda x: x.softmax(1) + x.log_softmax(-1), a.cube)
    yield from with_gradients(lambda *xs: F.layer_norm(xs[0], (4,), *xs[1:]), a.cube, a.row, a.x[0])
    yield from with_gradients(lambda x, *affine: F.group_norm(x, 2, *affine), a.image, a.row, a.x[0])
    stored = a.y[0], a.y[1].abs() + 0.5
    yield aten._native_batch_norm_legit_no_training(a.image, None, None, *stored, 0.1, 1e-3)[0]
    yield aten._native_batch_norm_legit_functional(a.image, a.row, None, *stored, False, 0.1, 1e-3)[0]
    yield from aten._native_batch_norm_legit.no_stats(a.image, None, a.row, True, 0.1, 1e-3)
    trained = aten._native_batch_norm_legit_functional(a.image, a.row, a.x[0], *stored, True, 0.1, 1e-3)
    yield from (x.to(a.x.dtype) for x in trained)  # PyTorch's tracer widens narrow running statistics.
    for training in (True, False):
        yield from aten.native_batch_norm_backward(
            a.image.cos(), a.image, a.row, *stored, *trained[1:3], training, 1e-3, [True] * 3
        )


@group
def convolutions(a):
    image, kernel, bias = a.image, a.kernel, a.kernel[:, 0, 0, 0]
    yield from with_gradients(lambda *xs: F.conv2d(*xs, padding=1), image, kernel, bias)
    yield from with_gradients(
        lambda *xs: F.conv2d(*xs, None, (2, 3), (0, 2), (2, 1), 2), image, kernel[:, :2]
    )
    yield from with_gradients(
        lambda *xs: F.conv1d(*xs, stride=3, groups=4), image[0].transpose(0, 1), kernel[:4, :1, 0]
    )
    yield from with_gradients(F.conv3d, a.volume, kernel.view(4, 2, 3, 3, 2))
    yield from with_gradients(
        lambda *xs: F.conv_transpose2d(*xs, 2, 1, (1, 0), 2), image, kernel[:4, :3], bias
    )
    yield from with_gradients(
        lambda *xs: F.conv_transpose2d(*xs, output_padding=1, dilation=2), image, kernel[:4]
    )
    yield F.conv2d(image.contiguous(memory_format=torch.channels_last), kernel)


@group
def pools(a):
    for f in (
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.max_pool2d(x[0], (2, 3), None, 0, (2, 1), ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x[0], 2, 3, 1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 2, ceil_mode=True, divisor_override=3),
        lambda x: F.adaptive_avg_pool2d(x, (3, 8)),
        lambda x: F.adaptive_avg_pool2d(x, (7, 2)),
        lambda x: F.adaptive_max_pool2d(x, (3, 8)),
    ):
        yield from with_gradients(f, a.image)
    yield from F.adaptive_max_pool2d(a.image[0].round().sqrt(), (4, 4), True)  # With ties and NaNs.
    for f in (F.max_pool3d, F.avg_pool3d, F.adaptive_avg_pool3d, F.adaptive_max_pool3d):
        yield from with_gradients(lambda x, f=f: f(x, 2), a.volume.float())
    yield from F.max_pool2d(a.edges.view(1, 3, 5), 2, 1, return_indices=True)


@group
def attention(a):
    q, k, v = a.image[:, :, :5], a.image.sin(), a.image.cos()
    blind = torch.ones(5, 7, dtype=torch.bool).tril(-1)  # The first query may attend to nothing.
    attend = F.scaled_dot_product_attention
    yield from with_gradients(attend, q, k, v)
    yield from with_gradients(
        lambda *xs: attend(*xs, is_causal=True, scale=0.3, enable_gqa=True), q, k[:, :2], v[:, :2]
    )
    yield from with_gradients(lambda *xs: attend(*xs, blind), q, k, v)
    yield attend(q, k, v, a.image[:, :1, :5, :1].expand(-1, -1, -1, 7))


@group
def transformers(a):
    x, square = a.cube, a.image[0, :, 0, :4]
    projections = (a.kernel[:3, :, :, 0].reshape(9, 4)[:4].repeat(3, 1) * a.x.reshape(12, 1), a.y.flatten())
    sizes = (4, 2, *projections, square, a.row)
    padding = a.places == 0
    causal = torch.full((3, 3), -math.inf, dtype=x.dtype).triu(1).expand(2, 2, 3, 3)
    yield from aten._native_multi_head_attention(x, x, x, *sizes, padding, True, True, 1)
    yield from aten._native_multi_head_attention(x, x.sin(), x.cos(), *sizes, None, True, False)
    yield aten._native_multi_head_attention(x, x, x, *sizes, causal[0, 0] != 0, False, True, 0)[0]
    rest = (1e-3, *a.x[:2], *a.y[:2], a.x, a.y[:, 0], a.y.t(), a.row)
    yield aten._transformer_encoder_layer_fwd(x, *sizes, True, True, *rest, causal, 2)
    yield aten._transformer_encoder_layer_fwd(x, *sizes, False, False, *rest, padding, 1)


@group
def resampling(a):
    spoiled = torch.where(a.image.abs() > 2.2, a.image.sqrt() * math.inf, a.image)  # NaNs and infinities.
    last = a.image.contiguous(memory_format=torch.channels_last)
    smooth = ((a.cube, "linear"), (spoiled, "bilinear"), (a.volume, "trilinear"), (spoiled, "bicubic"))
    nearest = itertools.product((a.cube, spoiled, last, a.volume), ("nearest", "nearest-exact"))
    # These leave the last axis at its size, double it, and shrink it.
    for (x, mode), scale in itertools.product((*smooth, *nearest), (1.15, 2.15, 0.7)):
        scales = (1.5, 2.0, scale)[2 - x.dim() :]
        yield from with_gradients(functools.partial(F.interpolate, scale_factor=scales, mode=mode), x)
    for x, mode in smooth:
        yield from with_gradients(functools.partial(F.interpolate, size=9, mode=mode, align_corners=True), x)
    yield F.interpolate(
        a.cube[None], scale_factor=(50.0, 1.2)
    )  # PyTorch has another kernel for large results.
    spoiled = F.pad(spoiled, (1, 0), value=math.nan)  # The first pixel stands in for those outside.
    grid = torch.cat([a.volume.flatten()[:146], a.edges[:9], a.edges[-5:]]).view(2, 8, 5, 2)
    for options in itertools.product(("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")):
        yield from (F.grid_sample(spoiled, grid, *options, corners) for corners in (False, True))


@group
def decomposed(a):
    wild, labels = a.edges.view(3, 5), torch.tensor([[3, 1, -1, 0], [0, 0, 2, 1], [-1, 2, 2, 2]])
    yield from (a.x.index_fill(1, -a.index, 7), a.x.index_fill(0, a.index - 3, a.scalar))
    yield F.max_unpool2d(*F.max_pool2d(a.image, 2, return_indices=True), 2)
    yield F.max_unpool3d(*F.max_pool3d(a.volume, 2, return_indices=True), 2, output_size=(4, 5, 4))
    yield from with_gradients(lambda x: F.multilabel_margin_loss(x, labels), a.x)
    yield from with_gradients(lambda x: F.multi_margin_loss(x, a.index, 2, 0.7, a.row, reduction="none"), a.x)
    yield from (F.multi_margin_loss(wild, a.index), F.multi_margin_loss(a.row, a.index[0], reduction="none"))
    yield from with_gradients(lambda x: F.smooth_l1_loss(x, x.detach().flip(0), reduction="none"), a.edges)
    yield from with_gradients(lambda x: F.soft_margin_loss(x, a.y), a.x)
    yield F.soft_margin_loss(a.x.half() * 20, a.y.half().sign(), reduction="none")
    yield from (F.binary_cross_entropy(a.x.sigmoid(), a.y.sigmoid()), torch.isin(a.edges, a.edges[-3:]))
    yield from with_gradients(lambda x: F.cross_entropy(x, a.index), a.x)
    yield from with_gradients(lambda x: F.gelu(x).tanh()[1:, 0] + x.sigmoid().mean(), a.x)
    yield from (F.pixel_shuffle(a.image, 2), F.normalize(a.x), a.x.lerp(a.y, 0.3), a.edges.nan_to_num())
    aten._assert_async.msg((a.index >= 0).all(), "a negative index")
