import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from runtime.entries import I64, function, identity, run_alone, wait_for_flag, words

from tensorweld.errors import ArgumentError, InternalError
from tensorweld.ir.types import DType, TensorType
from tensorweld.runtime import call
from tensorweld.runtime.builder import WORD, Builder, Word
from tensorweld.runtime.native import buffers
from tensorweld.runtime.os.machine import MAX_THREADS


def input_address(
    b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word
) -> None:
    outputs[0][0] = inputs[0]


def second_weight(
    b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word
) -> None:
    outputs[0][0] = weights[WORD][WORD]


def given_status(
    b: Builder, inputs: Word, outputs: Word, weights: Word, scratch: Word, context: Word
) -> Word:
    return inputs[0][0]


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_fitting_arrays_of_every_dtype_run_no_python(dtype: DType, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delattr(call, "check_arguments")
    x = np.arange(1, 7).reshape(2, 3).astype(dtype.numpy)
    x.flags.writeable = False
    f = identity(TensorType.of(x))
    [y] = f(x)
    assert isinstance(f, types.BuiltinFunctionType)
    assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (31,), (32,), (5, 100), (300_000,)], ids=str)
def test_results_are_fresh_writable_arrays(shape: tuple[int, ...]) -> None:
    x = np.random.default_rng(0).normal(size=shape)
    f = identity(TensorType.of(x), TensorType.of(x))
    first, second = f(x, x), f(x, x)
    assert type(first) is tuple
    arrays = [*first, *second]
    for index, y in enumerate(arrays):
        assert type(y) is np.ndarray and y.flags.writeable and y.flags.c_contiguous
        assert y.nbytes < 256 or y.ctypes.data % 64 == 0
        assert not any(np.shares_memory(y, other) for other in [x, *arrays[:index]])
        np.testing.assert_array_equal(y, x, strict=True)


@pytest.mark.parametrize("count", [0, 700])
def test_any_number_of_arguments_works(count: int) -> None:
    arrays = [np.arange(size % 50) + size for size in range(count)]
    results = identity(*map(TensorType.of, arrays))(*arrays)
    assert [y.tolist() for y in results] == [x.tolist() for x in arrays]


def test_other_forms_go_through_the_slow_path() -> None:
    x = np.arange(4)
    f = identity(words(4))
    for form in (x.repeat(2)[::2], x.astype(">i8"), pickle.loads(pickle.dumps(x)), x.view(np.recarray), [*x]):
        assert f(form)[0].tolist() == [0, 1, 2, 3]


def test_an_input_is_read_in_place_at_any_address() -> None:
    f = function(input_address, [words(4)], [I64])
    x = np.arange(5)
    assert f(x[1:])[0] == x.ctypes.data + 8
    assert f(x.view(np.uint8)[1:33].view(np.int64))[0] == x.ctypes.data + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "takes 1 argument, but got 0"),
        ((np.arange(4), np.arange(4)), "takes 1 argument, but got 2"),
        ((np.arange(5),), r"must be i64\[4\], but got i64\[5\]"),
        ((np.arange(4)[:, None],), r"got i64\[4,1\]"),
        ((np.array(4),), r"got i64\[\]"),
        ((np.zeros(4),), r"got f64\[4\]"),
        ((np.ma.arange(4),), "masked"),
        ((None,), "NoneType"),
    ],
)
def test_wrong_arguments_never_reach_the_code(arguments: tuple[object, ...], message: str) -> None:
    with pytest.raises(ArgumentError, match=message):
        identity(words(4))(*arguments)


def test_weights_are_made_contiguous_and_kept_alive() -> None:
    f = function(second_weight, [], [I64], weights=[np.zeros(0), np.arange(10)[::3]])
    _clobber = [np.full(4, -1) for _ in range(20)]
    assert f()[0] == 3


@pytest.mark.parametrize("status", [1, 5])
def test_a_status_without_a_cause_is_an_internal_error(status: int) -> None:
    with pytest.raises(InternalError, match="unexpected status"):
        function(given_status, [I64])(status)


@pytest.mark.parametrize("threads", [0, MAX_THREADS + 1])
def test_an_impossible_thread_count_is_refused(threads: int) -> None:
    with pytest.raises(ArgumentError, match=f"cannot run on {threads} threads"):
        function(given_status, [I64], threads=threads)


def test_no_path_leaks_references() -> None:
    f = function(given_status, [I64], [TensorType(DType.U16), TensorType(DType.U16, (999,))])
    good, failing = np.array(0), np.array(5)
    watched = (good, failing, DType.U16.numpy)

    def exercise() -> list[int]:
        for _ in range(500):
            f(good)
            f(good.view(np.recarray))
            with pytest.raises(InternalError):
                f(failing)
            with pytest.raises(ArgumentError):
                f(good, good)
        return [sys.getrefcount(value) for value in watched]

    assert exercise() == pytest.approx(exercise(), abs=100)


@pytest.mark.parametrize("release_gil", [True, False], ids=["released", "released once the call is long"])
def test_concurrent_calls_each_have_their_own_scratch(release_gil: bool) -> None:
    f = function(wait_for_flag, [words(2)], scratch_bytes=100, release_gil=release_gil)
    flags = np.zeros((buffers.RETAINED_CALLS + 2, 2), np.int64)
    with ThreadPoolExecutor(len(flags)) as executor:
        results = executor.map(f, flags)
        while not flags[:, 0].all():
            pass
        flags[:, 1] = 1
    assert list(results) == [()] * len(flags)
    assert np.diff(np.sort(flags[:, 0])).min() >= 100
    assert not (flags[:, 0] % 64).any()


@pytest.mark.parametrize("release_gil", [True, False])
def test_ctrl_c_stops_an_endless_loop_and_leaves_the_function_usable(release_gil: bool) -> None:
    output = run_alone(f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        f = function(wait_for_flag, [words(2)], release_gil={release_gil})
        flags = np.zeros(2, np.int64)
        def press():
            while not flags[0]:
                time.sleep(0.001)
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=press).start()
        try:
            f(flags)
        except KeyboardInterrupt:
            print("stopped", f([0, 1]))
    """)
    assert output == "stopped ()"


def test_a_signal_handler_can_call_the_running_function() -> None:
    output = run_alone("""
        f = function(wait_for_flag, [words(2)], scratch_bytes=64)
        outer, inner = np.array([0, 0]), np.array([0, 1])
        def handle(number, frame):
            if outer[0] and not outer[1]:
                outer[1] = 1
                f(inner)
        signal.signal(signal.SIGALRM, handle)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        f(outer)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(inner[0] not in (0, outer[0]))
    """)
    assert output == "True"
