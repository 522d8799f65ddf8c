"""Lists the files that an ONNX model keeps its weights in."""

from pathlib import Path

from tensorweld.frontends.files import DataFile
from tensorweld.frontends.onnx.package import protos
from tensorweld.frontends.onnx.wire import without_weights


def external_files(model: Path) -> set[Path]:
    """A tensor can be anywhere: in an attribute, a function, a subgraph or a sparse initializer."""
    found, pending = set(), [protos.ModelProto.FromString(without_weights(DataFile(model)))]
    while pending:
        message = pending.pop()
        if isinstance(message, protos.TensorProto):
            found |= {model.parent / x.value for x in message.external_data if x.key == "location"}
            continue
        for field, value in message.ListFields():
            if field.message_type:
                pending += [value] if hasattr(value, "ListFields") else value
    return found
