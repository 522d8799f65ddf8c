"""Compiles a graph that was imported with open symbols. A symbol that the back end cannot take is fixed."""

import os
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tensorweld.driver.compile import Specialisation, compile_source
from tensorweld.driver.repeating import is_unrepeatable, runs_python, used_nodes
from tensorweld.errors import InternalError, LimitError, TensorweldError, UnsupportedError
from tensorweld.formats.source import GraphSource, Source
from tensorweld.ir import ops
from tensorweld.ir.graph import Graph, Node, mentioned
from tensorweld.ir.guards import Guards
from tensorweld.ir.ops.collective import ranks_of
from tensorweld.ir.sizes import (
    MOST,
    Relation,
    Role,
    Size,
    Symbol,
    UndecidedError,
    least,
    moduli,
    most,
    same,
    substitute,
    symbols_in,
)
from tensorweld.ir.types import Shape
from tensorweld.passes.sizes import Closed, close, has_symbols, largest_tensors
from tensorweld.runtime.options import Options
from tensorweld.runtime.os.machine import memory_bytes
from tensorweld.runtime.sizing import Binding, Dimension, Replanner, Values, reserved_bytes

TOO_LARGE = (
    f"code with symbolic sizes takes no tensor of over {MOST:,} elements, nor more than fits in memory"
)


@dataclass(slots=True)
class OpenProgram:
    """An imported program, which may be closed and compiled more than once. Symbols go by their numbers.

    Attributes:
        fixed: Why each of some symbols is to have only the value that it has in the call at hand.
        refused: Those of them that would be refused at any value.
    """

    source: Source
    guards: Guards
    options: Options
    planned: Mapping[int, int]
    fixed: dict[int, str] = field(default_factory=dict)
    refused: dict[int, str] = field(default_factory=dict)
    least_work: int = 0
    excluded: Sequence[Mapping[int, int]] = ()  # Sizes that have code of their own.
    replanner: Replanner | None = None
    missed: Callable[[Values], None] = lambda values: None

    @property
    def places(self) -> dict[int, Dimension]:
        """The first dimension that has each symbol of the arguments."""
        found: dict[int, Dimension] = {}
        for at, parameter in enumerate(self.source.graph().parameters):
            for axis, size in enumerate(parameter.shape):
                found.update(
                    (x.number, (at, axis))
                    for x in symbols_in(size)
                    if x.number not in found and same(x.size, size)
                )
        return found

    def fix(self, symbols: Collection[Symbol], reason: str, at_any_value: bool = True) -> bool:
        """Says whether any was not fixed before."""
        new = {x.number: reason for x in symbols if x.number not in self.fixed and x.role is not Role.LOCAL}
        self.fixed |= new
        self.refused |= new if at_any_value else {}
        return bool(new)

    def fix_all(self, reason: str, at_any_value: bool = True) -> bool:
        """Those of the arguments first. Only if that is not enough, those that the data decides."""
        arguments = [x for x in self.guards.symbols if x.role is Role.ARGUMENT]
        return self.fix(arguments, reason, at_any_value) or self.fix(
            self.guards.symbols, reason, at_any_value
        )


def compile_open(program: OpenProgram, arguments: Sequence[object] | None) -> Specialisation:
    """The result serves the call that the program was imported for."""
    _check_places(program)
    if ranks_of(program.source.graph()) > 1:
        _fix_for_ranks(program)
    for op in (x.op for x in program.source.graph().all_nodes() if isinstance(x.op, ops.CustomCall)):
        program.fix(mentioned(op.attributes), "an array of that size is passed to Python")
    while True:
        try:
            if made := compile_closed(program, arguments):
                return made
            if not program.fix_all(TOO_LARGE, at_any_value=False):
                raise LimitError(TOO_LARGE, fix="use smaller inputs")
        except UndecidedError as error:
            if not program.fix(error.symbols, reason_for(error)):
                raise _located(error) from error
        except Exception as error:
            if is_forbidden_fault(error) or not program.fix_all(reason_for(error)):
                raise


def compile_closed(program: OpenProgram, arguments: Sequence[object] | None) -> Specialisation | None:
    """None if the call at hand is too large for symbols."""
    source, options = program.source, program.options
    closed = close(source.graph(), program.guards, program.fixed, program.planned)
    if has_symbols(closed.graph):
        binding = _binding(program, closed)
        if _is_too_large(closed.graph, _example(program, closed)):
            return None
        options = replace(options, binding=binding)
        if binding.may_stop:
            options = replace(options, aliases=(), donate=())
    made = compile_source(GraphSource(closed.graph, source.names, source.origins), options, arguments)
    if made.accepts and not program.least_work and not made.accepts(_example_shapes(program)):
        return None
    return replace(made, notes=tuple(_notes(program, closed)))


def is_forbidden_fault(error: Exception) -> bool:
    """Whether it is a fault that the tests should see, rather than a reason to fix the sizes."""
    is_fault = isinstance(error, InternalError) or not isinstance(error, TensorweldError)
    return is_fault and bool(os.environ.get("TENSORWELD_STRICT_SIZES"))


def reason_for(error: Exception) -> str:
    """Completes "it is fixed because ..."."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    asker = next(
        x for x in reversed(frames) if x.f_globals.get("__name__") not in (Size.__module__, Guards.__module__)
    )
    name = f"{asker.f_globals.get('__name__')}.{asker.f_code.co_qualname}"
    if not isinstance(error, UndecidedError):
        problem = error.problem if isinstance(error, TensorweldError) else f"{type(error).__name__}: {error}"
        return f"{name} cannot take a symbolic size ({problem})"
    node = _node_in(error)
    at = f", for {type(node.op).__name__}{f' at {node.where}' if node.where else ''}" if node else ""
    return f"{name} must know it{at}"


def _node_in(error: Exception) -> Node | None:
    """The node that was being worked on. Passes and lowering all call it `node`."""
    found = (frame.f_locals.get("node") for frame, _ in traceback.walk_tb(error.__traceback__))
    return next((x for x in reversed(list(found)) if isinstance(x, Node)), None)


def _located(error: UndecidedError) -> UnsupportedError:
    node = _node_in(error)
    return UnsupportedError(
        f"a size that changes inside a loop or a branch is not supported here: {reason_for(error)}",
        where=node.where if node else None,
        fix="work on an array of a fixed size there, and mask what is not wanted",
    )


def _fix_for_ranks(program: OpenProgram) -> None:
    if any(x.is_computed for x in program.guards.symbols):
        raise UnsupportedError(
            "a program that runs on several ranks cannot have a size that depends on the data",
            fix="use a mask in place of the selection",
        )
    program.fix_all("the program runs on several ranks")


def _check_places(program: OpenProgram) -> None:
    places, guards = program.places, program.guards
    if unread := {x for x in guards.symbols if x.role is Role.ARGUMENT and x.number not in places}:
        used = [*(x.op for x in program.source.graph().all_nodes()), *program.source.graph().parameter_types]
        if unread & mentioned((*used, *(x.size for x in guards.recorded))):
            raise InternalError(f"the program uses the sizes {unread}, but no parameter has them")


def _binding(program: OpenProgram, closed: Closed) -> Binding:
    examples, symbols = program.guards.symbols, closed.symbols
    return Binding(
        symbols,
        {symbols[number]: place for number, place in program.places.items()},
        closed.guards,
        {x: examples[x.number].typical for x in symbols if x.role is Role.ROOM},
        _may_stop(program, closed),
        program.least_work,
        [{symbols[number]: size for number, size in each.items()} for each in program.excluded],
        program.replanner,
        program.missed,
    )


def _example(program: OpenProgram, closed: Closed) -> Values:
    return {x: example.typical for x, example in zip(closed.symbols, program.guards.symbols, strict=True)}


def _example_shapes(program: OpenProgram) -> list[Shape]:
    return [x.type.typical.shape for x in program.source.graph().parameters]


def _is_too_large(graph: Graph, values: Values) -> bool:
    """It saves a compilation. The back end's own tensors may be larger still."""
    result_bytes = substitute(sum(map(reserved_bytes, graph.result_types)), values)
    return result_bytes > memory_bytes() or any(substitute(x, values) > MOST for x in largest_tensors(graph))


def _may_stop(program: OpenProgram, closed: Closed) -> bool:
    """Whether a call may stop at a size from the data. It refuses a program for which that would show."""
    guarded = {x.number for guard in program.guards.recorded for x in symbols_in(guard.size)} | {
        *program.fixed
    }
    may_stop, caller = False, None
    for node in closed.graph.nodes:
        caller = caller or (node if runs_python(node) else None)
        if not isinstance(op := node.op, ops.DefineSize):
            continue
        has_room = _has_room(program.guards.symbols[op.symbol.number])
        is_guarded = op.symbol.number in guarded
        may_stop |= has_room or is_guarded
        if ((has_room or is_guarded) and caller) or (
            is_guarded and any(map(is_unrepeatable, used_nodes(node.operands[0])))
        ):
            raise UnsupportedError(
                "a size here depends on the data, so the program may have to start again, which would "
                + ("call Python twice" if caller else "favour some random numbers over others"),
                where=node.where,
                fix="split the program before this point, or use a mask in place of the selection",
            )
    return may_stop


def _notes(program: OpenProgram, closed: Closed) -> Iterator[str]:
    """One for each symbol, and then one for each guard that those do not state."""
    places, recorded = program.places, program.guards.recorded
    equations = [x for x in recorded if x.relation is Relation.ZERO]
    for x, made in zip(program.guards.symbols, closed.symbols, strict=True):
        if x.role is not Role.DATA and x.number not in places:
            continue
        at, axis = places.get(x.number, (-1, -1))
        size = made.size if x.is_computed else closed.graph.parameters[at].shape[axis]
        asker = next((guard.asker for guard in equations if x in symbols_in(guard.size)), "")
        if least(size) == most(size):
            reason = f"{asker} must know it" if asker else "the guards leave it no other size"
            yield f"{x} is fixed at {least(size)}, because {program.fixed.get(x.number, reason)}"
        elif same(size, made.size):
            top = made.most if _has_room(made) else made.high
            span = f"from {made.least} {'up' if same(top, MOST) else f'to {top}'}"
            source = ", and the data decides it" if x.is_computed else ""
            yield f"{x} is symbolic, {span}, with plans made for {made.typical}{source}"
        else:
            yield f"{x} is {size}, as {asker} requires"
    yield from (
        f"{x} is required by {x.asker}" for x in recorded if x.relation is not Relation.ZERO or moduli(x.size)
    )


def _has_room(symbol: Symbol) -> bool:
    return any(x.role is Role.ROOM for x in symbols_in(symbol.high))
