"""Finds and opens devices."""

import importlib
import os
from collections.abc import Mapping
from typing import Final

from tensorweld.errors import ArgumentError, DeviceError
from tensorweld.runtime.gpu.device import DEVICE_VARIABLE, Device, choose, forked
from tensorweld.runtime.locks import ProcessLock

_PACKAGES: Final[Mapping[str, str]] = {"cuda": "cuda.bindings.driver", "opencl": "pyopencl"}
_DISTRIBUTIONS: Final[Mapping[str, str]] = {"cuda": "cuda-bindings nvidia-cuda-nvrtc", "opencl": "pyopencl"}

_chosen: dict[tuple[str, str], Device] = {}  # By back end and the value of the variable.
_opened: dict[tuple[str, int], Device] = {}
_first_users: dict[str, int] = {}  # The process that started each driver.
_lock = ProcessLock()


def open_device(backend: str) -> Device:
    """The same object each time, for "cuda" or "opencl"."""
    if not isinstance(backend, str) or backend not in _PACKAGES:
        raise ArgumentError(f"the back end {backend!r} has no device", fix='name "cuda" or "opencl"')
    if _first_users.get(backend, os.getpid()) != os.getpid():
        raise forked(backend)
    key = backend, os.environ.get(DEVICE_VARIABLE, "").strip()
    if key not in _chosen:
        with _lock.own():
            _chosen[key] = _open(*key)
    return _chosen[key]


def _open(backend: str, wanted: str) -> Device:
    try:
        importlib.import_module(_PACKAGES[backend])
    except ImportError as error:
        raise DeviceError(
            f"the {backend} back end needs a package that cannot be imported: {error}",
            fix=f"pip install {_DISTRIBUTIONS[backend]}",
        ) from error
    driver = importlib.import_module(f"tensorweld.runtime.gpu.{backend}")
    names = driver.device_names()
    _first_users[backend] = os.getpid()
    at = choose(backend, names, wanted)
    if (backend, at) not in _opened:
        _opened[backend, at] = driver.open_device(at)
    return _opened[backend, at]
