"""Runs many programs in one executable, so that linking and starting an emulator are paid for once."""

import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from targets.toolchains import SUPPORT, undefined_in

from tensorweld.backends.cpu.compiler import generate
from tensorweld.backends.cpu.llvm.objects import object_code
from tensorweld.backends.cpu.llvm.render import ENTRY
from tensorweld.ir.types import TensorType
from tensorweld.runtime import abi
from tensorweld.runtime.options import Options

WORKERS = 2  # As in batch.c.
MEMORY = {"memcpy", "memmove", "memset"}


@dataclass(frozen=True)
class Job:
    """`judge` takes the results, and raises AssertionError if they are wrong."""

    name: str
    llvm: str
    inputs: list[np.ndarray]
    results: list[TensorType]
    judge: Callable[[list[np.ndarray]], None]
    weights: tuple[np.ndarray, ...] = ()
    scratch_bytes: int = 0
    status: int = abi.STATUS_OK


def graph_job(name, graph, inputs, target, judge, status=abi.STATUS_OK):
    made = generate(graph, target, Options(WORKERS))
    weights = tuple(weight.array for weight in made.layout.weights)
    scratch = made.layout.arena_bytes + WORKERS * made.code.local_bytes
    return Job(name, made.llvm, list(inputs), list(graph.result_types), judge, weights, scratch, status)


def foreign_symbols(paths, target):
    """What the objects need besides the memory functions and, on a Cortex-M, libgcc's arithmetic."""
    return [
        name
        for name in undefined_in(paths)
        if name not in MEMORY and not (target.architecture == "thumbv7em" and _is_arithmetic(name))
    ]


def _is_arithmetic(name):
    return name.startswith("__aeabi_") and not name.startswith(("__aeabi_mem", "__aeabi_unwind"))


def write_objects(jobs, target, folder):
    paths = [folder / f"job{number}.o" for number in range(len(jobs))]
    for path, job in zip(paths, jobs, strict=True):
        path.write_bytes(object_code(job.llvm.replace(f"@{ENTRY}(", f"@{path.stem}("), target))
    return paths


def failures(jobs, toolchain, folder, target=None):
    """What went wrong, by the job's name. `target` is the jobs', if that is not quite the toolchain's."""
    assert jobs
    target = target or toolchain.target
    objects = write_objects(jobs, target, folder)
    if foreign_symbols(objects, target):
        needs = {job.name: foreign_symbols([path], target) for job, path in zip(jobs, objects, strict=True)}
        return {name: f"it needs {symbols}" for name, symbols in needs.items() if symbols}
    (folder / "entries.c").write_text(_table([path.stem for path in objects]))
    (folder / "in.bin").write_bytes(b"".join(map(_request, jobs)))
    ran = toolchain.run([SUPPORT / "batch.c", folder / "entries.c", *objects], folder)
    found = {}
    with (folder / "out.bin").open("rb") as out:
        for job in jobs:
            parts = [out.read(type.nbytes) for type in job.results]
            if not (status := out.read(4)):
                return found | {job.name: f"the program ended with status {ran.status}: {ran.stderr}"}
            try:
                assert int.from_bytes(status, "little") == job.status, f"it returned {status}"
                pairs = zip(parts, job.results, strict=True)
                job.judge([np.frombuffer(part, type.dtype.numpy).reshape(type.shape) for part, type in pairs])
            except AssertionError as error:
                found[job.name] = str(error)[:500]
    assert ran.status == 0, ran.stderr
    return found


def _table(names):
    entry = "typedef int Entry(void **, void **, void **, void *, void *);"
    return f"{entry}\nEntry {', '.join(names)};\nEntry *const entries[] = {{{', '.join(names)}, 0}};\n"


def _request(job):
    parts = [struct.pack("<III", len(job.inputs), len(job.weights), len(job.results))]
    for x in *job.inputs, *job.weights:
        parts += [struct.pack("<II", x.nbytes, x.real.itemsize), x.tobytes()]
    for type in job.results:
        parts.append(struct.pack("<II", type.nbytes, type.dtype.itemsize // (1 + type.dtype.is_complex)))
    scratch_bytes = job.scratch_bytes + -job.scratch_bytes % abi.ALIGNMENT
    return b"".join([*parts, struct.pack("<II", scratch_bytes, abi.ALIGNMENT)])
