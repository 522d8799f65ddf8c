"""What the traced code holds in place of an array or a scalar: a buffer, and a layout in it."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np

from tensorweld.errors import BadValueError
from tensorweld.ir.ops import Fault
from tensorweld.ir.sizes import Size, estimate, is_symbolic
from tensorweld.ir.types import Array, DType, Shape
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import errors
from tensorweld.numpy import layout as layouts
from tensorweld.numpy.context import Length, Weak, as_tensor, element_type
from tensorweld.numpy.errors import is_asked_by_user, is_asked_from_outside, users_line
from tensorweld.numpy.layout import Layout
from tensorweld.numpy.operators import Operators, call
from tensorweld.numpy.purity import Effect
from tensorweld.numpy.scalar_guards import Step
from tensorweld.numpy.sizes import decided, long_axes
from tensorweld.numpy.trace import Buffer, active, running

# How a view sees each element: whole, one part of a complex number, or its bits as another type.
Reinterpretation: TypeAlias = Literal["real", "imag"] | DType | None

_OUTSIDE = (
    "if an array from another library is indexed or written here, take it through `np.array(...)` first; "
    "otherwise move this out of the compiled function"
)


class Traced(Operators):
    __slots__ = (
        "buffer",
        "formula",
        "is_scalar",
        "is_view",
        "is_weak",
        "is_writable",
        "layout",
        "step",
        "view_as",
        "wrapped",
    )

    def __init__(self, buffer: Buffer, layout: Layout | None = None) -> None:
        self.buffer = buffer
        self.layout = layout or Layout.dense(buffer.shape)
        self.view_as: Reinterpretation = None
        self.is_writable = True
        self.is_scalar = False  # Like np.float64, and unlike an array of rank 0, it never changes.
        self.is_view = False  # It is another object than its buffer's own array, even if it covers all that.
        self.is_weak = False  # It is a Python number.
        self.step: Step | None = None  # Set if Python can compute it from the scalar arguments.
        self.formula: Callable[[], int] | None = (
            None  # Gives this int as a size, which it may have to define.
        )
        self.wrapped: Tensor | None = None  # Whether this Python int has outgrown 64 bits, if it may have.

    @property
    def is_whole(self) -> bool:
        """Whether it is its buffer's own array, and no view of that."""
        return not self.is_view and self.view_as is None and self.layout.is_whole(self.buffer.shape)

    def viewed(self, layout: Layout) -> "Traced":
        view = Traced(self.buffer, layout)
        view.view_as, view.is_writable, view.is_view = self.view_as, self.is_writable, True
        return view

    @property
    def is_concrete(self) -> bool:
        outside = self.buffer.outside
        return self._is_at_hand and (outside is None or outside.is_steady)

    @property
    def _is_at_hand(self) -> bool:
        is_computed = isinstance(self.buffer.contents, Tensor) or self.layout.moves or self.buffer.doubt
        return not is_computed and self.layout.is_static

    @property
    def size_value(self) -> int | None:
        """The size that it is, if that follows from the arguments' shapes."""
        return self.formula() if self.formula and self.step else None

    @property
    def is_constant(self) -> bool:
        """Whether the program gets its elements as a constant. Indices and masks are worth knowing."""
        return self.is_concrete and (self.buffer.outside is None or self.dtype.kind in "biu")

    @property
    def is_knowable(self) -> bool:
        return self._is_at_hand or self.step is not None or active().origins(self.read().value) is not None

    @property
    def is_row_major(self) -> bool:
        return len(long_axes(self.shape)) < 2 or (self.buffer.is_ordered and self.layout.is_row_major)

    @property
    def is_python_writable(self) -> bool:
        """Whether NumPy itself may write to it now. A loop's body is traced once, but runs many times."""
        trace, buffer = running(), self.buffer
        here = buffer.scope is not None and (trace is None or buffer.scope is trace.scope)
        return here and self.is_writable and not buffer.twins and not buffer.outside

    def concrete(self) -> Array:
        if self.buffer.outside:
            self.buffer.outside.was_seen = True
            self.buffer.outside.reads.add(self.layout)
        view = reinterpreted(self.layout.over(np.asarray(self.buffer.contents)), self.view_as)
        view.flags.writeable = self.is_python_writable
        return view

    def untraced(self) -> Any:
        """A constant that outlives its trace, in a cache for one, is still a good array."""
        return self.concrete() if self.is_concrete else super().untraced()

    def read(self) -> Tensor:
        trace = active()
        if self.wrapped is not None:
            fix = "reduce it with `%` or `&` before it grows so large, or compute with np.uint64, which wraps"
            trace.require(
                ~trace.local(self.wrapped), Fault.OVERFLOW, "a Python int needs more than 64 bits", fix
            )
            if self.wrapped.b is trace.builder and trace.premise is None:  # Every later use comes after this.
                self.wrapped = None
        if self.is_constant:
            return as_tensor(self.concrete())
        if (size := self.size_value) is not None:
            return Length(trace.builder, size)
        if self.is_scalar and isinstance(self.buffer.contents, Tensor):
            x = trace.local(self.buffer.contents)
            return Weak(x.b, x.value) if self.is_weak and x.dtype is not DType.BOOL else x
        if outside := self.buffer.outside:
            is_fixed = self.layout.is_static and not self.layout.moves
            outside.reads.add(self.layout if is_fixed else Layout.dense(self.buffer.shape))
        x = layouts.read(trace.load(self.buffer), self.local_layout())
        if isinstance(self.view_as, DType):
            return x.view(self.view_as)
        return t.real(x) if self.view_as == "real" else t.imag(x) if self.view_as else x

    def write(self, x: Tensor) -> None:
        """`x` has this array's shape and type."""
        if self.is_scalar:
            raise errors.BadTypeError("a scalar cannot be written to")
        if not self.is_writable:
            raise BadValueError("assignment destination is read-only")
        old, layout = active().open(self.buffer), self.local_layout()
        if isinstance(self.view_as, DType):
            x = x.view(old.dtype)
        elif self.view_as:
            whole = layouts.read(old, layout)
            x = t.make_complex(*((x, t.imag(whole)) if self.view_as == "real" else (t.real(whole), x)))
        self.buffer.contents = layouts.write(old, layout, Tensor(x.b, x.value))

    def local_layout(self) -> Layout:
        if not self.layout.moves:
            return self.layout
        moves = tuple(replace(move, index=active().local(move.index)) for move in self.layout.moves)
        return replace(self.layout, moves=moves)

    def known(self, purpose: str, fix: str = "") -> Any:
        """The elements, if they do not depend on the array arguments."""
        if self._is_at_hand:
            return self.concrete()
        if self.step:
            return active().guards.ask(self.step)
        array = active().evaluate(self.read().value)
        if array is None and (formula := self.formula):
            array = decided(lambda: np.array(int(formula()), self.dtype), None)
        if array is None:
            problem = f"{purpose} needs the value of {self!r}, which is not known until the function runs"
            raise errors.uncatchable(errors.NotKnownError(problem, where=users_line(), fix=fix))
        array.flags.writeable = False
        return array.item() if self.is_weak else array[()] if self.is_scalar else array

    @property
    def shape(self) -> Shape:
        """Code other than ours gets a stand-in for each symbolic size."""
        shape = self.layout.shape
        return tuple(map(length, shape)) if is_symbolic(shape) and is_asked_from_outside() else shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        view = call(np.reshape, self, shape)
        if view.buffer is not self.buffer:
            raise errors.refuse("this array's shape cannot be changed in place", "use `x = x.reshape(...)`")
        self.layout = view.layout

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.view_as is None:
            return self.buffer.dtype
        return (
            self.view_as if isinstance(self.view_as, DType) else element_type(self.buffer.dtype).real
        ).numpy

    @property
    def size(self) -> Any:
        size = math.prod(self.shape)
        return length(size) if isinstance(size, Size) and is_asked_from_outside() else size

    nbytes = property(lambda self: length(self.size * self.itemsize))
    ndim = property(lambda self: len(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    device = property(lambda self: "cpu")
    T = property(lambda self: call(np.transpose, self))
    mT = property(lambda self: call(np.matrix_transpose, self))
    real = property(lambda self: call(np.real, self), lambda self, x: self.real.__setitem__(..., x))
    imag = property(lambda self: call(np.imag, self), lambda self, x: self.imag.__setitem__(..., x))
    flat = property(lambda self: call(flat, self), lambda self, x: self.flat.__setitem__(slice(None), x))
    flags = property(lambda self: _Flags(self))
    strides = property(
        lambda self: tuple(s * self.buffer.dtype.itemsize for s in self.dummy("`.strides`").strides)
    )

    def example(self, fill: Callable[..., Any] = np.zeros) -> Any:
        """Something concrete of the same type, and of the shape that it has in this call."""
        element = fill((), self.dtype)
        if self.is_weak:
            return element.item()
        return element[()] if self.is_scalar else np.broadcast_to(element, tuple(map(estimate, self.shape)))

    def dummy(self, purpose: str | None = None) -> Array:
        """Bytes with this layout, which are never touched: NumPy works out views on them."""
        layout = self.ordered(purpose) if purpose else self.layout
        shape, strides = (tuple(map(int, each)) for each in (layout.shape, layout.strides))
        reach = [max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True)]
        memory = np.empty(sum(map(abs, reach)) + 1, np.uint8)
        dummy = Layout(shape, strides, -sum(each for each in reach if each < 0)).over(memory)
        dummy.flags.writeable = self.is_writable
        return dummy

    def ordered(self, purpose: str) -> Layout:
        """The layout, if it is sure to be NumPy's."""
        if not self.buffer.is_ordered:
            problem = f"{purpose} depends on the order in which NumPy would store this array"
            raise errors.refuse(problem, "fix the order first, with `x = x.copy()`")
        return self.layout

    def __getattr__(self, name: str) -> Any:
        if name in ("tofile", "dump") and (trace := running()):
            trace.note(Effect.CALL, f"`ndarray.{name}`")
        is_unusual = name[0] != "_" and not hasattr(np.ndarray, name)
        if is_unusual and self.is_scalar and hasattr(self.example(), name):  # Such as `is_integer`.
            return getattr(self.known(f"`.{name}`", "use a NumPy function"), name)
        return super().__getattr__(name)

    def setflags(self, write: Any = None, align: Any = None, uic: Any = None) -> None:
        if write is not None and bool(write) != self.flags.writeable:
            if self.buffer.leaf is not None and active().outer.place(self) is not None:
                raise errors.refuse(
                    "the flags of an array that the function was given cannot be set", "set them outside it"
                )
            self.is_writable = bool(write)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]
        return trace.numpy if (trace := running()) else np

    def __len__(self) -> int:
        if not self.shape:
            raise errors.BadTypeError("len() of unsized object", where=users_line())
        return operator.index(length(self.shape[0]))

    def __iter__(self) -> Iterator[Any]:
        return (self[at] for at in range(len(self)))

    def __contains__(self, x: Any) -> bool:
        return bool(call(np.any, self == x))

    def __bool__(self) -> bool:
        if self.step:
            return bool(call(bool, self))
        formula = None if self.formula and self.is_knowable else self.formula
        if formula and (answer := decided(lambda: bool(formula()), None)) is not None:
            return answer
        fix = "move it out of the generator or the library's code, or use np.any, np.all or np.where"
        return bool(self.known("a test of truth", fix))

    def __index__(self) -> int:
        fix = "pass sizes as Python ints, and index np.asarray(table), not a list"
        if not self.is_concrete and (self.dtype.kind not in "iu" or self.shape):
            raise errors.BadTypeError(f"{self!r} cannot be interpreted as an integer", where=users_line())
        return operator.index(self.known("a size, a range or a list's index", fix))

    def __int__(self) -> int:
        return int(self.known("making a Python int", "use `.astype(int)`"))

    def __float__(self) -> float:
        return float(self.known("making a Python float", _OUTSIDE))

    def __complex__(self) -> complex:
        return complex(self.known("making a Python complex", _OUTSIDE))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.known("code that is not traced", _OUTSIDE), dtype, copy=copy or None)

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self.known("a key of a dict or set"))

    def __round__(self, digits: int | None = None) -> Any:
        return call(round, self, digits)

    def __copy__(self) -> Any:
        return self if self.is_scalar else call(np.copy, self)

    def __deepcopy__(self, memo: object) -> Any:
        return self.__copy__()

    def __repr__(self) -> str:
        trace = running()
        if self.is_concrete or (trace and (trace.formatter.is_showing or is_asked_from_outside())):
            return self.text(repr, is_asked_by_user())
        return f"traced {self.dtype}[{','.join(map(str, self.shape))}]"

    def __str__(self) -> str:
        return self.text(str, is_asked_by_user()) if self.is_concrete or running() else repr(self)

    def __format__(self, spec: str) -> str:
        if not (self.is_concrete or running()):
            return repr(self)
        return self.text(lambda x: format(x, spec), is_asked_by_user())

    def text(self, show: Callable[[Any], str], is_users: bool) -> str:
        return trace.formatter.text(self, show, is_users) if (trace := running()) else show(self.concrete())

    def snapshot(self) -> tuple[list[Tensor], Callable[..., Any]]:
        """What it holds now, and how Python gets the real thing from the arrays of those at run time."""
        return [self.read()], np.ndarray.item if self.is_weak else _element if self.is_scalar else np.asarray

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `x.__class__` and `case np.ndarray()`. Other code must still be able to tell a stand-in."""
        if not is_asked_by_user(or_by="functools"):  # Whose `singledispatch` must choose alike.
            return type(self)
        return type(self.example())


class _Flags:
    def __init__(self, x: Traced) -> None:
        vars(self)["_x"] = x

    def __getitem__(self, name: str) -> Any:
        if name in ("C", "C_CONTIGUOUS"):
            return self._x.ordered("`.flags`").is_contiguous
        if name not in ("W", "WRITEABLE"):
            return self._x.dummy("`.flags`").flags[name]
        trace, leaf = running(), self._x.buffer.leaf
        if trace is None or leaf is None or not isinstance(real := trace.outer.leaves[leaf], np.ndarray):
            return self._x.is_writable
        step = trace.guards.apply(operator.attrgetter("flags.writeable"), [trace.guards.argument(leaf, real)])
        return trace.guards.ask(step) and self._x.is_writable

    def __getattr__(self, name: str) -> Any:
        return (
            self[name.upper()]
            if name in ("writeable", "c_contiguous")
            else getattr(self._x.dummy("`.flags`").flags, name)
        )

    def __setitem__(self, name: str, value: Any) -> None:
        if name.upper() in ("W", "WRITEABLE"):
            self._x.setflags(write=value)

    __setattr__ = __setitem__


def _element(array: Array) -> Any:
    return array[()]


def reinterpreted(array: Array, view_as: Reinterpretation) -> Array:
    if isinstance(view_as, DType):
        return array.view(view_as.numpy)
    return array.real if view_as == "real" else array.imag if view_as else array


def flat(x: Traced) -> Any:
    """Stands for the attribute in tables of functions."""
    raise NotImplementedError


def fresh(x: Tensor | Array, is_ordered: bool = True) -> Traced:
    """A new array. A concrete one is C-contiguous, and is taken over."""
    contents = Tensor(x.b, x.value) if isinstance(x, Weak) else x
    return Traced(Buffer(contents, active().scope, is_ordered or len(long_axes(x.shape)) < 2))


def scalar(x: Tensor, is_weak: bool = False, step: Step | None = None) -> Traced:
    made = fresh(x)
    made.is_scalar, made.is_weak, made.step = True, is_weak, step
    return made


def length(size: int) -> Any:
    """What the traced code has for a size."""
    if not isinstance(size, Size):
        return size
    trace = active()
    step = None if any(symbol.is_computed for symbol in size.symbols) else trace.guards.size(size)
    made = scalar(Length(trace.builder, size), True, step)
    made.formula = lambda: size
    return made


def is_supported(dtype: np.dtype[Any]) -> bool:
    try:
        DType.of(dtype)
    except KeyError:
        return False
    return True


def adopted(array: Array, is_outside: bool = False) -> Any:
    """A concrete array, in the order that it has. One that no program can hold stays as it is."""
    if not is_supported(array.dtype):
        return array
    memory = array.transpose(layouts.memory_order(array))
    scope = None if is_outside else active().scope
    if memory.flags.c_contiguous:
        made = Traced(Buffer(memory, scope), Layout.of(array, memory))
    else:
        made = Traced(Buffer(array.copy(), scope, is_ordered=False))
    made.is_writable = array.flags.writeable
    return made
