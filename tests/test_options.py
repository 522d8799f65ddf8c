"""Each option is declared once, and all that takes options follows the declaration."""

import inspect

import pytest

import tensorweld as tw
from tensorweld.cli.commands import run
from tensorweld.driver.compile import compile_options
from tensorweld.errors import UnsupportedError
from tensorweld.runtime.options import OPTIONS, Options

SOME = {"threads": 1, "memory_limit": 0, "autotune": True, "exact": True, "donate": [0]}
SOME |= {"recompute": 2, "pins": {"%0": "stage"}, "dump": "folder", "tf32": True}


def test_the_signature_of_compile_has_every_option_with_its_default_and_help():
    _, *parameters = inspect.signature(tw.compile).parameters.values()
    defaults = {each.name: each.default for each in parameters}
    assert defaults.pop("shapes") is None  # It says when to compile, and so is no part of `Options`.
    assert defaults.keys() == OPTIONS.keys()
    assert compile_options(**defaults) == Options()
    for name, option in OPTIONS.items():
        assert f"{name}: {option.help}" in " ".join(tw.compile.__doc__.split())


def test_the_command_line_has_every_option_but_donate():
    assert OPTIONS.keys() - {each.name for each in run.params} == {"donate"}


@pytest.mark.parametrize(
    ("backend", "takes"),
    [
        ("cpu", "autotune, donate, dump, exact, memory_limit, pins, recompute, threads"),
        ("cuda", "donate, dump, exact, pins, recompute, tf32"),
        ("opencl", "donate, dump, exact, pins, recompute"),
        ("reference", "donate, exact, threads"),
        ("pjrt", "dump, exact"),
    ],
)
def test_a_back_end_refuses_what_it_does_not_honour(backend, takes):
    assert SOME.keys() == OPTIONS.keys() - {"backend"}
    for name, value in SOME.items():
        if name in takes.split(", "):
            assert getattr(compile_options(["x"], backend=backend, **{name: value}), name) is not None
        else:
            with pytest.raises(UnsupportedError, match=f"cannot take {name}\n.* takes {takes}$"):
                compile_options(["x"], backend=backend, **{name: value})
