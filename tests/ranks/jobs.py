"""Starts jobs on this machine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def mpiexec(ranks, *arguments, **environment):
    pytest.importorskip("mpi4py")
    if not (launcher := shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")):
        pytest.skip("could not import mpiexec")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = launcher, "-n", str(ranks), sys.executable, *map(str, arguments)
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)


def succeeds(ranks, *arguments, **environment):
    done = mpiexec(ranks, *arguments, **environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
