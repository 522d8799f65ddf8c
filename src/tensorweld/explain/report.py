"""What `Executable.explain` returns."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import final

import numpy as np

from tensorweld.backends.cpu.backend import generate
from tensorweld.backends.gpu.compiler import compile_graph
from tensorweld.backends.gpu.render import render as render_for_gpu
from tensorweld.driver.backends import find_backend
from tensorweld.driver.files import write_atomically
from tensorweld.driver.variant import Variant
from tensorweld.errors import ArgumentError, UnsupportedError
from tensorweld.explain import gpu_survey
from tensorweld.explain.assembly import kernel_assembly, program_assembly
from tensorweld.explain.findings import Findings
from tensorweld.explain.page import page
from tensorweld.explain.profile import events
from tensorweld.explain.survey import survey
from tensorweld.explain.text import step_text, summary_text, terminal_width
from tensorweld.frontends.origins import Origins
from tensorweld.ir.ops.collective import refuse_collectives
from tensorweld.ir.types import Array
from tensorweld.kernels.loops import statements as s
from tensorweld.runtime.arguments import check_arguments
from tensorweld.runtime.gpu.devices import open_device
from tensorweld.target.host import host_target

_Listing = Callable[[int | None], str]


@final
class Report:
    """Print it for a table of the kernels. Its wording and layout are for people, and may change."""

    def __init__(self, variant: Variant, origins: Origins, arguments: Sequence[object]) -> None:
        if (kernels := find_backend(variant.settings.backend).kernels) is None:
            raise UnsupportedError(f"the {variant.settings.backend} back end has no kernels to explain")
        refuse_collectives(variant.graph, "explain")
        arrays = check_arguments(variant.graph.parameter_types, arguments)
        if variant.pure:
            variant, arrays = variant.pure, [*arrays, np.zeros((), np.uint64)]
        # Generating again is cheaper than having every executable keep its plan and its loops.
        self._findings, self._listing = (_on_cpu if kernels == "cpu" else _on_gpu)(variant, origins, arrays)

    def __repr__(self) -> str:
        return summary_text(self._findings, terminal_width())

    def details(self, kernel: int | None = None) -> str:
        """All about one kernel (3 for `k3`), or the whole report with no kernel left out."""
        if kernel is None:
            return summary_text(self._findings, terminal_width(), everything=True)
        return step_text(self._findings, self._findings.kernels[self._checked(kernel)], terminal_width())

    def assembly(self, kernel: int | None = None) -> str:
        """That of one kernel, or of the whole program. For a GPU it is the generated source."""
        return self._listing(None if kernel is None else self._checked(kernel))

    def save(self, path: str | os.PathLike[str], *, assembly: bool = False) -> None:
        """Writes one self-contained HTML page, with each kernel's assembly if that is asked for."""
        name = os.fspath(path) if isinstance(path, os.PathLike) else path
        if not isinstance(name, str) or "\0" in name:
            raise ArgumentError(f"save takes the path of a file, but got {path!r}")
        kernels = self._findings.kernels if assembly else []
        listings = {step.name: self.assembly(number) for number, step in enumerate(kernels)}
        try:
            write_atomically(Path(name), page(self._findings, listings))
        except OSError as error:
            raise ArgumentError(f"cannot write {name}: {error.strerror}") from None

    def _checked(self, kernel: object) -> int:
        count = len(self._findings.kernels)
        if not isinstance(kernel, int) or not 0 <= kernel < count:
            fix = f"pass a number from 0 to {count - 1}" if count else "the program has no kernels"
            raise ArgumentError(f"there is no kernel {kernel!r}", fix=fix)
        return kernel


def _on_cpu(variant: Variant, origins: Origins, arrays: Sequence[Array]) -> tuple[Findings, _Listing]:
    # Kernels that share a launch are taken apart, so that each has a time of its own.
    generated = generate(variant.graph, host_target(), replace(variant.settings.options, bundles=False))
    launches = [each for each in events(generated.code.body) if isinstance(each, s.Launch)]

    def listing(kernel: int | None) -> str:
        return program_assembly(generated) if kernel is None else kernel_assembly(launches[kernel], generated)

    return survey(variant, generated, origins, arrays), listing


def _on_gpu(variant: Variant, origins: Origins, arrays: Sequence[Array]) -> tuple[Findings, _Listing]:
    gpu = open_device(variant.settings.backend).gpu
    code = compile_graph(variant.graph, gpu, variant.settings.options)
    names = gpu_survey.kernel_names(code)

    def listing(kernel: int | None) -> str:
        if kernel is None:
            return code.source
        return (
            render_for_gpu({name: code.grids[name]}, gpu)
            if (name := names[kernel])
            else "// It is never launched.\n"
        )

    return gpu_survey.survey(variant, code, origins, arrays), listing
