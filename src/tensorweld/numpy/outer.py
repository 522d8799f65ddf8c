"""What one trace reached outside its arguments, and which parts of that it read.

Each object that is reached has a `Source`, which says where a later call finds its counterpart. The trace is
good for every call in which the parts that were read are alike. Arrays are inputs, so only their types count.
"""

import enum
import operator
import reprlib
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, NamedTuple, Protocol, TypeAlias

import numpy as np
import xxhash

from tensorweld.ir.types import Array
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import trees
from tensorweld.numpy.arguments import Role, number_input, role
from tensorweld.numpy.array import Traced, adopted
from tensorweld.numpy.context import LARGEST_CONSTANT
from tensorweld.numpy.effects import Deferral
from tensorweld.numpy.layout import memory_order
from tensorweld.numpy.operators import Operators
from tensorweld.numpy.purity import ATOMS, is_immutable
from tensorweld.numpy.scalar_guards import same
from tensorweld.numpy.trace import Outside, Trace
from tensorweld.numpy.trees import ABSENT

_LARGEST_DRAWN_CONSTANT: Final = 1 << 12
FEW: Final = 64  # The numbers in a longer list or dict are compared all at once, and never become inputs.


def is_same(old: Any, new: Any) -> bool:
    return old is new or (is_immutable(old) and same(old, new))


def _is_int(x: Any) -> bool:
    return type(x.example() if isinstance(x, Traced) else x) is int


class Form(enum.Enum):
    """How a guard gets at an object's parts."""

    FIXED = enum.auto()  # It must be the same object. Its parts are attributes.
    PARTS = enum.auto()  # It must have the same type, and `trees.parts` takes it apart.
    NAMESPACE = enum.auto()  # The dict of a module or a class.
    CALL = enum.auto()  # Its one part is what it returns.
    LEAF = enum.auto()  # An array, or a number that is an input.
    ARGUMENT = enum.auto()  # It was passed in too.


class Ends(NamedTuple):
    """How to get and set the parts of a mutable object, and of its stand-in. A deleted part is ABSENT."""

    live: Callable[[], Mapping[Any, Any]]
    now: Callable[[], Mapping[Any, Any]]
    assign: Callable[[Mapping[Any, Any]], None]
    show: Callable[[Mapping[Any, Any]], None]

    @staticmethod
    def of(real: Any, standin: Any, get: Callable[..., Any], put: Callable[..., None]) -> "Ends":
        return Ends(partial(get, real), partial(get, standin), partial(put, real), partial(put, standin))


@dataclass(eq=False, slots=True)
class Source:
    real: Any
    path: str
    parent: "Source | None"  # None if the trace holds for this very object.
    key: Any
    form: Form = Form.FIXED
    standin: Any = None
    before: dict[Any, Any] = field(default_factory=dict)  # Its real parts.
    given: dict[Any, Any] = field(default_factory=dict)  # What the traced code got for them.
    parts: dict[Any, "Source"] = field(default_factory=dict)  # For those that are more than a value.
    read: dict[Any, None] = field(default_factory=dict)  # The keys that were asked for, present or not.
    is_whole: bool = False  # All its parts were read, and so was the list of its keys.
    implied: list["Source"] = field(default_factory=list)  # Such as the cells of a function.
    tree: trees.Tree | None = None  # Its place among the leaves or the arguments.
    ends: Ends | None = None

    @property
    def keys(self) -> list[Any]:
        return list(self.before if self.is_whole and self.form is not Form.NAMESPACE else self.read)

    def path_of(self, key: Any) -> str:
        is_unnamed = key == "cell_contents" if type(key) is str else False
        return self.path if is_unnamed else f"{self.path}.{key}".lstrip(".")

    def need(self) -> None:
        """Makes sure that the guards get to it."""
        if self.parent is not None:
            self.parent.read[self.key] = None
            self.parent.need()

    def writes(self) -> dict[Any, Any]:
        """The parts that the traced code has changed. One that it deleted is ABSENT."""
        if self.ends is None:
            return {}
        now, given = self.ends.now(), self.given
        gone = dict.fromkeys((key for key in given if key not in now), ABSENT)
        changed = {key: x for key, x in now.items() if not is_same(given.get(key, ABSENT), x)}
        is_reordered = self.form is Form.PARTS and not gone and not changed and list(now) != list(given)
        return dict(now) if is_reordered else gone | changed


Place: TypeAlias = Source | trees.Tree


def fingerprint(array: Array) -> bytes:
    data = array.tobytes() if array.nbytes <= 256 else np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return data if isinstance(data, bytes) else xxhash.xxh3_128_digest(data.data)


class History:
    """What earlier traces of one function read. It only decides what is worth making an input."""

    def __init__(self, lock: Callable[[], "threading.RLock"], may_call_back: bool) -> None:
        self.deferral = Deferral(may_call_back)
        self.values: dict[str, Any] = {}  # By path. That of an array is its fingerprint.
        self.changing: set[str] = set()
        self.is_literal = False  # The function cannot do with a stand-in for one of its outer numbers.
        self.needs_ints = False  # Its int arguments must be built in.
        self.lock = lock  # Held while tracing, so that two threads' assignments do not cross.

    def is_changing(self, path: str, value: Callable[[], Any]) -> bool:
        if path in self.values and path not in self.changing and not same(self.values[path], value()):
            self.changing.add(path)
        return path in self.changing


class Adapter(Protocol):
    """Makes the stand-ins for outer objects. `Rebinder` is one, and documents these."""

    def adapt(self, x: Any) -> Any: ...

    def part(self, source: Source, key: Any, x: Any) -> Any: ...

    def recall(self, ask: Callable[[], Any]) -> Any: ...


class Outer:
    """With no `history`, as for `lower`, all that is outside is a constant."""

    def __init__(self, trace: Trace, leaves: list[Any], history: History | None) -> None:
        self.leaves = leaves  # Those of the arguments, and then the outer arrays and numbers.
        self.history = history
        self.adapter: Adapter
        self._passed = len(leaves)
        self.sources: list[Source] = []
        self.roots: list[Source] = []
        self.arrays: list[tuple[Source, Outside]] = []
        self.identities: dict[object, tuple[Place, Place, bool]] = {}  # The answers that `is` gave.
        self.seen: dict[Source, bytes] = {}  # The fingerprints of arrays whose elements Python has seen.
        self.is_listening = True
        self.has_number_inputs = self._is_unlocked = False
        self._trace = trace
        self._places: dict[int, tuple[Place, Any, Any]] = {}  # By stand-in: with the real one, and itself.

    def source(self, real: Any, parent: Source | None, key: Any, form: Form = Form.FIXED) -> Source:
        self.sources.append(
            Source(real, parent.path_of(key) if parent else str(key), parent, key, form, real)
        )
        return self.sources[-1]

    def stand(self, place: Place, real: Any, standin: Any) -> Any:
        if isinstance(place, Source):
            place.standin = standin
        if standin is not real:
            self._places.setdefault(id(standin), (place, real, standin))
        return standin

    def track(self, source: Source, standin: Any) -> None:
        """For a list, dict, set or object, whose stand-in is a copy that may be changed."""
        self.stand(source, source.real, standin)
        source.ends = Ends.of(source.real, standin, trees.items, trees.update)

    def place(self, standin: Any) -> Place | None:
        return found[0] if (found := self._places.get(id(standin))) else None

    def real(self, x: Any) -> Any:
        return found[1] if (found := self._places.get(id(x))) else trees.original(x)

    def touch(self, standin: Any, key: Any = ABSENT) -> None:
        """Notes a read of one part, or with no key of them all."""
        if self.is_listening and isinstance(source := self.place(standin), Source):
            if key is ABSENT:
                source.is_whole = True
            else:
                source.read[key] = None

    @contextmanager
    def unheard(self) -> Iterator[None]:
        """For our own looks at the stand-ins."""
        was, self.is_listening = self.is_listening, False
        try:
            yield
        finally:
            self.is_listening = was

    @contextmanager
    def unlocked(self) -> Iterator[None]:
        """For code that may wait for another thread which calls the function."""
        if self.history is None or self._is_unlocked:
            yield
            return
        lock, self._is_unlocked = self.history.lock(), True
        lock.release()
        try:
            yield
        finally:
            self._is_unlocked = False
            self.history.lock().acquire()

    def number(self, x: Any, parent: Source, key: Any) -> Source | None:
        """A float or a NumPy scalar that has been seen to change is an input, as it would be if passed."""
        if not self.history or not self.history.values or self.history.is_literal:
            return None
        if role(x) not in (Role.PYTHON, Role.SCALAR):
            return None
        if not self.history.is_changing(parent.path_of(key), lambda: x):
            return None
        source = self.source(x, parent, key, Form.LEAF)
        source.tree, self.has_number_inputs = trees.Leaf(self._leaf(x)), True
        self.stand(source, x, number_input(self._trace, x, source.tree.position))
        source.need()
        return source

    def array(self, source: Source) -> Any:
        x = np.asarray(source.real)
        made = adopted(x, is_outside=True)
        if self.history is not None:
            memory = x.transpose(memory_order(x))
            source.form = Form.LEAF
            source.tree = trees.Leaf(self._leaf(memory if memory.flags.c_contiguous else x))
            # A mask decides shapes, and costs less to compare than to use.
            is_steady = x.size <= LARGEST_CONSTANT or x.dtype.kind == "b"
            is_steady = is_steady and not self.history.is_changing(source.path, lambda: fingerprint(x))
            made.buffer.scope, made.buffer.leaf = self._trace.top, source.tree.position
            made.buffer.outside = Outside(source.tree.position, made.buffer.contents, is_steady)
            self.arrays.append((source, made.buffer.outside))
        return made

    def merge(self, source: Source) -> None:
        """For an argument that is also reached from outside, so that Python may see its elements."""
        if isinstance(source.tree, trees.Leaf) and self.history is not None:
            first = self._trace.top.builder.parameters[self._trace.inputs.index(source.tree.position)]
            outside = Outside(
                source.tree.position, source.real, False, Tensor(self._trace.top.builder, first)
            )
            self._trace.outside[first] = outside
            self.arrays.append((source, outside))

    def drawn(self, x: Any) -> Any:
        """What differs at each call is an input, so that generated code computes with it, as it is."""
        if self.history is None:
            return x
        if isinstance(x, np.integer):  # It may say where a slice starts.
            return number_input(self._trace, x, self._leaf(x))
        if isinstance(x, Traced) and x.size > _LARGEST_DRAWN_CONSTANT and x.is_python_writable:
            contents = np.asarray(x.buffer.contents)
            x.buffer.outside = Outside(self._leaf(contents), contents, is_steady=False)
        return x

    def escape(self, x: Traced) -> Array:
        """An array that the function made is from now on one from outside. Gives the real one."""
        array = x.concrete()
        if self.history is None:
            return array.copy()
        contents = np.asarray(x.buffer.contents)
        source = self.source(contents, None, "an array that was stored", Form.LEAF)
        source.standin, source.tree = Traced(x.buffer), trees.Leaf(self._leaf(contents))
        x.buffer.leaf, x.buffer.outside = source.tree.position, Outside(source.tree.position, contents, True)
        self.arrays.append((source, x.buffer.outside))
        self.stand(source, contents, source.standin)
        self.stand(self.source(array, None, source.path), array, x)
        return array

    def written_array(self) -> str | None:
        """The path of an outer array whose new contents exist only in the program."""
        inputs = ((source, x) for source, x in self.arrays if source.form is Form.LEAF)
        return next((s.path for s, x in inputs if s.standin.buffer.contents is not x.contents), None)

    def detach_inputs(self) -> None:
        """Foreign code is about to run, and may write to arrays that the program has yet to read."""
        for source, outside in self.arrays:
            if outside.parameter is not None and source.standin.buffer.contents is outside.contents:
                array = self.leaves[outside.leaf]
                self.leaves[outside.leaf] = array.copy()
                outside.leaf, outside.parameter = self._leaf(array), None
                source.tree = trees.Leaf(outside.leaf)

    def _leaf(self, x: Any) -> int:
        self.leaves.append(x)
        return len(self.leaves) - 1

    def identical(self, a: Any, b: Any) -> bool:
        """`a is b`, as it would be for the real ones."""
        if a is b:
            return True
        for x, other in (a, b), (b, a):
            is_truth = isinstance(x, Traced) and x.is_scalar and x.dtype.kind == "b"
            if is_truth and type(other) is (bool if x.is_weak else np.bool_):
                return bool(x) == bool(other)
        if any(isinstance(x, Traced) and x.formula for x in (a, b)) and all(map(_is_int, (a, b))):
            return operator.index(a) is operator.index(b)
        x, y = self.real(a), self.real(b)
        if type(x) is not type(y) or isinstance(x, Operators):
            return False
        places = [self.place(each) or trees.Static(each) for each in (a, b)]
        is_settled = [isinstance(p, trees.Static) or getattr(p, "form", None) is Form.FIXED for p in places]
        # Something that the function has made is nothing that it was given, in any call.
        is_new = not is_immutable(x) and any(isinstance(place, trees.Static) for place in places)
        if not all(is_settled) and not is_new:
            self.require_identity(places[0], places[1], x is y)
        return x is y

    def require_identity(self, a: Place, b: Place, answer: bool = True) -> None:
        for place in a, b:
            if isinstance(place, Source):
                place.need()
        key = tuple(id(place.value if isinstance(place, trees.Static) else place) for place in (a, b))
        self.identities[key] = a, b, answer

    def hash(self, standin: Any) -> int:
        """That of an object which is only equal to itself."""
        real, place = self.real(standin), self.place(standin)
        if place is not None:
            self.require_identity(place, trees.Static(real))
        return object.__hash__(real)

    def writes(self) -> dict[Source, dict[Any, Any]]:
        with self.unheard():
            return {source: writes for source in self.sources if (writes := source.writes())}

    def close(self) -> dict[str, str]:
        """Notes what was read in the history, and gives that as text, by path."""
        values: dict[str, Any] = {}
        for source, outside in self.arrays:
            if outside.was_seen or (outside.parameter is not None and source.form is Form.LEAF):
                source.need()
            if outside.was_seen:
                values[source.path] = self.seen[source] = fingerprint(source.real)
        shown = {path: f"contents {hash(value) & 0xFFFF:04x}" for path, value in values.items()}
        for source in self.sources:
            if source.is_whole and source.form is Form.PARTS:
                shown[source.path] = values[f"len({source.path})"] = f"{len(source.before)} items"
            for key in source.keys if len(source.keys) <= FEW else ():
                x, path = source.before.get(key, ABSENT), source.path_of(key)
                if type(x) in ATOMS or isinstance(x, np.generic):
                    values[path] = x
                if key not in source.parts and x is not ABSENT:
                    shown[path] = reprlib.repr(x)
        if self.history is not None:
            for path, value in values.items():
                self.history.is_changing(path, lambda value=value: value)  # type: ignore[misc]
            self.history.values.update(values)
        return shown

    def is_only_passed(self, leaf: int) -> bool:
        """Whether it is an argument, and the function has no other name for it."""
        return leaf < self._passed and all(outside.leaf != leaf for _, outside in self.arrays)

    def release(self) -> None:
        """The stand-ins are full of cycles, which must not keep the caller's arrays alive."""
        for source in self.sources:
            source.real = source.real if source.form is Form.NAMESPACE else None
            source.standin = source.ends = None
            source.before, source.given = {}, {}
        for held in self.leaves, self.sources, self.roots, self.arrays, self._places:
            held.clear()
        self._trace.outside.clear()
        self._trace.examples.clear()


def outer_of(trace: Trace) -> Outer:
    assert isinstance(trace.outer, Outer)
    return trace.outer
