"""What an op's rule works with. It takes an ImportContext and the op's inputs, and gives its outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from tensorweld.errors import UnsupportedError
from tensorweld.ir.ops import Failure, Fault
from tensorweld.tensorflow import private
from tensorweld.tensorflow.trace import Op, copy

Rule: TypeAlias = Callable[..., Any]
Rules: TypeAlias = Mapping[str, Rule]


class Check(NamedTuple):
    """`op` is the op that is checked, or the outermost loop or branch around it."""

    failure: Failure
    op: Op
    tensorflow_raises: bool


class Untranslatable(UnsupportedError):
    """`op` is the one at fault, if that is known. `needs_values` is whether a shape came from an input."""

    def __init__(self, reason: str, op: Op | None, needs_values: bool = False) -> None:
        super().__init__(reason)
        self.op = op
        self.needs_values = needs_values


class UnknownShape(Exception):
    """Has the rule tried again, once XLA has been asked for the shape of the op's first input."""


@dataclass(frozen=True, slots=True)
class ImportContext:
    op: Op
    outermost: Op
    add_check: Callable[[Any, Check], None]

    def attribute(self, name: str) -> Any:
        return self.op.operation.get_attr(name)

    def xla(self, *inputs: Any) -> Any:
        """The op as XLA translates it: its one output, or a list of them."""
        outputs = list(copy(self.op, inputs, self.op.type).outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def require(self, holds: Any, problem: str, fault: Fault = Fault.VALUE) -> None:
        """TensorFlow raises an error unless every element of `holds` is true."""
        self.add_check(holds, raising_check(self.op, self.outermost, problem, fault))

    def assume(self, holds: Any, problem: str) -> None:
        """Unless every element of `holds` is true, only TensorFlow's kernel gives TensorFlow's result."""
        fix = "call the model in tensorweld.tensorflow.function, which leaves such an op to TensorFlow"
        failure = Failure(Fault.VALUE, f"{_subject(self.op)} needs TensorFlow: {problem}", self.op.where, fix)
        self.add_check(holds, Check(failure, self.outermost, False))


def raising_check(op: Op, outermost: Op, problem: str, fault: Fault) -> Check:
    return Check(Failure(fault, f"{_subject(op)} failed: {problem}", op.where), outermost, True)


def _subject(op: Op) -> str:
    return f"the {op.type} op {op.name!r}"


def as_xla(ctx: ImportContext, *inputs: Any) -> Any:
    return ctx.xla(*inputs)


def if_moderate(ctx: ImportContext, *inputs: Any) -> Any:
    """For an op whose two forms part ways on NaN, infinity or a value whose square overflows."""
    for x in inputs:
        if x.dtype.is_floating or x.dtype.is_complex:
            ctx.assume(tf.abs(x) < x.dtype.real_dtype.max**0.5, "an input is huge or is not finite")
    return ctx.xla(*inputs)


def unless_nan(ctx: ImportContext, x: Any, *others: Any) -> Any:
    ctx.assume(~is_nan(x), "its input has a NaN")
    return ctx.xla(x, *others)


def each(names: str, rule: Rule) -> Rules:
    return dict.fromkeys(names.split(), rule)


def custom_call(
    target: str, x: Any, results: Sequence[tuple[Any, Sequence[int]]], options: str = ""
) -> list[Any]:
    """One that the StableHLO front end knows. `results` have the dtype and shape of each."""
    dtypes, shapes = zip(*results, strict=True)
    return list(private.xla_custom_call_v2([x], target, options, False, dtypes, shapes))


def shape_of(first_input: Any) -> list[int]:
    if not first_input.shape.is_fully_defined():
        raise UnknownShape
    return list(first_input.shape)


def rank_of(first_input: Any) -> int:
    return len(shape_of(first_input) if first_input.shape.rank is None else first_input.shape)


def is_nan(x: Any) -> Any:
    """Of any type."""
    return tf.not_equal(x, x)


def is_empty(x: Any) -> Any:
    return tf.equal(tf.size(x, tf.int64), 0)


def where(condition: Any, number: float, x: Any) -> Any:
    """`x`, but for the number where the condition holds."""
    return tf.where(condition, tf.constant(number, x.dtype), x)


def at_least_lowest(x: Any) -> Any:
    """TensorFlow seeks a maximum by starting at the lowest finite number, and taking whatever is greater."""
    if not x.dtype.is_floating:
        return x
    lowest = tf.constant(x.dtype.min, x.dtype)
    return tf.where(x > lowest, x, lowest)
