"""The `prune` command."""

from tensorweld.cli.compressing import compress_model
from tensorweld.cli.request import Compression


def prune_model(request: Compression, sparsity: float, structure: str, block: int | None) -> None:
    from tensorweld.compress.pruning.prune import check_options, prune

    check_options(sparsity, structure, block)
    compress_model(
        request, lambda source, data, stage: prune(source, sparsity, data, structure, block, stage)
    )
