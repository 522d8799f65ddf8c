"""The public interface. Everything else in the package may change without notice."""

import copy
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, final

from tensorweld.driver.cache import text_source
from tensorweld.driver.compile import compile_options
from tensorweld.driver.dispatch import bind_names
from tensorweld.driver.dispatcher import Dispatcher, dispatcher
from tensorweld.driver.loading import file_source
from tensorweld.driver.saving import picklable, save
from tensorweld.errors import ArgumentError
from tensorweld.formats.source import Source
from tensorweld.ir.types import Array
from tensorweld.runtime.os.float_mode import ieee_mode

if TYPE_CHECKING:
    from tensorweld.compress.report import Comparison
    from tensorweld.explain.report import Report

_Shapes: TypeAlias = Mapping[str, Sequence[int | tuple[int, int]]]


@final
class Program:
    """A tensor program, from `parse` or `load`. `str(program)` is its StableHLO text."""

    __slots__ = ("__weakref__", "_source")

    def __init__(self, source: Source) -> None:
        if not isinstance(source, Source):
            raise ArgumentError("a Program is not made directly", fix="call tensorweld.parse or .load")
        self._source = source

    @ieee_mode()
    def __str__(self) -> str:
        return self._source.text()

    def __repr__(self) -> str:
        return f"<tensorweld.Program({self._source.signature})>"

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (picklable(self._source),)

    @ieee_mode()
    def save(
        self, path: str | os.PathLike[str], *, shapes: Iterable[Mapping[str, Sequence[int]]] | None = None
    ) -> None:
        """Writes one file that `load` reads, with the weights in binary. Its name usually ends with .tw.

        Args:
            shapes: For a program with open dimensions, the only sets of input shapes to save it for. By
                default it stays open.
        """
        save(self._source, path, shapes)

    def layers(self) -> list[tuple[Array, Array]]:
        """Copies of each layer's weights, as [*window, inputs, outputs], and bias, as for fine-tuning."""
        from tensorweld.compress.pruning import weights_and_biases

        return weights_and_biases(self._source)


@final
class Executable:
    """A compiled program, from `compile`. Any number of threads may call it at once."""

    __slots__ = ("__weakref__", "_code", "_names", "_options", "_ready")

    def __init__(self, code: Dispatcher, options: Mapping[str, Any]) -> None:
        self._code = code
        self._options = options
        self._ready = code.ready
        self._names = code.source.names

    def __call__(self, /, *arrays: object, **named: object) -> tuple[Array, ...]:
        """Runs the program. Results share no memory with each other, nor with arguments unless donated."""
        if named:
            arrays = bind_names(self._names, arrays, named)
        if (results := self._ready(*arrays)) is None:
            results, self._ready = self._code.call(*arrays), self._code.ready
        return results

    @property
    def scratch_bytes(self) -> int:
        """All the temporary memory of one call, every thread's included.

        With open dimensions, it is the most that any call so far has needed.
        """
        return self._code.scratch_bytes

    @property
    def compilations(self) -> int:
        """How many programs it has compiled, or loaded from the disk cache."""
        return self._code.compilations

    def explain(self, /, *arrays: object, **named: object) -> "Report":
        """Calls the program several times with these arguments, and reports on each of its kernels."""
        from tensorweld.explain.report import Report

        arrays = bind_names(self._names, arrays, named) if named else arrays
        return Report(self._code.specialisation(arrays), self._code.source.origins, arrays)

    def __repr__(self) -> str:
        return f"<tensorweld.Executable({', '.join(self._names)})>"

    def __reduce__(self) -> tuple[object, ...]:
        """The other process compiles it for its own processor and, by default, for its own threads."""
        return functools.partial(compile, **self._options), (Program(self._code.source),)


@ieee_mode()
def parse(text: str) -> Program:
    """Reads StableHLO text."""
    if not isinstance(text, str):
        raise ArgumentError(
            f"parse takes StableHLO text, but got an object of type {type(text).__name__}",
            fix="pass a str, such as `lowered.as_text()` from JAX; to read a file, call tensorweld.load",
        )
    return Program(text_source(text))


@ieee_mode()
def load(path: str | os.PathLike[str]) -> Program:
    """Reads StableHLO text or bytecode, a `jax.export` artifact, ONNX, a SavedModel or a saved Program."""
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str):
        raise ArgumentError(f"load takes a path, but got an object of type {type(path).__name__}")
    if "\0" in name or ("\n" in name and not os.path.exists(name)):
        raise ArgumentError("load takes a path, but got text", fix="to read text, call tensorweld.parse")
    return Program(file_source(Path(name)))


@ieee_mode()
def compile(
    program: Program,
    backend: str = "cpu",
    *,
    shapes: _Shapes | None = None,
    threads: int | None = None,
    memory_limit: int | None = None,
    autotune: bool | float = False,
    exact: bool = False,
    donate: Iterable[int | str] = (),
    recompute: float = 1.0,
    pins: Mapping[str, str] | None = None,
    dump: str | os.PathLike[str] | None = None,
    tf32: bool = False,
) -> Executable:
    """Compiles a program. One with open dimensions is compiled at its first calls, unless it has `shapes`.

    Args:
        backend: "cpu", "cuda", "opencl", "pjrt", "reference" or the name of a plug-in. An option that the
            back end cannot honour is an error.
        shapes: Those of the open inputs, by name, to compile for now. A size may be a pair (least, most).
        threads: The most that a call uses. By default TENSORWELD_THREADS, or else every available CPU.
        memory_limit: The most bytes of scratch that a call may use. Values are recomputed to keep to it.
        autotune: Times several schedules at the first call, on its arguments, and keeps the fastest.
            That goes under TENSORWELD_CACHE. True allows about 10 seconds; a number allows that many.
        exact: Forbids rewrites that round differently, such as Winograd and folding batch norm.
        donate: The positions or names of inputs that a call may overwrite. Results take their memory.
        recompute: Above 1, more values are recomputed where they are used; below 1, more are stored.
        pins: "inline", "stage" or "materialise" for values, by the names that `explain` shows.
        dump: A folder for the program as each pass and stage leaves it.
        tf32: On cuda, rounds the float32 factors of products to 11 bits, so that tensor cores can take them.
    """
    given = dict(locals())
    source = _source_of(given.pop("program"), "compile")
    del given["shapes"]
    options = compile_options(source.names, **given)
    given |= {"donate": options.donate, "pins": dict(options.pins)}  # A pickle needs plain copies.
    code = dispatcher(source, options, shapes)
    return Executable(code, given | {"shapes": shapes and copy.deepcopy(dict(shapes))})


@ieee_mode()
def quantize(
    program: Program,
    calibration: Iterable[object] | None = None,
    *,
    mode: str = "auto",
    ranges: str = "least_error",
    weight_bits: int = 8,
    activation_bits: int = 8,
    block: int | None = None,
    max_error: float | None = None,
) -> Program:
    """Turns the layers that have constant weights into integer ones. Inputs and results keep their types.

    Args:
        calibration: The arguments of some typical calls, each a tuple or a dict by name. It is read once.
        mode: "static" fixes each activation's scale from the data, and "dynamic" finds one for each row at
            run time. "auto" chooses for each layer. "weights" leaves the activations in float.
        ranges: How static scales are chosen: "least_error", "minmax" or "percentile".
        weight_bits: 8, or 4, which leaves the activations in float.
        activation_bits: 8 or 16.
        block: With float activations, how many weights share a scale. By default 32 for 4 bits.
        max_error: The most relative error in a result, on the data. Sensitive layers stay in float.
    """
    from tensorweld.compress import quantization
    from tensorweld.compress.quantization import options
    from tensorweld.compress.source import read_batches

    source = _source_of(program, "quantize")
    checked = options.check_options(
        calibration is not None,
        mode=mode,
        ranges=ranges,
        weight_bits=weight_bits,
        activation_bits=activation_bits,
        block=block,
        max_error=max_error,
    )
    batches = None if calibration is None else read_batches(source, calibration)
    return Program(quantization.quantize(source, batches, checked))


@ieee_mode()
def prune(
    program: Program,
    sparsity: float = 0.9,
    calibration: Iterable[object] | None = None,
    *,
    structure: str = "unstructured",
    block: int | None = None,
) -> Program:
    """Removes the weights that a program needs least. To combine it with int8, quantize the result.

    Args:
        sparsity: The least share of the weights of all matrix products and convolutions to remove.
        calibration: The arguments of some typical calls, each a tuple or a dict by name. With them, weights
            are chosen by their effect and the rest are refitted. Without, they are chosen by size.
        structure: "channels" removes whole neurons, channels and attention heads, so that shapes shrink.
            "blocks" and "unstructured" leave zeros, in runs or anywhere.
        block: The neighbouring outputs in a block: 2, 4, 8 or 16. By default 4.
    """
    from tensorweld.compress.pruning import check_options, prune
    from tensorweld.compress.source import read_batches

    source = _source_of(program, "prune")
    check_options(sparsity, structure, block)
    batches = None if calibration is None else read_batches(source, calibration)
    return Program(prune(source, sparsity, batches, structure, block))


@ieee_mode()
def compare(
    original: Program, other: Program, inputs: Iterable[object], *, threads: int | None = None
) -> "Comparison":
    """Measures the size, arithmetic, speed and error of a compressed program. Print the result for a table.

    Args:
        inputs: The arguments of some calls, each a tuple or a dict by name.
        threads: The most that a timed call uses.
    """
    from tensorweld.compress import report, source

    sources = _source_of(original, "compare"), _source_of(other, "compare")
    return report.compare(*sources, source.read_batches(sources[0], inputs, "test"), threads)


def _source_of(program: object, function: str) -> Source:
    if not isinstance(program, Program):
        raise ArgumentError(
            f"{function} takes a Program, but got an object of type {type(program).__name__}",
            fix="make one with tensorweld.parse(text), tensorweld.load(path) or a jitted function's `lower`",
        )
    return program._source


def build(
    program: Program,
    folder: str | os.PathLike[str],
    *,
    name: str = "net",
    target: str | None = None,
    cpu: str | None = None,
    shapes: _Shapes | Mapping[str, _Shapes] | None = None,
    inputs: Sequence[object] | Mapping[str, object] | None = None,
    weights: str = "embed",
    optimize: str = "speed",
    threads: int | None = None,
    memory_limit: int | None = None,
    exact: bool = False,
    shared: bool = False,
    self_test: bool = True,
) -> tuple[Path, ...]:
    """Compiles a program to an object file and a C header in `folder`, and gives the files that it wrote.

    Args:
        name: Starts the names of the files, symbols and macros.
        target: A triple that `tensorweld targets` lists. By default, this machine's.
        cpu: By default the target's baseline, which runs on all its machines. "native" is this processor.
        shapes: Those of inputs with open dimensions, by name. Or several such sets, by label.
            A size may be a pair (least, most), which gives one function for the whole range.
        inputs: Arrays for the self-test, in order or by name. They also supply shapes that are not given.
        weights: "embed" puts them in the object, and "file" in a file of their own.
        optimize: "speed", or "size" for less code.
        threads: The most that a call may use. By default any number, or 1 if there is a memory limit.
        memory_limit: The most bytes of scratch that a call on that many threads may need.
        exact: Forbids inexact rewrites.
        shared: Also links a shared library, with the system's C compiler or the one that CC names.
        self_test: Also writes a C program that checks and times the object. That runs the program here.
    """
    given = dict(locals())
    from tensorweld.aot.build import build

    return build(_source_of(given.pop("program"), "build"), **given).files
