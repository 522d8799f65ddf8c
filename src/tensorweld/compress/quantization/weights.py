"""Rounds weights. Scales are symmetric, so that a pruned weight stays zero."""

import numpy as np

from tensorweld.ir.types import Array, DType

TINY = np.float32(1e-30)  # The least scale. Its reciprocal, times any level, is still finite.

_SHRINKINGS = (1.1, 1.0, 0.95, 0.9, 0.85)


def by_output(matrix: Array, paired: bool = False) -> tuple[Array, Array]:
    """The i8 levels of [..., channels, outputs], and a scale for each output.

    With `paired`, the levels of channels 2k and 2k + 1 sum to at most 128 in magnitude. Their products with
    unsigned bytes then sum within 16 bits, which x86's quickest instruction needs unless it has VNNI.
    """
    others = tuple(range(matrix.ndim - 1))
    reach = np.abs(matrix).max(others) / 127
    if paired and (even := matrix.shape[-2] // 2 * 2):
        halves = matrix[..., 0:even:2, :] / 2 + matrix[..., 1:even:2, :] / 2
        reach = np.maximum(reach, np.abs(halves).max(others) / 63.99)  # Rounded, the sum stays below 129.
    scales = np.maximum(reach, TINY)
    return np.rint(matrix / scales).astype(np.int8), scales


def by_block(matrix: Array, bits: int, block: int, importance: Array | None) -> tuple[Array, Array]:
    """The levels, and bf16 scales of shape [..., blocks, outputs]. `importance` weighs each channel's error.

    A scale's sign sends the block's largest weight to the negative end, which has one more level.
    """
    *window, channels, outputs = matrix.shape
    spare, dtype = -channels % block, DType.I4 if bits == 4 else DType.I8
    padded = np.pad(matrix, [*[(0, 0)] * len(window), (0, spare), (0, 0)])
    blocks = padded.reshape(*window, -1, block, outputs)
    weighing = np.ones(channels, np.float32) if importance is None else importance.astype(np.float32)
    weighing = np.pad(weighing, (0, spare)).reshape(-1, block, 1)
    low, high = blocks.min(-2, keepdims=True), blocks.max(-2, keepdims=True)
    full = np.where(high > -low, np.maximum(high, TINY), np.minimum(low, -TINY)) / dtype.limits[0]
    best, least = full, np.full(full.shape, np.inf, np.float32)
    for shrinking in _SHRINKINGS:
        scales = (full * shrinking).astype(DType.BF16.numpy).astype(np.float32)
        exact = blocks / scales
        misses = np.clip(np.rint(exact), *dtype.limits) - exact
        error = (misses * misses * weighing).sum(-2, keepdims=True) * (scales / full) ** 2
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    levels = np.clip(np.rint(blocks / best), *dtype.limits).astype(np.int8).reshape(*window, -1, outputs)
    return levels[..., :channels, :].astype(dtype.numpy), best[..., 0, :].astype(DType.BF16.numpy)


def widened(levels: Array, scales: Array, block: int | None) -> Array:
    """The weights that the levels stand for."""
    if block:
        scales = np.repeat(scales, block, axis=-2)[..., : levels.shape[-2], :]
    weights: Array = levels.astype(np.float32) * scales.astype(np.float32)
    return weights


def safe_top(levels: Array, bits: int) -> int:
    """The greatest level that activations may have, if no input is to overflow an i32 sum."""
    reach = np.abs(levels).reshape(-1, levels.shape[-1]).sum(0, dtype=np.int64).max()
    return min((1 << bits) - 1, DType.I32.limits[1] // max(int(reach), 1))
