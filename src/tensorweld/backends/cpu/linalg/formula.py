"""Lets a procedure use the library's elementwise formulas, so that they are written only once."""

from tensorweld.codegen.elements import compute
from tensorweld.codegen.expr import Expr, constant
from tensorweld.codegen.procedures import Code, Number
from tensorweld.ir import ops
from tensorweld.ir.builder import Builder
from tensorweld.ir.types import TensorType
from tensorweld.library.tensor import Tensor, imag, make_complex, real
from tensorweld.passes.complex import split_complex
from tensorweld.passes.dead_code import used_nodes


class Formula:
    """Stands a scalar tensor in for each expression, of any lanes, and translates what is made of them."""

    def __init__(self, p: Code) -> None:
        self._target, self._b = p.target, Builder()
        self._arguments: list[Expr] = []

    def given(self, x: Expr | Number) -> Tensor:
        parts = x.parts if isinstance(x, Number) else (x,)
        self._arguments += parts
        tensors = [Tensor(self._b, self._b.parameter(TensorType(part.dtype))) for part in parts]
        return make_complex(*tensors) if len(tensors) > 1 else tensors[0]

    def numbers(self, *results: Tensor) -> list[Number]:
        groups = [(real(x), imag(x)) if x.dtype.is_complex else (x,) for x in results]
        graph = split_complex(self._b.finish([part.value for parts in groups for part in parts]))
        known = dict(zip(graph.parameters, self._arguments, strict=True))
        for node in used_nodes(graph.nodes, graph.results):
            op, operands, (result,) = node.op, node.operands, node.results
            if isinstance(op, ops.Constant):
                known[result] = constant(op.array.item(), result.dtype)
            else:
                assert isinstance(op, ops.Elementwise)
                dtypes = [x.dtype for x in operands]
                known[result] = compute(op, [known[x] for x in operands], dtypes, self._target)
        found = (known[x] for x in graph.results)
        return [Number(tuple(next(found) for _ in parts)) for parts in groups]

    def real(self, result: Tensor) -> Expr:
        return self.numbers(result)[0].real
