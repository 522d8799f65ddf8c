"""The methods of Generator and RandomState, as effects of the program.

The common draws have native code. For any other the program calls NumPy, so only its result's type is needed.
Each function here gives NotImplemented for a call that it cannot defer.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np

from tensorweld.analysis.ranges import value_range
from tensorweld.ir.callbacks import register
from tensorweld.ir.ops import Fault
from tensorweld.ir.ops.effects import DRAW, PYTHON
from tensorweld.ir.types import Array, DType, Shape, TensorType
from tensorweld.library import tensor as t
from tensorweld.library.arrays import broadcast_shapes
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.array import Traced, fresh, is_supported, length, scalar
from tensorweld.numpy.context import element_type
from tensorweld.numpy.conversion import Arguments, Named, as_array, is_symbolic, known, tensor
from tensorweld.numpy.effects import effects_of
from tensorweld.numpy.lengths import shape_of
from tensorweld.numpy.operators import Operators, call
from tensorweld.numpy.performing import SAMPLE, generator_of, performance
from tensorweld.numpy.purity import owner_of
from tensorweld.numpy.selection import Selection
from tensorweld.numpy.texts import packed
from tensorweld.numpy.trace import active
from tensorweld.numpy.trees import Proxy, mapped, original, within
from tensorweld.runtime.native.generators import is_native

# The parameters of each method, in order.
_FLOATS: Final = {
    "beta": "a b size", "chisquare": "df size", "exponential": "scale size", "f": "dfnum dfden size",
    "gamma": "shape scale size", "gumbel": "loc scale size", "laplace": "loc scale size",
    "logistic": "loc scale size", "lognormal": "mean sigma size", "noncentral_chisquare": "df nonc size",
    "noncentral_f": "dfnum dfden nonc size", "normal": "loc scale size", "pareto": "a size",
    "power": "a size", "random": "size dtype out", "random_sample": "size", "rayleigh": "scale size",
    "standard_cauchy": "size",
    "standard_exponential": "size dtype method out", "standard_gamma": "shape size dtype out",
    "standard_normal": "size dtype out", "standard_t": "df size", "triangular": "left mode right size",
    "uniform": "low high size", "vonmises": "mu kappa size", "wald": "mean scale size", "weibull": "a size",
}  # fmt: skip
_INTEGERS: Final = {
    "binomial": "n p size", "geometric": "p size", "hypergeometric": "ngood nbad nsample size",
    "integers": "low high size dtype endpoint", "logseries": "p size", "negative_binomial": "n p size",
    "poisson": "lam size", "randint": "low high size dtype", "zipf": "a size",
}  # fmt: skip
_VECTORS: Final = {
    "dirichlet": "alpha size",
    "multinomial": "n pvals size",
    "multivariate_hypergeometric": "colors nsample size method",
    "multivariate_normal": "mean cov size check_valid tol",
}
_PARAMETERS: Final = _FLOATS | _INTEGERS | _VECTORS | {
    "choice": "a size replace p axis shuffle", "permutation": "x axis", "permuted": "x", "seed": "seed",
    "shuffle": "x axis",
}  # fmt: skip
_WITH_SIZES: Final = {"rand": "random_sample", "randn": "standard_normal"}
METHODS: Final = frozenset({*_PARAMETERS, *_WITH_SIZES})
_SETTINGS: Final = ("dtype", "endpoint", "method", "out", "size")
_UNIFORM: Final = ("random", "random_sample", "uniform")


class Drawer(NamedTuple):
    """A generator of the traced code's."""

    generator: Any
    leaf: int | None = None  # Set for an argument.
    is_own: bool = False  # The function made and seeded it.

    @property
    def is_legacy(self) -> bool:
        return isinstance(self.generator, np.random.RandomState)

    def stream(self) -> Tensor:
        return effects_of(active()).stream(*self)


def deferred(drawer: Drawer, name: str, arguments: Arguments, named: Named) -> Any:
    """The result of a call of one of the METHODS."""
    if name in _WITH_SIZES and not named:
        name, arguments = _WITH_SIZES[name], (arguments or None,)
    names = _PARAMETERS.get(name, "").split()
    given = dict(zip(names, arguments, strict=False))
    if not names or len(arguments) > len(names) or given.keys() & named.keys():
        return NotImplemented
    given = mapped(lambda x: x.compacted() if isinstance(x, Selection) else original(x), given | named)
    if any(isinstance(x, Proxy) for x in within((arguments, named))):
        return NotImplemented
    given = {key: x for key, x in given.items() if x is not None or key not in ("high", "out", "p", "size")}
    if name == "seed":
        seed(drawer, given)
        return None
    if name in ("permutation", "permuted", "shuffle"):
        return _reordered(drawer, name, given)
    if (out := given.pop("out", None)) is not None:
        return _stored(drawer, name, given, out)
    shape = shape_of(given["size"]) if "size" in given else None
    if name == "choice":
        return _choice(drawer, given, shape)
    _try_out(drawer, name, given)
    return (_vectors if name in _VECTORS else _numbers)(drawer, name, given, shape)


def _try_out(drawer: Drawer, name: str, given: Named) -> None:
    """So that NumPy refuses bad constants now, where the function can catch that."""
    others = {key: x for key, x in given.items() if key != "size"}
    if not any(isinstance(x, Operators) for x in within(others)):
        spare = _spare(drawer.is_legacy)
        getattr(spare, name)(**others)


@functools.cache
def _spare(is_legacy: bool) -> Any:
    return np.random.RandomState(0) if is_legacy else np.random.default_rng(0)


def _from_numpy(
    drawer: Drawer, method: Callable[..., Any], given: Named, type: TensorType | None
) -> list[Tensor]:
    """Has the program ask for `method(generator, **given)`."""
    (tensors, make), dtype = packed(given), type and type.dtype.numpy

    def sample(record: Array, *arrays: Array) -> list[Array]:
        result = method(generator_of(record), **make(iter(arrays)))
        return [np.asarray(result, dtype)] if dtype else []

    return effects_of(active()).call(SAMPLE, sample, [drawer.stream(), *tensors], [type] if type else [])


def _method(name: str) -> Callable[..., Any]:
    return lambda generator, **given: getattr(generator, name)(**given)


def seed(drawer: Drawer, given: Named) -> None:
    _from_numpy(drawer, _reseed, given, None)


def _reseed(generator: Any, seed: Any = None) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = np.random.default_rng(seed).bit_generator.state
    elif generator is owner_of(np.random.rand):  # The function, unlike the method, takes any bit generator.
        np.random.seed(seed)
    else:
        generator.seed(seed)


def _stored(drawer: Drawer, name: str, given: Named, out: Any) -> Any:
    is_plain = isinstance(out, Traced) and not out.is_scalar and out.is_row_major and out.layout.is_contiguous
    if not is_plain or drawer.is_legacy or "size" in given or out.dtype != given.get("dtype", np.float64):
        return NotImplemented
    out[...] = deferred(drawer, name, (), given | {"size": tuple(map(length, out.shape))})
    return out


def _shape_of(x: Any) -> Shape:
    return as_array(x).shape


def _numbers(drawer: Drawer, name: str, given: Named, shape: Shape | None) -> Any:
    """One number for each element of the parameters, or of `size`."""
    asked = given.get("dtype", np.int64 if name == "integers" else int if name in _INTEGERS else float)
    own = broadcast_shapes((), *(_shape_of(x) for key, x in given.items() if key not in _SETTINGS))
    is_number = shape is None and not own
    is_weak = is_number and (name in _FLOATS or asked is int or asked is bool)
    dtype = DType.F64 if is_weak and name in _FLOATS else element_type(asked)
    type = TensorType(dtype, own if shape is None else shape)
    made = (
        None
        if own or element_type(asked) not in (DType.F64, DType.I64)
        else _natively(drawer, name, given, type)
    )
    if made is None:
        (made,) = _from_numpy(drawer, _method(name), given, type)
    return scalar(made, is_weak) if is_number else fresh(made)


def _vectors(drawer: Drawer, name: str, given: Named, shape: Shape | None) -> Any:
    vector = _shape_of(given.get("pvals", given.get(_VECTORS[name].split()[0])))
    if len(vector) != 1 or _shape_of(given.get("n", 0)):
        return NotImplemented
    dtype = DType.F64 if name in ("dirichlet", "multivariate_normal") else DType.I64
    return fresh(_from_numpy(drawer, _method(name), given, TensorType(dtype, (*(shape or ()), *vector)))[0])


def _population(x: Any) -> Traced | None:
    """None unless it is a number or an array of them."""
    return as_array(x) if is_symbolic(x) or is_supported(np.asarray(known(x, "")).dtype) else None


def _reordered(drawer: Drawer, name: str, given: Named) -> Any:
    x = given.get("x")
    if "out" in given or (array := _population(x)) is None or not array.is_row_major:
        return NotImplemented
    is_count = isinstance(x, int | np.integer) or (isinstance(x, Traced) and x.is_scalar)
    if name == "permutation" and is_count and array.dtype == np.int64:
        type = TensorType(DType.I64, shape_of([x]))
    elif array.ndim and (name != "shuffle" or x is array):
        type = TensorType(DType.of(array.dtype), array.shape)
    else:
        return NotImplemented

    def reorder(generator: Any, x: Any, **named: Any) -> Any:
        result = getattr(generator, name)(x, **named)
        return x if result is None else result

    (made,) = _from_numpy(drawer, reorder, given, type)
    return array.write(made) if name == "shuffle" else fresh(made, is_ordered=False)


def _choice(drawer: Drawer, given: Named, shape: Shape | None) -> Any:
    items = _population(given.get("a"))
    if items is None or shape == () or given.get("axis", 0) != 0 or (items.ndim > 1 and drawer.is_legacy):
        return NotImplemented
    if not items.ndim and items.dtype != np.int64:
        return NotImplemented
    if given.keys() <= {"a", "size", "replace"} and given.get("replace", True) is True:
        count = length(items.shape[0]) if items.ndim else given["a"]
        made = _integers(drawer, 0, count, False, shape or ())
        positions = scalar(made, is_weak=True) if shape is None else fresh(made)
        return call(np.take, items, positions, 0) if items.ndim else positions
    type = TensorType(DType.of(items.dtype), (*(shape or ()), *items.shape[1:]))
    (made,) = _from_numpy(drawer, _method("choice"), given, type)
    return fresh(made, is_ordered=False) if type.rank else scalar(made, is_weak=not items.ndim)


# Native draws.


def _natively(drawer: Drawer, name: str, given: Named, type: TensorType) -> Tensor | None:
    """For scalar parameters. None if there is no native code for the call."""
    allowed = {"size", *_PARAMETERS[name].split()} - (
        {"dtype"} if drawer.is_legacy and name in _FLOATS else set()
    )
    kinds = {as_array(x).dtype.kind for key, x in given.items() if key not in _SETTINGS}
    if not given.keys() <= allowed - {"method"} or not kinds <= set("if" if name in _FLOATS else "i"):
        return None
    if name in ("integers", "randint") and "low" in given and type.dtype is DType.I64:
        low, high = (given["low"], given["high"]) if "high" in given else (0, given["low"])
        return _integers(drawer, low, high, bool(given.get("endpoint")), type.shape)
    if name in _UNIFORM:
        kind, shift, scale = "uniform", *_interval(drawer, given)
    elif name in ("normal", "standard_normal"):
        kind = "polar" if drawer.is_legacy else "normal"
        shift, scale = tensor(given.get("loc", 0.0 if name == "normal" else -0.0), float), _scale(given)
    elif name in ("exponential", "standard_exponential"):
        kind = "inverted_exponential" if drawer.is_legacy else "exponential"
        shift, scale = tensor(-0.0), _scale(given)
    else:
        return None
    return _native(drawer, kind, shift, scale, type) if type.dtype is DType.F64 and is_native(kind) else None


def _is_traced(given: Named) -> bool:
    return any(isinstance(x, Operators) for key, x in given.items() if key != "size")


def _is_not_negative(x: Tensor) -> Tensor:
    """To NumPy, -0.0 is negative here."""
    return (x.view(DType.I64) >= 0) | t.is_nan(x)


def _scale(given: Named) -> Tensor:
    scale = tensor(given.get("scale", 1.0), float)
    if _is_traced(given):
        active().require(_is_not_negative(scale), Fault.VALUE, "scale < 0")
    return scale


def _interval(drawer: Drawer, given: Named) -> tuple[Tensor, Tensor]:
    low = tensor(given.get("low", 0.0), float)
    width = tensor(given.get("high", 1.0), float) - low
    if _is_traced(given):
        active().require(t.is_finite(width), Fault.OVERFLOW, "high - low range exceeds valid bounds")
        if not drawer.is_legacy:
            active().require(_is_not_negative(width), Fault.VALUE, "high - low < 0")
    return low, width


def _integers(drawer: Drawer, low: Any, high: Any, is_closed: bool, shape: Shape) -> Tensor:
    trace, least, limit = active(), tensor(low, np.int64), tensor(high, np.int64)
    (lowest, low_top), (high_bottom, highest) = (value_range(x.value, trace.ranges) for x in (least, limit))
    if low_top + (not is_closed) > high_bottom:
        has_choice = (least <= limit if is_closed else least < limit) | (least.like(math.prod(shape)) == 0)
        trace.require(has_choice, Fault.VALUE, "there is no integer to draw: low >= high")
    kind = "masked" if drawer.is_legacy else "multiplied"
    made = _native(drawer, kind, least, limit if is_closed else limit - 1, TensorType(DType.I64, shape))
    trace.ranges[made.value] = lowest, max(lowest, highest - (not is_closed))
    return made


def _native(drawer: Drawer, kind: str, first: Tensor, second: Tensor, type: TensorType) -> Tensor:
    """`runtime/native/draws.py` describes the operands."""
    operands, shape = [drawer.stream(), first, second], (type.size,) if type.rank else ()
    operands += [Tensor(first.b, first.b.full(size, DType.I64)) for size in shape]
    (made,) = effects_of(active()).add(DRAW + kind, operands, [TensorType(type.dtype, shape)])
    return made.reshape(type.shape)


def _as_in_numpy(method: str, record: Array, first: Array, second: Array, *count: Array) -> list[Any]:
    """What a native draw means."""
    draw, shape = getattr(generator_of(record), method), tuple(map(int, count))
    if first.dtype.kind == "i":
        return [performance().unlocked(draw, int(first), int(second) + 1, shape)]
    return [first + second * performance().unlocked(draw, shape)]


for _kind, _name in {
    "uniform": "random",
    "polar": "standard_normal",
    "normal": "standard_normal",
    "inverted_exponential": "standard_exponential",
    "exponential": "standard_exponential",
    "masked": "randint",
    "multiplied": "integers",
}.items():
    register((DRAW + _kind).removeprefix(PYTHON), functools.partial(_as_in_numpy, _name))
