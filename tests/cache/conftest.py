"""A cache in a fresh folder, and a count of the compilations that it does not spare."""

import pytest

from tensorweld.backends.cpu import compiler as backend


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    folder = tmp_path / "the café's cache"
    monkeypatch.setenv("TENSORWELD_CACHE", str(folder))
    monkeypatch.delenv("TENSORWELD_CACHE_BYTES", raising=False)
    monkeypatch.setattr(
        "tensorweld.driver.cache.is_unchanged", lambda: True
    )  # Someone may be editing as the tests run.
    return folder


@pytest.fixture
def builds(monkeypatch):
    made, build = [], backend.build_module

    def counted(*arguments):
        made.append(module := build(*arguments))
        return module

    monkeypatch.setattr(backend, "build_module", counted)
    return made
