"""A layer's input covariance, damped and inverted. A matrix of weights is [inputs, outputs]."""

from typing import Final

import numpy as np

from tensorweld.ir.types import Array

_WIDEST: Final = 5000  # Inputs. The correlations of more are kept only within parts.
_DAMPING: Final = 0.01
_DAMPING_WHEN_SQUARE: Final = 0.1  # With as many inputs as samples, a plain fit learns them by heart.
_LEAST: Final = 1e-3
_DIRECT: Final = 64


def parts(inputs: int) -> list[slice]:
    """Runs of inputs that are narrow enough to invert."""
    count = -(-inputs // _WIDEST)
    return [slice(inputs * part // count, inputs * (part + 1) // count) for part in range(count)]


def damped_covariance(x: Array) -> Array:
    """Of centred [samples, inputs]. Damping charges for moving a weight, so that the fit is not all noise.

    An input is damped by the geometric mean of its own variance and the typical one. So a rarely active one
    is not fitted to its few samples, and yet a constant one costs nothing to remove.
    """
    samples, inputs = x.shape
    covariance: Array = x.T @ x / np.float32(samples)
    typical = float(np.trace(covariance)) / inputs or 1.0
    scales = np.sqrt(covariance.diagonal() * typical) + _LEAST * typical
    covariance.flat[:: inputs + 1] += scales * (_DAMPING + _DAMPING_WHEN_SQUARE * inputs / samples)
    return covariance


def inverse_factor(covariance: Array) -> Array:
    """The upper triangle U for which U.T @ U is the inverse.

    Row i of U says how the inputs after i best make up for a change to i, while those before it stay.
    """
    return _inverse_factor(covariance.astype(np.float64)).astype(np.float32)


def _inverse_factor(h: Array) -> Array:
    """By halves, so that the work is matrix products. NumPy has no triangular solver."""
    if len(h) <= _DIRECT:
        return np.triu(np.linalg.inv(np.linalg.cholesky(h[::-1, ::-1])[::-1, ::-1]))
    half = len(h) // 2
    factor = np.zeros_like(h)
    factor[half:, half:] = last = _inverse_factor(h[half:, half:])
    link = h[:half, half:] @ last.T
    factor[:half, :half] = first = _inverse_factor(h[:half, :half] - link @ link.T)
    factor[:half, half:] = -(first @ link) @ last
    return factor


def normalised(x: Array) -> tuple[Array, float]:
    """In single precision, divided by the power of two that keeps squares and their sums in range."""
    scale = 2.0 ** int(np.frexp(max(float(x.max(initial=0)), -float(x.min(initial=0))))[1])
    wide = x if x.dtype == np.float32 and 1e-30 < scale < 1e30 else x.astype(np.float64)
    return np.asarray(wide / scale, np.float32), scale


def centred(samples: Array) -> tuple[Array, float]:
    """Normalised, once each column's mean is taken off."""
    return normalised(samples - samples.mean(axis=0, dtype=np.float64).astype(samples.dtype))
