"""A JAX function compiled for one kind of call."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from tensorweld.bridges.jax import donation, internals
from tensorweld.bridges.jax.lowering import lower
from tensorweld.driver.settings import check_settings
from tensorweld.driver.variant import make_variant
from tensorweld.errors import ArgumentError
from tensorweld.ir.types import Array
from tensorweld.runtime.float_mode import ieee_mode


class Call:
    """Takes the leaves of the arguments that are not static, and gives the function's result."""

    @ieee_mode()
    def __init__(self, traced: Any, leaves: list[Any], options: Mapping[str, Any]) -> None:
        source, lowering = lower(traced)
        self._constants, self._names = lowering.constants, source.names
        leaves = self._constants + leaves
        offered = [False] * len(self._constants) + [x.donated for x in jax.tree.leaves(traced.args_info)]
        pairs = zip(lowering.kept, source.parameters, strict=True)
        self._inputs = [(at, _exporter(leaves[at], each.dtype.numpy)) for at, each in pairs]
        donate = [position for position, at in enumerate(lowering.kept) if offered[at]]
        settings = check_settings(source.names, donate=donate, origins=source.origins, **options)
        arrays = [export(leaves[at]) for at, export in self._inputs]
        variant = make_variant(source.graph(), settings, arrays)
        self._run = variant.compiled.call
        self._donated = sorted(position for _, position in variant.settings.options.aliases)
        for position in self._donated:
            at = lowering.kept[position]
            self._inputs[position] = at, _donor(leaves[at], self._inputs[position][1])
        types = zip(traced.jaxpr.out_avals, source.graph().result_types, strict=True)
        self._outputs = [_importer(aval, type.nbytes) for aval, type in types]
        self._unflatten = traced.out_tree.unflatten

    def __call__(self, leaves: list[Any]) -> Any:
        if self._constants:
            leaves = self._constants + leaves
        if self._donated:
            self._check_donated_once(leaves)
        # Reading an array waits for it. The others are read before any is claimed, as they may share memory.
        arrays = [export(leaves[at]) for at, export in self._inputs]
        if self._donated:
            claimed = donation.claim([arrays[position] for position in self._donated])
            for position, array in zip(self._donated, claimed, strict=True):
                arrays[position] = array
        results = self._run(*arrays)
        return self._unflatten([convert(x) for convert, x in zip(self._outputs, results, strict=False)])

    def _check_donated_once(self, leaves: list[Any]) -> None:
        used = [id(leaves[at]) for at, _ in self._inputs]
        if len(set(used)) == len(used):
            return
        counts = Counter(used)
        for position in self._donated:
            if counts[used[position]] > 1 and isinstance(leaves[self._inputs[position][0]], jax.Array):
                raise ArgumentError(
                    f"the array {self._names[position]} is donated, and is also passed as another argument",
                    fix="pass a copy, as jax.jit also requires",
                )


def _is_key(x: Any) -> bool:
    return bool(jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key))


def _exporter(example: Any, dtype: np.dtype[Any]) -> Callable[[Any], Any]:
    """Views a leaf as a NumPy array. Python numbers, and wide types outside x64 mode, are converted."""
    if _is_key(example):
        return lambda key: np.asarray(internals.key_data(key))
    if jax.typeof(example).dtype == jax.dtypes.float0:
        return lambda x: np.zeros(x.shape, dtype)
    return lambda x: np.asarray(x, dtype)


def _donor(example: Any, export: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Leaves a JAX array as it is, since a view of it would keep it from being claimed."""
    if _is_key(example):
        return internals.key_data
    return lambda x: x if type(x) is internals.ArrayImpl else export(x)


def _importer(aval: Any, nbytes: int) -> Callable[[Array], Any]:
    if aval.dtype == jax.dtypes.float0:
        return lambda array: np.zeros(aval.shape, aval.dtype)
    convert = internals.importer(aval)
    return donation.remembering(convert) if nbytes >= donation.IN_PLACE_BYTES else convert
