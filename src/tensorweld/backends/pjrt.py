"""The pjrt back end. It is an ordinary plug-in, which reaches a device through jaxlib."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorweld import plugin
from tensorweld.backends.gpu.runtime.device import DEVICE_VARIABLE, choose
from tensorweld.errors import DeviceError, LimitError, TensorweldError, UnsupportedError


def _compile(module: plugin.Module) -> plugin.Function:
    jax, client, device, options = _open()
    try:
        loaded = client.compile_and_load(module.text, [device], options)
    except jax.errors.JaxRuntimeError as error:
        problem = f"the PJRT client for {client.platform} cannot compile the program: {str(error)[:2000]}"
        raise UnsupportedError(problem, fix='use backend="cpu"') from error

    def place(arrays: Sequence[Any]) -> list[Any]:
        with jax.enable_x64(True):  # Otherwise JAX would narrow 64-bit types.
            return [jax.device_put(x, device) for x in arrays]

    weights = place(module.weights)

    def call(*arrays: Any) -> list[Any]:
        try:
            with jax.enable_x64(True):
                return [np.asarray(x) for x in loaded.execute([*place(arrays), *weights])]
        except jax.errors.JaxRuntimeError as error:
            raise _failure(str(error), device) from error

    return call


def _failure(message: str, device: Any) -> TensorweldError:
    kind = LimitError if message.startswith("RESOURCE_EXHAUSTED") else DeviceError
    return kind(f"the PJRT device {device} failed: {message[:2000]}")


def _open() -> tuple[Any, Any, Any, Any]:
    """JAX chooses the client, by JAX_PLATFORMS and the plug-ins that are installed."""
    try:
        import jax
        from jax.extend.backend import get_backend, get_compile_options
    except ImportError as error:
        raise DeviceError(f"the pjrt back end needs JAX: {error}", fix="pip install jax") from error
    try:
        client = get_backend()
    except (RuntimeError, AssertionError) as error:
        raise DeviceError(f"JAX cannot open a PJRT client: {error}", fix="check JAX_PLATFORMS") from error
    devices = client.local_devices()
    device = devices[choose("pjrt", list(map(str, devices)), os.environ.get(DEVICE_VARIABLE, "").strip())]
    options = get_compile_options(1, 1, device_assignment=np.array([[device.id]]))
    options.env_option_overrides = [
        ("xla_allow_excess_precision", False),  # Each narrow op must round its result.
        ("xla_disable_hlo_passes", "algsimp"),  # Its rules lose NaNs, and ours have already run.
    ]
    return jax, client, device, options


PJRT = plugin.backend(_compile)
