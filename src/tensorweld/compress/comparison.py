"""What `tensorweld.compare` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

from tensorweld.explain import findings

_HEADINGS = ("layer", "became", "size", "multiply-adds", "time", "error")


@final
@dataclass(frozen=True, slots=True, repr=False)
class Comparison:
    """Of two programs or two layers. In each pair the original comes first. It prints as a table."""

    name: str
    how: str
    bytes: tuple[int, int]
    multiply_adds: tuple[int, int]
    seconds: tuple[float, float]
    error: float | None  # Relative. None where it cannot be measured, as for a layer inside a loop.
    layers: tuple["Comparison", ...] = ()

    def __repr__(self) -> str:
        rows = [_HEADINGS, *map(_cells, (*self.layers, self))]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        (before, after), (slow, quick) = self.bytes, self.seconds
        summary = f"{after / max(before, 1):.0%} of the size, and {slow / quick:.2f} times the speed."
        note = " Each layer's time and error are for that layer alone." if self.layers else ""
        return "\n".join([*lines, "", summary + note])


def _cells(row: Comparison) -> Sequence[str]:
    return (
        findings.printable(row.name),
        row.how,
        " -> ".join(map(findings.size, row.bytes)),
        " -> ".join(findings.scaled(x, 1000, ("", "k", "M", "G", "T")).strip() for x in row.multiply_adds),
        " -> ".join(map(findings.duration, row.seconds)),
        "-" if row.error is None else f"{row.error:.2%}",
    )
