"""Strength reduction of the addresses in an innermost loop.

LLVM's own pass searches the ways to write every address, which can take half of its time. Here each is
a pointer that is found before the loop, plus the bytes stepped so far, plus a constant. That is one address
on x86. The steps are hidden from LLVM, which is left to give each of them a register.
"""

from collections import Counter
from typing import NamedTuple, cast

from tensorweld.backends.cpu.llvm.writer import FunctionWriter
from tensorweld.codegen.expr import INDEX, Expr, Prim, constant

_ONE = constant(1)
_SCALES = 1, 2, 4, 8  # An address can multiply a register by these.


class _Stream(NamedTuple):
    """Addresses that differ only by constants. The numbers are bytes."""

    base: str
    invariant: tuple[tuple[Expr, int], ...]
    stride: int


def hidden(w: FunctionWriter, number: str) -> str:
    """The same i64 at no cost, but LLVM's analysis of loops cannot tell what it is."""
    return w.intrinsic("i64", "expect.i64", ("i64", number), ("i64", "0"))


class Streams:
    """Those of one loop. `inside` holds the expressions that its body computes."""

    def __init__(self, w: FunctionWriter, counter: Expr, inside: set[Expr]) -> None:
        self._w, self._counter, self._inside = w, counter, inside
        self._names: dict[_Stream, str] = {}
        self._starts: dict[_Stream, str] = {}

    def address(self, base: str, index: Expr, itemsize: int) -> str | None:
        """None unless the index moves by a constant stride."""
        terms: dict[Expr, int] = {}
        if not self._collect(index, itemsize, terms) or not terms.get(self._counter):
            return None
        offset, stride = terms.pop(_ONE, 0), terms.pop(self._counter)
        stream = _Stream(base, tuple(terms.items()), stride)
        if stream not in self._names:
            self._names[stream] = self._w.fresh()
        return self._moved(self._names[stream], offset)

    def _collect(self, x: Expr, scale: int, terms: dict[Expr, int]) -> bool:
        """Adds `scale * x` to a sum of multiples of `_ONE`, the counter and invariants."""
        if x.dtype is not INDEX:
            return False
        if x.prim is Prim.CONSTANT:
            terms[_ONE] = terms.get(_ONE, 0) + scale * _number(x)
        elif x not in self._inside:
            terms[x] = terms.get(x, 0) + scale
        elif x.prim is Prim.ADD:
            return self._collect(x.args[0], scale, terms) and self._collect(x.args[1], scale, terms)
        else:
            is_multiple = x.prim is Prim.MUL and x.args[1].prim is Prim.CONSTANT
            return is_multiple and self._collect(x.args[0], scale * _number(x.args[1]), terms)
        return True

    def write_starts(self) -> None:
        """The lines that go before the loop."""
        w = self._w
        for stream in self._names:
            pointer = stream.base
            for x, scale in stream.invariant:
                pointer = self._moved(pointer, w.value(f"mul i64 {w.names[x]}, {_wrapped(scale)}"))
            self._starts[stream] = pointer

    def write_steps(self) -> None:
        """The lines that start its body. A stream with a stride of its own becomes a moving pointer."""
        w, sharing = self._w, Counter(stream.stride for stream in self._names)
        counter, shared = w.names[self._counter], {}
        steps = {x: w.value(f"mul i64 {counter}, {_wrapped(x)}") for x in sharing}
        scaled = hidden(w, counter)
        for stride, count in sharing.items():
            if stride in _SCALES:
                shared[stride] = w.value(f"mul i64 {scaled}, {stride}")
            elif count > 1:
                shared[stride] = hidden(w, steps[stride])
        for stream, name in self._names.items():
            start = self._starts[stream]
            if stream.stride in shared:
                w.lines.append(f"{name} = getelementptr i8, ptr {start}, i64 {shared[stream.stride]}")
            else:
                number = w.value(f"ptrtoint ptr {self._moved(start, steps[stream.stride])} to i64")
                w.lines.append(f"{name} = inttoptr i64 {hidden(w, number)} to ptr")

    def _moved(self, pointer: str, nbytes: str | int) -> str:
        nbytes = _wrapped(nbytes) if isinstance(nbytes, int) else nbytes
        return self._w.value(f"getelementptr i8, ptr {pointer}, i64 {nbytes}") if nbytes else pointer


def _number(x: Expr) -> int:
    return _wrapped(cast(tuple[int], x.attr)[0])


def _wrapped(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)
