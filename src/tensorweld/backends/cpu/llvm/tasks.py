"""The tasks through which a thread runs some calls of a procedure, or some steps of a shared loop.

The steps are the same code as on one thread, but they get a context of their own. It has a copy of the
table of sizes, since a step may set some. Its parallel-for runs all the tasks on the spot. And it reports an
interrupt once an earlier step has failed, since Python would not have got this far.

The closure has the real context, the threads' scratch, the failure word, and then the steps' pointers. The
failure word is the least of `begin << 32 | status` over the tasks that have failed.
"""

from typing import Final

from tensorweld.backends.cpu.llvm.writer import FunctionWriter, ModuleWriter
from tensorweld.runtime import abi

_STATUS_BITS: Final = 32
NO_FAILURE: Final = -1 << _STATUS_BITS  # The greatest word whose status is 0.

_OUTER, _FAILURE, _BEGIN, _CONTEXT_BYTES = 32, 40, 48, 56  # Offsets after those that the ABI gives.
_CLOSURE_HEAD: Final = 3


def define_task(module: ModuleWriter, steps: str, pointers: int, stride: int | None, symbols: int) -> str:
    """`steps` is `i32 (context, scratch, begin, end, pointers...)`. A stride of None is in the scratch."""
    w = FunctionWriter(module)
    outer, locals, failure, *passed = (
        _load(w, "ptr", "%closure", 8 * at) for at in range(_CLOSURE_HEAD + pointers)
    )
    offset = w.value(f"mul i64 %worker, {_load(w, 'i64', locals, -8) if stride is None else stride}")
    begin, context = (
        w.value(f"shl i64 %begin, {_STATUS_BITS}"),
        w.at_start(f"alloca [{_CONTEXT_BYTES} x i8], align 8"),
    )
    fields = {
        abi.CONTEXT_PARALLEL_FOR: f"ptr {serial_for(module)}",
        abi.CONTEXT_INTERRUPTED: f"ptr {_interrupted(module)}",
        _OUTER: f"ptr {outer}",
        _FAILURE: f"ptr {failure}",
        _BEGIN: f"i64 {begin}",
    }
    if symbols:
        table, source = w.at_start(f"alloca i64, i64 {symbols}"), _load(w, "ptr", outer, abi.CONTEXT_SIZES)
        w.intrinsic(
            "void",
            "memcpy.p0.p0.i64",
            ("ptr", table),
            ("ptr", source),
            ("i64", str(8 * symbols)),
            ("i1", "0"),
        )
        fields[abi.CONTEXT_SIZES] = f"ptr {table}"
    for at, field in fields.items():
        w.lines.append(f"store {field}, ptr {_at(w, context, at)}")
    scratch = w.value(f"getelementptr i8, ptr {locals}, i64 {offset}")
    arguments = [f"ptr {context}", f"ptr {scratch}", "i64 %begin", "i64 %end", *(f"ptr {x}" for x in passed)]
    status = w.value(f"call i32 {steps}({', '.join(arguments)})")
    word = w.value(f"or i64 {begin}, {w.value(f'zext i32 {status} to i64')}")
    w.lines.append(f"br i1 {w.value(f'icmp eq i32 {status}, {abi.STATUS_OK}')}, label %done, label %failed")
    w.label("failed")
    w.value(f"atomicrmw umin ptr {failure}, i64 {word} monotonic")
    w.lines += ["ret void", "done:", "ret void"]
    return _define(w, "void", "ptr %closure, i64 %begin, i64 %end, i64 %worker")


def procedure_task(module: ModuleWriter, function: str, types: list[str], place: int) -> str:
    """The closure has a word for each argument but the task's number, which goes at this place."""
    w = FunctionWriter(module)
    arguments = [f"{type} {_load(w, type, '%closure', 8 * at)}" for at, type in enumerate(types)]
    arguments.insert(place, "i64 %task")
    w.lines += [
        "br label %step",
        "step:",
        "%task = phi i64 [%begin, %start], [%next, %step]",
        f"call void {function}({', '.join(arguments)})",
        "%next = add i64 %task, 1",
        "%more = icmp slt i64 %next, %end",
        "br i1 %more, label %step, label %done",
        "done:",
        "ret void",
    ]
    return _define(w, "void", "ptr %closure, i64 %begin, i64 %end, i64 %worker")


def serial_for(module: ModuleWriter) -> str:
    w = FunctionWriter(module)
    w.lines.append(f"br i1 {w.value('icmp sgt i64 %count, 0')}, label %some, label %none")
    w.lines += [
        "some:",
        "call void %task(ptr %closure, i64 0, i64 %count, i64 0)",
        "ret void",
        "none:",
        "ret void",
    ]
    return _define(w, "void", "ptr %context, ptr %task, ptr %closure, i64 %count")


def _interrupted(module: ModuleWriter) -> str:
    w = FunctionWriter(module)
    outer = _load(w, "ptr", "%context", _OUTER)
    status = w.value(f"call i32 {_load(w, 'ptr', outer, abi.CONTEXT_INTERRUPTED)}(ptr {outer})")
    word = _load(w, "ptr", "%context", _FAILURE)
    w.lines.append(f"br i1 {w.value(f'icmp eq i32 {status}, 0')}, label %calm, label %interrupted")
    w.label("interrupted")  # This is less than the word of any failure, so it is what the program returns.
    w.lines += [f"store atomic i64 {abi.STATUS_INTERRUPTED}, ptr {word} monotonic, align 8", "ret i32 1"]
    w.label("calm")
    failure = w.value(f"load atomic i64, ptr {word} monotonic, align 8")
    is_moot = w.value(f"icmp ult i64 {failure}, {_load(w, 'i64', '%context', _BEGIN)}")
    w.lines.append(f"ret i32 {w.value(f'zext i1 {is_moot} to i32')}")
    return _define(w, "i32", "ptr %context")


def _at(w: FunctionWriter, base: str, offset: int) -> str:
    return w.value(f"getelementptr i8, ptr {base}, i64 {offset}")


def _load(w: FunctionWriter, type: str, base: str, offset: int) -> str:
    return w.value(f"load {type}, ptr {_at(w, base, offset)}")


def _define(w: FunctionWriter, returns: str, parameters: str) -> str:
    return w.module.define(f"define internal {returns} ", f"({parameters}) #0 {w.text()}", "task")
