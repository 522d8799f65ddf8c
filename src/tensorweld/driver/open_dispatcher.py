"""The code of an Executable that has open dimensions, or sizes that depend on the data."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from tensorweld.driver.compile import Specialisation
from tensorweld.driver.dispatch import Facts, argument_types
from tensorweld.driver.variants import Imported, Variant, Variants, observe_with
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.formats.source import GraphSource, Source
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.runtime.arguments import check_argument, check_arguments, shape_of
from tensorweld.runtime.options import Options

if TYPE_CHECKING:
    from tensorweld.driver.covering import Cover
    from tensorweld.driver.ranges import ShapeRanges


class OpenDispatcher:
    """Where the importer must know the values in an argument, a variant is for those values only.

    Args:
        dumps_apart: Whether each variant is dumped to a folder of its own.
    """

    def __init__(self, source: Source, options: Options, dumps_apart: bool = True) -> None:
        self.source, self._options, self._dumps_apart = source, options, dumps_apart
        self._variants = Variants[None](options)
        self._fixed: tuple[int, ...] = ()  # The arguments whose values some graph has depended on.
        self._latest_key: Hashable = ()
        self._values_change = False
        self._evicted_scratch = 0
        if options.pins:
            from tensorweld.driver.pins import resolve_pins

            resolve_pins(options.pins, source.origins)  # A wrong name is an error now, not at the first call.

    @property
    def compilations(self) -> int:
        return self._variants.compilations

    @property
    def scratch_bytes(self) -> int:
        return max([self._evicted_scratch, *(x.code.most_scratch() for x in self._variants.values())])

    @property
    def ready(self) -> Callable[..., tuple[Array, ...] | None]:
        """Code to try before `call`, with no Python in between. It gives None for other sizes."""
        return self._variants.latest or (lambda *arguments: None)

    def call(self, *arguments: Any) -> tuple[Array, ...]:
        if (latest := self._variants.latest) and (results := latest(*arguments)) is not None:
            return results
        for x in arguments:
            if type(x) is not np.ndarray:
                return self._call_checked(arguments)[1]
        found = None if self._fixed else self._variants.run(arguments)
        return (found or self._call_checked(arguments))[1]

    def specialisation(self, arguments: Sequence[object]) -> Specialisation:
        types = argument_types(self.source, list(map(shape_of, arguments)))
        arrays = check_arguments(types, list(map(self._readable, arguments)))
        found = self._variants.find(arrays, self._key(arrays.__getitem__))
        return found or self._variants.make(arrays, partial(self._import, arrays), self.source.names).code

    def cover(self, wanted: "ShapeRanges") -> "Cover[None]":
        """Compiles now for all of these shapes."""
        from tensorweld.driver.covering import Cover

        def without_values(arrays: Sequence[Array], shapes: list[Shape]) -> Imported[None]:
            imported = self._import(arrays, shapes)
            return imported._replace(arguments=None) if not self._fixed else self._refuse_values()

        if self._options.autotune:
            raise ArgumentError("autotune needs the arguments of a call, so it cannot be used with `shapes`")
        cover = Cover(self._variants, without_values, self.source.names, wanted)
        cover.complete()
        return cover

    def _refuse_values(self) -> NoReturn:
        raise UnsupportedError(
            f"a shape depends on the value of the input {self.source.names[self._fixed[0]]!r}, so the "
            "program cannot be compiled before it is called",
            fix="export the model with that input as a constant",
        )

    def _call_checked(self, arguments: Sequence[object]) -> tuple[Variant[None], tuple[Array, ...]]:
        """An argument that is on a device is copied to the host only if a variant needs its values."""
        types = argument_types(self.source, list(map(shape_of, arguments)))
        passed = [
            x if isinstance(getattr(x, "shape", None), tuple) else check_argument(at, types[at], x)
            for at, x in enumerate(arguments)
        ]

        def on_host(at: int) -> Array:
            return check_argument(at, types[at], self._readable(passed[at]))

        if found := self._variants.run(passed, self._key(on_host)):
            return found
        arrays = list(map(on_host, range(len(types))))  # A wrong dtype should not cost a compilation.
        key = partial(self._key, arrays.__getitem__)
        return self._variants.call(passed, partial(self._import, arrays), self.source.names, key)

    def _readable(self, argument: object) -> object:
        """NumPy cannot read another library's array on a GPU, but it can read ours."""
        if self._options.backend != "cuda":
            return argument
        from tensorweld.backends.gpu.runtime.arrays import cuda_ordinal, to_device

        return argument if cuda_ordinal(argument) is None else to_device(argument)

    def _import(self, arrays: Sequence[Array], shapes: Sequence[Shape]) -> Imported[None]:
        self._evicted_scratch = self.scratch_bytes
        observe_with(arrays)
        types = [TensorType(x.dtype, shape) for x, shape in zip(self.source.parameters, shapes, strict=True)]
        if not self._values_change and self._key(arrays.__getitem__) != self._latest_key:
            self._values_change, self._fixed = True, ()  # From now on, only what cannot be read at run time.
        graph, fixed = self.source.specialise(arrays, types, self._values_change)
        self._fixed = tuple(sorted({*self._fixed, *fixed}))
        source = GraphSource(graph, self.source.names, self.source.origins)
        key = self._latest_key = self._key(arrays.__getitem__)
        return Imported(source, self._options_for(arrays), None, key, arrays, self._facts(arrays))

    def _facts(self, arrays: Sequence[Array]) -> Facts:
        names = self.source.names
        return {f"a shape depends on {names[at]!r}, whose value": arrays[at].tolist() for at in self._fixed}

    def _key(self, argument: Callable[[int], Array]) -> Hashable:
        return tuple([(at, (x := argument(at)).shape, x.tobytes()) for at in self._fixed])

    def _options_for(self, arrays: Sequence[Array]) -> Options:
        """A variant is dumped to a folder named after its first call's open sizes and fixed values."""
        if self._options.dump is None or not self._dumps_apart:
            return self._options
        sizes = [
            size
            for each, array in zip(self.source.parameters, arrays, strict=True)
            for at, size in enumerate(array.shape)
            if not each.has_rank or each.shape[at] is None
        ]
        parts = ["x".join(map(str, sizes)), *(",".join(map(str, arrays[at].flat)) for at in self._fixed)]
        parts += [f"variant{self.compilations + 1}"] * (self._values_change and not any(parts))
        return replace(self._options, dump=self._options.dump / "_".join(filter(None, parts))[:200])
