"""A small structured language over llvmlite.ir, for the native code around a program.

A value is a word: an integer as wide as a pointer, which serves for both. On every supported host they travel
in the same registers, so a C function is just an address. Code for other targets gives each function a
signature, such as "i32 ptr word": the result and then the parameters. Indentation mirrors the control flow:

    def total(b: Builder, values: Word, count: Word) -> Word:
        result = b.variable(0)
        with b.loop(count) as index:
            result.set(result.get() + values[index * WORD])
        return result.get()
"""

import ctypes
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Final, NamedTuple, TypeAlias, Union

from llvmlite import ir

WORD: Final = 8  # Bytes, on a host.
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

Operand: TypeAlias = Union["Word", int]
Body: TypeAlias = Callable[..., Operand | None]
"""Emits a function, given a Builder and a Word for each parameter, and gives its result."""


class _Register(NamedTuple):
    """Where native code finds the floating-point mode. The first two are LLVM's intrinsics."""

    read: str
    write: str
    type: str  # Of what they give and take. With "ptr", both go through an i32 in memory.
    controls: int  # The bits that say how to round, flush and trap.
    default: int  # Their values.


# WebAssembly has only the one mode.
_REGISTERS: Final[Mapping[str, _Register]] = {
    "x86_64": _Register("llvm.x86.sse.stmxcsr", "llvm.x86.sse.ldmxcsr", "ptr", 0xFFC0, 0x1F80),
    "aarch64": _Register("llvm.aarch64.get.fpcr", "llvm.aarch64.set.fpcr", "i64", 0x07C8_9F07, 0),
    "thumbv7em": _Register("llvm.arm.get.fpscr", "llvm.arm.set.fpscr", "i32", 0x07C0_0000, 0),
    "riscv64": _Register("llvm.get.rounding", "llvm.set.rounding", "i32", 7, 1),
}


def _arithmetic(instruction: str) -> Callable[["Word", Operand], "Word"]:
    def emit(self: "Word", other: Operand) -> "Word":
        b = self.builder
        return Word(b, getattr(b.ir, instruction)(self.value, b.value(other, self.value.type)))

    return emit


def _comparison(operator: str, instruction: str = "icmp_signed") -> Callable[["Word", Operand], "Word"]:
    def emit(self: "Word", other: Operand) -> "Word":
        b = self.builder
        return Word(b, getattr(b.ir, instruction)(operator, self.value, b.value(other, self.value.type)))

    return emit


@dataclass(frozen=True, slots=True, eq=False)
class Word:
    """A signed integer, an address or a comparison's result. `address[offset]` counts in bytes."""

    builder: "Builder"
    value: ir.Value

    __add__ = _arithmetic("add")
    __sub__ = _arithmetic("sub")
    __mul__ = _arithmetic("mul")
    __floordiv__ = _arithmetic("udiv")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    below = _comparison("<", "icmp_unsigned")
    equals = _comparison("==")
    differs = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a Word has no value until the code runs: use Builder.when")

    def __getitem__(self, offset: Operand) -> "Word":
        return self.load(offset, self.builder.module.word.width)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        self.builder.ir.store(self.builder.value(value), self._pointer(offset))

    def load(self, offset: Operand, bits: int) -> "Word":
        """An integer of this width, which arithmetic on it keeps."""
        return Word(self.builder, self.builder.ir.load(self._pointer(offset, ir.IntType(bits))))

    def store(self, offset: Operand, value: "Word") -> None:
        """An integer of any width."""
        self.builder.ir.store(value.value, self._pointer(offset, value.value.type))

    def load_int(self, offset: Operand) -> "Word":
        """Load a 32-bit C int."""
        return self.load(offset, 32).as_int()

    def as_int(self) -> "Word":
        """The C int that a function returned, as a word. The upper half of its register is arbitrary."""
        return self.resized(32).resized(self.builder.module.word.width)

    def resized(self, bits: int) -> "Word":
        emit = self.builder.ir.sext if bits > self.value.type.width else self.builder.ir.trunc
        return Word(self.builder, emit(self.value, ir.IntType(bits)))

    def load_atomic(self, offset: Operand) -> "Word":
        return Word(self.builder, self.builder.ir.load_atomic(self._pointer(offset), "seq_cst", WORD))

    def publish(self, offset: Operand, value: Operand) -> None:
        """Store with release ordering: whoever sees the value also sees everything written before it."""
        self.builder.ir.store_atomic(self.builder.value(value), self._pointer(offset), "release", WORD)

    def exchange(self, offset: Operand, value: Operand) -> "Word":
        """Store atomically, and give the old value."""
        return self._update("xchg", offset, value)

    def fetch_subtract(self, offset: Operand, value: Operand) -> "Word":
        """Subtract atomically, and give the old value."""
        return self._update("sub", offset, value)

    def replace(self, offset: Operand, old: Operand, new: Operand) -> "Word":
        """Compare and swap, and say whether it did."""
        b = self.builder
        outcome = b.ir.cmpxchg(self._pointer(offset), b.value(old), b.value(new), "seq_cst")
        return Word(b, b.ir.extract_value(outcome, 1))

    def _update(self, operation: str, offset: Operand, value: Operand) -> "Word":
        b = self.builder
        return Word(b, b.ir.atomic_rmw(operation, self._pointer(offset), b.value(value), "seq_cst"))

    def _pointer(self, offset: Operand, pointee: ir.Type | None = None) -> ir.Value:
        address = self + offset if isinstance(offset, Word) or offset else self
        return self.builder.ir.inttoptr(address.value, (pointee or self.value.type).as_pointer())


@dataclass(frozen=True, slots=True)
class Variable:
    builder: "Builder"
    slot: ir.Value

    def get(self) -> Word:
        return Word(self.builder, self.builder.ir.load(self.slot))

    def set(self, value: Operand) -> None:
        self.builder.ir.store(self.builder.value(value, self.slot.allocated_type), self.slot)


class Builder:
    """Emits the body of one function."""

    def __init__(self, module: "Module", function: ir.Function) -> None:
        self.module = module
        entry, body = function.append_basic_block(), function.append_basic_block()
        self._entry = ir.IRBuilder(entry)
        self._entry.position_before(self._entry.branch(body))
        self.ir = ir.IRBuilder(body)
        self._loop_exits: list[ir.Block] = []

    def value(self, operand: Operand, type: ir.Type | None = None) -> ir.Value:
        """A number takes the type, which by default is that of a word."""
        return operand.value if isinstance(operand, Word) else (type or self.module.word)(int(operand))

    def word(self, constant: int, bits: int | None = None) -> Word:
        return Word(self, self.value(constant, bits and ir.IntType(bits)))

    def variable(self, initial: Operand) -> Variable:
        variable = Variable(self, self._entry.alloca(self.value(initial).type))
        variable.set(initial)
        return variable

    def stack(self, words: Operand, bits: int | None = None) -> Word:
        """The address of memory that lasts until the function returns."""
        place = self.ir if isinstance(words, Word) else self._entry
        return self.as_word(place.alloca(ir.IntType(bits) if bits else self.module.word, self.value(words)))

    def data(self, data: bytes, alignment: int = 1) -> Word:
        """The address of constant bytes."""
        module, type = self.module.ir, ir.ArrayType(_I8, len(data))
        variable = ir.GlobalVariable(module, type, module.get_unique_name("data"))
        variable.linkage, variable.global_constant = "private", True
        variable.initializer, variable.align = type(bytearray(data)), alignment
        return self.as_word(variable)

    def text(self, string: str) -> Word:
        return self.data(string.encode() + b"\0")

    def select(self, condition: Word, if_true: Operand, if_false: Operand) -> Word:
        type = next((x.value.type for x in (if_true, if_false) if isinstance(x, Word)), None)
        choices = self.value(if_true, type), self.value(if_false, type)
        return Word(self, self.ir.select(self._truth(condition), *choices))

    def minimum(self, x: Word, y: Operand) -> Word:
        return self.select(x < y, x, y)

    def maximum(self, x: Word, y: Operand) -> Word:
        return self.select(x > y, x, y)

    def floor_divide(self, x: Word, positive: Word) -> Word:
        flip = self.select(x < 0, self.word(-1, x.value.type.width), 0)  # Then x // y is ~(~x // y).
        return ((x ^ flip) // positive) ^ flip

    def call(self, function: Operand | Body | str, *arguments: Operand, signature: str = "") -> Word:
        """Call the C function at an address, a body, which is compiled once as a function, or a symbol."""
        if isinstance(function, Word | int):
            pointer = self.module.function_type(signature, len(arguments)).as_pointer()
            callee = self.ir.inttoptr(self.value(function), pointer)
        else:
            callee = self.module.function(function, signature)
        values = list(map(self._passed, arguments, callee.function_type.args))
        extended = {at: ("signext",) for at, x in enumerate(values) if x.type == _I32}
        return Word(self, self.ir.call(callee, values, arg_attrs=extended))

    def _passed(self, operand: Operand, type: ir.Type) -> ir.Value:
        if isinstance(type, ir.PointerType):
            return self.ir.inttoptr(self.value(operand), type)
        return operand.resized(type.width).value if isinstance(operand, Word) else type(int(operand))

    def as_word(self, value: ir.Value) -> Word:
        is_pointer = isinstance(value.type, ir.PointerType)
        return Word(self, self.ir.ptrtoint(value, self.module.word) if is_pointer else value)

    def address(self, function: Body | str) -> Word:
        return self.as_word(self.module.function(function))

    def external(self, home: str, name: str) -> Word:
        """An address that is found when the code is loaded, so that the code suits any process."""
        module, symbol = self.module.ir, f"{home}.{name}"
        return self.as_word(module.globals.get(symbol) or ir.GlobalVariable(module, _I8, symbol))

    def fence(self) -> None:
        """Finish earlier stores before starting later loads."""
        self.ir.fence("seq_cst")

    def pause(self) -> None:
        """Tell the processor that this is a spin loop."""
        if self.module.architecture == "x86_64":
            self.call("llvm.x86.sse2.pause", signature="void")
        else:
            self.call("llvm.aarch64.isb", 15, signature="void i32")

    def enter_ieee_mode(self) -> Word:
        """Set this thread's floating-point mode to the default, and give what `leave_ieee_mode` takes."""
        if (register := _REGISTERS.get(self.module.architecture)) is None:
            return self.word(0)
        self.module.define(partial(_enter_ieee_mode, register), "float_mode.enter", "i32")
        return self.call("float_mode.enter").as_int()

    def leave_ieee_mode(self, saved: Word) -> None:
        if register := _REGISTERS.get(self.module.architecture):
            self.module.define(partial(_leave_ieee_mode, register), "float_mode.leave", "void i32")
            self.call("float_mode.leave", saved)

    def give(self, result: Operand = 0) -> None:
        """Return from the function. This must be the last statement of its block."""
        type = self.ir.function.return_value.type
        if type == ir.VoidType():
            self.ir.ret_void()
        else:
            self.ir.ret(self._passed(result, type))

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        """Run the body if a comparison holds, or a word is not zero."""
        with self.ir.if_then(self._truth(condition)):
            yield

    @contextmanager
    def forever(self) -> Iterator[None]:
        start, end = self.ir.append_basic_block(), self.ir.append_basic_block()
        self.ir.branch(start)
        self.ir.position_at_end(start)
        self._loop_exits.append(end)
        yield
        self._loop_exits.pop()
        self.ir.branch(start)
        self.ir.position_at_end(end)

    def break_if(self, condition: Word) -> None:
        onward = self.ir.append_basic_block()
        self.ir.cbranch(self._truth(condition), self._loop_exits[-1], onward)
        self.ir.position_at_end(onward)

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0) -> Iterator[Word]:
        counter = self.variable(start)
        with self.forever():
            index = counter.get()
            self.break_if(index >= stop)
            yield index
            counter.set(index + 1)

    def _truth(self, condition: Word) -> ir.Value:
        return (condition.differs(0) if condition.value.type.width > 1 else condition).value


class Module:
    """Functions and constants for one target."""

    def __init__(self, triple: str, word_bytes: int = WORD) -> None:
        self.ir = ir.Module()
        self.ir.triple = triple
        self.architecture = triple.partition("-")[0].replace("arm64", "aarch64")
        self.word_bytes, self.word = word_bytes, ir.IntType(8 * word_bytes)

    def function_type(self, signature: str, arity: int = 0) -> ir.FunctionType:
        """With no signature, it takes `arity` words and gives one."""
        types = {"void": ir.VoidType(), "i32": _I32, "i64": _I64, "ptr": _I8.as_pointer(), "word": self.word}
        result, *parameters = (types[name] for name in signature.split() or ["word"] * (1 + arity))
        return ir.FunctionType(result, parameters)

    def function(self, which: Body | str, signature: str = "", arity: int = 0) -> ir.Function:
        """A symbol that is not in the module yet is declared."""
        if callable(which):
            return self.define(which, which.__name__)
        return self.ir.globals.get(which) or ir.Function(self.ir, self.function_type(signature, arity), which)

    def define(self, body: Body, name: str, signature: str = "") -> ir.Function:
        """Emits it only once."""
        function = self.function(name, signature, 0 if signature else body.__code__.co_argcount - 1)
        if function.is_declaration:
            function.linkage = "dso_local"
            function.attributes.add("nounwind")
            for x in (function.return_value, *function.args):
                if x.type == _I32:
                    x.add_attribute("signext")  # RISC-V's ABI demands it.
            b = Builder(self, function)
            result = body(b, *map(b.as_word, function.args))
            b.give(0 if result is None else result)
        return function


def _enter_ieee_mode(register: _Register, b: Builder) -> Word:
    """The register is slow to write, so in the usual mode it is only read."""
    if register.type == "ptr":
        b.call(register.read, slot := b.stack(1), signature="void ptr")
        mode = slot.load(0, 32)
    else:
        mode = b.call(register.read, signature=register.type).resized(32)
    with b.when((mode & register.controls).differs(register.default)):
        _write_mode(register, b, mode & ~register.controls | register.default)
    return mode


def _leave_ieee_mode(register: _Register, b: Builder, saved: Word) -> None:
    with b.when((saved & register.controls).differs(register.default)):
        _write_mode(register, b, saved)


def _write_mode(register: _Register, b: Builder, mode: Word) -> None:
    if register.type == "ptr":
        slot = b.stack(1)
        slot[0], mode = mode.as_int(), slot
    b.call(register.write, mode, signature=f"void {register.type}")


def keep_forever(value: object) -> None:
    """Leak a reference, so that not even the interpreter's shutdown frees `value`."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
