"""What the text calls each op, so that a report can show it and a user can refer to it."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from tensorweld.errors import Location
from tensorweld.frontends.origins import Origin
from tensorweld.frontends.stablehlo.lexer import unquote
from tensorweld.frontends.stablehlo.module import LOC_PART, Module, exporter_line
from tensorweld.frontends.stablehlo.syntax import Operation, Region

_WRAPPER = re.compile(r"^p?jit\([^/]*\)/")  # JAX starts every name with that of the traced function.


class TextOrigins:
    """Keeps little of the module, and reads the text of each `loc(...)` only when asked."""

    def __init__(self, module: Module) -> None:
        self._locs = module.locs
        self._operations: list[tuple[Location, str, str, str]] = []
        for function in module.functions.values():
            prefix = "" if function is module.entry else f"@{function.name}/"
            self._operations += [
                (each.where, prefix + each.results[0], each.name, each.loc)
                for each in _operations(function.body)
                if each.results
            ]

    @functools.cached_property
    def by_location(self) -> Mapping[Location, Origin]:
        """A name is `%5` in the entry, `@f/%5` elsewhere, and `%5:12` with its line if regions reuse it."""
        counts = Counter(name for _, name, _, _ in self._operations)
        return {
            where: Origin(
                name if counts[name] == 1 else f"{name}:{where.line}",
                op.rpartition(".")[2],
                self._label(loc),
                exporter_line(loc, self._locs),
            )
            for where, name, op, loc in sorted(self._operations, key=lambda each: each[0].line)
        }

    def _label(self, loc: str) -> str:
        """The name of a named location. TensorFlow fuses two, of which the first is the op's type."""
        text = self._locs.get(loc, loc)
        parts = [text]
        if text.startswith("fused"):
            parts = [self._locs.get(part[0], part[0]) for part in LOC_PART.finditer(text)]
        matches = filter(None, map(LOC_PART.match, parts))
        names = (unquote(match[1]) for match in matches if match[1] and not match[2])
        return next((_WRAPPER.sub("", name) for name in names if not name.endswith(":")), "")


def _operations(region: Region) -> Iterator[Operation]:
    pending = [region]
    while pending:
        for operation in pending.pop().operations:
            yield operation
            # The parser makes up a region for `reduce ... applies`, and puts it where the op is.
            pending += [
                inner
                for inner in operation.regions
                if all(each.where != operation.where for each in inner.operations[:1])
            ]
