"""A compiled program as plain data, and how to make a function of it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tensorweld.ir.graph import Aliases, Types
from tensorweld.ir.types import Array
from tensorweld.runtime.backend import Compiled
from tensorweld.runtime.call import native_function
from tensorweld.runtime.loader import load_object
from tensorweld.runtime.weights import Weight, all_resident

if TYPE_CHECKING:
    from tensorweld.ir import ops


@dataclass(frozen=True, slots=True)
class Image:
    """Nothing in it but `packed` depends on the process that made it."""

    objects: tuple[bytes, ...]
    entry: str  # The symbol of the function that `abi` describes.
    weights: tuple[Weight, ...]
    scratch_bytes: int
    threads: int
    is_brief: bool  # Whether a call is too short to be worth releasing the GIL.
    packed: tuple[Array, ...] = ()  # Keeps weights resident that were made ahead of loading. Never stored.
    ranks: int = 1  # How many the job must have.


def load_image(
    image: Image, inputs: Types, outputs: Types, aliases: Aliases, check: "ops.Check | None"
) -> Compiled:
    """The rest are those of the program that the image was built from."""
    job = None
    if image.ranks > 1:
        from tensorweld.runtime.mpi.job import job_of

        job = job_of(image.ranks)
    call = native_function(
        load_object(*image.objects),
        image.entry,
        inputs=inputs,
        outputs=outputs,
        weights=all_resident(image.weights),
        aliases=aliases,
        check=check,
        scratch_bytes=image.scratch_bytes,
        threads=image.threads,
        release_gil=not image.is_brief,
        job=job.address if job else 0,
    )
    return Compiled(job.in_turn(call) if job else call, image.scratch_bytes)
