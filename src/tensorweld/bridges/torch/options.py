"""Checks the `options` of torch.compile."""

import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Final

import torch

from tensorweld.driver.binding import listed
from tensorweld.driver.settings import Settings, check_settings
from tensorweld.errors import ArgumentError

_OWN: Final = ("freeze", "fallback")
_SHARED: Final = ("backend", "threads", "memory_limit", "autotune", "exact", "recompute", "dump", "tf32")
_DUMPS: Final = itertools.count()


@dataclass(frozen=True, slots=True)
class Options:
    shared: Settings
    freeze: bool = False
    fallback: bool = True

    def settings(self) -> Settings:
        """Those of the next program. Each is dumped to a folder of its own."""
        return replace(self.shared, dump=self.shared.dump and self.shared.dump / str(next(_DUMPS)))


def check_options(options: Mapping[str, Any]) -> Options:
    for name, value in options.items():
        if name not in _OWN + _SHARED:
            raise ArgumentError(
                f"there is no option {name!r}", fix=f"choose from {listed([*_OWN, *_SHARED])}"
            )
        if name in _OWN and not isinstance(value, bool):
            raise ArgumentError(f"{name} must be True or False, but is {value!r}")
    settings = check_settings((), **{name: options[name] for name in _SHARED if name in options})
    if options.get("threads") is None and "TENSORWELD_THREADS" not in os.environ:
        settings = settings.with_options(threads=min(settings.options.threads, torch.get_num_threads()))
    return Options(settings, **{name: options[name] for name in _OWN if name in options})
