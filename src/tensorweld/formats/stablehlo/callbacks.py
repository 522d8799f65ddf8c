"""The handler of JAX's calls to Python: `pure_callback`, `io_callback`, `debug.print` and `debug.callback`.

The text has only each function's index, so the functions are provided when the program is loaded.
"""

from collections.abc import Sequence

from tensorweld.errors import UnsupportedError
from tensorweld.formats.stablehlo.context import Handlers, ImportContext, Item, flatten
from tensorweld.formats.stablehlo.syntax import Tensor
from tensorweld.ir.callbacks import callback


def callback_name(index: int, *, takes_token: bool) -> str:
    """JAX's function for an ordered callback takes a token first, and gives it back."""
    return f"jax.{'ordered' if takes_token else 'unordered'}.{index}"


def _callback(ctx: ImportContext) -> Sequence[Item]:
    """All run in the order of the text, so that covers those which JAX orders with tokens."""
    if not ctx.scope.module.jaxlib:
        raise UnsupportedError(
            "the program calls back into Python, but its text does not hold the function",
            fix="call it from JAX, with tensorweld.jax",
        )
    tokens: list[Item] = [() for type in ctx.declared if not isinstance(type, Tensor)]
    name = callback_name(ctx.fields("mhlo.backend_config").integer("index"), takes_token=bool(tokens))
    operands, types = flatten(ctx.items), map(ctx.result_type, range(len(ctx.declared) - len(tokens)))
    return [*tokens, *ctx.b.effect(callback(name, [x.type for x in operands], list(types)), *operands)]


CUSTOM_CALLS: Handlers = dict.fromkeys(
    ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback"), _callback
)
