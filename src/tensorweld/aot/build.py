"""Runs a whole build: checks the options, imports the program at its shapes, and writes the files."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tensorweld.aot import objects
from tensorweld.aot.folder import check_replaceable, staged
from tensorweld.aot.header import cmake_file, header, javascript_loader
from tensorweld.aot.interface import (
    Body,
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
from tensorweld.aot.self_test import Sample, make_sample
from tensorweld.aot.self_test import self_test as self_test_text
from tensorweld.aot.sized import Covered, check_limits, covered, open_ports
from tensorweld.aot.targets import find_platform, find_target
from tensorweld.backends.cpu.compiler import Generated, generate
from tensorweld.driver.compile import compile_options, compile_uncached
from tensorweld.driver.dispatch import argument_types, bind_names
from tensorweld.driver.ranges import ShapeRanges, read_ranges
from tensorweld.errors import ArgumentError, LimitError, ShapeError, UnsupportedError, warn
from tensorweld.formats.source import Source
from tensorweld.ir.graph import Graph, Types
from tensorweld.ir.guards import Guards
from tensorweld.ir.ops.effects import refuse_custom_calls
from tensorweld.ir.sizes import most
from tensorweld.ir.types import Array, TensorType
from tensorweld.passes.sizes import has_symbols
from tensorweld.passes.status import final_check
from tensorweld.reference.compare import default_tolerance
from tensorweld.runtime.arguments import check_arguments
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.files import as_path
from tensorweld.runtime.os.float_mode import ieee_mode
from tensorweld.runtime.os.machine import MAX_THREADS
from tensorweld.schedule.buffer import ALIGNMENT, aligned
from tensorweld.target import Target


@dataclass(frozen=True, slots=True)
class Built:
    interface: Interface
    machine: str
    files: tuple[Path, ...]


@dataclass(frozen=True, slots=True)
class ShapeSet:
    label: str
    graphs: Sequence[Graph]
    inputs: Sequence[Array] | None  # The user's, if they have these shapes.
    covered: Covered | None = None  # If it takes a table of sizes.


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
        sets = _shape_sets(source, shapes, inputs, options.exact)
        refuse_custom_calls(sets[0].graphs[0], "building ahead of time")
        programs = [_generate(graph, machine, options) for each in sets for graph in each.graphs]
        image = WeightImage(weight for program in programs for weight in program.layout.weights)
        entries = _entries(name, source, sets, programs)
        interface = Interface(name, machine, entries, image.nbytes, has_weights_file)
        progress("generating machine code")
        write_object(stage, interface, programs, image)
        del programs, image  # The self-test's weights should not be in memory beside these.
        texts = _texts(interface, description, has_test)
        if has_test:
            progress("running the program, for the self-test")
            samples = [_samples(each, options.exact) for each in sets]
            tolerance = max(default_tolerance(each.graphs[0]) for each in sets)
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


def _shape_sets(source: Source, shapes: object, inputs: object, exact: bool) -> list[ShapeSet]:
    """`shapes` maps inputs to shapes, or labels to such mappings. `inputs` supply those that are left out."""
    arrays = None if inputs is None else _arrays(source, inputs)
    known = {} if arrays is None else {n: x.shape for n, x in zip(source.names, arrays, strict=True)}
    wanted = {label: read_ranges(source, known | given, label) for label, given in _labelled(shapes).items()}
    suited = {
        label: arrays for label, each in wanted.items() if arrays is not None and each.has([*known.values()])
    }
    if arrays is not None and not suited:
        types = list(map(TensorType.of, arrays))
        raise ArgumentError(f"the inputs are {types}, but the program is not built for those shapes")
    return [_shape_set(source, label, each, suited.get(label), exact) for label, each in wanted.items()]


def _shape_set(
    source: Source, label: str, wanted: ShapeRanges, inputs: Sequence[Array] | None, exact: bool
) -> ShapeSet:
    if not wanted.ranges:
        try:
            with Guards() as guards:
                graph = _graph(source, wanted.smallest)
        except ShapeError:
            if guards.symbols:  # Their values were only guessed, so say instead which input decides them.
                _graph(source, wanted.smallest)
            raise
        if not guards.symbols:
            return ShapeSet(label, [graph], inputs)
    made = covered(source, wanted, exact)
    return ShapeSet(label, [code.graph for code in made.variants], inputs, made)


def _generate(graph: Graph, target: Target, options: Options) -> Generated:
    if not has_symbols(graph):
        return generate(graph, target, options, polls=False)
    program = generate(graph, target, replace(options, memory_limit=None), polls=False)
    check_limits(program, options.memory_limit)
    return program


def _samples(shapes: ShapeSet, exact: bool) -> list[Sample]:
    """A set with ranges is tried at their ends, as well as on the user's inputs."""
    graph, given = shapes.graphs[0], shapes.inputs
    if shapes.covered:
        call, ends = shapes.covered.dispatcher.call, shapes.covered.ends
        ends = [types for types in ends if given is None or list(map(TensorType.of, given)) != types]
    else:
        call = compile_uncached(graph, compile_options(exact=exact)).call
        ends = [graph.parameter_types] if given is None else []
    made = [make_sample(call, types, default_tolerance(graph)) for types in ends]
    return (
        made
        if given is None
        else [Sample(list(map(TensorType.of, given)), given, False, call(*given)), *made]
    )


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


def _graph(source: Source, types: Sequence[TensorType]) -> Graph:
    try:
        return source.graph(types)
    except UnsupportedError as error:
        if "depends on the value" in error.problem and not error.fix:
            error.fix = "export the model with that input as a constant"
        raise


def _entries(
    name: str, source: Source, sets: Sequence[ShapeSet], programs: Sequence[Generated]
) -> tuple[Entry, ...]:
    entries: list[Entry] = []
    remaining, first_failure = iter(programs), 1
    for shapes in sets:
        prefix, own = (
            f"{name}_{shapes.label}" if shapes.label else name,
            [next(remaining) for _ in shapes.graphs],
        )
        bodies = []
        for at, (graph, program) in enumerate(zip(shapes.graphs, own, strict=True)):
            failures = check.failures if (check := final_check(graph)) else ()
            binding = shapes.covered.variants[at].options.binding if shapes.covered else None
            types = *graph.parameter_types, *graph.result_types
            bodies.append(
                Body(f"{prefix}.program{at or ''}", types, binding, program.threads, failures, first_failure)
            )
            first_failure += len(failures)
        entries.append(_entry(source, shapes, prefix, bodies, own))
    return tuple(entries)


def _entry(
    source: Source, shapes: ShapeSet, prefix: str, bodies: Sequence[Body], programs: Sequence[Generated]
) -> Entry:
    graph, count, sizes = shapes.graphs[0], len(source.names), None
    result_names = source.result_names or [f"result{at}" for at in range(len(graph.results))]
    ports = [
        *_ports("in", source.names, graph.parameter_types),
        *_ports("out", result_names, graph.result_types),
    ]
    if shapes.covered:
        ports, sizes = open_ports(ports, [body.types for body in bodies], shapes.covered.wanted)
    return Entry(
        shapes.label,
        prefix,
        tuple(ports[:count]),
        tuple(ports[count:]),
        shared_bytes=aligned(max(most(x.layout.arena_bytes) for x in programs)),
        thread_bytes=aligned(max(most(x.code.local_bytes) for x in programs)),
        bodies=tuple(bodies),
        sizes=None if sizes is None else tuple(sizes),
    )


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
