"""Draws scratch memory over time: each buffer at its offset in the arena, for as long as it lives."""

import itertools
from collections.abc import Iterator

from tensorweld.explain import wording as w
from tensorweld.explain.findings import Findings
from tensorweld.explain.markup import Markup, tag

_WIDTH, _HEIGHT = 1100, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 10, 12, 28
_MOST_LABELS = 24
_CHARACTER = 6.6  # The width of one, in a label.


def live_bytes(findings: Findings) -> list[int]:
    """At each step: the arena's buffers that are live, and the step's own tile buffers."""
    changes = [0] * (len(findings.steps) + 1)
    for life in findings.lifetimes:
        changes[life.first] += life.nbytes
        changes[life.last + 1] -= life.nbytes
    arena = itertools.accumulate(changes)
    return [live + step.local_bytes for step, live in zip(findings.steps, arena, strict=False)]


def memory_plot(findings: Findings) -> Markup:
    plot = _Plot(findings)
    parts = plot.axes(), plot.buffers(), plot.tile_buffers(), plot.live()
    return tag("svg", parts, class_="plot", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", aria_label="Memory over time")


class _Plot:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._step_width = (_WIDTH - _LEFT - _RIGHT) / len(findings.steps)
        self._byte_height = (_HEIGHT - _TOP - _BOTTOM) / findings.scratch_bytes

    def _x(self, step: float) -> float:
        return _LEFT + step * self._step_width

    def _y(self, nbytes: int) -> float:
        return _HEIGHT - _BOTTOM - nbytes * self._byte_height

    def axes(self) -> Iterator[Markup]:
        steps, top = self._findings.steps, self._findings.scratch_bytes
        for nbytes in range(0, top + 1, max(1, (1 << top.bit_length()) // 8)):
            y = self._y(nbytes)
            yield tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=y, y2=y, class_="grid")
            yield tag("text", w.size(nbytes), x=_LEFT - 8, y=y + 4, text_anchor="end", class_="faint")
        for at in range(0, len(steps), -(-len(steps) // _MOST_LABELS)):
            label = tag("text", steps[at].name, x=self._x(at + 0.5), y=_HEIGHT - 9, text_anchor="middle")
            yield tag("a", label, href=f"#{steps[at].name}")

    def buffers(self) -> Iterator[Markup]:
        for life in self._findings.lifetimes:
            yield self._block("buffer", life.holds, life.offset, life.nbytes, life.first, life.last)

    def tile_buffers(self) -> Iterator[Markup]:
        for at, step in enumerate(self._findings.steps):
            if step.local_bytes:
                yield self._block(
                    "tiles", "tile buffers", self._findings.arena_bytes, step.local_bytes, at, at
                )

    def _block(self, kind: str, holds: str, offset: int, nbytes: int, first: int, last: int) -> Markup:
        steps = self._findings.steps
        x, y = self._x(first), self._y(offset + nbytes)
        width, height = (last + 1 - first) * self._step_width, nbytes * self._byte_height
        parts = [
            tag("title", f"{holds}\n{w.size(nbytes)}, from {steps[first].name} to {steps[last].name}"),
            tag("rect", x=x, y=y, width=width, height=max(height, 0.5), class_=kind),
        ]
        fitting = (text for text in (holds, holds.rpartition(" ")[0]) if len(text) * _CHARACTER < width - 12)
        if height >= 17 and (label := next(fitting, "")):
            parts.append(tag("text", label, x=x + 6, y=y + min(height / 2 + 4, 17)))
        return tag("a", parts, href=f"#{steps[first].name}")

    def live(self) -> Markup:
        levels = [self._y(nbytes) for nbytes in live_bytes(self._findings)]
        path = "".join(f"V{y:.1f}H{self._x(at + 1):.1f}" for at, y in enumerate(levels))
        return tag("path", d=f"M{_LEFT},{levels[0]:.1f}{path}", class_="live")
