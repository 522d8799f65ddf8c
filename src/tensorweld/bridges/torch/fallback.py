"""What is left to PyTorch: telling the user, and running ops whose operands tracing got wrong."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from torch.fx.node import map_arg

from tensorweld.bridges.torch.options import Options
from tensorweld.driver.notices import warn
from tensorweld.errors import Location, UnsupportedError
from tensorweld.frontends.aten.importer import FxNode, is_number
from tensorweld.frontends.aten.types import Sizes

LEFT_TO_PYTORCH: Final[dict[str, str]] = {}  # The reason for each op, over the whole process.


class Reporter:
    """Names each op of one graph once."""

    def __init__(self, options: Options) -> None:
        self._is_allowed = options.fallback
        self._told: set[str] = set()

    def report(self, reasons: Mapping[str, str], where: Location | None = None) -> None:
        """For ops that cannot be compiled, which the user may have made an error."""
        if reasons and not self._is_allowed:
            fix = 'to run such ops in PyTorch, leave out the option "fallback"'
            raise UnsupportedError(f"cannot compile {_listed(reasons)}", where=where, fix=fix)
        self.tell(reasons)

    def tell(self, reasons: Mapping[str, str]) -> None:
        if not reasons.keys() <= self._told:
            self._told.update(reasons)
            LEFT_TO_PYTORCH.update(reasons)
            warn(f"tensorweld leaves these ops to PyTorch: {_listed(reasons)}")


def _listed(reasons: Mapping[str, str]) -> str:
    return "; ".join(f"{name}, as {reason}" for name, reason in reasons.items())


def interpret(nodes: Sequence[FxNode], values: dict[FxNode, Any], sizes: Sizes) -> dict[FxNode, Any]:
    """Runs the nodes in PyTorch, and adds their results to the values of their inputs."""

    def value(x: FxNode) -> Any:
        return sizes.number(x.meta["val"]) if is_number(x) else values[x]

    for node in nodes:
        arguments, options = map_arg((node.args, node.kwargs), value)
        values[node] = node.target(*arguments, **options)
    return values
