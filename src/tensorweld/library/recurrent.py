"""Recurrent layers. The inputs of all steps are projected in one product, before the loop."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorweld.library import tensor as t
from tensorweld.library.linalg.loops import loop, read, write
from tensorweld.library.tensor import Tensor

# From one step's projected inputs, the states and the weights, to the new states. Loops are closed, so a
# cell must use no other tensor.
Cell: TypeAlias = Callable[[Tensor, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def recur(
    cell: Cell,
    projected: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    *,
    lengths: Tensor | None = None,
    backward: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """Runs over [steps, batch, gates]. Gives the first state after every step, and the final states.

    A state is [batch, hidden]. Past a sequence's i32 length, its states stand still and its output is zero.
    """
    steps, count = projected.shape[0], len(states)

    def step(index: Tensor, outputs: Tensor, *rest: Tensor) -> list[Tensor]:
        old, (inputs, *fixed) = rest[:count], rest[count:]
        new = cell(read(inputs, 0, index), old, fixed[: len(weights)])
        output = new[0]
        if lengths is not None:
            running = (index < fixed[-1]).broadcast(output.shape, (0,))
            output = t.where(running, output, 0)
            new = [t.where(running, *pair) for pair in zip(new, old, strict=True)]
        return [write(outputs, 0, index, output), *new]

    outputs = projected.wrap(projected.b.full(0, projected.dtype, (steps, *states[0].shape)))
    order = range(steps - 1, -1, -1) if backward else range(steps)
    fixed = [projected, *weights, *([] if lengths is None else [lengths])]
    outputs, *final = loop(order, step, [outputs, *states], fixed)
    return outputs, final
