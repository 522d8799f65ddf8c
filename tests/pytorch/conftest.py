"""Each test starts with a fixed seed, and with nothing compiled."""

from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True)
def fresh():
    torch = pytest.importorskip("torch")
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def programs(monkeypatch):
    """The number of inputs and the options of each program that the test compiles."""
    from tensorweld.torch import segment

    made, compile_source = [], segment.compile_source

    def recorded(source, options, arguments):
        made.append(SimpleNamespace(inputs=len(source.parameters), options=options))
        return compile_source(source, options, arguments)

    monkeypatch.setattr(segment, "compile_source", recorded)
    return made
