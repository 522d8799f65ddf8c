"""The closed set of primitives. Each op is a frozen dataclass of its attributes, with its shape rule."""

from tensorweld.ir.ops.constant import Constant
from tensorweld.ir.ops.control import Call, Case, Check, Failure, Fault, While
from tensorweld.ir.ops.elementwise import (
    MONOIDS,
    Apply,
    Bitcast,
    Compare,
    Convert,
    Direction,
    Elementwise,
    Fn,
    Select,
)
from tensorweld.ir.ops.indexing import DynamicSlice, DynamicUpdateSlice, Gather, IndexAxes, Scatter
from tensorweld.ir.ops.lowered import Cumulative, Least, Matmul, Partition, Pin, Placement, Ties, Windows
from tensorweld.ir.ops.movement import (
    Broadcast,
    Concatenate,
    Iota,
    Pad,
    Reshape,
    Reverse,
    Slice,
    Transpose,
    View,
)
from tensorweld.ir.ops.reduction import Convolution, Dot, Reduce, ReduceWindow, Sliding, Sort, TopK
from tensorweld.ir.ops.sparse import SparseMatmul

__all__ = [
    "MONOIDS",
    "Apply",
    "Bitcast",
    "Broadcast",
    "Call",
    "Case",
    "Check",
    "Compare",
    "Concatenate",
    "Constant",
    "Convert",
    "Convolution",
    "Cumulative",
    "Direction",
    "Dot",
    "DynamicSlice",
    "DynamicUpdateSlice",
    "Elementwise",
    "Failure",
    "Fault",
    "Fn",
    "Gather",
    "IndexAxes",
    "Iota",
    "Least",
    "Matmul",
    "Pad",
    "Partition",
    "Pin",
    "Placement",
    "Reduce",
    "ReduceWindow",
    "Reshape",
    "Reverse",
    "Scatter",
    "Select",
    "Slice",
    "Sliding",
    "Sort",
    "SparseMatmul",
    "Ties",
    "TopK",
    "Transpose",
    "View",
    "While",
    "Windows",
]
