"""Makes the names and messages of a model safe to write in C."""

import re
import unicodedata
from collections.abc import Sequence

from tensorweld.errors import ArgumentError

_LONGEST = 48
_LONGEST_TEXT = 500  # C99 promises string literals of only 4,095 characters.
# NAME.h would hide one of these from every file that has the folder on its include path.
_SYSTEM_HEADERS = re.compile(
    "alloca|assert|complex|ctype|endian|errno|fcntl|features|fenv|float|inttypes|limits|locale|malloc|math|"
    "memory|newlib|pthread|reent|sched|setjmp|signal|std(alloc|arg|atomic|bool|def|int|io|lib)|strings?|"
    "tgmath|threads|time|unistd|wchar|wctype"
)


def check_name(name: object) -> str:
    """The name of a build starts its files' names, its symbols and its macros."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9]){0,63}", name):
        raise ArgumentError(
            f"the name {name!r} cannot start a C identifier",
            fix="use up to 64 ASCII letters and digits, a letter first, with single underscores between them",
        )
    if _SYSTEM_HEADERS.fullmatch(name.lower()) or name.lower().startswith("tensorweld"):
        raise ArgumentError(f"the header {name}.h would clash with another", fix=f"use my_{name}, say")
    return name


def check_labels(labels: Sequence[object]) -> None:
    """With no underscore in a label, one set's identifiers cannot be another's."""
    seen = set()
    for label in labels:
        if not isinstance(label, str) or not re.fullmatch(r"[A-Za-z0-9]{1,32}", label):
            raise ArgumentError(
                f"{label!r} cannot name a set of shapes", fix="use up to 32 ASCII letters and digits"
            )
        if label.lower() in seen:
            raise ArgumentError(f"two sets of shapes are named {label!r}, but for case")
        seen.add(label.lower())


def stems(names: Sequence[str]) -> list[str]:
    """Distinct runs of lower-case words. They always get a prefix, so none is a keyword or a macro."""
    plain = [_stem(name) or str(position) for position, name in enumerate(names)]
    # A name that needs no change keeps its spelling, wherever it stands.
    order = sorted(range(len(names)), key=lambda at: plain[at] != names[at])
    chosen, taken, wanted = list(plain), set(), set(plain)
    for at in order:
        number = 1
        while chosen[at] in taken or (number > 1 and chosen[at] in wanted):
            number += 1
            chosen[at] = f"{plain[at]}_{number}"
        taken.add(chosen[at])
    return chosen


def _stem(name: str) -> str:
    letters = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return "_".join(re.findall(r"[a-z0-9]+", letters.lower()))[:_LONGEST].rstrip("_")


def quoted(text: str) -> str:
    """A string literal in ASCII. It has no trigraph, and neither starts nor ends a comment."""
    data = text[:_LONGEST_TEXT].encode(errors="backslashreplace")
    plain = "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data)
    return '"' + re.sub(r"(?<=/)\*|\*(?=/)", r"\\052", plain) + '"'
