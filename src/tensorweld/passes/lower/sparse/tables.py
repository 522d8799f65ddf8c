"""Writes a sparse matrix as the tables of a `SparseMatmul`."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensorweld.ir.types import Array


@dataclass(frozen=True, slots=True)
class Format:
    """`ops.SparseMatmul` explains the words."""

    along_rows: bool
    width: int
    block: int
    members: int
    slab: int
    chunk: int


class Tables(NamedTuple):
    weights: Array
    inputs: Array
    starts: Array
    owners: Array


def in_blocks(x: Array, axis: int, size: int) -> Array:
    """Splits an axis of a matrix in two, after filling it up with zeros."""
    if missing := -x.shape[axis] % size:
        x = np.pad(x, [(0, missing * (k == axis)) for k in range(x.ndim)])
    return x.reshape(*x.shape[:axis], -1, size, *x.shape[axis + 1 :])


def make_tables(matrix: Array, used: Array, form: Format) -> Tables:
    """From weights [outputs, depth], and which inputs each block uses: [blocks, depth].

    A group's members all take as many steps as the longest needs, and the others add zeros. So blocks are
    sorted by length before they are dealt out, which also lets the processor foresee where each loop ends.
    """
    used = in_blocks(in_blocks(used, 1, form.slab), 0, form.chunk).transpose(2, 0, 1, 3)
    lengths = np.count_nonzero(used, axis=-1)  # [slab, chunk, block]
    owners = np.argsort(-lengths, axis=-1, kind="stable")
    lengths = np.take_along_axis(lengths, owners, -1).reshape(-1)
    starts = np.concatenate([[0], np.cumsum(lengths[:: form.members])])
    slabs, chunks = np.arange(len(owners))[:, None, None], np.arange(owners.shape[1])[:, None]
    member, within = np.divmod(np.flatnonzero(used[slabs, chunks, owners]), form.slab)
    step = starts[member // form.members] + np.arange(len(member)) - (np.cumsum(lengths) - lengths)[member]
    slab, chunk, _ = np.unravel_index(member, owners.shape)
    block = chunk * form.chunk + owners.reshape(-1)[member]
    weights = np.zeros((max(1, starts[-1]), form.members, form.block), matrix.dtype)
    blocks = in_blocks(matrix, 0, form.block)
    weights[step, member % form.members] = blocks[block, :, slab * form.slab + within]
    inputs = np.zeros(weights.shape[:2], np.min_scalar_type(form.slab - 1))
    inputs[step, member % form.members] = within
    return Tables(weights, inputs, _compact(starts), _compact(owners.reshape(-1, form.members)))


def _compact(x: Array) -> Array:
    return x.astype(np.min_scalar_type(x.max()))
