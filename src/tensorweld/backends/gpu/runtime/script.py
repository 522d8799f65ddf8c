"""What the host does in a call of a GPU program, as plain data.

Buffers are INPUT, OUTPUT, WEIGHT or ARENA. A result that is written over an argument is that INPUT, and its
OUTPUT is never named.
"""

from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Final, TypeAlias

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


_RECORDS: Final = {x.__name__: x for x in (Buffer, Function, Launch, Copy, Repeat, While, Case, Script)}


def to_json(x: Any) -> Any:
    """A script, or part of one, as what `json` can write."""
    if isinstance(x, Space):
        return {"Space": x.name}
    if is_dataclass(x):
        return {type(x).__name__: [to_json(getattr(x, field.name)) for field in fields(x)]}
    return list(map(to_json, x)) if isinstance(x, tuple) else x


def from_json(data: Any) -> Script:
    if not isinstance(script := _decoded(data), Script):
        raise ValueError("not a script")
    return script


def _decoded(data: Any) -> Any:
    if isinstance(data, dict):
        ((kind, parts),) = data.items()
        return Space[parts] if kind == "Space" else _RECORDS[kind](*map(_decoded, parts))
    return tuple(map(_decoded, data)) if isinstance(data, list) else data
