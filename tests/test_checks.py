"""A check makes a call fail, on every back end and after a trip through text."""

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.errors import Location
from tensorweld.formats.source import GraphSource
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor


def doubling() -> tw.Program:
    b = Builder()
    x = Tensor(b, b.parameter(TensorType(DType.I32, (100,))))
    negative = ops.Failure(ops.Fault.INDEX, 'a "negative" index', Location("a.py", 3), "add 1")
    b.require((x >= 0).value, negative)
    b.require((x < 1000).value, ops.Failure(ops.Fault.VALUE, "too large"))
    return tw.Program(GraphSource(b.finish([(x * 2).value]), ["x"]))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("program", [doubling, lambda: tw.parse(str(doubling()))])
def test_the_first_failure_is_raised(program, backend):
    executable = tw.compile(program(), backend)
    x = np.arange(100, dtype=np.int32)
    with pytest.raises(ValueError, match="too large"):
        executable(x * 100)
    with pytest.raises(IndexError, match=r'a.py:3: a "negative" index\nfix: add 1') as caught:
        executable(x * 100 - 1)
    assert isinstance(caught.value, tw.TensorweldError)
    np.testing.assert_array_equal(executable(x), [x * 2])


def test_a_checked_program_can_be_explained():
    assert "k0" in repr(tw.compile(doubling()).explain(np.arange(100, dtype=np.int32)))


def test_xla_accepts_the_text():
    jax = pytest.importorskip("jax")
    from jax.extend.backend import get_backend, get_compile_options

    backend = get_backend("cpu")
    compiled = backend.compile_and_load(str(doubling()), backend.devices()[:1], get_compile_options(1, 1))
    (y,) = compiled.execute([jax.device_put(np.arange(100, dtype=np.int32))])
    np.testing.assert_array_equal(y, np.arange(100) * 2)
