"""The exponentially scaled Bessel function that chlo has, for f64."""

from tensorweld.library.special import coefficients
from tensorweld.library.tensor import Tensor, copysign, sqrt, where


def i1e(x: Tensor) -> Tensor:
    """I1(x) exp(-|x|), which starts as x / 2 and falls off as 1 / sqrt(2 pi x)."""
    size = abs(x)
    near = size / coefficients.I1E_NEAR(size)
    far = coefficients.I1E_FAR(1 / size) / sqrt(size)
    return copysign(where(size < 3, near, where(size < 10, coefficients.I1E_MIDDLE(size), far)), x)
