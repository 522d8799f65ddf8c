"""One way to compile StableHLO text and call it, for tensorweld and for XLA."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TENSORWELD_CACHE"] = "off"  # Compiling is timed too.

# What JAX users set to get their loops compiled whole instead of run op by op.
XLA_WHOLE_LOOPS = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1000000000"
_STUBBED: list[object] = []  # The code that stubs call.


@dataclass(frozen=True)
class Compiled:
    """`call` takes arguments that went through `place`, and returns once the results are ready."""

    call: Callable[..., Sequence[Any]]
    place: Callable[[np.ndarray], Any]
    scratch_bytes: int

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        return [np.asarray(result) for result in self.call(*map(self.place, arrays))]


def _tensorweld(threads: int | None = None, autotune: float = False) -> Callable[[str], Compiled]:
    import tensorweld as tw

    def build(text: str) -> Compiled:
        executable = tw.compile(tw.parse(text), threads=threads, autotune=autotune)
        return Compiled(executable, lambda array: array, executable.scratch_bytes)

    return build


def _xla(through_tensorweld: bool = False) -> Callable[[str], Compiled]:
    import jax
    from jax.extend.backend import get_backend, get_compile_options

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # The faster mode for call-and-wait.
    jax.numpy.linalg.cholesky(np.eye(2))  # JAX loads LAPACK at its first use, and XLA crashes without it.
    client = get_backend()

    def build(text: str) -> Compiled:
        text = _stub(text) if through_tensorweld else text
        loaded = client.compile_and_load(text, client.devices()[:1], get_compile_options(1, 1))

        def call(*arguments: Any) -> Sequence[Any]:
            results = loaded.execute(arguments)
            for result in results:
                result.block_until_ready()
            return results

        return Compiled(call, jax.device_put, loaded.get_compiled_memory_stats().temp_size_in_bytes)

    return build


def _stub(text: str) -> str:
    """What TENSORWELD_JAX=1 hands to XLA in place of a module."""
    from jax.interpreters import mlir

    from tensorweld.jax.program import Interface, LoadedProgram, read

    module = mlir.ir.Module.parse(text, mlir.make_ir_context())
    _STUBBED.append(program := LoadedProgram(read(module, "main", with_lines=False), {}))
    return str(Interface(module).stub(program.key))


def _xla_with_whole_loops() -> Callable[[str], Compiled]:
    os.environ["XLA_FLAGS"] = XLA_WHOLE_LOOPS
    return _xla()


# Each starts an engine and gives its compiler. XLA reads its flags once, so start one in a process.
ENGINES: dict[str, Callable[[], Callable[[str], Compiled]]] = {
    "tensorweld": _tensorweld,
    "tensorweld-serial": lambda: _tensorweld(threads=1),
    "tensorweld-tuned": lambda: _tensorweld(autotune=3),
    "tensorweld-jax": lambda: _xla(through_tensorweld=True),
    "xla": _xla,
    "xla-loops": _xla_with_whole_loops,
}
