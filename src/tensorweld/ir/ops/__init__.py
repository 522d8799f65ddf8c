"""The closed set of primitives. Each op is a frozen dataclass of its attributes, with its shape rule."""

from tensorweld.ir.ops.collective import *
from tensorweld.ir.ops.constant import *
from tensorweld.ir.ops.control import *
from tensorweld.ir.ops.effects import *
from tensorweld.ir.ops.elementwise import *
from tensorweld.ir.ops.fourier import *
from tensorweld.ir.ops.indexing import *
from tensorweld.ir.ops.lowered import *
from tensorweld.ir.ops.movement import *
from tensorweld.ir.ops.reduction import *
