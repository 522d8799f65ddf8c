"""Writes the C header, the CMake file and the JavaScript loader."""

import json

from tensorweld.aot.interface import Entry, Interface, Port, Status, quoted, support_file
from tensorweld.ir.types import DType
from tensorweld.runtime.abi import ALIGNMENT

_TYPED_ARRAYS = {"float": "Float32", "double": "Float64", "int64_t": "BigInt64", "uint64_t": "BigUint64"}

_CMAKE_POOL = """
if(NOT TARGET tensorweld_pool)
  find_package(Threads REQUIRED)
  add_library(tensorweld_pool STATIC EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/tensorweld_pool.c")
  set_target_properties(tensorweld_pool PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(tensorweld_pool PRIVATE -O2)
  target_include_directories(tensorweld_pool PUBLIC "${CMAKE_CURRENT_LIST_DIR}")
  target_compile_definitions(tensorweld_pool INTERFACE TENSORWELD_POOL)
  target_link_libraries(tensorweld_pool PUBLIC Threads::Threads)
endif()
"""


def header(interface: Interface, machine: str) -> str:
    """It is valid C99 and C++. `machine` says what the object runs on."""
    name, guard = interface.name, f"{interface.name.upper()}_TENSORWELD_H"
    entries = "\n".join(_entry(interface, entry) for entry in interface.entries)
    return f"""\
/* Written by tensorweld. Link with {name}.o, which is for {machine}.
 *
 * Arrays are dense and row-major, and need only the alignment of their elements. An output must not overlap
 * an input, another output or the scratch. Nothing is allocated and nothing is kept between calls, so any
 * number of calls may run at once, each with its own scratch and outputs. */

#ifndef {guard}
#define {guard}

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{support_file("parallel_for.h")}
{_statuses(interface)}
{_weights(interface)}
{entries}
#ifdef __cplusplus
}}
#endif

#endif
"""


def _statuses(interface: Interface) -> str:
    defines = "".join(
        f"#define {interface.name.upper()}_STATUS_{x.name} {f'({x})' if x else x}\n" for x in Status
    )
    cases = "".join(f"    case {x}: return {quoted(text)};\n" for x, text in interface.messages.items())
    return f"""\
/* Every function returns a status. Below zero, its arguments were wrong and it did nothing. Above zero, one
 * of the program's own checks failed, and the outputs mean nothing. */
{defines}
static inline const char *{interface.name}_status_message(int status) {{
    switch (status) {{
{cases}    default: return "unknown status";
    }}
}}
"""


def _weights(interface: Interface) -> str:
    if not interface.has_weights_file:
        return f"""\
/* The weights are in the object. This reads them all, and finds out whether they are damaged. */
int {interface.checker}(void);
"""
    return f"""\
/* The weights are in {interface.weights_file}. Map or read the whole file, and pass it as the last input.
 * It must be aligned to 8 bytes, and is read fastest at a multiple of {ALIGNMENT}. A run checks only its
 * header. This checks its size and contents too: call it once, first. */
int {interface.checker}(const void *weights, size_t bytes);
#define {interface.name.upper()}_WEIGHTS_BYTES {interface.weights_bytes}
"""


def _entry(interface: Interface, entry: Entry) -> str:
    macro, arrays = entry.prefix.upper(), "const void *const *inputs, void *const *outputs, void *scratch"
    arrays += "" if entry.sizes is None else ", int64_t *sizes"
    ports = "\n".join(
        _port(macro, index, port, entry)
        for ports in (entry.inputs, entry.outputs)
        for index, port in enumerate(ports)
    )
    title = f"/* ---- The shapes {quoted(entry.label)} ---- */\n\n" if entry.label else ""
    note = " /* The weights are the last. */" if interface.has_weights_file else ""
    return f"""\
{title}#define {macro}_INPUT_COUNT {len(entry.inputs) + interface.has_weights_file}{note}
#define {macro}_OUTPUT_COUNT {len(entry.outputs)}

{ports}
{_table(entry)}{_scratch(entry)}
/* Runs the program on the calling thread. */
int {entry.run}({arrays});

/* Gives the same bits on up to `threads` threads. `pool` is only handed on to `parallel_for`. */
int {entry.run}_parallel({arrays},
    int threads, tensorweld_parallel_for parallel_for, void *pool);

/* The same two, with an argument for each array. */
{_typed_call(interface, entry, parallel=False)}
{_typed_call(interface, entry, parallel=True)}"""


def _port(macro: str, index: int, port: Port, entry: Entry) -> str:
    macro, shape = f"{macro}_{port.identifier.upper()}", list(map(str, port.type.shape))
    defines = {"INDEX": index, "LENGTH": port.length, "BYTES": port.type.nbytes}
    defines |= {f"DIM{axis}": size for axis, size in enumerate(port.type.shape)}
    for axis, at in enumerate(port.indices):
        if entry.sizes and at is not None:
            defines |= {f"DIM{axis}_INDEX": at, f"DIM{axis}_MIN": entry.sizes[at].least}
            shape[axis] = f"sizes[{at}]"
    lines = [f"#define {macro}_{suffix} {value}\n" for suffix, value in defines.items()]
    type = f"{port.type.dtype}[{','.join(shape)}]"
    return f"/* {quoted(port.name)}: {type}{_storage(port.type.dtype)} */\n" + "".join(lines)


def _table(entry: Entry) -> str:
    if entry.sizes is None:
        return ""
    rows = "".join(
        f" *     sizes[{at}], from {x.least} to {x.most}, is set by the call{'er' * x.is_input}.\n"
        for at, x in enumerate(entry.sizes)
    )
    return f"""\
/* `sizes` has an entry for each open dimension, at its _INDEX. Dimensions that are always equal share one.
{rows}\
 * Each array is dense at its actual sizes. LENGTH, BYTES and DIM above are for the largest, and so is the
 * scratch. An output whose size depends on the data needs memory for its LENGTH. */
#define {entry.prefix.upper()}_SIZE_COUNT {max(1, len(entry.sizes))}

"""


def _storage(dtype: DType) -> str:
    if dtype.is_complex:
        return ", each as its real part and then its imaginary one"
    if dtype is DType.BOOL:
        return ", each as a byte that is 0 or 1"
    if dtype.is_sub_byte:
        return f", each in the low {'two' if dtype.bits == 2 else 'four'} bits of a byte"
    return ", each as its bits" if dtype.is_narrow_float else ""


def _scratch(entry: Entry) -> str:
    macro, most = entry.prefix.upper(), f"{entry.prefix.upper()}_MAX_THREADS"
    # C has no empty arrays, so a program that needs no scratch still asks for some.
    shared = entry.shared_bytes if entry.scratch_bytes else ALIGNMENT
    return f"""\
/* The scratch holds nothing between calls, and must be aligned to {ALIGNMENT} bytes. */
#define {macro}_SCRATCH_BYTES {shared + entry.thread_bytes}
#define {most} {entry.max_threads} /* More may be offered, but are not used. */
#define {macro}_PARALLEL_SCRATCH_BYTES(threads) \\
    ({shared} + {entry.thread_bytes} * (size_t)((threads) < {most} ? (threads) : {most}))
"""


def _typed_call(interface: Interface, entry: Entry, parallel: bool) -> str:
    inputs = {port.identifier: f"const {port.element} *" for port in entry.inputs}
    if interface.has_weights_file:
        inputs["weights"] = "const void *"
    outputs = {port.identifier: f"{port.element} *" for port in entry.outputs}
    rest = {"scratch": "void *"} | ({} if entry.sizes is None else {"sizes": "int64_t *"})
    if parallel:
        rest |= {"threads": "int ", "parallel_for": "tensorweld_parallel_for ", "pool": "void *"}
    parameters = ",".join(f"\n    {type}{name}" for name, type in (inputs | outputs | rest).items())
    suffix = entry.run.removeprefix(f"{entry.prefix}_run") + "_parallel" * parallel
    return f"""\
static inline int {entry.prefix}_call{suffix}({parameters}) {{
    const void *const inputs[] = {{{", ".join(inputs) or "NULL"}}};
    void *const outputs[] = {{{", ".join(outputs) or "NULL"}}};
    return {entry.prefix}_run{suffix}(inputs, outputs, {", ".join(rest)});
}}
"""


def cmake_file(interface: Interface, has_test: bool) -> str:
    name, has_pool = interface.name, interface.target.has_system
    pool_note = "\n# For threads, also link tensorweld_pool." if has_pool else ""
    test = f"""
add_executable({name}_test EXCLUDE_FROM_ALL "${{CMAKE_CURRENT_LIST_DIR}}/{name}_test.c")
target_link_libraries({name}_test PRIVATE tensorweld::{name}{" tensorweld_pool" * has_pool})
"""
    return f"""\
# Written by tensorweld.
#
#     include(path/to/{name}.cmake)
#     target_link_libraries(your_program PRIVATE tensorweld::{name})
#{pool_note}

include_guard(GLOBAL)
enable_language(C)

add_library({name}_model STATIC "${{CMAKE_CURRENT_LIST_DIR}}/{name}.o")
set_target_properties({name}_model PROPERTIES LINKER_LANGUAGE C)
target_include_directories({name}_model INTERFACE "${{CMAKE_CURRENT_LIST_DIR}}")
add_library(tensorweld::{name} ALIAS {name}_model)
{_CMAKE_POOL * has_pool}{test * has_test}"""


def javascript_loader(interface: Interface) -> str:
    entries = [
        {
            "label": entry.label,
            "run": entry.run,
            "sizes": None if entry.sizes is None else len(entry.sizes),
            "scratch": entry.scratch_bytes,
            "inputs": list(map(_javascript_port, entry.inputs)),
            "outputs": list(map(_javascript_port, entry.outputs)),
        }
        for entry in interface.entries
    ]
    model = {
        "wasm": f"{interface.name}.wasm",
        "weights": interface.weights_file if interface.has_weights_file else None,
        "checker": interface.checker,
        "messages": interface.messages,
        "entries": entries,
    }
    text = json.dumps(model, indent=2).replace("<", "\\u003c")  # It may be pasted into a page.
    return support_file("loader.mjs").replace("/* MODEL */", text)


def _javascript_port(port: Port) -> dict[str, object]:
    array = _TYPED_ARRAYS.get(port.element, port.element.removesuffix("_t").capitalize())
    return {
        "name": port.name,
        "dtype": port.type.dtype.numpy_name,
        "shape": port.type.shape,
        "indices": port.indices,
        "array": f"{array}Array",
        "length": port.length,
    }
