"""What CUDA C++ and OpenCL C spell differently."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from tensorweld.backends.gpu.kernels.context import Grid
from tensorweld.backends.gpu.target import Gpu
from tensorweld.ir.types import DType
from tensorweld.schedule.buffer import Space


class Dialect(ABC):
    """A kernel's buffers are the byte pointers `p0`, `p1` and so on, and `shared`.

    Types and functions have the same names in both: `u8`, `f32x4`, `floor_f64`.
    """

    prelude: str
    function: str  # What a function's definition starts with,
    routine: str  # that of one which is kept out of line,
    table: str  # and a constant table's.
    long_suffix: str  # Of a 64-bit literal.
    block: str
    thread: str
    barrier: str
    builtins: Mapping[str, str]  # The language's own name for a function.
    helpers: Mapping[str, str]  # The definition of a function that the language lacks.

    @abstractmethod
    def typedef(self, name: str, dtype: DType, lanes: int) -> str:
        """Buffers are untyped, so that an access of any type may alias one of any other."""

    @abstractmethod
    def head(self, name: str, grid: Grid) -> tuple[str, list[str]]:
        """A kernel's signature and first lines."""

    @abstractmethod
    def load(self, type: str, space: Space, base: str, offset: str) -> str: ...

    @abstractmethod
    def store(self, type: str, space: Space, base: str, offset: str, value: str) -> str: ...

    @abstractmethod
    def pack(self, type: str, lanes: Sequence[str]) -> str: ...


# CUDA C++, for NVRTC with no headers. It must be compiled with `--fmad=false`.
#
# All that only a GPU can do is in macros and small functions under `#ifdef __CUDACC__`. So with other
# definitions of those, any C++ compiler can build the same source.

_FUNCTION = "static __device__ __forceinline__"
_PRELUDE = """\
#ifdef __CUDACC__
#define LOAD(type, base, offset) (*(const type*)(base + (offset)))
#define STORE(type, base, offset, value) (*(type*)(base + (offset)) = value)
extern __shared__ __align__(16) unsigned char shared[];
#endif"""

_CUDA_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_VECTORS = {
    DType.I32: "int",
    DType.U32: "uint",
    DType.F32: "float",
    DType.I64: "longlong",
    DType.U64: "ulonglong",
    DType.F64: "double",
}
_MATH = "fabs", "fma", "sqrt", "floor", "ceil", "trunc", "rint"
_CUDA_BUILTINS = {
    **{f"{name}_f32": f"{name}f" for name in _MATH},
    **{f"{name}_f64": name for name in _MATH},
    # Unlike a cast, these are defined for every float.
    **{
        f"{ours}_of_{real}": f"__{source}2{theirs}_rz"
        for real, source in (("f32", "float"), ("f64", "double"))
        for ours, theirs in (("i32", "int"), ("u32", "uint"), ("i64", "ll"), ("u64", "ull"))
    },
    "bits_of_f32": "__float_as_uint",
    "bits_of_f64": "(u64)__double_as_longlong",
    "f32_of_bits": "__uint_as_float",
    "f64_of_bits": "__longlong_as_double",
    "popcount_u32": "__popc",
    "popcount_u64": "__popcll",
    "clz_u32": "__clz",
    "clz_u64": "__clzll",
}


def _ptx(signature: str, *lines: str) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"#ifdef __CUDACC__\n{_FUNCTION} {signature} {{\n{body}}}\n#endif"


def _tile_product(name: str, depth: int, factor: str) -> str:
    sum, ptx_sum, register = ("i32", "s32", "r") if factor == "s8" else ("f32", "f32", "f")
    sums, words = ("c0", "c1", "c2", "c3"), ("a0", "a1", "a2", "a3", "b0", "b1")
    parameters = ", ".join([*(f"{sum}* {c}" for c in sums), *(f"u32 {word}" for word in words)])
    return _ptx(
        f"void {name}({parameters})",
        f'asm volatile("mma.sync.aligned.m16n8k{depth}.row.col.{ptx_sum}.{factor}.{factor}.{ptx_sum} "',
        '    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"',
        "    : " + ", ".join(f'"+{register}"(*{c})' for c in sums),
        "    : " + ", ".join(f'"r"({word})' for word in words) + ");",
    )


def _tile_load(name: str, way: str) -> str:
    return _ptx(
        f"void {name}(u32* r0, u32* r1, u32* r2, u32* r3, u8* base, i64 offset)",
        f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{way}.shared.b16 {{%0, %1, %2, %3}}, [%4];"',
        '    : "=r"(*r0), "=r"(*r1), "=r"(*r2), "=r"(*r3)',
        '    : "r"((u32)__cvta_generic_to_shared(base) + (u32)offset) : "memory");',
    )


def _exchange(type: str) -> str:
    shuffled = "__shfl_xor_sync(0xffffffffu, x, distance)"
    return f"{_FUNCTION} {type} exchange_{type}({type} x, int distance) {{ return {shuffled}; }}"


_CUDA_HELPERS = {
    "from_half": _ptx(
        "f32 from_half(u16 x)", "f32 y;", 'asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));', "return y;"
    ),
    "to_half": _ptx(
        "u16 to_half(f32 x)", "u16 y;", 'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x));', "return y;"
    ),
    "exchange_u32": _exchange("u32"),
    "exchange_u64": _exchange("u64"),
    "tile_load": _tile_load("tile_load", ""),
    "transposed_tile_load": _tile_load("transposed_tile_load", ".trans"),
    "tile_product_f16": _tile_product("tile_product_f16", 16, "f16"),
    "tile_product_bf16": _tile_product("tile_product_bf16", 16, "bf16"),
    "tile_product_f32": _tile_product("tile_product_f32", 8, "tf32"),
    "tile_product_i8": _tile_product("tile_product_i8", 32, "s8"),
}
_SINCE_SM_80 = {
    f"{name}_f32": _ptx(
        f"f32 {name}_f32(f32 x, f32 y)",
        "f32 z;",
        f'asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(z) : "f"(x), "f"(y));',
        "return z;",
    )
    for name in ("min", "max")
}


class Cuda(Dialect):
    prelude = _PRELUDE
    function = _FUNCTION
    routine = "static __device__ __noinline__"
    table = "static __device__ const"
    long_suffix = "ll"
    block = "blockIdx.x"
    thread = "threadIdx.x"
    barrier = "__syncthreads()"
    builtins = _CUDA_BUILTINS

    def __init__(self, gpu: Gpu) -> None:
        self.helpers = _CUDA_HELPERS | _SINCE_SM_80 if gpu.capability >= 80 else _CUDA_HELPERS

    def typedef(self, name: str, dtype: DType, lanes: int) -> str:
        if lanes > 1:
            native = f"{_VECTORS[dtype]}{lanes}"
        elif dtype.is_float:
            native = _VECTORS[dtype]
        else:
            native = f"{'signed' if dtype.is_signed else 'unsigned'} {_CUDA_INTEGERS[dtype.bits]}"
        # NVRTC refuses may_alias on a vector, but one thread never stores and then loads as two types.
        return f"typedef {native} {name};"

    def head(self, name: str, grid: Grid) -> tuple[str, list[str]]:
        parameters = ", ".join(f"u8* p{index}" for index in range(grid.parameters))
        bounds = f"{grid.threads}, 1" if grid.keeps_sums else grid.threads
        return f'extern "C" __global__ void __launch_bounds__({bounds}) {name}({parameters})', []

    def load(self, type: str, space: Space, base: str, offset: str) -> str:
        return f"LOAD({type}, {base}, {offset})"

    def store(self, type: str, space: Space, base: str, offset: str, value: str) -> str:
        return f"STORE({type}, {base}, {offset}, {value})"

    def pack(self, type: str, lanes: Sequence[str]) -> str:
        return f"{{{', '.join(lanes)}}}"


# OpenCL C 1.2, with no extension but `cl_khr_fp64`, and that only where there are doubles. It has no warps.

_SPACES = {Space.PARAMETER: "__global", Space.SHARED: "__local"}
_OPENCL_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_OPENCL_BUILTINS = {
    **{f"{name}_{real}": name for name in _MATH for real in ("f32", "f64")},
    # OpenCL leaves the value of a cast that is out of range to the device, but allows it.
    **{f"{type}_of_{real}": f"({type})" for type in ("i32", "u32", "i64", "u64") for real in ("f32", "f64")},
    **{f"{name}_{type}": name for name in ("popcount", "clz") for type in ("u32", "u64")},
    "bits_of_f32": "as_uint",
    "bits_of_f64": "as_ulong",
    "f32_of_bits": "as_float",
    "f64_of_bits": "as_double",
}

_OPENCL_HELPERS = {
    "from_half": "static f32 from_half(u16 x) { return vload_half(0, (const half*)&x); }",
    "to_half": "static u16 to_half(f32 x) { u16 y; vstore_half_rte(x, 0, (half*)&y); return y; }",
}


class OpenCl(Dialect):
    prelude = "#pragma OPENCL FP_CONTRACT OFF"
    function = "static"
    routine = "static __attribute__((noinline))"
    table = "__constant"
    long_suffix = "l"
    block = "get_group_id(0)"
    thread = "get_local_id(0)"
    barrier = "barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)"
    builtins = _OPENCL_BUILTINS
    helpers = _OPENCL_HELPERS

    def typedef(self, name: str, dtype: DType, lanes: int) -> str:
        if dtype.is_float:
            native = "float" if dtype is DType.F32 else "double"
        else:
            native = f"{'' if dtype.is_signed else 'u'}{_OPENCL_INTEGERS[dtype.bits]}"
        extension = "#pragma OPENCL EXTENSION cl_khr_fp64 : enable\n" if dtype is DType.F64 else ""
        return f"{extension}typedef {native}{lanes if lanes > 1 else ''} __attribute__((may_alias)) {name};"

    def head(self, name: str, grid: Grid) -> tuple[str, list[str]]:
        numbers = range(grid.parameters)
        parameters = ", ".join(f"__global u8* memory{n}, u64 offset{n}" for n in numbers) or "void"
        lines = [f"__global u8* p{n} = memory{n} + offset{n};" for n in numbers]
        if grid.shared_bytes:
            lines.append(f"__local u8 shared[{grid.shared_bytes}] __attribute__((aligned(16)));")
        size = f"__attribute__((reqd_work_group_size({grid.threads}, 1, 1)))"
        return f"__kernel {size} void {name}({parameters})", lines

    def load(self, type: str, space: Space, base: str, offset: str) -> str:
        return f"*({_SPACES[space]} {type}*)({base} + ({offset}))"

    def store(self, type: str, space: Space, base: str, offset: str, value: str) -> str:
        return f"{self.load(type, space, base, offset)} = {value}"

    def pack(self, type: str, lanes: Sequence[str]) -> str:
        return f"({type})({', '.join(lanes)})"
