"""The stated limits on a program. Each is far above real use, and keeps a bad file harmless."""

from collections.abc import Sequence

from tensorweld.errors import LimitError, Location
from tensorweld.ir.sizes import Size

MAX_NESTING = 100  # Of regions and calls together; of types and attributes likewise.
MAX_RANK = 32  # NumPy stops at 64 axes, and lowering a windowed op doubles the rank.
MAX_BYTES = 1 << 48  # Of one tensor: what a 64-bit machine can address.
MAX_OPERATIONS = 5_000_000  # With every call replaced by its function.


def check_nesting(depth: int, where: Location | None) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"the program nests more than {MAX_NESTING} levels deep", where=where)


def check_shape(shape: Sequence[int | None], itemsize: int) -> None:
    """An empty or open axis counts as 1, since the strides of the others must still be representable."""
    if len(shape) > MAX_RANK:
        raise LimitError(f"a tensor of rank {len(shape)} is past the limit of {MAX_RANK}")
    size = itemsize
    for length in shape:
        size *= 1 if isinstance(length, Size) else length or 1
    if size > MAX_BYTES:
        raise LimitError(f"a tensor of shape {list(shape)} is past the limit of {MAX_BYTES:,} bytes")
