"""Files that release 0.1.0 wrote still work. write_files.py says how they were made."""

from pathlib import Path

import numpy as np
import pytest

import tensorweld as tw

HERE = Path(__file__).parent
NAMES = "plain", "open_text", "two_shapes", "loops", "weights", "quantized", "four_bits", "pruned"


def recorded_calls(name):
    """The inputs and the results of each."""
    calls = {}
    with np.load(HERE / f"{name}.npz") as arrays:
        for key in arrays:
            call, side, _ = key.split("/")
            calls.setdefault(call, {"in": [], "out": []})[side].append(arrays[key])
    return [(call["in"], call["out"]) for call in calls.values()]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("name", NAMES)
def test_a_saved_program_gives_the_results_that_it_gave(name, backend):
    executable = tw.compile(tw.load(HERE / f"{name}.tw"), backend)
    calls = recorded_calls(name)
    assert calls
    for inputs, expected in calls:
        for result, wanted in zip(executable(*inputs), expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_saved_check_still_fails(backend):
    executable = tw.compile(tw.load(HERE / "loops.tw"), backend)
    with pytest.raises(IndexError, match="out of"):
        executable(np.ones(10, np.float32), np.array([0, 1, 10, 2, 3]))


def test_saved_names_and_shapes_are_kept():
    executable = tw.compile(tw.load(HERE / "two_shapes.tw"))
    assert executable(x=np.ones((3, 16), np.float32))[0].shape == (3, 8)
    with pytest.raises(tw.TensorweldError, match="saved"):
        executable(x=np.ones((2, 16), np.float32))


def test_a_build_writes_the_same_weights_file(tmp_path):
    """These weights need no packing, so only a change of the format could change the bytes."""
    tw.build(
        tw.load(HERE / "weights.tw"), tmp_path, target="x86_64-linux-gnu", weights="file", self_test=False
    )
    assert (tmp_path / "net_weights.bin").read_bytes() == (HERE / "net_weights.bin").read_bytes()
