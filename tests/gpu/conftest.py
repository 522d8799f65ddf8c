"""The devices that tests run on."""

import pytest
from gpu import fake_cuda
from gpu.running import device_for


@pytest.fixture(params=["opencl", "cuda"])
def backend(request):
    device_for(request.param)
    yield request.param
    if request.param == "cuda" and (driver := fake_cuda.install()):
        assert (driver.faults, driver.depth) == ([], 0)


@pytest.fixture
def device(backend):
    return device_for(backend)
