"""The LLVM text of the functions that C calls. They check their arguments and run the JIT's own entry.

The tables that entry takes are filled on the stack. A static table of pointers would need relocations, and
so writable memory.
"""

from collections.abc import Sequence

from tensorweld.aot.interface import Entry, Interface, Status
from tensorweld.runtime import abi
from tensorweld.target.cpu import Target

# The two functions that `abi` asks for, and then the host's parallel-for, its pool and the thread count.
_CONTEXT = "{ptr, ptr, ptr, ptr, i32}"

# The host's threads may be in any floating-point mode, so each task sets its own. Nothing polls.
SERVICES = f"""
define internal void @aot.task(ptr %job, i64 %begin, i64 %end, i64 %worker) #0 {{
  %task = load ptr, ptr %job
  %closure.at = getelementptr ptr, ptr %job, i32 1
  %closure = load ptr, ptr %closure.at
  %mode = call i64 @float_mode.enter()
  call void %task(ptr %closure, i64 %begin, i64 %end, i64 %worker)
  call i64 @float_mode.leave(i64 %mode)
  ret void
}}

define internal void @aot.parallel_for(ptr %context, ptr %task, ptr %closure, i64 %count) #0 {{
  %job = alloca [2 x ptr]
  %threads.at = getelementptr {_CONTEXT}, ptr %context, i32 0, i32 4
  %threads = load i32, ptr %threads.at
  %wide = zext i32 %threads to i64
  %few = icmp slt i64 %count, %wide
  %wanted = select i1 %few, i64 %count, i64 %wide
  %shared = icmp sgt i64 %wanted, 1
  br i1 %shared, label %together, label %alone
alone:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  ret void
together:
  %host.at = getelementptr {_CONTEXT}, ptr %context, i32 0, i32 2
  %host = load ptr, ptr %host.at
  %pool.at = getelementptr {_CONTEXT}, ptr %context, i32 0, i32 3
  %pool = load ptr, ptr %pool.at
  %workers = trunc i64 %wanted to i32
  store ptr %task, ptr %job
  %closure.at = getelementptr ptr, ptr %job, i32 1
  store ptr %closure, ptr %closure.at
  call void %host(ptr %pool, ptr @aot.task, ptr %job, i64 %count, i32 signext %workers)
  ret void
}}
"""


def attributes(target: Target) -> str:
    """Apple's ABI demands frame pointers."""
    frames = '"frame-pointer"="non-leaf"' if target.object_format == "macho" else ""
    return f"attributes #0 = {{ nounwind {frames} }}"


def inner_name(entry: Entry) -> str:
    """What the JIT's entry is renamed to."""
    return f"{entry.prefix}.program"


def refuse_if(condition: str, status: str, then: str) -> str:
    return f"  br i1 {condition}, label %not.{then}, label %{then}\nnot.{then}:\n  ret i32 {status}\n{then}:"


def entry_functions(interface: Interface, entry: Entry, offsets: Sequence[int]) -> str:
    """`offsets` are those of the entry's weights in the image."""
    prefix, word = entry.prefix, f"i{interface.target.pointer_bytes * 8}"
    count = max(1, len(offsets))
    table = ", ".join(f"{word} {offset}" for offset in offsets or [0])
    context = enumerate(["ptr @aot.parallel_for", "ptr null", "ptr %host", "ptr %pool"])
    fields = "\n".join(
        f"  %field{at} = getelementptr {_CONTEXT}, ptr %context, i32 0, i32 {at}\n"
        f"  store {value}, ptr %field{at}"
        for at, value in [*context, (4, "i32 %used")]
    )
    return f"""
@{prefix}.offsets = private constant [{count} x {word}] [{table}]
declare i32 @{inner_name(entry)}(ptr, ptr, ptr, ptr, ptr)

define dso_local signext i32 @{prefix}_run(ptr %inputs, ptr %outputs, ptr %scratch) #0 {{
  %status = call signext i32 @{prefix}_run_parallel(
    ptr %inputs, ptr %outputs, ptr %scratch, i32 signext 1, ptr null, ptr null)
  ret i32 %status
}}

define dso_local signext i32 @{prefix}_run_parallel(
    ptr %inputs, ptr %outputs, ptr %scratch, i32 signext %threads, ptr %host, ptr %pool) noinline #0 {{
  %context = alloca {_CONTEXT}
  %weights = alloca [{count} x ptr]
{_check_scratch(word) if entry.scratch_bytes else ""}
  %none = icmp slt i32 %threads, 1
  %several = icmp sgt i32 %threads, 1
  %hostless = icmp eq ptr %host, null
  %stranded = and i1 %several, %hostless
  %bad.threads = or i1 %none, %stranded
{refuse_if("%bad.threads", str(Status.BAD_THREADS), "threaded")}
{_find_image(interface, entry)}
  br label %start
start:
  br label %fill
fill:
  %index = phi {word} [0, %start], [%next, %fill]
  %offset.at = getelementptr {word}, ptr @{prefix}.offsets, {word} %index
  %offset = load {word}, ptr %offset.at
  %weight = getelementptr i8, ptr %image, {word} %offset
  %weight.at = getelementptr ptr, ptr %weights, {word} %index
  store ptr %weight, ptr %weight.at
  %next = add {word} %index, 1
  %more = icmp ult {word} %next, {count}
  br i1 %more, label %fill, label %run
run:
  %many = icmp sgt i32 %threads, {entry.max_threads}
  %used = select i1 %many, i32 {entry.max_threads}, i32 %threads
{fields}
  %mode = call i64 @float_mode.enter()
  %inner = call i32 @{inner_name(entry)}(ptr %inputs, ptr %outputs, ptr %weights, ptr %scratch, ptr %context)
  call i64 @float_mode.leave(i64 %mode)
{_return_status(entry)}
}}
"""


def _check_scratch(word: str) -> str:
    return f"""
  %address = ptrtoint ptr %scratch to {word}
  %low = and {word} %address, {abi.ALIGNMENT - 1}
  %misaligned = icmp ne {word} %low, 0
  %null = icmp eq ptr %scratch, null
  %bad.scratch = or i1 %misaligned, %null
{refuse_if("%bad.scratch", str(Status.BAD_SCRATCH), "aligned")}"""


def _find_image(interface: Interface, entry: Entry) -> str:
    if not interface.has_weights_file:
        return "  %image = getelementptr i8, ptr @aot.weights, i32 0"
    return f"""
  %image.at = getelementptr ptr, ptr %inputs, i32 {len(entry.inputs)}
  %image = load ptr, ptr %image.at
  %verdict = call i32 @aot.check_header(ptr %image)
  %bad.image = icmp ne i32 %verdict, 0
{refuse_if("%bad.image", "%verdict", "known")}"""


def _return_status(entry: Entry) -> str:
    """As in `ops.Check`, a number out of range picks the last failure."""
    if not entry.failures:
        return f"  ret i32 {Status.OK}"
    return f"""
  %number = sub i32 %inner, {abi.STATUS_INTERRUPTED + 1}
  %listed = icmp ult i32 %number, {len(entry.failures)}
  %failure = select i1 %listed, i32 %number, i32 {len(entry.failures) - 1}
  %failed = add i32 %failure, {entry.first_failure}
  %passed = icmp eq i32 %inner, {abi.STATUS_OK}
  %status = select i1 %passed, i32 {Status.OK}, i32 %failed
  ret i32 %status"""
