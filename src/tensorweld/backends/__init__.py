"""The back ends, and finding one by its name.

Only that one is imported, so a broken plug-in harms no other.
"""

import importlib
from typing import TYPE_CHECKING, Final

from tensorweld.errors import ArgumentError, BackendError, listed
from tensorweld.runtime.backend import Backend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

GROUP: Final = "tensorweld.backends"
# These are entry points too, but reading every package's metadata would slow each start.
OWN: Final = {
    "cpu": "tensorweld.backends.cpu:CPU",
    "reference": "tensorweld.backends.reference:REFERENCE",
    "opencl": "tensorweld.backends.gpu:OPENCL",
    "cuda": "tensorweld.backends.gpu:CUDA",
    "pjrt": "tensorweld.backends.pjrt:PJRT",
}
FOUND: Final[dict[str, Backend]] = {}


def find_backend(name: object) -> Backend:
    if not isinstance(name, str):
        raise _unknown(name)
    if name not in FOUND:
        FOUND[name] = _own(name) if name in OWN else _plugged_in(name)
    return FOUND[name]


def backend_names() -> list[str]:
    return [*OWN, *sorted({entry.name for entry in _entry_points()} - OWN.keys())]


def _own(name: str) -> Backend:
    module, _, attribute = OWN[name].partition(":")
    backend: Backend = getattr(importlib.import_module(module), attribute)
    return backend


def _plugged_in(name: str) -> Backend:
    entries = [entry for entry in _entry_points() if entry.name == name]
    if not entries:
        raise _unknown(name)
    packages = listed(sorted(entry.dist.name if entry.dist else entry.value for entry in entries))
    if len(entries) > 1:
        raise BackendError(
            f"there are {len(entries)} back ends named {name!r}, from the packages {packages}",
            fix="uninstall all but one",
        )
    repair = f"repair or reinstall the package {packages}"
    try:
        backend = entries[0].load()
    except (Exception, SystemExit) as error:
        problem = f"the {name} back end cannot be imported: {type(error).__name__}: {error}"
        raise BackendError(problem, fix=repair) from error
    if not isinstance(backend, Backend):
        problem = f"the {name} back end, {entries[0].value}, was not made by tensorweld.plugin.backend"
        raise BackendError(problem, fix=repair)
    return backend


def _entry_points() -> list["EntryPoint"]:
    from importlib.metadata import entry_points

    return list(entry_points(group=GROUP))


def _unknown(name: object) -> ArgumentError:
    return ArgumentError(f"there is no back end {name!r}", fix=f"choose from {listed(backend_names())}")
