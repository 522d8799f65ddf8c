"""Checks the options of `quantize`."""

from dataclasses import dataclass
from typing import Final, TypeVar

import numpy as np

from tensorweld.errors import ArgumentError

T = TypeVar("T")

MODES: Final = ("auto", "static", "dynamic", "weights")
RANGES: Final = ("least_error", "minmax", "percentile")
_BLOCK = 32


@dataclass(frozen=True, slots=True)
class QuantizeOptions:
    mode: str
    ranges: str
    weight_bits: int
    activation_bits: int
    block: int | None
    max_error: float | None


def check_options(
    has_data: bool,
    *,
    mode: object,
    ranges: object,
    weight_bits: object,
    activation_bits: object,
    block: object,
    max_error: object,
) -> QuantizeOptions:
    chosen, bits = _one_of("mode", mode, MODES), _one_of("weight_bits", weight_bits, (8, 4))
    if bits == 4 or block is not None:
        if chosen in ("static", "dynamic"):
            problem = f"4-bit weights and block scales need float activations, but the mode is {chosen!r}"
            raise ArgumentError(problem, fix="use the mode 'weights'")
        chosen = "weights"
    options = QuantizeOptions(
        chosen,
        _one_of("ranges", ranges, RANGES),
        bits,
        _one_of("activation_bits", activation_bits, (8, 16)),
        (_BLOCK if bits == 4 else None) if block is None else _block(block),
        None if max_error is None else _budget(max_error),
    )
    if chosen == "weights" and options.activation_bits != 8:
        raise ArgumentError("activation_bits cannot be set when only the weights are quantized")
    needs = {
        "the mode 'static'": chosen == "static",
        f"ranges={options.ranges!r}": options.ranges != RANGES[0],
        "max_error": max_error is not None,
    }
    if not has_data and (name := next(filter(needs.get, needs), None)):
        raise ArgumentError(f"{name} needs calibration data", fix="pass the inputs of some typical calls")
    return options


def _one_of(name: str, value: object, choices: tuple[T, ...]) -> T:
    for choice in choices if isinstance(value, str | int | np.integer) else ():
        if choice == value:
            return choice
    raise ArgumentError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}")


def _block(value: object) -> int:
    if not isinstance(value, int | np.integer) or int(value) < 2:
        raise ArgumentError(f"block must be a whole number of at least 2, but is {value!r}")
    return int(value)


def _budget(value: object) -> float:
    if not isinstance(value, float | np.floating) or not 0 < float(value) < 1:
        fix = "it is a relative error: 0.01 allows 1%"
        raise ArgumentError(f"max_error must be between 0 and 1, but is {value!r}", fix=fix)
    return float(value)
