"""Builds the CUDA dialect's source with g++, and runs it on the processor.

Barriers, shuffles and tile products work. These raise `KernelError`: a misaligned access, one outside shared
memory, a race on shared memory, and a barrier or shuffle that only some threads reach. It shows that the source
means what it should, and nothing about what NVIDIA's compiler or hardware make of it.
"""

import ctypes
import functools
import re
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

import pytest

_HERE = Path(__file__).parent
_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\((\d+)(?:, 1)?\)\s+)?(\w+)\(([^)]*)\)")
_FLAGS = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-U_FORTIFY_SOURCE",
    "-w",
)
_lock = threading.RLock()  # There is one set of fibres.


class KernelError(Exception):
    pass


class Module:
    def __init__(self, library: ctypes.CDLL, kernels: Sequence[tuple[str, str, str]]) -> None:
        self._library = library
        self.parameters = {name: parameters.count("*") for _, name, parameters in kernels}
        self.max_threads = {name: int(bound or 1024) for bound, name, _ in kernels}

    def launch(
        self,
        name: str,
        blocks: int,
        threads: int,
        shared_bytes: int,
        pointers: Sequence[int],
        sizes: Sequence[int] | None = None,
    ) -> None:
        """`pointers` are addresses. Given the bytes that each has, an access outside them is an error too."""
        count = self.parameters[name]
        if len(pointers) != count or threads > self.max_threads[name]:
            raise KernelError(f"{name} takes {count} pointers and at most {self.max_threads[name]} threads")
        function = self._library[f"call_{name}"]
        addresses = (ctypes.c_void_p * count)(*pointers)
        limits = None if sizes is None else (ctypes.c_longlong * count)(*sizes)
        with _lock:
            problem = _runtime()[1].launch(function, blocks, threads, shared_bytes, count, addresses, limits)
            if problem:
                raise KernelError(f"{name}, {problem.decode()}")


@functools.lru_cache(maxsize=64)
def build(source: str, flags: tuple[str, ...] = ("-O1",)) -> Module:
    kernels = _KERNEL.findall(source)
    calls = [
        f'extern "C" void call_{name}(shim::Pointer* p) '
        f"{{ {name}({', '.join(f'p[{at}]' for at in range(parameters.count('*')))}); }}"
        for _, name, parameters in kernels
    ]
    # Before sm_80 these two are plain C++, which is used as it is.
    ptx = [f"-DSHIM_HAS_{name.upper()}_F32" for name in ("min", "max") if f"{name}.NaN.f32" in source]
    with _lock:
        folder = Path(_runtime()[0].name)
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".cpp", mode="w") as file:
        file.write("\n".join([source, *calls]))
        file.flush()
        header = "-include", _HERE / "cuda_on_cpu.h"
        path = Path(file.name).with_suffix(".so")
        # Otherwise a kernel that is named `select` or `div` would be the C library's.
        return Module(
            _compile(path, *flags, *ptx, *header, file.name, folder / "fibres.so", "-Wl,-Bsymbolic"), kernels
        )


@functools.cache
def _runtime() -> tuple[tempfile.TemporaryDirectory, ctypes.CDLL]:
    folder = tempfile.TemporaryDirectory(prefix="cuda_on_cpu")
    library = _compile(Path(folder.name, "fibres.so"), "-O2", _HERE / "cuda_on_cpu.cpp")
    library.launch.restype = ctypes.c_char_p
    return folder, library


def _compile(path: Path, *arguments: object) -> ctypes.CDLL:
    if not shutil.which("g++"):
        pytest.skip("could not import a C++ compiler: there is no g++")
    result = subprocess.run(
        ["g++", *_FLAGS, *map(str, arguments), "-o", path], capture_output=True, text=True
    )
    if result.returncode:
        raise KernelError(f"g++ cannot build the source:\n{result.stderr[:4000]}")
    return ctypes.CDLL(str(path))
