"""Math functions of f32 and f64 as loop-IR expressions, within 3 ULP over their whole domain.

A lane's result depends on the target, but never on the lane count or on the other lanes.
"""

from tensorweld.codegen.math.arithmetic import Arithmetic
from tensorweld.codegen.math.exact import fma, odd_fma, remainder
from tensorweld.codegen.math.exponential import (
    cbrt,
    erf,
    exp,
    expm1,
    log,
    log1p,
    logistic,
    power,
    rsqrt,
    tanh,
)
from tensorweld.codegen.math.trigonometry import atan2, cos, sin, tan

__all__ = [
    "Arithmetic",
    "atan2",
    "cbrt",
    "cos",
    "erf",
    "exp",
    "expm1",
    "fma",
    "log",
    "log1p",
    "logistic",
    "odd_fma",
    "power",
    "remainder",
    "rsqrt",
    "sin",
    "tan",
    "tanh",
]
