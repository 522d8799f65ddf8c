"""Runs a whole build: checks the options, imports the program at its shapes, and writes the files."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tensorweld.aot import objects
from tensorweld.aot.folder import check_replaceable, staged
from tensorweld.aot.header import cmake_file, header, javascript_loader
from tensorweld.aot.interface import (
    Entry,
    Interface,
    Port,
    WeightImage,
    check_labels,
    check_name,
    stems,
    support_file,
)
from tensorweld.aot.objects import write_object
from tensorweld.aot.self_test import make_sample
from tensorweld.aot.self_test import self_test as self_test_text
from tensorweld.aot.targets import find_platform, find_target
from tensorweld.backends.cpu.compiler import Generated, generate
from tensorweld.driver.compile import compile_options
from tensorweld.driver.dispatch import argument_types, bind_names
from tensorweld.errors import ArgumentError, LimitError, UnsupportedError, unknown_input, warn
from tensorweld.formats.limits import check_shape
from tensorweld.formats.source import Parameter, Source
from tensorweld.ir.graph import Graph, Types
from tensorweld.ir.ops.effects import refuse_custom_calls
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.passes.status import final_check
from tensorweld.reference.compare import default_tolerance
from tensorweld.runtime.arguments import check_arguments
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.files import as_path
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.machine import MAX_THREADS
from tensorweld.schedule.buffer import ALIGNMENT, aligned


@dataclass(frozen=True, slots=True)
class Built:
    interface: Interface
    machine: str
    files: tuple[Path, ...]


@dataclass(frozen=True, slots=True)
class ShapeSet:
    label: str
    graph: Graph
    inputs: Sequence[Array] | None  # The user's, if they have these shapes.


@ieee_mode()
def build(
    source: Source,
    folder: object,
    *,
    name: object,
    target: str | None,
    cpu: str | None,
    shapes: object,
    inputs: object,
    weights: object,
    optimize: object,
    threads: object,
    memory_limit: object,
    exact: object,
    shared: object,
    self_test: object,
    progress: Callable[[str], None] = lambda stage: None,
) -> Built:
    """The arguments are those of `tensorweld.build`, unchecked."""
    name, folder = check_name(name), as_path("folder", folder)
    has_weights_file = _choice("weights", weights, "embed", "file")
    machine = find_target(target, cpu, small_code=_choice("optimize", optimize, "speed", "size"))
    platform = find_platform(target)
    compiler = objects.find_compiler(platform, machine) if _choice("shared", shared, False, True) else None
    has_test = _choice("self_test", self_test, False, True)
    options = _options(threads, memory_limit, exact, progress)
    description = f"{platform.name} (cpu {machine.cpu if cpu in (None, 'native') else cpu.lower()})"
    with staged(folder) as stage:
        check_replaceable(folder, [f"{name}.h", f"{name}.o"], name)  # The likeliest, before the work.
        progress("importing")
        sets = _shape_sets(source, shapes, inputs)
        refuse_custom_calls(sets[0].graph, "building ahead of time")
        programs = [generate(each.graph, machine, options, polls=False) for each in sets]
        image = WeightImage(weight for program in programs for weight in program.layout.weights)
        entries = _entries(name, source, sets, programs)
        interface = Interface(name, machine, entries, image.nbytes, has_weights_file)
        progress("generating machine code")
        write_object(stage, interface, programs, image)
        del programs, image  # The self-test's weights should not be in memory beside these.
        texts = _texts(interface, description, has_test)
        if has_test:
            progress("running the program, for the self-test")
            samples = [make_sample(each.graph, each.inputs, options.exact) for each in sets]
            tolerance = max(default_tolerance(each.graph) for each in sets)
            texts[f"{name}_test.c"] = self_test_text(interface, samples, tolerance)
        for file, text in texts.items():
            (stage / file).write_bytes(text.encode("ascii"))
        _link(stage, interface, compiler)
        files = sorted(path.name for path in stage.iterdir())
        check_replaceable(folder, files, name)
    _warn_of_leftovers(folder, interface, files)
    return Built(interface, description, tuple(folder / file for file in files))


def _choice(name: str, value: object, first: object, second: object) -> bool:
    """Whether it is the second."""
    if not isinstance(value, str | bool) or value not in (first, second):
        raise ArgumentError(f"{name} must be {first!r} or {second!r}, but is {value!r}")
    return value == second


def _options(
    threads: object, memory_limit: object, exact: object, progress: Callable[[str], None]
) -> Options:
    """Nothing here depends on the machine that makes the build."""
    if threads is None:
        threads = MAX_THREADS if memory_limit is None else 1
    options = compile_options(threads=threads, memory_limit=memory_limit, exact=exact)
    if options.memory_limit is not None and options.memory_limit < ALIGNMENT:
        raise LimitError(f"a build asks for at least {ALIGNMENT} bytes of scratch, but the limit is less")
    return replace(options, progress=progress)


def _shape_sets(source: Source, shapes: object, inputs: object) -> list[ShapeSet]:
    """`shapes` maps inputs to shapes, or labels to such mappings. `inputs` supply those that are left out."""
    arrays = None if inputs is None else _arrays(source, inputs)
    known = {} if arrays is None else {n: x.shape for n, x in zip(source.names, arrays, strict=True)}
    types = {label: _types(source, known | given, label) for label, given in _labelled(shapes).items()}
    given_types = None if arrays is None else list(map(TensorType.of, arrays))
    if arrays is not None and given_types not in types.values():
        raise ArgumentError(f"the inputs are {given_types}, but the program is not built for those shapes")
    return [
        ShapeSet(label, _graph(source, each), arrays if each == given_types else None)
        for label, each in types.items()
    ]


def _labelled(shapes: object) -> dict[str, dict[str, Any]]:
    if shapes is None:
        return {"": {}}
    nested = {isinstance(x, Mapping) for x in shapes.values()} if isinstance(shapes, Mapping) else None
    if not isinstance(shapes, Mapping) or nested == {True, False}:
        raise ArgumentError(
            f"shapes must map inputs to shapes, or labels to such mappings, but is {shapes!r}",
            fix='write {"x": (1, 128)}, or {"one": {"x": (1, 128)}, "many": {"x": (32, 128)}}',
        )
    if nested != {True}:
        return {"": dict(shapes)}
    check_labels(list(shapes))
    return {label: dict(each) for label, each in shapes.items()}


def _arrays(source: Source, inputs: object) -> list[Array]:
    if isinstance(inputs, Mapping):
        inputs = bind_names(source.names, (), inputs)
    if not isinstance(inputs, list | tuple) or not all(hasattr(x, "shape") for x in inputs):
        raise ArgumentError("inputs must be a list of arrays, or map the inputs' names to arrays")
    return check_arguments(argument_types(source, [tuple(x.shape) for x in inputs]), inputs)


def _types(source: Source, given: Mapping[str, object], label: str) -> list[TensorType]:
    for name in given:
        if name not in source.names:
            raise unknown_input(str(name), source.names)
    return argument_types(source, [_shape(x, given.get(x.name), label) for x in source.parameters])


def _shape(parameter: Parameter, given: object, label: str) -> Shape:
    if given is None:
        return parameter.fixed_shape(1, (f"@{label}" if label else "") + ", or in `shapes` from Python")
    if not isinstance(given, list | tuple) or not all(map(_is_size, given)):
        raise ArgumentError(f"the shape of {parameter.name!r} must be a tuple of sizes, but is {given!r}")
    check_shape(tuple(map(int, given)), parameter.dtype.itemsize)
    return tuple(map(int, given))


def _is_size(size: object) -> bool:
    return isinstance(size, int | np.integer) and not isinstance(size, bool) and int(size) >= 0


def _graph(source: Source, types: Sequence[TensorType]) -> Graph:
    try:
        return source.graph(types)
    except UnsupportedError as error:
        if "depends on the value" in error.problem and not error.fix:
            error.fix = "a build fixes every shape, so export the model with that input as a constant"
        raise


def _entries(
    name: str, source: Source, sets: Sequence[ShapeSet], programs: Sequence[Generated]
) -> tuple[Entry, ...]:
    entries: list[Entry] = []
    for shapes, program in zip(sets, programs, strict=True):
        graph, check = shapes.graph, final_check(shapes.graph)
        result_names = source.result_names or [f"result{at}" for at in range(len(graph.results))]
        entry = Entry(
            shapes.label,
            f"{name}_{shapes.label}" if shapes.label else name,
            _ports("in", source.names, graph.parameter_types),
            _ports("out", result_names, graph.result_types),
            shared_bytes=aligned(program.layout.arena_bytes),
            thread_bytes=aligned(program.code.local_bytes),
            max_threads=program.threads,
            failures=check.failures if check else (),
            first_failure=1 + sum(len(each.failures) for each in entries),
        )
        entries.append(entry)
    return tuple(entries)


def _ports(prefix: str, names: Sequence[str], types: Types) -> tuple[Port, ...]:
    return tuple(map(Port, names, [f"{prefix}_{stem}" for stem in stems(names)], types))


def _texts(interface: Interface, machine: str, has_test: bool) -> dict[str, str]:
    name = interface.name
    texts = {f"{name}.h": header(interface, machine), f"{name}.cmake": cmake_file(interface, has_test)}
    if interface.target.has_system:
        texts |= {file: support_file(file) for file in ("tensorweld_pool.c", "tensorweld_pool.h")}
    if interface.target.object_format == "wasm":
        texts[f"{name}.mjs"] = javascript_loader(interface)
    return texts


def _link(stage: Path, interface: Interface, compiler: list[str] | None) -> None:
    if compiler:
        objects.link_shared(stage, interface, compiler)
    if interface.target.object_format != "wasm":
        return
    if linker := objects.find_wasm_linker():
        objects.link_wasm(stage, interface, linker)
    else:
        command = shlex.join(["wasm-ld", *objects.wasm_arguments(interface)])
        warn(f"there is no {interface.name}.wasm, for want of wasm-ld. Install LLD, and run: {command}")


def _warn_of_leftovers(folder: Path, interface: Interface, files: Sequence[str]) -> None:
    """They may be the user's own, so they are not removed."""
    name = interface.name
    optional = [f"lib{name}.so", f"lib{name}.dylib", f"{name}.wasm", f"{name}.mjs", f"{name}_test.c"]
    if stale := [x for x in (*optional, interface.weights_file) if x not in files and (folder / x).exists()]:
        warn(f"{folder} also holds {', '.join(stale)}, which this build did not write, and may not match")
