"""A graph from AOTAutograd, specialised for each set of sizes and weights that it is called with."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tensorweld.bridges.torch.fallback import Reporter
from tensorweld.bridges.torch.freezing import Freezer, Snapshot
from tensorweld.bridges.torch.options import Options
from tensorweld.bridges.torch.partition import Partition
from tensorweld.bridges.torch.stitching import stitch
from tensorweld.driver.notices import warn
from tensorweld.driver.specialise import MAX_SPECIALISATIONS, WARN_AT_COMPILATION
from tensorweld.frontends.aten.importer import FxNode, location, op_name
from tensorweld.frontends.aten.types import SYMBOLIC, Sizes
from tensorweld.runtime.locks import ProcessLock

_Finder = Callable[[Sequence[Any]], float]


@dataclass(slots=True)
class _Entry:
    call: Callable[..., Any]
    last_used: int = 0


class CompiledGraph:
    """`weights` are the positions of the arguments that may be frozen."""

    _boxed_call = True  # AOTAutograd then passes one list, and expects it to be emptied.

    def __init__(self, module: Any, options: Options, weights: Sequence[int] = ()) -> None:
        self._module, self._options = module, options
        self._finders = _finders(module.graph.find_nodes(op="placeholder"))
        self._freezer = Freezer(weights)
        self._clock = itertools.count()
        self._seen: set[tuple[float, ...]] = set()
        self._reporter = Reporter(options)
        self._lock = ProcessLock()

    def __call__(self, boxed: list[Any]) -> Any:
        arguments = tuple(boxed)
        boxed.clear()
        numbers = tuple([find(arguments) for find in self._finders.values()])
        snapshot = self._freezer.find(arguments)
        entry = (snapshot and snapshot.compiled.get(numbers)) or self._specialise(arguments, numbers)
        entry.last_used = next(self._clock)
        return entry.call(*arguments)

    def _specialise(self, arguments: Sequence[Any], numbers: tuple[float, ...]) -> _Entry:
        with self._lock.own():
            snapshot = self._freezer.find(arguments) or self._freezer.take(arguments)
            entries: dict[Any, _Entry] = snapshot.compiled
            if numbers not in entries:
                if len(entries) >= MAX_SPECIALISATIONS:
                    del entries[min(entries, key=lambda key: entries[key].last_used)]
                entries[numbers] = _Entry(self._stitched(snapshot, numbers))
            return entries[numbers]

    def _stitched(self, snapshot: Snapshot, numbers: tuple[float, ...]) -> Callable[..., Any]:
        sizes = Sizes(dict(zip(self._finders, numbers, strict=True)), self._options.shared.backend)
        partition = Partition(self._module.graph, sizes)
        reasons = {op_name(node): reason for node, reason in partition.refused.items()}
        self._reporter.report(reasons, next(map(location, partition.refused), None))
        self._note(numbers)
        return stitch(self._module, partition, snapshot.positions, sizes, self._options)

    def _note(self, numbers: tuple[float, ...]) -> None:
        if numbers in self._seen or len(self._seen) == WARN_AT_COMPILATION:
            return
        self._seen.add(numbers)
        if len(self._seen) == WARN_AT_COMPILATION:
            listing = ", ".join("x".join(map(str, each)) for each in sorted(self._seen))
            warn(
                f"tensorweld has compiled this graph for {len(self._seen)} sets of sizes ({listing}); "
                "pad the inputs to a few fixed ones"
            )


def _finders(placeholders: Sequence[FxNode]) -> dict[Any, _Finder]:
    """How to read each symbol from the arguments. Those that depend on the data are left unknown."""
    finders: dict[Any, _Finder] = {}

    def note(number: Any, find: Callable[..., float]) -> None:
        if (
            isinstance(number, SYMBOLIC)
            and number.node.expr.free_symbols
            and not free_unbacked_symbols(number)
        ):
            finders.setdefault(number.node.expr, find)

    for at, node in enumerate(placeholders):
        example = node.meta.get("val")
        note(example, lambda arguments, at=at: arguments[at])
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            for axis in range(example.dim()):
                note(example.size(axis), lambda arguments, at=at, axis=axis: arguments[at].size(axis))
                note(example.stride(axis), lambda arguments, at=at, axis=axis: arguments[at].stride(axis))
    return finders
