"""Shares memory between PyTorch's tensors and NumPy's arrays."""

from typing import Any, Final, TypeAlias

import numpy as np
import torch

from tensorweld.frontends.aten.layouts import Layout
from tensorweld.ir.types import Array, DType

TorchTensor: TypeAlias = Any

_NOT_NUMPYS_OWN: Final = 2  # The `isbuiltin` of bfloat16. Naming it would import ml_dtypes, slowly.


class _Exported:
    """`Tensor.numpy` would forbid resizing the tensor ever after, and `Tensor.__dlpack__` is slow."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: TorchTensor) -> None:
        self._tensor = tensor

    def __dlpack__(self, **_: object) -> Any:
        return torch._C._to_dlpack_versioned(self._tensor)


def to_array(tensor: TorchTensor) -> Any:
    """A tensor on a GPU becomes a DeviceArray, which cannot have gaps."""
    # Autograd passes gradients that are only flagged as zero or as negated, and DLPack drops the flags.
    if tensor._is_zerotensor() or tensor.is_neg():
        tensor = tensor.clone()
    if tensor.is_cuda:
        from tensorweld.runtime.gpu.arrays import to_device

        return to_device(tensor.detach().contiguous())
    if tensor.dtype is torch.bfloat16:
        return np.from_dlpack(_Exported(tensor.view(torch.int16))).view(DType.BF16.numpy)
    return np.from_dlpack(_Exported(tensor))


def memory_of(tensor: TorchTensor, span: int) -> Any:
    """The flat memory behind a strided tensor."""
    return to_array(tensor.as_strided((span,), (1,)))


def to_tensor(array: Array, layout: Layout | None = None) -> TorchTensor:
    """With a layout, the array is the tensor's memory."""
    if layout:
        strides = [stride * array.itemsize for stride in layout.strides]
        array = np.ndarray(layout.shape, array.dtype, array.reshape(-1).view(np.uint8), strides=strides)
    if array.dtype.isbuiltin == _NOT_NUMPYS_OWN:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def from_device(device: Any, layout: Layout, result: Any) -> TorchTensor:
    """The result of a program with tensors on a GPU. If the layout is dense, it is the tensor's memory."""
    values = (to_tensor(result) if isinstance(result, np.ndarray) else torch.from_dlpack(result)).to(device)
    if layout.is_dense and layout.span:
        return values.as_strided(layout.shape, layout.strides)
    return torch.empty_strided(layout.shape, layout.strides, dtype=values.dtype, device=device).copy_(values)
