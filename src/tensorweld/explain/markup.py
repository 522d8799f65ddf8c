"""Builds HTML and SVG. Any string that is not `Markup` is escaped, so users' text cannot become a tag."""

import html
from collections.abc import Iterable
from typing import TypeAlias

from tensorweld.explain.findings import Step
from tensorweld.explain.wording import printable


class Markup(str):
    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content]"


def tag(name: str, /, *children: Content, **attributes: object) -> Markup:
    """An attribute loses a trailing underscore, and has its others turned into hyphens. None omits it."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(_attribute(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{pairs}>{_joined(children)}</{name}>")


def _attribute(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def _joined(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return html.escape("\n".join(map(printable, content.split("\n"))))
    return "".join(map(_joined, content))


def kind(step: Step) -> str:
    """The class that gives a step its colour."""
    return step.roof.bound if step.roof and step.calls else "untimed"
