"""What only the CUDA driver does, against the stand-in for NVIDIA's library."""

import ctypes
import gc

import ml_dtypes
import numpy as np
import pytest
from gpu import fake_cuda
from gpu.running import device_for
from gpu.scripted import OUT, RAMP, SPARE, X, Y, add, load
from numpy.testing import assert_array_equal

import tensorweld as tw
from tensorweld.backends.gpu.runtime import arrays, cuda
from tensorweld.backends.gpu.runtime.script import Copy, Repeat
from tensorweld.errors import ArgumentError, DeviceError, LimitError
from tensorweld.ir.types import TensorType

THEIR_STREAM = 77


@pytest.fixture
def driver():
    device_for("cuda")
    if (driver := fake_cuda.install()) is None:
        pytest.skip("a real GPU's driver is loaded")
    driver.calls.clear()
    yield driver
    driver.failing.clear()
    assert (driver.faults, driver.depth) == ([], 0)


class Foreign:
    """Another library's array, which its own stream has yet to fill."""

    def __init__(self, driver, array, offset=0):
        self.driver, self.array = driver, array
        self.address = driver.allocate(array.nbytes + offset) + offset
        self.fill(array)

    def fill(self, array):
        self.driver.pending[THEIR_STREAM].append(
            lambda: ctypes.memmove(self.address, array.ctypes.data, array.nbytes)
        )

    def __dlpack_device__(self):
        return arrays.CUDA, 0

    def __dlpack__(self, stream):
        self.driver.pending[stream].append(lambda: self.driver.finish(THEIR_STREAM))
        return arrays.lend(self, self.address, TensorType.of(self.array), 0)


def test_a_run_is_replayed_as_a_graph_once_its_addresses_recur(driver):
    program = load(device_for("cuda"), add(X, Y, SPARE), Copy(SPARE, OUT), Repeat(3, (add(OUT, X, OUT),)))
    for k in range(12):
        assert_array_equal(program(k * RAMP, RAMP)[0], (4 * k + 1) * RAMP)
    built = driver.calls["cuGraphInstantiateWithFlags"]
    assert driver.calls["cuGraphLaunch"] >= 6 >= built
    del program
    gc.collect()
    assert min(driver.calls["cuGraphExecDestroy"], driver.calls["cuGraphDestroy"]) >= built
    assert driver.calls["cuModuleUnload"]


def test_a_call_on_device_arrays_neither_waits_nor_allocates(driver):
    program, x = load(device_for("cuda"), add(X, Y, OUT)), tw.to_device(RAMP)
    y = x
    for turn in range(9):
        if turn == 4:
            gc.collect()
            driver.calls.clear()
        (y,) = program(x, y)
    assert set(driver.calls) == {"cuCtxPushCurrent", "cuLaunchKernel", "cuCtxPopCurrent"}
    assert_array_equal(y, 10 * RAMP)


@pytest.mark.parametrize("offset", [0, 4])
def test_another_librarys_array_is_read_once_it_is_ready(driver, offset):
    program, theirs = load(device_for("cuda"), add(X, Y, OUT)), Foreign(driver, RAMP, offset)
    (result,) = program(theirs, RAMP)
    theirs.fill(0 * RAMP)  # The call has finished with it.
    driver.finish(THEIR_STREAM)
    assert_array_equal(result, 2 * RAMP)


def test_a_borrowed_array_is_read_after_its_owners_later_writes(driver):
    program, theirs = load(device_for("cuda"), add(X, Y, OUT)), Foreign(driver, RAMP)
    shared = tw.to_device(theirs).wait()
    theirs.fill(5 * RAMP)
    assert_array_equal(program(shared, RAMP)[0], 6 * RAMP)


def test_a_result_is_lent_in_stream_order_and_outlives_its_array(driver):
    program = load(device_for("cuda"), add(X, Y, OUT))
    borrowed = arrays.borrow(program(tw.to_device(RAMP), RAMP)[0], THEIR_STREAM)
    seen, address = np.zeros_like(RAMP), borrowed.address
    driver.pending[THEIR_STREAM].append(lambda: ctypes.memmove(seen.ctypes.data, address, 32))
    driver.finish(THEIR_STREAM)
    assert_array_equal(seen, 2 * RAMP)
    driver.pending[THEIR_STREAM].append(lambda: ctypes.memmove(seen.ctypes.data, address, 32))
    del borrowed  # With a read still queued, which must come before the memory is used again.
    others = [tw.to_device(0 * RAMP) for _ in range(8)]
    driver.finish(THEIR_STREAM)
    assert_array_equal(seen, 2 * RAMP)
    assert address in [x._memory.handle for x in others]


@pytest.mark.parametrize(
    "dtype", [np.bool_, np.int8, np.uint64, np.float16, ml_dtypes.bfloat16, np.complex128]
)
def test_capsules_mean_to_torch_what_they_mean_to_us(dtype):
    torch = pytest.importorskip("torch")
    array = np.arange(6).reshape(2, 3).astype(dtype)
    capsule = arrays.lend(array, array.ctypes.data, TensorType.of(array), 0)
    arrays._Tensor.from_address(arrays._pointer(capsule, b"dltensor")).device_type = 1
    tensor = torch.from_dlpack(capsule)
    assert (str(tensor.dtype), tensor.tolist()) == (f"torch.{array.dtype.name}", array.tolist())
    assert arrays.borrow(tensor, None)[1:] == (array.ctypes.data, TensorType.of(array))
    with pytest.raises(ArgumentError, match="dense and row-major"):
        arrays.borrow(tensor.T, None)


def test_more_than_48_kib_of_shared_memory_is_asked_for(driver):
    x = np.random.default_rng(0).random(4096)
    order = tw.jit(lambda x: np.sort(x)[np.argsort(-x)], backend="cuda")(x)
    assert_array_equal(order, np.sort(x)[np.argsort(-x)])
    assert driver.calls["cuFuncSetAttribute"]


@pytest.mark.parametrize(
    "name", ["cuModuleLoadData", "cuMemcpyHtoDAsync", "cuLaunchKernel", "cuStreamSynchronize"]
)
def test_a_failed_call_is_named(driver, name):
    driver.failing[name] = fake_cuda.LAUNCH_FAILED
    with pytest.raises(DeviceError, match=f"{name} failed with CUDA_ERROR_LAUNCH_FAILED"):
        load(device_for("cuda"), add(X, Y, OUT))(RAMP, RAMP)
    driver.pending.clear()


def test_no_gpu_and_no_memory(driver):
    driver.failing = {"cuInit": fake_cuda.NO_DEVICE, "cuMemAlloc": fake_cuda.OUT_OF_MEMORY}
    with pytest.raises(DeviceError, match="finds no GPU"):
        cuda.device_names()
    with pytest.raises(LimitError, match="no room for 49,380 bytes"):
        tw.to_device(np.ones(12345, np.float32))
