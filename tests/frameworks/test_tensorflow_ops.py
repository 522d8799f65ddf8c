"""Every op that is compiled gives what plain tf.function gives, or raises what it raises.

A case is a function and rows of arguments. The `good` rows must be compiled whole. The `odd` ones may be
handed back or raise.
"""

import functools
import itertools
from math import inf, nan

import numpy as np
import pytest

import tensorweld as tw
from tensorweld.tensorflow import function

tf = pytest.importorskip("tensorflow")
op_def_registry = pytest.importorskip("tensorflow.python.framework.op_def_registry")
pytestmark = pytest.mark.filterwarnings("ignore:TensorFlow runs")

WIDE = 2**32
CASES = {}
random = np.random.default_rng(0)
f32, i32, i64 = (functools.partial(np.array, dtype=dtype) for dtype in (np.float32, np.int32, np.int64))


def normal(*shape):
    return f32(random.normal(size=shape))


def spoilt(x, *values):
    """With the values here and there."""
    y = x.copy()
    y.flat[1 :: x.size // len(values) + 1] = values
    return y


def op(name, *inputs, **attributes):
    made = getattr(tf.raw_ops, name).__wrapped__(*inputs, **attributes)
    return [] if isinstance(made, tf.Operation) else made


def ops(names, **attributes):
    return lambda *inputs: [op(name, *inputs, **attributes) for name in names.split()]


def with_gradient(f, count=1):
    def both(*args):
        with tf.GradientTape() as tape:
            tape.watch(args[:count])
            results = tf.nest.flatten(f(*args))
            total = tf.add_n([tf.reduce_sum(x * x) for x in results])
        return results, [tf.convert_to_tensor(x) for x in tape.gradient(total, args[:count])]

    return both


def on_variables(f, count=1):
    """The first arguments become the contents of variables, and `f` is given their handles."""
    variables = [tf.Variable(X) for _ in range(count)]

    def run(*args):
        for variable, x in zip(variables, args, strict=False):
            variable.assign(x)
        return f(*(x.handle for x in variables), *args[count:]), [x.read_value() for x in variables]

    return run


def case(name, f, *good, odd=()):
    CASES[name] = f, good, odd


def picks(name, f, good, odd, dtype=i64):
    """A case that takes X and something that says where."""
    case(name, f, *((X, dtype(x)) for x in good), odd=[(X, dtype(x)) for x in odd])


X, IMAGE, VOLUME = normal(4, 5), normal(2, 4, 4, 4), normal(1, 4, 4, 4, 2)
EXTREME = spoilt(X, nan, inf, -inf)
EDGES = f32([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 6, 20, -20, 1e-10, 1e15, inf, -inf, nan])
WHOLE = i64([0, 1, -1, 7, -7, 63, 64, WIDE + 1, 2**53 + 1, -(2**53) - 1, 2**63 - 1])
PAIRS, WHOLE_PAIRS = ([x.ravel() for x in np.meshgrid(each, each)] for each in (EDGES, WHOLE))
COMPLEX = (X + 1j * X[::-1]).astype(np.complex64)
COMPARISONS = "Equal NotEqual Less LessEqual Greater GreaterEqual Maximum Minimum Add AddV2 Sub Mul"

case(
    "unary",
    ops("""Abs Acos Acosh Asin Asinh Atan Atanh BesselI0 BesselI0e BesselI1 BesselI1e Ceil Cos Cosh Digamma Elu
        Erf Erfc Erfinv Exp Expm1 Floor Inv IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p Ndtri Neg OnesLike
        Reciprocal Relu Relu6 Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Snapshot Softplus Softsign Sqrt Square
        Tan Tanh ZerosLike"""),
    [EDGES],
)
case(
    "binary",
    ops(f"""{COMPARISONS} ApproximateEqual Atan2 Div DivNoNan EluGrad FloorDiv FloorMod LeakyReluGrad Mod MulNoNan
        NextAfter Pow RealDiv ReciprocalGrad Relu6Grad ReluGrad SeluGrad SigmoidGrad SoftplusGrad SoftsignGrad
        SqrtGrad SquaredDifference TanhGrad Xdivy Xlog1py Xlogy"""),
    PAIRS,
)
case("rsqrt gradient", ops("RsqrtGrad"), [f32([2, inf, nan]), f32([3, 0, 0])])
case("wide integers", ops(f"{COMPARISONS} BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"), WHOLE_PAIRS)
case("bits", ops("Invert PopulationCount Sign Abs"), [WHOLE])
for name in "Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod":
    case(f"integer {name}", ops(name), [WHOLE, np.full_like(WHOLE, -3)], odd=[[WHOLE, WHOLE]])
case("integer power", tf.pow, [WHOLE, WHOLE % 5], [WHOLE[:0], i64(-1)], odd=[[WHOLE, WHOLE]])
case("incomplete gamma", ops("Igamma Igammac"), [f32([2, 0, -1, 3, nan]), f32([1, 0, 2, -1, 0])])
case(
    "special",
    ops("IgammaGradA Polygamma Zeta"),
    [f32([2, 3]), f32([1, 2])],
    odd=[[f32([0, 1]), f32([0, -1])]],
)
case("beta", ops("Betainc"), [f32(2), f32(3), f32(0.5)], odd=[[f32(0), f32(3), f32(0.5)]])
case("complex", lambda z: [ops("Angle ComplexAbs Conj Real Imag")(z), op("Complex", X, X)], [COMPLEX])
case("complex gradients", ops("ReciprocalGrad RsqrtGrad SqrtGrad RealDiv"), [COMPLEX, COMPLEX[::-1]])
case("branch cut", ops("Asin"), [COMPLEX], odd=[[np.complex64(complex(2, -0.0))]])
case("logic", lambda x: [ops("LogicalAnd LogicalOr")(x > 0, x < 1), ~(x > 0), ops("All Any")(x > 0, 0)], [X])
case(
    "select", lambda x: [ops("Select SelectV2")(x > 0, x, -x), op("AddN", [x, x]), op("ToBool", x)], [EXTREME]
)
case("clip", ops("ClipByValue"), [EXTREME, f32(1), f32(-1)], odd=[[X, f32(nan), f32(1)]])
case(
    "cast",
    lambda x: [tf.cast(x, each) for each in ("int32", "int64", "bool", "half")],
    [EDGES * 1e5],
    [COMPLEX.imag * 1j],
)
case(
    "narrow cast",
    lambda x: tf.cast(x, tf.uint8),
    [f32([-0.5, 255.5])],
    odd=[[f32([-1, 300])], [np.tile(f32(300), 64)]],
)
case("unsigned cast", lambda x: tf.cast(x, tf.uint32), [f32([-2, 3e9])], odd=[[f32([5e9, nan])]])

REDUCTIONS = "Sum Prod Max Min Mean"
case(
    "reductions",
    lambda x: ops(f"{REDUCTIONS} EuclideanNorm ArgMax ArgMin Cumsum Cumprod")(x, 1),
    [EXTREME],
    [X.round()],
    [np.full_like(X, nan)],
)
case("integer reductions", lambda x: ops(REDUCTIONS)(x, 0), [WHOLE], [WHOLE[:0]])
case(
    "norms",
    lambda x: [op("L2Loss", x), op("EuclideanNorm", x, i32([])), op("Cross", x[0, :3], x[1, :3])],
    [X],
)
case("log sum", lambda x: op("CumulativeLogsumexp", x, 1), [X], odd=[[EXTREME]])
case(
    "top",
    lambda x: [tf.math.top_k(x, 3), tf.argsort(x)],
    [f32([-0.0, 0, 1, -0.0, 1, -inf] * 7)],
    [WHOLE],
    odd=[[EXTREME]],
)
case(
    "in top",
    lambda x, at: op("InTopKV2", x, at, i64(2)),
    [EXTREME, i64([0, 1, 2, 3])],
    [X, i64([5, -1, WIDE, 2])],
)
case("search", ops("LowerBound UpperBound"), [np.sort(X), EXTREME], odd=[[X, X]])
case("buckets", ops("Bucketize", boundaries=[-1, 0, 0.5]), [EDGES])
case(
    "ranges",
    lambda a, b: [op("Range", a, b, 0.1), op("LinSpace", a, b, 3)],
    [f32(1), f32(1.3)],
    odd=[[f32(2), f32(1)]],
)

picks("gather", lambda x, at: tf.gather(x, at, axis=-1), [[0, 4], []], [[5, 0], [-1, 0], [WIDE, 0]])
picks("old gather", ops("Gather"), [[3]], [[4]])
picks("gather vectors", tf.gather_nd, [[[3, 4]], [[3]]], [[[4, 0]], [[0, -1]]])
picks("ignored vectors", ops("GatherNd", bad_indices_policy="IGNORE"), [[[3]]], [[[4]]])
picks(
    "subscripts",
    with_gradient(lambda x, i: [x[i], x[1:3, i], x[i, ::-2], x[None, i, 1:], x[..., None, i]]),
    [3, -4],
    [4, -5, WIDE],
)
picks("window", lambda x, i: tf.reduce_sum(x[i : i + 2]), [1, 3, -1], [], i32)
picks("slice", with_gradient(lambda x, at: tf.slice(x, at, [2, 2])), [[2, 3]], [[3, 0], [-1, 0]], i32)
ROWS = [[[0], [3], [0], [1]]], [[[0], [4], [0], [1]], [[0], [-1], [0], [1]]]
for name in "Add", "Sub", "Max", "Min", "Update":
    picks(f"scatter {name}", lambda x, at, name=name: op(f"TensorScatter{name}", x, at, EXTREME), *ROWS)
picks("scatter into zeros", lambda x, at: tf.scatter_nd(at, x, i64([4, 5])), *ROWS)
picks(
    "scatter vectors",
    on_variables(
        lambda v, at: ops("ResourceScatterNdUpdate ResourceScatterNdAdd ResourceScatterNdSub")(v, at, X)
    ),
    *ROWS,
)
for name in "Add", "Sub", "Mul", "Div", "Max", "Min", "Update":
    picks(
        f"update {name}",
        on_variables(lambda v, at, name=name: op(f"ResourceScatter{name}", v, at, EXTREME[:2])),
        [[3, 0]],
        [[4, 0]],
    )
picks("lookup", on_variables(ops("ResourceGather", dtype=tf.float32)), [[3, 0]], [[4, 0]])
case(
    "segments",
    lambda x, at: ops("UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin")(
        x, at, 3
    ),
    [EXTREME, i64([0, 2, -1, 0])],
    odd=[[X, i64([0, 3, 1, 0])]],
)
picks(
    "sparse",
    lambda x, at: op("SparseToDense", at, i64([3]), x[0, :2], 7.0),
    [[0, 2]],
    [[2, 0], [1, 1], [0, 3]],
)
picks(
    "counts",
    lambda x, at: ops("Bincount DenseBincount")(at, 3, x[:, 0]),
    [[0, 2, 9, 2]],
    [[0, -1, 2, 2]],
    i32,
)
picks("permutation", lambda x, at: op("InvertPermutation", at), [[2, 0, 1]], [[0, 0, 1], [0, 3, 1]])
picks("reverse sequence", lambda x, at: tf.reverse_sequence(x, at, 1, 0), [[0, 5, 2, 3]], [[0, 6, 2, 3]])
picks("roll", lambda x, by: tf.roll(x, by, 1), [-7], [WIDE + 1])
picks("unravel", lambda x, at: tf.unravel_index(at, i64([3, 4])), [[5, 11]], [[5, 12]])
picks("band", lambda x, k: tf.linalg.band_part(x, k, k), [1, -1], [5])
picks(
    "axis names",
    lambda x, at: ops("DataFormatDimMap DataFormatVecPermute")(at),
    [[0, 1, -1, 3]],
    [[0, 9, -5, 3]],
    i32,
)
picks("mirror", with_gradient(lambda x, n: tf.pad(x, [[n, 1], [0, 2]], "REFLECT")), [3], [4, -1], i32)
picks(
    "sizes",
    lambda x, n: [tf.tile(x, [n, 1]), tf.fill([n], x[0, 0]), op("Empty", [n], dtype=x.dtype, init=True)],
    [2, 0],
    [-1],
    i32,
)
case("one hot", lambda at: tf.one_hot(at, 300), [np.uint8([0, 44, 255])], [i64([-1, 300, WIDE])])
case(
    "movement",
    lambda x: [
        [
            tf.broadcast_to(x, [2, 4, 5]),
            tf.transpose(x),
            op("ConjugateTranspose", x, [1, 0]),
            tf.reshape(x, [-1]),
        ],
        [
            tf.concat([x, x], 1),
            op("Concat", 0, [x, x]),
            tf.stack([x, x]),
            tf.unstack(x),
            tf.split(x, 2),
            tf.split(x, [1, 3]),
        ],
        [
            tf.pad(x, [[1, 0], [0, 2]]),
            tf.pad(x, [[1, 0], [0, 2]], constant_values=1),
            tf.squeeze(tf.expand_dims(x, 0)),
        ],
        [
            tf.reverse(x, [0]),
            op("Reverse", x, [False, True]),
            tf.bitcast(x, tf.uint8),
            tf.ensure_shape(x, [4, 5]),
        ],
        [ops("Shape Size Rank")(x), op("ShapeN", [x, x]), op("PlaceholderWithDefault", x, shape=None)],
        [ops("BroadcastArgs BroadcastGradientArgs")([1, 3], [2, 1]), op("ConcatOffset", 1, [[2, 3], [2, 4]])],
        ops("DynamicStitch ParallelDynamicStitch")([[2, 0, 5, 1]], [x]),
        op("TensorStridedSliceUpdate", x, [1], [3], [1], x[:2]),
        [ops("Diag MatrixDiag MatrixDiagPart")(x), op("DiagPart", x[:, :4]), op("MatrixSetDiag", x, x[:, 0])],
        [
            ops("MatrixDiagV2 MatrixDiagV3")(x, 1, -1, -1, 2.0),
            ops("MatrixDiagPartV2 MatrixDiagPartV3")(x, [-1, 1], 2.0),
        ],
        ops("MatrixSetDiagV2 MatrixSetDiagV3")(x, x[:, 0], 1),
    ],
    [EXTREME],
)
case(
    "blocks",
    lambda x: [
        ops("DepthToSpace SpaceToDepth", block_size=2)(x),
        ops("BatchToSpace SpaceToBatch", block_size=2)(tf.concat([x, x], 0), [[1, 1], [0, 2]]),
        ops("BatchToSpaceND SpaceToBatchND")(x, [2], [[1, 1]]),
    ],
    [IMAGE],
)
case(
    "variables",
    on_variables(
        lambda v, x: [
            ops("AssignAddVariableOp AssignSubVariableOp AssignAddVariableOp")(v, x),
            op("ResourceStridedSliceAssign", v, [1], [3], [1], x[:2]),
            ops("VariableShape VarIsInitializedOp")(v),
        ]
    ),
    [X, EXTREME],
)


OPTIMISERS = """AdaMax Adadelta Adagrad AdagradDA AdagradV2 Adam AddSign CenteredRMSProp Ftrl FtrlV2 GradientDescent
    KerasMomentum Momentum PowerSign ProximalAdagrad ProximalGradientDescent RMSProp"""


def optimise(*args):
    """Each of TensorFlow's own optimisers takes a step."""
    *handles, gradient, rate = args
    for name in OPTIMISERS.split():
        given = {"grad": gradient, "delta": gradient, "global_step": i64(3), "lr_power": -0.5}
        inputs = op_def_registry.get(f"ResourceApply{name}").input_arg
        is_state = [x.type == tf.resource.as_datatype_enum for x in inputs]
        for at, slot in enumerate(handles[1:]):
            op("AssignVariableOp", slot, abs(X) / (1 + 9 * (at == 0)) + 0.1)
        op(
            f"ResourceApply{name}",
            *(handles[at] if is_state[at] else given.get(x.name, rate) for at, x in enumerate(inputs)),
        )
        yield op("ReadVariableOp", handles[0], dtype=tf.float32)


case("optimisers", on_variables(lambda *args: list(optimise(*args)), 4), [X, X, X, X, X[::-1], f32(0.3)])


def counted(x, n, size=4, grows=False):
    kept = tf.TensorArray(x.dtype, size, dynamic_size=grows)
    for i in tf.range(3):
        kept = kept.write(i + n, x[i] * x[i + 1] if i > 0 else x[0])
    return kept.stack()


def chase(x, i):
    """It would never end if a bad index were clamped."""
    while i != 0:
        i = tf.gather([0, 0, 3, 7], i)
    return x * tf.cast(i, x.dtype)


def checked_in_condition(x, i):
    while tf.gather([1, 1, 0, 1], i) > 0:
        i += 1
    return x[0, 0] * tf.cast(i, x.dtype)


def unused_in_loop(x, n):
    return tf.while_loop(lambda i, a, b: i < 3, lambda i, a, b: (i + 1, a * 2, x[n]), (0, x[0], x[0]))[1]


def of_unknown_shape(x, n):
    kept = tf.TensorArray(x.dtype, 2, infer_shape=False).write(0, x[:, :4]).write(1, x[:, 1:])
    return tf.linalg.inv(kept.read(n)), kept.read(n)[n, 1:]


def array(x, size=4, **options):
    return tf.TensorArray(x.dtype, size, **options)


under_xla = tf.function(
    lambda x, n: tf.gather(x, n) + tf.random.stateless_uniform([5], [1, 2]), jit_compile=True
)

picks("loop", with_gradient(counted), [0, 1], [2, -1], i32)
picks("growing", lambda x, n: counted(x, n, 3, True), [0], [2], i32)
picks("growing from nothing", lambda x, n: counted(x, n, 0, True), [], [0], i32)
picks("chase", chase, [1], [2], i32)
picks("condition", checked_in_condition, [0, 2], [3, 4], i32)
picks("unused", unused_in_loop, [9], [], i32)
picks(
    "branches",
    with_gradient(lambda x, n: tf.switch_case(n, [lambda: x[n] ** 2, lambda: x[n + 3], lambda: x[0]])),
    [0, 9],
    [1],
    i32,
)
picks("unknown shape", of_unknown_shape, [1], [2], i32)
picks("inner jit", lambda x, n: under_xla(x, n * 9) + x[n], [1], [4], i32)
picks("read", lambda x, n: [array(x).unstack(x).read(n), array(x).unstack(x).gather([n])], [3], [4, -1], i32)
picks("split", lambda x, n: array(x, 2).split(x, [2, 2]).concat(), [0], [], i32)
picks(
    "uneven",
    lambda x, n: array(x, 2, infer_shape=False).write(0, x[0]).write(1, x[1, :2]).read(n),
    [],
    [1],
    i32,
)
picks(
    "sizes of a list",
    lambda x, n: [
        op("TensorListLength", array(x).write(n, x).flow),
        op("TensorListElementShape", array(x, element_shape=[4, 5]).write(n, x).flow, tf.int32),
    ],
    [0],
    [],
    i32,
)
picks("too few", lambda x, n: array(x, 6).unstack(x).stack(), [], [0], i32)
picks(
    "push",
    lambda x, n: op("TensorListLength", op("TensorListPushBack", array(x).unstack(x).flow, x[n])),
    [],
    [0],
    i32,
)

case("softmax", ops("Softmax LogSoftmax"), [spoilt(X, -inf, 1e30)], [X[:0]])
case("labels", ops("SoftmaxCrossEntropyWithLogits"), [spoilt(X, -inf), np.eye(4, 5, dtype=np.float32)])
picks(
    "sparse labels", ops("SparseSoftmaxCrossEntropyWithLogits"), [[0, 4, 2, 2]], [[0, 5, 2, 2], [0, -1, 2, 2]]
)
case(
    "convolutions",
    with_gradient(
        lambda x, k, bias: [
            tf.nn.bias_add(tf.nn.conv2d(x, k, 2, "SAME"), bias),
            tf.nn.depthwise_conv2d(x, k, [1] * 4, "SAME", dilations=[2, 2]),
            tf.nn.conv3d(x[None], k[None], [1] * 5, "VALID"),
            tf.nn.avg_pool2d(x, 3, 2, "SAME"),
            tf.nn.avg_pool3d(x[None], 2, 2, "VALID"),
        ],
        3,
    ),
    [IMAGE, normal(2, 2, 4, 2), normal(2)],
)
case(
    "other forms",
    lambda x, k: [op("Conv", x, k, strides=[1] * 4, padding="SAME"), op("BiasAddV1", x, k[0, 0, :, 0])],
    [IMAGE, normal(2, 2, 4, 2)],
)
WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "SAME"}


def pools(x):
    return (
        op("MaxPool", x, **WINDOW),
        op("MaxPoolV2", x, [1, 2, 2, 1], [1, 2, 2, 1], padding="SAME"),
        tf.nn.max_pool3d(x[None], 2, 2, "SAME"),
    )


case("pools", pools, [spoilt(IMAGE, nan, inf, -inf)], [np.full_like(IMAGE, -inf)])
case("pool gradients", with_gradient(with_gradient(pools)), [IMAGE], [IMAGE.round()])
for name, training in itertools.product(
    ["FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"], [True, False]
):
    case(
        f"{name} {training}",
        with_gradient(
            lambda x, a, name=name, training=training: op(name, x, a, a, a, a, is_training=training)[0], 2
        ),
        [IMAGE, abs(X[:, 0])],
    )
case("response", with_gradient(tf.nn.local_response_normalization), [IMAGE], odd=[[spoilt(IMAGE, nan)]])
case(
    "patches",
    lambda x: op(
        "ExtractImagePatches", x, ksizes=[1, 2, 2, 1], strides=[1] * 4, rates=[1] * 4, padding="SAME"
    ),
    [IMAGE],
    odd=[[spoilt(IMAGE, nan)]],
)
case("resize", with_gradient(lambda x: tf.image.resize(x, [7, 3])), [IMAGE], odd=[[spoilt(IMAGE, nan)]])
case("same size", lambda x: tf.image.resize(x, [4, 4]), [spoilt(IMAGE, inf)])
case("nearest", lambda x: tf.image.resize(x, [7, 3], "nearest"), [IMAGE], odd=[[WHOLE.reshape(1, -1, 1, 1)]])
case(
    "colours",
    lambda x: [ops("RGBToHSV HSVToRGB")(x), ops("AdjustHue AdjustSaturation AdjustContrastv2")(x, 0.3)],
    [abs(IMAGE[..., :3]) / 4],
    odd=[[IMAGE[..., :3] / 4]],
)
case(
    "fake quantization",
    with_gradient(
        lambda x, low, high: [
            op("FakeQuantWithMinMaxArgs", x, min=-1, max=1),
            op("FakeQuantWithMinMaxVars", x, low, high),
            op("FakeQuantWithMinMaxVarsPerChannel", x, low + tf.zeros(5), high + tf.zeros(5)),
        ],
        3,
    ),
    [X, f32(-1), f32(1)],
    [X, f32(0), f32(0)],
)
case(
    "quantize and dequantize",
    lambda *args: [
        ops("QuantizeAndDequantizeV2 QuantizeAndDequantizeV4", range_given=True)(*args),
        op("QuantizeAndDequantizeV3", *args, 8),
    ],
    [X, f32(-1), f32(0.7)],
    odd=[[X, f32(1), f32(-1)]],
)

SQUARE = normal(2, 4, 4)
SINGULAR = np.stack([SQUARE[0], np.ones((4, 4), np.float32)])
case(
    "products",
    lambda a: [
        op("MatMul", a[0], a[1]),
        ops("BatchMatMul BatchMatMulV2")(a, a),
        op("BatchMatMulV3", a, a, Tout=a.dtype),
        op("Einsum", [a, a], equation="bij,bjk->ki"),
    ],
    [spoilt(SQUARE, nan, inf)],
)
case(
    "sparse product",
    lambda a: op("SparseMatMul", a[0] * 0, a[1], a_is_sparse=True),
    [SQUARE],
    odd=[[spoilt(SQUARE, 0, inf)]],
)
case(
    "solve",
    with_gradient(lambda a: [tf.linalg.solve(a, a[..., :2] + 1), tf.linalg.inv(a, True)]),
    [SQUARE],
    odd=[[SINGULAR]],
)
case(
    "scaled inverse",
    lambda a: tf.linalg.inv(a) * 1e-25,
    [SQUARE * 1e-25],
    [f32([[1, 0], [0, 1e-20]])],
    [COMPLEX[:, :4]],
)
case("determinants", ops("MatrixDeterminant LogMatrixDeterminant"), [SQUARE], [SINGULAR])
case(
    "factors",
    lambda a: [
        tf.linalg.qr(a),
        tf.linalg.cholesky(tf.matmul(a, a, False, True)),
        tf.linalg.triangular_solve(a, a),
    ],
    [SQUARE],
)
case(
    "singular values",
    lambda a: tf.math.log(tf.linalg.svd(a, compute_uv=False)),
    [SQUARE * 1e-7],
    [SQUARE * 3e19],
    [COMPLEX],
)
case("eigenvalues", tf.linalg.eigvalsh, [SQUARE], [COMPLEX[:, :4]], odd=[[np.full_like(SQUARE, nan)]])
case("vectors", lambda a: [tf.linalg.svd(a), tf.linalg.eigh(a)], odd=[[SQUARE]])
case(
    "tridiagonal",
    lambda a: [
        tf.linalg.tridiagonal_solve(a[:, :3], a, partial_pivoting=False),
        tf.linalg.tridiagonal_matmul(a[:, :3], a),
    ],
    [SQUARE],
)
case(
    "transforms",
    lambda x: [
        ops("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D")(tf.complex(x, x * x)),
        [
            op(f"IRFFT{name}", op(f"RFFT{name}", x, size) * 2, size)
            for name, size in (("", [4]), ("2D", [4, 4]), ("3D", [2, 4, 4]))
        ],
    ],
    [SQUARE],
)


def draws(seed):
    key, counter, algorithm = op("StatelessRandomGetKeyCounterAlg", seed)
    floats = tf.float32, tf.float64, tf.half
    return [
        [tf.random.stateless_uniform([3, 3], seed, dtype=x) for x in (*floats, tf.bfloat16)],
        [tf.random.stateless_normal([3, 3], seed, dtype=x) for x in floats[:2]],
        ops("StatelessRandomUniform StatelessRandomNormal StatelessRandomUniformFullInt")([5], seed),
        op("StatelessRandomUniformFullIntV2", [5], key, counter, algorithm),
        op("StatelessRandomGetAlg"),
    ]


case("draws", draws, [i32([-1, 7])], [i64([WIDE + 3, -(2**62)])])
case(
    "integer draws",
    lambda n: [
        tf.random.stateless_uniform([5], [1, 2], i64(3), n, tf.int64),
        op("StatelessRandomUniformInt", [5], [1, 2], i64(3), n),
    ],
    [i64(WIDE * 5)],
    odd=[[i64(3)]],
)
case("unvetted draws", lambda seed: tf.random.stateless_truncated_normal([50], seed), odd=[[i32([1, 2])]])
STATE = tf.Variable(i64([0, 0, 0]))


def skip(state):
    STATE.assign(state)
    return (
        op("RngReadAndSkip", STATE.handle, 1, np.uint64(3)),
        op("RngSkip", STATE.handle, i64(1), i64(5)),
        STATE + 0,
    )


case("generator", skip, [i64([-300, 1, 2])])


def outcome(f, row):
    try:
        return [x.numpy() for x in tf.nest.flatten(f(*map(tf.constant, row)))]
    except tf.errors.OpError as error:
        return error


def assert_same_outcome(got, wanted):
    if isinstance(wanted, Exception):
        assert isinstance(got, type(wanted))
        return
    assert not isinstance(got, Exception)
    for at, (a, b) in enumerate(zip(got, wanted, strict=True)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"result {at}"
        if a.dtype.name in ("float32", "float64", "complex64", "complex128"):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, err_msg=f"result {at}")
        else:
            np.testing.assert_array_equal(a, b, err_msg=f"result {at}")


@functools.cache
def plain(name):
    return tf.function(CASES[name][0])


@pytest.mark.parametrize("name", CASES)
def test_as_in_plain_tensorflow(name):
    f, good, odd = CASES[name]
    ours = function(f, backend="reference")
    for row in good:
        assert_same_outcome(got := outcome(ours, row), outcome(plain(name), row))
        assert not isinstance(got, Exception)
        assert [cluster.compiled for cluster in ours.clusters] == [True], ours.report()
    for row in odd:
        assert_same_outcome(got := outcome(ours, row), outcome(plain(name), row))
        if not all(cluster.compiled for cluster in ours.clusters):
            ours = function(f, backend="reference")
        elif isinstance(got, tf.errors.InvalidArgumentError):
            assert isinstance(got, tw.TensorweldError)


def test_every_op_that_is_compiled_has_a_case():
    from tensorweld.tensorflow.rules import RULES

    covered = set()
    for name, (_, good, _) in CASES.items():
        for row in good[:1]:
            graph = plain(name).get_concrete_function(*map(tf.constant, row)).graph.as_graph_def()
            covered |= {
                node.op
                for nodes in (graph.node, *(f.node_def for f in graph.library.function))
                for node in nodes
            }
    # Only a gradient that is traced for XLA has a FakeParam, as that of "branches" does.
    assert RULES.keys() - covered == {"FakeParam"}
