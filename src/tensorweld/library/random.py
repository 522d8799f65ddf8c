"""Counter-based random bits, laid out as XLA lays them out, and the distributions of `rng`.

Both ciphers are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (SC 2011).
"""

import math
from collections.abc import Sequence

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.graph import Value
from tensorweld.ir.types import DType, Kind, Shape, TensorType
from tensorweld.library.tensor import Tensor, cos, iota, log1p, sqrt, stack, where

U32, U64 = DType.U32, DType.U64

THREEFRY_PARITY = 0x1BD11BDA
THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
SPLITMIX_STEP = 0x9E3779B97F4A7C15
SPLITMIX_ROUNDS = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)


def rng_bit_generator(b: Builder, algorithm: str, state: Value, type: TensorType) -> tuple[Value, Value]:
    """The next state, and a tensor of random bits. DEFAULT is PHILOX, as in XLA on a CPU or GPU.

    The state is a 64-bit key and then a counter of one 64-bit word or, for PHILOX, two.
    """
    if algorithm not in ("THREE_FRY", "PHILOX", "DEFAULT"):
        raise UnsupportedError(f"there is no random bit generator called {algorithm}")
    generate, lengths = (_threefry_bits, [2]) if algorithm == "THREE_FRY" else (_philox_bits, [2, 3])
    if state.dtype.bits != 64 or not state.dtype.is_integer or state.shape not in [(n,) for n in lengths]:
        allowed = " or ".join(f"ui64[{length}]" for length in lengths)
        raise ShapeError(f"the state of {algorithm} must be {allowed}, not {state.type}")
    if type.dtype.kind not in Kind.INTEGER | Kind.FLOAT:
        raise ShapeError(f"random bits must be integers or floats, not {type.dtype}")
    words = [Tensor(b, state).bits().at(0, index) for index in range(state.shape[0])]
    counter, bits = generate(words[0], words[1:], type)
    bits = bits.astype(DType.sized(Kind.UNSIGNED, type.dtype.bits)).view(type.dtype)
    return stack([words[0], *counter], 0).view(state.dtype).value, bits.value


def _halves(word: Tensor) -> list[Tensor]:
    return [word.astype(U32), (word >> 32).astype(U32)]


def _joined(low: Tensor, high: Tensor) -> Tensor:
    return low.astype(U64) | high.astype(U64) << 32


def _threefry(key: Tensor, counter: Tensor) -> list[Tensor]:
    """Threefry-2x32, with 20 rounds."""
    keys = _halves(key)
    keys.append(keys[0] ^ keys[1] ^ THREEFRY_PARITY)
    x, y = _halves(counter)
    x, y = x + keys[0], y + keys[1]
    for group in range(1, 6):
        for distance in THREEFRY_ROTATIONS[(group - 1) % 2]:
            x += y
            y = (y << distance | y >> 32 - distance) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + group)
    return [x, y]


def _threefry_bits(key: Tensor, counter: Sequence[Tensor], type: TensorType) -> tuple[list[Tensor], Tensor]:
    def blocks(shape: Shape) -> tuple[list[Tensor], list[Tensor]]:
        count = math.prod(shape)
        counters = counter[0] + iota(key.b, U64, (count,)).reshape(shape)
        return [counter[0] + count], _threefry(key, counters)

    if type.dtype.bits == 64:
        advanced, words = blocks(type.shape)
        return advanced, _joined(*words)
    # The two words of a block are neighbours along the first even axis, or else the longest.
    shape = type.shape or (1,)
    even = next((axis for axis, size in enumerate(shape) if size % 2 == 0), None)
    axis = shape.index(max(shape)) if even is None else even
    before, pairs, after = shape[:axis], (shape[axis] + 1) // 2, shape[axis + 1 :]
    advanced, words = blocks((*before, pairs, *after))
    bits = stack(words, axis + 1).reshape((*before, 2 * pairs, *after))
    return advanced, bits.slice(axis, 0, shape[axis]).reshape(type.shape)


def _philox(key: Tensor, words: list[Tensor]) -> list[Tensor]:
    """Philox-4x32, with 10 rounds."""
    keys = _halves(key)
    for _ in range(10):
        low0, high0 = _halves(words[0].astype(U64) * PHILOX_MULTIPLIERS[0])
        low1, high1 = _halves(words[2].astype(U64) * PHILOX_MULTIPLIERS[1])
        words = [high1 ^ words[1] ^ keys[0], low1, high0 ^ words[3] ^ keys[1], low0]
        keys = [part + step for part, step in zip(keys, PHILOX_KEY_STEPS, strict=True)]
    return words


def _philox_bits(key: Tensor, counter: Sequence[Tensor], type: TensorType) -> tuple[list[Tensor], Tensor]:
    def advance(steps: Tensor | int) -> list[Tensor]:
        low = counter[0] + steps
        high = counter[1] if len(counter) == 2 else key  # XLA lets the key stand in for the high word.
        return [low, high + (low < counter[0]).astype(U64)]

    per_block = 2 if type.dtype.bits == 64 else 4
    count = -(-type.size // per_block)
    low, high = advance(iota(key.b, U64, (count,)))
    words = _philox(key, _halves(low) + _halves(high))
    if per_block == 2:
        words = [_joined(*words[:2]), _joined(*words[2:])]
    bits = stack(words, 1).reshape((count * per_block,)).slice(0, 0, type.size)
    return advance(count)[: len(counter)], bits.reshape(type.shape)


def split(b: Builder, seed: Value, stream: int) -> Value:
    """Another seed, unrelated to those of the other streams. It is SplitMix64's output of that number."""
    bits = Tensor(b, seed) + (stream + 1) * SPLITMIX_STEP % 2**64
    for shift, multiplier in SPLITMIX_ROUNDS:
        bits = (bits ^ bits >> shift) * multiplier
    return (bits ^ bits >> 31).value


def rng(b: Builder, distribution: str, a: Value, b_: Value, shape: Shape) -> Value:
    """UNIFORM numbers in [a, b_), or NORMAL ones with mean `a` and standard deviation `b_`.

    They come from Threefry, keyed by a `Seed`. So the front end must pass its graph to `share_seed`.
    """
    if distribution not in ("UNIFORM", "NORMAL"):
        raise UnsupportedError(f"there is no random distribution called {distribution}")
    if a.type != b_.type or a.shape:
        raise ShapeError(f"a distribution takes two scalars of one type, not {a.type} and {b_.type}")
    if a.dtype.is_complex or (distribution == "NORMAL" and not a.dtype.is_float):
        raise ShapeError(f"the {distribution} distribution is not defined for {a.dtype}")
    key = Tensor(b, b.add(ops.Seed()))
    counter = iota(b, U64, (math.prod(shape),)).reshape(shape)
    first, second = Tensor(b, a), Tensor(b, b_)
    bits = _joined(*_threefry(key, counter))
    if distribution == "NORMAL":
        return _normal(bits, _joined(*_threefry(key, ~counter)), first, second).value
    uniform = _uniform_float if a.dtype.is_float else _uniform_integer
    return uniform(bits, first, second).value


def _fraction(bits: Tensor, dtype: DType) -> Tensor:
    """Evenly spaced numbers in [0, 1), in the type's accumulator, that the type itself can hold."""
    digits = int(dtype.finfo.nmant) + 1
    return (bits >> 64 - digits).astype(dtype.accumulator) * 2.0**-digits


def _uniform_integer(bits: Tensor, low: Tensor, high: Tensor) -> Tensor:
    start = low.astype(U64)
    return (start + bits % (high.astype(U64) - start)).astype(low.dtype)


def _uniform_float(bits: Tensor, low: Tensor, high: Tensor) -> Tensor:
    fraction = _fraction(bits, low.dtype)
    # Weighing the ends cannot overflow, where `high - low` can.
    drawn = low.astype(fraction.dtype) * (1 - fraction) + high.astype(fraction.dtype) * fraction
    drawn = drawn.astype(low.dtype)
    return where((drawn >= low) & (drawn < high), drawn, low)  # Rounding may reach an end.


def _normal(bits: Tensor, more_bits: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """The Box-Muller transform."""
    wide = mean.dtype.accumulator
    radius = sqrt(-2 * log1p(-_fraction(bits, wide)))
    standard = radius * cos(math.tau * _fraction(more_bits, wide))
    return (mean.astype(wide) + deviation.astype(wide) * standard).astype(mean.dtype)
