"""The scoreboard's programs that have no loop, gradient or random bits, as a PyTorch user would write them.

Each takes the leaves of its workload's arguments.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.nn import functional

Tensor: TypeAlias = Any
TWINS: dict[str, Callable[..., Any]] = {"matmul": torch.matmul, "softmax": lambda x: x.softmax(-1)}


def twin(function: Callable[..., Any]) -> Callable[..., Any]:
    TWINS[function.__name__] = function
    return function


def _gelu(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


def _convolve(x: Tensor, kernel: Tensor, groups: int = 1) -> Tensor:
    y = functional.conv2d(x.permute(0, 3, 1, 2), kernel.permute(3, 2, 0, 1), padding="same", groups=groups)
    return y.permute(0, 2, 3, 1)


@twin
def bias_gelu(x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return _gelu(x + bias) + residual


@twin
def residual_layer_norm(x: Tensor, residual: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x + residual, x.shape[-1:], gain, bias)


@twin
def standardize_columns(x: Tensor) -> Tensor:
    return (x - x.mean(0)) / x.std(0, correction=0)


@twin
def harris_corners(image: Tensor) -> Tensor:
    def box(a: Tensor) -> Tensor:
        rows = a[:-2] + a[1:-1] + a[2:]
        return rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]

    dx, dy = image[1:-1, 2:] - image[1:-1, :-2], image[2:, 1:-1] - image[:-2, 1:-1]
    xx, yy, xy = box(dx * dx), box(dy * dy), box(dx * dy)
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


@twin
def n_body_forces(position: Tensor, mass: Tensor) -> Tensor:
    offset = position[None] - position[:, None]
    inverse = ((offset**2).sum(-1) + 0.01).rsqrt()
    return (offset * (mass * inverse**3)[..., None]).sum(1)


@twin
def black_scholes(spot: Tensor, strike: Tensor, years: Tensor) -> Tensor:
    spread, cdf = 0.3 * years.sqrt(), torch.special.ndtr
    d1 = ((spot / strike).log() + 0.065 * years) / spread
    return spot * cdf(d1) - strike * (-0.02 * years).exp() * cdf(d1 - spread)


@twin
def mlp_one_sample(*leaves: Tensor) -> Tensor:
    *hidden, weights, bias, x = leaves
    for w, b in zip(hidden[::2], hidden[1::2], strict=True):
        x = (x @ w + b).relu()
    return (x @ weights + bias).softmax(-1)


@twin
def causal_attention(*qkv: Tensor) -> Tensor:
    by_head = (x.transpose(0, 1)[None] for x in qkv)
    return functional.scaled_dot_product_attention(*by_head, is_causal=True)[0].transpose(0, 1)  # type: ignore[misc]


@twin
def residual_conv_block(x: Tensor, first: Tensor, second: Tensor, bias: Tensor) -> Tensor:
    return (x + _convolve((_convolve(x, first) + bias).relu(), second)).relu()


@twin
def mobile_conv_block(x: Tensor, expand: Tensor, depthwise: Tensor, project: Tensor) -> Tensor:
    expanded = functional.relu6(_convolve(x, expand))
    return x + _convolve(functional.relu6(_convolve(expanded, depthwise, expand.shape[-1])), project)


@twin
def transformer_block(x: Tensor, qkv: Tensor, out: Tensor, up: Tensor, down: Tensor) -> Tensor:
    q, k, v = (_norm(x) @ qkv).reshape(len(x), 36, -1).chunk(3, 1)
    x = x + causal_attention(q, k, v).reshape(x.shape) @ out
    return x + _gelu(_norm(x) @ up) @ down


@twin
def graph_message_passing(nodes: Tensor, senders: Tensor, receivers: Tensor, weight: Tensor) -> Tensor:
    return torch.zeros_like(nodes).index_add(0, receivers, nodes[senders] * weight[:, None])


@twin
def nucleus_mass(logits: Tensor) -> tuple[Tensor, Tensor]:
    return logits.softmax(-1).sort(descending=True).values.cumsum(-1), logits.topk(40).values
