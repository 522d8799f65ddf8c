"""Checks the `options` of torch.compile."""

import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import torch
from torch.fx.node import map_arg

from tensorweld.driver.options import Settings, check_settings
from tensorweld.errors import ArgumentError, Location, UnsupportedError, listed, warn
from tensorweld.torch.aten import FxNode, is_number
from tensorweld.torch.aten.context import Sizes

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


# What is left to PyTorch: telling the user, and running ops whose operands tracing got wrong.

LEFT_TO_PYTORCH: Final[dict[str, str]] = {}  # The reason for each op, over the whole process.


class Reporter:
    """Names each op of one graph once."""

    def __init__(self, options: Options) -> None:
        self._is_allowed = options.fallback
        self._told: set[str] = set()

    def report(self, reasons: Mapping[str, str], where: Location | None = None) -> None:
        """For ops that cannot be compiled, which the user may have made an error."""
        if reasons and not self._is_allowed:
            fix = 'to run such ops in PyTorch, leave out the option "fallback"'
            raise UnsupportedError(f"cannot compile {_listed(reasons)}", where=where, fix=fix)
        self.tell(reasons)

    def tell(self, reasons: Mapping[str, str]) -> None:
        if not reasons.keys() <= self._told:
            self._told.update(reasons)
            LEFT_TO_PYTORCH.update(reasons)
            warn(f"tensorweld leaves these ops to PyTorch: {_listed(reasons)}")


def _listed(reasons: Mapping[str, str]) -> str:
    return "; ".join(f"{name}, as {reason}" for name, reason in reasons.items())


def interpret(nodes: Sequence[FxNode], values: dict[FxNode, Any], sizes: Sizes) -> dict[FxNode, Any]:
    """Runs the nodes in PyTorch, and adds their results to the values of their inputs."""

    def value(x: FxNode) -> Any:
        return sizes.number(x.meta["val"]) if is_number(x) else values[x]

    for node in nodes:
        arguments, options = map_arg((node.args, node.kwargs), value)
        values[node] = node.target(*arguments, **options)
    return values
