"""The LLVM text of the functions that check an image of the weights."""

from tensorweld.aot.entries import refuse_if
from tensorweld.aot.interface import Interface, Status
from tensorweld.aot.weights import CHECKSUM_AT, HEADER, VERSION_AT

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
