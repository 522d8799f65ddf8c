"""An image as files: one entry, and a file for each large weight that the compiler derived.

An entry is a line of JSON, then the object code, then the small weights. The program's own large constants
are not stored at all. A derived one is named after its digest, so programs share its file.
"""

import json
from collections.abc import Sequence
from dataclasses import fields
from enum import StrEnum, auto
from io import BytesIO
from typing import Final, NamedTuple

import numpy as np

from tensorweld.driver.cache.keys import key_of
from tensorweld.driver.cache.outline import Outline, type_as_json, type_from_json
from tensorweld.driver.cache.store import Store
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.image import Image
from tensorweld.runtime.weights import Weight, resident

LARGE_BYTES: Final = 64 << 10
_FACTS = [field.name for field in fields(Image) if field.name not in ("objects", "weights", "packed")]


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


def write_entry(store: Store, key: str, image: Image, notices: Sequence[str], graph: Graph) -> None:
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


def read_entry(store: Store, key: str, outline: Outline) -> tuple[Image, list[str]] | None:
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
    return Image(objects=objects, weights=tuple(weights), **record["facts"]), record["notices"]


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
