"""The project is not on PyPI, so whoever installed it by name would get somebody else's package."""

import re

import pytest
from samples import ROOT

BY_NAME = re.compile(r"""install\s+(?:-\S+\s+)*["'`]*tensorweld\b(?![./])|(?<![/\w])tensorweld\[""")


@pytest.mark.parametrize("place", ["src", "examples", "benchmarks", "docs", "README.md"])
def test_nothing_advises_installing_the_bare_name(place: str) -> None:
    files = [x for x in (ROOT / place, *(ROOT / place).rglob("*")) if x.suffix in (".py", ".md")]
    assert files
    assert [str(x.relative_to(ROOT)) for x in files if BY_NAME.search(x.read_text())] == []
