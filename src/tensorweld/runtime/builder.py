"""A small structured language that writes LLVM IR, for the native code around a program.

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Final, NamedTuple, TypeAlias, Union

WORD: Final = 8  # Bytes, on a host.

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


def _arithmetic(instruction: str, result: str = "") -> Callable[["Word", Operand], "Word"]:
    def emit(self: "Word", other: Operand) -> "Word":
        b = self.builder
        return b.emit(result or self.type, f"{instruction} {self}, {b.value(other, self.type).name}")

    return emit


@dataclass(slots=True, eq=False)
class Word:
    """A signed integer, an address or a comparison's result. `address[offset]` counts in bytes.

    Its type and name are as LLVM spells them, and `str` gives both.
    """

    builder: "Builder"
    type: str
    name: str

    __add__ = _arithmetic("add")
    __sub__ = _arithmetic("sub")
    __mul__ = _arithmetic("mul")
    __floordiv__ = _arithmetic("udiv")
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and")
    __or__ = _arithmetic("or")
    __xor__ = _arithmetic("xor")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")
    __lt__ = _arithmetic("icmp slt", "i1")
    __le__ = _arithmetic("icmp sle", "i1")
    __gt__ = _arithmetic("icmp sgt", "i1")
    __ge__ = _arithmetic("icmp sge", "i1")
    below = _arithmetic("icmp ult", "i1")
    equals = _arithmetic("icmp eq", "i1")
    differs = _arithmetic("icmp ne", "i1")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def bits(self) -> int:
        return int(self.type[1:])

    def __bool__(self) -> bool:
        raise TypeError("a Word has no value until the code runs: use Builder.when")

    def __getitem__(self, offset: Operand) -> "Word":
        return self.load(offset, 8 * self.builder.module.word_bytes)

    def __setitem__(self, offset: Operand, value: Operand) -> None:
        self.store(offset, self.builder.value(value))

    def load(self, offset: Operand, bits: int) -> "Word":
        """An integer of this width, which arithmetic on it keeps."""
        return self.builder.emit(f"i{bits}", f"load i{bits}, {self.pointer(offset)}")

    def store(self, offset: Operand, value: "Word") -> None:
        """An integer of any width."""
        self.builder.emit("void", f"store {value}, {self.pointer(offset)}")

    def load_int(self, offset: Operand) -> "Word":
        """Load a 32-bit C int."""
        return self.load(offset, 32).as_int()

    def as_int(self) -> "Word":
        """The C int that a function returned, as a word. The upper half of its register is arbitrary."""
        return self.resized(32).resized(8 * self.builder.module.word_bytes)

    def resized(self, bits: int) -> "Word":
        return self.cast("sext" if bits > self.bits else "trunc", f"i{bits}")

    def cast(self, instruction: str, type: str) -> "Word":
        return self if type == self.type else self.builder.emit(type, f"{instruction} {self} to {type}")

    def load_atomic(self, offset: Operand) -> "Word":
        load = f"load atomic {self.type}, {self.pointer(offset)} seq_cst, align {WORD}"
        return self.builder.emit(self.type, load)

    def publish(self, offset: Operand, value: Operand) -> None:
        """Store with release ordering: whoever sees the value also sees everything written before it."""
        b = self.builder
        b.emit("void", f"store atomic {b.value(value)}, {self.pointer(offset)} release, align {WORD}")

    def exchange(self, offset: Operand, value: Operand) -> "Word":
        """Store atomically, and give the old value."""
        return self._update("xchg", offset, value)

    def fetch_subtract(self, offset: Operand, value: Operand) -> "Word":
        """Subtract atomically, and give the old value."""
        return self._update("sub", offset, value)

    def replace(self, offset: Operand, old: Operand, new: Operand) -> "Word":
        """Compare and swap, and say whether it did."""
        b = self.builder
        swap = f"cmpxchg {self.pointer(offset)}, {b.value(old)}, {b.value(new)} seq_cst seq_cst"
        return b.emit("i1", f"extractvalue {b.emit(f'{{{self.type}, i1}}', swap)}, 1")

    def _update(self, operation: str, offset: Operand, value: Operand) -> "Word":
        b = self.builder
        return b.emit(self.type, f"atomicrmw {operation} {self.pointer(offset)}, {b.value(value)} seq_cst")

    def pointer(self, offset: Operand = 0) -> "Word":
        """The address as a `ptr`, which only instructions and `as_word` take."""
        return (self + offset if isinstance(offset, Word) or offset else self).cast("inttoptr", "ptr")


@dataclass(frozen=True, slots=True)
class Variable:
    type: str
    slot: Word

    def get(self) -> Word:
        return self.slot.builder.emit(self.type, f"load {self.type}, {self.slot}")

    def set(self, value: Operand) -> None:
        b = self.slot.builder
        b.emit("void", f"store {b.value(value, self.type)}, {self.slot}")


@dataclass(slots=True)
class Function:
    """One with no lines is only declared."""

    name: str
    result: str
    parameters: list[str]
    attributes: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)

    def text(self, linkage: str = "dso_local") -> str:
        if not self.lines:
            return f'declare {self.result} @"{self.name}"({", ".join(self.parameters)})'
        result = "signext i32" if self.result == "i32" else self.result
        parameters = ", ".join(f"{_extended(type)} %p{at}" for at, type in enumerate(self.parameters))
        head = f'define {linkage} {result} @"{self.name}"({parameters}) {" ".join(self.attributes)} {{'
        return "\n".join([head, *self.lines, "}"])


def _extended(type: str) -> str:
    return "i32 signext" if type == "i32" else type  # RISC-V's ABI demands it.


class Builder:
    """Emits the body of one function."""

    def __init__(self, module: "Module", function: Function) -> None:
        self.module = module
        self.function = function
        self._lines = function.lines
        self._lines.append("start:")
        self._names = self._allocas = 0
        self._loop_exits: list[str] = []

    def emit(self, type: str, instruction: str) -> Word:
        """Adds any instruction, whose result has this type."""
        name = self._fresh()
        self._lines.append(instruction if type == "void" else f"%{name} = {instruction}")
        return Word(self, type, f"%{name}")

    def _fresh(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def value(self, operand: Operand, type: str = "") -> Word:
        """A number takes the type, which by default is that of a word."""
        if isinstance(operand, Word):
            return operand
        if type.startswith("<"):
            return Word(self, type, f"splat ({type.split()[-1][:-1]} {int(operand)})")
        return Word(self, type or self.module.word, str(int(operand)))

    def word(self, constant: int, bits: int | None = None) -> Word:
        return self.value(constant, f"i{bits}" if bits else "")

    def variable(self, initial: Operand) -> Variable:
        type = self.value(initial).type
        variable = Variable(type, self._at_start(f"alloca {type}"))
        variable.set(initial)
        return variable

    def stack(self, words: Operand, bits: int | None = None) -> Word:
        """The address of memory that lasts until the function returns."""
        alloca = f"alloca {f'i{bits}' if bits else self.module.word}, {self.value(words)}"
        return self.as_word(self.emit("ptr", alloca) if isinstance(words, Word) else self._at_start(alloca))

    def _at_start(self, alloca: str) -> Word:
        name = f"%{self._fresh()}"
        self._allocas += 1
        self._lines.insert(self._allocas, f"{name} = {alloca}")
        return Word(self, "ptr", name)

    def data(self, data: bytes, alignment: int = 1) -> Word:
        """The address of constant bytes."""
        escaped = "".join(f"\\{byte:02X}" for byte in data)
        definition = f'private constant [{len(data)} x i8] c"{escaped}", align {alignment}'
        self.module.globals[name := f"data.{len(self.module.globals)}"] = definition
        return self._symbol(name)

    def text(self, string: str) -> Word:
        return self.data(string.encode() + b"\0")

    def select(self, condition: Word, if_true: Operand, if_false: Operand) -> Word:
        type = next((x.type for x in (if_true, if_false) if isinstance(x, Word)), self.module.word)
        choices = f"{self.value(if_true, type)}, {self.value(if_false, type)}"
        return self.emit(type, f"select {self._truth(condition)}, {choices}")

    def minimum(self, x: Word, y: Operand) -> Word:
        return self.select(x < y, x, y)

    def maximum(self, x: Word, y: Operand) -> Word:
        return self.select(x > y, x, y)

    def floor_divide(self, x: Word, positive: Word) -> Word:
        flip = self.select(x < 0, self.word(-1, x.bits), 0)  # Then x // y is ~(~x // y).
        return ((x ^ flip) // positive) ^ flip

    def call(self, function: Operand | Body | str, *arguments: Operand, signature: str = "") -> Word:
        """Call the C function at an address, a body, which is compiled once as a function, or a symbol."""
        if isinstance(function, Word | int):
            callee = self.value(function).pointer().name
            result, *parameters = self.module.types(signature, len(arguments))
        else:
            named = self.module.function(function, signature)
            callee, result, parameters = f'@"{named.name}"', named.result, named.parameters
        passed = ", ".join(f"{_extended(x.type)} {x.name}" for x in map(self._passed, arguments, parameters))
        return self.as_word(self.emit(result, f"call {result} {callee}({passed})"))

    def _passed(self, operand: Operand, type: str) -> Word:
        if type == "ptr":
            return self.value(operand).pointer()
        value = self.value(operand, type)
        return value if value.type == type else value.resized(int(type[1:]))

    def as_word(self, value: Word) -> Word:
        return value.cast("ptrtoint", self.module.word) if value.type == "ptr" else value

    def address(self, function: Body | str) -> Word:
        return self._symbol(self.module.function(function).name)

    def external(self, home: str, name: str) -> Word:
        """An address that is found when the code is loaded, so that the code suits any process."""
        if (symbol := f"{home}.{name}") not in self.module.functions:
            self.module.globals[symbol] = "external global i8"
        return self._symbol(symbol)

    def _symbol(self, name: str) -> Word:
        return self.as_word(Word(self, "ptr", f'@"{name}"'))

    def fence(self) -> None:
        """Finish earlier stores before starting later loads."""
        self.emit("void", "fence seq_cst")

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
        type = self.function.result
        self._lines.append("ret void" if type == "void" else f"ret {self._passed(result, type)}")

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        """Run the body if a comparison holds, or a word is not zero."""
        then, end = self._fresh(), self._fresh()
        self._lines += [f"br {self._truth(condition)}, label %{then}, label %{end}", f"{then}:"]
        yield
        self._jump(end, end)

    @contextmanager
    def forever(self) -> Iterator[None]:
        start, end = self._fresh(), self._fresh()
        self._jump(start, start)
        self._loop_exits.append(end)
        yield
        self._jump(start, self._loop_exits.pop())

    def break_if(self, condition: Word) -> None:
        end, onward = self._loop_exits[-1], self._fresh()
        self._lines += [f"br {self._truth(condition)}, label %{end}, label %{onward}", f"{onward}:"]

    def _jump(self, target: str, following: str) -> None:
        if not self._lines[-1].startswith("ret "):
            self._lines.append(f"br label %{target}")
        self._lines.append(f"{following}:")

    @contextmanager
    def loop(self, stop: Operand, *, start: Operand = 0) -> Iterator[Word]:
        counter = self.variable(start)
        with self.forever():
            index = counter.get()
            self.break_if(index >= stop)
            yield index
            counter.set(index + 1)

    def _truth(self, condition: Word) -> Word:
        return condition if condition.type == "i1" else condition.differs(0)


class Module:
    """Functions and constants for one target. Each function that it defines has the `attributes`."""

    def __init__(self, triple: str, word_bytes: int = WORD, attributes: Sequence[str] = ()) -> None:
        self.architecture = triple.partition("-")[0].replace("arm64", "aarch64")
        self.word_bytes, self.word = word_bytes, f"i{8 * word_bytes}"
        self.functions: dict[str, Function] = {}
        self.globals: dict[str, str] = {}
        self._triple, self._attributes = triple, attributes

    def text(self) -> str:
        variables = (f'@"{name}" = {definition}' for name, definition in self.globals.items())
        functions = (function.text() for function in self.functions.values())
        return "\n".join([f'target triple = "{self._triple}"', *variables, *functions])

    def types(self, signature: str, arity: int = 0) -> list[str]:
        """With no signature, it takes `arity` words and gives one."""
        return signature.replace("word", self.word).split() or [self.word] * (1 + arity)

    def function(self, which: Body | str, signature: str = "", arity: int = 0) -> Function:
        """A symbol that is not in the module yet is declared."""
        if callable(which):
            return self.define(which, which.__name__)
        if which not in self.functions:
            result, *parameters = self.types(signature, arity)
            self.functions[which] = Function(which, result, parameters)
        return self.functions[which]

    def define(self, body: Body, name: str, signature: str = "") -> Function:
        """Emits it only once."""
        function = self.function(name, signature, 0 if signature else body.__code__.co_argcount - 1)
        if not function.lines:
            function.attributes += ["nounwind", *self._attributes]
            b = Builder(self, function)
            result = body(b, *(b.as_word(Word(b, x, f"%p{at}")) for at, x in enumerate(function.parameters)))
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
