"""What `tensorweld.quantize` does."""

from collections.abc import Callable, Hashable, Sequence

from tensorweld.compress.calibration import Batch, trials
from tensorweld.compress.layers import Layer
from tensorweld.compress.quantization.budget import keep_within
from tensorweld.compress.quantization.options import Options
from tensorweld.compress.quantization.quantizer import Quantizer, find_sites, nothing_to_quantize
from tensorweld.compress.quantization.recipes import Recipe, calibrated, is_watchable
from tensorweld.compress.quantization.statistics import observe
from tensorweld.compress.source import CompressedSource
from tensorweld.errors import ArgumentError
from tensorweld.frontends.source import Source


def quantize(
    source: Source,
    batches: Sequence[Batch] | None,
    options: Options,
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
    recipes: dict[Hashable, Recipe] = {}
    for seen in observe(found, watched):
        recipes |= calibrated(seen, options)
    quantizer = Quantizer(options, recipes)
    if options.max_error is not None:
        keep_within(options.max_error, quantizer, found, progress)
    return CompressedSource(source, quantizer, batches)
