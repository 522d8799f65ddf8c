"""Reads TensorFlow's graphs, through the StableHLO that TensorFlow writes for them.

Every module here imports TensorFlow. Call `require_tensorflow` first.
"""

import importlib.util

from tensorweld.errors import UnsupportedError


def require_tensorflow(subject: str) -> None:
    if importlib.util.find_spec("tensorflow") is None:
        fix = "install it with pip install tensorflow"
        raise UnsupportedError(f"{subject} needs TensorFlow, which is not installed", fix=fix)
