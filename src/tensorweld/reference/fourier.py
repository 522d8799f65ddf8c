"""Fourier transforms, computed in double precision and rounded once."""

import numpy as np

from tensorweld.ir import ops
from tensorweld.ir.types import Array, TensorType


def fft(op: ops.Fft, x: Array) -> Array:
    (type,) = op.infer([TensorType.of(x)], ())
    if not x.size:
        return np.zeros(type.shape, type.dtype.numpy)
    transform = getattr(np.fft, f"{op.kind.lower()}n")
    wide: Array = transform(x.astype(np.result_type(x, np.float64)), op.lengths, range(-len(op.lengths), 0))
    return wide.astype(type.dtype.numpy)


def stockham(op: ops.Stockham, table: Array, *parts: Array) -> list[Array]:
    z = parts[0].astype(np.float64) if op.kind == "RFFT" else parts[0] + 1j * parts[1].astype(np.float64)
    z = np.moveaxis(getattr(np.fft, op.kind.lower())(z, op.length, op.axis) * op.scale, op.axis, op.to)
    return [part.astype(table.dtype) for part in ([z] if op.kind == "HFFT" else [z.real, z.imag])]
