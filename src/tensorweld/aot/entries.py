"""The functions that C calls. They check their arguments and the weights, and run the JIT's own entry.

The tables that entry takes are filled on the stack. A static table of pointers would need relocations, and
so writable memory.
"""

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Final, NamedTuple

from tensorweld.aot.interface import CHECKSUM_AT, HEADER, VERSION_AT, Body, Entry, Interface, OpenSize, Status
from tensorweld.ir.sizes import Relation, compute
from tensorweld.runtime import abi
from tensorweld.runtime.builder import Builder, Module, Word
from tensorweld.runtime.sizing import Binding

# The words of a context: those of `abi`, with the host's parallel-for in place of the custom calls, and then
# that function's arguments.
_PARALLEL_FOR, _INTERRUPTED, _HOST, _SIZES, _POOL, _THREADS = _CONTEXT = range(6)
_SIZE_BYTES: Final = 8
_ENTRY: Final = "i32 ptr ptr ptr ptr ptr"
_TASK: Final = "void ptr i64 i64 i64"
_POLYNOMIAL: Final = 0xEDB88320
_LARGE: Final = 1 << 20  # An image of this size repays 3 KB more of tables, to be read four bytes at a time.


def entry_functions(interface: Interface, offsets: Sequence[Sequence[int]], header: bytes) -> str:
    """As LLVM text. `offsets` are those of each body's weights in the image.

    `header` is that of the object's own weights file. With none, the image is the symbol `aot.weights`.
    """
    target = interface.target
    frames = ['"frame-pointer"="non-leaf"'] * (target.object_format == "macho")  # Apple's ABI demands it.
    module = Module(target.triple, target.pointer_bytes, frames)
    module.define(_task, "aot.task", _TASK)
    module.define(_parallel_for, "aot.parallel_for", "void ptr ptr ptr i64")
    module.define(partial(_check_contents, interface.weights_bytes), "aot.check_contents", "i32 ptr")
    if header:
        module.define(partial(_check_header, header), "aot.check_header", "i32 ptr")
        module.define(partial(_check_file, interface.weights_bytes), interface.checker, "i32 ptr word")
    else:
        module.define(_check_embedded, interface.checker, "i32")
    tables = dict(zip((body.symbol for body in interface.bodies), offsets, strict=True))
    for entry in interface.entries:
        arrays = "i32 ptr ptr ptr" + " ptr" * (entry.sizes is not None)
        run_parallel = partial(_run_parallel, entry, tables, bool(header))
        module.define(run_parallel, f"{entry.run}_parallel", f"{arrays} i32 ptr ptr")
        module.define(partial(_run, entry), entry.run, arrays)
    return module.text()


def _run(entry: Entry, b: Builder, *arguments: Word) -> Word:
    return b.call(f"{entry.run}_parallel", *arguments, 1, 0, 0)


def _run_parallel(
    entry: Entry, offsets: Mapping[str, Sequence[int]], has_file: bool, b: Builder, *arguments: Word
) -> Word | Status:
    inputs, outputs, scratch, *sizes, threads, host, pool = arguments
    word = b.module.word_bytes
    if entry.scratch_bytes:
        _refuse(b, _is_unusable(scratch, abi.ALIGNMENT), Status.BAD_SCRATCH)
    _refuse(b, (threads < 1) | ((threads > 1) & host.equals(0)), Status.BAD_THREADS)
    image = inputs[len(entry.inputs) * word] if has_file else b.external("aot", "weights")
    if has_file:
        _require_header(b, image)
    context = b.stack(len(_CONTEXT))
    context[_PARALLEL_FOR * word] = b.address("aot.parallel_for")
    context[_INTERRUPTED * word] = 0  # Nothing polls.
    context[_HOST * word], context[_POOL * word] = host, pool
    weights = b.stack(max(1, *(len(offsets[body.symbol]) for body in entry.bodies)))

    def enter(body: Body) -> Word:
        _point_to_weights(b, weights, image, offsets[body.symbol])
        context[_THREADS * word] = b.minimum(threads, body.max_threads).as_int()
        mode = b.enter_ieee_mode()
        status = b.call(body.symbol, inputs, outputs, weights, scratch, context, signature=_ENTRY)
        b.leave_ieee_mode(mode)
        return status

    if entry.sizes is None:
        return _verdict(b, entry.bodies[0], enter(entry.bodies[0]))
    given = _given_sizes(b, entry.sizes, sizes[0])
    for body in entry.bodies:
        _try_sized(b, entry, body, _Sizes(sizes[0], given), context, enter)
    return Status.BAD_SIZE


def _point_to_weights(b: Builder, pointers: Word, image: Word, offsets: Sequence[int]) -> None:
    if offsets:
        word = b.module.word_bytes
        table = b.data(b"".join(offset.to_bytes(word, "little") for offset in offsets), word)
        with _steps(b, len(offsets)) as index:
            pointers[index * word] = image + table[index * word]


def _verdict(b: Builder, body: Body, status: Word) -> Word:
    if not body.failures:
        return b.word(Status.OK)
    # As in `ops.Check`, a number out of range picks the last failure.
    number, count = status - (abi.STATUS_INTERRUPTED + 1), len(body.failures)
    failure = b.select(number.below(count), number, count - 1) + body.first_failure
    return b.select(status.equals(abi.STATUS_OK), Status.OK, failure)


class _Sizes(NamedTuple):
    """The caller's table. The program has another, with an entry for each of its symbols."""

    address: Word
    given: Mapping[int, Word]  # Those of the inputs, by index.


def _given_sizes(b: Builder, sizes: Sequence[OpenSize], address: Word) -> dict[int, Word]:
    """Once they are in their ranges, no formula of them can overflow."""
    if sizes:
        _refuse(b, address.equals(0), Status.BAD_SIZE)
    given = {index: address.load(_SIZE_BYTES * index, 64) for index, x in enumerate(sizes) if x.is_input}
    for index, size in given.items():
        _refuse(b, (size < sizes[index].least) | (size > sizes[index].most), Status.BAD_SIZE)
    return given


def _try_sized(
    b: Builder, entry: Entry, body: Body, sizes: _Sizes, context: Word, enter: Callable[[Body], Word]
) -> None:
    """Returns from the function if this body serves the call."""
    binding = body.binding or Binding((), {}, (), {})
    table = context[_SIZES * b.module.word_bytes] = b.stack(max(1, len(binding.symbols)), 64)

    def value(size: int) -> Word:
        return compute(
            size,
            lambda x: b.word(x, 64),
            lambda x: table.load(_SIZE_BYTES * x.number, 64),
            b.floor_divide,
            b.maximum,
        )

    def dimension(at: int, axis: int) -> Word:
        index = entry.inputs[at].indices[axis]
        return b.word(entry.inputs[at].type.shape[axis], 64) if index is None else sizes.given[index]

    for symbol, place in binding.places.items():
        table.store(_SIZE_BYTES * symbol.number, dimension(*place))
    tests = [_holds(value(x.size), x.relation) for x in binding.requirements()]
    formulas = [body.types[x.port].shape[x.axis] for x in entry.sizes or ()]
    tests += [value(formulas[index]).equals(size) for index, size in sizes.given.items()]
    with b.when(functools.reduce(operator.and_, tests, b.word(1, 1))):
        status = enter(body)
        with b.when(status.equals(abi.STATUS_OK)):
            for index in range(len(sizes.given), len(formulas)):
                sizes.address.store(_SIZE_BYTES * index, value(formulas[index]))
        with b.when(status.differs(abi.STATUS_OTHER_SIZES)):
            b.give(_verdict(b, body, status))


def _holds(size: Word, relation: Relation) -> Word:
    if relation is Relation.NOT_NEGATIVE:
        return size >= 0
    return size.equals(0) if relation is Relation.ZERO else size.differs(0)


def _refuse(b: Builder, condition: Word, status: Status | Word) -> None:
    with b.when(condition):
        b.give(status)


@contextmanager
def _steps(b: Builder, stop: int, start: int = 0, step: int = 1) -> Iterator[Word]:
    """A loop of at least one step. Tested at its end, it takes less code than `Builder.loop`."""
    counter = b.variable(start)
    with b.forever():
        yield counter.get()
        counter.set(counter.get() + step)
        b.break_if(counter.get().equals(stop))


def _is_unusable(address: Word, alignment: int) -> Word:
    return (address & alignment - 1).differs(0) | address.equals(0)


def _parallel_for(b: Builder, context: Word, task: Word, closure: Word, count: Word) -> None:
    word = b.module.word_bytes
    workers = b.minimum(count, context.load(_THREADS * word, 32).resized(64))
    with b.when(workers <= 1):
        b.call(task, closure, 0, count, 0, signature=_TASK)
        b.give()
    host, pool = context[_HOST * word], context[_POOL * word]
    job, run_task = b.stack(2), b.address("aot.task")
    job[0], job[word] = task, closure
    b.call(host, pool, run_task, job, count, workers, signature="void ptr ptr ptr i64 i32")


def _task(b: Builder, job: Word, begin: Word, end: Word, worker: Word) -> None:
    """The host's threads may be in any floating-point mode, so each task sets its own."""
    task, closure = job[0], job[b.module.word_bytes]
    mode = b.enter_ieee_mode()
    b.call(task, closure, begin, end, worker, signature=_TASK)
    b.leave_ieee_mode(mode)


def _check_embedded(b: Builder) -> Word:
    return b.call("aot.check_contents", b.external("aot", "weights"))


def _check_file(nbytes: int, b: Builder, image: Word, size: Word) -> Word:
    _refuse(b, size.below(HEADER.size), Status.WEIGHTS_SIZE)
    _require_header(b, image)
    _refuse(b, size.differs(nbytes), Status.WEIGHTS_SIZE)
    return b.call("aot.check_contents", image)


def _require_header(b: Builder, image: Word) -> None:
    """Every run does this, so the wrong file never gives a wrong answer."""
    verdict = b.call("aot.check_header", image)
    _refuse(b, verdict, verdict)


def _check_header(header: bytes, b: Builder, image: Word) -> Status:
    _refuse(b, _is_unusable(image, 8), Status.NOT_WEIGHTS)
    with _steps(b, HEADER.size) as at, b.when(image.load(at, 8).differs(b.data(header).load(at, 8))):
        later = b.select(at.below(CHECKSUM_AT), Status.WEIGHTS_VERSION, Status.OTHER_WEIGHTS)
        b.give(b.select(at.below(VERSION_AT), Status.NOT_WEIGHTS, later))
    return Status.OK


def _check_contents(nbytes: int, b: Builder, image: Word) -> Word:
    step = 4 if nbytes >= _LARGE else 1
    table = b.data(struct.pack(f"<{256 * step}I", *_crc_table(step)), 4)
    crc = b.variable(b.word(-1, 32))
    with b.when(b.word(nbytes - HEADER.size)), _steps(b, nbytes, HEADER.size, step) as at:
        mixed = crc.get() ^ image.load(at, 8 * step).resized(32)
        crc.set(crc.get() >> 8 if step == 1 else 0)
        for byte in range(step):
            row = (mixed >> 8 * byte & 255).as_int() + 256 * (step - 1 - byte)
            crc.set(crc.get() ^ table.load(row * 4, 32))
    return b.select((crc.get() ^ -1).equals(image.load(CHECKSUM_AT, 32)), Status.OK, Status.DAMAGED_WEIGHTS)


def _crc_table(rows: int) -> list[int]:
    """Entry `256 * n + b` is what the byte b adds to a CRC when n more bytes follow it."""
    table, row = [], list(range(256))
    for _ in range(rows):
        for _ in range(8):
            row = [x >> 1 ^ _POLYNOMIAL * (x & 1) for x in row]
        table += row
    return table
