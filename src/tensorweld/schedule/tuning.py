"""The knobs of the cost model."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Tuning:
    """Each scales one of the model's assumptions. Any positive values give a correct plan."""

    recompute: float = 1.0  # What storing a value costs: higher recomputes more.
    cache: float = 1.0  # The sizes of the caches: lower makes tiles smaller.
    staging: float = 1.0  # What a merged kernel may cost, against its parts: higher merges more.
    hand_off: float = 1.0  # What sharing a kernel between threads costs: lower shares smaller kernels.
