"""The `options` of torch.compile, and the reports of what its `fallback` leaves to PyTorch."""

import functools
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Final

import torch

from tensorweld.driver.compile import check_option_names, compile_options
from tensorweld.driver.variants import takes_data_sizes
from tensorweld.errors import Location, UnsupportedError, warn
from tensorweld.runtime.options import Options, check_flag

_OWN: Final = ("freeze", "fallback")
_DUMPS: Final = itertools.count()
LEFT_TO_PYTORCH: Final[dict[str, str]] = {}  # The reason for each op, over the whole process.


@dataclass(frozen=True)
class TorchOptions:
    shared: Options
    freeze: bool = False
    fallback: bool = True

    @functools.cached_property
    def is_open(self) -> bool:
        """Whether programs may be given their sizes at run time."""
        return takes_data_sizes(self.shared)

    def for_next_program(self) -> Options:
        """Each program is dumped to a folder of its own."""
        return replace(self.shared, dump=self.shared.dump and self.shared.dump / str(next(_DUMPS)))


def check_options(given: Mapping[str, Any]) -> TorchOptions:
    check_option_names(given, _OWN, without=("donate", "pins"))
    own = {name: check_flag(name, given[name]) for name in _OWN if name in given}
    shared = compile_options(**{name: given[name] for name in given if name not in _OWN})
    if given.get("threads") is None and "TENSORWELD_THREADS" not in os.environ:
        shared = replace(shared, threads=min(shared.threads, torch.get_num_threads()))
    return TorchOptions(shared, **own)


class Reporter:
    """Names each op of one graph once."""

    def __init__(self, options: TorchOptions) -> None:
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
