"""What `tensorweld.tensorflow.function` gives."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import tensorflow as tf

from tensorweld.driver.saving import Picklable, reduce_wrapper
from tensorweld.errors import warn
from tensorweld.tensorflow import private
from tensorweld.tensorflow.cluster import to_tensor
from tensorweld.tensorflow.code import Codes
from tensorweld.tensorflow.stages import ClusterReport, Schedule
from tensorweld.tensorflow.support import live
from tensorweld.tensorflow.trace import Trace, trace

_LITERALS: Final = frozenset({bool, int, str, bytes, type(None)})

_tracing = contextvars.ContextVar("tracing", default=False)


def wrap(
    func: Callable[..., Any], jit_compile: bool | None, tracing: Mapping[str, Any], options: Mapping[str, Any]
) -> "Function":
    plain, traced = (tf.function(func, jit_compile=each, **tracing) for each in (jit_compile, True))
    return Function(func, plain, traced, _Settings(jit_compile, tracing, options))


class _Settings(NamedTuple):
    jit_compile: bool | None
    tracing: Mapping[str, Any]
    options: Mapping[str, Any]


class Function(Picklable):
    """`plain` and `traced` are tf.functions of the Python code.

    `traced` is never run. Its jit_compile gives fixed sizes to the gradients of loops and branches.
    """

    def __init__(self, func: Callable[..., Any], plain: Any, traced: Any, settings: _Settings) -> None:
        functools.update_wrapper(self, func, updated=())
        self._plain, self._traced, self._settings = plain, traced, settings
        self._name: str = getattr(func, "__name__", type(func).__name__)
        self._dispatch = _ConcreteFunctions(traced)
        self._state = _State(Codes(self._name, settings.options))
        self._methods: weakref.WeakKeyDictionary[Any, Function] = weakref.WeakKeyDictionary()
        self._instance: object = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or private.could_possibly_record() or tf.config.functions_run_eagerly():
            return self._leave_to_tensorflow(args, kwargs)
        token = _tracing.set(True)  # A function that is called while this one is traced becomes part of it.
        try:
            function, arguments = self._dispatch(args, kwargs)
        finally:
            _tracing.reset(token)
        inputs = [*arguments, *function.captured_inputs]
        state, key = self._state, (id(function), _same_variables(inputs))
        if key not in state.plans:
            traced = trace(function, key[1], plain=not self._settings.jit_compile)
            state.plans[key] = _Plan(function, traced, state.codes)
        state.latest = plan = state.plans[key]
        result = plan(inputs)
        if not plan.schedule.is_compiled and "remainder" not in state.warned:
            self._warn_of_remainder()
        return result

    @property
    def clusters(self) -> tuple[ClusterReport, ...]:
        """What the latest call ran, in order."""
        return tuple(self._state.latest.schedule.reports()) if self._state.latest else ()

    @property
    def compilations(self) -> int:
        """How many programs it has compiled or loaded, in all its clusters."""
        return self._state.codes.compilations

    def report(self) -> str:
        """`clusters` as text."""
        return "\n".join(map(str, self.clusters)) or f"{self._name} has run no ops"

    def get_concrete_function(self, /, *args: Any, **kwargs: Any) -> Any:
        """TensorFlow's own, for saving or converting. TensorFlow runs it."""
        return self._plain.get_concrete_function(*args, **kwargs)

    @property
    def python_function(self) -> Any:
        return self._plain.python_function

    def __get__(self, instance: object, owner: type | None = None) -> "Function":
        """Each instance has its own traces and variables, which go when it does."""
        if instance is None:
            return self
        if instance not in self._methods:
            plain, traced = (each.__get__(instance, owner) for each in (self._plain, self._traced))
            self._methods[instance] = Function(self.__wrapped__, plain, traced, self._settings)
        method = object.__new__(Function)
        vars(method).update(vars(self._methods[instance]), _instance=instance)  # TensorFlow's hold is weak.
        return method

    def __reduce__(self) -> tuple[Any, ...]:
        if self._instance is not None:
            return getattr, (self._instance, self._name)
        return reduce_wrapper(self, wrap, *self._settings)

    def __repr__(self) -> str:
        return f"<tensorweld.tensorflow.function({self._name})>"

    def _leave_to_tensorflow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (_tracing.get() or tf.config.functions_run_eagerly() or "outer" in self._state.warned):
            self._state.warned.add("outer")
            warn(
                f"TensorFlow runs {self._name}, not tensorweld, when it is called under a GradientTape or in "
                "a tf.function; put tensorweld.tensorflow.function outermost, with the tape inside"
            )
        return self._plain(*args, **kwargs)

    def _warn_of_remainder(self) -> None:
        self._state.warned.add("remainder")
        ops = [op for cluster in self.clusters for op in cluster.ops]
        left = [op for op in ops if op.reason]
        warn(
            f"TensorFlow runs {len(left)} of the {len(ops)} ops of {self._name}, such as {left[0]}; "
            "the function's report() lists them"
        )


class _Plan:
    """How one concrete function is run."""

    def __init__(self, function: Any, traced: Trace, codes: Codes) -> None:
        self._inputs, self._outputs = traced.inputs, traced.outputs
        self._pack = function.function_type.pack_output
        self._function = function  # It owns the bodies of the loops and branches, and the Python callbacks.
        constants = (edge for edge in traced.outputs if edge.is_constant)
        self._constants = {x: tf.constant(tf.get_static_value(x.tensor), x.dtype) for x in constants}
        self.schedule = Schedule(live(traced.ops, traced.outputs), traced.outputs, codes)

    def __call__(self, inputs: list[Any]) -> Any:
        values = dict(zip(self._inputs, inputs, strict=True)) | self._constants
        self.schedule.run(values)
        return self._pack([to_tensor(values[edge]) for edge in self._outputs])


@dataclass(slots=True)
class _State:
    codes: Codes
    plans: dict[tuple[int, tuple[int, ...]], _Plan] = field(default_factory=dict)
    latest: _Plan | None = None
    warned: set[str] = field(default_factory=set)


def _same_variables(inputs: list[Any]) -> tuple[int, ...]:
    """For each input, the first that is the same variable. It is empty if no variable comes twice."""
    if len(set(map(id, inputs))) == len(inputs):
        return ()
    first: dict[int, int] = {}
    same = tuple(first.setdefault(id(x), at) if x.dtype == tf.resource else at for at, x in enumerate(inputs))
    return () if len(set(same)) == len(same) else same


class _ConcreteFunctions:
    """Finds the concrete function for a call, and its flat arguments.

    TensorFlow takes hundreds of microseconds over this, so its answers for plain arguments are kept.
    """

    def __init__(self, traced: Any) -> None:
        self._traced = traced
        self._known: dict[object, tuple[Any, list[int]]] = {}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        leaves: list[Any] = []
        try:
            key = _key((args, kwargs) if kwargs else args, leaves)
        except _NotPlain:
            return self._ask(args, kwargs)
        if known := self._known.get(key):
            return known[0], [leaves[at] for at in known[1]]
        function, flat = self._ask(args, kwargs)
        positions = {id(x): at for at, x in enumerate(leaves)}
        # If a tensor is passed twice, there is no telling which is which.
        if len(positions) == len(leaves) == len(flat) and positions.keys() == set(map(id, flat)):
            self._known[key] = function, [positions[id(x)] for x in flat]
        return function, flat

    def _ask(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, list[Any]]:
        traced = self._traced
        function = traced.get_concrete_function(*args, **kwargs)  # The first trace creates the variables.
        bound = private.bind_arguments(traced, args, kwargs)
        type = function.function_type
        return function, type.unpack_inputs(type.bind(*bound.args, **bound.kwargs))


class _NotPlain(Exception):
    pass


def _key(x: Any, leaves: list[Any]) -> object:
    kind = type(x)
    if kind is private.EagerTensor:
        leaves.append(x)
        return private.dtype_number(x), private.shape_tuple(x)
    if kind is tuple or kind is list:
        return kind, *[_key(item, leaves) for item in x]
    if kind is dict:
        return kind, *[(_key(name, leaves), _key(item, leaves)) for name, item in x.items()]
    if kind is float:
        return kind, x.hex()
    if kind in _LITERALS:
        return kind, x
    raise _NotPlain
