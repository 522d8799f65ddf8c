"""Calls NVIDIA's driver, and checks what each call returns."""

from typing import Any

from cuda.bindings import driver as _driver

from tensorweld.errors import DeviceError

driver: Any = _driver


class DriverError(DeviceError):
    def __init__(self, function: str, status: Any) -> None:
        self.status = str(getattr(status, "name", status))
        super().__init__(f"CUDA's {function} failed with {self.status}")


def call(function: str, *arguments: object) -> Any:
    """Gives the function's one output, if it has one."""
    try:
        status, *outputs = getattr(driver, function)(*arguments)
    except RuntimeError as error:  # The library and its functions are looked for at their first use.
        raise DeviceError(
            f"NVIDIA's driver is missing or too old: {error}",
            fix='install one for CUDA 13 or later, or use backend="opencl" or "cpu"',
        ) from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(function, status)
    return outputs[0] if outputs else None
