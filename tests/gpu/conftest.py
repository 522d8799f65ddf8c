"""The devices that tests run on."""

import pytest
from gpu.running import device_for


@pytest.fixture(params=["opencl"])
def backend(request):
    device_for(request.param)
    return request.param


@pytest.fixture
def device(backend):
    return device_for(backend)
