"""What `quantize` does."""

from tensorweld.cli.compressing import compress_model
from tensorweld.cli.request import Compression


def quantize_model(request: Compression, **given: object) -> None:
    from tensorweld.compress.quantization.options import check_options
    from tensorweld.compress.quantization.quantize import quantize

    options = check_options(bool(request.calibration), **given)
    compress_model(request, lambda source, batches, stage: quantize(source, batches, options, stage))
