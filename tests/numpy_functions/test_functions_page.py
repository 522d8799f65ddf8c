"""The list of functions in the manual is the list that is compiled."""

import runpy
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_page_is_current():
    page = runpy.run_path(str(ROOT / "tools" / "write_numpy_page.py"))["page"]()
    assert (ROOT / "docs" / "numpy-functions.md").read_text() == page, "run tools/write_numpy_page.py"
