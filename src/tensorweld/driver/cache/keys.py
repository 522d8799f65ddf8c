"""Digests of all that a cached result depends on."""

from typing import Final

import xxhash

from tensorweld.driver.cache import compiler
from tensorweld.ir.digest import field_names, plain
from tensorweld.runtime.backend import Options

# Every other field of Options is in the key, so a new one is too.
CALLBACKS: Final = frozenset({"progress", "observe"})


def key_of(*parts: object) -> str:
    """Of `parts`, and of the compiler."""
    return xxhash.xxh3_128_hexdigest(ascii(plain((compiler.SOURCE, compiler.VERSIONS, parts))).encode())


def options_part(options: Options) -> object:
    return [(name, getattr(options, name)) for name in field_names(Options) if name not in CALLBACKS]
