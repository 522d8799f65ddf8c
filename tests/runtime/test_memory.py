import gc
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.entries import COPY, I64, assemble, bind, function, identity, run_alone, words

from tensorweld.errors import LimitError
from tensorweld.runtime.builder import Builder, Word
from tensorweld.runtime.loader import load_object
from tensorweld.runtime.native import buffers

either_allocator = pytest.mark.parametrize("size", [1000, 300_000], ids=["heap", "huge pages"])


@pytest.fixture(autouse=True)
def no_cycle_collector() -> Iterator[None]:
    gc.disable()
    yield
    gc.enable()


def swap_scratch(
    b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word
) -> None:
    outputs[0][0] = scratch[0]
    scratch[0] = inputs[0][0]


@either_allocator
def test_scratch_is_kept_between_calls(size: int) -> None:
    f = function(swap_scratch, [I64], [I64], scratch_bytes=size * 8)
    f(41)
    assert [f(42)[0], f(43)[0]] == [41, 42]


@either_allocator
def test_feeding_results_back_alternates_between_two_blocks(size: int) -> None:
    f, y = identity(words(size)), np.arange(size)
    blocks = []
    for _ in range(6):
        [y] = f(y)
        blocks.append(weakref.ref(y.base))
    assert all(block() is blocks[step % 2]() is not None for step, block in enumerate(blocks))


@either_allocator
@pytest.mark.parametrize("view", [lambda y: y[1:][::2], memoryview, lambda y: y.view(np.recarray)])
def test_memory_is_not_reused_while_any_view_of_it_lives(size: int, view) -> None:
    f = identity(words(size))
    kept = view(f(np.full(size, 7))[0])
    for _ in range(buffers.RETAINED_CALLS + 1):
        f(np.zeros(size, np.int64))
    assert (np.asarray(kept) == 7).all()


@either_allocator
def test_retention_is_bounded_and_ends_with_the_function(size: int) -> None:
    f = identity(words(size))
    results = [f(np.full(size, step))[0] for step in range(10)]
    assert [y[-1] for y in results] == list(range(10))
    blocks = [weakref.ref(y.base) for y in results]
    last = results.pop()
    del results
    assert sum(block() is not None for block in blocks) == buffers.RETAINED_CALLS
    del f
    assert [block() is not None for block in blocks] == [False] * 9 + [True]
    assert (last == 9).all()
    del last
    assert blocks[-1]() is None


def test_results_past_the_byte_bound_are_not_retained(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(buffers, "RETAINED_BYTES", 7999)
    f = identity(words(1000))
    block = weakref.ref(f(np.arange(1000))[0].base)
    assert block() is None


def test_dropping_a_function_frees_its_code_and_weights() -> None:
    code, weight = load_object(assemble(COPY)), np.array([0])
    f = bind(code, "copy", weights=[weight])
    watched = [weakref.ref(code), weakref.ref(weight)]
    del code, weight
    assert f() == () and all(ref() is not None for ref in watched)
    del f
    assert all(ref() is None for ref in watched)


@pytest.mark.parametrize("nbytes", [1 << 60, 1 << 70])
def test_impossible_sizes_are_limit_errors(nbytes: int) -> None:
    with pytest.raises(LimitError, match=f"{nbytes:,} bytes of scratch and 8 bytes for its results"):
        function(swap_scratch, [I64], [I64], scratch_bytes=nbytes)(0)
    with pytest.raises(LimitError, match=f"0 bytes of scratch and {nbytes + 8:,} bytes for its results"):
        function(swap_scratch, [I64], [I64, words(nbytes // 8)])(0)


def test_large_results_go_back_to_the_system() -> None:
    output = run_alone("""
        x = np.arange(2 << 20)
        f = identity(TensorType.of(x))
        results = [f(x) for _ in range(3)]
        before = resident_bytes()
        del f, results
        print(round((before - resident_bytes()) / x.nbytes))
    """)
    assert output == "3"


def test_all_functions_share_one_bound(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(buffers, "SHARED_BYTES", 1 << 20)
    monkeypatch.setattr(buffers, "_counted", {})
    functions = {size: identity(words(size)) for size in range(50_000, 50_020)}
    results = [f(np.full(size, size))[0] for size, f in functions.items()]
    assert [y[-1] for y in results] == list(functions)
    blocks = [weakref.ref(y.base) for y in results]
    del results
    assert [block() is not None for block in blocks] == [False] * 18 + [True] * 2


def test_a_free_block_passes_to_a_function_of_a_similar_size(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(buffers, "SHARED_BYTES", 0)
    monkeypatch.setattr(buffers, "_counted", {})
    first, second = identity(words(300_000)), identity(words(300_001))
    scratching = function(swap_scratch, [I64], [I64], scratch_bytes=2_200_000)
    block = weakref.ref(first(np.full(300_000, 7))[0].base)
    assert scratching(0)[0] == 7
    [kept] = second(np.full(300_001, 8))
    assert kept.base is block()
    assert first(np.full(300_000, 9))[0].base is not block() and (kept == 8).all()


def test_threads_that_take_each_others_blocks_never_share_one(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(buffers, "SHARED_BYTES", 0)
    functions = {size: identity(words(size)) for size in range(270_000, 270_004)}

    def hammer(seed: int) -> bool:
        sizes = np.random.default_rng(seed).choice(list(functions), 60)
        return all((functions[size](np.full(size, seed))[0] == seed).all() for size in sizes)

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(hammer, range(4)))
