"""What the host does in a call of a GPU program, as plain data.

Buffers are INPUT, OUTPUT, WEIGHT or ARENA. A result that is written over an argument is that INPUT, and its
OUTPUT is never named.
"""

from dataclasses import astuple, dataclass
from typing import Any, TypeAlias

from tensorweld.schedule.buffer import Buffer, Space


@dataclass(frozen=True, slots=True)
class Function:
    """A kernel in the program's module.

    In CUDA it takes a pointer for each buffer, and `shared_bytes` of dynamic shared memory. In OpenCL it
    takes a memory object and a 64-bit byte offset for each buffer, and declares its own local memory.
    """

    name: str
    blocks: int
    threads: int
    shared_bytes: int


@dataclass(frozen=True, slots=True)
class Launch:
    function: Function
    buffers: tuple[Buffer, ...]


@dataclass(frozen=True, slots=True)
class Copy:
    """Of `source.nbytes`, which is never 0. The two do not overlap."""

    source: Buffer
    destination: Buffer


@dataclass(frozen=True, slots=True)
class Repeat:
    """A loop whose count was known when compiling, so that the host need not wait for the device."""

    count: int
    body: tuple["Step", ...]


@dataclass(frozen=True, slots=True)
class While:
    """Runs `body` for as long as `condition` leaves the byte at `flag` other than zero."""

    condition: tuple["Step", ...]
    flag: Buffer
    body: tuple["Step", ...]


@dataclass(frozen=True, slots=True)
class Case:
    """`index` is an unsigned integer of its `nbytes`. One past the end means the last branch."""

    index: Buffer
    branches: tuple[tuple["Step", ...], ...]


Step: TypeAlias = Launch | Copy | Repeat | While | Case


@dataclass(frozen=True, slots=True)
class Script:
    """If the program has a check, its i32 status is one more OUTPUT after the results."""

    functions: tuple[Function, ...]
    steps: tuple[Step, ...]
    arena_bytes: int


def to_json(script: Script) -> Any:
    """Lists, strings and integers, which `json` can write."""
    numbers = {function: at for at, function in enumerate(script.functions)}

    def buffer(x: Buffer) -> list[object]:
        return [x.space.name, x.at, x.nbytes]

    def block(steps: tuple[Step, ...]) -> list[object]:
        return [step(x) for x in steps]

    def step(x: Step) -> list[object]:
        match x:
            case Launch():
                return ["launch", numbers[x.function], [buffer(each) for each in x.buffers]]
            case Copy():
                return ["copy", buffer(x.source), buffer(x.destination)]
            case Repeat():
                return ["repeat", x.count, block(x.body)]
            case While():
                return ["while", block(x.condition), buffer(x.flag), block(x.body)]
            case Case():
                return ["case", buffer(x.index), [block(each) for each in x.branches]]

    return [[list(astuple(x)) for x in script.functions], block(script.steps), script.arena_bytes]


def from_json(data: Any) -> Script:
    """Raises ValueError if `data` is not what `to_json` gives."""

    def buffer(x: Any) -> Buffer:
        space, at, nbytes = x
        return Buffer(Space[space], int(at), int(nbytes))

    def block(steps: Any) -> tuple[Step, ...]:
        return tuple(map(step, steps))

    def step(x: Any) -> Step:
        match x:
            case ["launch", int(number), buffers]:
                return Launch(functions[number], tuple(map(buffer, buffers)))
            case ["copy", source, destination]:
                return Copy(buffer(source), buffer(destination))
            case ["repeat", int(count), body]:
                return Repeat(count, block(body))
            case ["while", condition, flag, body]:
                return While(block(condition), buffer(flag), block(body))
            case ["case", index, branches]:
                return Case(buffer(index), tuple(map(block, branches)))
        raise ValueError("not a step of a script")

    try:
        listed, steps, arena_bytes = data
        functions = tuple(Function(str(name), *map(int, sizes)) for name, *sizes in listed)
        return Script(functions, block(steps), int(arena_bytes))
    except (TypeError, LookupError) as error:
        raise ValueError("not a script") from error
