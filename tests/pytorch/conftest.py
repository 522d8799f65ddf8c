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
    """The number of inputs, the options and the code of each program that the test compiles."""
    from tensorweld.driver import variants

    made, compile = [], variants.Variants.compile

    def recorded(self, opening, source, options, *rest):
        made.append(SimpleNamespace(inputs=len(source.parameters), options=options))
        made[-1].code = compile(self, opening, source, options, *rest)
        return made[-1].code

    monkeypatch.setattr(variants.Variants, "compile", recorded)
    return made
