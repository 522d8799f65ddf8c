"""Finds the concrete function for a call, and its flat arguments."""

from typing import Any, Final

from tensorflow.python.eager.polymorphic_function.function_type_utils import canonicalize_function_inputs
from tensorflow.python.framework.ops import EagerTensor

_LITERALS: Final = frozenset({bool, int, str, bytes, type(None)})


class Dispatcher:
    """TensorFlow takes hundreds of microseconds over this, so its answers for plain arguments are kept."""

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
        bound = canonicalize_function_inputs(args, kwargs, traced._function_type, traced._default_values)
        type = function.function_type
        return function, type.unpack_inputs(type.bind(*bound.args, **bound.kwargs))


class _NotPlain(Exception):
    pass


def _key(x: Any, leaves: list[Any]) -> object:
    kind = type(x)
    if kind is EagerTensor:
        leaves.append(x)
        return x._datatype_enum(), x._shape_tuple()
    if kind is tuple or kind is list:
        return kind, *[_key(item, leaves) for item in x]
    if kind is dict:
        return kind, *[(_key(name, leaves), _key(item, leaves)) for name, item in x.items()]
    if kind is float:
        return kind, x.hex()
    if kind in _LITERALS:
        return kind, x
    raise _NotPlain
