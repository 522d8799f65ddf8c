"""Compiles CUDA source to a cubin with NVRTC, which needs neither a GPU nor its driver."""

from typing import Any, Final

from tensorweld.errors import DeviceError, InternalError, LimitError

# Each operation is rounded once, as IEEE 754 says, and subnormal numbers are kept.
_OPTIONS: Final = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")


def compile_cubin(source: str, capability: int) -> bytes:
    """`capability` is 80 for sm_80."""
    return compile_with_log(source, capability)[0]


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def check_capability(capability: int) -> None:
    (known,) = _call("nvrtcGetSupportedArchs")
    if capability not in known:
        major, minor = version()
        raise DeviceError(
            f"NVRTC {major}.{minor} cannot compile for sm_{capability}, "
            f"but only for {', '.join(f'sm_{x}' for x in known)}",
            fix='install releases of cuda-bindings and NVRTC that know this GPU, or use backend="opencl"',
        )


def compile_with_log(source: str, capability: int, *more: str) -> tuple[bytes, str]:
    """`more` are further options of NVRTC's."""
    check_capability(capability)
    options = [x.encode() for x in (f"--gpu-architecture=sm_{capability}", *_OPTIONS, *more)]
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"program.cu", 0, [], [])
    try:
        (status,) = _binding().nvrtcCompileProgram(program, len(options), options)
        log = _fetch("nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
        _check("nvrtcCompileProgram", status, log)
        return _fetch("nvrtcGetCUBIN", program), log
    finally:
        _call("nvrtcDestroyProgram", program)


def _fetch(name: str, program: object) -> bytes:
    (size,) = _call(name + "Size", program)
    data = bytearray(size)
    _call(name, program, data)
    return bytes(data)


def _binding() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _call(name: str, *arguments: object) -> list[Any]:
    try:
        status, *results = getattr(_binding(), name)(*arguments)
    except (ImportError, RuntimeError) as error:  # The library is looked for at the first call.
        problem = f"NVIDIA's compiler, NVRTC, cannot be loaded: {error}"
        raise DeviceError(problem, fix="pip install cuda-bindings nvidia-cuda-nvrtc") from error
    _check(name, status)
    return list(results)


def _check(name: str, status: Any, log: str = "") -> None:
    if status.name == "NVRTC_ERROR_COMPILATION":
        raise InternalError(f"NVRTC cannot compile the generated code:\n{log[:4000]}")
    if status.name == "NVRTC_ERROR_OUT_OF_MEMORY":
        raise LimitError("there is not enough memory to compile the program")
    if status:
        raise DeviceError(f"{name} failed with {status.name} {log[:1000]}".rstrip())
