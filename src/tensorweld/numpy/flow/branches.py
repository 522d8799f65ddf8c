"""Traces both arms of a branch, and merges what they leave."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tensorweld.errors import LimitError
from tensorweld.library import tensor as t
from tensorweld.library.tensor import Tensor
from tensorweld.numpy import regions
from tensorweld.numpy.array import Traced
from tensorweld.numpy.conversion import tensor
from tensorweld.numpy.flow import forms
from tensorweld.numpy.flow.blocks import Block
from tensorweld.numpy.flow.failures import fail_unless, is_programs, refuse_if_caught
from tensorweld.numpy.flow.forms import DEAD, Array, Atom
from tensorweld.numpy.flow.states import Outcome, Site, Slot, State
from tensorweld.numpy.texts import holds_traced, raise_later
from tensorweld.numpy.trace import Buffer, Scope, active


class Arm(NamedTuple):
    test: Tensor  # When it is taken.
    start: State
    run: Callable[[], State]


class Unlike(BaseException):
    """The arms leave values that cannot be merged, or arrays that then could not be written to."""


def branch(site: Site, first: Arm, second: Arm, may_split: bool) -> State:
    """If one arm raises an error, that becomes a check, and what follows is not in a branch at all."""
    outcomes = []
    for arm, other in (first, second), (second, first):
        if (outcome := _traced(site, arm)) is None:
            return other.start
        outcomes.append(outcome)
    active().builder.where = site.where
    yes, no = outcomes
    joined = {x: forms.joined(yes.form(x), no.form(x)) for x in yes.changes | no.changes}
    if may_split and any(_is_unlike(site, slot, form, outcomes) for slot, form in joined.items()):
        raise Unlike
    return _merged(site, first.test, yes, no, {x: site.checked(x, form) for x, form in joined.items()})


def _is_unlike(site: Site, slot: Slot, form: forms.Form, outcomes: list[Outcome]) -> bool:
    if forms.conflict_in(form) is not None:
        return not site.is_lazy(slot)
    if not active().splits:
        return False
    scopes = [each.scope for each in outcomes]
    arrays = (
        x for each in outcomes for atom, x in forms.split(form, each.value(slot)) if type(atom) is Array
    )
    return any(x is not DEAD and (x.buffer.twins or x.buffer.scope not in scopes) for x in arrays)


def _traced(site: Site, arm: Arm) -> Outcome | None:
    trace = active()
    try:
        with trace.nested(is_converted=True) as scope:
            return Outcome(site, scope, arm.run)
    except RecursionError:
        problem = "the data decides how deeply this function calls itself"
        raise LimitError(problem, where=site.where, fix="write it as a loop") from None
    except Exception as error:
        if not is_programs(error):
            raise
        refuse_if_caught(error)
        _fail_if(arm.test, scope, error)
        return None


def _fail_if(test: Tensor, scope: Scope, error: Exception) -> None:
    """Adds a scope that ended in an error. Only its effects are of any use."""
    trace = active()
    if holds_traced(error):
        with trace.entered(scope):
            error = raise_later(error)
    if scope.builder.token is None:
        fail_unless(~test, error)
        return
    with trace.entered(scope):
        fail_unless(tensor(False), error)
    regions.add_case(test, (scope, []), (Scope(trace.builder.nested(), trace.scope), []))


class _Pair(NamedTuple):
    atom: Atom
    yes: Any
    no: Any


def _merged(site: Site, test: Tensor, yes: Outcome, no: Outcome, joined: dict[Slot, forms.Form]) -> State:
    trace = active()
    keys, pairs = [], dict[tuple[int, int], _Pair]()  # Two names for an object stay so.
    for slot, form in joined.items():
        for (atom, x), (_, y) in zip(*(forms.split(form, x.value(slot)) for x in (yes, no)), strict=True):
            keys.append((id(x), id(y)))
            pairs.setdefault(keys[-1], _Pair(atom, x, y))
    targets = list(yes.exits | no.exits)
    inner = [x for x in targets if len(targets) > 1 and (_is_inner(yes, x) or _is_inner(no, x))]
    arms = []
    for side, outcome in enumerate((yes, no), 1):
        with trace.entered(outcome.scope):
            trace.builder.where = site.where
            results = [x for pair in pairs.values() for x in forms.parts(pair.atom, pair[side])]
            arms.append((outcome.scope, results + [_flag(outcome, block) for block in inner]))
    finals = iter(regions.add_case(test, *arms))
    made = {key: x.atom.holding([next(finals) for _ in x.atom.types]) for key, x in pairs.items()}
    _note_sharing([(made[key].buffer, (x.yes, x.no)) for key, x in pairs.items() if type(x.atom) is Array])
    exits: dict[Block, Tensor | None] = dict(zip(inner, finals, strict=True))
    for block in (x for x in targets if x not in exits):
        exits[block] = _either(test, yes, no, block) if len(targets) > 1 else None
    atoms = (made[key] for key in keys)
    return State(site.assigned({slot: forms.assembled(form, atoms) for slot, form in joined.items()}), exits)


def _is_inner(outcome: Outcome, block: Block) -> bool:
    return (flag := outcome.exits.get(block)) is not None and flag.b is outcome.scope.builder


def _flag(outcome: Outcome, block: Block) -> Tensor:
    flag = outcome.exits.get(block)
    return tensor(block in outcome.exits) if flag is None else active().local(flag)


def _either(test: Tensor, yes: Outcome, no: Outcome, block: Block) -> Tensor:
    """When the block is next, for arms that each knew that from the start."""
    if block in yes.exits and block in no.exits:
        return t.where(test, _flag(yes, block), _flag(no, block))
    taken, flag = (test, yes.exits[block]) if block in yes.exits else (~test, no.exits[block])
    return taken if flag is None else taken & active().local(flag)


def _note_sharing(results: Sequence[tuple[Buffer, tuple[Any, ...]]]) -> None:
    """A result may be an array from outside, or another result, depending on the path."""
    found: list[tuple[Buffer, Buffer]] = []
    for at, (buffer, sources) in enumerate(results):
        found += [(buffer, each) for x in sources if x is not DEAD for each in x.buffer.aliases]
        for other, theirs in results[:at]:
            found += [(buffer, other)] * any(map(may_share, sources, theirs))
    for buffer, other in found:
        buffer.may_be(other)


def may_share(x: Traced, y: Traced) -> bool:
    return x is not DEAD and y is not DEAD and y.buffer in x.buffer.aliases
