"""ONNX's element types, by their numbers in `TensorProto.DataType`."""

from typing import Final

from tensorweld.errors import UnsupportedError
from tensorweld.ir.types import DType

DTYPES: Final = {
    1: DType.F32,
    2: DType.U8,
    3: DType.I8,
    4: DType.U16,
    5: DType.I16,
    6: DType.I32,
    7: DType.I64,
    9: DType.BOOL,
    10: DType.F16,
    11: DType.F64,
    12: DType.U32,
    13: DType.U64,
    14: DType.C64,
    15: DType.C128,
    16: DType.BF16,
    17: DType.F8E4M3FN,
    18: DType.F8E4M3FNUZ,
    19: DType.F8E5M2,
    20: DType.F8E5M2FNUZ,
    21: DType.U4,
    22: DType.I4,
    23: DType.F4E2M1FN,
    24: DType.F8E8M0FNU,
    25: DType.U2,
    26: DType.I2,
}
CODES: Final = {dtype: code for code, dtype in DTYPES.items()}
_OTHERS: Final = {8: "string", 27: "float6e2m3", 28: "float6e3m2"}


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise UnsupportedError(f"the element type {_OTHERS.get(code, code)} is not supported")
    return DTYPES[code]
