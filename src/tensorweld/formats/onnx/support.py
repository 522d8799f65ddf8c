"""Which ops are supported, and why the others are not."""

from collections import Counter
from typing import Final

from tensorweld.errors import ParseError, UnsupportedError
from tensorweld.formats.onnx import elementwise, layers, movement, reductions, schemas, shapes
from tensorweld.formats.onnx.context import Table
from tensorweld.formats.onnx.control import CONTROL
from tensorweld.formats.onnx.model import Model, Node, Opsets
from tensorweld.formats.onnx.schemas import Schema, find_schema, installed_opset

OLDEST_OPSET: Final = 7  # An older one will do for an op that is the same in this one.
NEWEST_OPSETS: Final = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, schemas.DOMAIN: 1}

HANDLERS: Final[Table] = {
    name: handler
    for module in (elementwise, movement, reductions, shapes, layers)
    for name, handler in module.OPS.items()
}

_REASONS: Final = {
    op: reason
    for reason, names in {
        "the shape of its result depends on the data": "Compress NonMaxSuppression Unique",
        "it is random": "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
        "it works on text": "RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer",
        "it decodes files": "ImageDecoder",
        "it works on maps": "ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer ai.onnx.ml.ZipMap",
    }.items()
    for op in names.split()
}


def obstacle(key: str, domain: str, op: str, opset: int) -> str | None:
    """Why the op is refused, if it is."""
    if domain not in NEWEST_OPSETS or (domain == schemas.DOMAIN and key not in HANDLERS):
        return "it is for training" if domain.endswith(".training") else "it is not a standard op"
    if not domain and opset > installed_opset():
        return f"opset {opset} is newer than the installed onnx package"
    schema = find_schema(domain, op, opset)
    if schema is None:
        return f"opset {opset} has no such op"
    if key not in HANDLERS and key not in CONTROL:
        return _REASONS.get(key) or (None if schema.has_body else "it is not implemented")
    if schema.since > NEWEST_OPSETS[domain]:
        return f"its meaning changed in opset {schema.since}, which is too new"
    if not domain and opset < OLDEST_OPSET:
        later = find_schema(domain, op, OLDEST_OPSET)
        return None if later and later.since == schema.since else f"opset {opset} is too old"
    return None


def _node_obstacle(node: Node, opsets: Opsets) -> str | None:
    is_known = node.key in HANDLERS if node.domain == schemas.DOMAIN else node.domain in NEWEST_OPSETS
    if is_known and node.domain not in opsets:
        raise ParseError(f"the model names no opset for {node.domain or 'ai.onnx'}", where=node.where)
    return obstacle(node.key, node.domain, node.op, opsets.get(node.domain, 0))


def supported_schema(node: Node, opsets: Opsets) -> Schema:
    reason = _node_obstacle(node, opsets)
    schema = None if reason else find_schema(node.domain, node.op, opsets[node.domain])
    if schema is None:
        raise UnsupportedError(f"{node.key} is not supported: {reason}")
    return schema


def check_support(model: Model) -> None:
    """Reports every unsupported op at once."""
    refused: list[tuple[Node, str]] = []
    reached = [model.main]
    for function in reached:
        opsets = {**model.main.opsets, **function.opsets}
        for node in function.body.walk():
            if callee := model.functions.get(node.key):
                reached += [] if callee in reached else [callee]
            elif reason := _node_obstacle(node, opsets):
                refused.append((node, reason))
    if not refused:
        return
    counts = Counter((node.key, reason) for node, reason in refused)
    lines = [
        f"{key}{f' ({n} nodes)' if n > 1 else ''} is not supported: {why}" for (key, why), n in counts.items()
    ]
    several = "\n    ".join([f"the model uses {len(lines)} unsupported ops, the first of them here:", *lines])
    raise UnsupportedError(
        several if len(lines) > 1 else lines[0],
        where=refused[0][0].where,
        fix="export the model without them, and with standard ops of opset 11 or later",
    )
