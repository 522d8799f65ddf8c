import pytest
from aot import networks


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """ONNX files by name."""
    pytest.importorskip("onnx")
    folder = tmp_path_factory.mktemp("models")
    return {
        "mlp": networks.save_mlp(folder / "mlp.onnx"),
        "conv": networks.save_conv(folder / "conv.onnx"),
        "lstm": networks.save_lstm(folder / "lstm.onnx"),
        "open": networks.save_mlp(folder / "open.onnx", ("batch", 96), hidden=256),
    }
