"""What `tensorweld.quantize` does."""

import bisect
from collections.abc import Callable, Collection, Hashable, Sequence

import numpy as np

from tensorweld.compress.layers import Layer
from tensorweld.compress.quantization.activations import observe
from tensorweld.compress.quantization.options import QuantizeOptions
from tensorweld.compress.quantization.quantizer import (
    QuantizedLayer,
    Quantizer,
    calibrated,
    find_sites,
    is_watchable,
    nothing_to_quantize,
    unit,
)
from tensorweld.compress.report import Errors
from tensorweld.compress.source import Batch, Call, CompressedSource, Trial, compiled, trials
from tensorweld.errors import ArgumentError
from tensorweld.formats.source import Source

_RANKING_BATCHES = 4  # Of each shape. Every layer is tried alone on these.


def quantize(
    source: Source,
    batches: Sequence[Batch] | None,
    options: QuantizeOptions,
    progress: Callable[[str], None] = lambda stage: None,
) -> Source:
    progress("finding the layers")
    if batches is None:
        return CompressedSource(source, Quantizer(options, {}))
    found = trials(source, batches)
    sites = [find_sites(trial.graph) for trial in found]
    if not any(sites):
        if all(any(not x.size for x in batch) for batch in batches):
            raise ArgumentError("every calibration batch is empty", fix="pass the inputs of typical calls")
        raise nothing_to_quantize(found[0].graph)
    progress("calibrating")
    watched = [[x for x in each if isinstance(x, Layer) and is_watchable(x)] for each in sites]
    forms: dict[Hashable, QuantizedLayer] = {}
    for stats in observe(found, watched):
        forms |= calibrated(stats, options)
    quantizer = Quantizer(options, forms)
    if options.max_error is not None:
        _keep_within(options.max_error, quantizer, found, progress)
    return CompressedSource(source, quantizer, batches)


def _keep_within(
    budget: float, quantizer: Quantizer, trials: Sequence[Trial], progress: Callable[[str], None]
) -> None:
    """Leaves the most sensitive layers in float, so that no result's error is above the budget."""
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
