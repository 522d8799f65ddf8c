"""The manual and the example say what the code does."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from aot.networks import shell
from gpu.running import device_for
from samples import EXAMPLE, ROOT
from targets.toolchains import require

import tensorweld as tw

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The examples of the other pages are run beside the tests of their subjects.
SELF_CONTAINED = "api", "jax", "numpy", "onnx", "quantization", "ranks", "sizes", "stablehlo", "tuning"


def blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def anchors(page: Path) -> set[str]:
    """Those that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_ops_page_is_current() -> None:
    page = runpy.run_path(str(ROOT / "tools" / "write_ops_page.py"))["page"]()
    assert (ROOT / "docs" / "ops.md").read_text() == page, "run tools/write_ops_page.py"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page: Path) -> None:
    for name, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_source_names_only_pages_that_exist() -> None:
    text = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    assert {name for name in re.findall(r"docs/[\w-]+\.md", text) if not (ROOT / name).exists()} == set()


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_paths_that_a_page_names_exist(page: str) -> None:
    paths = re.findall(r"`(\w[\w/]*(?:/|\.py))`", (ROOT / "docs" / page).read_text())
    assert paths
    assert [x for x in paths if not (ROOT / x).exists() and not (ROOT / "src/tensorweld" / x).exists()] == []


def test_the_readme_lists_every_page() -> None:
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in SELF_CONTAINED)])
def test_the_python_examples_run(page: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(ROOT)
    examples = blocks(page, "python")
    assert examples
    for example in examples:
        exec(example, {})


def test_the_tutorial_prints_what_it_shows(tmp_path: Path) -> None:
    require("cc")
    page = "docs/tutorial.md"
    (tmp_path / "nearest.py").write_text("\n".join(blocks(page, "python")))
    (tmp_path / "main.c").write_text(*blocks(page, "c"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    printed = shell(tmp_path, "bash", "-ec", *blocks(page, "sh"), env=os.environ | {"PATH": path})
    error, report, labels = blocks(page, "text")
    assert error in printed
    assert printed.endswith(labels)
    assert "1 kernel," in printed
    for words in "of roof", "stage nearest.py:7", "materialise nearest.py:8", "why stored: inlined, its":
        assert words in report
        assert words in printed


def test_the_example_is_what_its_script_writes(tmp_path: Path) -> None:
    """Compared by results, since the text changes with JAX's version."""
    script = shutil.copy(EXAMPLE.with_name("export_attention.py"), tmp_path)
    subprocess.run([sys.executable, script], check=True)
    random = np.random.default_rng(0)
    shapes = {"x": (128, 256), "qkv": (256, 768), "out": (256, 256)}
    inputs = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    fresh, kept = (tw.compile(tw.load(path), "reference") for path in (tmp_path / EXAMPLE.name, EXAMPLE))
    np.testing.assert_allclose(fresh(**inputs), kept(**inputs), atol=1e-4)


def test_the_gpu_example_runs() -> None:
    device_for("opencl")
    exec(blocks("docs/gpu.md", "python")[0], {})
