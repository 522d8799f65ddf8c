"""JAX imports this when it starts. It is outside our package, which is imported only if it is wanted."""

import os


def initialize() -> None:
    if os.environ.get("TENSORWELD_JAX", "").strip().lower() not in ("", "0", "false", "no", "off"):
        from tensorweld.jax.switch import enable_at_start

        enable_at_start()
