"""Keeps a program within an error budget, by leaving its most sensitive layers in float."""

import bisect
from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from tensorweld.compress.calibration import Call, Trial, compiled
from tensorweld.compress.measures import Errors
from tensorweld.compress.quantization.quantizer import Quantizer, find_sites, unit
from tensorweld.errors import ArgumentError

_RANKING_BATCHES = 4  # Of each shape. Every layer is tried alone on these.


def keep_within(
    budget: float, quantizer: Quantizer, trials: Sequence[Trial], progress: Callable[[str], None]
) -> None:
    """Sets `quantizer.allowed`, so that no result's error over all the batches is above the budget."""
    units = list(dict.fromkeys(unit(site) for trial in trials for site in find_sites(trial.graph)))
    originals = (compiled(trial.graph) for trial in trials)
    expected = [[call(*batch) for batch in x.batches] for call, x in zip(originals, trials, strict=True)]

    def error(calls: Sequence[Call], switches: Sequence[object] = (), batches: int | None = None) -> float:
        errors = Errors()
        for call, trial, results in zip(calls, trials, expected, strict=True):
            for batch, wanted in zip(trial.batches[:batches], results, strict=False):
                errors.add(call(*batch, *switches), wanted)
        return errors.worst

    def fits(allowed: Collection[Hashable]) -> bool:
        quantizer.allowed = frozenset(allowed)
        return error([compiled(quantizer(trial.graph).graph) for trial in trials]) <= budget

    def switched(allowed: Collection[Hashable], batches: int | None = None) -> float:
        return error(switchable, [np.array(each in allowed) for each in units], batches)

    progress("measuring the error")
    if fits(units):
        return
    progress("finding the most sensitive layers")
    switchable = [compiled(quantizer.switchable(trial.graph, units)) for trial in trials]
    ranked = sorted(units, key=lambda each: switched({each}, _RANKING_BATCHES))
    most = bisect.bisect(
        range(1, len(units)), False, key=lambda count: switched(set(ranked[:count])) > budget
    )
    # The real program's sums are rounded a little differently, so it has the last word.
    if not any(fits(ranked[:count]) for count in range(most, 0, -1)):
        raise ArgumentError(
            f"no layer can be quantized within an error of {budget:g}: "
            f"the least sensitive one alone causes {switched(ranked[:1]):.2g}",
            fix="allow more, or try 16-bit activations or quantizing only the weights",
        )
