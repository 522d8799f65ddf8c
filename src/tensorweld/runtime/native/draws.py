"""Native code for the commonest random draws. It gives NumPy's numbers, and advances NumPy's own state.

Each takes the place of a Python function that `numpy/draws.py` registers. The operands are a `Stream`, two
numbers and, for an array, its length. Floats are `first + second * x`, and integers run from `first` to
`second`, with both included.
"""

import functools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import Final, TypeAlias

from tensorweld.ir.callbacks import Callback
from tensorweld.ir.ops.effects import DRAW
from tensorweld.runtime.builder import WORD, Builder, Module, Operand, Word
from tensorweld.runtime.native.generators import (
    LAYERS,
    TWISTER_WORDS,
    ZIGGURATS,
    Engine,
    Interface,
    Pcg,
    Spare,
    Stream,
    Twister,
    Ziggurat,
    function_for,
)
from tensorweld.runtime.native.linking import Permanent
from tensorweld.runtime.native.records import Record, Tables

Real: TypeAlias = Word  # A double, which only the functions here work on.
_LOW_HALF: Final = 0xFFFF_FFFF
_TWISTER_LAG: Final = 397
_LANES: Final = 4
_PCG_MULTIPLIER: Final = 0x2360_ED05_1FC6_5DA4_4385_DF64_9FCC_F645


class Needs(Record):
    """The state of a draw's custom call. It has the addresses, so that the code has none."""

    RESULT = auto()  # The offset of the result's pointer among the buffers.
    FUNCTION = auto()  # What it calls of NumPy's, if anything.
    TABLE = auto()  # That of a ziggurat.


def resolve(tables: Tables, target: str, attributes: Sequence[int]) -> tuple[int, int]:
    """A scalar draw has no target, since its code is part of the program's."""
    kind, callback = target.removeprefix(DRAW), Callback.find(target, attributes)
    fields = {
        Needs.RESULT: len(callback.operands) * WORD,
        Needs.FUNCTION: function_for(kind) or 0,
        Needs.TABLE: ZIGGURATS[kind].table().ctypes.data if kind in ZIGGURATS else 0,
    }
    return _filler(kind) if callback.results[0].rank else 0, tables.record(Needs, fields)


@functools.cache
def _filler(kind: str) -> int:
    def fill(b: Builder, needs: Word, context: Word, buffers: Word) -> None:
        out = _Results(buffers[needs[Needs.RESULT]], buffers[3 * WORD][0])
        _draw(kind, needs, buffers[0], buffers[WORD][0], buffers[2 * WORD][0], out)

    return Permanent(fill, is_hot=True).load()[0]


@functools.cache
def scalar_draw(kind: str, triple: str) -> dict[str, str]:
    """LLVM's text for `i64 @draw.<kind>(needs, stream, first, second)` and all that it calls, by name.

    A call through a pointer would cost as much as the draw, so a program is given this to inline.
    """

    def draw(b: Builder, needs: Word, stream: Word, first: Word, second: Word) -> Word:
        result = b.variable(0)
        _draw(kind, needs, stream, first, second, _Results(b.as_word(result.slot), None))
        return result.get()

    module = Module(triple)
    module.define(draw, f"draw.{kind}").attributes.append("inlinehint")
    return {name.removeprefix("llvm."): x.text("internal") for name, x in module.functions.items()}


def _draw(kind: str, needs: Word, stream: Word, first: Word, second: Word, out: "_Results") -> None:
    b, engine = stream.builder, stream[Stream.ENGINE]
    for number, bits in _ENGINES.items():
        with b.when(engine.equals(number)):
            _KINDS[kind](bits(stream, needs), first, second, out)


class _Results:
    def __init__(self, address: Word, count: Word | None) -> None:
        self.address, self.count = address, count

    @contextmanager
    def each(self) -> Iterator[Word]:
        """Gives the address of each."""
        if self.count is None:
            yield self.address
        else:
            with self.address.builder.loop(self.count) as at:
                yield self.address + at * WORD


def _widened(x: Word, bits: int = 64) -> Word:
    return x.cast("zext", f"i{bits}")


def _real(x: Word) -> Real:
    return x.cast("bitcast", "double")


def _word(x: Real) -> Word:
    return x.cast("bitcast", "i64")


def _apply(instruction: str, x: Real | float, y: Real | float) -> Real:
    b = next(z.builder for z in (x, y) if isinstance(z, Word))
    first, second = (z.name if isinstance(z, Word) else "0x" + struct.pack(">d", z).hex() for z in (x, y))
    return b.emit(
        "i1" if instruction.startswith("fcmp") else "double", f"{instruction} double {first}, {second}"
    )


def _call_for_real(function: Word, argument: Word) -> Real:
    return function.builder.call(function, argument, signature=f"double {argument.type}")


def _mark_rare(b: Builder) -> None:
    b.function.attributes += ["noinline", "cold"]


def _fraction(x: Word) -> Real:
    """Of 53 random bits."""
    return _apply("fmul", x.cast("sitofp", "double"), 2.0**-53)


# Bit generators.


class _Bits(ABC):
    """Emits the steps of one. Integers are whole words, whatever their width."""

    def __init__(self, stream: Word, needs: Word) -> None:
        self.needs = needs
        self.b, self.stream, self.state = stream.builder, stream, stream[Stream.STATE]

    @abstractmethod
    def next32(self) -> Word: ...

    @abstractmethod
    def next64(self) -> Word: ...

    @abstractmethod
    def uniform(self) -> Real: ...


class _Other(_Bits):
    def _function(self, field: Interface) -> Word:
        return self.stream[Stream.INTERFACE][field]

    def next32(self) -> Word:
        return self.b.call(self._function(Interface.NEXT_UINT32), self.state) & _LOW_HALF

    def next64(self) -> Word:
        return self.b.call(self._function(Interface.NEXT_UINT64), self.state)

    def uniform(self) -> Real:
        return _call_for_real(self._function(Interface.NEXT_DOUBLE), self.state)


class _MersenneTwister(_Bits):
    def next32(self) -> Word:
        b, state = self.b, self.state
        position = b.variable(state.load_int(Twister.POSITION))
        with b.when(position.get() >= TWISTER_WORDS):
            b.call(twist, state)
            position.set(0)
        state.store(Twister.POSITION, (position.get() + 1).resized(32))
        x = state.load(position.get() * 4, 32)
        x ^= x >> 11
        x ^= (x << 7) & 0x9D2C_5680
        x ^= (x << 15) & 0xEFC6_0000
        return _widened(x ^ (x >> 18))

    def next64(self) -> Word:
        return self.next32() << 32 | self.next32()

    def uniform(self) -> Real:
        return _fraction(self.next32() >> 5 << 26 | self.next32() >> 6)


def twist(b: Builder, state: Word) -> None:
    """Makes the next block of words. Each needs the one after it, and one a lag ahead, round the block."""
    _mark_rare(b)

    def renew(at: Word, following: int, lagged: int, lanes: int) -> None:
        type, places = f"<{lanes} x i32>", [state.pointer((at + k) * 4) for k in (0, following, lagged)]
        own, after, far = (b.emit(type, f"load {type}, {place}, align 4") for place in places)
        joined = (own & 0x8000_0000) | (after & 0x7FFF_FFFF)
        b.emit(
            "void", f"store {far ^ (joined >> 1) ^ ((joined & 1) * -1 & 0x9908_B0DF)}, {places[0]}, align 4"
        )

    turn, last = TWISTER_WORDS - _TWISTER_LAG, TWISTER_WORDS - 1
    for start, stop, lagged in (0, turn, _TWISTER_LAG), (turn, last, -turn):
        vectors, rest = divmod(stop - start, _LANES)
        with b.loop(vectors) as at:
            renew(at * _LANES + start, 1, lagged, _LANES)
        for k in range(stop - rest, stop):
            renew(b.word(k), 1, lagged, 1)
    renew(b.word(last), -last, -turn, 1)


class _Pcg64(_Bits):
    def next64(self) -> Word:
        words = self.state[Pcg.WORDS]
        state, increment = (
            _widened(words[at], 128) | _widened(words[at + WORD], 128) << 64 for at in (0, 16)
        )
        state = state * _PCG_MULTIPLIER + increment
        low, high = state.resized(64), (state >> 64).resized(64)
        words[0], words[WORD] = low, high
        folded, turn = high ^ low, high >> 58
        return folded >> turn | folded << (turn * -1 & 63)

    def next32(self) -> Word:
        b, state = self.b, self.state
        result, has_half = b.variable(state.load(Pcg.HALF, 32)), state.load(Pcg.HAS_HALF, 32)
        with b.when(has_half.equals(0)):
            both = self.next64()
            result.set(both.resized(32))
            state.store(Pcg.HALF, (both >> 32).resized(32))
        state.store(Pcg.HAS_HALF, _widened(has_half.equals(0), 32))
        return _widened(result.get())

    def uniform(self) -> Real:
        return _fraction(self.next64() >> 11)


# Floats.


def _moved(x: Real, shift: Word, scale: Word) -> Word:
    return _word(_apply("fadd", _real(shift), _apply("fmul", _real(scale), x)))


def _scaled(standard: Callable[[_Bits], Real], bits: _Bits, shift: Word, scale: Word, out: _Results) -> None:
    with out.each() as place:
        place[0] = _moved(standard(bits), shift, scale)


def _log(bits: _Bits, x: Real) -> Real:
    return _call_for_real(bits.needs[Needs.FUNCTION], x)


def _inverted_exponential(bits: _Bits) -> Real:
    return bits.b.emit("double", f"fneg {_log(bits, _apply('fsub', 1, bits.uniform()))}")


def _ziggurat(shape: Ziggurat, bits: _Bits) -> Real:
    """About one word in a hundred needs more work. NumPy's own function is then given that word again."""
    b, word = bits.b, bits.next64()
    row = bits.needs[Needs.TABLE] + (word >> shape.layer_at & LAYERS - 1) * (2 * WORD)
    size = word >> shape.size_at & (1 << shape.size_bits) - 1
    plain = _word(_apply("fmul", size.cast("sitofp", "double"), _real(row[0])))
    result = b.variable(plain if shape.sign_at is None else plain | word >> shape.sign_at << 63)
    with b.when(size >= row[WORD]):
        result.set(b.call(replayed, bits.needs[Needs.FUNCTION], bits.stream[Stream.INTERFACE], word))
    return _real(result.get())


def replayed(b: Builder, function: Word, source: Word, first: Word) -> Word:
    _mark_rare(b)
    replay = b.stack(_Replay.FIRST // WORD + 1)
    replay[Interface.STATE], replay[_Replay.SOURCE] = replay, source
    b.module.define(replay_real, "replay_real", "double word")
    replay[Interface.NEXT_UINT64], replay[Interface.NEXT_DOUBLE] = map(b.address, (replay_word, replay_real))
    replay[_Replay.IS_DUE], replay[_Replay.FIRST] = True, first
    return _word(_call_for_real(function, replay))


class _Replay(IntEnum):
    """Byte offsets after an Interface that gives one word, and then what another gives."""

    SOURCE = 5 * WORD
    IS_DUE = 6 * WORD
    FIRST = 7 * WORD


def replay_word(b: Builder, replay: Word) -> Word:
    with b.when(replay[_Replay.IS_DUE]):
        replay[_Replay.IS_DUE] = False
        b.give(replay[_Replay.FIRST])
    source = replay[_Replay.SOURCE]
    return b.call(source[Interface.NEXT_UINT64], source[Interface.STATE])


def replay_real(b: Builder, replay: Word) -> Real:
    source = replay[_Replay.SOURCE]
    return _call_for_real(source[Interface.NEXT_DOUBLE], source[Interface.STATE])


def _polar(bits: _Bits, shift: Word, scale: Word, out: _Results) -> None:
    """Marsaglia's method gives Gaussians in pairs, and one that is left over is kept for the next draw."""
    b, spare = bits.b, bits.stream[Stream.SPARE]
    count = b.word(1) if out.count is None else out.count
    done = b.variable(0)
    with b.when((count > 0) & spare.load(Spare.IS_HELD, 32).differs(0)):
        out.address[0] = _moved(_real(spare[Spare.VALUE]), shift, scale)
        spare.store(Spare.IS_HELD, b.word(0, 32))
        spare[Spare.VALUE] = 0
        done.set(1)
    left, start = count - done.get(), out.address + done.get() * WORD
    if out.count is not None:
        _points_in_circle(bits, start, left >> 1)
        with b.loop(left >> 1) as at:
            pair = start + at * (2 * WORD)
            pair[0], pair[WORD] = (_moved(x, shift, scale) for x in _gaussians(bits, pair))
    with b.when(left & 1):
        _points_in_circle(bits, pair := b.stack(2), 1)
        first, second = _gaussians(bits, pair)
        start[(left - 1) * WORD] = _moved(first, shift, scale)
        spare.store(Spare.IS_HELD, b.word(1, 32))
        spare[Spare.VALUE] = _word(second)


def _points_in_circle(bits: _Bits, start: Word, count: Operand) -> None:
    """A point outside is simply written over by the next, so no branch is mispredicted."""
    b = bits.b
    found = b.variable(0)
    with b.forever():
        b.break_if(found.get() >= count)
        x, y = (_apply("fsub", _apply("fmul", 2, bits.uniform()), 1) for _ in range(2))
        pair, square = start + found.get() * (2 * WORD), _square(x, y)
        pair[0], pair[WORD] = _word(y), _word(x)
        found.set(found.get() + _widened(_apply("fcmp olt", square, 1) & _apply("fcmp ogt", square, 0)))


def _square(x: Real, y: Real) -> Real:
    return _apply("fadd", _apply("fmul", x, x), _apply("fmul", y, y))


def _gaussians(bits: _Bits, pair: Word) -> tuple[Real, Real]:
    x, y = _real(pair[0]), _real(pair[WORD])
    square = _square(x, y)
    ratio = _apply("fdiv", _apply("fmul", -2, _log(bits, square)), square)
    factor = pair.builder.call("llvm.sqrt.f64", ratio, signature="double double")
    return _apply("fmul", factor, x), _apply("fmul", factor, y)


# Integers.

_Method: TypeAlias = Callable[[_Bits, Word, int], Word]


def _integers(method: _Method, bits: _Bits, least: Word, most: Word, out: _Results) -> None:
    """NumPy takes 32 bits at a time if those are enough, and none if there is only one choice."""
    b, span = bits.b, most - least
    with out.each() as place:
        found = b.variable(0)
        with b.when((span - 1).below(_LOW_HALF)):
            found.set(method(bits, span, 32))
        with b.when(span >> 32):
            found.set(method(bits, span, 64))
        place[0] = least + found.get()


def _masked(bits: _Bits, span: Word, width: int) -> Word:
    """Keeps as many bits as the span has, until they are within it."""
    b = bits.b
    mask = b.word(-1) >> b.call("llvm.ctlz.i64", span, 1, signature="i64 i64 i1")
    found = b.variable(0)
    with b.forever():
        found.set((bits.next32() if width == 32 else bits.next64()) & mask)
        b.break_if(span.below(found.get()) ^ 1)
    return found.get()


def _multiplied(bits: _Bits, span: Word, width: int) -> Word:
    """Lemire's method: the upper half of a product, unless the lower half shows that it would be biased."""
    b, following = bits.b, bits.next32 if width == 32 else bits.next64
    choices, found = _widened(span, 2 * width) + 1, b.variable(0)
    with b.forever():
        product = _widened(following(), 2 * width) * choices
        low = product & (1 << width) - 1
        found.set((product >> width).resized(64))
        is_fair = b.variable(span.below(low.resized(64)) | (choices >> width).differs(0))
        with b.when(is_fair.get() ^ 1):
            narrow = choices.resized(width)
            biased = narrow * -1 % narrow
            is_fair.set(low.resized(width).below(biased) ^ 1)
        b.break_if(is_fair.get())
    return found.get()


_ENGINES: Final[Mapping[Engine, Callable[[Word, Word], _Bits]]] = {
    Engine.MT19937: _MersenneTwister,
    Engine.PCG64: _Pcg64,
    Engine.OTHER: _Other,
}
_KINDS: Final[Mapping[str, Callable[[_Bits, Word, Word, _Results], None]]] = {
    "uniform": functools.partial(_scaled, lambda bits: bits.uniform()),
    "polar": _polar,
    "inverted_exponential": functools.partial(_scaled, _inverted_exponential),
    "normal": functools.partial(_scaled, functools.partial(_ziggurat, ZIGGURATS["normal"])),
    "exponential": functools.partial(_scaled, functools.partial(_ziggurat, ZIGGURATS["exponential"])),
    "masked": functools.partial(_integers, _masked),
    "multiplied": functools.partial(_integers, _multiplied),
}
