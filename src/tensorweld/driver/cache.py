"""The disk cache of compiled programs, and of the signatures of StableHLO texts. docs/cache.md describes it.

An entry is a line of JSON, then the object code, then the small weights. The program's own large constants
are not stored at all. A derived one has a file that is named after its digest, so programs share it.

A program that is found here is loaded without importing the parser, the passes, the planner or even the ops,
which alone would be a quarter of the time to import the package. Hence the imports inside functions.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from enum import StrEnum, auto
from functools import partial
from io import BytesIO
from typing import TYPE_CHECKING, Any, Final, NamedTuple

import numpy as np
import xxhash

from tensorweld.driver.store import Store, is_unchanged, key_of, open_store
from tensorweld.errors import Location
from tensorweld.formats.source import Origin, Parameter, Source
from tensorweld.ir.digest import graph_digest
from tensorweld.ir.graph import Graph, Types
from tensorweld.ir.types import Array, DType, TensorType
from tensorweld.runtime.backend import Backend, Compiled, CompiledModule
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.options import Options
from tensorweld.runtime.weights import Weight, resident
from tensorweld.target import host_target

if TYPE_CHECKING:
    from tensorweld.ir import ops

LARGE_BYTES: Final = 64 << 10
_FACTS = [
    field.name
    for field in fields(CompiledModule)
    if field.name not in ("objects", "weights", "packed", "needs")
]
_CHUNK = 1 << 20


class GraphSignature(NamedTuple):
    """What it takes to call a graph's code, without the graph."""

    parameter_types: Types
    result_types: Types
    has_check: bool


def signature_of(source: Source) -> GraphSignature:
    return source.graph_signature if isinstance(source, CachedSource) else _signature(source.graph())


def _signature(graph: Graph) -> GraphSignature:
    return GraphSignature(graph.parameter_types, graph.result_types, bool(_final_check(graph)))


def _final_check(graph: Graph) -> "ops.Check | None":
    from tensorweld.passes.status import final_check

    return final_check(graph)


def compile_cached(
    store: Store, backend: Backend, source: Source, options: Options, notices: list[str]
) -> Compiled:
    """Loads a program from the cache, or else compiles it and keeps it there.

    `notices` is where the options' observer puts its warnings. They are kept, and put there again.
    """
    assert backend.target
    digest = source.digest if isinstance(source, CachedSource) else graph_digest(source.graph())
    key = key_of("program", digest, options.key(), backend.target())
    inputs, outputs, has_check = signature_of(source)

    def load(module: CompiledModule) -> Compiled:
        for code in backend.runtime(module):
            _share(store, code)
        check = _final_check(source.graph()) if has_check else None
        return backend.load(module, inputs, outputs, options.aliases, check)

    if entry := _read_entry(store, key, source, options):
        with suppress(MissingWeightError):
            compiled = load(entry[0])
            notices += entry[1]
            return compiled
    graph = source.graph()
    module = backend.build(graph, replace(options, emit_runtime=partial(_share, store)))
    assert isinstance(module, CompiledModule)
    compiled = load(module)
    if is_unchanged():
        _write_entry(store, key, module, notices, graph)
    return compiled


def _share(store: Store, code: Permanent) -> None:
    """Takes a part of the runtime from the cache, or puts it there."""
    key = key_of("runtime", code.name, host_target().triple)
    if (contents := store.read(key)) is None:
        store.write(key, code.emit())
    elif code.object_code is None:
        code.object_code = contents.tobytes()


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


def _write_entry(
    store: Store, key: str, module: CompiledModule, notices: Sequence[str], graph: Graph
) -> None:
    """Call it while the module is loaded: the weights are written from where they then are."""
    own = _constants(graph)
    placed = [(weight, _place(weight, (weight.type, weight.digest) in own)) for weight in module.weights]
    if not store.has_room_for(sum(x.type.nbytes for x, place in placed if place is not _Place.GRAPH)):
        return
    for weight in (weight for weight, place in placed if place is _Place.FILE):
        name = _weight_key(weight.type, weight.digest)
        if not (store.holds(name) or store.write(name, _bytes(weight))):
            return
    record = {
        "facts": {name: getattr(module, name) for name in _FACTS},
        "needs": module.needs and module.needs.as_json(),
        "code_bytes": [len(code) for code in module.objects],
        "weights": [(_type_as_json(x.type), x.digest.hex(), place) for x, place in placed],
        "notices": notices,
    }
    small = (_bytes(weight) for weight, place in placed if place is _Place.ENTRY)
    store.write(key, json.dumps(record, default=np.generic.item).encode(), b"\n", *module.objects, *small)


def _read_entry(
    store: Store, key: str, source: Source, options: Options
) -> tuple[CompiledModule, list[str]] | None:
    """The module and its notices. Loading the module may raise MissingWeightError."""
    if (contents := store.read(key)) is None:
        return None
    file = BytesIO(contents.data)
    record = json.loads(file.readline())
    objects = tuple(map(file.read, record["code_bytes"]))
    own = _constants(source.graph()) if any(place == _Place.GRAPH for *_, place in record["weights"]) else {}

    def weight(type: TensorType, digest: bytes, place: str) -> Weight:
        if place == _Place.GRAPH:
            return own[type, digest]
        if place == _Place.FILE:
            return _InFile(type, digest, store)
        return _InEntry(type, digest, _typed(np.frombuffer(file.read(type.nbytes), np.uint8), type).copy())

    weights = [
        weight(_type_from_json(x), bytes.fromhex(digest), place) for x, digest, place in record["weights"]
    ]
    needs = options.binding.needs_from_json(record["needs"]) if options.binding else None
    return CompiledModule(objects, weights=tuple(weights), needs=needs, **record["facts"]), record["notices"]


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


def _type_as_json(type: TensorType) -> list[object]:
    return [type.dtype.name, *map(int, type.shape)]


def _type_from_json(record: list[Any]) -> TensorType:
    return TensorType(DType[record[0]], tuple(record[1:]))


def text_source(text: str, file: str = "<string>") -> Source:
    """Remembers a text's signature, as parsing can take far longer than loading. `file` is for messages."""
    parsed, store = _Unparsed(text, file), open_store()
    if store is None:
        return parsed()
    key = key_of("text", _digest(text))
    if (contents := store.read(key)) is not None:
        names, *sides, has_check, digest = json.loads(contents.tobytes())
        inputs, outputs = (tuple(map(_type_from_json, types)) for types in sides)
        return CachedSource(names, GraphSignature(inputs, outputs, has_check), digest, parsed)
    from tensorweld.ir.ops.control import has_seed

    if not (source := parsed()).is_static or has_seed(graph := source.graph()):
        return source
    signature, digest = _signature(graph), graph_digest(graph)
    if is_unchanged():
        sides = [[*map(_type_as_json, types)] for types in (graph.parameter_types, graph.result_types)]
        store.write(key, json.dumps([source.names, *sides, signature.has_check, digest]).encode())
    return CachedSource(source.names, signature, digest, parsed, graph)


class CachedSource(Source):
    """A static program that is known to be valid. It is parsed only if more than its signature is needed."""

    def __init__(
        self,
        names: Sequence[str],
        signature: GraphSignature,
        digest: str,
        parsed: Callable[[], Source],
        graph: Graph | None = None,
    ) -> None:
        pairs = zip(names, signature.parameter_types, strict=True)
        super().__init__([Parameter(name, x.dtype, x.shape) for name, x in pairs], _Origins(parsed), True)
        self.graph_signature, self.digest = signature, digest
        self._parsed, self._graph = parsed, graph

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        return self._parsed().graph() if self._graph is None else self._graph

    def text(self) -> str:
        return self._parsed().text()


class _Origins:
    def __init__(self, parsed: Callable[[], Source]) -> None:
        self._parsed = parsed

    @property
    def by_location(self) -> Mapping[Location, Origin]:
        return self._parsed().origins.by_location


class _Unparsed:
    """Gives the parsed text, and then lets go of the text, which may hold a model's weights."""

    def __init__(self, text: str, file: str) -> None:
        self._held: Source | str = text
        self._file = file

    def __call__(self) -> Source:
        if isinstance(held := self._held, str):
            from tensorweld.formats.stablehlo import module_source, parse_module

            held = self._held = module_source(parse_module(held, self._file))
        return held


def _digest(text: str) -> bytes:
    digest = xxhash.xxh3_128()
    for start in range(0, len(text), _CHUNK):
        digest.update(text[start : start + _CHUNK].encode(errors="surrogatepass"))
    return digest.digest()
