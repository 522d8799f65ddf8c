"""Loads loop IR that was written for a measurement, through the same path as a compiled program."""

from collections.abc import Callable, Sequence

from tensorweld.backends.cpu.codegen import object_code
from tensorweld.backends.cpu.render import ENTRY, render
from tensorweld.ir.types import Array, TensorType
from tensorweld.kernels.loops import statements as s
from tensorweld.runtime.call import native_function
from tensorweld.runtime.loader import load_object
from tensorweld.target.host import host_target


def load_probe(
    body: s.Block,
    inputs: Sequence[TensorType],
    outputs: Sequence[TensorType],
    threads: int,
    *,
    weights: Sequence[Array] = (),
    arena_bytes: int = 0,
    local_bytes: int = 0,
) -> Callable[..., tuple[Array, ...]]:
    target = host_target()
    return native_function(
        load_object(object_code(render(body, target, arena_bytes, local_bytes), target)),
        ENTRY,
        inputs=inputs,
        outputs=outputs,
        weights=weights,
        scratch_bytes=arena_bytes + threads * local_bytes,
        threads=threads,
        release_gil=True,
    )
