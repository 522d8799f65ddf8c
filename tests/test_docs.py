"""The manual and the example say what the code does."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gpu.running import device_for
from samples import EXAMPLE, ROOT

import tensorweld as tw

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_ops_page_is_current() -> None:
    page = runpy.run_path(str(ROOT / "tools" / "write_ops_page.py"))["page"]()
    assert (ROOT / "docs" / "ops.md").read_text() == page, "run tools/write_ops_page.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page: Path) -> None:
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)[)#]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page() -> None:
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/usage.md", "docs/tuning.md", "docs/numpy.md", "docs/onnx.md", "docs/quantization.md"],
)
def test_the_python_examples_run(page: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(ROOT)
    examples = re.findall(r"```python\n(.*?)```", Path(page).read_text(), re.S)
    assert examples
    for example in examples:
        exec(example, {})


def test_the_example_is_what_its_script_writes(tmp_path: Path) -> None:
    """Compared by results, since the text changes with JAX's version."""
    script = shutil.copy(EXAMPLE.with_name("export_attention.py"), tmp_path)
    subprocess.run([sys.executable, script], check=True)
    random = np.random.default_rng(0)
    shapes = {"x": (128, 256), "qkv": (256, 768), "out": (256, 256)}
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    fresh, kept = (tw.compile(tw.load(path), "reference") for path in (tmp_path / EXAMPLE.name, EXAMPLE))
    np.testing.assert_allclose(fresh(**inputs), kept(**inputs), atol=1e-4)


@pytest.mark.parametrize("page", ["gpu.md", "ranks.md"])
def test_the_first_example_runs(page: str) -> None:
    if page == "gpu.md":
        device_for("opencl")
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[0], {})
