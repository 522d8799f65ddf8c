"""Seeded random nodes for the layers, with the combinations of attributes that ONNX's own tests leave out."""

import math
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Node(NamedTuple):
    op: str
    opset: int
    inputs: list  # An array, a Fixed one, or None for an input that is left out.
    attributes: dict
    outputs: int = 1
    domain: str = ""

    def __repr__(self):
        shown = [x.array.tolist() if isinstance(x, Fixed) else getattr(x, "shape", None) for x in self.inputs]
        return f"{self.op}-{self.opset}{shown} {self.attributes}"

    @property
    def feeds(self):
        return {f"x{k}": x for k, x in enumerate(self.inputs) if isinstance(x, np.ndarray)}

    def model(self):
        names = ["" if x is None else f"x{k}" for k, x in enumerate(self.inputs)]
        used = names[: 1 + max(k for k, name in enumerate(names) if name)]
        results = [f"y{k}" for k in range(self.outputs)]
        attributes = {name: value for name, value in self.attributes.items() if value is not None}
        graph = helper.make_graph(
            [helper.make_node(self.op, used, results, domain=self.domain, **attributes)],
            "layer",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
                for name, x in self.feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in results],
            [
                numpy_helper.from_array(x.array, name)
                for name, x in zip(names, self.inputs, strict=True)
                if isinstance(x, Fixed)
            ],
        )
        imports = {"": 17, self.domain: self.opset}
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid(*x) for x in imports.items()], ir_version=10
        )


class Fixed:
    """An input that is an initializer."""

    def __init__(self, values, dtype=None):
        self.array = np.asarray(values, dtype)


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def int(self, least, most):
        return int(self.rng.integers(least, most + 1))

    def ints(self, count, least, most):
        return [self.int(least, most) for _ in range(count)]

    def floats(self, *shape):
        return np.asarray(self.rng.normal(size=shape), np.float32)

    def positive(self, *shape):
        return np.asarray(self.rng.uniform(0.2, 1.5, shape), np.float32)

    def levels(self, dtype, *shape):
        info = np.iinfo(dtype)
        return np.asarray(self.rng.integers(info.min, info.max + 1, shape), dtype)

    def maybe(self, value):
        return self.pick(value, None)


def _window(d, rank, dilated=True):
    """Attributes, and a space that the window fits in."""
    sizes = d.ints(rank, 1, 3)
    auto = d.pick("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    # With SAME, ONNX Runtime refuses some dilations, and some strides that are longer than the window.
    strides = [d.int(1, size if "SAME" in auto else 3) for size in sizes]
    dilations = d.ints(rank, 1, 2) if dilated and "SAME" not in auto else None
    pads = [d.int(0, size - 1) for size in sizes * 2] if auto == "NOTSET" else None
    attributes = {
        "kernel_shape": sizes,
        "auto_pad": auto,
        "strides": strides,
        "dilations": dilations,
        "pads": pads,
    }
    return attributes, d.ints(rank, 5, 8)


def conv(d):
    (attributes, space), groups = _window(d, d.int(1, 3)), d.int(1, 3)
    inputs, outputs = d.int(1, 3), groups * d.int(1, 3)
    x, kernel = (
        d.floats(d.int(1, 2), groups * inputs, *space),
        d.floats(outputs, inputs, *attributes["kernel_shape"]),
    )
    return Node(
        "Conv", d.pick(11, 22), [x, kernel, d.maybe(d.floats(outputs))], attributes | {"group": groups}
    )


def dilated_same_conv(d):
    """ONNX Runtime has none."""
    attributes = {
        "auto_pad": d.pick("SAME_UPPER", "SAME_LOWER"),
        "strides": d.ints(2, 1, 4),
        "dilations": [d.int(1, 3), d.int(2, 3)],
    }
    return Node("Conv", 22, [d.floats(1, 2, *d.ints(2, 1, 9)), d.floats(3, 2, *d.ints(2, 1, 3))], attributes)


def conv_transpose(d):
    (attributes, space), groups = _window(d, d.int(1, 3)), d.int(1, 2)
    inputs, outputs = groups * d.int(1, 3), d.int(1, 3)
    if "SAME" not in attributes["auto_pad"]:
        attributes["output_padding"] = d.maybe([d.int(0, stride - 1) for stride in attributes["strides"]])
    if attributes["auto_pad"] == "NOTSET" and d.pick(0, 0, 1):
        attributes["pads"] = None
        attributes["output_shape"] = [
            (n - 1) * s + 1 for n, s in zip(space, attributes["strides"], strict=True)
        ]
    x, kernel = d.floats(2, inputs, *space), d.floats(inputs, outputs, *attributes["kernel_shape"])
    bias = d.maybe(d.floats(groups * outputs))
    return Node("ConvTranspose", d.pick(11, 22), [x, kernel, bias], attributes | {"group": groups})


def _places(attributes, space):
    rank, get = len(space), attributes.get
    spans = [(k - 1) * step + 1 for k, step in zip(get("kernel_shape"), get("dilations"), strict=True)]
    return [
        (n + get("pads")[k] + get("pads")[rank + k] - spans[k]) // get("strides")[k] + 1
        for k, n in enumerate(space)
    ]


def _explicit_window(d, rank):
    names = ("kernel_shape", "strides", "dilations")
    attributes = {name: d.ints(rank, 1, 2) for name in names} | {"pads": d.ints(2 * rank, 0, 2)}
    return attributes, d.ints(rank, 3, 5)


def deform_conv(d):
    (attributes, space), groups, sets = _explicit_window(d, 2), d.int(1, 2), d.int(1, 2)
    places, taps = _places(attributes, space), math.prod(attributes["kernel_shape"])
    inputs = [d.floats(2, 4, *space), d.floats(6, 4 // groups, *attributes["kernel_shape"])]
    inputs += [
        d.floats(2, sets * taps * 2, *places),
        d.maybe(d.floats(6)),
        d.maybe(d.floats(2, sets * taps, *places)),
    ]
    return Node("DeformConv", 19, inputs, attributes | {"group": groups, "offset_group": sets})


def col2im(d):
    attributes, space = _explicit_window(d, d.int(2, 3))
    if len(space) > 2:
        attributes["dilations"] = [1] * len(space)
    places, sizes = _places(attributes, space), attributes.pop("kernel_shape")
    x = d.floats(2, 2 * math.prod(sizes), math.prod(places))
    return Node("Col2Im", 18, [x, Fixed(space), Fixed(sizes)], attributes)


def pool(d):
    op, opset = d.pick(
        ("MaxPool", 11), ("MaxPool", 22), ("AveragePool", 11), ("AveragePool", 19), ("LpPool", 18)
    )
    attributes, space = _window(d, d.int(1, 3), dilated=(op, opset) != ("AveragePool", 11))
    attributes["ceil_mode"] = d.int(0, 1)
    name, values = {
        "MaxPool": ("storage_order", (0, 1)),
        "AveragePool": ("count_include_pad", (0, 1)),
        "LpPool": ("p", (1, 2, 3)),
    }[op]
    x = np.round(2 * d.floats(2, 2, *space))  # So that there are ties.
    return Node(op, opset, [x], attributes | {name: d.pick(*values)}, d.int(1, 2) if op == "MaxPool" else 1)


def global_pool(d):
    op = d.pick("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    return Node(op, 11, [d.floats(*d.ints(d.int(3, 5), 1, 4))], {"p": d.int(1, 3)} if "Lp" in op else {})


def gemm(d):
    (m, n, k), (left, right) = d.ints(3, 1, 5), d.ints(2, 0, 1)
    bias = d.maybe(d.floats(*d.pick((), (n,), (m, 1), (1, n), (m, n))))
    attributes = {"transA": left, "transB": right, "alpha": d.maybe(0.5), "beta": d.pick(None, 0.0, -2.0)}
    return Node(
        "Gemm",
        d.pick(11, 13),
        [d.floats(*(m, k)[:: 1 - 2 * left]), d.floats(*(k, n)[:: 1 - 2 * right]), bias],
        attributes,
    )


def matmul(d):
    left, right = d.pick((3,), (2, 3), (4, 2, 3), (2, 1, 2, 3)), d.pick((3,), (3, 5), (1, 3, 5), (4, 3, 2))
    return Node("MatMul", 13, [d.floats(*left), d.floats(*right)], {})


def activation(d):
    names = {
        "Elu": ["alpha"], "Celu": ["alpha"], "Selu": ["alpha", "gamma"], "LeakyRelu": ["alpha"], "Mish": [],
        "HardSigmoid": ["alpha", "beta"], "ThresholdedRelu": ["alpha"], "Shrink": ["bias", "lambd"],
        "Softplus": [], "Softsign": [], "HardSwish": [], "Relu": [], "Gelu": [],
    }  # fmt: skip
    op = d.pick(*names)
    return Node(op, 20, [3 * d.floats(4, 9)], {name: d.maybe(float(d.positive())) for name in names[op]})


def softmax(d):
    x = np.round(3 * d.floats(*d.ints(d.int(2, 4), 1, 4)))
    axis = d.maybe(d.int(-x.ndim, x.ndim - 1))
    return Node(d.pick("Softmax", "LogSoftmax", "Hardmax"), d.pick(11, 13), [x], {"axis": axis})


def normalization(d):
    x = d.floats(2, 6, *d.ints(2, 2, 4))
    axis, epsilon = d.int(-4, 3), {"epsilon": d.maybe(0.1)}
    channels, trailing = [d.positive(6) for _ in range(4)], [d.floats(*x.shape[axis:]) for _ in range(2)]
    return d.pick(
        Node("BatchNormalization", d.pick(11, 15), [x, *channels], epsilon),
        Node("InstanceNormalization", 11, [x, *channels[:2]], epsilon),
        Node("GroupNormalization", 21, [x, *channels[:2]], epsilon | {"num_groups": d.pick(1, 2, 3, 6)}),
        Node(
            "LayerNormalization",
            17,
            [x, trailing[0], d.maybe(trailing[1])],
            epsilon | {"axis": axis},
            d.int(1, 3),
        ),
        Node("RMSNormalization", 23, [x, trailing[0]], epsilon | {"axis": axis}),
        Node("LpNormalization", 11, [x], {"axis": axis, "p": d.int(1, 2)}),
        Node("MeanVarianceNormalization", 13, [x], {"axes": d.pick(None, [2, 3], [0, 1, 2, 3])}),
        Node(
            "LRN",
            13,
            [x],
            {"size": d.pick(1, 3, 5), "alpha": 0.3, "beta": d.maybe(0.5), "bias": d.maybe(2.0)},
        ),
    )


def recurrent(d):
    op, gates, functions = d.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    direction, (steps, batch, features, size) = d.pick("forward", "reverse", "bidirectional"), d.ints(4, 1, 4)
    count = 1 + (direction == "bidirectional")
    attributes = {"hidden_size": size, "direction": direction, "clip": d.maybe(0.7)}
    if d.pick(0, 1):
        attributes["activations"] = [d.pick("Tanh", "Sigmoid", "Softsign") for _ in range(count * functions)]
        if op != "RNN":
            attributes["activations"][-1] = d.pick("HardSigmoid", "ScaledTanh", "Affine")
            attributes |= {"activation_alpha": [0.4], "activation_beta": [0.3]}
    inputs = [d.floats(steps, batch, features), d.floats(count, gates * size, features)]
    inputs += [d.floats(count, gates * size, size), d.maybe(d.floats(count, 2 * gates * size))]
    inputs += [d.maybe(np.array(d.ints(batch, 0, steps), np.int32)), d.maybe(d.floats(count, batch, size))]
    if op == "LSTM":
        inputs += [d.maybe(d.floats(count, batch, size)), d.maybe(d.floats(count, 3 * size))]
        attributes["input_forget"] = d.int(0, 1)
    if op == "GRU":
        attributes["linear_before_reset"] = d.int(0, 1)
    return Node(op, d.pick(11, 14), inputs, attributes, 2 + (op == "LSTM"))


def resize(d):
    x, mode = d.floats(2, 2, *d.ints(2, 2, 8)), d.pick("nearest", "linear", "cubic")
    where = d.pick(
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    )
    attributes = {"mode": mode, "coordinate_transformation_mode": where, "axes": [2, 3]}
    if mode == "nearest":
        attributes["nearest_mode"] = d.pick(None, "round_prefer_ceil", "floor", "ceil")
    else:
        attributes |= {
            "antialias": d.int(0, "symm" not in where),
            "exclude_outside": d.int(0, mode == "cubic"),
            "cubic_coeff_a": d.maybe(-0.5),
        }
    if where == "tf_crop_and_resize":
        roi = Fixed([0.125, -0.25, 0.75, 1.25], np.float32)
        return Node(
            "Resize", 19, [x, roi, None, Fixed(d.ints(2, 1, 9))], attributes | {"extrapolation_value": 7.0}
        )
    if d.pick(0, 1):
        return Node(
            "Resize",
            19,
            [x, None, Fixed([d.pick(0.5, 0.75, 1, 1.5, 2, 4) for _ in "hw"], np.float32)],
            attributes,
        )
    policy = d.pick(None, None, "not_smaller")
    return Node(
        "Resize",
        19,
        [x, None, None, Fixed(d.ints(2, 1, 12))],
        attributes | {"keep_aspect_ratio_policy": policy},
    )


def old_resize(d):
    x, mode = d.floats(1, 2, *d.ints(2, 2, 6)), d.pick("nearest", "linear")
    scales, empty = Fixed([1, 1, d.pick(1, 1.5, 2), d.pick(1.6, 2, 3)], np.float32), Fixed([], np.float32)
    return d.pick(
        Node("Upsample", 7, [x], {"mode": mode, "scales": scales.array.tolist()}),
        Node("Upsample", 9, [x, scales], {"mode": mode}),
        Node("Resize", 10, [x, scales], {"mode": mode}),
        Node("Resize", 11, [x, empty, scales], {"coordinate_transformation_mode": "tf_half_pixel_for_nn"}),
        Node("Resize", 11, [x, empty, empty, Fixed([1, 2, 7, 5])], {"mode": mode}),
    )


def grid_sample(d):
    mode = d.pick("nearest", "linear", "cubic")
    rank = 2 if mode == "cubic" else d.int(2, 3)
    attributes = {
        "mode": mode,
        "padding_mode": d.pick("zeros", "border", "reflection"),
        "align_corners": d.int(0, 1),
    }
    return Node(
        "GridSample",
        20,
        [d.floats(2, 3, *d.ints(rank, 2, 5)), 1.5 * d.floats(2, *d.ints(rank, 1, 4), rank)],
        attributes,
    )


def roi_align(d):
    starts = 3 + 3 * d.floats(3, 2)
    rois, opset = np.concatenate([starts, starts + 6 * d.positive(3, 2)], axis=1), d.pick(11, 16)
    attributes = {"mode": d.pick("avg", "max"), "output_height": d.int(1, 3), "output_width": d.int(1, 3)}
    attributes |= {"sampling_ratio": d.int(0, 2), "spatial_scale": d.maybe(0.5)}
    if opset == 16:
        attributes["coordinate_transformation_mode"] = d.maybe("output_half_pixel")
    return Node("RoiAlign", opset, [d.floats(2, 2, 7, 9), rois, np.array(d.ints(3, 0, 1))], attributes)


def loss(d):
    places = d.ints(d.int(0, 2), 1, 3)
    labels = d.rng.integers(0, 4, (5, *places))
    labels.flat[0] = 0  # Something always counts.
    attributes = {"reduction": d.pick(None, "none", "sum"), "ignore_index": d.maybe(2)}
    op = d.pick("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    return Node(op, 13, [d.floats(5, 4, *places), labels, *d.pick([], [d.positive(4)])], attributes)


def fourier(d):
    parts, length = d.int(1, 2), d.int(2, 9)
    if d.pick(0, 0, 1):
        inputs = [d.floats(2, 20, parts), Fixed(d.int(1, 5)), d.maybe(d.floats(length)), Fixed(length)]
        return Node("STFT", 17, inputs, {"onesided": d.int(0, parts == 1)})
    x, inverse, axis = d.floats(2, *d.ints(2, 2, 7), parts), d.int(0, 1), d.pick(1, 2, -2)
    attributes = {"inverse": inverse, "onesided": d.int(0, parts == 1 + inverse)}
    if inverse and attributes["onesided"]:
        x, length = d.floats(2, 4, 4, 2), d.pick(6, 7, 9)
    if d.pick(0, 1):
        return Node("DFT", 17, [x, d.maybe(Fixed(length))], attributes | {"axis": axis})
    return Node("DFT", 20, [x, d.maybe(Fixed(length)), d.maybe(Fixed(axis))], attributes)


def quantize(d):
    shape, axis, dtype = d.ints(3, 2, 7), d.int(-3, 2), d.pick(np.uint8, np.int8, np.int16, np.uint16)
    block, blocked = d.pick(0, 0, 2, 3), list(shape)
    blocked[axis] = -(-shape[axis] // max(block, 1))
    each = blocked if block else d.pick([], [shape[axis]])
    attributes, rest = (
        {"axis": axis, "block_size": block},
        [np.asarray(d.positive(*each) / 64), d.levels(dtype, *each)],
    )
    return d.pick(
        Node("QuantizeLinear", 21, [d.floats(*shape), *rest], attributes),
        Node("DequantizeLinear", 21, [d.levels(dtype, *shape), rest[0], d.maybe(rest[1])], attributes),
        Node("DynamicQuantizeLinear", 11, [d.floats(*shape) + d.pick(-5, 0, 5)], {}, 3),
    )


def integer_product(d):
    """With unsigned operands, whose products ONNX Runtime does not saturate."""

    def levels(*shape):
        return d.levels(np.uint8, *shape)

    def scaled(*shape):
        return [d.positive(*shape), levels(*shape)]

    (attributes, space), groups = _window(d, 2), d.int(1, 2)
    attributes["group"] = groups
    x, kernel = levels(2, 2 * groups, *space), levels(4, 2, *attributes["kernel_shape"])
    a, b = levels(*d.pick((3, 5), (2, 3, 5))), levels(*d.pick((5, 4), (2, 5, 4)))
    result = [np.asarray(300 * d.positive()), levels()]
    bias = d.maybe(d.rng.integers(-999, 999, 4, np.int32))
    return d.pick(
        Node(
            "MatMulInteger",
            10,
            [a, b, d.maybe(levels()), d.maybe(levels(*d.pick((), (4,) * (b.ndim == 2))))],
            {},
        ),
        Node("QLinearMatMul", 10, [a, *scaled(), b, *scaled(), *result], {}),
        Node("ConvInteger", 10, [x, kernel, d.maybe(levels()), d.maybe(levels())], attributes),
        Node(
            "QLinearConv",
            10,
            [x, *scaled(), kernel, d.positive(*d.pick((), (4,))), levels(), *result, bias],
            attributes,
        ),
    )


def attention(d):
    (tokens, own, width, shared), group = d.ints(4, 1, 3), d.int(1, 2)
    past, flat = d.pick(0, 2), d.pick(0, 1)
    q, k, v = (
        d.floats(2, shared * group, tokens, width),
        d.floats(2, shared, own, width),
        d.floats(2, shared, own, 4),
    )
    attributes = {
        "is_causal": d.int(0, tokens > 1 or not past),
        "scale": d.maybe(0.3),
        "softcap": d.maybe(1.5),
        "qk_matmul_output_mode": d.int(1, 3),
    }
    attributes |= {"left_window_size": d.maybe(1), "right_window_size": d.maybe(1)}
    if flat:
        q, k, v = (np.ascontiguousarray(x.swapaxes(1, 2)).reshape(2, x.shape[2], -1) for x in (q, k, v))
        attributes |= {"q_num_heads": shared * group, "kv_num_heads": shared}
    mask = d.floats(*d.pick((), (shared * group,), (2, 1)), tokens, d.int(1, own + past))
    cache = [d.floats(2, shared, past, size) for size in (width, 4)]
    rest = cache if past else [None, None, d.maybe(np.array(d.ints(2, 0, own)))]
    if "left_window_size" not in onnx.defs.get_schema("Attention").attributes:
        attributes = {name: value for name, value in attributes.items() if "window" not in name}
        return Node("Attention", 23, [q, k, v, None, *rest[:2]], attributes, 4)
    return Node("Attention", 25, [q, k, v, d.pick(None, mask, mask > -0.5), *rest], attributes, 4)


def classical(d):
    x, each = d.floats(3, 4), d.floats(d.pick(1, 4)).tolist()
    regression = {"coefficients": d.floats(8).tolist(), "targets": 2, "intercepts": d.maybe([1.0, 2.0])}
    op, inputs, attributes = d.pick(
        ("Scaler", [x], {"offset": each, "scale": each[::-1]}),
        ("Binarizer", [x], {"threshold": d.maybe(0.5)}),
        (
            "Imputer",
            [np.where(x > 0, x, np.nan)],
            {"replaced_value_float": np.nan, "imputed_value_floats": each},
        ),
        ("Normalizer", [x], {"norm": d.pick("MAX", "L1", "L2")}),
        ("LinearRegressor", [x], regression),
        ("ArrayFeatureExtractor", [d.pick(x, x[0]), np.array([3, 0])], {}),
    )
    return Node(op, 1, inputs, attributes, domain="ai.onnx.ml")
