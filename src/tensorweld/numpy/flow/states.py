"""The state of a frame between blocks, and the tracing of some blocks into a scope of their own."""

import gc
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorweld.errors import Location
from tensorweld.library.tensor import Tensor
from tensorweld.numpy.flow.blocks import RESULT, Block
from tensorweld.numpy.flow.forms import DEAD, Describer, Fixed, Form, conflict_in
from tensorweld.numpy.flow.heap import Heap, Part
from tensorweld.numpy.flow.iteration import Steps
from tensorweld.numpy.flow.structure import Blocks, Structure, stack_variable
from tensorweld.numpy.trace import Scope

Variables: TypeAlias = dict[str, Any]
Slot: TypeAlias = str | Part


@dataclass(frozen=True, slots=True)
class State:
    """`exits` has each block that may be the next, and when it is. None is always."""

    variables: Variables
    exits: dict[Block, Tensor | None]

    @staticmethod
    def at(block: Block, variables: Variables) -> "State":
        return State(variables, {block: None})


class Site:
    """A loop or a branch in one call of a function, with the values that all the slots have before it."""

    def __init__(
        self, structure: Structure, start: State, blocks: Blocks, closure: Any, where: Location
    ) -> None:
        self.structure, self.variables, self.where = structure, start.variables, where
        read = {name for block in blocks for name, is_store in structure.accesses[block] if not is_store}
        live = {name for block in blocks for name in structure.live[block]}
        first = next(iter(start.exits))
        stack = [start.variables[stack_variable(depth)] for depth in range(len(first.stack))]
        roots = [closure, *(start.variables[name] for name in sorted(read & live))]
        roots += [x for x in stack if not isinstance(x, Iterator)]
        if first in structure.latches and structure.latches[first].header.is_for:
            roots += _to_come(stack[-1])
        self.heap = Heap(roots)

    def first(self, slot: Slot) -> Any:
        return self.variables[slot] if isinstance(slot, str) else self.heap.first(slot)

    def assigned(self, values: Mapping[Slot, Any]) -> Variables:
        """Puts these in the heap, and gives the variables."""
        variables = dict(self.variables)
        for slot, x in values.items():
            variables.__setitem__(slot, x) if isinstance(slot, str) else self.heap.put(slot, x)
        return variables

    def is_lazy(self, slot: Slot) -> bool:
        """Whether its reads cannot be foreseen, so that a conflict in it is refused only when it is read."""
        return slot in self.structure.hidden if isinstance(slot, str) else slot.is_cell

    def checked(self, slot: Slot, form: Form) -> Form:
        if (conflict := conflict_in(form)) is None or self.is_lazy(slot):
            return form if conflict is None else conflict
        raise conflict.error(_name(slot), self.where)


def _to_come(x: Any) -> list[Any]:
    """What the iterator of an unrolled loop may yet give or change."""
    if inspect.isgenerator(x):
        held = list(x.gi_frame.f_locals.values()) if x.gi_frame else []
    elif type(x) is tuple or isinstance(x, Iterator):
        held = [] if type(x) is Steps else gc.get_referents(x)
    else:
        return [x]
    return [found for each in held for found in _to_come(each)]


def _name(slot: Slot) -> str:
    if isinstance(slot, Part):
        return f"the item or attribute `{slot.key}`"
    return "the result" if slot == RESULT else "this value" if slot[0] == "." else f"`{slot}`"


class Outcome:
    """What one path leaves, in a scope that is being traced. The heap is then put back as it was."""

    def __init__(self, site: Site, scope: Scope, run: Callable[[], State]) -> None:
        self.site, self.scope = site, scope
        try:
            state = run()
            self.exits = state.exits
            self.live = frozenset[str]().union(*(site.structure.live[block] for block in state.exits))
            self.changes: dict[Slot, Any] = {
                name: x
                for name, x in state.variables.items()
                if name in self.live and x is not site.first(name)
            }
            self.changes.update(site.heap.changes().items())
            describer = Describer(scope, site.heap.is_old)
            self.forms = {slot: describer.form(x) for slot, x in self.changes.items()}
        finally:
            site.heap.restore()

    def value(self, slot: Slot) -> Any:
        if isinstance(slot, str) and slot not in self.live:
            return DEAD
        return self.changes[slot] if slot in self.changes else self.site.first(slot)

    def form(self, slot: Slot) -> Form:
        return self.forms[slot] if slot in self.forms else Fixed(self.value(slot))
