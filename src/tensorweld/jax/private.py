"""All that is needed from JAX beyond its public interface."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax._src import config, core, util
from jaxlib import _jax

from tensorweld.ir.types import Array

ArrayImpl: Any = _jax.ArrayImpl
is_untransformed: Callable[[], bool] = core.trace_state_clean
# The settings that change what a function traces to, such as x64 mode.
trace_context: Callable[[], object] = config.trace_context
# JAX lets go of the NumPy arrays behind deleted buffers only now and then. This makes it do so.
release_deleted: Callable[[], None] = _jax.collect_garbage
# `jax.clear_caches` calls the `cache_clear` of each object that is given to this, while it lives.
register_cache: Callable[[object, str], None] = util.register_cache


class Lowering(NamedTuple):
    constants: list[Any]  # Closed-over arrays that JAX passes before the arguments, if it is set to.
    kept: list[int]  # Which of the constants and flat arguments the program takes.
    calls_back: bool
    has_references: bool


def describe(lowered: Any) -> Lowering:
    inner = lowered._lowering
    facts = inner.compile_args
    return Lowering(
        list(getattr(inner, "const_args", ())),
        sorted(facts["kept_var_idx"]),
        bool(facts["host_callbacks"]),
        facts["mut"] is not None,
    )


def key_data(key: Any) -> Any:
    return key._base_array


def importer(aval: Any) -> Callable[[Array], Any]:
    """Makes JAX arrays of this type, which share an aligned array's memory and keep that array alive.

    It is `jax.device_put` at a tenth of the cost, and it keeps weak types.
    """
    if jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key):
        data, kind = importer(core.physical_aval(aval)), aval.dtype._impl
        return lambda array: jax.random.wrap_key_data(data(array), impl=kind)
    devices = jax.local_devices(backend="cpu")[:1]
    sharding, put = jax.sharding.make_single_device_sharding(devices[0]), _jax.batched_device_put
    plain = core.ShapedArray(aval.shape, aval.dtype, weak_type=aval.weak_type)
    shared = _jax.HostBufferSemantics.ZERO_COPY
    return lambda array: put(plain, sharding, (array,), devices, False, False, shared, True)
