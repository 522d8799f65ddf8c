"""The back end of `torch.compile(model, backend="tensorweld")`. PyTorch finds it by its entry point."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorweld.errors import ArgumentError, UnsupportedError

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise UnsupportedError("tensorweld.torch needs PyTorch", fix="run `pip install torch`") from error

from tensorweld.torch.capture import capture
from tensorweld.torch.options import LEFT_TO_PYTORCH, check_options

__all__ = ["backend", "left_to_pytorch"]


def backend(
    graph: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """Compiles a graph that Dynamo captured. `options` and `mode` are those of `torch.compile`."""
    if mode is not None:
        raise ArgumentError(
            f"tensorweld has no mode {mode!r}", fix='leave it out, or try options={"autotune": True}'
        )
    return capture(graph, examples, check_options(options or {}))


def left_to_pytorch() -> dict[str, str]:
    """The ops that compiled graphs have left to PyTorch so far in this process, each with the reason."""
    return dict(LEFT_TO_PYTORCH)
