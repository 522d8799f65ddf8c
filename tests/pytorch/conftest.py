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
    """The number of inputs and the settings of each program that the test compiles."""
    from tensorweld.torch import segment

    made, make_variant = [], segment.make_variant

    def recorded(graph, settings, arguments):
        made.append(SimpleNamespace(inputs=len(graph.parameters), settings=settings))
        return make_variant(graph, settings, arguments)

    monkeypatch.setattr(segment, "make_variant", recorded)
    return made
