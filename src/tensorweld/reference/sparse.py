"""What a sparse product means. Floats are summed in double precision and rounded once."""

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.types import Array
from tensorweld.reference.numbers import dtype_of, narrow, wide


def sparse_matmul(
    op: ops.SparseMatmul, x: Array, weights: Array, inputs: Array, starts: Array, owners: Array
) -> Array:
    features = wide(x if op.rows_last else x.T)
    weights = np.sign(weights) if op.signs else weights
    members, block = weights.shape[1:]
    chunks = -(-op.outputs // (op.chunk * block))
    sums = np.zeros((chunks, op.chunk, block, features.shape[1]), features.dtype)
    for group, blocks in enumerate(owners):
        slab, chunk = divmod(group // (op.chunk // members), chunks)
        steps = slice(int(starts[group]), int(starts[group + 1]))
        read = features[slab * op.slab + inputs[steps].astype(np.intp)]
        sums[chunk, blocks] += np.einsum("smb,smr->mbr", weights[steps].astype(features.dtype), read)
    result = narrow(sums.reshape(-1, features.shape[1])[: op.outputs], dtype_of(x))
    return result if op.rows_last else result.T
