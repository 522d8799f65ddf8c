"""What `tensorweld.jax.jit` gives: a function that is compiled for each kind of call."""

import contextlib
import contextvars
import functools
import inspect
import linecache
import re
import sys
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Final

import jax
import jaxlib
import numpy as np

from tensorweld.api import Program
from tensorweld.driver.compile import compile_options, compile_source
from tensorweld.driver.dispatch import Facts, SpecialisationCache
from tensorweld.driver.saving import Picklable, reduce_wrapper
from tensorweld.errors import ArgumentError, Location, UnsupportedError, warn
from tensorweld.formats.source import Source
from tensorweld.formats.stablehlo import for_xla, module_source, parse_module
from tensorweld.ir.types import Array
from tensorweld.jax import private
from tensorweld.jax.private import ArrayImpl, Lowering, is_untransformed, trace_context
from tensorweld.runtime.os.float_mode import ieee_mode

IN_PLACE_BYTES: Final = 1 << 14  # A smaller array is copied in less time than it takes to find its owner.

_results: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
# XLA gives back the same memory once its readers are done, or a copy if it is shared. It computes nothing.
_hand_over = jax.jit(jax.lax.optimization_barrier, donate_argnums=0)
_USER_LINE = re.compile(r"\(from (.+?):([0-9]+)\)")
_tracing = contextvars.ContextVar("tracing", default=False)
_flatten = jax.tree_util.default_registry.flatten


class Jitted(Picklable):
    def __init__(
        self, function: Callable[..., Any], jit_options: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__name__", "the function")
        self._jitted = jax.jit(function, **jit_options)
        self._jit_options, self._options = jit_options, options
        numbers, names = jit_options["static_argnums"], jit_options["static_argnames"]
        self._static = _static_arguments(function, numbers, names)
        self._calls = SpecialisationCache[Call](f"compiled {self._name}")
        self._warned = False
        private.register_cache(self, "tensorweld.jax.jit")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        config = jax.config
        is_debugging = config.jax_debug_nans or config.jax_debug_infs or config.jax_debug_key_reuse
        if not is_untransformed() or config.jax_disable_jit or is_debugging:
            return self._leave_to_jax(args, kwargs)
        dynamic, static = self._split(args, kwargs) if self._static else ((args, kwargs), ())
        leaves, tree = _flatten(dynamic)
        try:
            avals = [x.aval if type(x) is ArrayImpl else jax.typeof(x) for x in leaves]
            key = (tree, static, trace_context(), *avals)
            call = self._calls.find(key)
        except TypeError as error:
            raise ArgumentError(
                f"{self._name} cannot take these arguments: {error}",
                fix="pass arrays and numbers; anything else must be hashable, and be in static_argnames",
            ) from None
        if call is None:
            with _inlining():
                compile = functools.partial(Call, self._jitted.trace(*args, **kwargs), leaves, self._options)
                call = self._calls.make(key, compile, _facts(dynamic, static))
        return call(leaves)

    def lower(self, /, *args: Any, **kwargs: Any) -> Program:
        """The program for these arguments. It takes the leaves that are used, and gives the result's."""
        with _inlining():
            return Program(lower(self._jitted.trace(*args, **kwargs))[0])

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result."""
        with _inlining():
            return self._jitted.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        """Drops the compiled code, so that the next call traces the function again."""
        self.cache_clear()
        self._jitted.clear_cache()

    def cache_clear(self) -> None:
        """What `jax.clear_caches` calls."""
        self._calls.clear()

    def __reduce__(self) -> Any:
        return reduce_wrapper(self, Jitted, self._jit_options, self._options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __deepcopy__(self, memo: object) -> "Jitted":
        """Like any function, it is shared by the copies of an object that holds it."""
        return self

    def __repr__(self) -> str:
        return f"<tensorweld.jax.jit({self._name})>"

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[object, tuple[object, ...]]:
        """The arguments with None for each static one, and the static ones. 1, 1.0 and True differ."""
        static, count = self._static, len(args)
        fixed: dict[int | str, Any] = {
            at: x for at, x in enumerate(args) if at in static or at - count in static
        }
        fixed |= {name: kwargs[name] for name in sorted(kwargs) if name in static}
        positional = [None if at in fixed else x for at, x in enumerate(args)]
        named = {name: x for name, x in kwargs.items() if name not in fixed}
        return (positional, named), tuple([(at, type(x), x) for at, x in fixed.items()])

    def _leave_to_jax(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self._warned or _tracing.get() or jax.config.jax_disable_jit):
            self._warned = True
            if is_untransformed():
                warn(f"XLA runs {self._name}, not tensorweld, while a jax_debug_* check is on")
            else:
                warn(
                    f"XLA runs {self._name}, not tensorweld, when it is called under a JAX transformation; "
                    "put tensorweld.jax.jit outermost, as in jit(jax.grad(f))"
                )
        return self._jitted(*args, **kwargs)


@contextlib.contextmanager
def _inlining() -> Iterator[None]:
    """A function that is called while another is traced here becomes part of it."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def _static_arguments(function: Callable[..., Any], numbers: Any, names: Any) -> frozenset[int | str]:
    """Positions and names. As in JAX, if only one kind is given, the other follows from the signature."""
    static = {*_several(numbers), *_several(names)}
    if (numbers is None) != (names is None):
        with contextlib.suppress(TypeError, ValueError):  # Some builtins have no signature.
            for at, parameter in enumerate(inspect.signature(function).parameters.values()):
                if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and static & {at, parameter.name}:
                    static |= {at, parameter.name}
    return frozenset(static)


def _several(given: Any) -> Iterable[int | str]:
    if given is None:
        return ()
    return given if isinstance(given, Iterable) and not isinstance(given, str) else (given,)


def _facts(dynamic: Any, static: Sequence[Any]) -> Facts:
    facts: dict[str, object] = {f"the static argument {at!r}": repr(x) for at, _, x in static}
    for at, argument in (*enumerate(dynamic[0]), *dynamic[1].items()):
        for path, x in jax.tree.leaves_with_path(argument):
            facts[f"the argument {at!r}{jax.tree_util.keystr(path)}"] = jax.typeof(x).str_short()
    return facts


class Call:
    """The code for one kind of call. It takes the leaves of the arguments that are not static."""

    @ieee_mode()
    def __init__(self, traced: Any, leaves: list[Any], options: Mapping[str, Any]) -> None:
        source, lowering = lower(traced)
        self._constants, self._names = lowering.constants, source.names
        leaves = self._constants + leaves
        offered = [False] * len(self._constants) + [x.donated for x in jax.tree.leaves(traced.args_info)]
        pairs = zip(lowering.kept, source.parameters, strict=True)
        self._inputs = [(at, _exporter(leaves[at], each.dtype.numpy)) for at, each in pairs]
        donate = [position for position, at in enumerate(lowering.kept) if offered[at]]
        arrays = [export(leaves[at]) for at, export in self._inputs]
        code = compile_source(source, compile_options(source.names, donate=donate, **options), arrays)
        self._run = code.call
        self._donated = sorted(position for _, position in code.options.aliases)
        for position in self._donated:
            at = lowering.kept[position]
            self._inputs[position] = at, _donor(leaves[at], self._inputs[position][1])
        types = zip(traced.jaxpr.out_avals, code.graph.result_types, strict=True)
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
            claimed = claim([arrays[position] for position in self._donated])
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
        return lambda key: np.asarray(private.key_data(key))
    if jax.typeof(example).dtype == jax.dtypes.float0:
        return lambda x: np.zeros(x.shape, dtype)
    return lambda x: np.asarray(x, dtype)


def _donor(example: Any, export: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Leaves a JAX array as it is, since a view of it would keep it from being claimed."""
    if _is_key(example):
        return private.key_data
    return lambda x: x if type(x) is ArrayImpl else export(x)


def _importer(aval: Any, nbytes: int) -> Callable[[Array], Any]:
    if aval.dtype == jax.dtypes.float0:
        return lambda array: np.zeros(aval.shape, aval.dtype)
    convert = private.importer(aval)
    return remembering(convert) if nbytes >= IN_PLACE_BYTES else convert


def lower(traced: Any) -> tuple[Source, Lowering]:
    lowered, name = traced.lower(lowering_platforms=("cpu",)), traced.fun_name
    lowering = private.describe(lowered)
    if lowering.has_references:
        raise UnsupportedError(
            f"{name} uses a jax.Ref from outside it",
            fix="pass the array, return its new value and donate it",
        )
    try:
        module = parse_module(
            for_xla(lowered.as_text(debug_info=True), jaxlib.__version__), f"<StableHLO of {name}>"
        )
    except UnsupportedError as error:
        where = _user_line(error) or error.where
        if lowering.calls_back:
            raise UnsupportedError(
                f"{name} calls back into Python (jax.debug.print or a callback), and compiled code cannot",
                where=where,
                fix="return the values, and print or use them outside the function",
            ) from None
        raise UnsupportedError(error.problem, where=where, fix=error.fix) from None
    return module_source(module), lowering


def _user_line(error: UnsupportedError) -> Location | None:
    found = _USER_LINE.search(error.problem)
    if found is None:
        return None
    file, line = found[1], int(found[2])
    return Location(file, line, text=linecache.getline(file, line).strip())


def remembering(convert: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """Makes `convert` note each result, so that it can be donated later."""

    def remember(array: Array) -> Any:
        _results[array.ctypes.data] = array
        return convert(array)

    return remember


def claim(donated: Sequence[Any]) -> list[Array]:
    """Deletes JAX arrays, and gives their elements in memory that may be overwritten.

    A NumPy view, another JAX array or a computation that is still queued may share an array's memory. If
    XLA allocated it, XLA knows whether they do. If it is one of our results, JAX holds a reference to the
    NumPy array behind it for exactly as long as they do.
    """
    taken: dict[int, Array] = {}
    for x in donated:
        if id(x) not in taken:
            taken[id(x)] = _take(x)
    return [taken[id(x)] for x in donated]


def _take(x: Any) -> Array:
    if type(x) is not ArrayImpl:
        return np.array(x)  # As in JAX, a NumPy array is left alone.
    if _may_share(x):
        x.block_until_ready()
        owner = _results.get(x.unsafe_buffer_pointer())
        if owner is None:
            return _take_from_xla(x)
        if (owner.shape, owner.dtype) == (x.shape, x.dtype):
            x.delete()
            private.release_deleted()
            unshared = object()
            return owner if sys.getrefcount(owner) == sys.getrefcount(unshared) else owner.copy()
    array = np.array(x)
    x.delete()
    return array


def _may_share(x: Any) -> bool:
    return x.nbytes >= IN_PLACE_BYTES and [device.platform for device in x.devices()] == ["cpu"]


def _take_from_xla(x: Any) -> Array:
    view = np.asarray(_hand_over(x))
    x.delete()
    return np.asarray(_Writable(view)).view(view.dtype).reshape(view.shape)


class _Writable:
    """The bytes of a read-only array that nothing else refers to."""

    def __init__(self, array: Array) -> None:
        self._array = array = np.ascontiguousarray(array)
        data = (array.ctypes.data, False)
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (array.nbytes,), "data": data}
