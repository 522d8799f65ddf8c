"""What `quantize` does."""

from tensorweld.cli.compressing import compress_model
from tensorweld.cli.request import Compression
from tensorweld.compress.quantization.options import check_options
from tensorweld.compress.quantization.quantize import quantize


def quantize_model(request: Compression, **given: object) -> None:
    options = check_options(bool(request.calibration), **given)
    compress_model(request, lambda source, batches, stage: quantize(source, batches, options, stage))
