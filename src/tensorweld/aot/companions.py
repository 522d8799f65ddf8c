"""Writes the CMake file and the JavaScript loader."""

import json

from tensorweld.aot.interface import Interface, Port, support_file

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
            "run": f"{entry.prefix}_run",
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
        "array": f"{array}Array",
        "length": port.length,
    }
