"""The devices that tests run on."""

import pytest
from gpu import fake_cuda
from gpu.running import device_for, real_gpu


@pytest.fixture(params=["opencl", "cuda"])
def backend(request):
    device_for(request.param)
    yield request.param
    if request.param == "cuda" and (driver := fake_cuda.install()):
        assert (driver.faults, driver.depth) == ([], 0)


@pytest.fixture
def device(backend):
    return device_for(backend)


@pytest.fixture(params=["opencl", "cuda"])
def real_device(request):
    """One that runs what a driver compiled. The stand-in for NVIDIA's does not."""
    return real_gpu() if request.param == "cuda" else device_for("opencl")
