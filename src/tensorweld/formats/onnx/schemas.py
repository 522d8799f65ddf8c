"""What the `onnx` package says about an op: which nodes are valid, and the function that it stands for."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Final

from tensorweld.errors import ShapeError, UnsupportedError
from tensorweld.formats.onnx.context import Item
from tensorweld.formats.onnx.model import CODES, DTYPES, Attribute, Function, Node, Reader
from tensorweld.formats.onnx.protobuf import native, protos
from tensorweld.ir.sizes import Size
from tensorweld.ir.types import DType, TensorType
from tensorweld.library.tensor import Tensor

_NAMED: Final = {
    f"tensor({name.lower()})": DTYPES[code]
    for name, code in protos.TensorProto.DataType.items()
    if code in DTYPES
}

DOMAIN: Final = "com.microsoft"  # ONNX Runtime's own.
# The inputs are integers, floats, booleans or anything. Those after a bar are optional, and "*" repeats.
_UNARY, _BINARY = "ifif|i", "ifiifif|i"
_POOL = {"kernel_shape": "INTS", "pads": "INTS", "strides": "INTS", "auto_pad": "STRING"}
_SIGNATURES: Final[dict[str, tuple[str, str, dict[str, str]]]] = {  # Then the integer attributes, and others.
    "DequantizeLinear": ("if|i", "axis", {}),
    "DynamicQuantizeMatMul": ("fif|if", "", {}),
    "MatMulIntegerToFloat": ("iiff|iif", "", {}),
    "MatMulNBits": ("fif|aif", "K N bits block_size accuracy_level", {}),
    "QGemm": ("ifiifi|ifi", "transA transB", {"alpha": "FLOAT"}),
    "QLinearAdd": (_BINARY, "", {}),
    "QLinearAveragePool": (_UNARY, "ceil_mode channels_last count_include_pad", _POOL),
    "QLinearConcat": ("fi*", "axis", {}),
    "QLinearGlobalAveragePool": (_UNARY, "channels_last", {}),
    "QLinearLeakyRelu": (_UNARY, "", {"alpha": "FLOAT"}),
    "QLinearMul": (_BINARY, "", {}),
    "QLinearSigmoid": (_UNARY, "", {}),
    "QLinearSoftmax": (_UNARY, "axis opset", {}),
    "QLinearWhere": ("bifiififi", "", {}),
    "QuantizeLinear": ("ff|i", "axis", {}),
}
_TYPES: Final = {
    "i": [f"tensor({sign}int{bits})" for sign in ("", "u") for bits in (4, 8, 16, 32)],
    "f": ["tensor(float)", "tensor(float16)", "tensor(bfloat16)"],
    "b": ["tensor(bool)"],
}


@functools.cache
def installed_opset() -> int:
    return int(native.defs.schema_version_map()[""][1])


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op: str, opset: int) -> "Schema | None":
    if domain == DOMAIN:
        schema = contributed_schema(op) if opset == 1 else None
        return schema and Schema(schema, opset)
    if (domain, op) == ("", "LayerNormalization"):  # ONNX Runtime has it in every opset.
        opset = max(opset, 17)
    try:
        schema = native.defs.get_schema(op, opset, domain)
    except (native.defs.SchemaError, TypeError):  # The second is for an opset past 32 bits.
        return None
    return Schema(schema, opset)


class Schema:
    """An op, as one opset defines it."""

    def __init__(self, schema: Any, opset: int) -> None:
        self.since: int = schema.since_version
        self.has_body: bool = schema.has_function or schema.has_context_dependent_function
        self._schema = schema
        self._opset = opset
        self._attributes = {name: int(x.type) for name, x in schema.attributes.items()}
        self._required = [name for name, x in schema.attributes.items() if x.required]
        # An input has its `types` too, but onnx 1.20 cannot give them to Python.
        allowed = {x.type_param_str: x.allowed_type_strs for x in schema.type_constraints}
        self._inputs = [
            (x.name, x.type_str, _dtypes(allowed.get(x.type_str, [x.type_str])), x.is_homogeneous)
            for x in schema.inputs
        ]

    def check(self, node: Node, items: Sequence[Item | None], attributes: Mapping[str, Attribute]) -> None:
        schema = self._schema
        _check_count("inputs", len(items), schema.min_input, schema.max_input)
        _check_count("outputs", len(node.outputs), schema.min_output, schema.max_output)
        for name, attribute in attributes.items():
            if name not in self._attributes:
                raise UnsupportedError(f"in opset {self._opset}, {node.op} has no attribute {name!r}")
            if attribute.proto.type != self._attributes[name]:
                wanted = protos.AttributeProto.AttributeType.Name(self._attributes[name])
                raise ShapeError(f"the attribute {name} must be of the type {wanted}")
        for name in self._required:
            if name not in attributes:
                raise ShapeError(f"the attribute {name} is missing")
        self._check_types(items)

    def _check_types(self, items: Sequence[Item | None]) -> None:
        bound: dict[str, DType] = {}
        for index, x in enumerate(items):
            name, variable, dtypes, is_homogeneous = self._inputs[min(index, len(self._inputs) - 1)]
            if not isinstance(x, Tensor):
                continue
            if x.dtype not in dtypes:
                raise ShapeError(f"the input {name} cannot be {x.value.type} in opset {self._opset}")
            if is_homogeneous and "(" not in variable and bound.setdefault(variable, x.dtype) is not x.dtype:
                raise ShapeError(f"the input {name} is {x.dtype}, but an earlier one is {bound[variable]}")

    def body(
        self, node: Node, types: Sequence[TensorType | None], attributes: Mapping[str, Attribute]
    ) -> Function:
        """Symbolic sizes are fixed only if the op has no body without them."""
        schema, reader = self._schema, Reader()
        defaults = {
            name: reader.attribute(x.default_value)
            for name, x in schema.attributes.items()
            if x.default_value.type
        }
        if schema.has_function:
            data = schema.get_function_with_opset_version(self._nearest(schema.function_opset_versions))
        else:
            version = self._nearest(schema.context_dependent_function_opset_versions)
            call, given = _node_bytes(node, {**defaults, **attributes}), list(map(_type_bytes, types))
            try:
                data = schema.get_context_dependent_function_with_opset_version(version, call, given)
            except (
                RuntimeError,
                native.shape_inference.InferenceError,
                native.checker.ValidationError,
            ) as error:
                raise ShapeError(str(error)) from None
        function = reader.function(protos.FunctionProto.FromString(data))
        if not function.body.nodes and not all(x is None or x.is_static for x in types):
            return self.body(
                node, [x and TensorType(x.dtype, tuple(map(int, x.shape))) for x in types], attributes
            )
        if not function.body.nodes:
            raise UnsupportedError(f"{node.op} is not supported with these inputs and attributes")
        return Function(function.body, function.opsets, defaults)

    def _nearest(self, versions: Sequence[int]) -> int:
        return max((x for x in versions if x <= self._opset), default=min(versions))


def _dtypes(types: Sequence[str]) -> set[DType]:
    """An optional that holds a tensor is that tensor."""
    names = (name[len("optional(") : -1] if name.startswith("optional(") else name for name in types)
    return {_NAMED[name] for name in names if name in _NAMED}


def _check_count(what: str, count: int, least: int, most: int) -> None:
    if not least <= count <= most:
        wanted = least if least == most else f"at least {least}" if count < least else f"at most {most}"
        raise ShapeError(f"the number of {what} is {count}, but must be {wanted}")


def _node_bytes(node: Node, attributes: Mapping[str, Attribute]) -> bytes:
    proto = protos.NodeProto(op_type=node.op, domain=node.domain, input=node.inputs, output=node.outputs)
    for name, attribute in attributes.items():
        proto.attribute.append(attribute.proto)
        proto.attribute[-1].name = name
    return bytes(proto.SerializeToString())


def _type_bytes(x: TensorType | None) -> bytes:
    if x is None:
        return b""
    sizes = [{"dim_param": str(size)} if isinstance(size, Size) else {"dim_value": size} for size in x.shape]
    type = {"elem_type": CODES[x.dtype], "shape": {"dim": sizes}}
    return bytes(protos.TypeProto(tensor_type=type).SerializeToString())


# The signatures of the ops of ONNX Runtime's own domain that its quantizer writes.
#
# The `onnx` package has no schemas for them.


def contributed_schema(op: str) -> Any | None:
    if op not in _SIGNATURES:
        return None
    signature, integers, others = _SIGNATURES[op]
    schema, required = native.defs.OpSchema, signature.partition("|")[0]
    options = schema.FormalParameterOption

    def parameter(at: int, letter: str) -> Any:
        option = (
            options.Variadic if letter == "*" else options.Single if at < len(required) else options.Optional
        )
        type = letter if letter in _TYPES else "a"
        return schema.FormalParameter(str(at), type, param_option=option, is_homogeneous=False)

    attributes = dict.fromkeys(integers.split(), "INT") | others
    types = _TYPES | {"a": _TYPES["i"] + _TYPES["f"]}
    return schema(
        op,
        DOMAIN,
        1,
        inputs=[parameter(*each) for each in enumerate(signature.replace("|", ""))],
        outputs=[schema.FormalParameter("result", "a")],
        type_constraints=[(letter, names, "") for letter, names in types.items()],
        attributes=[
            schema.Attribute(name, getattr(schema.AttrType, type), required=False)
            for name, type in attributes.items()
        ],
    )
