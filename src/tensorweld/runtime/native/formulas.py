"""Works out sizes in the call path, from a list of steps that one small interpreter follows.

Compiling them would slow a cached start, and a call has only a few. Each call has a table of words: first the
symbols, which is all that the program sees, then constants and the results of steps. A slot is a byte offset
in that table.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Final

from tensorweld.ir import sizes
from tensorweld.ir.sizes import Relation, Size, Symbol
from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.native.cpython import Ndarray
from tensorweld.runtime.native.records import Record
from tensorweld.runtime.sizing import Condition, Dimension

_HUGE: Final = 1 << 61  # No slot is this far from zero, so a sum of two cannot wrap.


class _Step(Record):
    CODE = auto()
    RESULT = auto()
    LEFT = auto()
    RIGHT = auto()


class _Code(IntEnum):
    END = 0
    ADD = auto()
    MULTIPLY = auto()
    WITHIN = auto()  # Tests that what RESULT holds is from LEFT to RIGHT.
    READ = auto()  # Here LEFT is the offset of an argument, and RIGHT that of its dimension.
    MAXIMUM = auto()
    DIVIDE = auto()
    DIFFERENT = auto()  # Tests that LEFT is not RIGHT.


@dataclass(frozen=True, slots=True)
class _Term:
    formulas: "Formulas"
    slot: int

    def __add__(self, other: "_Term") -> "_Term":
        return self.formulas.apply(_Code.ADD, self, other)

    def __mul__(self, other: "_Term") -> "_Term":
        return self.formulas.apply(_Code.MULTIPLY, self, other)


class Formulas:
    """Lays out the table, and writes the steps. Nothing is computed twice."""

    def __init__(self, symbols: Iterable[Symbol]) -> None:
        self.table = [-1 if x.is_computed else x.least for x in symbols]  # As each call starts with it.
        self._steps: list[int] = []
        self._known: dict[object, int] = {}

    def take_steps(self) -> list[int]:
        """Those written since it was last asked."""
        steps, self._steps = self._steps, []
        return [*steps, _Code.END]

    def read(self, symbol: Symbol, place: Dimension) -> None:
        self._steps += _Code.READ, symbol.number * WORD, place[0] * WORD, place[1] * WORD

    def require(self, condition: Condition) -> None:
        size, relation = condition
        offset = size.terms.get((), 0) if isinstance(size, Size) else size
        sign = -1 if isinstance(size, Size) and all(k < 0 for x, k in size.terms.items() if x) else 1
        slot, bound = self.slot(sign * (size - offset)), self.slot(-sign * offset)
        if relation is Relation.NOT_ZERO:
            self._steps += _Code.DIFFERENT, 0, slot, bound
        elif relation is Relation.ZERO:
            self._steps += _Code.WITHIN, slot, bound, bound
        elif sign < 0:
            self._steps += _Code.WITHIN, slot, self.slot(-_HUGE), bound
        else:
            self._steps += _Code.WITHIN, slot, bound, self.slot(_HUGE)

    def slot(self, size: int) -> int:
        return sizes.compute(
            size,
            self._constant,
            lambda symbol: _Term(self, symbol.number * WORD),
            lambda x, y: self.apply(_Code.DIVIDE, x, y),
            lambda x, y: self.apply(_Code.MAXIMUM, x, y),
        ).slot

    def slots(self, shape: tuple[int, ...]) -> int:
        """The first of a run of slots that holds the shape."""
        if len(shape) == 1:
            return self.slot(shape[0])
        if (key := ("shape", shape)) not in self._known:
            self._known[key] = first = len(self.table) * WORD
            self.table += [0 if isinstance(size, Size) else size for size in shape]
            for axis, size in enumerate(shape):
                if isinstance(size, Size):
                    copy = _Code.ADD, first + axis * WORD, self.slot(size), self.slot(0)
                    self._steps += copy
        return self._known[key]

    def apply(self, code: _Code, left: _Term, right: _Term) -> _Term:
        if (key := (code, left.slot, right.slot)) not in self._known:
            self._steps += code, self._add(key, 0), left.slot, right.slot
        return _Term(self, self._known[key])

    def _constant(self, number: int) -> _Term:
        if number not in self._known:
            self._add(number, max(-_HUGE, min(int(number), _HUGE)))
        return _Term(self, self._known[number])

    def _add(self, key: object, initial: int) -> int:
        self._known[key] = len(self.table) * WORD
        self.table.append(initial)
        return self._known[key]


def follow_steps(b: Builder, first: Word, table: Word, arrays: Word) -> Word:
    """Says whether every test passed, and nothing overflowed."""
    cursor = b.variable(first)
    with b.forever():
        step = cursor.get()
        b.break_if(step[_Step.CODE].equals(_Code.END))
        cursor.set(step + len(_Step) * WORD)
        _follow(b, step, table, arrays)
    return b.word(True)


def _follow(b: Builder, step: Word, table: Word, arrays: Word) -> None:
    code, result = step[_Step.CODE], step[_Step.RESULT]

    def refuse_if(condition: Word) -> None:
        with b.when(condition):
            b.give(False)

    def keep(value: Word) -> None:
        refuse_if((value > _HUGE) | (value < -_HUGE))
        table[result] = value.resized(8 * WORD)

    with b.when(code.equals(_Code.READ)):
        keep(arrays[step[_Step.LEFT]][Ndarray.SHAPE][step[_Step.RIGHT]])
    with b.when(code.differs(_Code.READ)):
        left, right = table[step[_Step.LEFT]], table[step[_Step.RIGHT]]
        with b.when(code.equals(_Code.ADD)):
            keep(left + right)
        with b.when(code.equals(_Code.MULTIPLY)):
            keep(left.resized(16 * WORD) * right.resized(16 * WORD))
        with b.when(code.equals(_Code.WITHIN)):
            refuse_if((table[result] < left) | (table[result] > right))
        with b.when(code.equals(_Code.MAXIMUM)):
            table[result] = b.maximum(left, right)
        with b.when(code.equals(_Code.DIVIDE)):
            refuse_if(right <= 0)
            table[result] = b.floor_divide(left, right)
        with b.when(code.equals(_Code.DIFFERENT)):
            refuse_if(left.equals(right))
