"""Remembers the outline of each StableHLO text, since parsing can take far longer than loading its code."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import xxhash

from tensorweld.driver.cache import Outline, type_as_json, type_from_json
from tensorweld.driver.store import is_unchanged, key_of, open_store
from tensorweld.errors import Location
from tensorweld.formats.files import unchanged
from tensorweld.formats.source import Origin, Parameter, Source
from tensorweld.ir.graph import Graph
from tensorweld.ir.types import TensorType

_CHUNK = 1 << 20


class CachedSource(Source):
    """A static program that is known to be valid. It is parsed only if more than its outline is needed."""

    def __init__(self, names: Sequence[str], outline: Outline, parsed: Callable[[], Source]) -> None:
        pairs = zip(names, outline.parameter_types, strict=True)
        super().__init__([Parameter(name, x.dtype, x.shape) for name, x in pairs], _Origins(parsed), True)
        self.outline = outline
        self._parsed = parsed

    def graph(self, types: Sequence[TensorType] | None = None) -> Graph:
        return self._parsed().graph()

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


def text_source(text: str, file: str = "<string>") -> Source:
    """`file` is for messages."""
    parsed, store = _Unparsed(text, file), open_store()
    if store is None:
        return parsed()
    key = key_of("text", _digest(text))
    if (contents := store.read(key)) is not None:
        names, inputs, outputs, has_check, digest = json.loads(contents.tobytes())
        inputs, outputs = (tuple(map(type_from_json, types)) for types in (inputs, outputs))
        return CachedSource(
            names, Outline(inputs, outputs, has_check, lambda: parsed().graph(), digest), parsed
        )
    from tensorweld.ir.ops.control import has_seed

    if not (source := parsed()).is_static or has_seed(source.graph()):
        return source
    outline = Outline.of(source.graph())
    outline = replace(outline, known_digest=outline.digest())
    inputs, outputs = (
        [*map(type_as_json, types)] for types in (outline.parameter_types, outline.result_types)
    )
    if is_unchanged():
        store.write(
            key, json.dumps([source.names, inputs, outputs, outline.has_check, outline.digest()]).encode()
        )
    return CachedSource(source.names, outline, parsed)


def file_source(path: Path) -> Source:
    """Reads a file of any format. Only plain StableHLO text is remembered."""
    if text := _plain_text(path):
        return text_source(text, str(path))
    from tensorweld.driver.loading import read_source

    return read_source(path)


def _plain_text(path: Path) -> str | None:
    with suppress(OSError, UnicodeDecodeError), unchanged(path):
        if path.suffix == ".mlir" and path.is_file() and b"\0" not in (data := path.read_bytes()):
            return data.decode()
    return None


def _digest(text: str) -> bytes:
    digest = xxhash.xxh3_128()
    for start in range(0, len(text), _CHUNK):
        digest.update(text[start : start + _CHUNK].encode(errors="surrogatepass"))
    return digest.digest()
