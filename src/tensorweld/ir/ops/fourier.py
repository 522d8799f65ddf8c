"""Fourier transforms."""

from dataclasses import dataclass

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.ir.graph import Op, Regions, Types
from tensorweld.ir.ops.checks import exactly
from tensorweld.ir.types import DType, Kind, Shape, TensorType


@dataclass(frozen=True, slots=True)
class Fft(Op):
    """The FFT, IFFT, RFFT or IRFFT over the last axes, which have these lengths in the time domain."""

    kind: str
    lengths: Shape

    def infer(self, operands: Types, regions: Regions) -> Types:
        (x,), kind, lengths = exactly(1, operands), self.kind, self.lengths
        if kind not in ("FFT", "IFFT", "RFFT", "IRFFT"):
            raise UnsupportedError(f"there is no Fourier transform called {kind}")
        if x.dtype not in ((DType.F32, DType.F64) if kind == "RFFT" else (DType.C64, DType.C128)):
            raise ShapeError(f"{kind} is not defined for {x.dtype}")
        if not 1 <= len(lengths) <= x.rank or min(lengths) < 0:
            raise ShapeError(f"cannot transform {x} with lengths {list(lengths)}")
        whole = x.shape[: -len(lengths)] + lengths
        half = (*whole[:-1], lengths[-1] // 2 + 1 if lengths[-1] else 0)
        expected = half if kind == "IRFFT" else whole
        if x.shape != expected:
            raise ShapeError(
                f"{kind} with lengths {list(lengths)} needs a shape of {list(expected)}, not {x}"
            )
        dtype = x.dtype.real if kind == "IRFFT" else DType.sized(Kind.COMPLEX, 2 * x.dtype.real.bits)
        return [TensorType(dtype, half if kind == "RFFT" else whole)]
