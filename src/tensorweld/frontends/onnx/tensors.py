"""Turns a model's stored tensors into constants. A large one stays in its file until it is needed."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tensorweld.frontends.files import DataFile, Extent, ModelFiles
from tensorweld.frontends.limits import check_shape
from tensorweld.frontends.onnx.dtypes import dtype_of
from tensorweld.frontends.onnx.wire import LARGE, LEFT_IN_FILE, damaged
from tensorweld.frontends.packing import packed_bytes, unpack
from tensorweld.ir import ops
from tensorweld.ir.types import Array, DType, Kind, TensorType

_EXTERNAL = 1  # TensorProto.DataLocation
_FIELDS: Mapping[DType, tuple[str, type]] = {
    DType.F32: ("float_data", np.float32),
    DType.C64: ("float_data", np.float32),
    DType.F64: ("double_data", np.float64),
    DType.C128: ("double_data", np.float64),
    DType.I64: ("int64_data", np.int64),
    DType.U32: ("uint64_data", np.uint32),
    DType.U64: ("uint64_data", np.uint64),
}


def read_tensor(proto: Any, files: ModelFiles | None) -> ops.Constant:
    """A tensor in a schema has no files."""
    type = _type(proto.data_type, proto.dims, proto.name)
    entries = {entry.key: entry.value for entry in proto.external_data}
    if files and LEFT_IN_FILE in entries:
        offset, _, length = str(entries[LEFT_IN_FILE]).partition(" ")
        return _stored(proto.name, type, files.own, offset, length)
    if files and proto.data_location == _EXTERNAL:
        file = files.external(str(entries.get("location", "")))
        length = entries.get("length", str(packed_bytes(type.size, type.dtype)))
        return _stored(proto.name, type, file, entries.get("offset", "0"), length)
    data = proto.raw_data if proto.HasField("raw_data") else _listed(proto, type.dtype)
    _check_length(proto.name, type, len(data))
    return ops.Constant.of(_decode(data, type))


def read_sparse(proto: Any, files: ModelFiles | None) -> ops.Constant:
    """The indices are flat, or have a column for each axis."""
    values, indices = (read_tensor(part, files).array for part in (proto.values, proto.indices))
    type = _type(proto.values.data_type, proto.dims, proto.values.name)
    try:
        dense = np.zeros(type.shape, values.dtype)
        dense.flat[np.ravel_multi_index(tuple(indices.T), type.shape) if indices.ndim > 1 else indices] = (
            values
        )
    except (IndexError, TypeError, ValueError, MemoryError):
        raise damaged(f"the indices of the sparse tensor {proto.values.name!r} do not fit {type}") from None
    return ops.Constant.of(dense)


def _type(code: int, dims: Any, name: str) -> TensorType:
    type = TensorType(dtype_of(code), tuple(dims))
    if any(size < 0 for size in type.shape):
        raise damaged(f"the tensor {name!r} has a negative size")
    check_shape(type.shape, type.dtype.itemsize)
    return type


def _stored(name: str, type: TensorType, file: DataFile, offset: str, length: str) -> ops.Constant:
    if not all(re.fullmatch("[0-9]{1,18}", str(number)) for number in (offset, length)):
        raise damaged(f"the data of the tensor {name!r} has the offset {offset!r} and the length {length!r}")
    span = int(offset), int(length)
    _check_length(name, type, span[1])
    if span[1] < LARGE:
        return ops.Constant.of(_decode(file.read(*span), type))
    extent = file.extent(*span)
    return ops.Constant(type, extent.digest, partial(_load, extent, type))


def _load(extent: Extent, type: TensorType) -> Array:
    return _decode(extent.read().data, type)


def _listed(proto: Any, dtype: DType) -> bytes:
    """The raw form of elements that are stored as a list. Narrow ones are there as their bits."""
    if dtype in _FIELDS:
        field, scalar = _FIELDS[dtype]
        return (
            np.array(getattr(proto, field), np.uint64 if scalar is np.uint32 else scalar)
            .astype(scalar)
            .tobytes()
        )
    return (
        np.array(proto.int32_data, np.int32)
        .astype(DType.sized(Kind.SIGNED, 8 * dtype.itemsize).numpy)
        .tobytes()
    )


def _check_length(name: str, type: TensorType, length: int) -> None:
    if length != packed_bytes(type.size, type.dtype):
        raise damaged(f"the tensor {name!r} is {type}, but has {length:,} bytes of data")


def _decode(data: bytes | memoryview, type: TensorType) -> Array:
    raw: Array = np.frombuffer(data, np.uint8)
    if type.dtype.is_sub_byte:
        raw = unpack(raw, type.dtype.bits, type.size)
    elif type.dtype is DType.BOOL:
        raw = raw != 0
    return raw.view(type.dtype.numpy).reshape(type.shape)
