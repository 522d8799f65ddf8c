"""The tables of a `SparseMatmul`, and estimates of its cycles in each format and as a dense product."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np

from tensorweld.backends.cpu.lowering.panels import Machine, register_tile
from tensorweld.ir.types import Array, DType
from tensorweld.target import dot_steps

BLOCKS: Final = 1, 2, 4, 8, 16, 32, 64
_CHUNK: Final = 128  # Outputs. Threads share out whole chunks.
_TILES: Final = 3  # How many usually do.
_MOST_MEMBERS: Final = 4
_SUMS: Final = 6  # Vectors of them keep the multipliers busy.
_LONGEST_SLAB: Final = 2048  # Longer sums would lose accuracy.
_BYTE_SLAB: Final = 256
_L1_SHARE: Final = 0.9  # That a slab can keep.

# In cycles.
_NEAR_BYTE: Final = 1 / 32
_MISSED_BYTE: Final = 1 / 64  # Of a slab that has left the first-level cache.
_FAR_BYTE: Final = 1 / 9
_GROUP: Final = 16
_SUM: Final = 3  # Adding a vector to those in memory.
_COPY: Final = 3  # Of a vector.
_TRANSPOSING: Final = 0.6  # An element.
_START: Final = 400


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


@dataclass(frozen=True, slots=True)
class Problem:
    rows: int
    depth: int
    outputs: int
    dtype: DType  # Of the sums.
    weight_dtype: DType  # In the tables.
    # Whether the operand is transposed before the kernel, which needs rows that fill vectors. That is done
    # once for all the kernel's tiles, and cancels between layers.
    packs: bool
    machine: Machine

    @property
    def lanes(self) -> int:
        return self.machine.target.lanes(self.dtype)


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


def dense_cycles(p: Problem, dtype: DType, is_narrow: bool, stored_bytes: int, share: float) -> float:
    """Errs on the low side. `is_narrow` says that the processor's products of narrow integers apply."""
    target = p.machine.target
    step = dot_steps(target)[0 if is_narrow else -1]
    instructions, group = (1, 1) if dtype.is_float else (step.instructions, step.group)
    if not target.vector_bytes:  # One instruction at a time, and a tile's loads are shared by its sums.
        return share * p.rows * p.depth * p.outputs * (instructions + 1 / min(p.rows, 3) + 1 / 4) / group
    sides = (p.rows, p.outputs), (p.outputs, p.rows)
    tiled = min(register_tile(*side, dtype, target, None, instructions).cycles for side in sides)
    plain = p.rows * p.outputs / target.lanes(dtype) * max(1, instructions / 2)
    byte = _FAR_BYTE if p.machine.is_cold else _NEAR_BYTE
    return max(share * min(tiled, plain) * p.depth / group, stored_bytes * byte)


def best_format(p: Problem, densities: Mapping[int, float]) -> Format:
    """`densities` has the share of blocks that are not all zeros, for each size of block."""

    def cycles(form: Format) -> float:
        steps = _expected_steps(p, form, densities[form.block])
        return product_cycles(p, form, steps) + moving_cycles(p, form)

    return min((form for block in densities for form in _formats(p, block)), key=cycles)


def _formats(p: Problem, block: int) -> Iterator[Format]:
    target = p.machine.target
    registers = target.registers_for(p.dtype)
    narrow = [width for width in (2, 4, 8) if width < p.lanes]
    is_few = p.lanes == 1 or p.rows < 2 * p.lanes
    widths = [(False, width) for width in (1, 2, 3, 4) if width <= p.rows and is_few]
    if p.lanes > 1 and p.rows > 1:
        widths += [(True, width) for width in (*narrow, *range(p.lanes, 5 * p.lanes, p.lanes))]
    for along_rows, width in widths:
        sums, inputs, weights = _vectors(p, along_rows, width, block)
        if sums + min(inputs, weights) + 2 > registers:
            continue
        members = 1
        while members < _MOST_MEMBERS and members * sums < _SUMS and 2 * members * sums + 4 <= registers:
            members *= 2
        blocks = -(-p.outputs // block)
        chunk = -(-_even_part(blocks, max(_CHUNK // block, members)) // members) * members
        fitting = target.l1_bytes // (width * p.dtype.itemsize)
        for longest in (_BYTE_SLAB, fitting, _LONGEST_SLAB) if p.lanes > 1 else (_BYTE_SLAB,):
            vectors = max(1, min(longest, _LONGEST_SLAB) // p.lanes)
            slab = _even_part(-(-p.depth // p.lanes), vectors) * p.lanes
            yield Format(along_rows, width, block, members, slab, chunk)


def _even_part(total: int, most: int) -> int:
    return -(-total // -(-total // most))


def _vectors(p: Problem, along_rows: bool, width: int, block: int) -> tuple[int, int, int]:
    """How many registers of sums, of inputs and of weights one member's step takes."""
    inputs, weights = (-(-width // p.lanes), block) if along_rows else (width, -(-block // p.lanes))
    return inputs * weights, inputs, weights


def _groups(p: Problem, form: Format) -> int:
    return -(-p.depth // form.slab) * -(-p.outputs // (form.chunk * form.block)) * form.chunk // form.members


def _expected_steps(p: Problem, form: Format, density: float) -> float:
    """Sorted by length, a chunk's blocks need about as much filling up as its longest and shortest differ."""
    length = density * form.slab
    filling = 2.5 * math.sqrt(length * (1 - density)) * (form.members - 1) / form.chunk
    return _groups(p, form) * (length + filling)


def product_cycles(p: Problem, form: Format, steps: float) -> float:
    """For all that the kernel does."""
    target, size = p.machine.target, p.dtype.itemsize
    sums, inputs, weights = _vectors(p, form.along_rows, form.width, form.block)
    whole = 3 if target.vector_bytes else 1  # Instructions to multiply and add integers.
    multiplying = sums * (1 if target.has_fma(p.dtype) else 2 if p.dtype.is_float else whole)
    groups, panels = _groups(p, form), -(-p.rows // form.width)
    if not target.vector_bytes:
        each = form.members * (multiplying + inputs + weights * (1 + _widening(p)) + 1) + 3
        group = form.members * (4 * sums + 2) + 8
        return panels * (steps * each + groups * group + 3 * form.width * (p.depth + p.outputs))
    widening = _widening(p) * weights * (1.5 if form.along_rows else 2)
    loads = inputs + weights + 1
    issued = multiplying + widening + weights + 3 + (inputs if weights > 1 else 0)
    missing = max(0.0, 1 - target.l1_bytes * _L1_SHARE / (form.slab * form.width * size))
    loading = loads / 2 + missing * form.width * size * _MISSED_BYTE
    member = max(loading, (multiplying + widening) / 2, issued / 3.5) + loads / 32
    step = max(form.members * member + 1, 4)
    table_bytes = steps * form.members * (form.block * p.weight_dtype.itemsize + 1 + (form.slab > _BYTE_SLAB))
    work = steps * step + groups * (_GROUP + form.members * sums * _SUM)
    first = _FAR_BYTE if p.machine.is_cold or table_bytes > target.l2_bytes else _NEAR_BYTE
    again = _FAR_BYTE if table_bytes > target.l2_bytes / 2 else _NEAR_BYTE
    copies = (p.depth + p.outputs) * (inputs if form.along_rows else form.width / p.lanes) * _COPY
    others = (panels - 1) * _overlapped(work, table_bytes * again)
    return _overlapped(work, table_bytes * first) + others + panels * copies


def _overlapped(work: float, waiting: float) -> float:
    return max(work, waiting) + min(work, waiting) / 3


def _widening(p: Problem) -> int:
    return int(p.dtype.is_float and p.weight_dtype is not p.dtype)


def moving_cycles(p: Problem, form: Format) -> float:
    """For what happens around the kernel."""
    if not form.along_rows:
        return _START
    times = 1 if p.packs else min(_TILES, -(-p.outputs // _CHUNK))
    each = _TRANSPOSING * p.lanes / min(p.lanes, form.width)
    return _START + (p.rows + -p.rows % form.width) * (times * p.depth + p.outputs) * min(each, 2)
