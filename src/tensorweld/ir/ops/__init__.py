"""The closed set of primitives. Each op is a frozen dataclass of its attributes, with its shape rule."""

from tensorweld.ir.ops.collective import (
    AllGather,
    AllReduce,
    AllToAll,
    Collective,
    CollectiveBroadcast,
    CollectivePermute,
    RankId,
    ReduceScatter,
)
from tensorweld.ir.ops.constant import Constant
from tensorweld.ir.ops.control import Call, Case, For, Loop, Seed, While
from tensorweld.ir.ops.effects import Assert, Check, CustomCall, Effect, Failure, Fault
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
from tensorweld.ir.ops.lowered import (
    Bitonic,
    Cumulative,
    GpuMatmul,
    LowestK,
    Matmul,
    Partition,
    Pin,
    Placement,
    SortedScatter,
    SparseMatmul,
    Ties,
    Windows,
)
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
