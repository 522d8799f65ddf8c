"""Text that is made of traced values, and `print`.

Such text is a *placeholder* while the function is traced, and is made when the program prints it. Python's
own `%`, f-strings and methods of `str` have no hooks, so `flow/formatting.py` adds some.
"""

import functools
import io
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, NamedTuple, cast

import numpy as np

from tensorweld.ir.ops.effects import copy_of
from tensorweld.ir.types import Array
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.array import Traced
from tensorweld.numpy.effects import PRINTS, effects_of
from tensorweld.numpy.errors import NotKnownError, is_asked_from_outside, refuse, uncatchable, users_line
from tensorweld.numpy.performing import OUTPUT
from tensorweld.numpy.purity import Effect
from tensorweld.numpy.trace import Trace, active, note, running
from tensorweld.numpy.trees import Proxy, original, within

_PLACEHOLDER: Final = re.compile(r"(<traced value, number \d+>)")
_FIELD: Final = re.compile(r"%(?:\(([^()]*)\))?([-#0 +]*\d*(?:\.\d*)?)[hlL]?(.?)", re.DOTALL)
# The methods of `str` that give text, and the others that depend on what the text is.
_EDITS: Final = """capitalize casefold center expandtabs ljust lower lstrip removeprefix removesuffix replace
rjust rstrip strip swapcase title translate upper zfill""".split()  # noqa: SIM905
_QUESTIONS: Final = """count endswith find index isdigit partition rfind rindex rpartition rsplit split
splitlines startswith""".split()  # noqa: SIM905
_FIX: Final = "give it to `print`, or return the array and format it outside"
METHODS: Final = frozenset(_EDITS + _QUESTIONS)


class Packed(NamedTuple):
    """A Python value that the program completes. `make` takes an array for each tensor, in turn."""

    tensors: list[Tensor]
    make: Callable[[Iterator[Array]], Any]


def packed(x: Any) -> Packed:
    """For arrays, numbers and text as they are now, in any tuples, lists and dicts."""
    if isinstance(x, Traced):
        tensors, make = x.snapshot()
        count = len(tensors)
        return Packed(tensors, lambda arrays: make(*(next(arrays) for _ in range(count))))
    if is_open(x):
        formatter = formatter_of(active())
        return _joined("".join, [formatter.take(part) for part in _PLACEHOLDER.split(str.__str__(x))])
    if isinstance(x, dict):
        return _joined(dict, [packed(item) for item in x.items()])
    if type(x) in (list, tuple):
        return _joined(type(x), list(map(packed, x)))
    fixed = x.copy() if isinstance(x, np.ndarray) else original(x)
    return Packed([], lambda arrays: fixed)


def _joined(join: Callable[[list[Any]], Any], parts: list[Packed]) -> Packed:
    makers = [part.make for part in parts]
    return Packed(
        [x for part in parts for x in part.tensors], lambda arrays: join([f(arrays) for f in makers])
    )


def is_open(x: Any) -> bool:
    return isinstance(x, str) and _PLACEHOLDER.search(x) is not None and running() is not None


def _not_known() -> NotKnownError:
    return NotKnownError(
        "text made from an array is not known until the function runs",
        where=users_line(),
        fix=_FIX,
    )


class Formatter:
    """Has what each placeholder of a trace stands for. The trace keeps those that are yet to be printed."""

    def __init__(self, trace: Trace) -> None:
        self.is_showing = False
        self._trace, self._options = trace, dict(np.get_printoptions())
        self._made: dict[str, Packed] = {}
        self._knowable: dict[str, Callable[[], str]] = {}

    def text(self, x: Traced, show: Callable[[Any], str], is_users: bool) -> str:
        """A library may do anything with text, so it must have the real thing."""
        defers_all, is_fixed = effects_of(self._trace).defers_all, x.is_concrete and not x.buffer.outside

        def now() -> str:
            return show(x.known("text made from an array", _FIX))

        is_wanted_now = is_fixed or not (is_users or self.is_showing) or (not defers_all and x.is_knowable)
        # Even a constant is printed later, since NumPy's options for that may change between calls.
        if is_wanted_now and not (self.is_showing and defers_all):
            return now()
        text = self.later(show, x)
        if x.step:
            self._knowable[str.__str__(text)] = now
        return text

    def settled(self, text: str) -> str:
        """The real thing, if its numbers follow from the scalar arguments and the shapes."""

        def settle(found: re.Match[str]) -> str:
            if found[0] not in self._knowable:
                raise uncatchable(_not_known())
            self._trace.texts.pop(found[0], None)
            return self._knowable[found[0]]()

        return _PLACEHOLDER.sub(settle, text)

    def later(self, show: Callable[..., str], *values: Any) -> "Text":
        if effects_of(self._trace).defers_all:
            effects_of(self._trace).rely()
        options = {k: x for k, x in np.get_printoptions().items() if x != self._options[k]}
        made = _joined(functools.partial(_shown, show, options), list(map(packed, values)))
        text = f"<traced value, number {len(self._made)}>"
        self._made[text], self._trace.texts[text] = made, _not_known()
        return Text(text)

    def take(self, part: str) -> Packed:
        self._trace.texts.pop(part, None)
        return self._made.get(part) or Packed([], lambda arrays: part)

    @contextmanager
    def showing(self) -> Iterator[None]:
        """Around our own calls of `str`, which are made for the user."""
        was, self.is_showing = self.is_showing, True
        try:
            yield
        finally:
            self.is_showing = was

    def refuse_within(self, values: Iterable[Any]) -> None:
        """For what is about to leave the trace."""
        if self._made and any(map(is_open, values)):
            raise uncatchable(_not_known())


def _shown(show: Callable[..., str], options: Mapping[str, Any], values: list[Any]) -> str:
    if not options:
        return show(*values)
    with np.printoptions(**options):
        return show(*values)


def formatter_of(trace: Trace) -> Formatter:
    assert isinstance(trace.formatter, Formatter)
    return trace.formatter


class Text(str):
    """A string with placeholders. What is made of it is one too, and a question needs their values."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __str__(self) -> str:
        return self

    def __add__(self, other: Any) -> str:
        return Text(str.__add__(self, other)) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: Any) -> str:
        return Text(str.__add__(other, self)) if isinstance(other, str) else NotImplemented


def _editing(method: Callable[..., str]) -> Callable[..., str]:
    def edit(self: Text, /, *arguments: Any, **named: Any) -> str:
        if not is_open(self):
            return method(self, *arguments, **named)
        return formatter_of(active()).later(lambda *xs: method(*xs[1:], **xs[0]), named, self, *arguments)

    return edit


def _asking(method: Callable[..., Any]) -> Callable[..., Any]:
    def ask(self: Text, /, *arguments: Any, **named: Any) -> Any:
        if is_open(self) and is_asked_from_outside():
            settled = formatter_of(active()).settled
            return method(*(settled(x) if is_open(x) else x for x in (self, *arguments)), **named)
        return method(self, *arguments, **named)

    return ask


for _name in (*_EDITS, "__format__", "__getitem__"):
    setattr(Text, _name, _editing(getattr(str, _name)))
for _name in (*_QUESTIONS, *(f"__{name}__" for name in ("len", "iter", "contains", "eq", "ne", "lt", "gt"))):
    setattr(Text, _name, _asking(getattr(str, _name)))


def marked(x: Any) -> Any:
    return Text(x) if type(x) is str and is_open(x) else x


def remainder(pair: tuple[Any, Any]) -> Any:
    """`left % right`. Text is formatted one field at a time, so that only those that are traced wait."""
    template, given = pair
    if type(template) not in (str, Text) or not running():
        return template % given
    fields = [x for x in _FIELD.finditer(template) if x[0] != "%%"]
    values = list(given) if isinstance(given, tuple) else [given]
    if isinstance(given, Mapping) and all(x[1] is not None for x in fields):
        values = [given[x[1]] for x in fields]
    elif len(values) != len(fields) or any(x[1] is not None or x[3] == "*" for x in fields):
        return template % given
    rest = iter(values)
    return marked(_FIELD.sub(lambda x: "%" if x[0] == "%%" else _field(x[2], x[3], next(rest)), template))


def _field(flags: str, kind: str, x: Any) -> str:
    formatter = formatter_of(active())
    with formatter.showing():
        if kind in ("s", "r", "a"):
            x, kind = {"s": str, "r": repr, "a": ascii}[kind](x), "s"
        template = f"%{flags}{kind}"
        if isinstance(x, Traced):
            return formatter.text(x, lambda value: template % (value,), True)
    return formatter.later(operator.mod, template, (x,)) if is_open(x) else template % (x,)


def traced_print(*values: Any, **named: Any) -> None:
    """The line is put together now, but for its placeholders. The default file is looked up at each call."""
    if (trace := running()) is None:
        return print(*values, **named)
    file, flush = named.pop("file", None), bool(named.pop("flush", False))
    with formatter_of(trace).showing():
        print(*values, **named, file=(line := io.StringIO()))
    text, effects = line.getvalue(), effects_of(trace)
    if file is not None and not isinstance(file, Proxy):  # Its methods are the user's, and are traced.
        return print(*values, **named, file=file, flush=flush)
    file = original(file)
    if not effects.defers(PRINTS, trace.is_nested or is_open(text)):
        note(Effect.CALL, print)
        return print(text, end="", file=file, flush=flush)
    tensors, make = packed(text)
    effects.call(
        OUTPUT, lambda *arrays: print(make(iter(arrays)), end="", file=file, flush=flush), tensors, []
    )
    return None


def raise_later(error: Exception) -> Exception:
    """Has the program raise an error that holds traced values, if it can. Gives the error without those."""
    tensors, make = packed(error.args)
    if not effects_of(trace := active()).defers(PRINTS, is_needed=trace.outer.history is not None):
        raise refuse("the message of this error has a traced value in it", "leave the value out")
    bare = copy_of(error)
    bare.args = ()

    def fail(*arrays: Array) -> None:
        made = copy_of(bare)
        made.args = make(iter(arrays))
        raise made

    effects_of(trace).call(OUTPUT, fail, tensors, [])
    return cast(Exception, bare)


def holds_traced(error: Exception) -> bool:
    return any(is_open(x) or (isinstance(x, Traced) and not x.is_concrete) for x in within(error.args))
