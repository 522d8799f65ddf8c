"""The loops of a function's blocks, the order to trace them in, and the variables that each needs."""

import functools
import linecache
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Final, TypeAlias

from tensorweld.errors import Location
from tensorweld.numpy.flow.blocks import RESULT, TEST, Block, Reader
from tensorweld.numpy.flow.forms import UNBOUND
from tensorweld.numpy.flow.hooks import Unchecked

Blocks: TypeAlias = frozenset[Block]
_COLLECTING: Final = frozenset({"LIST_APPEND", "MAP_ADD", "SET_ADD"})


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """Two empty blocks are added: `entry` is the only way in, and `latch` the only way back to the header."""

    entry: Block
    header: Block
    latch: Block
    blocks: Blocks

    @property
    def done(self) -> Block:
        """Where a `for` goes when it has no more items."""
        return self.header.exits[1].exits[0]

    @property
    def is_single(self) -> bool:
        """Whether it is a `for` that always leaves in its first step."""
        return self.header not in self.blocks

    @property
    def is_comprehension(self) -> bool:
        """One that builds a list, dict or set which lies on the stack below its iterator."""
        last = (block.code[-1].name for block in self.blocks if block.code)
        return self.header.is_for and len(self.header.stack) > 1 and not _COLLECTING.isdisjoint(last)


def stack_variable(depth: int) -> str:
    return f".stack{depth}"


def accesses(block: Block) -> list[tuple[str, bool]]:
    """Each variable that it reads or stores, in order, and whether it is a store."""
    found = []
    for instr in block.code:
        if isinstance(instr.arg, Unchecked):
            found.append((instr.arg.name, False))
        elif instr.name in ("LOAD_FAST", "STORE_FAST") and isinstance(instr.arg, str):
            found.append((instr.arg, instr.name == "STORE_FAST"))
    return found


class Structure:
    """`blocks` are in an order in which only latches go backwards, and a loop ends before what follows it."""

    def __init__(self, code: types.CodeType) -> None:
        reader = Reader(code)
        self.code, self.listing, self.hidden = code, reader.listing, reader.hidden
        self.first, self.end = Block(exits=[reader.first]), reader.end
        for block in _ordered(self.first, lambda x: x.successors):
            block.exits = [_past_empty(each) for each in block.exits]
            block.handler = block.handler and block.handler._replace(block=_past_empty(block.handler.block))
        self.loops = {loop.entry: loop for loop in self._find_loops()}
        self.latches = {loop.latch: loop for loop in self.loops.values()}
        self.blocks = _ordered(self.first, self._following)
        self.blocks = [*(x for x in self.blocks if x is not self.end), self.end]
        for number, block in enumerate(self.blocks):
            block.number = number
        self.all = frozenset(self.blocks)
        self.entries = frozenset(entry for entry, loop in self.loops.items() if not loop.is_comprehension)
        handlers = (x.handler.block for x in self.blocks if x.handler)
        self.with_handlers = {x for x in handlers if any(each.name == "WITH_EXCEPT_START" for each in x.code)}
        self._leaving = {x: x.final_stack.count("exit") for x in self.blocks if x.withs}
        self.accesses = {block: accesses(block) for block in self.blocks}
        used = (name for each in self.accesses.values() for name, _ in each)
        stack = map(stack_variable, range(max(len(block.stack) for block in self.blocks)))
        self.variables = list(dict.fromkeys([*self.listing.argnames, *used, TEST, RESULT, *stack]))

    def _find_loops(self) -> list[Loop]:
        """Python's jumps only ever make loops that are entered at the top."""
        order = {block: at for at, block in enumerate(_ordered(self.first, lambda x: x.successors))}
        added = []
        for header, before in _predecessors(order).items():
            if header.is_for or any(order[x] >= order[header] for x in before):
                entry, latch = (Block([], [header], None, header.stack, header.location) for _ in range(2))
                for x in before:
                    way = latch if order[x] >= order[header] else entry
                    x.exits = [way if each is header else each for each in x.exits]
                added.append((entry, header, latch))
        sources = _predecessors(_ordered(self.first, lambda x: x.successors))
        return [
            Loop(
                entry, top, latch, frozenset(_ordered(latch, ({latch: []} | sources | {top: []}).__getitem__))
            )
            for entry, top, latch in added
        ]

    def _following(self, block: Block) -> list[Block]:
        if not (loop := self.latches.get(block)):
            return block.successors
        inside = _ordered(loop.header, lambda x: x.successors if x in loop.blocks else [])
        return [x for x in inside if x not in loop.blocks]

    def where(self, block: Block) -> Location:
        file, line = (
            self.code.co_filename,
            getattr(block.location, "lineno", None) or self.code.co_firstlineno,
        )
        return Location(file, line, text=linecache.getline(file, line).strip())

    def where_loop(self, loop: Loop) -> Location:
        """Python tests a `while` again at its end, so the line is the first of all its blocks'."""
        return min((self.where(x) for x in (loop.header, *loop.blocks) if x.location), key=lambda x: x.line)

    @functools.cached_property
    def predecessors(self) -> dict[Block, list[Block]]:
        return {self.end: []} | _predecessors(_ordered(self.first, lambda x: x.successors))

    def dominated(self, top: Block) -> Blocks:
        """The blocks that can only be reached through this one."""
        found = {top}
        for block in self.blocks[top.number + 1 :]:
            before = [x for x in self.predecessors[block] if x not in self.latches]
            if before and found.issuperset(before):
                found.add(block)
        return frozenset(found)

    def arm(self, top: Block, region: Blocks, source: Block | None = None) -> Blocks:
        """The region of a branch from the source to this block. It is empty if others lead there too."""
        is_shared = source is not None and self.predecessors[top] != [source]
        if top not in region or top in self.latches or (is_shared and top not in self.cold):
            return frozenset()
        return self._inside(self.dominated(top), top, region)

    def step(self, loop: Loop, region: Blocks) -> Blocks:
        """The region of one step of a loop."""
        return self._inside(loop.blocks, loop.header, region | loop.blocks) - {loop.entry}

    def rest(self, block: Block, region: Blocks) -> Blocks:
        """All of the region that an arm of a branch at this block can go on to."""
        return self._inside(region, block, region)

    def _inside(self, blocks: Blocks, top: Block, region: Blocks) -> Blocks:
        """With the cold blocks, and without what ends a step or a `with` that began before the top."""
        outer = {x for x in self.with_handlers if x.withs <= top.withs}
        outer |= {x for x, depth in self._leaving.items() if depth < top.withs}
        latches = {x for x, loop in self.latches.items() if top in loop.blocks}
        return ((blocks | self.cold) & region) - outer - latches

    @functools.cached_property
    def doomed(self) -> Blocks:
        """The blocks that are sure to end in a `raise`."""
        found: set[Block] = set()
        for block in reversed(self.blocks[:-1]):
            if found.issuperset(block.exits):
                found.add(block)
        return frozenset(found)

    @functools.cached_property
    def cold(self) -> Blocks:
        """Those that raise or handle an exception. They are traced wherever they are reached."""
        return self.doomed | frozenset(self.blocks[:-1]).difference(_ordered(self.first, lambda x: x.exits))

    @functools.cached_property
    def live(self) -> dict[Block, frozenset[str]]:
        """The variables that may be read from each block on, before they are next stored."""
        live = dict.fromkeys(self.blocks, frozenset[str]()) | {self.end: frozenset({RESULT})}
        while True:
            before = dict(live)
            for block in reversed(self.blocks[:-1]):
                needed = {name for each in block.exits for name in live[each]}
                for name, is_store in reversed(self.accesses[block]):
                    needed.discard(name) if is_store else needed.add(name)
                live[block] = frozenset(needed).union(live[block.handler.block] if block.handler else ())
            if live == before:
                return {x: names.union(map(stack_variable, range(len(x.stack)))) for x, names in live.items()}

    def assigned(self) -> dict[Block, frozenset[str]]:
        """The variables that are sure to have a value at the start of each block."""
        cleared = self.hidden | {name for block in self.blocks for name in _cleared(block)}
        found = {self.first: frozenset(self.listing.argnames) - cleared}
        for block in self.blocks[:-1]:
            after = found[block].union(name for name, is_store in self.accesses[block] if is_store) - cleared
            for each in block.successors:
                sure = after if each in block.exits else found[block]
                found[each] = found.get(each, sure) & sure
        return found


def _cleared(block: Block) -> Iterable[str]:
    return (
        str(store.arg) for load, store in zip(block.code, block.code[1:], strict=False) if load.arg is UNBOUND
    )


def _past_empty(block: Block) -> Block:
    seen = set()
    while not block.code and len(block.exits) == 1 and block not in seen:
        seen.add(block)
        block = block.exits[0]
    return block


def _predecessors(blocks: Iterable[Block]) -> dict[Block, list[Block]]:
    found: dict[Block, list[Block]] = {block: [] for block in blocks}
    for block in found:
        for each in block.successors:
            found[each].append(block)
    return found


def _ordered(first: Block, following: Callable[[Block], list[Block]]) -> list[Block]:
    """All that can be reached, in reverse postorder."""
    done, seen, path = [], {first}, [(first, reversed(following(first)))]
    while path:
        block = next((x for x in path[-1][1] if x not in seen), None)
        if block is None:
            done.append(path.pop()[0])
        else:
            seen.add(block)
            path.append((block, reversed(following(block))))
    return done[::-1]
