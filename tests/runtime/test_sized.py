"""The call path of code with symbolic sizes, on hand-built entries."""

import itertools

import numpy as np
import pytest
from runtime.entries import load, resident_bytes

from tensorweld.errors import ArgumentError
from tensorweld.ir.guards import Guard
from tensorweld.ir.sizes import MOST, Relation, Role, Symbol, larger, substitute
from tensorweld.ir.types import DType, TensorType
from tensorweld.runtime import abi
from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.call import entry_fields
from tensorweld.runtime.native.records import Tables
from tensorweld.runtime.sized_call import most_scratch, sized_function
from tensorweld.runtime.sizing import Binding, Needs

N, M = (Symbol(at, name, Role.ARGUMENT, 0, MOST, 8) for at, name in enumerate("nm"))
n, m = N.size, M.size
ROOM = Symbol(1, "room", Role.ROOM, 0, MOST, 4)
K = Symbol(2, "k", Role.DATA, 1, ROOM.size, 4)


def words(*shape: int) -> TensorType:
    return TensorType(DType.I64, shape)


def sized(body, binding: Binding, inputs, outputs, arena_bytes=0, largest=(), aliases=()):
    tables, needs = Tables(), Needs(arena_bytes, 0, largest, 1)
    entry = entry_fields(tables, load(body), body.__name__, [], 1)
    options = {"inputs": inputs, "outputs": outputs, "aliases": aliases, "brief_work": 10}
    return sized_function(tables, entry, binding=binding, needs=needs, **options)


def nothing(b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word) -> None:
    pass


def doubled(b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word) -> None:
    with b.loop(context[abi.CONTEXT_SIZES][0]) as at:
        scratch[at * WORD] = inputs[0][at * WORD]
        outputs[0][at * WORD] = scratch[at * WORD] * 2


def count_up(b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word) -> None:
    """`arange(x[0])`, for a count of at least 1."""
    table, count = context[abi.CONTEXT_SIZES], inputs[0][0]
    table[K.number * WORD] = count
    with b.when((count < 1) | (count > table[ROOM.number * WORD])):
        b.give(abi.STATUS_OTHER_SIZES)
    with b.loop(count) as at:
        outputs[0][at * WORD] = at


def doubler(**options):
    return sized(doubled, Binding((N,), {N: (0, 0)}, (), {}), [words(n)], [words(n)], WORD * n, **options)


def of_two_sizes(outputs=(), guards=(), largest=()):
    binding = Binding((N, M), {N: (0, 0), M: (1, 0)}, guards, {})
    call = sized(nothing, binding, [words(n, 0), words(m, 0)], outputs, largest=largest)
    return lambda *sizes: call(*(np.empty((size, 0), np.int64) for size in sizes))


def test_one_function_serves_every_length_and_any_layout() -> None:
    call = doubler()
    for length in 5, 0, 1, 31, 32, 5000, 2:
        x = np.arange(2 * length)
        for argument in x[:length], x[::2], x[:length].astype(">i8"):
            np.testing.assert_array_equal(call(argument)[0], 2 * argument, strict=True)
    assert call([1, 2])[0].tolist() == [2, 4]
    assert most_scratch(call) == 5000 * WORD


def test_another_rank_or_count_is_a_miss_and_another_dtype_an_error() -> None:
    call = doubler()
    assert [call(np.ones((2, 2), np.int64)), call(), call(object())] == [None] * 3
    with pytest.raises(ArgumentError, match=r"must be i64\[3\], but got f64\[3\]"):
        call(np.ones(3))


def test_formulas_come_to_what_python_makes_of_them() -> None:
    shape = (n - 7) // 3 + 3, larger(n - 2 * m, 0), (n * m + 5) // (m + 1), n % 4
    call = of_two_sizes([words(*shape)])
    for values in itertools.product(range(10), repeat=2):
        assert call(*values)[0].shape == tuple(
            substitute(x, dict(zip((N, M), values, strict=True))) for x in shape
        )


@pytest.mark.parametrize("relation", Relation)
@pytest.mark.parametrize("size", [n - 2 * m + 1, 3 - n - m, n - 2])
def test_a_call_that_fails_a_guard_is_a_miss(size: int, relation: Relation) -> None:
    call = of_two_sizes(guards=[Guard(size, relation)])
    for x, y in itertools.product(range(5), repeat=2):
        assert (call(x, y) is not None) == relation.holds(substitute(size, {N: x, M: y}))


def test_a_tensor_that_is_too_large_is_a_miss_even_if_its_size_wraps() -> None:
    call = of_two_sizes(largest=(n * n * m * m,))
    assert call(1 << 8, 1 << 7) == ()
    assert [call(1 << 8, 1 + (1 << 7)), call(1 << 16, 1 << 16), call(MOST + 1, 0)] == [None] * 3


def test_every_dimension_is_tested() -> None:
    call = sized(nothing, Binding((N,), {N: (0, 0)}, (), {}), [words(n), words(2, n + 1)], [])
    served = [call(np.arange(3), np.ones(shape, np.int64)) for shape in [(2, 4), (2, 3), (1, 4)]]
    assert served == [(), None, None]


def test_a_donated_argument_is_written_only_if_it_may_be() -> None:
    call, x = doubler(aliases=((0, 0),)), np.arange(100)
    assert call(x)[0] is x
    x.flags.writeable = False
    assert (call(x)[0][1], x[1]) == (4, 2)


def test_a_room_grows_and_a_result_holds_no_more_than_twice_its_size() -> None:
    missed = []
    binding = Binding((N, ROOM, K), {N: (0, 0)}, (), {ROOM: 4}, missed=missed.append)
    call = sized(count_up, binding, [words(n)], [words(K.size)])
    for count in 3, 5, 100_000, 150_000, 1, 40, 1000:
        (result,) = call(np.array([count]))
        np.testing.assert_array_equal(result, np.arange(count), strict=True)
        assert result.base is None or (
            result.base.nbytes <= 2.5 * result.nbytes and result.ctypes.data % 64 == 0
        )
    assert binding.rooms == {ROOM: 200_000}
    assert (call(np.array([0])), [x[K] for x in missed]) == (None, [0])


def test_an_array_that_grows_at_each_call_seldom_needs_new_memory() -> None:
    call, blocks, result = doubler(), [], None
    for length in range(1000, 4000, 10):
        (result,) = call(np.arange(length))
        blocks += [] if result.ctypes.data in blocks[-2:] else [result.ctypes.data]
    assert len(blocks) <= 10


def test_the_memory_of_a_large_call_is_given_back() -> None:
    call, x = doubler(), np.ones(4 << 20, np.int64)
    call(x[:10])
    before = resident_bytes()
    call(x)
    assert resident_bytes() - before > x.nbytes
    for _ in range(20):
        call(x[:1000])
    assert resident_bytes() - before < x.nbytes // 8
