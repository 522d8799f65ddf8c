"""Turns a compiled entry that has symbolic sizes into a Python function."""

import array
import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from tensorweld.errors import LimitError
from tensorweld.ir.graph import Aliases, Types
from tensorweld.ir.sizes import Symbol, estimate, substitute
from tensorweld.ir.types import Array, Shape, TensorType
from tensorweld.runtime import call
from tensorweld.runtime.arguments import shape_of
from tensorweld.runtime.builder import WORD
from tensorweld.runtime.native.buffers import SizedPools
from tensorweld.runtime.native.formulas import Formulas
from tensorweld.runtime.native.records import Program, Tables
from tensorweld.runtime.native.sized import Sized, sized_builtins
from tensorweld.runtime.sizing import Binding, Needs, call_bytes, is_late, reserved_bytes

_NEVER: Final = 1 << 62
_OUT_OF_MEMORY: Final = str(LimitError("out of memory for a call's scratch and results", fix=call.USE_LESS))


def sized_function(
    tables: Tables,
    entry: dict[Program, int],
    *,
    binding: Binding,
    needs: Needs,
    inputs: Types,
    outputs: Types,
    aliases: Aliases,
    brief_work: int,
) -> Callable[..., Any]:
    """As `call.native_function`, but it gives None for a call whose sizes the code is not for.

    `entry` is from `call.entry_fields`. A call whose work is no more than `brief_work` keeps the GIL.
    """
    formulas, pools, threads = Formulas(binding.symbols), SizedPools(tables), entry[Program.THREADS]
    for symbol, place in binding.places.items():
        formulas.read(symbol, place)
    for condition in binding.conditions(outputs, needs, threads):
        formulas.require(condition)

    def tensor(type: TensorType, pool: int = 0, alias: int = -1) -> int:
        nbytes = formulas.slot(type.nbytes) if pool or aliases else 0
        return call.tensor_record(tables, type, formulas.slots(type.shape), nbytes, pool, alias)

    written, donated = dict(aliases), frozenset(at for _, at in aliases)
    arguments = [tensor(x, 0, at if at in donated else -1) for at, x in enumerate(inputs)]
    reserved = [tensor(_bound(x), pools.new(tables)) if is_late(x) else 0 for x in outputs]
    results = {
        at: tensor(x, pools.new(tables), written.get(at, -1))
        for at, x in enumerate(outputs)
        if not is_late(x)
    }
    fields = {
        Sized.SCRATCH_BYTES: formulas.slot(needs.scratch_bytes(threads)),
        Sized.CALL_BYTES: formulas.slot(call_bytes(outputs, needs, threads)),
        Sized.WORK: formulas.slot(needs.work),
        Sized.BEFORE: tables.words(formulas.take_steps()),
    }
    results |= {at: tensor(x, pools.new(tables)) for at, x in enumerate(outputs) if is_late(x)}
    program = entry | {
        Program.INPUT_COUNT: len(inputs),
        Program.INPUTS: tables.words(arguments),
        Program.OUTPUT_COUNT: len(outputs),
        Program.OUTPUTS: tables.words(results[at] for at in range(len(outputs))),
        Program.SCRATCH: pools.scratch,
        Program.RELEASE_GIL: False,
        Program.CONVERT: tables.keep(functools.partial(_convert, binding, tuple(inputs), donated)),
        Program.OUT_OF_MEMORY: tables.keep(_OUT_OF_MEMORY),
    }
    table, record = array.array("q", formulas.table), array.array("q", [0] * len(Sized))
    _set_rooms(table, binding)
    replanner = binding.replanner
    fields |= {
        Sized.PROGRAM: tables.record(Program, program),
        Sized.TABLE: table.buffer_info()[0],
        Sized.TABLE_WORDS: len(table),
        Sized.LATEST: tables.words(table),
        Sized.AFTER: tables.words(formulas.take_steps()) if any(reserved) else 0,
        Sized.RESERVED: tables.words(reserved),
        Sized.BRIEF_WORK: brief_work,
        Sized.REPLANNED: tables.keep(replanner.calls if replanner else []),
        Sized.UNSAMPLED: replanner.interval if replanner else _NEVER,
        Sized.SAMPLE: tables.keep(functools.partial(_sample, binding, needs, record)),
        Sized.GROW: tables.keep(functools.partial(_grow, binding, table, record)),
        Sized.EMPTY_POOLS: tables.keep(pools.empty),
    }
    for field, value in fields.items():
        record[field // WORD] = value
    return sized_builtins().call((record.buffer_info()[0], tables))


def accepts(function: Any, inputs: Types, shapes: Sequence[Shape]) -> bool:
    """Whether a function from `sized_function` is for arguments of these shapes."""
    if [len(shape) for shape in shapes] != [x.rank for x in inputs]:
        return False
    arrays = [np.broadcast_to(False, shape) for shape in shapes]
    return bool(sized_builtins().accepts(function.__self__)(*arrays))


def most_scratch(function: Any) -> int:
    """The most bytes that a call of a function from `sized_function` has needed."""
    return ctypes.c_int64.from_address(function.__self__[0] + Sized.MOST_SCRATCH).value


def _bound(type: TensorType) -> TensorType:
    return TensorType(type.dtype, (reserved_bytes(type) // type.dtype.itemsize,))


def _convert(
    binding: Binding, types: Types, donated: frozenset[int], *arguments: object
) -> tuple[Array, ...] | None:
    shapes = [shape_of(x) for x in arguments]
    known = [
        shape for shape, x in zip(shapes, types, strict=False) if shape is not None and len(shape) == x.rank
    ]
    if not len(known) == len(arguments) == len(types):
        return None
    actual = [TensorType(x.dtype, shape) for x, shape in zip(types, known, strict=True)]
    return call.convert(actual, donated, *arguments)


def _values(binding: Binding, address: int) -> dict[Symbol, int]:
    words = (ctypes.c_int64 * len(binding.symbols)).from_address(address)
    return dict(zip(binding.symbols, words, strict=True))


def _sample(binding: Binding, needs: Needs, record: "array.array[int]", address: int) -> None:
    replanner = binding.replanner
    record[Sized.UNSAMPLED // WORD] = replanner.interval if replanner else _NEVER
    if replanner:
        values = _values(binding, address)
        replanner.sample(values, substitute(needs.work, values), estimate(needs.work))


def _grow(
    binding: Binding, table: "array.array[int]", record: "array.array[int]", address: int
) -> bool | None:
    has_grown = binding.grow(_values(binding, address))
    _set_rooms(table, binding)
    record[Sized.IS_LATEST_VALID // WORD] = False
    return has_grown or None


def _set_rooms(table: "array.array[int]", binding: Binding) -> None:
    for room, value in binding.rooms.items():
        table[room.number] = value
