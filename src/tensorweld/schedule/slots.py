"""Gives each stored value a slot, sharing slots where that saves a copy.

An update takes over its target's slot if nothing reads the target later. A result is made directly
in the slot where it is wanted (an output, a loop's carry) if that slot's old contents are dead by
then. Everything else is copied.
"""

from collections import Counter
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from tensorweld.ir import ops
from tensorweld.ir.graph import Node, Value
from tensorweld.schedule.actions import Action, Advance, Branch, Loop, Move, Perform, Run, Slot, alternated
from tensorweld.schedule.buffer import Buffer, Space
from tensorweld.schedule.index import flatten
from tensorweld.schedule.nest import Pattern, storage, updated
from tensorweld.schedule.plan import Control, Fusion, Plan

# Each result of a case asks about the cases inside it, which would be exponential in their nesting.
_PASSED_THROUGH: WeakKeyDictionary[Node, dict[int, int]] = WeakKeyDictionary()


class SlotTable:
    """The slots of a whole program, on one clock."""

    def __init__(self) -> None:
        self.now = 0
        self.slots: list[Slot] = []
        self.weights: dict[ops.Constant, Slot] = {}

    def new(self, nbytes: int) -> Slot:
        self.slots.append(Slot(nbytes, self.now))
        return self.slots[-1]

    def weight(self, constant: ops.Constant) -> Slot:
        if constant not in self.weights:
            nbytes = constant.type.nbytes
            slot = self.weights[constant] = Slot(nbytes, 0, Buffer(Space.WEIGHT, len(self.weights), nbytes))
            slot.constant = constant
        return self.weights[constant]

    def touch(self, *slots: Slot) -> None:
        for slot in slots:
            slot.root.last = self.now


class SlotAssigner:
    """Walks one plan. It may overwrite what it makes itself, and the parameters listed in `writable`."""

    def __init__(
        self, table: SlotTable, plan: Plan, arguments: Sequence[Slot], writable: Sequence[int] = ()
    ) -> None:
        self._table = table
        self._plan = plan
        self._began = table.now
        parameters = plan.graph.parameters
        self._slots = dict(zip(parameters, arguments, strict=True))
        self._writable = {parameters[index] for index in writable}
        self._births: dict[Slot, tuple[Run, Value]] = {}
        self.actions: list[Action] = []
        for step, dying in zip(plan.steps, last_uses(plan), strict=True):
            self._dying = dying
            for value in step.results:  # A step that runs again makes its results in new slots.
                self._slots.pop(value, None)
            if isinstance(step, Fusion):
                self._run(step)
            elif isinstance(op := step.node.op, ops.Loop):
                self._loop(step, op)
            elif isinstance(op, ops.Effect):
                self._perform(step)
            elif isinstance(op, ops.Procedural):
                self._call(step, op)
            else:
                self._branch(step)
            self._writable.update(step.results)

    def slot(self, value: Value) -> Slot:
        return self._table.weight(op) if isinstance(op := value.op, ops.Constant) else self._slots[value].root

    def _is_spent(self, value: Value) -> bool:
        return value in self._writable and value in self._dying

    def _copy(self, source: Slot, destination: Slot | None = None) -> Slot:
        self._table.now += 1
        destination = destination or self._table.new(source.nbytes)
        self._table.touch(source, destination)
        self.actions.append(Move(source, destination))
        return destination

    def _run(self, fusion: Fusion) -> None:
        root = fusion.stages[-1].nest
        for new, old in zip(root.results, root.targets, strict=False):
            reuse = self._is_spent(old) and root.targets.count(old) == 1 and can_overwrite(fusion, new, old)
            self._slots[new] = self.slot(old) if reuse else self._copy(self.slot(old))
        self._table.now += 1
        fresh = [value for value in fusion.results if value not in self._slots]
        self._slots.update((value, self._table.new(value.type.nbytes)) for value in fresh)
        run = Run(fusion, {value: self.slot(value) for value in fusion.parameters})
        self._births.update((self._slots[value], (run, value)) for value in fresh)
        self._table.touch(*run.slots.values())
        self.actions.append(run)

    def _arguments(self, step: Control, overwritten: int) -> list[Slot]:
        """The operands' slots, of which the step may write to the first few."""
        counts = Counter(step.operands)
        own = [
            self.slot(value) if self._is_spent(value) and counts[value] == 1 else self._copy(self.slot(value))
            for value in step.operands[:overwritten]
        ]
        return [*own, *map(self.slot, step.operands[overwritten:])]

    def _call(self, step: Control, op: ops.Procedural) -> None:
        operands = self._arguments(step, op.in_place)
        self._table.now += 1
        fresh = (self._table.new(value.type.nbytes) for value in step.results[op.in_place :])
        results = [*operands[: op.in_place], *fresh]
        self._table.touch(*operands)
        self._slots.update(zip(step.results, results, strict=True))
        self.actions.append(Perform(step.node, operands[op.in_place :], results))

    def _loop(self, step: Control, op: ops.Loop) -> None:
        table, arguments = self._table, self._arguments(step, op.varying)
        carries, used = arguments[: op.carried], list(arguments)
        table.now += 1
        began = table.now
        condition: list[Action]
        if isinstance(op, ops.For):
            upcoming, stop = arguments[op.carried : op.carried + 2]
            counter, flag = table.new(upcoming.nbytes), table.new(1)
            condition = [Advance(upcoming, stop, counter, flag, step.node.operands[op.carried].dtype)]
            arguments[op.carried] = counter
            used.append(counter)
        else:
            test = SlotAssigner(table, step.regions[0], arguments)
            condition, flag = test.actions, test.slot(step.regions[0].results[0])
        table.now += 1
        table.touch(flag)
        body = SlotAssigner(table, step.regions[-1], arguments, range(op.carried)).deliver(carries)
        table.touch(*used)
        self._slots.update(zip(step.results, carries, strict=True))
        self.actions.append(alternated(Loop(step.node, condition, flag, body, carries), began, table.now))

    def _perform(self, step: Control) -> None:
        token, *operands = map(self.slot, step.operands)
        token = token if self._is_spent(step.operands[0]) else self._copy(token)
        self._table.now += 1
        results = [self._table.new(value.type.nbytes) for value in step.results[1:]]
        self._table.touch(token, *operands)
        self._slots.update(zip(step.results, (token, *results), strict=True))
        self.actions.append(Perform(step.node, operands, results))

    def _branch(self, step: Control) -> None:
        operands, counts = step.operands, Counter(step.operands)
        reused = {
            result: operand
            for result, operand in passed_through(step.node).items()
            if self._is_spent(operands[operand]) and counts[operands[operand]] == 1
        }
        self._table.now += 1
        index, *arguments = map(self.slot, operands)
        results = [
            self.slot(operands[reused[n]]) if n in reused else self._table.new(value.type.nbytes)
            for n, value in enumerate(step.results)
        ]
        writable = [operand - 1 for operand in reused.values()]
        branches = [
            SlotAssigner(self._table, plan, arguments, writable).deliver(results) for plan in step.regions
        ]
        self._table.touch(index, *arguments, *results)
        self._slots.update(zip(step.results, results, strict=True))
        self.actions.append(Branch(step.node, index, branches))

    def deliver(self, destinations: Sequence[Slot]) -> list[Action]:
        """Ends the plan with its results in `destinations`, as if all were copied at once."""
        destinations = [slot.root for slot in destinations]
        sources = {self.slot(value) for value in self._plan.results}
        for value, destination in zip(self._plan.results, destinations, strict=True):
            source = self.slot(value)
            if destination not in sources and self._can_live_in(source, destination):
                source.merge_into(destination)
        pairs = zip(map(self.slot, self._plan.results), destinations, strict=True)
        moves = [(source, destination) for source, destination in pairs if source is not destination]
        overwritten = {destination for _, destination in moves}
        saved = {source: self._copy(source) for source in dict(moves) if source in overwritten}
        for source, destination in moves:
            self._copy(saved.get(source, source), destination)
        self._table.now += 1
        return self.actions

    def _can_live_in(self, source: Slot, destination: Slot) -> bool:
        if source.first <= self._began or source.place or destination.last > source.first:
            return False
        if destination.last < source.first:
            return True
        if source not in self._births:
            return False
        run, new = self._births[source]
        sharing = [value for value, slot in run.slots.items() if slot.root is destination]
        return all(old not in run.fusion.results and can_overwrite(run.fusion, new, old) for old in sharing)


def can_overwrite(fusion: Fusion, new: Value, old: Value) -> bool:
    """True if each element of `old` is read only by the step that replaces it, or safely before."""
    before = True
    for stage in fusion.stages:
        nest = stage.nest
        reads = [term for term in nest.reads if term.value is old]
        if new not in nest.results:
            if reads and not (before and not fusion.tiles):
                return False
            continue
        before = False
        if reads and (
            nest.pattern not in (Pattern.MAP, Pattern.UPDATE) or old.dtype.itemsize != new.dtype.itemsize
        ):
            return False
        written = flatten(nest.writes, new.shape)
        if any(flatten(term.at, old.shape) != written for term in reads):
            return False
    return True


def passed_through(case: Node) -> dict[int, int]:
    """For each result that some branch makes by updating or returning an operand, that operand's index."""
    if case in _PASSED_THROUGH:
        return _PASSED_THROUGH[case]
    pairs: dict[int, int] = {}
    for branch in case.regions:
        operand = {parameter: index + 1 for index, parameter in enumerate(branch.parameters)}
        for index, result in enumerate(branch.results):
            source = operand.get(_origin(result))
            if source is not None and source not in pairs.values():
                pairs.setdefault(index, source)
    _PASSED_THROUGH[case] = pairs
    return pairs


def _origin(value: Value) -> Value:
    """The value that this one is made from by updates alone."""
    while node := (value := storage(value)).node:
        if updated(node) or isinstance(node.op, ops.Loop):
            value = node.operands[value.index]
        elif isinstance(node.op, ops.Case) and value.index in (pairs := passed_through(node)):
            value = node.operands[pairs[value.index]]
        else:
            break
    return value


def last_uses(plan: Plan) -> list[set[Value]]:
    """For each step, the operands and results that nothing after it reads before they are made again.

    A plan may run a step more than once, and each run begins a new life for its results.
    """
    wanted = set(plan.results)
    dying = []
    for step in reversed(plan.steps):
        operands, results = step.operands, step.results
        dying.append({*operands, *results} - wanted)
        wanted.difference_update(results)
        wanted.update(operands)
    return dying[::-1]
