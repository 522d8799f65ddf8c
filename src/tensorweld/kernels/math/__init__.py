"""Math functions of f32 and f64 as loop-IR expressions, within 3 ULP over their whole domain.

A lane's result depends on the target, but never on the lane count or on the other lanes.
"""

from tensorweld.kernels.math.arithmetic import Arithmetic
from tensorweld.kernels.math.exponential import exp, expm1, logistic
from tensorweld.kernels.math.fused import fma, odd_fma
from tensorweld.kernels.math.logarithm import log, log1p
from tensorweld.kernels.math.powers import cbrt, power, rsqrt
from tensorweld.kernels.math.remainder import remainder
from tensorweld.kernels.math.sigmoids import erf, tanh
from tensorweld.kernels.math.trigonometry import atan2, cos, sin, tan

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
