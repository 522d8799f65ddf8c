"""The README's first command, in a clean environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from samples import ROOT

pytestmark = pytest.mark.packaging

FILES = "LICENSE", "README.md", "examples", "pyproject.toml", "src"


def run(*command: str | Path, folder: Path) -> str:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "GIT_"))
    }
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # For `python3`.
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy(folder: Path, *names: str) -> Path:
    folder.mkdir()
    for name in names:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder


def wheel(project: Path) -> str:
    """It is built from the source distribution, so that is tested too."""
    run(sys.executable, "-m", "build", folder=project)
    (path,) = (project / "dist").glob("*.whl")
    return str(path)


def git_url(project: Path) -> str:
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"
    for arguments in ("init",), ("add", "."), (*identity, "commit", "--message=Test"):
        run("git", *arguments, folder=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("distribute", [wheel, git_url])
def test_the_first_command_runs(distribute, tmp_path: Path) -> None:
    command = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    assert command.count("pip install . ") == 1
    project = copy(tmp_path / "project", *FILES, ".gitignore")
    command = command.replace("pip install . ", f"pip install '{distribute(project)}' ")
    elsewhere = copy(tmp_path / "elsewhere", "examples")
    assert "same answer: True" in run("bash", "-ec", command, folder=elsewhere)
    shown = run(".venv/bin/tensorweld", "run", "examples/attention.mlir", folder=elsewhere)
    assert re.search(r"^result0 +f32\[128,256\] +-?\d", shown, re.M)
    (package,) = elsewhere.glob(".venv/lib/*/site-packages/tensorweld")
    assert (package / "py.typed").exists()
    assert not (package.parent / "jax").exists()
    shutil.rmtree(elsewhere / ".venv")  # pytest keeps its folders, and this one is large.
