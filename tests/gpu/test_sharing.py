"""Memory that is shared with PyTorch on a real NVIDIA GPU, and torch.compile on its tensors there."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from gpu.running import real_gpu
from numpy.testing import assert_array_equal

import tensorweld as tw

torch = pytest.importorskip("torch")
nn = torch.nn
SIZE = 1 << 20
SLOW_CYCLES = 200_000_000  # Long enough that work which does not wait for it would surely come first.


@pytest.fixture(autouse=True)
def _on_a_gpu(monkeypatch):
    real_gpu()
    if not torch.cuda.is_available():
        pytest.skip("PyTorch was built without CUDA")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    torch._dynamo.reset()


def compiled(function, **options):
    from tensorweld.torch import backend  # Its name is known only once the package is installed.

    options = {"backend": "cuda", "fallback": False} | options
    return torch.compile(function, backend=backend, options=options)


def doubling(dtype=np.float32):
    return tw.compile(tw.jit(lambda x: x + x).lower(np.zeros(SIZE, dtype)), "cuda")


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=2e-4, atol=2e-4, check_stride=True)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_a_tensor_is_read_after_its_streams_writes_and_before_its_next(offset, has_own_stream):
    executable, x = doubling(), torch.zeros(SIZE + offset, device="cuda")[offset:]
    with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
        for value in 1, 2, 3:
            torch.cuda._sleep(SLOW_CYCLES)
            x.fill_(value)
            (y,) = executable(x)
            x.fill_(-1)
            assert (torch.from_dlpack(y) == 2 * value).all()


def test_a_lent_result_outlives_its_array():
    executable, x = doubling(), tw.to_device(np.ones(SIZE, np.float32))
    lent = torch.from_dlpack(executable(x)[0])
    torch.cuda._sleep(SLOW_CYCLES)
    copied = lent.clone()
    del lent
    gc.collect()
    others = [executable(executable(x)[0])[0] for _ in range(4)]
    assert (copied == 2).all()
    assert_array_equal(others[-1], 4)


def test_threads_share_a_program():
    executable = doubling(np.int32)

    def work(start):
        x = tw.to_device(np.full(SIZE, start, np.int32))
        for _ in range(20):
            (x,) = executable(x)
        return np.unique(x).tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(32))) == [[start << 20] for start in range(32)]


MODELS = {
    "mlp": (lambda: nn.Sequential(nn.Linear(96, 200), nn.GELU(), nn.LayerNorm(200)), (33, 96)),
    "convolutions": (
        lambda: nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 8, 3),
        ),
        (4, 3, 20, 20),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True), (2, 48, 64)),
}


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_inference_follows_the_weights(name, freeze):
    make, shape = MODELS[name]
    model, x = make().cuda().eval(), torch.randn(shape, device="cuda")
    ours = compiled(model, freeze=freeze)
    with torch.no_grad():
        for _ in range(3):
            assert_close(ours(x), model(x))
            next(model.parameters()).mul_(1.5)


@pytest.mark.parametrize("name", MODELS)
def test_training(name):
    make, shape = MODELS[name]
    model, x = make().cuda(), torch.randn(shape, device="cuda")
    twin = copy.deepcopy(model)
    for call, owner in (compiled(model), model), (twin, twin):
        optimizer = torch.optim.SGD(owner.parameters(), 0.05)
        for _ in range(3):
            optimizer.zero_grad()
            call(x).sin().mean().backward()
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int32])
def test_strides_types_and_writes(dtype):
    def update(x, y, scale):
        x.add_(y.T[::2] * scale)
        return x.T * 2, y[1:].sum(0), y[:0] + 1

    x, y = (torch.randint(-4, 5, shape, device="cuda").to(dtype) for shape in [(12, 20), (20, 24)])
    ours, scale = x.clone(), torch.tensor(3)
    assert_close(compiled(update)(ours, y, scale), update(x, y, scale))
    assert_close(ours, x)


def test_a_bad_index_raises_and_leaves_the_gpu_usable():
    table, lookup = torch.randn(10, 4, device="cuda"), compiled(lambda x, at: x[at] + 1)
    with pytest.raises(IndexError):
        lookup(table, torch.tensor([3, 10], device="cuda"))
    assert_close(lookup(table, torch.tensor([3, 9], device="cuda")), table[[3, 9]] + 1)
