"""The disk cache of compiled programs. docs/cache.md describes it.

A program that is found here is loaded without importing the parser, the passes, the planner or even the ops,
which alone would be a quarter of the time to import the package. Hence the imports inside functions.
"""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from enum import StrEnum, auto
from io import BytesIO
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import numpy as np

from tensorweld.driver.options import Settings
from tensorweld.driver.store import Store, is_unchanged, key_of, options_part
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.runtime.backend import Compiled, CompiledModule, ModuleCompiler
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.weights import Weight, resident
from tensorweld.target import host_target

if TYPE_CHECKING:
    from tensorweld.ir import ops


# Enough about a graph to find its code and call it. The graph itself may not have been made yet.


@dataclass(frozen=True, slots=True)
class Outline:
    parameter_types: tuple[TensorType, ...]
    result_types: tuple[TensorType, ...]
    has_check: bool
    graph: Callable[[], Graph]
    known_digest: str | None = None

    @staticmethod
    def of(graph: Graph) -> "Outline":
        return Outline(graph.parameter_types, graph.result_types, bool(_final_check(graph)), lambda: graph)

    def digest(self) -> str:
        return self.known_digest or graph_digest(self.graph())

    def check(self) -> "ops.Check | None":
        return _final_check(self.graph()) if self.has_check else None


def _final_check(graph: Graph) -> "ops.Check | None":
    from tensorweld.passes.status import final_check

    return final_check(graph)


def type_as_json(type: TensorType) -> list[object]:
    return [type.dtype.name, *map(int, type.shape)]


def type_from_json(record: list[Any]) -> TensorType:
    return TensorType(DType[record[0]], tuple(record[1:]))


# A compiled module as files: one entry, and a file for each large weight that the compiler derived.
#
# An entry is a line of JSON, then the object code, then the small weights. The program's own large constants
# are not stored at all. A derived one is named after its digest, so programs share its file.

LARGE_BYTES: Final = 64 << 10
_FACTS = [
    field.name for field in fields(CompiledModule) if field.name not in ("objects", "weights", "packed")
]


class MissingWeightError(Exception):
    """A weight's file is gone or damaged."""


class _Place(StrEnum):
    ENTRY = auto()
    GRAPH = auto()
    FILE = auto()


class _InEntry(NamedTuple):
    type: TensorType
    digest: bytes
    array: Array
    is_deferred: bool = False


class _InFile(NamedTuple):
    """It is read only if the process has no copy yet."""

    type: TensorType
    digest: bytes
    store: Store
    is_deferred: bool = True

    @property
    def array(self) -> Array:
        if (contents := self.store.read(_weight_key(self.type, self.digest))) is None:
            raise MissingWeightError
        return _typed(contents, self.type)


def write_entry(store: Store, key: str, image: CompiledModule, notices: Sequence[str], graph: Graph) -> None:
    """Call it while the image is loaded: the weights are written from where they then are."""
    own = _constants(graph)
    placed = [(weight, _place(weight, (weight.type, weight.digest) in own)) for weight in image.weights]
    if not store.has_room_for(sum(x.type.nbytes for x, place in placed if place is not _Place.GRAPH)):
        return
    for weight in (weight for weight, place in placed if place is _Place.FILE):
        name = _weight_key(weight.type, weight.digest)
        if not (store.holds(name) or store.write(name, _bytes(weight))):
            return
    record = {
        "facts": {name: getattr(image, name) for name in _FACTS},
        "code_bytes": [len(code) for code in image.objects],
        "weights": [(type_as_json(x.type), x.digest.hex(), place) for x, place in placed],
        "notices": notices,
    }
    small = (_bytes(weight) for weight, place in placed if place is _Place.ENTRY)
    store.write(key, json.dumps(record, default=np.generic.item).encode(), b"\n", *image.objects, *small)


def read_entry(store: Store, key: str, outline: Outline) -> tuple[CompiledModule, list[str]] | None:
    """The image and its notices. Loading the image may raise MissingWeightError."""
    if (contents := store.read(key)) is None:
        return None
    file = BytesIO(contents.data)
    record = json.loads(file.readline())
    objects = tuple(map(file.read, record["code_bytes"]))
    own = _constants(outline.graph()) if any(place == _Place.GRAPH for *_, place in record["weights"]) else {}

    def weight(type: TensorType, digest: bytes, place: str) -> Weight:
        if place == _Place.GRAPH:
            return own[type, digest]
        if place == _Place.FILE:
            return _InFile(type, digest, store)
        return _InEntry(type, digest, _typed(np.frombuffer(file.read(type.nbytes), np.uint8), type).copy())

    weights = [
        weight(type_from_json(x), bytes.fromhex(digest), place) for x, digest, place in record["weights"]
    ]
    return CompiledModule(objects=objects, weights=tuple(weights), **record["facts"]), record["notices"]


def _constants(graph: Graph) -> dict[tuple[TensorType, bytes], Weight]:
    from tensorweld.ir import ops

    found = (node.op for node in graph.all_nodes())
    return {(op.type, op.digest): op for op in found if isinstance(op, ops.Constant)}


def _place(weight: Weight, is_own: bool) -> _Place:
    if weight.type.nbytes < LARGE_BYTES:
        return _Place.ENTRY
    return _Place.GRAPH if is_own else _Place.FILE


def _weight_key(type: TensorType, digest: bytes) -> str:
    return key_of("weight", type, digest)


def _bytes(weight: Weight) -> memoryview:
    return np.ascontiguousarray(resident(weight)).reshape(-1).view(np.uint8).data


def _typed(data: Array, type: TensorType) -> Array:
    return data.view(type.dtype.numpy).reshape(type.shape)


# Loads a program from the cache, or else compiles it and keeps it there.


def compile_cached(
    store: Store, images: ModuleCompiler, outline: Outline, settings: Settings, notices: list[str]
) -> Compiled:
    """`notices` is where the options' observer puts its warnings. They are kept, and put there again."""
    options = settings.options
    # A pin that names nothing leaves no mark in the graph, but it does have a warning.
    pins = [(pin.name, pin.placement) for pin in settings.pins]
    key = key_of("program", outline.digest(), options_part(options), pins, settings.backend, images.target())

    def load(image: CompiledModule) -> Compiled:
        for code in images.runtime(image):
            _share(store, code)
        return images.load(
            image, outline.parameter_types, outline.result_types, options.aliases, outline.check()
        )

    if entry := read_entry(store, key, outline):
        with suppress(MissingWeightError):
            compiled = load(entry[0])
            notices += entry[1]
            return compiled
    graph = outline.graph()
    compiled = load(image := images.build(graph, options))
    if is_unchanged():
        write_entry(store, key, image, notices, graph)
    return compiled


def _share(store: Store, code: Permanent) -> None:
    """Takes a part of the runtime from the cache, or puts it there."""
    key = key_of("runtime", code.name, host_target().triple)
    if (contents := store.read(key)) is None:
        store.write(key, code.emit())
    elif code.object_code is None:
        code.object_code = contents.tobytes()
