"""The LLVM text of the functions that C calls. They check their arguments and run the JIT's own entry.

The tables that entry takes are filled on the stack. A static table of pointers would need relocations, and
so writable memory.
"""

from collections.abc import Sequence

from tensorweld.aot.interface import CHECKSUM_AT, HEADER, VERSION_AT, Entry, Interface, Status
from tensorweld.runtime import abi
from tensorweld.target import Target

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


# The LLVM text of the functions that check an image of the weights.

_POLYNOMIAL = 0xEDB88320
_LARGE = 1 << 20  # An image of this size repays 3 KB more of tables, to be read four bytes at a time.


def byte_string(data: bytes) -> str:
    return f'[{len(data)} x i8] c"' + "".join(f"\\{byte:02X}" for byte in data) + '"'


def embedded_checker(interface: Interface) -> str:
    return f"""{_check_contents(interface)}
define dso_local signext i32 @{interface.checker}() #0 {{
  %status = call i32 @aot.check_contents(ptr @aot.weights)
  ret i32 %status
}}
"""


def file_checker(interface: Interface, header: bytes) -> str:
    """`header` is that of the object's own file."""
    word = f"i{interface.target.pointer_bytes * 8}"
    return f"""{_check_contents(interface)}{_check_header(word, header)}
define dso_local signext i32 @{interface.checker}(ptr %image, {word} %size) #0 {{
  %short = icmp ult {word} %size, {HEADER.size}
{refuse_if("%short", str(Status.WEIGHTS_SIZE), "headed")}
  %verdict = call i32 @aot.check_header(ptr %image)
  %unknown = icmp ne i32 %verdict, 0
{refuse_if("%unknown", "%verdict", "known")}
  %missized = icmp ne {word} %size, {interface.weights_bytes}
{refuse_if("%missized", str(Status.WEIGHTS_SIZE), "whole")}
  %status = call i32 @aot.check_contents(ptr %image)
  ret i32 %status
}}
"""


def _check_header(word: str, header: bytes) -> str:
    """Every run does this, so the wrong file never gives a wrong answer."""
    return f"""
@aot.header = private constant {byte_string(header)}

define internal i32 @aot.check_header(ptr %image) noinline #0 {{
  %address = ptrtoint ptr %image to {word}
  %low = and {word} %address, 7
  %misaligned = icmp ne {word} %low, 0
  %null = icmp eq ptr %image, null
  %unreadable = or i1 %misaligned, %null
{refuse_if("%unreadable", str(Status.NOT_WEIGHTS), "start")}
  br label %compare
compare:
  %index = phi i32 [0, %start], [%next, %same]
  %theirs.at = getelementptr i8, ptr %image, i32 %index
  %theirs = load i8, ptr %theirs.at
  %ours.at = getelementptr i8, ptr @aot.header, i32 %index
  %ours = load i8, ptr %ours.at
  %equal = icmp eq i8 %theirs, %ours
  br i1 %equal, label %same, label %differs
same:
  %next = add i32 %index, 1
  %more = icmp ult i32 %next, {HEADER.size}
  br i1 %more, label %compare, label %done
done:
  ret i32 {Status.OK}
differs:
  %in.magic = icmp ult i32 %index, {VERSION_AT}
  %in.version = icmp ult i32 %index, {CHECKSUM_AT}
  %later = select i1 %in.version, i32 {Status.WEIGHTS_VERSION}, i32 {Status.OTHER_WEIGHTS}
  %status = select i1 %in.magic, i32 {Status.NOT_WEIGHTS}, i32 %later
  ret i32 %status
}}
"""


def _check_contents(interface: Interface) -> str:
    word, size = f"i{interface.target.pointer_bytes * 8}", interface.weights_bytes
    step = 4 if size >= _LARGE else 1
    table = _crc_table(step)
    lookups = "".join(
        f"""
  %shifted{byte} = lshr i32 %mixed, {8 * byte}
  %byte{byte} = and i32 %shifted{byte}, 255
  %row{byte} = add i32 %byte{byte}, {256 * (step - 1 - byte)}
  %term{byte}.at = getelementptr i32, ptr @aot.crc_table, i32 %row{byte}
  %term{byte} = load i32, ptr %term{byte}.at
  %sum{byte + 1} = xor i32 %sum{byte}, %term{byte}"""
        for byte in range(step)
    )
    return f"""
@aot.crc_table = private constant [{len(table)} x i32] [{", ".join(f"i32 {x}" for x in table)}]

define internal i32 @aot.check_contents(ptr %image) noinline #0 {{
start:
  br label %test
test:
  %index = phi {word} [{HEADER.size}, %start], [%next, %add]
  %crc = phi i32 [-1, %start], [%sum{step}, %add]
  %more = icmp ult {word} %index, {size}
  br i1 %more, label %add, label %done
add:
  %data.at = getelementptr i8, ptr %image, {word} %index
  %data = load i{8 * step}, ptr %data.at
  %wide = {"zext i8" if step == 1 else "bitcast i32"} %data to i32
  %mixed = xor i32 %crc, %wide
  %sum0 = {"lshr i32 %crc, 8" if step == 1 else "and i32 %crc, 0"}{lookups}
  %next = add {word} %index, {step}
  br label %test
done:
  %actual = xor i32 %crc, -1
  %expected.at = getelementptr i8, ptr %image, i32 {CHECKSUM_AT}
  %expected = load i32, ptr %expected.at
  %intact = icmp eq i32 %actual, %expected
  %status = select i1 %intact, i32 {Status.OK}, i32 {Status.DAMAGED_WEIGHTS}
  ret i32 %status
}}
"""


def _crc_table(rows: int) -> list[int]:
    """Entry `256 * n + b` is what the byte b adds to a CRC when n more bytes follow it."""
    table, row = [], list(range(256))
    for _ in range(rows):
        for _ in range(8):
            row = [x >> 1 ^ _POLYNOMIAL * (x & 1) for x in row]
        table += row
    return table
