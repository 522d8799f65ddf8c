"""The signatures of the ops of ONNX Runtime's own domain that its quantizer writes.

The `onnx` package has no schemas for them.
"""

from typing import Any, Final

from tensorweld.frontends.onnx.package import native

DOMAIN: Final = "com.microsoft"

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
