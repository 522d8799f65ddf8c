"""Does through OpenCL's local memory what CUDA's warps do, so that Oclgrind can check CUDA's schedules."""

from unittest import mock

from tensorweld.backends.gpu.dialects import OpenCl

_EXCHANGE = """\
static {type} exchange_{type}(__local u32* lanes, {type} x, int distance) {{
  ((__local {type}*)lanes)[get_local_id(0)] = x;
  barrier(CLK_LOCAL_MEM_FENCE);
  x = ((__local {type}*)lanes)[get_local_id(0) ^ distance];
  barrier(CLK_LOCAL_MEM_FENCE);
  return x;
}}"""
_TILE_LOAD = """\
static void {name}(__local u32* lanes, u32* r0, u32* r1, u32* r2, u32* r3, __local u8* base, i64 offset) {{
  int thread = get_local_id(0), group = thread % 32 / 4, member = thread % 4;
  lanes[thread] = offset;
  barrier(CLK_LOCAL_MEM_FENCE);
  u32* words[] = {{r0, r1, r2, r3}};
  for (int tile = 0; tile < 4; tile++) {{
    __local u32* rows = lanes + thread / 32 * 32 + tile * 8;
    *words[tile] = {word};
  }}
  barrier(CLK_LOCAL_MEM_FENCE);
}}"""
_WORDS = {
    "tile_load": "((__local u32*)(base + rows[group]))[member]",
    "transposed_tile_load": "((__local u16*)(base + rows[2 * member]))[group]"
    " | (u32)((__local u16*)(base + rows[2 * member + 1]))[group] << 16",
}
_TILE_PRODUCT = """\
static {sum} add_products_{type}({sum} sum, __local u32* left, __local u32* right) {{
  for (int k = 0; k < 8; k++) {{
    u32 a = left[k % 4 * 6 + k / 4 * 2], b = right[k % 4 * 6 + k / 4];
    {step}
  }}
  return sum;
}}
static void tile_product_{type}(__local u32* lanes, {sum}* c0, {sum}* c1, {sum}* c2, {sum}* c3,
    u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {{
  int thread = get_local_id(0);
  __local u32* own = lanes + thread * 6;
  own[0] = a0, own[1] = a1, own[2] = a2, own[3] = a3, own[4] = b0, own[5] = b1;
  barrier(CLK_LOCAL_MEM_FENCE);
  __local u32* row = lanes + thread / 4 * 24;
  __local u32* column = lanes + thread / 32 * 192 + thread % 4 * 48 + 4;
  *c0 = add_products_{type}(*c0, row, column);
  *c1 = add_products_{type}(*c1, row, column + 24);
  *c2 = add_products_{type}(*c2, row + 1, column);
  *c3 = add_products_{type}(*c3, row + 1, column + 24);
  barrier(CLK_LOCAL_MEM_FENCE);
}}"""
_STEPS = {
    "f16": "for (int i = 0; i < 2; i++) sum += vload_half(i, (half*)&a) * vload_half(i, (half*)&b);",
    "bf16": "for (int i = 0; i < 32; i += 16) sum += as_float(a >> i << 16) * as_float(b >> i << 16);",
    "f32": "sum += as_float(a & 0xffffe000u) * as_float(b & 0xffffe000u);",
    "i8": "for (int i = 0; i < 32; i += 8) sum = (i32)((u32)sum + (u32)((char)(a >> i) * (char)(b >> i)));",
}
_IMITATIONS = {
    **{f"exchange_{type}": _EXCHANGE.format(type=type) for type in ("u32", "u64")},
    **{name: _TILE_LOAD.format(name=name, word=word) for name, word in _WORDS.items()},
    **{
        f"tile_product_{type}": _TILE_PRODUCT.format(
            type=type, sum="i32" if type == "i8" else "f32", step=step
        )
        for type, step in _STEPS.items()
    },
}


def _with_macro(name, text):
    """OpenCL's macros cannot take any number of arguments."""
    count = text.partition(f" {name}(")[2].partition(")")[0].count(",")
    arguments = ", ".join(f"x{k}" for k in range(count))
    return f"{text}\n#define {name}({arguments}) {name}(lanes, {arguments})"


class _WithWarps(OpenCl):
    """A macro passes each helper the memory in which a thread hands up to six words to its warp."""

    helpers = OpenCl.helpers | {name: _with_macro(name, text) for name, text in _IMITATIONS.items()}

    def head(self, name, grid):
        signature, lines = super().head(name, grid)
        return signature, [*lines, f"__local u32 lanes[{6 * grid.threads}] __attribute__((aligned(8)));"]


def imitated_warps():
    return mock.patch("tensorweld.backends.gpu.writer.OpenCl", _WithWarps)
