"""Turns a compiled entry into a Python function."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from tensorweld.errors import ArgumentError, InternalError, LimitError, UnsupportedError
from tensorweld.ir.graph import Aliases
from tensorweld.ir.types import Array, TensorType
from tensorweld.runtime.abi import ALIGNED_RESULT_BYTES, STATUS_INTERRUPTED, CallSite
from tensorweld.runtime.arguments import check_arguments, dense
from tensorweld.runtime.loader import LoadedCode
from tensorweld.runtime.native.buffers import BufferPools
from tensorweld.runtime.native.pool import pooled_for
from tensorweld.runtime.native.records import Program, Tables, Tensor
from tensorweld.runtime.native.trampoline import trampoline
from tensorweld.runtime.native.trials import with_trials
from tensorweld.runtime.os.machine import MAX_THREADS

if TYPE_CHECKING:
    from tensorweld.ir import ops

USE_LESS = "use smaller inputs, or drop arrays that are no longer needed"
_ADDRESSABLE_BYTES = 1 << 62


def native_function(
    code: LoadedCode,
    symbol: str,
    *,
    inputs: Sequence[TensorType],
    outputs: Sequence[TensorType],
    weights: Sequence[Array],
    scratch_bytes: int,
    threads: int,
    release_gil: bool,
    aliases: Aliases = (),
    check: "ops.Check | None" = None,
    calls: Sequence[CallSite] = (),
    has_trials: bool = False,
) -> Callable[..., tuple[Array, ...]]:
    """A builtin function that checks its arguments and runs `symbol`, an entry as `abi` describes.

    It owns the code, the weights and its memory, and frees them when it is dropped. Any number of
    threads may call it at once. Without `release_gil`, a call holds the GIL unless a loop in it runs long.
    A result in `aliases` is its argument, or a copy of that if it cannot safely be written.
    If it `has_trials`, it uses its threads only while they are seen to gain.
    """
    result_bytes = sum(output.nbytes for output in outputs)
    out_of_memory = _out_of_memory(scratch_bytes, result_bytes)
    if scratch_bytes + result_bytes >= _ADDRESSABLE_BYTES:
        raise LimitError(out_of_memory)
    tables = Tables()
    written, pools = dict(aliases), BufferPools(tables, scratch_bytes, [x.nbytes for x in outputs])
    donated = frozenset(written.values())
    arguments = (_tensor(tables, x, 0, at if at in donated else -1) for at, x in enumerate(inputs))
    results = (_result(tables, x, pools, written.get(at, -1)) for at, x in enumerate(outputs))
    fields = entry_fields(tables, code, symbol, weights, threads, check, calls, has_trials) | {
        Program.INPUT_COUNT: len(inputs),
        Program.INPUTS: tables.words(arguments),
        Program.OUTPUT_COUNT: len(outputs),
        Program.OUTPUTS: tables.words(results),
        Program.SCRATCH: pools.scratch,
        Program.RELEASE_GIL: release_gil,
        Program.CONVERT: tables.keep(functools.partial(convert, tuple(inputs), donated)),
        Program.OUT_OF_MEMORY: tables.keep(out_of_memory),
    }
    return trampoline().bind((tables.record(Program, fields), tables))


def entry_fields(
    tables: Tables,
    code: LoadedCode,
    symbol: str,
    weights: Sequence[Array],
    threads: int,
    check: "ops.Check | None" = None,
    calls: Sequence[CallSite] = (),
    has_trials: bool = False,
) -> dict[Program, int]:
    """Those of a Program that do not depend on its arguments and results."""
    _check_threads(threads)
    tables.keep(code)
    weights = [dense(weight) for weight in weights]
    tables.keep(weights)
    fields = {
        Program.ENTRY: code.address(symbol),
        Program.WEIGHTS: tables.words(weight.ctypes.data for weight in weights),
        Program.THREADS: threads,
        Program.PARALLEL_FOR: pooled_for() if threads > 1 else trampoline().serial_for,
        Program.CALLS: tables.words(word for site in calls for word in _resolved(tables, *site)),
        Program.FAIL: tables.keep(functools.partial(_fail, check)),
    }
    return with_trials(tables, fields) if has_trials else fields


def _resolved(tables: Tables, target: str, attributes: Sequence[int]) -> tuple[int, int]:
    """The function and the state of a custom call. Each family's code is loaded only if it is wanted."""
    from tensorweld.ir.ops.effects import DRAW  # A program from the cache seldom needs the ops.

    attributes = list(map(int, attributes))  # A symbolic size is refused now, and not during a call.
    match target.partition(".")[0]:
        case "python" if target.startswith(DRAW):
            from tensorweld.runtime.native.draws import resolve
        case "python":
            from tensorweld.runtime.native.callbacks import resolve
        case "mpi":
            from tensorweld.runtime.mpi.job import resolve
        case _:
            raise UnsupportedError(f"the program makes a custom call to {target!r}, which is not known")
    return resolve(tables, target, attributes)


def _check_threads(threads: int) -> None:
    if not 1 <= threads <= MAX_THREADS:
        raise ArgumentError(f"cannot run on {threads} threads", fix=f"ask for 1 to {MAX_THREADS} threads")


def _out_of_memory(scratch_bytes: int, result_bytes: int) -> str:
    problem = (
        f"out of memory: a call needs {scratch_bytes:,} bytes of scratch "
        f"and {result_bytes:,} bytes for its results"
    )
    return str(LimitError(problem, fix=USE_LESS))


def _result(tables: Tables, tensor: TensorType, pools: BufferPools, alias: int) -> int:
    pool = pools.for_result(tables, tensor.nbytes) if tensor.nbytes >= ALIGNED_RESULT_BYTES else 0
    return _tensor(tables, tensor, pool, alias)


def _tensor(tables: Tables, tensor: TensorType, pool: int, alias: int) -> int:
    return tensor_record(tables, tensor, tables.words(tensor.shape), tensor.nbytes, pool, alias)


def tensor_record(tables: Tables, tensor: TensorType, shape: int, nbytes: int, pool: int, alias: int) -> int:
    fields = {
        Tensor.DTYPE: tables.keep(tensor.dtype.numpy),
        Tensor.RANK: tensor.rank,
        Tensor.SHAPE: shape,
        Tensor.BUFFER_POOL: pool,
        Tensor.NBYTES: nbytes,
        Tensor.ALIAS: alias,
    }
    return tables.record(Tensor, fields)


def convert(types: Sequence[TensorType], donated: frozenset[int], *arguments: object) -> tuple[Array, ...]:
    arrays = check_arguments(types, arguments)
    for at in donated:
        array, others = arrays[at], arrays[:at] + arrays[at + 1 :]
        if not array.flags.writeable or any(np.may_share_memory(array, other) for other in others):
            arrays[at] = array.copy()
    return tuple(arrays)


def _fail(check: "ops.Check | None", status: int) -> NoReturn:
    if check is None or not check.failures:
        raise InternalError("the compiled code returned an unexpected status")
    raise check.failure(status - STATUS_INTERRUPTED).error()
