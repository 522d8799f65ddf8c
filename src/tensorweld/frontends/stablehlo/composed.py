"""Handlers of the ops that the library composes from primitives."""

from collections.abc import Sequence

from tensorweld.frontends.stablehlo.site import Handlers, Site
from tensorweld.ir.graph import Value
from tensorweld.library import bits, normalization, random, windows
from tensorweld.library.fourier.fft import fft
from tensorweld.library.tensor import Tensor, is_nan, where


def _bitcast(site: Site) -> Value:
    return bits.bitcast(site.b, site.operand, site.result_dtype())


def _reduce_precision(site: Site) -> Value:
    widths = site.integer("exponent_bits"), site.integer("mantissa_bits")
    reduced = bits.reduce_precision(site.b, site.operand, *widths)
    if site.scope.module.jaxlib and not widths[1]:  # XLA keeps NaN, though such a format has none.
        return where(is_nan(x := Tensor(site.b, site.operand)), x, x.wrap(reduced)).value
    return reduced


def _fft(site: Site) -> Value:
    kind = site.choice("fft_type", ("FFT", "IFFT", "RFFT", "IRFFT"))
    return fft(site.b, site.operand, kind, site.integers("fft_length"))


def _rng(site: Site) -> Value:
    first, second, shape = site.take(3)
    distribution = site.choice("rng_distribution", ("UNIFORM", "NORMAL"))
    return random.rng(site.b, distribution, first, second, site.known_shape(shape))


def _rng_bit_generator(site: Site) -> Sequence[Value]:
    return random.rng_bit_generator(site.b, site.text("rng_algorithm"), site.operand, site.result_type(1))


def _select_and_scatter(site: Site) -> Value:
    x, source, initial = site.take(3)
    select, scatter = map(site.scalar_region, site.take_regions(2))
    window = site.integers("window_dimensions", (1,) * x.rank)
    strides, padding = (
        site.integers("window_strides", (1,) * x.rank),
        site.integers("padding", (0, 0) * x.rank),
    )
    return windows.select_and_scatter(
        site.b, x, source, initial, select, scatter, window, strides, padding[0::2], padding[1::2]
    )


def _normalization(site: Site) -> tuple[float, int]:
    return site.number("epsilon"), site.integer("feature_index")


def _batch_norm_inference(site: Site) -> Value:
    x, scale, offset, mean, variance = site.take(5)
    return normalization.batch_norm_inference(site.b, x, scale, offset, mean, variance, *_normalization(site))


def _batch_norm_training(site: Site) -> Sequence[Value]:
    x, scale, offset = site.take(3)
    return normalization.batch_norm_training(site.b, x, scale, offset, *_normalization(site))


def _batch_norm_grad(site: Site) -> Sequence[Value]:
    x, scale, mean, variance, grad = site.take(5)
    return normalization.batch_norm_grad(site.b, x, scale, mean, variance, grad, *_normalization(site))


OPS: Handlers = {
    "stablehlo.batch_norm_grad": _batch_norm_grad,
    "stablehlo.batch_norm_inference": _batch_norm_inference,
    "stablehlo.batch_norm_training": _batch_norm_training,
    "stablehlo.bitcast_convert": _bitcast,
    "stablehlo.fft": _fft,
    "stablehlo.reduce_precision": _reduce_precision,
    "stablehlo.rng": _rng,
    "stablehlo.rng_bit_generator": _rng_bit_generator,
    "stablehlo.select_and_scatter": _select_and_scatter,
}
