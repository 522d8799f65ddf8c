"""Splits a large LLVM module into parts that can be compiled side by side, and linked when loaded."""

import re
from typing import Final

_PART_CHARACTERS: Final = 100_000  # Less takes LLVM too little time to be worth a thread.
_LEAST_MOVED: Final = 3000  # Characters.
_MOST_MOVED: Final = 200  # The loader has a page for the addresses that a part takes from others.
_FUNCTION: Final = re.compile(r"^(define .*?^}$)", re.MULTILINE | re.DOTALL)
_KERNEL: Final = re.compile(r"define internal (void @\w+\([^)]*\)) noinline")


def split_module(text: str, most: int) -> list[str]:
    """Each large kernel is defined in one part, and declared in the rest. The first part has the entry.

    Small functions and tables stay private, and are copied to every part, which drops unused ones.
    """
    pieces = _FUNCTION.split(text)
    large = [at for at, piece in enumerate(pieces) if len(piece) >= _LEAST_MOVED and _KERNEL.match(piece)]
    large = sorted(large, key=lambda at: -len(pieces[at]))[:_MOST_MOVED]
    moved = sum(len(pieces[at]) for at in large)
    count = min(most, len(large), moved // _PART_CHARACTERS)
    if count < 2:
        return [text]
    sizes, homes = [len(text) - moved] + [0] * (count - 1), {}
    for at in large:
        homes[at] = home = sizes.index(min(sizes))
        sizes[home] += len(pieces[at])

    def written(at: int, piece: str, part: int) -> str:
        if at in homes and (kernel := _KERNEL.match(piece)):
            return piece.replace("internal ", "", 1) if homes[at] == part else f"declare {kernel[1]} #0"
        is_entry = piece.startswith("define ") and not piece.startswith("define internal ")
        return "" if is_entry and part else piece

    return ["".join(written(at, piece, part) for at, piece in enumerate(pieces)) for part in range(count)]
